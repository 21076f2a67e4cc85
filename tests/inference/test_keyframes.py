"""Keyframe selection, and the interpolation of the other frames."""

import numpy as np
import pytest

from tests.helpers.inference import RedChannelRuntime, render_pan, render_texture
from vsd_jax import InputError
from vsd_jax.inference.keyframes import MAX_AUTO_INTERVAL
from vsd_jax.inference.model import FLOW_LOOKAHEAD, Model
from vsd_jax.inference.types import FrameInput
from vsd_jax.media.resize import resize

STATIC_VIDEO = np.stack([render_texture(0, 96)] * 40)


def predict_video(video, interval="auto", live=False):
    """Returns the maps of `video`, and the number of frames on which the network ran."""
    runtime = RedChannelRuntime()
    maps = np.stack(list(Model(runtime, 96, keyframe_interval=interval).stream(video, live=live)))
    return maps, sum(len(inputs["frames"]) for inputs in runtime.inputs)


def measure_errors(video, maps):
    """Returns each frame's mean difference from the map that the network would have given."""
    return np.abs(maps - video[..., 0] / 255).mean((1, 2))


@pytest.mark.parametrize(("live", "expected_count"), [(False, 4), (True, 3)])
def test_fixed_interval_runs_the_network_on_every_nth_frame(live, expected_count):
    assert predict_video(render_pan(0, 11), 4, live)[1] == expected_count  # frames 0, 4, 8, and 10 unless live


def test_interpolated_maps_follow_the_motion():
    video = render_pan(0, 9)
    stale_error = np.abs(video[2, ..., 0] / 255 - video[0, ..., 0] / 255).mean()
    assert measure_errors(video, predict_video(video, 4)[0]).max() < stale_error / 10


def test_static_video_reaches_the_longest_interval():
    assert predict_video(STATIC_VIDEO)[1] <= 3 + len(STATIC_VIDEO) // MAX_AUTO_INTERVAL


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("start", [17, 18, 21])
def test_object_that_lasts_one_frame_is_found(start, live):
    video = STATIC_VIDEO.copy()
    video[start, 40:48, 40:48] = 255, 0, 0
    maps = predict_video(video, live=live)[0][:, 42:46, 42:46]
    assert maps[start].min() > 0.99
    np.testing.assert_allclose(maps[[start - 1, start + 1]], maps[[0, 0]], atol=0.1)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("changed_frame", [render_texture(1, 96), STATIC_VIDEO[0] // 4 * 3], ids=["cut", "light"])
def test_sudden_change_affects_exactly_its_own_frames(changed_frame, live):
    video = STATIC_VIDEO.copy()
    video[18:] = changed_frame
    assert measure_errors(video, predict_video(video, live=live)[0]).max() < 0.02


def test_live_stream_reads_no_frame_ahead():
    read_indices = []
    frames = (read_indices.append(index) or frame for index, frame in enumerate(STATIC_VIDEO[:8]))
    maps = Model(RedChannelRuntime(), 96, keyframe_interval="auto").stream(frames, live=True)
    assert [len(read_indices) for _ in maps] == list(range(1, 9))


def test_read_ahead_is_bounded():
    read_indices = []
    frames = (read_indices.append(index) or STATIC_VIDEO[0] for index in range(120))
    maps = Model(RedChannelRuntime(), 96, keyframe_interval="auto").stream(frames)
    assert max(len(read_indices) - index for index, _ in enumerate(maps)) <= 2 * MAX_AUTO_INTERVAL + FLOW_LOOKAHEAD + 2


def test_still_images_are_batched():
    model = Model(runtime := RedChannelRuntime(), 96, keyframe_interval="auto")
    assert len(list(model.predict_videos([FrameInput(image)] for image in STATIC_VIDEO[:4]))) == 4
    assert [len(inputs["frames"]) for inputs in runtime.inputs] == [2, 2]


@pytest.mark.parametrize("live", [False, True])
def test_consecutive_videos_may_have_different_network_sizes(live):
    videos = STATIC_VIDEO[:3], [render_texture(1, 400)] * 3
    model = Model(RedChannelRuntime(), 96, keyframe_interval="auto")
    predictions = model.predict_videos((map(FrameInput, video) for video in videos), live=live)
    assert [prediction.size for prediction in predictions] == [(96, 96)] * 3 + [(96, 400)] * 3


def test_refined_keyframes_may_have_different_resolutions():
    video = [*STATIC_VIDEO[:2], *[resize(STATIC_VIDEO[0], (120, 120))] * 3]
    maps = Model(RedChannelRuntime(), 96, refine=True, keyframe_interval=4).stream(video)
    assert [probabilities.shape for probabilities in maps] == [frame.shape[:2] for frame in video]


def test_oracle_mode_runs_the_network_on_every_labelled_frame():
    runtime, mask = RedChannelRuntime(), np.zeros((96, 96), np.uint8)
    runtime.traits = runtime.traits._replace(supports_excitation=True)
    video = (FrameInput(image, mask=mask if index in (1, 6) else None) for index, image in enumerate(STATIC_VIDEO[:9]))
    list(Model(runtime, 96, keyframe_interval=4).predict_videos([video]))
    assert sum("truth" in inputs for inputs in runtime.inputs) == 2


@pytest.mark.parametrize("live", [False, True])
def test_modifying_a_yielded_map_does_not_affect_later_ones(live):
    for probabilities in Model(RedChannelRuntime(), 96, keyframe_interval=4).stream(STATIC_VIDEO[:6], live=live):
        np.testing.assert_allclose(probabilities, STATIC_VIDEO[0, ..., 0] / 255, atol=0.02)
        probabilities[:] = 0


@pytest.mark.parametrize("interval", [0, -1, 31, 2.5, True, "fast", ""])
def test_invalid_interval_is_rejected(interval):
    with pytest.raises(InputError, match="keyframe_interval must be"):
        Model(RedChannelRuntime(), 96, keyframe_interval=interval)


def test_network_with_temporal_context_cannot_skip_frames():
    with pytest.raises(InputError, match="neighbouring frames"):
        Model(RedChannelRuntime(context=2), 96, keyframe_interval=2)


def test_thin_region_is_preserved_when_the_warped_maps_do_not_overlap():
    stripes = np.zeros((2, 96, 96), np.float32)
    stripes[0, 40:43] = stripes[1, 44:47] = 0.9
    keyframe_maps = iter(stripes)
    model = Model(RedChannelRuntime(transform=lambda _: next(keyframe_maps)), 96, keyframe_interval=2)
    maps = model.predict(np.stack([render_texture(0, 96)] * 3))
    assert np.array_equal(maps[1] > 0.5, stripes.max(0) > 0.5)
