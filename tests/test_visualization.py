"""Image grids, and the colours of flow, errors and overlays."""

import numpy as np

from vsd_jax.visualization import (
    ERROR_COLOURS,
    OVERLAY_COLOUR,
    OVERLAY_OPACITY,
    draw_errors,
    draw_flow,
    draw_image_grid,
    draw_overlay,
)

COLUMNS = {
    "image": [np.full((10, 20, 3), (1, 2, 3), np.uint8)],
    "map": [np.full((5, 5), 0.2)],
    "flow": np.full((1, 10, 20, 2), (5, 0), np.float32),
}


def test_image_grid_renders_each_kind_of_array():
    assert draw_image_grid(COLUMNS)[60, 80::164].tolist() == [[1, 2, 3], [51, 51, 51], [255, 0, 0]]


def test_image_grid_has_a_caption_above_each_column():
    header = draw_image_grid(COLUMNS)[:22]
    assert all(header[:, left : left + 160].min() < 100 for left in (0, 164, 328))


def test_zero_flow_is_white():
    assert draw_flow(np.array([[[0, 0], [2, 0]]], np.float32))[0, 0].tolist() == [255, 255, 255]


def test_opposite_flow_vectors_have_opposite_hues():
    assert draw_flow(np.array([[[2, 0], [-2, 0]]], np.float32)).tolist() == [[[255, 0, 0], [0, 255, 255]]]


def test_errors_have_the_colors_of_the_legend():
    prediction, target = np.array([[[255, 0, 255, 0]], [[255, 255, 0, 0]]], np.uint8)
    expected = [*(ERROR_COLOURS[name] for name in ("true positive", "false negative", "false positive")), (0, 0, 0)]
    image = draw_errors(np.zeros((1, 4, 3), np.uint8), prediction, target)
    np.testing.assert_allclose(image[0] / 0.7, expected, atol=2)


def test_overlay_blends_in_proportion_to_the_mask():
    rng, mask = np.random.default_rng(0), np.zeros((150, 90), np.uint8)
    image = rng.integers(0, 256, (*mask.shape, 3), np.uint8)
    mask[20:100, 11:60], mask[-1, -1] = rng.integers(0, 256, (80, 49)), 255
    alpha = OVERLAY_OPACITY * mask[..., None] / 255
    expected = (1 - alpha) * image + alpha * OVERLAY_COLOUR
    overlay = draw_overlay(image, mask)
    np.testing.assert_allclose(overlay, expected, atol=1.6)
    np.testing.assert_array_equal(overlay[mask == 0], image[mask == 0])
