"""`vsd compress`: weight quantization and int8 calibration."""

import shutil
from collections import Counter

import numpy as np
import onnx
import pytest

import vsd_jax
from tests.helpers.training import run_cli
from vsd_jax.compression import Int8Comparison
from vsd_jax.export.onnx import runtime_graphs
from vsd_jax.models.weights.model_file import read_metadata, read_model, write_model

pytestmark = pytest.mark.xdist_group("model")


@pytest.fixture(scope="module", params=["sanet", "tenet"])
def calibration(request, model_files, clips, tmp_path_factory):
    """The path of a model that was calibrated on labelled frames, and the command's output."""
    path = tmp_path_factory.mktemp("calibrated") / "model.safetensors"
    return path, run_cli(["compress", str(model_files[request.param]), str(path), f"--calibrate={clips}"]).stdout


@pytest.fixture(scope="module")
def unlabelled_frames(clips, tmp_path_factory):
    return shutil.copytree(clips / "train" / "images" / "scene000", tmp_path_factory.mktemp("unlabelled") / "frames")


@pytest.fixture(scope="module")
def unchecked_model(model_files, unlabelled_frames, tmp_path_factory):
    """The path of a model that was calibrated without labels."""
    path = tmp_path_factory.mktemp("unchecked") / "model.safetensors"
    run_cli(["compress", str(model_files["sanet"]), str(path), f"--calibrate={unlabelled_frames}"])
    return path


@pytest.fixture(scope="module")
def quantized_model(model_files, tmp_path_factory):
    path = tmp_path_factory.mktemp("quantized") / "model.safetensors"
    run_cli(["compress", str(model_files["sanet"]), str(path)])
    return path


def test_calibration_reports_whether_int8_is_the_default(calibration):
    path, output = calibration
    assert "On 12 labelled frames" in output
    assert read_metadata(path).inference.get("int8", False) == ("will predict in int8" in output)


def test_calibrated_graph_uses_integer_convolutions(calibration):
    metadata, variables = read_model(calibration[0])
    graph = runtime_graphs.build_runtime_graph(
        "encode", metadata.build_network(), variables, (64, 32), 0, metadata.ranges
    )
    op_counts = Counter(node.op_type for node in onnx.load_from_string(graph).graph.node)
    assert op_counts["QLinearConv"] > 4 * op_counts["Conv"] and op_counts["QLinearAdd"]


def test_int8_predictions_are_close_to_float32(calibration, clips):
    image = clips / "train" / "images" / "scene000" / "0.png"
    expected, actual = (vsd_jax.load(calibration[0], dtype=dtype).predict(image) for dtype in ("float32", "int8"))
    assert 0 < np.abs(expected - actual).mean() < 0.25 * expected.std()


@pytest.mark.parametrize(
    ("ber", "s_measure", "expected"),
    [
        ((3.0, 3.09), (0.9, 0.898), True),
        ((3.0, 2.0), (0.9, 0.95), True),
        ((3.0, 3.11), (0.9, 0.9), False),
        ((3.0, 3.0), (0.9, 0.896), False),
    ],
)
def test_int8_check_passes_only_within_tolerance(ber, s_measure, expected):
    assert Int8Comparison(1, ber, s_measure).is_within_tolerance == expected


def test_calibration_without_labels_does_not_enable_int8(unchecked_model):
    assert read_metadata(unchecked_model).ranges and not vsd_jax.load(unchecked_model).runtime.int8


def test_changing_the_size_discards_the_calibration(unchecked_model, tmp_path):
    run_cli(["compress", str(unchecked_model), str(tmp_path / "larger.safetensors"), "--size=64"])
    assert not read_metadata(tmp_path / "larger.safetensors").ranges


def test_unchecked_calibration_does_not_replace_dynamic_int8(model_files, unlabelled_frames, tmp_path):
    source, output = tmp_path / "source.safetensors", tmp_path / "output.safetensors"
    metadata, variables = read_model(model_files["sanet"])
    write_model(source, metadata._replace(inference={"int8": True}), variables)
    output.touch()
    run_cli(["compress", str(source), str(output), f"--calibrate={unlabelled_frames}", "--overwrite"])
    assert read_metadata(output).inference["int8"] and not read_metadata(output).ranges


@pytest.mark.parametrize(
    ("stored", "flags", "expected"), [(True, [], True), (True, ["--no-refine"], False), (False, ["--refine"], True)]
)
def test_refine_flag_sets_the_default_of_the_new_file(model_files, tmp_path, stored, flags, expected):
    source, output = tmp_path / "source.safetensors", tmp_path / "output.safetensors"
    metadata, variables = read_model(model_files["sanet"])
    write_model(source, metadata._replace(inference={"refine": stored}), variables)
    run_cli(["compress", str(source), str(output), *flags])
    assert read_metadata(output).inference["refine"] is expected


def test_keyframe_interval_is_rejected_for_a_network_with_temporal_context(model_files, tmp_path):
    arguments = [str(model_files["tenet"]), str(tmp_path / "output.safetensors"), "--keyframe-interval=auto"]
    assert "neighbouring frames" in run_cli(["compress", *arguments], 1).stderr


def test_input_is_never_overwritten(model_files):
    assert (
        "is the input"
        in run_cli(["compress", str(model_files["sanet"]), str(model_files["sanet"]), "--overwrite"], 1).stderr
    )


def test_existing_output_requires_overwrite(model_files, quantized_model):
    assert "--overwrite" in run_cli(["compress", str(model_files["sanet"]), str(quantized_model)], 1).stderr


def test_quantized_file_is_less_than_half_the_size(model_files, quantized_model):
    assert quantized_model.stat().st_size < 0.5 * model_files["sanet"].stat().st_size


def test_quantization_error_is_at_most_half_a_step(model_files, quantized_model):
    original, quantized = (
        read_model(path)[1]["params"]["backbone"]["layer3_0"]["unit2"]["kernel"]
        for path in (model_files["sanet"], quantized_model)
    )
    assert quantized.dtype == np.float32 and 0 < np.abs(original - quantized).max() <= np.abs(original).max() / 253
