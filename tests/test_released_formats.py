"""Files written by each released format version must keep working. Never regenerate these fixtures."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import vsd_jax
from tests.helpers import paths
from tests.helpers.training import are_trees_equal, read_metrics, read_untimed_metrics, spawn_process, wait_for_exit
from vsd_jax.cli import main
from vsd_jax.datasets.specs import open_dataset
from vsd_jax.media.resize import resize
from vsd_jax.models.weights.model_file import BUNDLED_MODELS, read_metadata, read_model
from vsd_jax.training.loop import train
from vsd_jax.training.recipe import load_recipe
from vsd_jax.training.run import TrainingRun
from vsd_jax.training.workdir import Workdir, restore_original_recipe

V1 = paths.FORMATS / "v1"
V1_COMMAND = json.loads((V1 / "command.json").read_text())
V2 = V1.with_name("v2")
V2_COMMANDS = json.loads((V2 / "commands.json").read_text())
V1_DEMO_VIDEOS = "rendered:shadow-videos"
RELEASED_WORKDIR_NAMES = {
    "sanet:demo": "sanet-demo-d3b5b3d1",
    "stict:demo": "stict-demo-c960d45f",
    "stict:demo,strong": "stict-demo-strong-6afd8208",
    "tenet:demo": "tenet-demo-5be35549",
}
GRADIENT_VIDEO = (np.indices((3, 32, 32, 3)) * np.array([40, 3, 5, 70]).reshape(4, 1, 1, 1, 1)).sum(0).astype(np.uint8)


@pytest.mark.parametrize(("name", "model"), [("workdir", "workdir"), ("tenet", "tenet.safetensors")])
def test_version_1_model_predicts_the_stored_maps(name, model):
    maps = vsd_jax.load(V1 / model, dtype="float32").predict(GRADIENT_VIDEO)
    np.testing.assert_allclose(maps, np.load(V1 / "predictions.npz")[name], atol=2e-3)
    assert maps.std() > 0.01


def test_finished_version_1_workdir_restores_its_model_from_its_checkpoint(tmp_path, capsys):
    workdir = shutil.copytree(V1 / "workdir", tmp_path / "moved")
    (workdir / "model.safetensors").unlink()
    assert main([*V1_COMMAND, f"--workdir={workdir}"]) == 0
    assert "Resuming from step 2 of 2" in capsys.readouterr().err
    assert are_trees_equal(read_model(workdir)[1], read_model(V1 / "workdir")[1])
    assert read_metrics(workdir) == read_metrics(V1 / "workdir")


def test_unfinished_version_1_workdir_resumes_with_the_logged_metrics(tmp_path, capsys):
    """The fixture has the checkpoint of step 2 and the log of all four steps."""
    workdir = shutil.copytree(V1 / "unfinished", tmp_path / "moved")
    assert main([*V1_COMMAND, "--config.steps=4", "--config.weights.spatial=0", f"--workdir={workdir}"]) == 0
    assert "Resuming from step 2 of 4" in capsys.readouterr().err and read_metadata(workdir).step == 4
    for actual, expected in zip(read_untimed_metrics(workdir), read_untimed_metrics(V1 / "unfinished"), strict=True):
        assert actual == pytest.approx(expected, rel=2e-3)
    assert read_metrics(workdir)[-1]["seconds"] != read_metrics(V1 / "unfinished")[-1]["seconds"]


@pytest.mark.parametrize(("name", "model"), [("workdir", "workdir"), ("lean_tenet", "lean_tenet.safetensors")])
def test_version_2_model_predicts_the_stored_maps(name, model):
    maps = vsd_jax.load(V2 / model, dtype="float32", steady=False).predict(GRADIENT_VIDEO)
    np.testing.assert_allclose(maps, np.load(V2 / "predictions.npz")[name], atol=2e-3)


def test_version_2_plugin_model_predicts_the_stored_maps(tmp_path):
    """Runs in a subprocess, because the released plug-in registers the same names as today's example."""
    np.save(array_path := tmp_path / "array.npy", GRADIENT_VIDEO)
    code = (
        "import sys, numpy, vsd_jax; model, plugin, path = sys.argv[1:]\n"
        "numpy.save(path, vsd_jax.load(model, dtype='float32', plugins=[plugin]).predict(numpy.load(path)))"
    )
    wait_for_exit(
        spawn_process([str(V2 / "plugin.safetensors"), str(V2 / "plugin.py"), str(array_path)], module=("-c", code))
    )
    np.testing.assert_allclose(np.load(array_path), np.load(V2 / "predictions.npz")["plugin"], atol=2e-3)


def test_finished_version_2_workdir_restores_its_model_from_its_checkpoint(tmp_path):
    workdir = shutil.copytree(V2 / "workdir", tmp_path / "moved")
    (workdir / "model.safetensors").unlink()
    assert main([*V2_COMMANDS["workdir"], f"--workdir={workdir}"]) == 0
    assert are_trees_equal(read_model(workdir)[1], read_model(V2 / "workdir")[1])


def test_unfinished_version_2_workdir_resumes_with_the_logged_metrics(tmp_path, capsys):
    """The fixture has the checkpoint of step 2 and the log of all four steps, with AdamW, warm-up and cosine decay."""
    workdir = shutil.copytree(V2 / "unfinished", tmp_path / "moved")
    assert main([*V2_COMMANDS["unfinished"], f"--workdir={workdir}"]) == 0
    assert "Resuming from step 2 of 4" in capsys.readouterr().err
    for actual, expected in zip(read_untimed_metrics(workdir), read_untimed_metrics(V2 / "unfinished"), strict=True):
        assert actual == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("has_explicit_path", [True, False])
def test_version_1_demo_run_keeps_its_training_videos(has_explicit_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = load_recipe("stict:demo", {"data.unlabelled": V1_DEMO_VIDEOS, "data.eval": V1_DEMO_VIDEOS})
    current = load_recipe("stict:demo")
    assert original.get_default_workdir().name == "stict-demo-f16f8846" != current.get_default_workdir().name
    workdir = Workdir(tmp_path / "elsewhere" if has_explicit_path else original.get_default_workdir())
    with workdir.lock():
        workdir.write_run(original, TrainingRun(original).datasets, 1000)
    assert restore_original_recipe(current, workdir.path if has_explicit_path else None).config == original.config
    assert restore_original_recipe(current, tmp_path / "new").config == current.config


def test_version_1_demo_run_replaces_videos_used_only_for_evaluation(tmp_path):
    original, current = load_recipe("sanet:demo", {"data.eval": V1_DEMO_VIDEOS}), load_recipe("sanet:demo")
    with (workdir := Workdir(tmp_path / "run")).lock():
        workdir.write_run(original, TrainingRun(original).datasets, 1000)
    assert restore_original_recipe(current, workdir.path).config.data.eval == ("rendered:street-videos",)


@pytest.mark.parametrize("has_explicit_path", [True, False])
def test_run_from_a_replaced_bundled_model_keeps_its_architecture(has_explicit_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = dict(flag.removeprefix("--config.").split("=") for flag in V1_COMMAND[2:] if "model." not in flag)
    del keys["image_size"]
    original = load_recipe("stict:demo", keys | {"init_from": str(V1 / "workdir"), "data.unlabelled": V1_DEMO_VIDEOS})
    original.config.init_from = "shadow"
    workdir = shutil.copytree(V1 / "workdir", "elsewhere" if has_explicit_path else original.get_default_workdir())
    record = json.loads(Path(workdir, "config.json").read_text()) | {"init_from": "shadow"}
    Path(workdir, "config.json").write_text(json.dumps(record))
    Path(workdir, "model.safetensors").unlink()
    current = load_recipe("stict:demo", keys | {"init_from": "shadow"})
    assert current.config.model.encoder != "tiny"
    assert train(current, workdir if has_explicit_path else None).path == Path(workdir).resolve()
    assert are_trees_equal(read_model(workdir)[1], read_model(V1 / "workdir")[1])


@pytest.mark.parametrize(("spec", "name"), RELEASED_WORKDIR_NAMES.items())
def test_default_workdir_name_is_unchanged(spec, name):
    """Fails if a config gains a key that `migrations.ADDED_KEY_DEFAULTS` does not list."""
    assert load_recipe(spec).get_default_workdir().name == name


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_bundled_model_is_at_most_16_megabytes(name):
    assert BUNDLED_MODELS[name].stat().st_size <= 16_000_000


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_bundled_model_has_a_complete_training_record(name):
    assert read_metadata(name).seen.startswith(("grid8:", "grid8,"))


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_only_large_bundled_models_download_their_encoder(name):
    assert bool(read_metadata(name).borrowed) == name.endswith("-large")


def test_bundled_moving_shadow_model_separates_an_object_from_its_faint_shadow():
    (image,) = open_dataset("rendered:shadow-stills", "eval").sequences[0].frames.read(0, 1)
    frame = (background := resize(image, (252, 252))).copy()
    frame[140:200, 60:190], frame[60:150, 100:150] = 0.75 * frame[140:200, 60:190], (200, 30, 40)
    shadow, objects = (
        vsd_jax.load("shadow-moving", reference_frame=background, map=name).predict(frame) > 0.5
        for name in ("prediction", "object")
    )
    assert shadow[160:190, 70:180].mean() > 0.9 and shadow[:130].mean() < 0.02
    assert objects[70:140, 110:140].mean() > 0.9 and objects[160:].mean() < 0.02


@pytest.mark.parametrize("name", sorted(BUNDLED_MODELS.keys() - {"shadow-moving"}))
def test_bundled_model_segments_unseen_rendered_images(name):
    if read_metadata(name).borrowed and not os.environ.get("VSD_DOWNLOAD"):
        pytest.skip("set VSD_DOWNLOAD=1 to download the encoder")
    spec = "rendered:shadow-stills" if name.startswith("shadow") else "rendered:salient-stills"
    model, images = vsd_jax.load(name), open_dataset(spec, "eval").sequences[:16]
    maps = np.array([model.predict(next(image.frames.read(0, 1))) for image in images])
    foreground = np.array([image.masks[0]() > 0 for image in images])
    assert maps[foreground].mean() > 0.5 > 0.3 > maps[~foreground].mean()
