"""vsd-jax's workloads, which run the same code as its commands."""

import re
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import cycle, islice, repeat
from pathlib import Path

import cv2
import jax
import numpy as np

from benchmarks.synthetic_media import render_frames, write_dataset
from benchmarks.worker import Scenarios, Workload
from tests.helpers.seeded_checkpoint import create_state_dict
from vsd_jax.adaptation.feature_cache import FeatureCache
from vsd_jax.adaptation.fine_tuning import CONFIG_PATH
from vsd_jax.compression import measure_ranges
from vsd_jax.datasets.synthetic.datasets import open_rendered_dataset
from vsd_jax.datasets.types import Dataset
from vsd_jax.inference.model import Model, create_model
from vsd_jax.inference.single_frames import sample_frames_evenly
from vsd_jax.methods.base import Batch, State
from vsd_jax.models.tenet import TENet
from vsd_jax.models.variables import init_variables
from vsd_jax.models.weights.model_file import BUNDLED_MODELS, ModelMetadata, read_model, write_model
from vsd_jax.models.weights.stict_checkpoint import convert_sanet_checkpoint
from vsd_jax.training.data import RunDatasets
from vsd_jax.training.initialization import create_initial_state
from vsd_jax.training.loop import MAX_IN_FLIGHT_STEPS
from vsd_jax.training.recipe import load_recipe
from vsd_jax.training.run import TrainingRun
from vsd_jax.utils.concurrency import read_ahead

TOTAL_STEPS = 10**5  # more than any benchmark takes
SHADOW_LARGE_CONFIG = "sanet:shadow-large", ["labelled", "objects"]  # and its data keys
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()  # removed when the worker process exits

cv2.setNumThreads(1)  # as in the vsd command


def create_inference_workload(variant: str) -> Workload:
    """Streams frames through a model. `variant` is a bundled model's name, or selects the paper's SANet.

    SANet runs in JAX for "auto", and in ONNX Runtime for "float32" and "int8". It has the peers' seeded weights.
    """
    if variant in BUNDLED_MODELS:
        return _create_streaming_workload(create_model(variant))
    path = Path(TEMPORARY_DIRECTORY.name, "sanet.safetensors")
    metadata = ModelMetadata("stict", {}, 352)
    variables = convert_sanet_checkpoint(create_state_dict(), "the seeded checkpoint")
    write_model(path, metadata, variables)
    if variant == "int8":
        ranges = measure_ranges(path, open_rendered_dataset("rendered:shadow-stills", "train"))
        write_model(path, metadata._replace(ranges=ranges), variables)
    return _create_streaming_workload(create_model(path, dtype=variant, runtime="jax" if variant == "auto" else "onnx"))


def create_tenet_workload(dtype: str) -> Workload:
    """Streams frames through the paper's TENet, with random weights."""
    with jax.default_device(jax.devices("cpu")[0]):
        variables = init_variables(TENet(), 0)
        # Without trained BatchNorm statistics, full-scale random weights overflow.
        variables["params"] = jax.tree.map(lambda weights: np.asarray(weights) / 2, variables["params"])
    return _create_streaming_workload(create_model((ModelMetadata("tenet", {}, 256), variables), dtype=dtype))


def create_training_scenarios(config: str, data_keys: list[str], overrides: dict[str, int], dtype: str) -> Scenarios:
    """Trains `config` from JPEG files, with DIS flow. `data_keys` are the `data.*` config keys to point at them."""
    dataset = str(write_dataset(Path(TEMPORARY_DIRECTORY.name)))
    data_overrides = {f"data.{key}": dataset for key in data_keys}
    run = TrainingRun(load_recipe(config, data_overrides | overrides | {"dtype": dtype, "steps": TOTAL_STEPS}))
    pretrained, run.config.pretrained = run.config.pretrained, "none"
    state = create_initial_state(run.method, run.setup)
    run.config.pretrained = pretrained  # the weights are random, but the stem is frozen as the config specifies
    return _create_step_scenarios(run, state)


def create_adaptation_scenarios(dtype: str) -> Scenarios:
    """Runs the train step of `vsd adapt` for shadow-large, on cached encoder features."""
    model, (metadata, variables) = create_model("shadow-large", runtime="jax"), read_model("shadow-large")
    overrides = {"init_from": "shadow-large", "image_size": metadata.inference_size, "model.frozen_stages": 4}
    overrides |= {"dtype": dtype, "steps": TOTAL_STEPS, "views": 4, "batch_size": 2}  # the batch size of the peers
    recipe = load_recipe(str(CONFIG_PATH), overrides)
    frames = sample_frames_evenly(open_rendered_dataset("rendered:shadow-videos", "train"), 2)
    augmented_frames = FeatureCache(recipe.config, model, metadata.build_network(), variables).augment_frames(frames)
    dataset = Dataset("augmented", tuple(augmented_frames.values()), "stict")
    run = TrainingRun(recipe, RunDatasets({"labelled": [dataset]}, [], [], [], by_content=True))
    return _create_step_scenarios(run, create_initial_state(run.method, run.setup))


def get_peak_device_bytes() -> int | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def profile_xla_operations(workload: Workload, iterations: int) -> list[list[str]]:
    """Returns a table of calls and milliseconds per iteration, in total and for the ten slowest operation types.

    On a CPU, operations overlap. On a GPU, a total below the wall time means that the device was idle.
    """
    options, call_counts, milliseconds = jax.profiler.ProfileOptions(), Counter(), Counter()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            workload(iterations)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        if name := dict(event.stats).get("hlo_op"):
            for operation in ("all", re.sub(r"(\.\d+|\.clone)+$", "", name)):
                call_counts[operation] += 1 / iterations
                milliseconds[operation] += event.duration_ns / 1e6 / iterations
    return [["", "calls", "ms", "fraction"]] + [
        [operation, f"{call_counts[operation]:.0f}", f"{total:.2f}", f"{total / milliseconds['all']:.0%}"]
        for operation, total in milliseconds.most_common(11)
    ]


def _create_streaming_workload(model: Model) -> Workload:
    frames = render_frames(model.size, 10)
    return lambda iterations: deque(model.stream(islice(cycle(frames), iterations)), maxlen=0).clear()


def _create_step_scenarios(run: TrainingRun, state: State) -> Scenarios:
    """Returns the train step with its input pipeline, and with one preloaded batch. The difference is input wait."""
    state = run.parallel.replicate_state(state)
    preloaded_batch, first_steps = run.batches.get_batch(0), cycle(range(0, run.total_steps, 1000))

    def dispatch_steps(batches: Iterable[Batch]) -> Iterator[dict]:
        nonlocal state
        for batch in batches:
            state, metrics, _ = run.step(state, batch)
            yield metrics

    def run_steps(batches: Iterable[Batch], iterations: int) -> None:
        step_metrics = read_ahead(dispatch_steps(islice(batches, iterations)), MAX_IN_FLIGHT_STEPS)
        assert np.isfinite([run.parallel.fetch_to_host(metrics)["loss"] for metrics in step_metrics]).all()

    @contextmanager
    def open_pipeline() -> Iterator[Workload]:
        with run.batches.prefetch_batches(range(next(first_steps), run.total_steps)) as batches:
            yield partial(run_steps, batches)

    return {"": open_pipeline, ", preloaded batch": lambda: nullcontext(partial(run_steps, repeat(preloaded_batch)))}


WORKLOADS = {
    "inference": create_inference_workload,
    "tenet": create_tenet_workload,
    "supervised": partial(create_training_scenarios, "sanet", ["labelled"], {}),
    "stict": partial(create_training_scenarios, "stict", ["labelled", "unlabelled"], {}),
    "frozen-encoder": partial(create_training_scenarios, *SHADOW_LARGE_CONFIG, {"model.frozen_stages": 4}),
    "trained-encoder": partial(create_training_scenarios, *SHADOW_LARGE_CONFIG, {"model.frozen_stages": 0}),
    "adapt": create_adaptation_scenarios,
}
