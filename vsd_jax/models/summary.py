"""The model summary that `vsd inspect` prints: parameter count, compute cost and training config."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Jaxpr, jaxprs_in_params

from vsd_jax.migrations import get_default_network
from vsd_jax.models.layers import Mode
from vsd_jax.models.network import Inputs, Network
from vsd_jax.models.variables import get_variable_shapes, split_frozen
from vsd_jax.models.weights.model_file import read_stored_tensors, resolve_model_path


def summarize_model(model: str | Path) -> dict[str, str]:
    """Returns the summary's rows as {label: text}. It downloads nothing."""
    metadata, _ = read_stored_tensors(model)
    network, size = metadata.build_network(), metadata.inference_size
    trainable, frozen = map(optax.tree.size, split_frozen(network, get_variable_shapes(network)["params"]))
    rows = {
        "network": metadata.network_name or get_default_network(metadata.method),
        "parameters": f"{trainable + frozen:,}" + (f" ({frozen:,} frozen)" if frozen else ""),
        "multiply-adds": f"{count_multiply_adds(network, size):,} for a frame of {size}x{size}",
        "file": f"{resolve_model_path(model).stat().st_size / 1e6:.1f} MB",
        **({"frozen weights": "{repo} at {revision}".format(**metadata.borrowed)} if metadata.borrowed else {}),
        **{f"model.{key}": value for key, value in metadata.model.items()},
        **{f"inference.{key}": value for key, value in metadata.inference.items()},
        "method": metadata.method,
        "steps taken": metadata.step,
    }
    training_config = {key: value for key, value in metadata.training.items() if key not in rows}
    return {label: str(value) for label, value in (rows | training_config).items()}


def count_multiply_adds(network: Network, size: int) -> int:
    """Counts the multiply-adds in convolutions and matrix products for one more `size` x `size` frame of a video."""

    def predict_frame(variables: Any) -> Any:
        frames = jnp.zeros((1, size, size, 3), jnp.uint8)
        inputs = Inputs(frames, jnp.zeros((1, size, size, 2)), background=frames)
        mode, window = Mode(portable=True), 2 * network.context + 1
        encoded = jax.tree.map(lambda x: x.repeat(window, 0), network.apply(variables, inputs, mode, method="encode"))
        return network.apply(variables, encoded, jnp.zeros(window, int), 0, mode, method="decode")

    return _count_jaxpr_multiply_adds(jax.make_jaxpr(predict_frame)(get_variable_shapes(network)).jaxpr)


def _count_jaxpr_multiply_adds(jaxpr: Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        shapes = [getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)]  # lhs, rhs, output
        if name == "dot_general":
            total += math.prod(shapes[2]) * math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
        elif name == "conv_general_dilated":
            total += math.prod(shapes[2]) * math.prod(shapes[1]) // shapes[1][params["dimension_numbers"].rhs_spec[0]]
        elif params.get("name") != "_resize":  # JAX implements a bilinear resize as two dense matrix products
            total += params.get("length", 1) * sum(map(_count_jaxpr_multiply_adds, jaxprs_in_params(params)))
    return total
