"""Builds the single-frame `encode` and `decode` graphs that the ONNX Runtime backend executes."""

import json
from functools import partial
from typing import Any

import jax
import numpy as np

from vsd_jax.export.forward import PORTABLE_MODE, decode_window, encode_frames, get_input_shapes, validate_network
from vsd_jax.export.onnx.fusions import fuse_attention
from vsd_jax.export.onnx.graph import GraphBuilder, TensorSpec
from vsd_jax.export.onnx.quantization import ActivationRanges, add_range_observers, quantize_graph
from vsd_jax.export.onnx.translation import translate_function
from vsd_jax.media.resize import Size
from vsd_jax.models.encoders import ENCODERS
from vsd_jax.models.network import Inputs, Network, Variables

RANGE_OUTPUT_PREFIX = "ranges/"  # the prefix of the outputs that hold activation ranges


def build_runtime_graph(
    stage: str,
    network: Network,
    variables: Variables,
    size: Size,
    online: int,
    int8_ranges: ActivationRanges | None = None,
    observe_ranges: bool = False,
) -> bytes:
    """Returns the serialised ONNX graph of one stage, with the network's traits in its `doc_string`.

    Args:
        stage: "encode" takes the network's inputs. "oracle" also takes the ground truth. "decode" takes the outputs
            of either for each frame of a window, followed by the shot IDs.
        size: The input's height and width.
        online: The number of online excitation rounds.
        int8_ranges: If not None, large linear layers are quantized, and so are convolutions whose ranges it has.
        observe_ranges: Whether to add an output with the activation ranges, for calibration.
    """
    traits = validate_network(network, variables, online)
    function = partial(encode_frames, network, PORTABLE_MODE, variables)
    shapes: list[Any] = [_get_input_shapes(network, size, stage == "oracle")]
    if stage == "decode":
        window_length = 2 * network.context + 1
        shapes = [[jax.eval_shape(function, *shapes)] * window_length, jax.ShapeDtypeStruct((window_length,), np.int32)]
        function = partial(decode_window, network, PORTABLE_MODE, online, variables)
    g = GraphBuilder()
    inputs = {f"input{n}": TensorSpec(leaf.dtype, leaf.shape) for n, leaf in enumerate(jax.tree.leaves(shapes))}
    values, output_shapes = translate_function(g, function, shapes, list(inputs))
    fuse_attention(g)
    g.remove_unused_nodes(values)
    if int8_ranges is not None:
        quantize_graph(g, int8_ranges)
    returns_maps = stage == "decode" or not traits.has_decode_step
    names = sorted(output_shapes) if returns_maps else [f"feature{n}" for n in range(len(values))]
    specs = [TensorSpec(leaf.dtype, leaf.shape) for leaf in jax.tree.leaves(output_shapes)]
    outputs = dict(zip(names, zip(values, specs, strict=True), strict=True))
    for key, value in add_range_observers(g).items() if observe_ranges else ():
        outputs[RANGE_OUTPUT_PREFIX + key] = value, TensorSpec(np.float32, ["tensors", 2])
    model = g.build_model(inputs, outputs)
    model.doc_string = json.dumps(traits)
    return model.SerializeToString()


def is_builtin_network(network: Network) -> bool:
    """Returns whether `network` and its encoder are both defined in this package."""
    return type(network).__module__.startswith("vsd_jax.") and network.encoder_name in ENCODERS.builtin_names


def _get_input_shapes(network: Network, size: Size, oracle: bool) -> Inputs:
    make_shape: Any = jax.ShapeDtypeStruct
    oracle_inputs = {"truth": make_shape((1, *size), np.uint8), "labelled": make_shape((1,), bool)} if oracle else {}
    return Inputs(**get_input_shapes(network, (1, *size)), **oracle_inputs)
