"""Training, prediction and export of the network that reads a background."""

import jax
import numpy as np
import PIL.Image
import pytest
from flax.traverse_util import flatten_dict

import vsd_jax
from tests.helpers.inference import render_texture
from vsd_jax.cli import main
from vsd_jax.datasets.types import Dataset, Sequence
from vsd_jax.inference.runtimes.onnx_runtime import create_session
from vsd_jax.media.images import ImageFrames
from vsd_jax.models import load_pretrained, moving_shadow
from vsd_jax.models.layers import Mode
from vsd_jax.models.variables import init_variables
from vsd_jax.training.distillation import label_with_teacher
from vsd_jax.training.loop import train
from vsd_jax.training.recipe import load_recipe

pytestmark = pytest.mark.xdist_group("moving_shadow")
BACKGROUND = render_texture(0, 96)[:64, :64]
FRAME = np.where(np.pad(np.ones((20, 20, 1), bool), ((22, 22), (22, 22), (0, 0))), BACKGROUND // 2, BACKGROUND)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    recipe = load_recipe(
        "moving_shadow:demo", {"steps": 40, "batch_size": 4, "dtype": "float32", "inference.int8": False}
    )
    return train(recipe, tmp_path_factory.mktemp("moving")).model_file


@pytest.fixture(scope="module")
def expected_object_map(model_path):
    """The object map of FRAME from the Flax module."""
    module, variables = load_pretrained(model_path)
    return jax.nn.sigmoid(jax.jit(module.apply)(variables, FRAME[None], BACKGROUND[None]).object_logits[0])


def test_training_learns_to_compare_with_the_background(model_path):
    shadow = vsd_jax.load(model_path, reference_frame=BACKGROUND).predict(FRAME)
    assert shadow[26:38, 26:38].mean() > 2 * shadow[:12].mean()


def test_training_changes_only_the_comparison_network(model_path):
    module, variables = load_pretrained(model_path)
    initial, trained = flatten_dict(init_variables(module, 0)), flatten_dict(variables)
    assert {path[1] for path in trained if not np.array_equal(initial[path], trained[path])} == {"comparison"}


@pytest.mark.parametrize("is_training", [False, True])
def test_inference_detector_weight_favours_shadows_only_in_inference(model_path, monkeypatch, is_training):
    module, variables = load_pretrained(model_path)
    inputs = FRAME[None], BACKGROUND[None], FRAME[None], Mode(train=is_training)

    def compute_conditional_logits():
        apply = jax.jit(lambda v: module.apply(v, *inputs, method="compare_frames", mutable="batch_stats"))
        return apply(variables)[0]["conditional"]

    default_logits = compute_conditional_logits()
    monkeypatch.setattr(moving_shadow, "INFERENCE_DETECTOR_WEIGHT", 1)
    increase = default_logits - compute_conditional_logits()
    assert increase.min() > -1e-4 and (increase.max() > 1e-2) != is_training


def test_onnx_runtime_matches_the_module(model_path, expected_object_map):
    actual = vsd_jax.load(model_path, reference_frame=BACKGROUND, map="object", runtime="onnx").predict(FRAME)
    np.testing.assert_allclose(actual, expected_object_map, atol=1e-4)


def test_exported_model_takes_the_background(model_path, expected_object_map, tmp_path):
    assert main(["export", str(model_path), str(tmp_path / "m.onnx"), "--map=object"]) == 0
    session = create_session((tmp_path / "m.onnx").read_bytes())
    (actual,) = session.run(None, {"frames": FRAME[None], "background": BACKGROUND[None]})
    np.testing.assert_allclose(actual[0], expected_object_map, atol=1e-4)


def test_inspect_counts_multiply_adds(model_path, capsys):
    assert main(["inspect", str(model_path)]) == 0
    assert "multiply-adds" in capsys.readouterr().out


def test_overlay_is_drawn_on_the_matching_frame(model_path, tmp_path):
    (tmp_path / "video").mkdir()
    for index in range(5):
        PIL.Image.fromarray(BACKGROUND + 10 * index).save(tmp_path / "video" / f"{index}.png")
    flags = f"--model={model_path}", "--folders=video", "--view=side-by-side", f"--output={tmp_path / 'out'}"
    assert main(["predict", str(tmp_path / "video"), *flags]) == 0
    for index in range(5):
        output = np.asarray(PIL.Image.open(tmp_path / "out" / f"{index}.png"))
        np.testing.assert_array_equal(output[:, :64], BACKGROUND + 10 * index)


def test_pseudo_labels_ignore_static_pixels(model_path, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(26)]
    for index, path in enumerate(paths):
        PIL.Image.fromarray(FRAME if index == 9 else BACKGROUND).save(path)
    dataset = Dataset("video", (Sequence("video", "video", ImageFrames(paths)),), "sbu")
    (video,) = label_with_teacher([dataset], str(model_path))[0].sequences
    assert sorted(video.masks) == [1, 9, 17, 25]
    assert video.ignore[9]()[:12].mean() > 200 > 50 > video.ignore[9]()[26:38, 26:38].mean()


def test_init_from_extends_a_single_image_model():
    config = load_recipe("moving_shadow").config
    assert (config.network, config.model.encoder, config.image_size) == ("moving-shadow", "dinov2-small", 168)


def test_other_methods_reject_the_network():
    with pytest.raises(vsd_jax.InputError, match="cannot train the network moving-shadow"):
        load_recipe("sanet:demo", {"network": "moving-shadow"})


def test_adapt_rejects_the_model(model_path, tmp_path):
    with pytest.raises(vsd_jax.InputError, match=r"cannot be adapted.*`shadow`"):
        vsd_jax.adapt(model_path, "rendered:shadow-stills", tmp_path / "adapted.safetensors")


def test_single_image_error_names_the_file(model_path, tmp_path, capsys):
    PIL.Image.fromarray(FRAME).save(image := tmp_path / "photo.png")
    assert main(["predict", str(image), f"--model={model_path}", f"--output={tmp_path / 'mask.png'}"]) != 0
    assert "photo.png: This model compares a video" in capsys.readouterr().err
