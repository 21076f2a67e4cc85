"""The optimiser, the learning-rate schedule and the gradient step, as the `optimizer.*` keys configure them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax
from jax import Array, lax

from vsd_jax.methods.base import Setup, Tree
from vsd_jax.models.encoders.base import get_encoder_stage

LossFn = Callable[[Tree], tuple[Array, Any]]  # params -> (loss, aux)


def create_optimizer(setup: Setup) -> optax.GradientTransformation:
    """Returns SGD with momentum 0.9, or AdamW that decays only kernels. Neither includes the learning rate."""
    config = setup.config.optimizer
    if config.name == "sgd":
        return optax.chain(optax.add_decayed_weights(config.weight_decay), optax.trace(decay=0.9))
    kernel_mask = partial(jax.tree.map_with_path, lambda path, _: path[-1].key == "kernel")
    return optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(config.weight_decay, kernel_mask))


def compute_learning_rate(setup: Setup, step: Array) -> Any:
    """Returns a linear or cosine decay to `final_learning_rate` times a linear warm-up, repeated in each cycle."""
    config = setup.config.optimizer
    cycle_length = math.ceil(setup.steps / config.cycles)
    step = step % cycle_length
    linear, cosine = optax.linear_schedule(1, 0, cycle_length), optax.cosine_decay_schedule(1, cycle_length)
    decay = linear(step) if config.schedule == "linear" else cosine(step)
    warmup = optax.linear_schedule(0, 1, max(1, config.warmup * cycle_length))(step + 1)
    return warmup * (config.final_learning_rate + decay * (config.learning_rate - config.final_learning_rate))


def descend(setup: Setup, objective: LossFn, params: Tree, opt_state: Tree, step: Array) -> tuple[Tree, Tree, Any]:
    """Takes one gradient step on `objective(params) -> (loss, aux)`. Returns (params, opt_state, aux)."""
    grads, aux = compute_gradients(setup, objective, params)
    return *apply_gradients(setup, grads, params, opt_state, step), aux


def compute_gradients(setup: Setup, loss_fn: LossFn, params: Tree) -> tuple[Tree, Any]:
    """Returns (gradients, aux) of `loss_fn`. Parameters with a learning-rate multiplier of 0 get no gradient."""
    multipliers = _get_rate_multipliers(setup, params)

    def masked_loss_fn(params: Tree) -> tuple[Array, Any]:
        return loss_fn(jax.tree.map(lambda p, m: p if m else lax.stop_gradient(p), params, multipliers))

    return jax.grad(masked_loss_fn, has_aux=True)(params)


def apply_gradients(setup: Setup, grads: Tree, params: Tree, opt_state: Tree, step: Array) -> tuple[Tree, Tree]:
    """Averages `grads` over devices and applies the optimiser. Returns (params, opt_state)."""
    updates, opt_state = create_optimizer(setup).update(setup.average_over_devices(grads), opt_state, params)
    rate, multipliers = compute_learning_rate(setup, step), _get_rate_multipliers(setup, params)
    return jax.tree.map(lambda p, update, m: p - m * rate * update, params, updates, multipliers), opt_state


def _get_rate_multipliers(setup: Setup, params: Tree) -> Tree:
    """Returns each parameter's learning-rate multiplier: `encoder_share` if pretrained, 0 for a frozen stem, else 1."""
    config = setup.config
    freeze_stem = config.optimizer.freeze_stem and (config.pretrained != "none" or config.init_from)

    def get_multiplier(path: Any, _: Array) -> float:
        if (stage := get_encoder_stage([entry.key for entry in path])) is None:
            return 1
        return 0 if stage == 0 and freeze_stem else config.optimizer.encoder_share

    return jax.tree.map_with_path(get_multiplier, params)
