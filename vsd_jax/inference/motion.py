"""Optical flow between consecutive frames, and scene cut detection."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from itertools import chain, pairwise

import cv2
import numpy as np

from vsd_jax.inference.flow_confidence import MeasuredFlow
from vsd_jax.inference.preprocessing import PreprocessedFrame
from vsd_jax.media.flow import estimate_flow, estimate_motion, warp_with_flow
from vsd_jax.media.types import Image
from vsd_jax.utils.concurrency import read_ahead

THUMBNAIL_SIZE = 64, 64
MIN_SHOT_SIMILARITY = 0.42  # unrelated images score below about 0.35, and consecutive frames above 0.6
MAX_NOISE_DIFFERENCE = 8  # a mean absolute difference up to this is noise, and never a scene cut


def add_backward_flow(
    frames: Iterable[PreprocessedFrame], executor: Executor, lookahead: int
) -> Iterator[PreprocessedFrame]:
    """Sets `backward_flow` on each frame, or `starts_shot` after a scene cut. Reads `lookahead` frames ahead."""
    futures = (executor.submit(_set_backward_flow, a, b) for a, b in pairwise(chain([None], frames)) if b)
    return (future.result() for future in read_ahead(futures, lookahead))


def add_flow_input(frames: Iterable[PreprocessedFrame], live: bool) -> Iterator[PreprocessedFrame]:
    """Sets the network's `flow` input from `backward_flow`. A shot's first frame uses the next one, unless `live`."""
    pairs = ((current, None) for current in frames) if live else pairwise(chain(frames, [None]))
    for current, following in pairs:
        assert current is not None
        if current.flow is None and current.backward_flow:
            current = current._replace(flow=-current.backward_flow.flow)
        elif current.flow is None:
            next_image = following.frame if following and following.backward_flow else None
            current = current._replace(flow=estimate_motion(current.frame, None, next_image))
        yield current


def _set_backward_flow(previous: PreprocessedFrame | None, current: PreprocessedFrame) -> PreprocessedFrame:
    if previous is None or current.starts_shot:
        return current
    flow = estimate_flow(current.frame, previous.frame) if current.flow is None else -current.flow
    warped = warp_with_flow(previous.frame, flow)
    if _is_scene_cut(current.frame, warped):
        return current._replace(starts_shot=True, flow=None)
    return current._replace(
        backward_flow=MeasuredFlow.from_warped(flow, current.frame, warped), previous_guide=previous.guide
    )


def _is_scene_cut(image: Image, warped_previous: Image) -> bool:
    """Returns whether the two images have different textures. A change of exposure is not a scene cut."""
    current, previous = (
        cv2.resize(x, THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(np.float32) for x in (image, warped_previous)
    )
    difference, a, b = current - previous, _extract_texture(current), _extract_texture(previous)
    is_similar = 2 * (a * b).mean() >= MIN_SHOT_SIMILARITY * (a * a + b * b).mean()
    if is_similar or np.abs(difference).mean() <= MAX_NOISE_DIFFERENCE:
        return False
    exposure_change = np.median(difference)
    return not np.median(np.abs(difference - exposure_change)) <= MAX_NOISE_DIFFERENCE < abs(exposure_change)


def _extract_texture(image: np.ndarray) -> np.ndarray:
    """Applies a high-pass filter and local contrast normalisation."""
    high_pass = image - cv2.GaussianBlur(image, (0, 0), 1)
    return high_pass / (cv2.GaussianBlur(np.abs(high_pass), (0, 0), 3) + 1)
