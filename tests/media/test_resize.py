"""Resizing a region of an array."""

import numpy as np
import pytest

from vsd_jax.media.resize import resize, resize_region


@pytest.mark.parametrize("size", [(40, 60), (91, 203), (25, 100), (9, 14)])
@pytest.mark.parametrize("region", [np.s_[:, :], np.s_[3:8, 5:6], np.s_[7:1000, 2:1000]])
def test_region_matches_a_crop_of_the_resized_array(size, region):
    array = np.random.default_rng(0).random((40, 60), np.float32)
    np.testing.assert_allclose(resize_region(array, size, region), resize(array, size)[region], atol=1e-4)
