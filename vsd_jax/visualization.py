"""Rendering of predictions, optical flow and errors as RGB images: overlays and image grids."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw

from vsd_jax.media.resize import Size, resize
from vsd_jax.media.types import MASK_THRESHOLD, Flow, Image, Mask

OVERLAY_COLOUR, OVERLAY_OPACITY = (255, 0, 170), 0.55  # magenta contrasts with shadows and with most scenes
OVERLAY_STRIP_HEIGHT = 32  # rows blended at a time, so that they fit in the CPU cache and empty columns are skipped
ERROR_COLOURS = {"true positive": (0, 158, 115), "false negative": (40, 120, 255), "false positive": (255, 110, 0)}
CELL_WIDTH_RANGE = 160, 320  # the minimum and maximum width of an image grid's cells, in pixels
GRID_PADDING, TEXT_HEIGHT = 4, 20  # in pixels


def draw_overlay(image: np.ndarray, mask: Mask) -> Image:
    """Blends OVERLAY_COLOUR into an RGB or RGBA `image`, in proportion to `mask`."""
    output = convert_to_rgb(image).copy()
    colour_matrix = np.outer(OVERLAY_COLOUR, [-1 / 255, 0, 0, 1])  # OVERLAY_COLOUR * (1 - image_weight / 255)
    for top in range(0, len(mask), OVERLAY_STRIP_HEIGHT):
        rows = slice(top, top + OVERLAY_STRIP_HEIGHT)
        x, _, width, _ = cv2.boundingRect(mask[rows])
        if width:
            region, alpha = output[rows, x : x + width], mask[rows, x : x + width]
            image_weight = convert_to_rgb(cv2.convertScaleAbs(alpha, alpha=-OVERLAY_OPACITY, beta=255))
            cv2.multiply(region, image_weight, dst=region, scale=1 / 255)
            cv2.add(region, cv2.transform(image_weight, colour_matrix), dst=region)
    return output


def draw_side_by_side(image: np.ndarray, mask: Mask) -> Image:
    """Returns an RGB or RGBA `image` with `mask` on its right."""
    return np.hstack([convert_to_rgb(image), convert_to_rgb(mask)])


def draw_errors(image: Image, prediction: Mask, target: Mask) -> Image:
    """Returns `image` in greyscale, tinted with ERROR_COLOURS where `prediction` or `target` is foreground."""
    output = convert_to_rgb(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
    predicted, expected = prediction > MASK_THRESHOLD, target > MASK_THRESHOLD
    regions = predicted & expected, ~predicted & expected, predicted & ~expected
    for region, color in zip(regions, ERROR_COLOURS.values(), strict=True):
        output[region] = 0.3 * output[region] + 0.7 * np.array(color)
    return output


def draw_flow(flow: Flow) -> Image:
    """Maps direction to hue, and magnitude to saturation relative to the maximum magnitude (at least 1 pixel)."""
    dx, dy = np.moveaxis(np.asarray(flow, np.float32), -1, 0)
    magnitude, hue = np.hypot(dx, dy), np.degrees(np.arctan2(dy, dx)) % 360
    hsv = np.stack([hue, magnitude / max(magnitude.max(), 1), np.ones_like(magnitude)], axis=-1)
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), alpha=255)


def draw_image_grid(columns: Mapping[str, Sequence[np.ndarray] | np.ndarray], row_labels: Sequence[str] = ()) -> Image:
    """Lays out arrays that `convert_to_rgb` accepts, with the keys of `columns` above and `row_labels` below."""
    rows = [[convert_to_rgb(np.asarray(array)) for array in row] for row in zip(*columns.values(), strict=True)]
    width = int(np.clip(max(row[0].shape[1] for row in rows), *CELL_WIDTH_RANGE))
    sizes = [scale_size_to_width(row[0].shape[:2], width) for row in rows]
    row_gap = TEXT_HEIGHT if row_labels else GRID_PADDING
    tops = np.cumsum([TEXT_HEIGHT + GRID_PADDING] + [height + row_gap for height, _ in sizes]).tolist()
    lefts = [GRID_PADDING + column * (width + GRID_PADDING) for column in range(len(columns) + 1)]
    draw = PIL.ImageDraw.Draw(grid := PIL.Image.new("RGB", (lefts[-1], tops[-1]), "#e8e8e8"))
    for left, caption in zip(lefts, columns, strict=False):
        draw.text((left, GRID_PADDING), caption, fill="black", font_size=14)
    for top, size, row in zip(tops, sizes, rows, strict=False):
        for left, cell in zip(lefts, row, strict=False):
            grid.paste(PIL.Image.fromarray(resize(cell, size)), (left, top))
    for bottom, label in zip(tops[1:], row_labels, strict=False):
        draw.text((GRID_PADDING, bottom - TEXT_HEIGHT + 2), label, fill="#444", font_size=11)
    return np.array(grid)


def convert_to_rgb(array: np.ndarray) -> Image:
    """Renders a uint8 mask, a float map in 0..1, a flow field, or an RGB or RGBA image (over black) as RGB."""
    if array.ndim == 2:
        levels = array if array.dtype == np.uint8 else cv2.convertScaleAbs(array.astype(np.float32), alpha=255)
        return cv2.cvtColor(levels, cv2.COLOR_GRAY2RGB)
    if array.shape[2] == 4:
        return multiply_by_alpha(cv2.cvtColor(array, cv2.COLOR_RGBA2RGB), array[..., 3].copy())
    return draw_flow(array) if array.shape[2] == 2 else array


def multiply_by_alpha(image: Image, alpha: Mask) -> Image:
    """Returns `image * alpha / 255`."""
    return cv2.multiply(image, convert_to_rgb(alpha), scale=1 / 255)


def scale_size_to_width(size: Size, width: int) -> Size:
    """Scales `size` (height, width) to `width`, keeping its aspect ratio up to a height of `2 * width`."""
    return min(max(round(size[0] * width / size[1]), 1), 2 * width), width
