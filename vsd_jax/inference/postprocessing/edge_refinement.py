"""Edge refinement (`sharp`): upsamples a probability map so that its edges follow those of the frame.

The map defines colour models of the foreground and the background. Each pixel's colour then gives a bounded offset to
the network's logit, so edges move only where the network is uncertain, and a constant map is unchanged.
"""

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil, floor
from typing import Any

import cv2
import numpy as np

from vsd_jax.inference.postprocessing.logits import from_logits, to_logits
from vsd_jax.media.resize import Region, Size, iterate_resize_steps, resize, resize_region
from vsd_jax.media.types import Image, Map

PROBABILITY_EPSILON = 1e-4
MIN_PROBABILITY = 1e-3  # rounds to 0 in a uint8 mask; pixels that cannot reach it need no refinement
MAX_GLOBAL_LOGIT_OFFSET, MAX_LOCAL_LOGIT_OFFSET = 3, 6
GRID_SIDE, WINDOW_SIDE = 128, 9  # local colour models are fitted in windows of a downsampled grid
NOISE_VARIANCE = 2  # regularises the colour covariance
LOCAL_GAIN, GAIN_DAMPING, NEIGHBOUR_WEIGHT = 10, 0.2, 0.3
STRIP_HEIGHT = 48  # rows of the guide that are refined at a time, so that they fit in the CPU cache
MAX_FULL_SIZE_PIXELS, MAX_HALVED_PIXELS = 1e6, 4e6


def get_guide_size(content_size: Size, min_size: Size) -> Size:
    """Returns the size of the guide image. Large images are halved, but not below `min_size`.

    Resizing the image for the network passes through this size, so the guide adds no resize. Video chroma usually
    has half the resolution anyway.
    """
    size, max_pixels = content_size, MAX_FULL_SIZE_PIXELS
    for smaller in iterate_resize_steps(content_size, min_size):
        if size[0] * size[1] > max_pixels and smaller == (size[0] // 2, size[1] // 2):
            size, max_pixels = smaller, MAX_HALVED_PIXELS
    return size


def refine_edges(probabilities: Map, image: Image, guide: Image) -> Map:
    """Returns `probabilities` at the size of `guide`, a larger copy of `image`. They may have the size of either."""
    coarse, size = resize(probabilities, image.shape[:2]), guide.shape[:2]
    global_offsets = _compute_global_offsets(coarse, image)
    coarse = from_logits(to_logits(coarse, PROBABILITY_EPSILON) + global_offsets, PROBABILITY_EPSILON)
    weights, bias = _fit_local_discriminant(coarse, image)
    logits = to_logits(probabilities, PROBABILITY_EPSILON) + resize(global_offsets, probabilities.shape)
    refined = np.zeros(size, np.float32)
    for rows, columns in _iterate_foreground_strips(logits, weights, bias, size):
        top = max(rows.start - 1, 0)  # the blur reads one more row on each side
        region = slice(top, rows.stop + 1), columns
        offsets = resize_region(bias, size, region)
        for weight, channel in zip(weights, cv2.split(guide[region]), strict=True):
            cv2.accumulateProduct(resize_region(weight, size, region), channel.astype(np.float32), offsets)
        offsets = cv2.GaussianBlur(offsets.clip(-MAX_LOCAL_LOGIT_OFFSET, MAX_LOCAL_LOGIT_OFFSET), (3, 3), 0)
        strip_logits = resize_region(logits, size, (rows, columns)) + offsets[rows.start - top : rows.stop - top]
        refined[rows, columns] = from_logits(strip_logits, PROBABILITY_EPSILON)
    return refined


def _iterate_foreground_strips(logits: Map, weights: list[Map], bias: Map, size: Size) -> Iterator[Region]:
    """Yields strips of an image of `size` that cover every pixel that some colour could raise to MIN_PROBABILITY."""
    max_offsets = np.minimum(bias + 255 * np.maximum(weights, 0).sum(axis=0), MAX_LOCAL_LOGIT_OFFSET)
    is_candidate = logits + resize(max_offsets, logits.shape) > np.log(MIN_PROBABILITY)
    candidates = cv2.dilate(is_candidate.view(np.uint8), np.ones((3, 3)))  # interpolation reaches adjacent pixels
    row_scale, column_scale = np.divide(logits.shape, size)
    for top in range(0, size[0], STRIP_HEIGHT):
        bottom = top + STRIP_HEIGHT
        left, _, width, _ = cv2.boundingRect(candidates[floor(top * row_scale) : ceil(bottom * row_scale)])
        if width:
            yield slice(top, bottom), slice(floor(left / column_scale), ceil((left + width) / column_scale))


def compute_colour_log_ratios(
    bins: Any, probabilities: Any, bincount: Callable[[Any, Any], Any], pseudo_count: float, min_frequency: float
) -> Any:
    """Returns log(P(colour | foreground) / P(colour | background)) for each colour bin.

    It accepts NumPy arrays, and JAX arrays for the pseudo-labels of the method `strong`.

    Args:
        bins: The colour bin of each pixel, as integers.
        probabilities: The foreground probability of each pixel, with the shape of `bins`.
        bincount: `bincount(bins, weights)` with a fixed length. NumPy and JAX name the length argument differently.
        pseudo_count: Added to the total of each histogram, which may be empty.
        min_frequency: Added to each bin's frequency, so that a rare colour has a log ratio near 0.
    """
    bins, weights = bins.ravel(), probabilities.ravel()
    histograms = bincount(bins, weights), bincount(bins, 1 - weights)
    foreground, background = (counts / (counts.sum() + pseudo_count) + min_frequency for counts in histograms)
    return foreground.__array_namespace__().log(foreground / background)


def _compute_global_offsets(probabilities: Map, image: Image) -> Map:
    """Returns the log likelihood ratio of each pixel's colour, from foreground and background colour histograms."""
    red, green, blue = cv2.split(image >> 4)
    bins: np.ndarray = red.astype(np.intp) << 8 | green << 4 | blue
    bincount, epsilon = partial(np.bincount, minlength=16**3), PROBABILITY_EPSILON
    log_ratios = compute_colour_log_ratios(bins[::2, ::2], probabilities[::2, ::2], bincount, epsilon, epsilon)
    offsets = log_ratios.clip(-MAX_GLOBAL_LOGIT_OFFSET, MAX_GLOBAL_LOGIT_OFFSET).astype(np.float32)
    return cv2.GaussianBlur(offsets[bins], (5, 5), 0)


def _fit_local_discriminant(probabilities: Map, image: Image) -> tuple[list[Map], Map]:
    """Returns each channel's weight, and the bias, of a linear map from colour to logit offset in each window.

    The weights are those of the guided filter (He et al., ECCV 2010). The bias puts 0 midway between the class means.
    """

    def box_filter(x: np.ndarray) -> np.ndarray:
        return cv2.blur(x, (WINDOW_SIDE, WINDOW_SIDE))

    grid = GRID_SIDE * image.shape[0] // min(image.shape[:2]), GRID_SIDE * image.shape[1] // min(image.shape[:2])
    rgb, foreground = cv2.split(resize(image, grid).astype(np.float32) - 128), resize(probabilities, grid)
    means, fraction = [box_filter(channel) for channel in rgb], box_filter(foreground)
    lower = {(i, j): box_filter(rgb[i] * rgb[j]) - means[i] * means[j] for i in range(3) for j in range(i + 1)}
    covariance = [[lower[max(i, j), min(i, j)] + NOISE_VARIANCE * (i == j) for j in range(3)] for i in range(3)]
    cross_covariance = np.array([box_filter(channel * foreground) for channel in rgb]) - np.array(means) * fraction
    weights, class_variance = _solve_symmetric(covariance, cross_covariance), fraction * (1 - fraction)
    midpoint = np.array(means) + 128 + cross_covariance * ((0.5 - fraction) / (class_variance + 1e-3))
    gain = LOCAL_GAIN / (normaliser := box_filter(class_variance) + GAIN_DAMPING)
    bias = NEIGHBOUR_WEIGHT * (fraction - 0.5) * normaliser - (weights * midpoint).sum(axis=0)
    return [box_filter(weight) * gain for weight in weights], box_filter(bias) * gain


def _solve_symmetric(matrix: list[list[Map]], vector: np.ndarray) -> np.ndarray:
    """Solves a symmetric 3x3 system at each pixel by elimination, many times faster than `np.linalg.solve`."""
    (a, b, c), (_, d, e), (_, _, f) = matrix
    x, y, z = vector
    d, e, f, y, z = d - b / a * b, e - b / a * c, f - c / a * c, y - b / a * x, z - c / a * x
    z = (z - e / d * y) / (f - e / d * e)
    y = (y - e * z) / d
    return np.array([(x - b * y - c * z) / a, y, z])
