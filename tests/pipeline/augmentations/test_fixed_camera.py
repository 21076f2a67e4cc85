"""The composites on which the moving-shadow network trains."""

import numpy as np
import pytest

from vsd_jax.pipeline.augmentations.fixed_camera import Scene, render_example

SQUARE = np.pad(np.full((48, 48), 255, np.uint8), 24)
GREY = np.full((96, 96, 3), 150, np.uint8)


def sample_object():
    return np.where(SQUARE[..., None], (250, 0, 0), (0, 250, 0)).astype(np.uint8), SQUARE


@pytest.fixture(scope="module")
def examples():
    rendered = [
        render_example(np.random.default_rng(n), Scene.from_static_image(GREY), sample_object) for n in range(40)
    ]
    return {name: np.stack([example[name] for example in rendered]) for name in rendered[0]}


def test_labels_match_the_change_from_the_background(examples):
    ratio = examples["frames"][..., 1] / np.median(examples["backgrounds"][..., 1], (1, 2), keepdims=True)
    is_static = (examples["shadow"] == 0) & (examples["object"] == 0)
    assert np.quantile(ratio[examples["shadow"] > 250], 0.95) < 0.95 < np.quantile(ratio[is_static], 0.25)


def test_shadow_and_object_labels_are_disjoint(examples):
    assert examples["shadow"].any() and examples["object"].any()
    assert (examples["shadow"].astype(int) + examples["object"]).max() <= 256


def test_some_shadows_are_hidden_from_the_single_image_detector(examples):
    is_hidden = (examples["semantic_frames"] != examples["frames"]).any((1, 2, 3))
    assert 0 < is_hidden.sum() < len(is_hidden)


def test_salient_object_is_removed_from_the_background():
    scene = Scene.from_salient_object(*sample_object(), texture=GREY)
    assert scene.background[..., 0].max() < 30
