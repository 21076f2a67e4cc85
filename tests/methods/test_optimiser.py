"""Tests for the optimiser and its learning-rate schedule."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from vsd_jax.methods import optimiser
from vsd_jax.methods.base import Setup
from vsd_jax.models.layers import Mode
from vsd_jax.training.recipe import load_recipe


def create_setup(**keys):
    config = load_recipe("sanet:demo", {f"optimizer.{key}": value for key, value in keys.items()}).config
    return Setup(config, network=None, mode=Mode(), steps=100)


@pytest.mark.parametrize(
    ("layer", "variable", "expected"),
    [("layer2", "kernel", 0.875), ("fine1", "kernel", 0.5), ("layer2", "bias", 1), ("layer2", "gain1", 1)],
)
def test_weight_decay_shrinks_only_kernels_at_their_own_rate(layer, variable, expected):
    setup = create_setup(weight_decay=1.0, encoder_share=0.25, learning_rate=0.5, warmup=0.0)
    params = {"backbone": {layer: {variable: np.ones((2, 3), np.float32)}, "stem_positions": np.ones(3, np.float32)}}
    grads, opt_state = jax.tree.map(np.zeros_like, params), optimiser.create_optimizer(setup).init(params)
    updated = optimiser.apply_gradients(setup, grads, params, opt_state, 0)[0]["backbone"]
    np.testing.assert_allclose(updated[layer][variable], expected)
    np.testing.assert_allclose(updated["stem_positions"], 1)


@pytest.mark.parametrize("warmup", [0.0, 0.075])
@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_learning_rate_is_the_decay_times_the_warmup(schedule, warmup):
    setup, steps = (
        create_setup(schedule=schedule, warmup=warmup, learning_rate=0.5, final_learning_rate=0.1),
        np.arange(100),
    )
    decay = 1 - steps / 100 if schedule == "linear" else (1 + np.cos(np.pi * steps / 100)) / 2
    expected = np.minimum(1, (steps + 1) / max(1, 100 * warmup)) * (0.1 + 0.4 * decay)
    np.testing.assert_allclose(optimiser.compute_learning_rate(setup, steps), expected, rtol=1e-5)


def test_each_cycle_repeats_the_schedule_of_a_shorter_run():
    single, double = (create_setup(warmup=0.1, cycles=cycles) for cycles in (1, 2))
    expected = np.tile(optimiser.compute_learning_rate(replace(single, steps=50), np.arange(50)), 2)
    np.testing.assert_allclose(optimiser.compute_learning_rate(double, np.arange(100)), expected, rtol=1e-5)
