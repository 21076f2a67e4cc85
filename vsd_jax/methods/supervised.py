"""Supervised training of any network on labelled images: STICT's baseline, and fine-tuning."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from vsd_jax.losses import supervised_loss
from vsd_jax.methods.base import Batch, Method, Metrics, Setup, State, StreamBatch, Tree
from vsd_jax.methods.optimiser import compute_learning_rate, create_optimizer, descend
from vsd_jax.models.layers import unit_range
from vsd_jax.models.network import Network, Variables
from vsd_jax.pipeline.streams import Objects, Stills, Stream


def streams(config: ConfigDict) -> dict[str, Stream]:
    """Returns the stream of labelled images, and those for distillation and copy-paste if they are configured."""
    selected: dict[str, Stream] = {"stills": Stills(("labelled",))}
    if config.get("teacher"):
        selected["taught"] = Stills(("taught",))
    if config.augment.get("cast") or config.augment.get("paste"):
        selected["objects"] = Objects(("objects",))
    return selected


def init(setup: Setup, variables: Variables) -> State:
    """Returns the state at step 0."""
    params = variables["params"]
    return State(jnp.zeros((), jnp.int32), params, variables["batch_stats"], create_optimizer(setup).init(params), {})


def compute_supervised_loss(setup: Setup, batch_stats: Tree, batch: Batch, params: Tree) -> tuple[Array, Tree]:
    """Returns STICT's Eq. 9 on the batch's labelled images, and (updated `batch_stats`, metrics)."""
    labelled = concatenate_labelled_images(batch)
    frames, masks = labelled["frames"], labelled["masks"]
    (outputs, _), batch_stats = setup.outputs(params, batch_stats, frames)
    target, valid_mask = unit_range(masks), unit_range(labelled["known"])
    loss = supervised_loss(outputs, target, setup.config.foreground_weight, valid_mask).mean()
    images = OrderedDict(frame=frames, prediction=jax.nn.sigmoid(outputs[-1].final), truth=masks)
    return loss, (batch_stats, {"loss": loss, "pictures": {"stills": images}})


def train_step(
    setup: Setup, state: State, batch: Batch, loss_fn: Callable[..., tuple[Array, Tree]] = compute_supervised_loss
) -> tuple[State, Metrics]:
    """Takes one gradient step on `loss_fn`, which is STICT's Eq. 9 by default."""
    objective = partial(loss_fn, setup, state.batch_stats, batch)
    params, opt_state, (batch_stats, metrics) = descend(setup, objective, state.params, state.opt_state, state.step)
    metrics["learning_rate"] = compute_learning_rate(setup, state.step)
    return State(state.step + 1, params, batch_stats, opt_state, {}), metrics


def concatenate_labelled_images(batch: Batch) -> StreamBatch:
    """Returns the images with ground truth, followed by any that a distillation teacher labelled."""
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *(batch[key] for key in ("stills", "taught") if key in batch))


METHOD = Method(Network, streams, init, train_step)
