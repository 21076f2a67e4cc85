"""Resizing on the host, shared by training, scoring and prediction."""

from collections.abc import Iterator

import cv2
import numpy as np

from vsd_jax.media.types import Flow

Size = tuple[int, int]  # height, width
Region = tuple[slice, slice]  # rows, columns


def iterate_resize_steps(start: Size, size: Size) -> Iterator[Size]:
    """Yields the intermediate sizes of a resize from `start` to `size`. Repeated halving prevents aliasing."""
    while start[0] >= 2 * size[0] and start[1] >= 2 * size[1]:
        start = start[0] // 2, start[1] // 2
        yield start
    if start != size:
        yield size


def resize(array: np.ndarray, size: Size) -> np.ndarray:
    """Resizes an [H, W] or [H, W, C] `array` to `size`, bilinearly with half-pixel centres."""
    for height, width in iterate_resize_steps(array.shape[:2], size):
        array = cv2.resize(array, (width, height), interpolation=cv2.INTER_LINEAR)
    return array


def resize_region(array: np.ndarray, size: Size, region: Region) -> np.ndarray:
    """Returns `resize(array, size)[region]`, and computes no other pixel when it enlarges `array`."""
    if array.shape[0] > size[0] and array.shape[1] > size[1]:
        return resize(array, size)[region]
    rows, columns = range(size[0])[region[0]], range(size[1])[region[1]]
    y_scale, x_scale = array.shape[0] / size[0], array.shape[1] / size[1]
    x, y = (columns.start + 0.5) * x_scale - 0.5, (rows.start + 0.5) * y_scale - 0.5
    matrix, flags = np.array([[x_scale, 0, x], [0, y_scale, y]]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(array, matrix, (len(columns), len(rows)), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def resize_flow(flow: Flow, size: Size) -> Flow:
    """Resizes `flow` to `size`, and scales its vectors to the new resolution."""
    scales = np.tile(np.array([size[1] / flow.shape[1], size[0] / flow.shape[0]], np.float32), (flow.shape[1], 1))
    return resize(flow * scales, size)  # NumPy broadcasts a whole row many times faster than a pair
