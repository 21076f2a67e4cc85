"""Exports a model as one ONNX file that accepts any number of frames of any size."""

from functools import partial

import jax
import numpy as np
from onnx import ModelProto

from vsd_jax.export.forward import get_input_shapes, predict_video, validate_network
from vsd_jax.export.onnx.graph import GraphBuilder, TensorSpec, Value
from vsd_jax.export.onnx.primitives import add_resize
from vsd_jax.export.onnx.translation import translate_function
from vsd_jax.media.resize import Size
from vsd_jax.models.network import Inputs, Network, Variables

MAX_HALVINGS = 4  # enough for frames 32 times the network's input size; larger frames alias slightly


def export_onnx(
    network: Network, variables: Variables, network_size: Size, online: int, map_name: str = "prediction"
) -> ModelProto:
    """Returns a model from the network's inputs, each [N, H, W, C] at any size, to `probabilities` [N, H, W]."""
    validate_network(network, variables, online)
    g, (frame_count,) = GraphBuilder(), jax.export.symbolic_shape("N")
    g.batch_dimension = frame_count, g("Shape", "frames", end=1)
    frame_size, input_size = g("Shape", "frames", start=1, end=3), g.make_ints(network_size)

    def resize_input(name: str) -> Value:
        resized = _add_stepwise_resize(g, g.cast(name, np.float32), 4, frame_size, input_size)
        if name != "flow":
            return g.cast(g("Add", resized, np.array(0.5, np.float32)), np.uint8)
        scales = g("Div", g.cast(input_size, np.float32), g.cast(frame_size, np.float32))
        return g("Mul", resized, g("Gather", scales, g.make_ints([1, 0])))

    shapes = get_input_shapes(network, (frame_count, *network_size))
    specs = {name: TensorSpec(x.dtype, ["N", "H", "W", x.shape[-1]]) for name, x in shapes.items()}
    function = partial(predict_video, network, variables, online, map_name)
    (maps,), _ = translate_function(g, function, [Inputs(**shapes)], list(map(resize_input, shapes)))
    maps = _add_stepwise_resize(g, maps, 3, input_size, frame_size)
    return g.build_model(specs, {"probabilities": (maps, TensorSpec(np.float32, ["N", "H", "W"]))})


def _add_stepwise_resize(g: GraphBuilder, x: Value, rank: int, size: Value, new_size: Value) -> Value:
    """Adds the equivalent of `media.resize.resize`, which halves repeatedly, for sizes known only at run time."""
    for _ in range(MAX_HALVINGS):
        half = g("Div", size, g.make_ints([2]))
        can_halve = g("GreaterOrEqual", g("ReduceMin", g("Sub", half, new_size)), g.make_ints([0]))
        size = g("Where", can_halve, half, size)
        x = add_resize(g, x, rank, size)
    return add_resize(g, x, rank, new_size)
