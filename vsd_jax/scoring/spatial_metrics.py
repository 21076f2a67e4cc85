"""Metrics that depend on pixel positions, and so cannot be computed from a histogram."""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float32

from vsd_jax.media.flow import warp_with_flow
from vsd_jax.media.resize import Region
from vsd_jax.media.types import Flow, Mask

BinaryMask = Bool[np.ndarray, "h w"]

BLUR_RADIUS, BLUR_SIGMA = 3, 5  # of weighted F's Gaussian kernel, in pixels
HALF_WEIGHT_DISTANCE = 5  # a false positive's weight is 2 - 0.5 ** (distance to the object / this)
MAX_WEIGHT_DISTANCE = 24 * HALF_WEIGHT_DISTANCE  # beyond it, that weight is exactly 2 in float32
FILL_MARGIN = BLUR_RADIUS + 1  # the largest offset, along one axis, from a blurred pixel to its nearest foreground
NEIGHBOR_OFFSETS = sorted(  # (dy, dx) by increasing distance, with ties ordered as in SciPy's distance transform
    product(range(-FILL_MARGIN, FILL_MARGIN + 1), repeat=2), key=lambda offset: (math.hypot(*offset), offset[::-1])
)
BOUNDARY_TOLERANCE = 0.008  # the distance within which boundary pixels match, as a fraction of the image diagonal


class _ForegroundGeometry(NamedTuple):
    """The terms of weighted F that depend only on the ground truth. Flat indices refer to `padded_foreground`."""

    weights: Float32[np.ndarray, "h w"]  # of a false positive at each pixel
    box: Region  # the foreground's bounding box, padded by BLUR_RADIUS
    padded_foreground: BinaryMask  # the region `box`, padded by FILL_MARGIN
    band_indices: np.ndarray  # of the background pixels that the blur mixes into the foreground
    nearest_indices: np.ndarray  # of the foreground pixel that is nearest to each of those


def compute_weighted_f(prediction: Mask, lookup: np.ndarray, foreground: BinaryMask, background: BinaryMask) -> float:
    """Returns the weighted F-measure (Margolin et al., CVPR 2014).

    `lookup[level]` is that level's probability, which must be 0 for level 0.
    """
    if not (area := np.count_nonzero(foreground)):
        return 0.0
    geometry, lookup = _compute_geometry(np.packbits(foreground).tobytes(), foreground.shape), lookup.astype(np.float32)
    box = find_padded_box(prediction, 1)
    weighted_probabilities = cv2.LUT(prediction[box], lookup) * geometry.weights[box]
    false_positives = cv2.sumElems(weighted_probabilities * background[box])[0]
    true_positives = area - _sum_false_negatives(cv2.LUT(prediction[geometry.box], 1 - lookup), geometry)
    return 2 * true_positives / (area + true_positives + false_positives)


def compute_boundary_f(prediction: BinaryMask, target: BinaryMask, valid_mask: BinaryMask | None) -> float:
    """Returns the F-measure of boundary pixels (Perazzi et al., CVPR 2016)."""
    radius, box = math.ceil(BOUNDARY_TOLERANCE * math.hypot(*target.shape)), find_padded_box(prediction | target, 1)
    valid_mask = None if valid_mask is None else valid_mask[box]
    edges = _find_boundary(prediction[box], valid_mask), _find_boundary(target[box], valid_mask)
    if not all(edge.any() for edge in edges):
        return float(not any(edge.any() for edge in edges))
    squares = np.arange(-radius, radius + 1) ** 2
    disk = (squares[:, None] + squares <= radius**2).view(np.uint8)
    precision, recall = (cv2.dilate(b.view(np.uint8), disk)[a].mean() for a, b in (edges, edges[::-1]))
    return 2 * precision * recall / (precision + recall) if precision else 0.0


def compute_flicker(current: Mask, previous: Mask, backward_flow: Flow) -> float | None:
    """Returns mean |current - warped previous| / mean((current + warped previous) / 2), which lies in [0, 2].

    Pixels whose `backward_flow` leaves the image are excluded. Returns None if no pixel remains.
    """
    height, width = current.shape
    x = np.arange(width, dtype=np.float32) + backward_flow[..., 0]
    y = np.arange(height, dtype=np.float32)[:, None] + backward_flow[..., 1]
    in_bounds = (np.abs(x - (width - 1) / 2) <= width / 2) & (np.abs(y - (height - 1) / 2) <= height / 2)
    if not in_bounds.any():
        return None
    warped = warp_with_flow(previous.astype(np.float32), backward_flow)
    mean_level = (current + warped)[in_bounds].mean() / 2
    return float(np.abs(current - warped)[in_bounds].mean() / mean_level) if mean_level else 0.0


def find_padded_box(mask: Mask | BinaryMask, padding: int) -> Region:
    """Returns the bounding box of the non-zero pixels of `mask`, or else of its origin, extended by `padding`."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return np.s_[max(y - padding, 0) : y + height + padding, max(x - padding, 0) : x + width + padding]


@lru_cache(maxsize=1)  # a model's auxiliary maps are scored against the same ground truth as its prediction
def _compute_geometry(packed_foreground: bytes, shape: tuple[int, ...]) -> _ForegroundGeometry:
    """Returns the geometry of a non-empty mask of `shape`. It is packed by `np.packbits`, which makes it hashable."""
    foreground = np.unpackbits(np.frombuffer(packed_foreground, np.uint8), count=math.prod(shape)).reshape(shape) > 0
    weights, box = np.full(shape, 2, np.float32), find_padded_box(foreground, MAX_WEIGHT_DISTANCE)
    weights[box] -= np.exp2(_compute_distance_map(foreground[box]) / -HALF_WEIGHT_DISTANCE)

    box = find_padded_box(foreground, BLUR_RADIUS)
    band = (cv2.dilate(foreground[box].view(np.uint8), np.ones((2 * BLUR_RADIUS + 1,) * 2)) > 0) & ~foreground[box]
    padded, remaining = np.pad(foreground[box], FILL_MARGIN), np.flatnonzero(np.pad(band, FILL_MARGIN))
    band_indices, nearest_indices = [], []
    for dy, dx in NEIGHBOR_OFFSETS:
        neighbors = remaining + (dy * padded.shape[1] + dx)
        is_foreground = padded.take(neighbors)
        band_indices.append(remaining[is_foreground])
        nearest_indices.append(neighbors[is_foreground])
        remaining = remaining[~is_foreground]
    return _ForegroundGeometry(weights, box, padded, np.concatenate(band_indices), np.concatenate(nearest_indices))


def _sum_false_negatives(errors: Float32[np.ndarray, "h w"], geometry: _ForegroundGeometry) -> float:
    """Sums min(error, blurred error) over the foreground. The background takes the nearest foreground pixel's error."""
    errors = np.pad(errors, FILL_MARGIN)
    errors.put(geometry.band_indices, errors.take(geometry.nearest_indices))
    blurred = cv2.GaussianBlur(errors, (2 * BLUR_RADIUS + 1,) * 2, BLUR_SIGMA)
    return cv2.sumElems(np.minimum(errors, blurred) * geometry.padded_foreground)[0]


def _find_boundary(mask: BinaryMask, valid_mask: BinaryMask | None) -> BinaryMask:
    """Marks the pixels that differ from their right, lower or lower-right neighbour, where both pixels are valid."""
    boundary = np.zeros_like(mask)
    height, width = mask.shape
    for dy, dx in (0, 1), (1, 0), (1, 1):
        pixel, neighbor = np.s_[: height - dy, : width - dx], np.s_[dy:, dx:]
        differs = mask[pixel] != mask[neighbor]
        boundary[pixel] |= differs if valid_mask is None else differs & valid_mask[pixel] & valid_mask[neighbor]
    return boundary


def _compute_distance_map(mask: BinaryMask) -> Float32[np.ndarray, "h w"]:
    """Returns each pixel's distance to `mask`. Squared distances are rounded, as OpenCV's last digit varies by call."""
    distances = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return np.sqrt(np.rint(distances**2))
