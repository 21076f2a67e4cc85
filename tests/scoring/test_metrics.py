"""The joint histogram. test_protocols.py checks the metrics that are computed from it."""

import numpy as np

from vsd_jax.scoring.metrics import compute_joint_histogram


def test_histogram_counts_are_exact_beyond_float32_precision():
    mask = np.ones((4099, 4099), np.uint8)
    assert float(np.float32(mask.size)) != mask.size == compute_joint_histogram(mask, mask)[1, 1]


def test_only_valid_pixels_are_counted_outside_the_bounding_box():
    prediction, target = np.zeros((2, 6, 8), np.uint8)
    prediction[2, 2:4], target[2, 3:6], valid_mask = 9, 255, np.tile(np.arange(8) < 5, (6, 1))
    histogram = compute_joint_histogram(prediction, target, valid_mask)
    assert histogram[np.ix_([0, 255], [0, 9])].tolist() == [[27, 1], [1, 1]]
