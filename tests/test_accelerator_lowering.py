"""Lowers train steps and inference for CUDA and TPU on any machine, with abstract arrays and no compilation."""

import re
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import jax
import numpy as np
import pytest

from benchmarks.accelerator import TRAINING_DATA_KEYS, create_training_overrides
from vsd_jax.export.forward import decode_window, encode_frames, get_input_shapes
from vsd_jax.models.encoders import dinov2
from vsd_jax.models.layers import Mode
from vsd_jax.models.network import Inputs
from vsd_jax.models.precision import choose_dtype
from vsd_jax.models.variables import get_variable_shapes
from vsd_jax.models.weights.model_file import BUNDLED_MODELS, read_metadata
from vsd_jax.training.initialization import create_abstract_state
from vsd_jax.training.recipe import load_recipe
from vsd_jax.training.run import TrainingRun

BACKENDS = {"cuda": "gpu", "tpu": "tpu"}  # `jax.default_backend()`, by lowering platform
DEVICES = {
    "cuda": SimpleNamespace(
        client=SimpleNamespace(platform_version="PJRT C API\ncuda 13000"), compute_capability="9.0"
    ),
    "tpu": SimpleNamespace(client=SimpleNamespace(platform_version="PJRT C API\nTFRT TPU v5")),
}
CUDNN_VERSION, BATCH_SIZE = 91300, 8
# The kernel's height and width, and the dtype, of each forward convolution
CONVOLUTION_PATTERN = re.compile(r"stablehlo\.convolution.*f\]x\[0, 1, i, o\].*, tensor<(\d+x\d+)x\d+x\d+x(\w+)>\) ->")

pytestmark = pytest.mark.xdist_group("accelerator_lowering")


@pytest.fixture(scope="module", params=BACKENDS)
def platform(request):
    """Makes the library select the routes of a platform. JAX's trace caches do not depend on it, so they are reset."""
    jax.clear_caches()
    with patch("jax.default_backend", return_value=BACKENDS[request.param]):
        yield request.param
    jax.clear_caches()


def simulate_device(platform):
    """Returns a context manager in which the local device is one of `platform`, with cuDNN installed for CUDA."""
    cuda_versions = SimpleNamespace(cudnn_get_version=lambda: CUDNN_VERSION) if platform == "cuda" else None
    stack = ExitStack()
    stack.enter_context(patch("jax.local_devices", return_value=[DEVICES[platform]]))
    stack.enter_context(patch("jax._src.cudnn.fused_attention_stablehlo.cuda_versions", cuda_versions))
    return stack


def assert_accelerator_routes(text, uses_cudnn_attention):
    convolutions = set(CONVOLUTION_PATTERN.findall(text))
    assert {("1x1", "bf16"), ("3x3", "bf16")} <= convolutions  # a CPU computes both as matrix products
    assert {dtype for _, dtype in convolutions} == {"bf16"}
    assert re.search(r"stablehlo\.(concatenate|maximum).*x\d+x\d+x\d+xbf16>$", text, re.MULTILINE)  # activations
    assert "stablehlo.optimization_barrier" not in text  # from `run_without_fusion`
    assert ("__cudnn$fmhaSoftmax" in text) == uses_cudnn_attention


@pytest.mark.parametrize(
    ("config", "parallel"), [*((config, "jit") for config in TRAINING_DATA_KEYS), ("sanet:shadow-large", "pmap")]
)
def test_train_step_lowers_by_the_accelerator_routes(platform, config, parallel, clips):
    run = TrainingRun(load_recipe(config, create_training_overrides(config, clips / "train") | {"parallel": parallel}))
    inputs = run.parallel.shard_batch((run.batches.get_batch(0), np.zeros(len(run.parallel.devices), np.int32)))
    device_axis = (len(run.parallel.devices),) if parallel == "pmap" else ()
    with simulate_device(platform):
        state = create_abstract_state(run.method, run.setup)
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(device_axis + x.shape, x.dtype), state)
        lowered = jax.jit(run._step_fn).trace(state, inputs).lower(lowering_platforms=(platform,))
    uses_cudnn_attention = platform == "cuda" and run.config.model.encoder.startswith("dinov2")
    assert_accelerator_routes(lowered.as_text(), uses_cudnn_attention)
    assert {x.dtype.name for x in jax.tree.leaves(lowered.out_info[0].params)} == {"float32"}


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_bundled_model_lowers_by_the_accelerator_routes(platform, name):
    metadata, mode = read_metadata(name), Mode(dtype=choose_dtype("auto"))
    network, shape = metadata.build_network(), (BATCH_SIZE, metadata.inference_size, metadata.inference_size)
    inputs = Inputs(**get_input_shapes(network, shape))
    shot_ids = jax.ShapeDtypeStruct((BATCH_SIZE + 2 * network.context,), np.int32)

    def predict_batch(variables, inputs, shot_ids):
        features = encode_frames(network, mode, variables, inputs)
        return decode_window(network, mode, 0, variables, [features] * 3, shot_ids)["prediction"]

    with simulate_device(platform):
        traced = jax.jit(predict_batch).trace(get_variable_shapes(network), inputs, shot_ids)
        lowered = traced.lower(lowering_platforms=(platform,))
    assert_accelerator_routes(lowered.as_text(), uses_cudnn_attention=platform == "cuda")
    assert (lowered.out_info.shape, lowered.out_info.dtype) == (shape, np.float32)


def test_fused_attention_has_the_gradients_of_plain_attention_for_an_odd_token_count(monkeypatch):
    *inputs, cotangent = np.random.default_rng(0).normal(size=(4, 2, 5, 2 * dinov2.HEAD_DIM)).astype(np.float32)

    def compute_gradients(dtype):
        def loss_fn(inputs):
            return (dinov2.compute_attention(*inputs, Mode(dtype=dtype)) * cotangent).sum()

        return jax.grad(loss_fn)(inputs)

    monkeypatch.setattr(dinov2, "has_fused_attention", lambda: True)
    np.testing.assert_allclose(compute_gradients("bfloat16"), compute_gradients("float32"), atol=0.05)
