"""The definitions that traced graphs share with the runtimes that execute them. This module does not import JAX."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vsd_jax.errors import InputError, create_unknown_name_error

PADDING_SHOT_ID = -1  # marks the padding in a batch or a context window
ArrayDict = dict[str, np.ndarray]  # a graph's named inputs or outputs


class UnsupportedOperationError(InputError):
    """The network uses an operation that cannot be translated to ONNX."""


def select_map[T](maps: Mapping[str, T], name: str) -> T:
    """Returns the network's map `name`. Raises InputError if it has none of that name."""
    if name not in maps:
        raise create_unknown_name_error("map", name, sorted(maps))
    return maps[name]


class NetworkTraits(NamedTuple):
    """The attributes of a `Network` that inference needs. An ONNX graph stores them as JSON in its `doc_string`."""

    context: int
    uses_flow: bool
    supports_excitation: bool
    has_decode_step: bool = False
    uses_background: bool = False

    def validate_online_rounds(self, online: int) -> None:
        if online < 0:
            raise InputError(f"online is a number of rounds, and must not be negative; got {online}.")
        if online and not self.supports_excitation:
            raise InputError("Online excitation needs a TENet with excitation, and this model has none. Omit online.")
