"""The interface of a training method, and the state and setup that its step receives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from ml_collections import ConfigDict

from vsd_jax.models.layers import Mode
from vsd_jax.models.network import Inputs, Network, Output, Variables
from vsd_jax.models.variables import merge_variables
from vsd_jax.pipeline.streams import Stream

Tree = Any  # a pytree of arrays
StreamBatch = Mapping[str, Any]  # one stream's arrays, by name
Batch = Mapping[str, StreamBatch]  # by stream name
Metrics = dict[str, Any]  # scalars, including "loss"; optionally "pictures": {grid name: OrderedDict(caption=images)}


class State(struct.PyTreeNode):
    """The training state, which checkpoints store."""

    step: Array
    params: Tree  # the trainable parameters
    batch_stats: Tree
    opt_state: Tree
    own: dict[str, Tree]  # method-specific arrays, such as STICT's teacher or TENet's curriculum rate
    frozen: Tree = struct.field(default_factory=dict)  # frozen parameters; the loop moves them to `Setup` for a step


@dataclass(frozen=True)
class Setup:
    """Everything that is constant during a run."""

    config: ConfigDict
    network: Network
    mode: Mode
    steps: int  # the total number of training steps
    frozen: Tree = field(default_factory=dict)  # the parameters that `State.params` omits

    def apply(self, params: Tree, stats: Tree, *args: Any, method: Any = None, train: bool = True) -> tuple[Any, Tree]:
        """Calls the network's `method(*args, mode)`. Returns its result and the updated BatchNorm statistics."""
        variables = {"params": merge_variables(params, self.frozen), "batch_stats": stats}
        mode = replace(self.mode, train=train)
        result, updated = self.network.apply(variables, *args, mode, method=method, mutable=["batch_stats"])
        return result, updated.get("batch_stats", {})

    def outputs(self, params: Tree, stats: Tree, frames: Array) -> tuple[tuple[list[Output], Any], Tree]:
        """Runs `Network.outputs` on `frames` in [0, 255]. Returns ((outputs, trace), updated BatchNorm statistics)."""
        return self.apply(params, stats, Inputs(frames), method="outputs")

    def average_over_devices(self, tree: Tree) -> Tree:
        """Averages `tree` over pmap's devices. Under jit, arrays are already global."""
        return lax.pmean(tree, self.mode.axis_name) if self.mode.axis_name else tree

    def masked_mean(self, sums: Array, counts: Array) -> Array:
        """Returns a per-device value whose mean over devices is the global `sums.sum() / counts.sum()`."""
        return sums.sum() / jnp.maximum(self.average_over_devices(counts.sum().astype(sums.dtype)), 1e-6)


@dataclass(frozen=True)
class Method:
    """A training method; see docs/extending.md."""

    network: type[Network]  # it trains any subclass of this
    streams: Callable[[ConfigDict], dict[str, Stream]]  # an epoch is one pass over the first stream
    init: Callable[[Setup, Variables], State]
    step: Callable[[Setup, State, Batch], tuple[State, Metrics]]
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the valid values of its config keys
    check: Callable[[ConfigDict, Network], None] = lambda config, network: None  # raises on an unsupported config

    def can_train(self, network: type[Network]) -> bool:
        """Returns whether `network` is a subclass of the method's, and reads a background only if that one does."""
        return issubclass(network, self.network) and network.uses_background == self.network.uses_background
