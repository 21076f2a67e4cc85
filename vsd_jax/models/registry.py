"""The network registry, and the functions that build a network from a name or a model file."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from vsd_jax.errors import InputError
from vsd_jax.models.lean import Lean, LeanTENet
from vsd_jax.models.moving_shadow import MovingShadowNet
from vsd_jax.models.network import Network, Variables
from vsd_jax.models.sanet import SANet
from vsd_jax.models.tenet import TENet
from vsd_jax.models.weights.model_file import read_model
from vsd_jax.plugins import Registry, load_plugins

NETWORKS = Registry[type[Network]](
    "network", {"sanet": SANet, "tenet": TENet, "lean": Lean, "lean-tenet": LeanTENet, "moving-shadow": MovingShadowNet}
)
register_network = NETWORKS.register


def load_pretrained(model: str | Path, *, plugins: Iterable[str | Path] = ()) -> tuple[Network, Variables]:
    """Returns the Flax module and the float32 variables of a bundled model, a .safetensors file or a workdir.

    `plugins` are the Python files that register the model's network or encoder, if those are not built in.
    """
    load_plugins(plugins)
    metadata, variables = read_model(model)
    return metadata.build_network(), jax.device_put(variables)


def get_default_model_config(name: str) -> dict[str, Any]:
    """Returns the named network's fields (its `model.*` keys) with their defaults, or None for a required field."""
    fields = (field for field in dataclasses.fields(NETWORKS[name]) if field.name not in ("parent", "name"))
    return {field.name: None if field.default is dataclasses.MISSING else field.default for field in fields}


def build_network(name: str, model_config: Mapping[str, Any]) -> Network:
    """Instantiates the named network from its `model.*` keys. Lists, as JSON stores them, become tuples."""
    if extra := model_config.keys() - get_default_model_config(name).keys():
        raise InputError(f"The network {name!r} has no model.{min(extra)}. Use the code that trained the model.")
    fields: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in model_config.items()}
    return NETWORKS[name](**fields)
