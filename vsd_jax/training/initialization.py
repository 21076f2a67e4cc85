"""Creation of the initial training state."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import numpy as np

from vsd_jax.errors import InputError
from vsd_jax.methods.base import Method, Setup, State
from vsd_jax.models.encoders import ENCODERS
from vsd_jax.models.network import Variables
from vsd_jax.models.variables import get_variable_shapes, init_variables, merge_variables, split_frozen
from vsd_jax.models.weights.model_file import read_model
from vsd_jax.models.weights.pretrained import download_weights, load_encoder_weights


def create_initial_state(method: Method, setup: Setup) -> State:
    """Returns the state of step 0 as host arrays. It is computed on the CPU, so it is the same on any hardware."""
    config, device = setup.config, jax.local_devices()[0]
    with suppress(RuntimeError):  # JAX_PLATFORMS may exclude the CPU
        device = jax.local_devices(backend="cpu")[0]
    with jax.default_device(device):
        if config.init_from:
            metadata, variables = read_model(config.init_from)
            if type(metadata.build_network()) is not type(setup.network):  # a subclass, whose new layers start afresh
                variables = merge_variables(init_variables(setup.network, config.seed), variables)
            if jax.tree.map(np.shape, variables) != jax.tree.map(np.shape, get_variable_shapes(setup.network)):
                raise InputError(f"The shapes in {config.init_from} no longer match this run. Use a new --workdir.")
        else:
            variables = init_variables(setup.network, config.seed)
            if config.pretrained != "none":
                variables = load_encoder_weights(variables, config.model.encoder, _fetch_pretrained(config.pretrained))
        dtype = np.promote_types(setup.mode.dtype, np.float32)
        return jax.device_get(_build_state(method, setup, jax.tree.map(lambda x: np.asarray(x, dtype), variables)))


def create_abstract_state(method: Method, setup: Setup) -> State:
    """Returns the state with a `jax.ShapeDtypeStruct` in place of each array."""
    return jax.eval_shape(partial(_build_state, method, setup), get_variable_shapes(setup.network))


def _build_state(method: Method, setup: Setup, variables: Variables) -> State:
    """Passes only the trainable parameters to `method.init`, so frozen ones get no optimizer state or teacher copy."""
    params, frozen = split_frozen(setup.network, variables["params"])
    return method.init(replace(setup, frozen=frozen), variables | {"params": params}).replace(frozen=frozen)


def _fetch_pretrained(pretrained: str) -> Path:
    """Returns the weights file for `pretrained`, which is an absolute path or an encoder name."""
    if Path(pretrained).is_absolute():
        return Path(pretrained)
    if (hub := ENCODERS[pretrained].hub) is None:
        raise InputError(f"The encoder {pretrained} has no pretrained weights. Add --config.pretrained=none.")
    try:
        return download_weights(hub)
    except InputError as error:
        raise InputError(f"{error} Or pass its model.safetensors as --config.pretrained=FILE.") from None
