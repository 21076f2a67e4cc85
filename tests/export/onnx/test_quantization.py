"""Dynamic int8 quantization of linear layers."""

import flax.linen as nn
import numpy as np
import pytest

from vsd_jax.export.onnx.graph import GraphBuilder, TensorSpec
from vsd_jax.export.onnx.quantization import quantize_graph
from vsd_jax.export.onnx.translation import translate_function
from vsd_jax.inference.runtimes.onnx_runtime import create_session

RNG = np.random.default_rng(0)
LARGE_KERNEL = np.column_stack([np.ones(256), np.arange(256) % 2, RNG.normal(size=(256, 298))]).astype(np.float32)
SMALL_KERNEL = np.eye(300, 3, dtype=np.float32)
TOKENS = np.vstack([np.ones(256), RNG.random((4, 256))]).astype(np.float32)
EXPECTED = TOKENS @ LARGE_KERNEL @ SMALL_KERNEL


@pytest.fixture(scope="module")
def model():
    return build_quantized_model(lambda x: x @ LARGE_KERNEL @ SMALL_KERNEL)


def build_quantized_model(function):
    g = GraphBuilder()
    (output,), _ = translate_function(g, function, [TOKENS], ["x"])
    quantize_graph(g, {})
    return g.build_model({"x": TensorSpec(np.float32, TOKENS.shape)}, {"y": (output, TensorSpec(np.float32, None))})


def run_model(model, tokens):
    return create_session(model.SerializeToString()).run(None, {"x": tokens})[0]


def test_only_large_layers_are_quantized(model):
    assert [node.op_type for node in model.graph.node if "MatMul" in node.op_type] == ["MatMulIntegerToFloat", "MatMul"]


def test_normalised_tokens_share_one_scale():
    variables = {"params": {"scale": np.full(256, 2, np.float32), "bias": np.full(256, 0.1, np.float32)}}

    def project_tokens(x):
        return nn.LayerNorm(use_fast_variance=False).apply(variables, x) @ LARGE_KERNEL

    model, tokens = build_quantized_model(project_tokens), TOKENS * np.float32([[1], [1000], [1], [1], [1]])
    assert "DynamicQuantizeLinear" in {node.op_type for node in model.graph.node}
    expected = project_tokens(tokens)
    assert np.abs(run_model(model, tokens) - expected).mean() < 0.02 * np.abs(expected).mean()


def test_negative_and_zero_tokens(model):
    factors = np.float32([[-1], [0], [-30], [1], [1]])
    errors = np.abs(run_model(model, TOKENS * factors) - EXPECTED * factors)
    assert (errors <= np.abs(factors) * (0.5 + 0.01 * np.abs(EXPECTED))).all()


def test_accumulation_does_not_saturate(model):
    """The largest inputs meet the largest weights, which would overflow AVX2's 16-bit sums with full 8-bit weights."""
    np.testing.assert_allclose(run_model(model, TOKENS), EXPECTED, atol=0.5, rtol=0.01)


def test_outlier_token_does_not_degrade_other_tokens(model):
    actual = run_model(model, TOKENS * np.float32([[1000], [1], [1], [1], [1]]))
    np.testing.assert_allclose(actual[1:], EXPECTED[1:], atol=0.5, rtol=0.01)
