"""Translation of jaxprs to ONNX graphs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from vsd_jax.export.forward import PORTABLE_MODE
from vsd_jax.export.onnx.fusions import fuse_attention
from vsd_jax.export.onnx.graph import GraphBuilder, TensorSpec
from vsd_jax.export.onnx.translation import translate_function
from vsd_jax.inference.runtimes.onnx_runtime import create_session
from vsd_jax.models import layers
from vsd_jax.models.encoders.convnext import ConvNeXt
from vsd_jax.models.encoders.dinov2 import DINOv2, compute_attention

X = np.random.default_rng(0).normal(size=(3, 16, 28, 3)).astype(np.float32)


def assert_graph_matches_jax(function):
    """Asserts that `function` and its graph, with a dynamic batch size, agree on X. Returns the graph's op types."""
    g, (batch_size,) = GraphBuilder(), jax.export.symbolic_shape("N")
    g.batch_dimension = batch_size, g("Shape", "x", end=1)
    (value,), output_shape = translate_function(
        g, function, [jax.ShapeDtypeStruct((batch_size, *X.shape[1:]), X.dtype)], ["x"]
    )
    model = g.build_model(
        {"x": TensorSpec(X.dtype, ["N", *X.shape[1:]])}, {"y": (value, TensorSpec(output_shape.dtype, None))}
    )
    (y,) = create_session(model.SerializeToString()).run(None, {"x": X})
    np.testing.assert_allclose(y, jax.jit(function)(X), atol=1e-4, rtol=1e-4)
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.max_pool(x - 9, (3, 3), (2, 2), ((1, 1), (1, 0))) + nn.avg_pool(x, (2, 2), (2, 2)),
        lambda x: lax.conv_general_dilated(x, X[:, :3, :1], (2, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 3),
        lambda x: jnp.einsum("nhwc,nhvc->nvw", x, x) + jnp.einsum("nhwc,hc->nw", x, X[0, :, 0])[:, None],
        lambda x: jnp.where(x > 0, jnp.log1p(abs(x)), nn.gelu(x))[:, 1:9, -1].clip(-0.1, 1) / x.shape[0],
        lambda x: jnp.flip(x, 1)[:, :, np.array([3, 1, -2])][:, ::2],
        lambda x: (
            jax.nn.softmax(x, axis=1) + lax.scan(lambda a, b: (a + b, a), x[:, 0], x.swapaxes(0, 1))[1][3, :, None]
        ),
        lambda x: jax.image.resize(x, (x.shape[0], 8, 9, 3), "bilinear") + layers.resize_bilinear(x, (8, 9)),
        lambda x: ((x * 9).astype(jnp.int32) ** 2 + lax.div((x * 9).astype(jnp.int32), 2)).astype(jnp.float32),
    ],
)
def test_graph_matches_jax(function):
    assert_graph_matches_jax(function)


@pytest.mark.parametrize(
    ("encoder", "expected_ops"),
    [(DINOv2(width=64, depth=8, stages=2), {"Softmax", "Resize"}), (ConvNeXt(depths=(1, 1), width=8), set())],
)
def test_scanned_encoder_translates_to_fused_nodes(encoder, expected_ops):
    rng, shapes = np.random.default_rng(0), jax.eval_shape(encoder.init, jax.random.key(0), X, PORTABLE_MODE)
    variables = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(np.float32), shapes)
    variables["batch_stats"] = jax.tree.map(abs, variables.get("batch_stats", {}))
    ops = assert_graph_matches_jax(lambda x: encoder.apply(variables, x, PORTABLE_MODE).stages[-1])
    assert ops >= {"Gelu", "LayerNormalization", *expected_ops}


def test_attention_fuses_into_one_node():
    def apply_attention(x):
        return compute_attention(x[0], x[1], x[2], PORTABLE_MODE)

    g, tokens = GraphBuilder(), np.random.default_rng(0).normal(size=(3, 2, 7, 192)).astype(np.float32)
    (value,), _ = translate_function(g, apply_attention, [tokens], ["x"])
    fuse_attention(g)
    model = g.build_model({"x": TensorSpec(X.dtype, tokens.shape)}, {"y": (value, TensorSpec(X.dtype, None))})
    assert {node.op_type for node in model.graph.node} & {"MultiHeadAttention", "MatMul"} == {"MultiHeadAttention"}
    (y,) = create_session(model.SerializeToString()).run(None, {"x": tokens})
    np.testing.assert_allclose(y, apply_attention(tokens), atol=1e-5)
