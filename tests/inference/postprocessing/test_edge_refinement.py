"""Edge refinement."""

import cv2
import numpy as np
import pytest

from tests.helpers.inference import RedChannelRuntime, render_texture
from vsd_jax import Model
from vsd_jax.inference.postprocessing import edge_refinement
from vsd_jax.inference.postprocessing.edge_refinement import MIN_PROBABILITY, get_guide_size, refine_edges
from vsd_jax.media.resize import resize


def test_edges_follow_the_frame():
    mask = cv2.circle(np.zeros((400, 400), np.uint8), (200, 200), 90, 1, -1) > 0
    image = np.where(mask[..., None], np.uint8([255, 90, 40]), np.uint8([0, 120, 90]))
    runtime = RedChannelRuntime(transform=lambda red: cv2.GaussianBlur(red, (0, 0), 1.5))
    errors = [np.abs(Model(runtime, 128, sharp=sharp).predict(image) - mask).sum() for sharp in (False, True)]
    assert errors[1] < 0.3 * errors[0]


@pytest.mark.parametrize("probability", [0, 0.5, 1])
def test_constant_map_is_unchanged(probability):
    runtime = RedChannelRuntime(transform=lambda red: np.full_like(red, probability))
    np.testing.assert_allclose(Model(runtime, 64, sharp=True).predict(render_texture(0)), probability, atol=1e-3)


@pytest.mark.parametrize("map_size", [(128, 128), (301, 500)])
def test_strips_match_refining_the_whole_frame(monkeypatch, map_size):
    guide, mask = resize(render_texture(0), (301, 500)), np.zeros((301, 500), np.float32)
    mask[40:200, 100:220] = mask[280:, 470:] = 1
    guide[mask > 0] //= 3
    inputs = resize(cv2.GaussianBlur(mask, (0, 0), 6), map_size), resize(guide, (128, 128)), guide
    refined = refine_edges(*inputs)
    monkeypatch.setattr(edge_refinement, "_iterate_foreground_strips", lambda *_: [np.s_[0:301, 0:500]])
    np.testing.assert_allclose(refined, refine_edges(*inputs), atol=MIN_PROBABILITY)


def test_guide_size_is_bounded():
    sizes = (720, 1280), (1080, 1920), (2160, 3840), (12000, 16000)
    assert [get_guide_size(size, (320, 320)) for size in sizes] == [sizes[0], (540, 960), (1080, 1920), (1500, 2000)]
