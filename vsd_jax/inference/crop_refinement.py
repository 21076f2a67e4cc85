"""Crop refinement (`refine`): a second pass of the same network, on crops around the subjects of the first pass."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from itertools import batched

import cv2
import numpy as np

from vsd_jax.inference.batching import NetworkOutput, run_network
from vsd_jax.inference.postprocessing.logits import from_logits, to_logits
from vsd_jax.inference.preprocessing import PreprocessedFrame, get_network_size
from vsd_jax.inference.runtimes import Runtime
from vsd_jax.inference.types import Box, Span
from vsd_jax.media.flow import estimate_motion
from vsd_jax.media.resize import Size, resize, resize_flow
from vsd_jax.media.types import Map

CROP_MARGIN = 0.25  # on each side of a subject's box, as a fraction of the box's height or width
MAX_ZOOM = 4  # a crop's height and width are at least 1 / MAX_ZOOM of the frame's
MAX_CROP_ASPECT = 2
MAX_CROP_AREA = 0.8  # of the frame; a larger crop would repeat the first pass
MAX_CROPS = 3
MIN_SUBJECT_AREA = 0.05  # of the largest region's
MIN_SUBJECT_CONFIDENCE = 0.95  # for a tenth of a smaller region's pixels, because a crop amplifies a false positive
MERGE_DISTANCE = 0.04  # of the network's input side; regions closer than this form one subject
FEATHER_WIDTH = 0.1  # of a crop's side
CROP_WEIGHT, LOGIT_EPSILON = 0.7, 1e-4  # the second pass's weight in the blend of both passes' logits
GUIDE_IMAGE_SCALE = 3  # large frames are halved only down to this multiple of the network's input size


def refine_with_crops(
    runtime: Runtime, outputs: Iterable[NetworkOutput], executor: Executor, live: bool, map_name: str
) -> Iterator[NetworkOutput]:
    """Yields `outputs` with each "prediction" map refined, at the size of the frame's `guide`.

    One batch of frames is completed at a time, so memory is bounded even if no frame has a subject.
    """
    for batch in batched(outputs, 1 if live else runtime.batch_size):
        crops, inputs = [], []
        for current, maps in batch:
            crops.append(_select_crops(maps["prediction"], current.guide.shape[:2]))
            inputs += [_preprocess_crop(current, box) for box, _ in crops[-1]]
        crop_maps = (maps["prediction"] for _, maps in run_network(runtime, inputs, executor, live, map_name))
        for (current, maps), frame_crops in zip(batch, crops, strict=True):
            probabilities = resize(maps["prediction"], current.guide.shape[:2]).copy()
            for box, weights in frame_crops:
                region = box.crop(probabilities)
                first, second = (to_logits(x, LOGIT_EPSILON) for x in (region, resize(next(crop_maps), region.shape)))
                region[:] = from_logits(first + weights * (second - first), LOGIT_EPSILON)
            yield current, maps | {"prediction": probabilities}


def _select_crops(probabilities: Map, size: Size) -> list[tuple[Box, Map]]:
    """Returns a box for each of the largest subjects, in an image of `size`, with the blending weights of its pixels.

    The weights fall to 0 at the crop's borders, and on other subjects, which the crop may show only in part.
    """
    foreground = probabilities > 0.5
    kernel_size = (2 * round(MERGE_DISTANCE * min(foreground.shape) / 2) + 1,) * 2
    labels: np.ndarray = cv2.connectedComponents(cv2.dilate(foreground.view(np.uint8), np.ones(kernel_size)))[1]
    areas = np.bincount(labels[foreground], minlength=1)
    is_confident = 10 * np.bincount(labels[probabilities > MIN_SUBJECT_CONFIDENCE], minlength=len(areas)) > areas
    is_subject, crops = (areas > MIN_SUBJECT_AREA * areas.max()) & (is_confident | (areas == areas.max())), []
    for label in np.argsort(-areas * is_subject)[: min(is_subject.sum(), MAX_CROPS)]:
        left, top, width, height = cv2.boundingRect((foreground & (labels == label)).view(np.uint8))
        box = _expand_to_crop(Box((top, top + height), (left, left + width)).rescale(foreground.shape, size), size)
        other_subjects = cv2.blur((is_subject[labels] & (labels != label)).astype(np.float32), kernel_size)
        weights = 1 - box.crop(resize(other_subjects, size))
        if weights.size <= MAX_CROP_AREA * size[0] * size[1]:
            crops.append((box, CROP_WEIGHT * weights * np.outer(*map(_create_feather, box, size))))
    return crops


def _expand_to_crop(box: Box, size: Size) -> Box:
    """Adds CROP_MARGIN to `box`, enlarges it to satisfy MAX_ZOOM and MAX_CROP_ASPECT, and shifts it into `size`."""
    starts, stops = np.transpose(box)
    sides = np.maximum((1 + 2 * CROP_MARGIN) * (stops - starts), np.divide(size, MAX_ZOOM)).clip(1, size)
    sides = np.ceil(np.maximum(sides, sides.max() / MAX_CROP_ASPECT)).clip(1, size).astype(int)
    starts = ((starts + stops - sides) // 2).clip(0, size - sides)
    return Box(*zip(starts.tolist(), (starts + sides).tolist(), strict=True))


def _create_feather(span: Span, length: int) -> np.ndarray:
    """Returns weights along `span` that fall linearly to 0 at each end that is not also an end of `length`."""
    ramp = np.minimum(np.linspace(0, 1 / FEATHER_WIDTH, span[1] - span[0], dtype=np.float32), 1)
    return np.minimum(np.maximum(ramp, span[0] == 0), np.maximum(ramp[::-1], span[1] == length))


def _preprocess_crop(current: PreprocessedFrame, box: Box) -> PreprocessedFrame:
    """Returns the region `box` of `current.guide` as a shot of one frame, with flow estimated within that region."""
    crop, guide_size, input_size = box.crop(current.guide), current.guide.shape[:2], current.frame.shape[:2]
    size, input_box = get_network_size(crop.shape[:2], min(input_size)), box.rescale(guide_size, input_size)
    image, flow = resize(crop, size), None
    if current.flow is not None and (current.previous_guide is None or current.has_precomputed_flow):
        flow = resize_flow(input_box.crop(current.flow), size)
    elif current.flow is not None and current.previous_guide is not None:
        flow = estimate_motion(image, resize(box.crop(resize(current.previous_guide, guide_size)), size), None)
    mask, background = (
        None if x is None else resize(input_box.crop(x), size) for x in (current.mask, current.background)
    )
    return PreprocessedFrame(image, crop, crop.shape[:2], mask=mask, flow=flow, background=background)
