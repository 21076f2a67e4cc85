"""Background estimation, reference frames and the detection of a moving camera."""

import numpy as np
import pytest

from tests.helpers.inference import RedChannelRuntime, add_bars, render_pan, render_texture
from vsd_jax import InputError
from vsd_jax.export.types import NetworkTraits
from vsd_jax.inference import background
from vsd_jax.inference.model import Model

SCENE, OTHER_SCENE = render_texture(0, 96), render_texture(1, 96)


class DifferenceRuntime:
    """Marks pixels that are darker than the background as "prediction", and brighter ones as "object"."""

    traits, online, batch_size, threaded = NetworkTraits(0, False, False, uses_background=True), 0, 1, False

    def encode(self, inputs, use_all_cores=False):
        difference = (inputs["frames"].astype(float) - inputs["background"]).mean(-1)
        return {"prediction": difference < -8, "object": difference > 8}


def render_moving_shadow(scene=SCENE, frame_count=20):
    """Returns frames in which a shadow crosses `scene`, and its masks."""
    masks = np.zeros((frame_count, 96, 96), bool)
    for index, mask in enumerate(masks):
        mask[30:50, 7 * index % 84 :][:, :12] = True
    return np.where(masks[..., None], scene // 2, scene), masks


def predict_masks(video, live=False, **options):
    return np.stack(list(Model(DifferenceRuntime(), 96, **options).stream(video, live=live))) > 0.5


def test_first_frame_is_as_accurate_as_later_ones():
    video, expected = render_moving_shadow()
    np.testing.assert_array_equal(predict_masks(video), expected)


def test_live_background_converges():
    video, expected = render_moving_shadow()
    np.testing.assert_array_equal(predict_masks(video, live=True)[6:], expected[6:])


def test_scene_cut_restarts_the_estimate():
    (first, first_masks), (second, second_masks) = map(render_moving_shadow, (SCENE, OTHER_SCENE))
    np.testing.assert_array_equal(predict_masks([*first, *second]), [*first_masks, *second_masks])


def test_exposure_change_is_not_a_shadow():
    assert not predict_masks([SCENE] * 8 + [SCENE // 4 * 3] * 3).any()


def test_change_of_gamma_is_not_a_shadow():
    video, expected = render_moving_shadow(np.uint8(SCENE // 4 + np.linspace(60, 190, 96)[:, None]))
    video[-3:] = 220 * (video[-3:] / 255) ** 1.6
    assert (predict_masks(video) != expected)[-3:].mean() < 0.005


def test_shadow_on_the_only_bright_surface_is_not_a_change_of_gamma():
    rng = np.random.default_rng(0)
    reference, frame = rng.normal(120, 3, (96, 96, 1)) + rng.normal(0, 3, (2, 96, 96, 3))
    reference[40:50], frame[40:50] = 220, 187
    assert predict_masks([np.uint8(frame)], reference_frame=np.uint8(reference))[0, 40:50].all()


def test_clipped_pixels_do_not_hide_an_exposure_change():
    reference, frame = SCENE.copy(), np.uint8(0.7 * SCENE)
    reference[:56] = frame[:56] = 255
    assert not predict_masks([frame], reference_frame=reference)[0, 56:].any()


def test_estimate_follows_a_lasting_change_in_bounded_memory():
    estimator = background.MedianEstimator()
    for level in [50] * 1000 + [90] * 220:
        estimator.add_frame(np.full((2, 2, 3), level, np.uint8))
    assert (estimator.get_background() == 90).all()
    assert len(estimator._samples) <= background.MAX_SAMPLES


def test_brief_occlusion_is_not_a_moving_camera():
    video = [SCENE] * 60 + [render_texture(seed, 96) for seed in range(2, 12)] + [SCENE] * 5
    assert len(predict_masks(video)) == len(video)


@pytest.mark.parametrize("live", [False, True])
def test_moving_camera_is_rejected(live):
    with pytest.raises(InputError, match=r"fixed camera.*`shadow`"):
        predict_masks(render_pan(0, 12), live)


def test_endless_moving_camera_is_rejected_before_any_output():
    frames = (render_texture(seed, 96) for seed in range(10**9))
    with pytest.raises(InputError, match="fixed camera"):
        next(Model(DifferenceRuntime(), 96).stream(frames))


def test_single_image_is_rejected():
    with pytest.raises(InputError, match=r"single image.*`shadow`"):
        predict_masks(SCENE)


def test_reference_frame_makes_a_single_image_usable():
    video, expected = render_moving_shadow()
    np.testing.assert_array_equal(predict_masks(video[3], reference_frame=SCENE)[0], expected[3])


def test_reference_frame_is_cropped_like_a_letterboxed_frame():
    video, expected = render_moving_shadow()
    frame, reference = (add_bars(image, rows=(16, 16)) for image in (video[3], SCENE))
    np.testing.assert_array_equal(predict_masks(frame, reference_frame=reference)[0, 16:-16], expected[3])


@pytest.mark.parametrize(
    ("reference", "message"), [(OTHER_SCENE, "differs from.*Give a reference frame"), (SCENE[:48], "aspect ratio")]
)
def test_unrelated_reference_frame_is_rejected(reference, message):
    with pytest.raises(InputError, match=message):
        predict_masks([SCENE] * 3, reference_frame=reference)


def test_reference_frame_needs_a_model_that_reads_it():
    with pytest.raises(InputError, match="reads no background"):
        Model(RedChannelRuntime(), 96, reference_frame=SCENE)


def test_map_option_selects_the_output():
    video, expected = render_moving_shadow()
    np.testing.assert_array_equal(predict_masks(255 - video // 2, map="prediction"), np.zeros_like(expected))
    assert predict_masks(255 - video, map="object")[expected].all()


def test_unknown_map_is_rejected():
    with pytest.raises(InputError, match="Did you mean 'object'"):
        predict_masks([SCENE] * 2, map="objects")


def test_read_error_is_reported_instead_of_a_short_video():
    with pytest.raises(InputError, match="expected frames of uint8"):
        predict_masks([SCENE, SCENE / 255])
