"""Runs a model over input sources and renders its masks. Decoding, inference and rendering each have a thread."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import groupby
from typing import NamedTuple

import cv2
import numpy as np

from vsd_jax.inference.background import BackgroundError
from vsd_jax.inference.io.sources import ErrorHandler, InputSource, SourceFrame, read_source_image, read_sources
from vsd_jax.inference.model import Model
from vsd_jax.inference.types import FrameInput, FramePrediction
from vsd_jax.media.mask_files import to_binary_mask
from vsd_jax.media.types import MASK_THRESHOLD, Mask
from vsd_jax.utils.concurrency import prefetch

QUEUE_SIZE = 4  # frames between two threads
MAX_QUEUED_IMAGE_BYTES = 50_000_000  # a larger still is read again for rendering

Renderer = Callable[[np.ndarray, Mask, float], np.ndarray]  # (RGB or RGBA image, mask, pixel aspect ratio) -> image


class MaskOptions(NamedTuple):
    """Operations that turn probabilities into an output mask, in the order in which they apply."""

    threshold: float | None
    dilation_radius: int
    invert: bool

    def create_mask(self, result: FramePrediction) -> Mask:
        if self.threshold is None:
            mask = result.to_uint8()
        else:
            mask = to_binary_mask(result.get_probabilities() >= self.threshold)
        if self.dilation_radius:  # unlike cv2.dilate, a distance transform takes the same time for any radius
            distance = cv2.distanceTransform(to_binary_mask(mask <= MASK_THRESHOLD), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
            mask = mask | to_binary_mask(distance <= self.dilation_radius)
        return 255 - mask if self.invert else mask


def render_predictions(
    model: Model, sources: list[InputSource], options: MaskOptions, render: Renderer | None, on_error: ErrorHandler
) -> Generator[SourceFrame]:
    """Yields each readable frame in order, with the output of `render`, or else the mask, as its pixels."""
    # Background estimation reads hundreds of frames ahead, which are decoded again instead of being held in memory.
    decodes_twice = model.uses_background
    keep_pixels = render is not None and not decodes_twice
    with (
        closing(prefetch(read_sources(sources, on_error=lambda _: None), 1)) as second_pass,
        closing(prefetch(read_sources(sources, on_error), QUEUE_SIZE)) as frames,
        closing(prefetch(_predict_frames(model, frames, keep_pixels), QUEUE_SIZE)) as results,
    ):
        for source, index, image, result in results:
            pixels = options.create_mask(result)
            if render is not None:
                if image is None:
                    image = next(second_pass).pixels if decodes_twice else read_source_image(source, index)
                pixels = render(image, pixels, float(getattr(source.frames, "pixel_aspect", 1)))
            yield SourceFrame(source, index, pixels)


def _predict_frames(model: Model, frames: Iterator[SourceFrame], keep_pixels: bool) -> Iterator[tuple]:
    """Yields `(source, frame index, image or None, result)`. Each still is a video of one frame to the model."""
    pending: deque[tuple] = deque()

    def enqueue_frame(frame: SourceFrame) -> FrameInput:
        source, index, image = frame
        is_kept = keep_pixels and (source.is_video or image.nbytes < MAX_QUEUED_IMAGE_BYTES)
        pending.append((source, index, image if is_kept else None))
        return FrameInput(image)

    videos = groupby(frames, lambda frame: (frame.source, frame.source.is_video or frame.frame_index))
    try:
        for result in model.predict_videos(map(enqueue_frame, video) for _, video in videos):
            yield *pending.popleft(), result
    except BackgroundError as error:  # raised while the model reads the input that causes it
        raise BackgroundError(f"{pending[-1][0].files[0]}: {error}") from None
