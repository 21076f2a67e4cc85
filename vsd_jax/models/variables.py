"""A network's variables: their shapes, their initial values, and the split into trainable and frozen."""

from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from vsd_jax.models.layers import Mode
from vsd_jax.models.network import Inputs, Network, Variables

_FRAMES: Any = jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.uint8)
_INPUT_SHAPES = Inputs(_FRAMES, _FRAMES.update(shape=(1, 32, 32, 2), dtype=jnp.float32), background=_FRAMES)


def get_variable_shapes(network: Network) -> Variables:
    """Returns the network's variables as `jax.ShapeDtypeStruct`s."""
    shapes = jax.eval_shape(lambda x: network.init(jax.random.key(0), x, Mode(), method="init_forward"), _INPUT_SHAPES)
    return {"batch_stats": {}} | dict(shapes)


def init_variables(network: Network, seed: int) -> Variables:
    """Returns freshly initialised variables. It runs only the initialisers, and no forward pass."""
    key, method = jax.random.key(seed), type(network).init_forward
    return {"batch_stats": {}} | dict(network.lazy_init(key, _INPUT_SHAPES, Mode(portable=True), method=method))


def split_frozen(network: Network, tree: Any) -> tuple[Any, Any]:
    """Splits variables, or one collection of them, into (trainable, frozen) by `Network.is_frozen`."""
    flat = flatten_dict(tree)
    frozen = {path: x for path, x in flat.items() if network.is_frozen(path)}
    return unflatten_dict({path: x for path, x in flat.items() if path not in frozen}), unflatten_dict(frozen)


def merge_variables(trainable: Any, frozen: Any) -> Any:
    """Inverts `split_frozen`."""
    return unflatten_dict(flatten_dict(trainable) | flatten_dict(frozen))
