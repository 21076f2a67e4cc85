"""Exports a model as one StableHLO function that includes its weights."""

import jax
import jax.numpy as jnp
from jax import Array

from vsd_jax.export.forward import get_input_shapes, predict_video, validate_network
from vsd_jax.media.resize import Size, iterate_resize_steps
from vsd_jax.models.layers import resize_bilinear
from vsd_jax.models.network import Inputs, Network, Variables


def export_stablehlo(
    network: Network, variables: Variables, network_size: Size, size: Size, online: int, map_name: str = "prediction"
) -> jax.export.Exported:
    """Returns a function from the network's inputs, each [T, *size, C], to probabilities [T, *size]."""
    validate_network(network, variables, online)
    shapes = get_input_shapes(network, (*jax.export.symbolic_shape("T"), *size))

    def resize_input(name: str, x: Array) -> Array:
        if name == "flow":
            return _resize_stepwise(x, network_size) * jnp.array([network_size[1] / size[1], network_size[0] / size[0]])
        for step_size in iterate_resize_steps(size, network_size):
            x = jnp.floor(resize_bilinear(x.astype(jnp.float32), step_size) + 0.5).astype(jnp.uint8)
        return x

    def predict(*arrays: Array) -> Array:
        inputs = Inputs(**{name: resize_input(name, x) for name, x in zip(shapes, arrays, strict=True)})
        return _resize_stepwise(predict_video(network, variables, online, map_name, inputs), size)

    return jax.export.export(jax.jit(predict), platforms=("cpu", "cuda", "tpu"))(*shapes.values())


def _resize_stepwise(x: Array, size: Size) -> Array:
    for step_size in iterate_resize_steps((x.shape[1], x.shape[2]), size):
        x = resize_bilinear(x, step_size)
    return x
