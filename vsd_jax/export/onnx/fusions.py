"""Operator fusion. A jaxpr spells out Softmax, GELU and LayerNorm, whose single ONNX nodes are several times faster.
BatchNorm and biases are folded into the preceding convolution.

A pattern is a tuple (op, *input patterns), a string that binds any value, or a float that matches that constant.
A Transpose's pattern ends with its permutation.
"""

import math
from typing import Any

import numpy as np

from vsd_jax.export.onnx.graph import GraphBuilder, Node, Value
from vsd_jax.export.onnx.primitives import TO_NHWC

_EXP = "Exp", ("Sub", "x", ("Reshape", ("ReduceMax", "x", "axes"), "shape"))
SOFTMAX = "Div", _EXP, ("Reshape", ("ReduceSum", _EXP, "axes"), "shape")
GELU = "Mul", ("Mul", 0.5, "x"), ("Sub", 1.0, ("Erf", ("Mul", ("Neg", "x"), math.sqrt(0.5))))
_CENTRED = "Sub", "x", ("Reshape", ("Div", ("ReduceSum", "x", "axes"), "count"), "shape")
_VARIANCE = "Reshape", ("Div", ("ReduceSum", ("Mul", _CENTRED, _CENTRED), "axes"), "count"), "shape"
_GAIN = "Mul", ("Reciprocal", ("Sqrt", ("Add", _VARIANCE, "epsilon"))), "scale"
LAYER_NORM = "Add", ("Mul", _CENTRED, _GAIN), "bias"
_SWAP_HEADS = [0, 2, 1, 3]
_QUERY = "Transpose", ("Mul", ("Reshape", "query", "heads_shape"), "scale"), _SWAP_HEADS
_KEY, _VALUE = (("Transpose", ("Reshape", name, "heads_shape"), _SWAP_HEADS) for name in ("key", "value"))
_WEIGHTS = "Softmax", ("MatMul", _QUERY, ("Transpose", _KEY, [0, 1, 3, 2]))
ATTENTION = "Transpose", ("MatMul", _WEIGHTS, _VALUE), _SWAP_HEADS


def fuse_nodes(g: GraphBuilder) -> None:
    """Replaces the last node of each matched pattern with the fused node. The pattern's other nodes become unused."""
    nodes, g.nodes = g.nodes, {}
    for name, node in nodes.items():
        g.nodes[name] = node
        fused = _fold_into_convolution(g, node) or _flatten_bias(g, node) or _fuse_pattern(g, name, node)
        del g.nodes[name]  # reinsertion orders it after any node that was just added
        g.nodes[name] = fused


def fuse_attention(g: GraphBuilder) -> None:
    """Replaces multi-head attention with a flash attention node, which only ONNX Runtime has."""
    nodes, g.nodes = g.nodes, {}
    for name, node in nodes.items():
        g.nodes[name] = node
        bindings: dict[str, Any] = {}
        if not _match_pattern(g, ATTENTION, name, bindings):
            continue
        shape, scale = bindings["heads_shape"], bindings["scale"]
        if isinstance(shape, np.ndarray) and isinstance(scale, np.ndarray) and scale.size == 1:
            del g.nodes[name]
            inputs = (g.reshape(bindings[key], [*shape[:2], -1]) for key in ("query", "key", "value"))
            fused = g("com.microsoft.MultiHeadAttention", *inputs, num_heads=int(shape[2]), scale=scale.item())
            g.nodes[name] = Node("Reshape", (fused, shape), node.outputs, {})


def _fold_into_convolution(g: GraphBuilder, node: Node) -> Node | None:
    """If `node` scales or shifts the channels of a convolution, returns its replacement that uses a new convolution."""
    if node.op not in ("Add", "Sub", "Mul"):
        return None
    transpose, operand = g.get_producer(node.inputs[0]), node.inputs[1]
    if not (transpose and transpose.attributes.get("perm") == list(TO_NHWC) and isinstance(operand, np.ndarray)):
        return None
    conv = g.get_producer(transpose.inputs[0])
    if not (conv and conv.op == "Conv" and isinstance(kernel := conv.inputs[1], np.ndarray)):
        return None
    if operand.ndim > 4 or operand.shape[-1:] not in ((), (operand.size,)) or operand.size not in (1, len(kernel)):
        return None
    bias, operand = np.asarray([*conv.inputs, np.zeros(len(kernel), kernel.dtype)][2]), operand.ravel()
    if node.op == "Mul":
        kernel, bias = kernel * operand.reshape(-1, 1, 1, 1), bias * operand
    else:
        bias = bias + (operand if node.op == "Add" else -operand)
    folded = g("Conv", conv.inputs[0], kernel, bias, **conv.attributes)
    return transpose._replace(inputs=(folded,), outputs=node.outputs)


def _flatten_bias(g: GraphBuilder, node: Node) -> Node | None:
    """If `node` adds a [1, ..., 1, C] bias to a MatMul, returns it with a 1-D bias, as OpenCV's DNN module requires."""
    if node.op != "Add" or not isinstance(bias := node.inputs[1], np.ndarray) or bias.shape[-1:] != (bias.size,):
        return None
    producer = g.get_producer(node.inputs[0])
    return node._replace(inputs=(node.inputs[0], bias.ravel())) if producer and producer.op == "MatMul" else None


def _fuse_pattern(g: GraphBuilder, name: str, node: Node) -> Node:
    bindings: dict[str, Any]
    if _match_pattern(g, GELU, name, bindings := {}):
        return Node("Gelu", (bindings["x"],), node.outputs, {})
    if _match_pattern(g, SOFTMAX, name, bindings := {}) and _reduces_last_axis(bindings):
        return Node("Softmax", (bindings["x"],), node.outputs, {"axis": -1})
    if _match_pattern(g, LAYER_NORM, name, bindings := {}) and _reduces_last_axis(bindings):
        x, scale, bias, count, epsilon = (bindings[key] for key in ("x", "scale", "bias", "count", "epsilon"))
        if np.shape(scale)[-1:] == np.shape(bias)[-1:] == (np.size(scale),) == (np.size(bias),) == (count,):
            inputs = x, scale.ravel(), bias.ravel()
            return Node("LayerNormalization", inputs, node.outputs, {"epsilon": float(epsilon)})
    return node


def _reduces_last_axis(bindings: dict[str, Any]) -> bool:
    axes, shape = bindings["axes"], bindings["shape"]
    return isinstance(shape, np.ndarray) and axes.tolist() == [len(shape) - 1] and shape[-1] == 1


def _match_pattern(g: GraphBuilder, pattern: Any, value: Value, bindings: dict[str, Any]) -> bool:
    if isinstance(pattern, str):
        return np.array_equal(bindings.setdefault(pattern, value), value)
    if isinstance(pattern, float):
        return np.array_equal(np.float32(pattern), value)
    if not (node := g.get_producer(value)) or node.op != pattern[0]:
        return False
    if node.op == "Transpose":
        return node.attributes["perm"] == pattern[2] and _match_pattern(g, pattern[1], node.inputs[0], bindings)
    return all(_match_pattern(g, *pair, bindings) for pair in zip(pattern[1:], node.inputs, strict=True))
