"""The in-memory training loop of adaptation. A run takes seconds, so it has no workdir, checkpoints or logs."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from vsd_jax.datasets.types import Dataset
from vsd_jax.errors import InputError
from vsd_jax.methods.base import State
from vsd_jax.models.encoders.base import ENCODER_SCOPE
from vsd_jax.models.network import Variables
from vsd_jax.models.variables import merge_variables
from vsd_jax.pipeline.batching import HostBatch
from vsd_jax.training.data import RunDatasets
from vsd_jax.training.recipe import Recipe
from vsd_jax.training.run import TrainingRun
from vsd_jax.utils.concurrency import prefetch
from vsd_jax.utils.progress import Progress

PREFETCH_EXAMPLE_COUNT = 24  # their encoder features are computed while the train step compiles


def fit_stages(recipe: Recipe, variables: Variables, stages: list[Dataset]) -> Generator[Variables]:
    """Trains `variables` on each dataset of `AugmentedFrame`s in turn, and yields them after each.

    The stages share `config.steps` equally, and one compiled train step.
    """
    run = TrainingRun(recipe, RunDatasets({"labelled": stages[:1]}, [], [], [], by_content=True))
    bounds = [run.total_steps * index // len(stages) for index in range(len(stages) + 1)]
    stage_steps = list(map(range, bounds, bounds[1:]))

    def generate_batches() -> Iterator[HostBatch]:
        for dataset, steps in zip(stages, stage_steps, strict=True):
            yield from map(replace(run.batches, datasets={"labelled": [dataset]}).get_batch, steps)

    state = run.parallel.replicate_state(_create_state(run, variables))
    with (
        closing(prefetch(generate_batches(), max(2, PREFETCH_EXAMPLE_COUNT // run.config.batch_size))) as batches,
        closing(Progress("adapting", "step", run.total_steps)) as progress,
    ):
        for steps in stage_steps:
            for batch in islice(batches, len(steps)):
                state, scalars, _ = run.step(state, batch)
                progress.advance(f"loss {run.parallel.fetch_to_host(scalars)['loss']:.3f}")
            params = jax.tree.map(np.array, run.parallel.fetch_to_host(state.params))  # the next step donates `state`
            if not all(np.isfinite(array).all() for array in jax.tree.leaves(params)):
                raise InputError(f"Training diverged by step {steps.stop}. Lower optimizer.learning_rate.")
            yield variables | {"params": merge_variables(variables["params"], params)}


def _create_state(run: TrainingRun, variables: Variables) -> State:
    """Returns the state of step 0, in which every encoder parameter is frozen."""
    variables = jax.tree.map(lambda x: np.asarray(x, np.promote_types(run.setup.mode.dtype, np.float32)), variables)
    trainable = flatten_dict(variables["params"])
    frozen = {path: trainable.pop(path) for path in list(trainable) if ENCODER_SCOPE in path}
    state = run.method.init(run.setup, variables | {"params": unflatten_dict(trainable)})
    return state.replace(frozen=unflatten_dict(frozen))
