import json
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import av
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

import vsd_jax
from tests.helpers.adaptation import write_labelled_clip, write_labelme_shapes, write_tiny_model
from tests.helpers.datasets import create_smooth_image, save_image
from tests.helpers.leakage import make_orbit_frames
from tests.helpers.videos import write_test_video
from vsd_jax.adaptation import fine_tuning
from vsd_jax.adaptation.method import CachedAugmentations
from vsd_jax.adaptation.validation import ModelComparison
from vsd_jax.cli import main
from vsd_jax.datasets.leakage.training_record import TrainingRecord
from vsd_jax.datasets.specs import open_dataset
from vsd_jax.models.weights.model_file import read_metadata, read_model, read_stored_tensors, resolve_model_path
from vsd_jax.training.run import TrainingRun

pytestmark = pytest.mark.xdist_group("adapt")
STROKES = ("object", "line", [[6, 8], [8, 8]]), ("background", "line", [[20, 30], [40, 30]])


def is_trained_on(model, data):
    return bool(
        TrainingRecord.parse(read_metadata(model).seen).find_trained_sequences(
            open_dataset(str(data), "train").sequences
        )
    )


def perturb_decoder(model):
    """Returns the metadata and variables of `model`, with the parameters outside its encoder scaled."""
    metadata, variables = read_model(model)

    def scale_parameter(path, array):
        return array if "backbone" in jax.tree_util.keystr(path) else array * np.float32(1.1) + np.float32(0.01)

    return metadata, variables | {"params": jax.tree.map_with_path(scale_parameter, variables["params"])}


def stub_fit_stages(recipe, variables, stages):
    yield from [variables] * len(stages)


def get_encoder_bytes(model):
    return {name: tensor.tobytes() for name, tensor in read_stored_tensors(model)[1].items() if "backbone" in name}


@pytest.fixture(scope="module")
def adaptation(source_model, tmp_path_factory):
    """One real adaptation: its directory, its result, and the name of the frame that each step trained on."""
    root, training_frames, build_example = tmp_path_factory.mktemp("adapted"), [], CachedAugmentations.build_example
    write_labelled_clip(root)
    (root / "temporary").mkdir()

    def spy_on_examples(self, context):
        example = build_example(self, context)
        assert example["frames"].shape == (32, 32, 3)
        training_frames.append(context.sequence.frames.get_name(0))
        return example

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(root / "temporary"))
        patch.setattr(CachedAugmentations, "build_example", spy_on_examples)
        options = {"labels": root / "labels", "config": {"steps": 60, "views": 9, "optimizer.learning_rate": 0.02}}
        result = vsd_jax.adapt(source_model, root / "clip", root / "mine.safetensors", **options)
    return SimpleNamespace(root=root, result=result, training_frames=training_frames)


@pytest.fixture
def skip_training(monkeypatch):
    """Makes each stage return the source model."""
    monkeypatch.setattr(fine_tuning, "fit_stages", stub_fit_stages)


def test_only_the_second_half_of_the_steps_trains_on_the_held_out_frame(adaptation):
    frames = adaptation.training_frames
    assert (len(frames), set(frames[:30]), set(frames[30:])) == (60, {"1", "7"}, {"1", "4", "7"})


def test_held_out_iou_improves(adaptation):
    assert adaptation.result.proof.before.iou < 0.4 and adaptation.result.proof.after.iou > 0.7


def test_a_successful_result_prints_its_iou_without_warnings(adaptation):
    text = str(adaptation.result)
    assert f"after   IoU {adaptation.result.proof.after.iou:.3f}" in text
    assert "WORSE" not in text and "training score" not in text


def test_only_the_output_files_remain(adaptation):
    assert {path.name for path in adaptation.root.iterdir() if path.is_file()} == {"mine.safetensors", "mine-proof.png"}
    assert not [*(adaptation.root / "temporary").iterdir()]


def test_the_image_grid_has_a_row_for_each_shown_frame(adaptation):
    assert Image.open(adaptation.result.sheet).height > 5 * 240


def test_only_decoder_parameters_change(source_model, adaptation):
    before, after = (flatten_dict(read_model(path)[1]) for path in (source_model, adaptation.result.model))
    changed = {path[:2] for path in before if not np.array_equal(before[path], after[path])}
    assert changed == {("params", "unit"), ("params", "head")}


def test_the_model_keeps_the_source_defaults(source_model, adaptation):
    metadata = read_metadata(adaptation.result.model)
    assert metadata._replace(seen="", training={}) == read_metadata(source_model)._replace(seen="")
    assert (metadata.image_size, metadata.inference_size) == (16, 32)


def test_the_model_records_its_settings_without_paths(adaptation):
    metadata = read_metadata(adaptation.result.model)
    assert metadata.training["adapt.steps"] == 60 and str(adaptation.root) not in json.dumps(metadata)


def test_the_training_record_extends_that_of_the_source(source_model, adaptation):
    assert is_trained_on(adaptation.result.model, adaptation.root / "clip")
    assert is_trained_on(adaptation.result.model, source_model.with_name("pretraining"))


def test_a_flow_model_adapts_to_strokes_on_one_frame(source_model, tmp_path, capsys):
    model = vsd_jax.load(write_tiny_model(tmp_path / "flow.safetensors", "pointwise-flow"), size=48, runtime="jax")
    clip, labels = write_test_video(tmp_path / "clip.mp4", 8), write_labelme_shapes(tmp_path / "000003.json", *STROKES)
    adapted = model.adapt(clip, tmp_path / "mine.safetensors", labels=labels, config={"steps": 2, "views": 2})
    assert "There is no score" in capsys.readouterr().err
    assert adapted.size == (48, 48) and read_metadata(tmp_path / "mine.safetensors").inference == {"size": 48}
    assert not np.array_equal(adapted.predict(clip), model.predict(clip))


def test_a_source_trained_on_the_clip_gives_training_scores(adaptation, skip_training, tmp_path):
    root, output = adaptation.root, tmp_path / "again.safetensors"
    result = vsd_jax.adapt(adaptation.result.model, root / "clip", output, labels=root / "labels")
    assert "training scores, not held-out" in str(result)


def test_a_long_video_with_one_labelled_frame_is_recorded(source_model, skip_training, tmp_path):
    clip = write_test_video(tmp_path / "clip.mp4", fine_tuning.MAX_HASHED_FRAMES + 20)
    labels = save_image(tmp_path / "160.png", np.eye(48, 64, dtype=bool))
    assert is_trained_on(vsd_jax.adapt(source_model, clip, tmp_path / "mine.safetensors", labels=labels).model, clip)


@pytest.fixture(scope="module")
def fixed_camera(source_model, tmp_path_factory):
    """A directory with a long, low-motion clip, two disjoint sets of labels, and a model adapted to the first set."""
    root = tmp_path_factory.mktemp("fixed-camera")
    frame_count, size = fine_tuning.MAX_HASHED_FRAMES + 20, (120, 160)
    frames = map(av.VideoFrame.from_ndarray, make_orbit_frames(frame_count))
    write_test_video(root / "clip.mp4", frame_count, size=size, convert_frame=lambda _: next(frames))
    for name, indices in {"first": (50, 160, 270), "second": (31, 111)}.items():
        for index in indices:
            save_image(root / name / f"{index:06d}.png", np.eye(*size, dtype=bool))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fine_tuning, "fit_stages", stub_fit_stages)
        vsd_jax.adapt(source_model, root / "clip.mp4", root / "mine.safetensors", labels=root / "first")
    return root


def test_a_long_fixed_camera_clip_is_recorded(fixed_camera):
    assert is_trained_on(fixed_camera / "mine.safetensors", fixed_camera / "clip.mp4")


def test_new_labels_on_a_recorded_long_clip_give_training_scores(fixed_camera, skip_training, tmp_path):
    model, clip, labels = (fixed_camera / name for name in ("mine.safetensors", "clip.mp4", "second"))
    assert vsd_jax.adapt(model, clip, tmp_path / "again.safetensors", labels=labels).proof.has_leakage


@pytest.mark.parametrize("separate_labels", [False, True])
def test_foreground_strokes_alone_are_accepted(source_model, skip_training, tmp_path, separate_labels):
    save_image(tmp_path / "set/a.png", create_smooth_image(0))
    annotation = write_labelme_shapes(tmp_path / "set/a.json", ("object", "line", [[6, 8], [20, 8]]))
    labels = annotation if separate_labels else None
    assert vsd_jax.adapt(source_model, tmp_path / "set", tmp_path / "mine.safetensors", labels=labels).model.exists()


def test_strokes_give_no_iou(source_model, skip_training, tmp_path):
    for index in (1, 4):
        write_labelme_shapes(tmp_path / "labels" / f"{index:06d}.json", *STROKES)
    clip = write_test_video(tmp_path / "clip.mp4", 8)
    result = vsd_jax.adapt(source_model, clip, tmp_path / "mine.safetensors", labels=tmp_path / "labels")
    assert result.proof.before.iou is None and result.proof.after.iou is None
    assert "IoU 0" not in str(result) and "only strokes" in str(result)


@pytest.fixture(scope="module")
def quantized_adaptation(source_model, tmp_path_factory):
    """An int8 source, the model adapted from it by a stub fit, and the variables that validation scored."""
    root, scored, score_frames = tmp_path_factory.mktemp("quantized"), [], ModelComparison.score_frames
    source = write_tiny_model(root / "source.safetensors", "wide", bits=8, inference={"size": 32})
    _, perturbed = perturb_decoder(source)
    write_labelled_clip(root)

    def spy_on_scoring(self, adapted, frames):
        scored.append(adapted.runtime.variables)
        return score_frames(self, adapted, frames)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fine_tuning, "fit_stages", lambda recipe, _, stages: stub_fit_stages(recipe, perturbed, stages))
        patch.setattr(ModelComparison, "score_frames", spy_on_scoring)
        result = vsd_jax.adapt(source, root / "clip", root / "mine.safetensors", labels=root / "labels")
    return SimpleNamespace(source=source, output=result.model, scored_variables=scored[0])


def test_each_tensor_keeps_the_storage_type_of_the_source(quantized_adaptation):
    paths = quantized_adaptation.source, quantized_adaptation.output
    expected, actual = ({name: tensor.dtype for name, tensor in read_stored_tensors(path)[1].items()} for path in paths)
    assert actual == expected and list(expected.values()).count(np.int8) == 2


def test_validation_scores_the_weights_as_stored(quantized_adaptation):
    stored = flatten_dict(read_model(quantized_adaptation.output)[1])
    unquantized = flatten_dict(perturb_decoder(quantized_adaptation.source)[1])
    np.testing.assert_equal(jax.device_get(flatten_dict(quantized_adaptation.scored_variables)), stored)
    assert 0 < max(np.abs(stored[path] - unquantized[path]).max() for path in stored) < 0.01


@pytest.fixture(scope="module")
def adapted_bundled_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundled") / "mine.safetensors"
    fine_tuning._write_in_source_format(path, *perturb_decoder("shadow"), "shadow")
    return path


def test_an_adapted_bundled_model_is_as_large_as_its_source(adapted_bundled_model):
    assert adapted_bundled_model.stat().st_size == pytest.approx(resolve_model_path("shadow").stat().st_size, rel=0.01)


def test_a_five_bit_encoder_is_copied_into_the_adapted_file(adapted_bundled_model):
    assert get_encoder_bytes(adapted_bundled_model) == get_encoder_bytes("shadow")
    assert not read_metadata(adapted_bundled_model).borrowed


@pytest.mark.parametrize("output", ["s3://bucket/mine.safetensors", Path("gs://bucket/mine.safetensors")])
def test_a_url_output_is_rejected(source_model, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(vsd_jax.InputError, match="is a URL"):
        vsd_jax.adapt(source_model, "clip", output)


def test_an_interrupted_run_leaves_no_file_or_thread(source_model, tmp_path, monkeypatch, capsys):
    def interrupt_training(*_):
        raise KeyboardInterrupt

    write_labelled_clip(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TrainingRun, "step", interrupt_training)
    assert main(["adapt", "clip", "--labels=labels", f"--model={source_model}", "--output=mine.safetensors"]) == 130
    assert capsys.readouterr().err == "interrupted\n" and not [*tmp_path.glob("mine*")]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("prefetch", "validation"))]


def test_a_diverged_run_writes_no_model(source_model, tmp_path):
    write_labelled_clip(tmp_path)
    options = {"labels": tmp_path / "labels", "config": {"steps": 8, "optimizer.learning_rate": 1e38}}
    with pytest.raises(vsd_jax.InputError, match="diverged"):
        vsd_jax.adapt(source_model, tmp_path / "clip", tmp_path / "mine.safetensors", **options)
    assert not [*tmp_path.glob("mine*")]


@pytest.mark.parametrize(
    ("frame_count", "expected"), [(1, []), (2, [1]), (5, [1, 3]), (600, [51, 151, 251, 351, 451, 551])]
)
def test_every_second_frame_is_held_out_up_to_six(frame_count, expected):
    assert fine_tuning.select_validation_frames(list(range(frame_count))) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output=mine.safetensors"], "has no labels"),
        (["--labels=labels", "--output=mine.png"], "ends in .safetensors"),
        (["--labels=labels", "--output=existing.safetensors"], "existing.safetensors exists. Add --overwrite"),
        (["--labels=labels", "--output=grid.safetensors"], "grid-proof.png exists. Add --overwrite"),
        (["--labels=labels", "--output=source.safetensors", "--overwrite"], "is the input"),
        (["--labels=labels", "--output=mine.safetensors", "--config.teacher=shadow"], "takes no config key teacher"),
        (["--labels=labels", "--output=mine.safetensors", "--config.steps=0"], "steps must be at least 1"),
    ],
)
def test_invalid_arguments_change_no_file(source_model, tmp_path, monkeypatch, capsys, flags, message):
    write_labelled_clip(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "source.safetensors").symlink_to(source_model)
    for name in ("existing.safetensors", "grid-proof.png"):
        (tmp_path / name).write_text("mine")
    expected_files = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert main(["adapt", "clip", "--model=source.safetensors", *flags]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == expected_files
