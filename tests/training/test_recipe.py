"""Config variants, overrides and their error messages."""

import pytest
from vsd_jax.configs import sanet, stict, tenet

from tests.helpers.training import TOY_CONFIG
from vsd_jax.cli import main
from vsd_jax.training.recipe import load_recipe
from vsd_jax.training.settings import get_result_settings


@pytest.mark.parametrize(
    "spec",
    [
        f"{module.__name__.rpartition('.')[2]}:{variant}"
        for module in (sanet, stict, tenet)
        for variant in module.VARIANTS
        if variant not in ("finetune", "bystanders")  # these require init_from
    ],
)
def test_every_variant_changes_its_config(spec):
    assert load_recipe(spec).config.to_dict() != load_recipe(spec.partition(":")[0]).config.to_dict()


@pytest.mark.parametrize("variant", ["", "demo", "small"])
def test_supervised_baseline_differs_from_stict_only_in_method(variant):
    baseline, semi_supervised = (load_recipe(f"{name}:{variant}").config for name in ("sanet", "stict"))
    assert baseline.data.eval == semi_supervised.data.eval
    baseline, semi_supervised = get_result_settings(baseline.to_dict()), get_result_settings(semi_supervised.to_dict())
    assert [key for key in baseline if baseline[key] != semi_supervised[key]] == ["method"]


def test_default_workdir_depends_only_on_keys_that_affect_the_result():
    def get_workdir(**keys):
        return load_recipe("stict:demo", keys).get_default_workdir()

    assert get_workdir().name.startswith("stict-demo-")
    assert get_workdir() == get_workdir(log_every="3", parallel="pmap", seed="0") != get_workdir(seed="1")


def test_string_override_is_parsed_as_the_type_of_its_key():
    keys = {"remat": "True", "model.decoder_widths": "(8, 8, 4, 4)", "optimizer.learning_rate": "1"}
    config = load_recipe("tenet:demo", keys).config
    assert (config.remat, config.model.decoder_widths, config.optimizer.learning_rate) == (True, (8, 8, 4, 4), 1.0)


def test_overriding_epochs_resets_steps():
    config = load_recipe("tenet:demo", {"epochs": "2"}).config
    assert (config.epochs, config.steps) == (2.0, 0)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (3, 1)),
        ({"data.eval": "rendered:shadow-stills"}, (3, 1)),
        ({"set_weights": ""}, ()),
        ({"data.labelled": "rendered:shadow-stills"}, ()),
        ({"data.labelled": "rendered:shadow-stills", "set_weights": "2"}, (2,)),
    ],
)
def test_overriding_training_data_resets_set_weights(tmp_path, keys, expected):
    path = tmp_path / "weighted.py"
    path.write_text("from vsd_jax.configs.sanet import get_config\nVARIANTS = {'weighted': {'set_weights': (3, 1)}}")
    assert load_recipe(f"{path}:weighted", keys).config.set_weights == expected


@pytest.mark.parametrize("key", ["pretrained", "model.encoder"])
def test_encoder_matches_pretrained_weights(key):
    config = load_recipe("sanet", {key: "resnet34"}).config
    assert config.pretrained == config.model.encoder == "resnet34"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=stict:demo", "--config.stepz=3"], "Did you mean 'steps'?"),
        (["--config=sanet:demo", "--config.method=stict"], "The config decides the method"),
        (["--config=stict:dmeo"], "Did you mean 'demo'?"),
        (["--config=configs/stcit.py"], "There is no config configs/stcit.py"),
        (["--config=stict:demo", "--config.steps=many"], "steps takes a value like 1000"),
        (["--config=stict:demo", "--config.steps"], "has no value"),
        (["--config=stict:demo", "--steps=3"], "--config.KEY=VALUE"),
        (["--config=stict:demo", "--config.batch_size=0"], "batch_size must be at least 1"),
        (["--config=stict:demo", "--config.interpolation=rbg"], "Did you mean 'rgb'?"),
        (["--config=stict:demo", "--config.eval.protocol=sbu2"], "Did you mean 'sbu'?"),
        (["--config=stict:demo", "--config.data.labelled=nowhere"], "nowhere does not exist"),
        (["--config=stict:demo", "--config.data.unlabelled=empty"], "empty"),
        (["--config=stict:demo", "--config.data.unlabelled="], "--config.data.unlabelled=PATH"),
        (["--config=stict:demo", "--config.data.eval=nowhere"], "nowhere does not exist"),
        (["--config=stict:demo", "--config.pretrained=resnet19"], "resnet18, resnet34, resnet50"),
        (["--config=sanet:demo,finetune"], "needs --config.init_from"),
        (["--config=sanet:demo", "--config.init_from=nowhere"], "There is no model nowhere"),
        (["--config=stict"], "The variant :demo needs no data"),
        (["--config=tenet"], "DAVIS does not exist. Download"),
        ([f"--config={TOY_CONFIG}", "--processes=2"], "--coordinator=HOST:PORT"),
    ],
)
def test_invalid_argument_is_rejected_before_creating_the_workdir(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    assert main(["train", *arguments]) == 1
    error = capsys.readouterr().err
    assert message in error and len(error.replace(str(tmp_path), "")) < 700
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]
