"""Pseudo-labels from a teacher model."""

import shutil

import numpy as np
import pytest

import vsd_jax
from tests.helpers import paths
from tests.helpers.training import create_overrides
from vsd_jax.datasets.specs import open_dataset
from vsd_jax.training.distillation import label_with_teacher
from vsd_jax.training.recipe import load_recipe
from vsd_jax.training.run import TrainingRun
from vsd_jax.training.workdir import Workdir

TEACHER = str(paths.FORMATS / "v1" / "workdir")
OVERRIDES = create_overrides("sanet:demo", teacher=TEACHER, data__taught="rendered:salient-stills")


def test_teacher_predictions_replace_the_masks():
    (dataset,) = label_with_teacher([open_dataset("rendered:shadow-videos", "eval")], TEACHER)
    video = dataset.sequences[0]
    assert sorted(video.masks) == [1, 9]
    expected = vsd_jax.load(TEACHER).predict(next(video.frames.read(9, 10)))
    np.testing.assert_allclose(video.masks[9]() / 255, expected, atol=0.003)


def test_batch_includes_soft_pseudo_labels():
    batch = TrainingRun(load_recipe("sanet:demo", OVERRIDES)).batches.get_batch(0)
    assert batch["taught"]["masks"].shape == batch["stills"]["masks"].shape
    assert len(np.unique(batch["taught"]["masks"])) > 10


def test_metadata_omits_the_teacher_path():
    assert load_recipe("sanet:demo", OVERRIDES).create_metadata().training["teacher"] == "a file"


def test_changed_teacher_file_prevents_resuming(tmp_path):
    teacher = shutil.copy(f"{TEACHER}/model.safetensors", tmp_path)
    recipe = load_recipe("sanet:demo", OVERRIDES | {"teacher": teacher})
    datasets, workdir = TrainingRun(recipe).datasets, Workdir(tmp_path / "run")
    workdir.path.mkdir()
    workdir.write_run(recipe, datasets, 1)
    workdir.check_resumable(recipe, datasets)
    shutil.copy(paths.FORMATS / "v2" / "workdir" / "model.safetensors", teacher)
    with pytest.raises(vsd_jax.InputError, match=r"teacher: .* changed"):
        workdir.check_resumable(recipe, datasets)


def test_teacher_without_data_is_rejected():
    with pytest.raises(vsd_jax.InputError, match="Set both keys"):
        load_recipe("sanet:demo", {"teacher": TEACHER})
