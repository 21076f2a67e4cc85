"""The augmentations that add shadows, objects, corruptions and blank frames."""

import cv2
import numpy as np
import pytest
from hypothesis import given, strategies

from vsd_jax.losses import hybrid_loss, ppa_loss
from vsd_jax.pipeline.augmentations.copy_paste import Composite, Light, PasteOptions, apply_copy_paste, paste_object
from vsd_jax.pipeline.augmentations.transforms import Augmentation, animate_image, apply_corruptions
from vsd_jax.training.recipe import load_recipe
from vsd_jax.training.run import TrainingRun

SEEDS = strategies.integers(0, 10**6)
BACKGROUND, EMPTY_MASK, FULL_MASK = (
    np.full((96, 96, 3), 200, np.uint8),
    *(np.full((96, 96), v, np.uint8) for v in (0, 255)),
)
SQUARE = np.pad(np.full((48, 48), 255, np.uint8), 24)


def sample_object():
    """A red square, on a green background."""
    return np.where(SQUARE[..., None], (250, 0, 0), (0, 250, 0)).astype(np.uint8), SQUARE


@given(SEEDS)
def test_synthetic_shadow_darkens_only_newly_labelled_pixels(seed):
    existing = EMPTY_MASK.copy()
    existing[:, :20] = 255
    image, mask, valid = apply_copy_paste(
        np.random.default_rng(seed), (BACKGROUND, existing, FULL_MASK), sample_object, 1, 0
    )
    assert (image[:, :20] == 200).all() and (mask[:, :20] == 255).all() and (valid == 255).all()
    green, new = image[:, 20:, 1], mask[:, 20:]
    assert (green[new > 127] < 184).all() and (green[new == 0] >= 199).all()


def paste_square(seed, objects=EMPTY_MASK, **options):
    composite = Composite.from_uint8(BACKGROUND, EMPTY_MASK, FULL_MASK, objects)
    options = PasteOptions(scales=(0.3, 0.3), keeps_patch=False, **options)
    return paste_object(np.random.default_rng(seed), composite, *sample_object(), options)


@given(SEEDS)
def test_truncated_object_touches_an_edge(seed):
    objects = paste_square(seed, is_truncated=True).objects > 0.5
    assert objects.sum() > objects[1:-1, 1:-1].sum()


def test_ground_clearance_adds_a_deep_shadow():
    faint_light = Light(penumbra=(0.01, 0.01), ambient=(0.9, 0.9))

    def count_dark_pixels(seed, has_ground_clearance):
        result = paste_square(
            seed, light=faint_light, contact_light=faint_light, has_ground_clearance=has_ground_clearance
        )
        return ((result.shadow > 0.9) & (result.image[..., 1] < 120)).sum()

    assert sum(count_dark_pixels(seed, False) for seed in range(10)) == 0
    assert np.median([count_dark_pixels(seed, True) for seed in range(10)]) > 20


@given(SEEDS)
def test_overlapping_objects_leave_no_seam_in_the_mask(seed):
    np.testing.assert_allclose(paste_square(seed, objects=FULL_MASK).objects, 1, atol=1e-6)


def test_pasted_pixels_are_never_labelled_as_shadow():
    objects = patch_pixels = 0
    for seed in range(30):
        image, mask, valid = apply_copy_paste(
            np.random.default_rng(seed), (BACKGROUND * 0, FULL_MASK, FULL_MASK), sample_object, 0, 1
        )
        red, green = ((image[..., a] > 245) & (image[..., b] < 3) for a, b in [(0, 1), (1, 0)])
        assert (mask[red] < 20).all()  # the faint edge of a later object's shadow may reach them
        assert (valid[cv2.erode(np.uint8(red), None) > 0] > 250).all() and (valid[green] < 8).all()
        objects, patch_pixels = objects + red.sum(), patch_pixels + green.sum()
    assert objects > 1000 and patch_pixels > 100


def test_copy_paste_is_deterministic_under_sharding():
    keys = {"image_size": 32, "data.objects": "rendered:salient-stills", "augment.cast": 0.5, "augment.paste": 0.5}
    batches = TrainingRun(load_recipe("sanet:demo", keys | {"augment.degrade": 0.5})).batches
    assert list(batches.get_batch(1)) == ["stills"]
    assert np.array_equal(batches.get_batch(1)["stills"]["frames"][2:], batches.get_batch(1, 1, 2)["stills"]["frames"])


def test_blank_frames_have_empty_masks():
    blank = TrainingRun(load_recipe("sanet:demo", {"image_size": 32, "augment.blank": 1.0})).batches.get_batch(0)[
        "stills"
    ]
    assert not blank["masks"].any() and np.abs(np.diff(blank["frames"].astype(int), axis=1)).max() <= 4


def test_degradation_is_mild():
    (frame,), has_content = apply_corruptions(np.random.default_rng(0), Augmentation(degrade=1), [sample_object()[0]])
    assert has_content and 0.5 < np.abs(frame.astype(int) - sample_object()[0]).mean() < 20


def test_some_motionless_clips_do_not_move_at_all():
    clips = [
        animate_image(np.random.default_rng(seed), *sample_object(), 2, motionless_probability=1)[0]
        for seed in range(12)
    ]
    assert 0 < sum(np.array_equal(*clip) for clip in clips) < 12


@pytest.mark.parametrize("loss", [ppa_loss, hybrid_loss])
def test_loss_ignores_pixels_outside_the_valid_mask(loss):
    logits, target = np.random.default_rng(0).normal(size=(1, 96, 96)).astype("f"), SQUARE[None] / np.float32(255)
    valid, changed = np.ones_like(target), logits.copy()
    valid[:, :40], changed[:, :40] = 0, 5
    assert loss(changed, target, valid_mask=valid) == loss(logits, target, valid_mask=valid)
    assert loss(changed, target) > loss(logits, target) and np.isfinite(loss(logits, target, valid_mask=0 * valid))


def test_pasted_objects_outweigh_the_other_pixels():
    example = BACKGROUND, EMPTY_MASK, FULL_MASK
    _, _, valid = apply_copy_paste(np.random.default_rng(0), example, sample_object, 0, 1)
    assert valid.max() == 255 and np.median(valid) == 255 // 5
