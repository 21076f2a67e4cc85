"""The per-frame inputs and outputs of a `Model`."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from vsd_jax.datasets.precomputed_flow import load_provided_motion
from vsd_jax.datasets.types import FrameSlice, Sequence
from vsd_jax.media.images import ImageFrames
from vsd_jax.media.resize import Size, resize, resize_flow
from vsd_jax.media.types import Flow, Image, Map, Mask
from vsd_jax.media.video import VideoFrames

Span = tuple[int, int]  # start, stop


class Box(NamedTuple):
    """An axis-aligned region of an image, in pixels."""

    rows: Span
    columns: Span

    @classmethod
    def from_array(cls, array: np.ndarray) -> "Box":
        return cls((0, array.shape[0]), (0, array.shape[1]))

    def crop(self, array: np.ndarray) -> np.ndarray:
        """Returns a view of this region of `array`."""
        return array[slice(*self.rows), slice(*self.columns)]

    def rescale(self, size: Size, new_size: Size) -> "Box":
        """Returns the same region after an image is resized from `size` to `new_size`. It is never empty."""

        def rescale_span(axis: int) -> Span:
            start, stop = (round(end * new_size[axis] / size[axis]) for end in self[axis])
            start = min(start, new_size[axis] - 1)
            return start, max(stop, start + 1)

        return Box(rescale_span(0), rescale_span(1))


class FrameInput(NamedTuple):
    """One input frame."""

    image: np.ndarray  # uint8 RGB or RGBA
    flow: Flow | None = None  # precomputed optical flow, which replaces the estimated flow
    mask: Mask | None = None  # the ground truth, in oracle mode only
    background: Image | None = None  # the same view without moving objects, which replaces the estimated one


class CropInfo(NamedTuple):
    """A whole input frame, and the location of its content: the part that is neither letterbox nor transparent."""

    frame: Image  # at the network's input size
    size: Size
    box: Box
    opacity: Mask | None  # of the region in `box`

    def pad_map(self, prediction: "FramePrediction", name: str, size: Size) -> np.ndarray:
        """Returns the map `name` of the content's `prediction` in a whole frame of `size`, with 0 outside `box`."""
        padded = np.zeros(size + prediction.maps[name].shape[2:], np.float32)
        region = self.box.rescale(self.size, size).crop(padded)
        if name == "flow":
            region[:] = resize_flow(prediction.maps[name], region.shape[:2])
        else:
            opacity = 1 if self.opacity is None else resize(self.opacity, region.shape) / np.float32(255)
            region[:] = opacity * prediction.get_probabilities(region.shape, name)
        return padded


class FramePrediction(NamedTuple):
    """A model's output for one frame."""

    frame: Image  # at the network's input size, like `maps`
    maps: dict[str, np.ndarray]  # "prediction"; TENet adds "spatial", "temporal" and "flow"
    size: Size  # of the input frame
    high_resolution_map: Map | None = None  # "prediction" at the resolution at which it was postprocessed
    cropped: "tuple[CropInfo, FramePrediction] | None" = None  # for a cropped frame, the crop and its own prediction
    estimated_flow: Flow | None = None  # `estimate_flow(frame, previous frame)`, if the model computed it

    def get_probabilities(self, size: Size | None = None, name: str = "prediction") -> Map:
        """Returns the map `name` at `size`, which defaults to the input frame's size."""
        if self.cropped:
            return self.cropped[0].pad_map(self.cropped[1], name, size or self.size)
        probabilities = self.high_resolution_map if name == "prediction" else None
        return resize(self.maps[name] if probabilities is None else probabilities, size or self.size)

    def to_uint8(self, size: Size | None = None, name: str = "prediction") -> Mask:
        """Returns the same map rounded to 0..255, as it is stored and scored."""
        return cv2.convertScaleAbs(self.get_probabilities(size, name), alpha=255)


def read_frame_inputs(sequence: Sequence, *, flow: bool, masks: bool = False) -> Iterator[FrameInput]:
    """Yields the frames of `sequence`, with their precomputed flow if `flow` and their ground truth if `masks`."""
    frames, start = sequence.frames, 0
    while isinstance(frames, FrameSlice):  # only the underlying files can be read with alpha
        start += frames.span.start
        frames = frames.parent
    options = {"alpha": True} if isinstance(frames, ImageFrames | VideoFrames) else {}
    for index, image in enumerate(frames.read(start, start + len(sequence), **options)):
        motion = load_provided_motion(sequence, index) if flow else None
        yield FrameInput(image, motion, sequence.masks[index]() if masks and index in sequence.masks else None)
