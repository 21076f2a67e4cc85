"""Evaluation of a stub model that predicts each frame's red channel."""

import csv
import json
import threading
import weakref
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

from tests.helpers.adaptation import BrightnessRuntime
from tests.helpers.evaluation import RedChannelModel, make_dataset, make_red_square_video
from vsd_jax.cli.tables import print_scores
from vsd_jax.errors import InputError
from vsd_jax.evaluation import evaluate_dataset, save_evaluation
from vsd_jax.inference.model import Model
from vsd_jax.inference.postprocessing.temporal_smoothing import TemporalSmoother
from vsd_jax.scoring import scorer

INVERTED_DATASET = make_dataset(make_red_square_video(inverted=range(5)))
PARTLY_LABELLED_DATASET = make_dataset(
    make_red_square_video("a", 6, labelled=[1, 4], inverted=[0, 2]),
    make_red_square_video("image", 1, labelled=[]),
    make_red_square_video("b", 3, labelled=[]),
)


@pytest.fixture(scope="module")
def evaluation_with_errors():
    videos = make_red_square_video("a", 9, inverted=[0, 1, 2, 3]), make_red_square_video("b", 9, inverted=[7])
    return evaluate_dataset(RedChannelModel(), make_dataset(*videos))


@pytest.fixture(scope="module")
def saved_evaluation(tmp_path_factory):
    videos = (make_red_square_video(name, 2) for name in ("=1+1", "-x", 'a, "b"', "影"))
    evaluation = evaluate_dataset(RedChannelModel(branches=True), make_dataset(*videos))
    save_evaluation(evaluation, directory := tmp_path_factory.mktemp("evaluation") / "new")
    return evaluation, directory


def test_model_receives_every_video_frame():
    evaluate_dataset(model := RedChannelModel(), PARTLY_LABELLED_DATASET)
    assert model.video_lengths == [6, 3]


def test_only_labelled_frames_are_scored():
    evaluation = evaluate_dataset(RedChannelModel(), PARTLY_LABELLED_DATASET)
    assert evaluation.summary().items() >= {"set": "toy:test", "protocol": "stict", "frames": 2, "online": 0}.items()
    assert evaluation.values["iou"] > 0.99
    rows = [(row["video"], "iou" in row, "flicker" in row) for row in evaluation.rows]
    assert rows == [("a", True, True), ("b", False, True)]


def test_scores_use_the_uint8_prediction_at_the_ground_truth_size():
    image = make_red_square_video(length=1)
    (result,) = RedChannelModel().predict_videos([[(image.frames[0], None, None)]])
    expected = np.abs(result.to_uint8((128, 192)) / 255 - image.masks[0]() / 255).mean()
    assert evaluate_dataset(RedChannelModel(), make_dataset(image), "visha").values["mae"] == pytest.approx(
        expected, abs=1e-12
    )


def test_single_images_have_no_flicker_score():
    assert "flicker" not in evaluate_dataset(RedChannelModel(), make_dataset(make_red_square_video(length=1))).values


def test_flicker_measures_blinking_within_each_video_only():
    blinking = make_red_square_video("blinking")
    for frame in blinking.frames[::2]:
        frame[..., 0] //= 3
    rows = evaluate_dataset(RedChannelModel(), make_dataset(blinking, make_red_square_video("panning", 2))).rows
    assert rows[0]["flicker"] == pytest.approx(1, abs=0.1)
    assert rows[1]["flicker"] < 0.03


def test_flicker_reuses_the_flow_of_the_model(monkeypatch):
    dataset = make_dataset(video := make_red_square_video())
    for frame in video.frames:
        frame[frame[..., 0] > 0] = 255
    expected = evaluate_dataset(Model(BrightnessRuntime(), 64), dataset).values["flicker"]
    monkeypatch.delattr(scorer, "estimate_flow")
    model = Model(BrightnessRuntime(), 64, steady=True)
    monkeypatch.setattr(TemporalSmoother, "update", lambda self, probabilities, *_: probabilities)
    assert evaluate_dataset(model, dataset).values["flicker"] == expected > 0


def test_unlabelled_dataset_gets_only_flicker(tmp_path):
    evaluation = evaluate_dataset(RedChannelModel(), make_dataset(make_red_square_video(labelled=[])))
    assert (evaluation.protocol, list(evaluation.values), evaluation.worst_frames) == ("flicker", ["flicker"], [])
    save_evaluation(evaluation, tmp_path)
    assert json.loads((tmp_path / "scores.json").read_text())["frames"] == 5


def test_unlabelled_images_are_rejected():
    with pytest.raises(InputError, match="images with no masks"):
        evaluate_dataset(RedChannelModel(), make_dataset(make_red_square_video(length=1, labelled=[])))


def test_oracle_mode_rejects_an_unlabelled_dataset():
    with pytest.raises(InputError, match="Oracle mode needs masks"):
        evaluate_dataset(RedChannelModel(), make_dataset(make_red_square_video(labelled=[])), oracle=True)


def test_model_receives_the_ground_truth_only_in_oracle_mode():
    assert evaluate_dataset(RedChannelModel(), INVERTED_DATASET).values["iou"] < 0.01
    assert evaluate_dataset(RedChannelModel(), INVERTED_DATASET, oracle=True).values["iou"] > 0.99


def test_printed_heading_names_oracle_mode(capsys):
    print_scores([("run", evaluate_dataset(RedChannelModel(), INVERTED_DATASET, oracle=True))], compare=False)
    assert capsys.readouterr().out.startswith("toy:test, protocol stict, oracle\n")


def test_branches_are_scored_separately():
    dataset = make_dataset(make_red_square_video("a"), make_red_square_video("b"), protocol="davsod")
    summary = evaluate_dataset(RedChannelModel(branches=True), dataset).summary()
    assert summary["spatial_max_f"] < 0.3 < summary["max_f"] == summary["temporal_max_f"]
    assert summary["temporal_s_measure"] == summary["s_measure"]


def test_samples_are_evenly_spaced(evaluation_with_errors):
    expected = [f"{video}/00{index}" for video in "ab" for index in (1, 4, 7)]
    assert [sample.name for sample in evaluation_with_errors.samples] == expected


def test_worst_frames_are_limited_per_video(evaluation_with_errors):
    worst_frames = evaluation_with_errors.worst_frames
    assert [frame.name[0] for frame in worst_frames if frame.error > 0.9].count("a") == 3
    assert "b/007" in [frame.name for frame in worst_frames[:4]]


def test_memory_does_not_grow_with_video_length():
    live_maps, live_counts = weakref.WeakValueDictionary(), []

    class TrackingModel(RedChannelModel):
        def predict_videos(self, videos):
            for index, result in enumerate(super().predict_videos(videos)):
                live_maps[index] = result.maps["prediction"]
                live_counts.append(len(live_maps))
                yield result

    evaluate_dataset(TrackingModel(), make_dataset(make_red_square_video(length=100)))
    assert len(live_counts) == 100
    assert max(live_counts) < 25


def test_load_error_is_raised_without_leaking_threads():
    def load_corrupt_mask():
        raise InputError("3.png is truncated")

    thread_count, video = threading.active_count(), make_red_square_video(length=40)
    with pytest.raises(InputError, match="truncated"):
        evaluate_dataset(RedChannelModel(), make_dataset(replace(video, masks={3: load_corrupt_mask})))
    assert threading.active_count() <= thread_count


def test_saved_json_has_the_summary(saved_evaluation):
    evaluation, directory = saved_evaluation
    assert json.loads((directory / "scores.json").read_text()) == evaluation.summary()


def test_saved_csv_has_rows_with_formulas_escaped(saved_evaluation):
    evaluation, directory = saved_evaluation
    rows = list(csv.DictReader((directory / "videos.csv").read_text("utf-8").splitlines()))
    assert [row["video"] for row in rows] == ["'=1+1", "'-x", 'a, "b"', "影"]
    assert float(rows[0]["iou"]) == evaluation.rows[0]["iou"]


def test_saved_samples_have_a_column_per_map(saved_evaluation):
    evaluation, directory = saved_evaluation
    assert list(evaluation.samples[0].images) == ["frame", "flow", "spatial", "temporal", "prediction", "ground truth"]
    with PIL.Image.open(directory / "samples.png") as grid:
        assert grid.width > 6 * 160
