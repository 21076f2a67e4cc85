"""int8 quantization of ONNX graphs.

Large linear layers are quantized dynamically, with activation scales that are computed at run time. Convolutions and
the nodes between them are quantized statically, from calibrated activation ranges.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vsd_jax.export.onnx.graph import GraphBuilder, Node, Value

ActivationRanges = Mapping[str, list[list[float]]]  # each tensor's [minimum, maximum], by `_QuantizationPlan.key`
BINARY_OPS = {"Add": "com.microsoft.QLinearAdd", "Mul": "com.microsoft.QLinearMul"}
SCALE_PRESERVING_OPS = "Transpose", "MaxPool", "Resize", "Relu"
MIN_CHANNELS = 8  # convolutions with fewer outputs, such as prediction heads, stay in float32
MIN_DIM = 256  # of a linear layer's input and output; below it, quantizing the input costs as much as int8 saves
MAX_WEIGHT_PAIR_SUM = 127  # AVX2 accumulates the products of two adjacent weights in 16 bits, which holds 255 x 128
TOKEN_ZERO_POINT = np.array(128, np.uint8)


class _QuantizedTensor(NamedTuple):
    name: str
    scale: np.ndarray
    zero_point: np.ndarray


class _QuantizationPlan(NamedTuple):
    nodes: set[str]  # the nodes to quantize
    tensors: list[str]  # the tensors that need a range
    key: str  # a hash of the layer structure, independent of the input size; model files store it


def _plan_quantization(g: GraphBuilder) -> _QuantizationPlan:
    nodes, tensors, structure = set[str](), dict[str, None](), []
    for name, node in g.nodes.items():
        is_quantized = [isinstance(x, str) and x in nodes for x in node.inputs]
        if node.op == "Conv" and isinstance(kernel := node.inputs[1], np.ndarray) and len(kernel) >= MIN_CHANNELS:
            tensors |= dict.fromkeys([name] if is_quantized[0] else [str(node.inputs[0]), name])
            structure.append(f"{kernel.shape}")
        elif node.op in BINARY_OPS and all(is_quantized):
            tensors[name] = None
            structure.append(node.op)
        elif not (node.op in SCALE_PRESERVING_OPS and is_quantized[0]):
            continue
        nodes.add(name)
    return _QuantizationPlan(nodes, list(tensors), f"{zlib.crc32(repr(structure).encode()):08x}")


def add_range_observers(g: GraphBuilder) -> dict[str, Value]:
    """Adds a [tensor count, 2] tensor of the activation ranges to calibrate, and returns it under the plan's key."""
    _, tensors, key = _plan_quantization(g)
    bounds = [g.reshape(g(op, name), [1]) for name in tensors for op in ("ReduceMin", "ReduceMax")]
    return {key: g.reshape(g("Concat", *bounds, axis=0), [len(tensors), 2])} if tensors else {}


def quantize_graph(g: GraphBuilder, ranges: ActivationRanges) -> None:
    """Quantizes the large linear layers of `g`, and also its convolutions if `ranges` has this graph's key."""
    planned_nodes, tensors, key = _plan_quantization(g)
    relu_inputs, quantized = _find_relu_only_tensors(g), dict[str, _QuantizedTensor]()
    parameters = {
        name: _compute_scale_and_zero_point(0 if name in relu_inputs else minimum, maximum)
        for name, (minimum, maximum) in (zip(tensors, ranges[key], strict=True) if key in ranges else ())
    }

    def quantize(name: Value) -> _QuantizedTensor:
        assert isinstance(name, str)
        return quantized.get(name) or _QuantizedTensor(g("QuantizeLinear", name, *parameters[name]), *parameters[name])

    nodes, g.nodes = g.nodes, {}
    for name, node in nodes.items():
        if key in ranges and name in planned_nodes:
            x = quantize(node.inputs[0])
            if node.op == "Conv":
                output = _add_int8_convolution(g, node, x, *parameters[name])
            elif node.op in BINARY_OPS:
                output = g(BINARY_OPS[node.op], *x, *quantize(node.inputs[1]), *parameters[name])
            elif node.op == "Relu":
                output = g("Max", x.name, x.zero_point) if x.zero_point else x.name
            else:
                output = g(node.op, x.name, *node.inputs[1:], **node.attributes)
            quantized[name] = _QuantizedTensor(output, *parameters.get(name, x[1:]))
            node = Node("DequantizeLinear", quantized[name], node.outputs, {})
        elif node.op == "Shape" and node.inputs[0] in quantized:
            node = node._replace(inputs=(quantize(node.inputs[0]).name,))
        elif node.op == "MatMul" and isinstance(kernel := node.inputs[1], np.ndarray) and min(kernel.shape) >= MIN_DIM:
            node = Node("Identity", (_add_int8_matmul(g, node.inputs[0], kernel),), node.outputs, {})
        g.nodes[name] = node


def _add_int8_convolution(g: GraphBuilder, node: Node, x: _QuantizedTensor, *output_parameters: np.ndarray) -> str:
    kernel, bias = map(np.asarray, [*node.inputs[1:], np.zeros(len(node.inputs[1]))][:2])
    scales = np.abs(kernel).max(axis=(1, 2, 3)) / (MAX_WEIGHT_PAIR_SUM // 2)
    # The lower bound keeps the bias within int32 for channels whose BatchNorm scale is near 0.
    scales = np.maximum(scales, np.abs(bias) / (x.scale * 2**30)).clip(1e-20).astype(np.float32)
    weights = np.round(kernel / scales.reshape(-1, 1, 1, 1)).astype(np.int8), scales, np.zeros(len(scales), np.int8)
    bias = np.round(bias / (scales * x.scale)).astype(np.int32)
    return g("QLinearConv", *x, *weights, *output_parameters, bias, **node.attributes)


def _compute_scale_and_zero_point(minimum: float, maximum: float) -> tuple[np.ndarray, np.ndarray]:
    scale = (max(maximum, 1e-6) - min(minimum, 0)) / 255
    return np.array(scale, np.float32), np.array(round(-min(minimum, 0) / scale), np.uint8)


def _find_relu_only_tensors(g: GraphBuilder) -> set[str]:
    """Returns the tensors that are consumed only through a Relu, whose ranges can therefore start at 0."""
    consumer_is_relu, names = defaultdict[str, list[bool]](list), set()
    for name, node in reversed(g.nodes.items()):
        if consumer_is_relu[name] and all(consumer_is_relu[name]):
            names.add(name)
        for input_name in (x for x in node.inputs if isinstance(x, str)):
            consumer_is_relu[input_name].append(node.op == "Relu" or (node.op == "Transpose" and name in names))
    return names


def _add_int8_matmul(g: GraphBuilder, x: Value, kernel: np.ndarray) -> str:
    pair_sums = np.add.reduceat(kernel, range(0, kernel.shape[-2], 2), axis=-2)
    weight_scales = np.abs(np.concatenate([kernel, pair_sums], axis=-2)).max(axis=-2).clip(1e-20) / MAX_WEIGHT_PAIR_SUM
    weights = np.round(kernel / weight_scales).astype(np.int8)
    if (producer := g.get_producer(x)) and producer.op == "LayerNormalization":  # a per-tensor scale suffices
        quantized, scale, zero_point = g.add_node("DynamicQuantizeLinear", 3, x)
        product = g.cast(g("MatMulInteger", quantized, weights, zero_point), np.float32)
        return g("Mul", product, g("Mul", scale, weight_scales))  # ONNX Runtime fuses these nodes, and the bias
    quantized, token_scales = _quantize_tokens(g, g.reshape(x, [-1, len(kernel)]))
    unit_scale = np.array(1, np.float32)
    product = g("com.microsoft.MatMulIntegerToFloat", quantized, weights, unit_scale, weight_scales, TOKEN_ZERO_POINT)
    output_shape = g("Concat", g("Shape", x, end=-1), g.make_ints([-1]), axis=0)
    return g("Reshape", g("Mul", product, g.reshape(token_scales, [-1, 1])), output_shape)


def _quantize_tokens(g: GraphBuilder, tokens: Value) -> tuple[str, str]:
    """Returns `tokens` [T, C] in uint8, and their scales [T]. Outlier tokens need per-token scales."""
    minimum, maximum = (g(op, tokens, g.make_ints([1]), keepdims=0) for op in ("ReduceMin", "ReduceMax"))
    scales = g("Div", g("Max", maximum, g("Neg", minimum), np.array(1e-6, np.float32)), np.array(127, np.float32))
    return g("QuantizeLinear", tokens, scales, g("Expand", TOKEN_ZERO_POINT, g("Shape", scales)), axis=0), scales
