"""A score on frames that a model was trained on is never reported as held out."""

import base64
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import paths
from tests.helpers.evaluation import ListFrames, RedChannelModel, make_dataset
from tests.helpers.leakage import degrade_frame, make_fixed_camera_frames, make_orbit_frames, make_photo
from tests.helpers.training import TOY_CONFIG, create_train_command, write_clips
from vsd_jax.cli import main
from vsd_jax.datasets.leakage import training_record
from vsd_jax.datasets.leakage.hashes import hash_image
from vsd_jax.datasets.leakage.training_record import TrainingRecord, encode_training_record
from vsd_jax.datasets.types import Sequence
from vsd_jax.errors import InputError
from vsd_jax.evaluation import evaluate_dataset
from vsd_jax.models.weights.model_file import read_metadata


class SeekableFrames(ListFrames):
    block_size = 1


def make_sequence(name, frames, labelled=None):
    masks = {index: frames[index][..., 0].copy for index in (range(len(frames)) if labelled is None else labelled)}
    return Sequence(name, name, SeekableFrames(frames), masks)


def create_record(*videos, labelled=None, **options):
    return encode_training_record(
        [make_dataset(*(make_sequence("", frames, labelled) for frames in videos))], **options
    )


def find_trained_names(record, **videos):
    sequences = [make_sequence(name, frames) for name, frames in videos.items()]
    return {sequence.name for sequence in TrainingRecord.parse(record).find_trained_sequences(sequences)}


def test_degraded_or_trimmed_copies_match():
    clip = make_fixed_camera_frames([(40, x) for x in range(0, 140, 10)])
    copies = {"image": [degrade_frame(make_photo(1))], "video": [*map(degrade_frame, clip)]}
    copies |= {"excerpt": clip[3:8], "frame": clip[5:6]}
    assert find_trained_names(create_record([make_photo(1)], clip), **copies, other=[make_photo(2)]) == set(copies)


@pytest.mark.parametrize("side", [10, 20])
def test_sharing_an_empty_scene_is_no_match(side):
    trajectories = ([None] * 4 + [(y, x) for x in range(0, 140, 20)] for y in (20, 80))
    first, second = (make_fixed_camera_frames(positions, side=side) for positions in trajectories)
    assert find_trained_names(create_record(first), second=second, first=first) == {"first"}


@pytest.mark.parametrize("frame_budget", [3, 20, 100])
def test_a_sampled_low_motion_video_matches(frame_budget):
    clip = make_orbit_frames(320)
    record = create_record(clip, labelled=[50, 160, 270], frame_budget=frame_budget)
    assert find_trained_names(record, clip=clip) == {"clip"}


def test_a_sampled_video_does_not_match_other_motion_in_its_scene():
    record = create_record(make_orbit_frames(320), labelled=[50, 160, 270], frame_budget=20)
    assert not find_trained_names(record, other=make_orbit_frames(320, periods=(11, 7)))


def test_a_video_sampled_at_empty_frames_does_not_match_another_clip():
    first, second = (make_fixed_camera_frames([None] * 5 + [(y, 40)] + [None] * 34) for y in (20, 80))
    record = create_record(first, labelled=[5], frame_budget=3)
    assert find_trained_names(record, first=first, second=second) == {"first"}


def test_sampled_videos_of_one_camera_stay_separate_through_inheritance():
    first, second = make_orbit_frames(100), make_orbit_frames(100, periods=(11, 7))
    record = create_record(second, frame_budget=20, inherited=create_record(first, frame_budget=20))
    assert find_trained_names(record, first=first, second=second) == {"first", "second"}


def test_a_record_without_sampled_videos_keeps_the_released_format():
    released_record = f"grid8:{base64.b64encode(hash_image(make_photo(1))).decode()}"
    assert create_record([make_photo(1)]) == released_record
    assert find_trained_names(released_record, photo=[make_photo(1)]) == {"photo"}


def test_an_unknown_record_format_is_rejected():
    with pytest.raises(InputError, match="Upgrade vsd-jax"):
        TrainingRecord.parse("grid16:")


def test_low_contrast_frames_match_nothing():
    black, grey, white = ([np.full((120, 160, 3), level, np.uint8)] for level in (0, 128, 255))
    record = create_record(black, grey, white, [make_photo(1) // 16], black * 3 + [make_photo(3)])
    others = {"black": black, "grey": grey, "dark": [make_photo(2) // 16], "fade": black * 3 + [make_photo(4)]}
    assert not find_trained_names(record, **others)


def test_evaluation_excludes_trained_sequences():
    old, new = make_sequence("old", [make_photo(1)]), make_sequence("new", [make_photo(2)])
    scores = evaluate_dataset(
        RedChannelModel(), make_dataset(old, new), training_record=TrainingRecord.parse(create_record(old.frames))
    )
    assert [row["video"] for row in scores.rows] == ["new"] and scores.summary()["sequences_trained_on"] == 1
    assert (
        scores.values == evaluate_dataset(RedChannelModel(), make_dataset(new)).values
        and "left out" in scores.notes[-1]
    )


def test_evaluation_on_only_trained_sequences_gives_a_training_score():
    old, new = make_sequence("old", [make_photo(1)]), make_sequence("new", [make_photo(2)])
    dataset = make_dataset(old, replace(new, masks={}))
    scores = evaluate_dataset(
        RedChannelModel(), dataset, training_record=TrainingRecord.parse(create_record(old.frames))
    )
    assert [row["video"] for row in scores.rows] == ["old"] and "training score" in scores.notes[-1]


def test_evaluation_notes_an_incomplete_record(monkeypatch):
    monkeypatch.setattr(training_record, "MAX_HASHED_SEQUENCES", 3)
    images = make_dataset(*(make_sequence(str(seed), [make_photo(seed)]) for seed in range(5)))
    scores = evaluate_dataset(
        RedChannelModel(), images, training_record=TrainingRecord.parse(encode_training_record([images]))
    )
    assert scores.counts["sequences_trained_on"] == 3 and "incomplete" in scores.notes[-1]


def test_an_anonymous_record_follows_derived_models(tmp_path, clips, capsys):
    other = write_clips(tmp_path / "other", "rendered:salient-videos")
    assert main(create_train_command(TOY_CONFIG, tmp_path / "base", clips)) == 0
    base = shutil.copy(tmp_path / "base" / "model.safetensors", tmp_path / "base.safetensors")
    assert main(create_train_command(TOY_CONFIG, tmp_path / "tuned", other, init_from=base)) == 0
    small = tmp_path / "small.safetensors"
    assert main(["compress", str(tmp_path / "tuned"), str(small)]) == 0
    copy = shutil.copytree(clips, tmp_path / "renamed")
    capsys.readouterr()
    flags = f"--model={small}", f"--data={copy}:train,{copy}:test", f"--report={tmp_path / 'page.html'}"
    assert main(["eval", "--json", *flags]) == 0
    assert [json.loads(line).get("sequences_trained_on") for line in capsys.readouterr().out.splitlines()] == [3, None]
    assert "scene0" not in str(read_metadata(small)) and str(clips) not in str(read_metadata(small))


def test_a_version_1_workdir_is_matched_by_its_path_list(tmp_path, clips, capsys):
    workdir = shutil.copytree(paths.FORMATS / "v1" / "workdir", tmp_path / "run")
    (workdir / "trained_on.json").write_text(json.dumps([str(clips / "train" / "images" / "scene001")]))
    flags = f"--model={workdir / 'model.safetensors'}", f"--data={clips}:train", f"--report={tmp_path / 'page.html'}"
    assert main(["eval", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"sequences_trained_on": 1, "videos": 2}.items()


def test_evaluation_excludes_a_video_that_matches_only_between_its_sampled_frames():
    old, new = (
        make_sequence(name, [*map(make_photo, range(seed, seed + 9))]) for name, seed in (("old", 0), ("new", 9))
    )
    record = TrainingRecord.parse(create_record(old.frames[1:3]))
    assert not record.find_trained_sequences([old], frame_budget=0)
    scores = evaluate_dataset(RedChannelModel(), make_dataset(old, new), training_record=record)
    assert [row["video"] for row in scores.rows] == ["new"] and scores.counts["sequences_trained_on"] == 1


def test_the_leakage_check_decodes_only_three_frames_of_a_held_out_video(monkeypatch):
    record, read_counts = TrainingRecord.parse(create_record([make_photo(0)])), []
    video = make_sequence("new", [*map(make_photo, range(1, 10))])
    monkeypatch.setattr(SeekableFrames, "read", lambda self, i, j: read_counts.append(j - i) or iter(self[i:j]))
    evaluate_dataset(RedChannelModel(), make_dataset(video), training_record=record)
    assert sum(read_counts) == len(video) + 3
