"""Tests of the interface that every encoder and network implements, and of frozen encoder stages."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests.helpers.training import are_trees_equal, create_overrides, prepare_run
from vsd_jax.models.encoders import ENCODERS
from vsd_jax.models.encoders.base import get_encoder_stage
from vsd_jax.models.encoders.dinov2 import DINOv2
from vsd_jax.models.layers import Mode
from vsd_jax.models.network import Inputs
from vsd_jax.models.registry import NETWORKS, build_network
from vsd_jax.models.summary import count_multiply_adds
from vsd_jax.models.variables import get_variable_shapes, split_frozen
from vsd_jax.training.initialization import create_abstract_state
from vsd_jax.training.recipe import load_recipe
from vsd_jax.training.run import TrainingRun

BUILTIN_ENCODERS = sorted(ENCODERS.builtin_names)
# The network that reads a background has its own method, and its tests are in test_moving_shadow.py.
BUILTIN_NETWORKS = sorted(name for name in NETWORKS.builtin_names if not NETWORKS[name].uses_background)
ENCODERS.register("tiny-vit", DINOv2(width=64, depth=4))


def get_stages(tree):
    return {get_encoder_stage(path) for path in flatten_dict(tree)}


@cache
def trace_encoder(name):
    """Returns the shapes of the named encoder's pyramid and variables, for images of 224x448."""
    images = jax.ShapeDtypeStruct((2, 224, 448, 3), jnp.float32)
    return jax.eval_shape(lambda x: ENCODERS[name].init_with_output(jax.random.key(0), x, Mode()), images)


@pytest.mark.xdist_group("encoders")
@pytest.mark.parametrize("name", BUILTIN_ENCODERS)
class TestEncoder:
    def test_pyramid_has_the_documented_strides(self, name):
        (pyramid, _), strides = trace_encoder(name), (4, 8, 14, 14) if "dinov2" in name else (4, 8, 16, 32)
        assert [x.shape[:3] for x in pyramid.stages] == [(2, 224 // stride, 448 // stride) for stride in strides]
        assert pyramid.first.shape[1] >= pyramid.stem.shape[1] >= pyramid.stages[0].shape[1]

    def test_each_pretrained_variable_has_a_distinct_source(self, name):
        paths = [path[1:] for path in flatten_dict(trace_encoder(name)[1])]
        stages = {"/".join(path): get_encoder_stage(("backbone", *path)) for path in paths}
        assert set(stages.values()) - {None} == {0, 1, 2, 3, 4}
        sources = np.hstack([ENCODERS[name].source(path) for path, stage in stages.items() if stage is not None])
        assert len(set(sources)) == len(sources)


@cache
def build_partly_frozen(name, encoder):
    network = build_network(name, {"encoder": encoder, "frozen_stages": 2})
    return network, get_variable_shapes(network)


@pytest.mark.xdist_group("networks")
@pytest.mark.parametrize("encoder", ["tiny", "dinov2-small-8", "convnext-tiny"])
@pytest.mark.parametrize("name", BUILTIN_NETWORKS)
class TestNetworkWithEncoder:
    def test_outputs_have_the_size_of_any_input(self, name, encoder):
        network, variables = build_partly_frozen(name, encoder)
        frame_count = 1 + 2 * network.context

        def predict(variables):
            inputs = Inputs(jnp.zeros((frame_count, 45, 83, 3), jnp.uint8), jnp.zeros((frame_count, 45, 83, 2)))
            mode, train_mode = Mode(portable=True), Mode(train=True, portable=True)
            encoded = network.apply(variables, inputs, mode, method="encode")
            maps = network.apply(variables, encoded, jnp.zeros(frame_count, int), 0, mode, method="decode")
            (outputs, _), _ = network.apply(
                variables, Inputs(inputs.frames), train_mode, method="outputs", mutable=True
            )
            return maps["prediction"], outputs

        prediction, outputs = jax.eval_shape(predict, variables)
        assert (prediction.shape, prediction.dtype) == ((1, 45, 83), jnp.float32)
        assert {x.shape for x in jax.tree.leaves(outputs)} == {(frame_count, 45, 83)}

    def test_split_frozen_selects_the_first_stages(self, name, encoder):
        network, variables = build_partly_frozen(name, encoder)
        trainable, frozen = map(get_stages, split_frozen(network, variables["params"]))
        assert trainable == {None, 3, 4} and frozen - {0} == {1, 2}


def test_lean_tenet_has_a_decode_step_without_context():
    network = build_network("lean-tenet", {})
    assert (network.has_decode_step, network.context) == (True, 0)


@pytest.mark.parametrize("name", BUILTIN_NETWORKS)
def test_stict_trains_any_network(name):
    keys = {"network": name, "image_size": 32, "interpolation": "rgb"}
    run = TrainingRun(load_recipe("stict:demo", keys | ({"model.lstm_width": 8} if name == "tenet" else {})))
    state, metrics = jax.eval_shape(
        lambda *args: run.method.step(run.setup, *args),
        create_abstract_state(run.method, run.setup),
        run.batches.get_batch(0),
    )
    assert {"supervised", "spatial", "temporal", "scale"} < set(metrics) and state.own["teacher"]


@pytest.fixture(scope="module", params=["tiny", "tiny-vit"])
def frozen_step(request):
    """The overrides of a run with two frozen stages, and its states before and after one step."""
    keys = {"model__encoder": request.param, "model__frozen_stages": 2, "model__refiner": False}
    run, state, batch = prepare_run("sanet:demo", **keys)
    return keys, state, jax.device_get(run.step(run.parallel.replicate_state(state), batch)[0])


@pytest.mark.xdist_group("frozen_step")
def test_step_updates_only_the_unfrozen_stages(frozen_step):
    _, before, after = frozen_step
    assert are_trees_equal(after.frozen, before.frozen) and {"stem", "layer2", "layer2_0"} & set(
        before.frozen["backbone"]
    )
    for collection in ("params", "batch_stats"):
        old, new = (flatten_dict(getattr(state, collection)) for state in (before, after))
        for path in (path for path in old if path[-1] in ("kernel", "variance")):
            assert np.array_equal(old[path], new[path]) == (get_encoder_stage(path) in (0, 1, 2)), path


@pytest.mark.xdist_group("frozen_step")
def test_state_holds_no_copy_of_the_frozen_stages(frozen_step):
    keys, state, _ = frozen_step
    stict = TrainingRun(load_recipe("stict:demo", create_overrides("stict:demo", **keys)))
    for tree in (state.params, state.opt_state[0].mu, create_abstract_state(stict.method, stict.setup).own["teacher"]):
        assert get_stages(tree) == {None, 3}


def test_frozen_encoder_has_no_backward_pass():
    def count_reverse_scans(frozen_stages):
        keys = {"model.encoder": "tiny-vit", "model.stages": 4, "model.frozen_stages": frozen_stages, "image_size": 32}
        run = TrainingRun(load_recipe("sanet:demo,ed", keys))
        inputs = run.batches.get_batch(0), np.zeros(1, np.int32)
        return str(jax.make_jaxpr(run._train_step)(create_abstract_state(run.method, run.setup), inputs)).count(
            "reverse=True"
        )

    assert [count_reverse_scans(4), count_reverse_scans(3)] == [0, 1]


def test_multiply_adds_include_every_scanned_block():
    full, truncated = (
        count_multiply_adds(build_network("lean", {"encoder": name}), 224)
        for name in ("dinov2-small", "dinov2-small-8")
    )
    token_count, width = 257, 384
    assert full - truncated == 4 * (12 * token_count * width**2 + 2 * token_count**2 * width)
