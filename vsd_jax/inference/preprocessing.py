"""Crops letterbox bars and transparent borders from frames, and resizes the remaining content for the network."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from vsd_jax.errors import InputError
from vsd_jax.inference.flow_confidence import MeasuredFlow
from vsd_jax.inference.letterbox import find_content_box
from vsd_jax.inference.postprocessing.edge_refinement import get_guide_size
from vsd_jax.inference.runtimes import ArrayDict
from vsd_jax.inference.types import Box, CropInfo, FrameInput, FramePrediction
from vsd_jax.media.masks import has_same_aspect_ratio
from vsd_jax.media.resize import Size, resize, resize_flow
from vsd_jax.media.types import Flow, Image, Map, Mask

MAX_SQUARE_ASPECT = 2.5  # frames up to this aspect ratio are resized to one square, as in training
ASPECT_PER_SQUARE = 4 / 3  # longer frames become a row or column of squares, each covering about this aspect ratio
MAX_SQUARES = 12


class PreprocessedFrame(NamedTuple):
    """A frame's content and its other network inputs. All but the guides have the network's input size."""

    frame: Image
    guide: Image  # the content at a higher resolution, for crop refinement and edge refinement
    size: Size  # of the content before resizing
    starts_shot: bool = True
    mask: Mask | None = None
    flow: Flow | None = None
    has_precomputed_flow: bool = False
    crop_info: CropInfo | None = None
    backward_flow: MeasuredFlow | None = None  # to the previous frame of the shot
    previous_guide: Image | None = None
    background: Image | None = None

    def create_prediction(self, maps: ArrayDict, probabilities: Map) -> FramePrediction:
        """Returns the whole frame's prediction, from the network's `maps` and the postprocessed `probabilities`."""
        maps = maps | {"prediction": resize(probabilities, self.frame.shape[:2])}
        prediction = FramePrediction(self.frame, maps, self.size, probabilities)
        if (crop_info := self.crop_info) is None:
            backward_flow = None if self.has_precomputed_flow else self.backward_flow
            return prediction._replace(estimated_flow=backward_flow.flow if backward_flow else None)
        padded_maps = {name: crop_info.pad_map(prediction, name, crop_info.frame.shape[:2]) for name in maps}
        return FramePrediction(crop_info.frame, padded_maps, crop_info.size, cropped=(crop_info, prediction))


def get_network_size(content_size: Size, side: int) -> Size:
    """Returns the input size for `content_size`: a square of `side` pixels, or a row or column of such squares."""
    aspect = max(content_size) / min(content_size)
    length = side if aspect <= MAX_SQUARE_ASPECT else side * min(round(aspect / ASPECT_PER_SQUARE), MAX_SQUARES)
    return (length, side) if content_size[0] > content_size[1] else (side, length)


def preprocess_frames(
    video: Iterable[FrameInput], side: int, keep_guide: bool, guide_scale: int = 1
) -> Iterator[PreprocessedFrame]:
    """Yields the preprocessed frames of `video`. They are copies, because callers may reuse their frame buffer.

    If `keep_guide`, `guide` is not reduced below `guide_scale` times the network's input size. Otherwise it is `frame`.
    """
    previous_shape = previous_box = previous_size = None
    for image, flow, mask, background in video:
        input_size = image.shape[:2]
        if image.shape[2] == 4 and image[..., 3].min() < 255:
            box, content, opacity = _crop_to_opaque(image)
        else:
            box = find_content_box(image[..., :3], previous_box if image.shape == previous_shape else None)
            content, opacity = box.crop(image)[..., :3], None
        size = get_network_size(content.shape[:2], side)
        is_cropped = opacity is not None or box != Box.from_array(image)
        guide_size = get_guide_size(content.shape[:2], (guide_scale * size[0], guide_scale * size[1]))
        guide = resize(content, guide_size if keep_guide else size).copy()
        yield PreprocessedFrame(
            frame=resize(guide, size),
            guide=guide,
            size=content.shape[:2],
            starts_shot=size != previous_size,
            mask=None if mask is None else resize(box.rescale(input_size, mask.shape).crop(mask), size),
            flow=None if flow is None else resize_flow(box.rescale(input_size, flow.shape[:2]).crop(flow), size),
            background=None if background is None else _crop_background(background, input_size, box, size),
            has_precomputed_flow=flow is not None,
            crop_info=CropInfo(resize(image, size)[..., :3].copy(), input_size, box, opacity) if is_cropped else None,
        )
        previous_shape, previous_box, previous_size = image.shape, box, size


def _crop_background(background: Image, frame_size: Size, box: Box, size: Size) -> Image:
    """Returns the region of `background` that `box` covers in a frame of `frame_size`, resized to `size`."""
    if not has_same_aspect_ratio(background.shape, frame_size):
        sizes = (f"{width}x{height}" for height, width in (background.shape[:2], frame_size))
        raise InputError("The reference frame is {}; expected the aspect ratio of the input, {}.".format(*sizes))
    return resize(box.rescale(frame_size, background.shape[:2]).crop(background), size)


def _crop_to_opaque(image: np.ndarray) -> tuple[Box, Image, Mask | None]:
    """Returns the box of an RGBA image's visible pixels, that region composited on its mean colour, and its opacity."""
    opacity = cv2.convertScaleAbs(image[..., 3], alpha=2)  # alpha of 0.5 or more counts as opaque
    left, top, width, height = cv2.boundingRect(opacity)
    box = Box((top, top + height), (left, left + width)) if width else Box.from_array(image)
    rgb, opacity = cv2.cvtColor(box.crop(image), cv2.COLOR_RGBA2RGB), box.crop(opacity)
    fill = cv2.merge([cv2.convertScaleAbs(255 - opacity, alpha=mean / 255) for mean in cv2.mean(rgb, opacity)[:3]])
    return box, cv2.add(cv2.multiply(rgb, cv2.merge([opacity] * 3), scale=1 / 255), fill), opacity
