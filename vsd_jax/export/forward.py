"""A network's inference passes as pure functions, which the exporters trace and the JAX runtime compiles."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vsd_jax.errors import InputError
from vsd_jax.export.types import PADDING_SHOT_ID, NetworkTraits, select_map
from vsd_jax.models.layers import Mode
from vsd_jax.models.network import Inputs, Network, Variables

PORTABLE_MODE = Mode(portable=True)


def validate_network(network: Network, variables: Variables, online: int) -> NetworkTraits:
    """Returns the network's traits. Raises InputError if `variables` are not finite or `online` is unsupported."""
    traits = NetworkTraits(*(getattr(network, name) for name in NetworkTraits._fields))
    traits.validate_online_rounds(online)
    for path, leaf in jax.tree.leaves_with_path(variables):
        if not np.isfinite(np.asarray(leaf)).all():
            raise InputError(
                f"The model's weights {jax.tree_util.keystr(path, simple=True, separator='/')} contain NaN or "
                "infinity, so its training diverged. Use an earlier model, or train again at a lower learning rate."
            )
    return traits


def encode_frames(network: Network, mode: Mode, variables: Variables, inputs: Inputs) -> Any:
    """Returns the features of a batch of frames, or their maps if the network has no decode step."""
    return network.apply(variables, inputs, mode, method="encode")


def decode_window(
    network: Network, mode: Mode, online: int, variables: Variables, window: list[Any], shot_ids: Array
) -> Any:
    """Returns the maps of the central batch in `window`. `shot_ids` covers that batch and its context frames."""

    def slice_centre(*batches: Array) -> Array:
        start = (len(batches) * len(batches[0]) - len(shot_ids)) // 2
        return jnp.concatenate(batches)[start : start + len(shot_ids)]

    return network.apply(variables, jax.tree.map(slice_centre, *window), shot_ids, online, mode, method="decode")


def get_input_shapes(network: Network, shape: tuple[Any, ...]) -> dict[str, Any]:
    """Returns a `jax.ShapeDtypeStruct` for each field of `Inputs` that `network` needs. `shape` is (N, H, W)."""
    image, flow = jax.ShapeDtypeStruct((*shape, 3), np.uint8), jax.ShapeDtypeStruct((*shape, 2), np.float32)
    inputs = [
        ("frames", image, True),
        ("flow", flow, network.uses_flow),
        ("background", image, network.uses_background),
    ]
    return {name: input_shape for name, input_shape, is_used in inputs if is_used}


def predict_video(network: Network, variables: Variables, online: int, map_name: str, inputs: Inputs) -> Array:
    """Returns the probabilities [T, H, W] of the map `map_name` for one shot."""
    encoded = encode_frames(network, PORTABLE_MODE, variables, inputs)
    shot_ids = jnp.zeros(inputs.frames.shape[0], jnp.int32)
    if context := network.context:
        shot_ids = jnp.pad(shot_ids, context, constant_values=PADDING_SHOT_ID)
        encoded = jax.tree.map(lambda x: jnp.pad(x, [(context, context)] + [(0, 0)] * (x.ndim - 1)), encoded)
    maps: Any = network.apply(variables, encoded, shot_ids, online, PORTABLE_MODE, method="decode")
    return select_map(maps, map_name)
