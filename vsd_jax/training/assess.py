"""Distributed evaluation of a run or a model file, and storage of the results in a workdir."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from vsd_jax.datasets.leakage.training_record import TrainingRecord
from vsd_jax.datasets.types import Dataset
from vsd_jax.evaluation import SINGLE_PROCESS, Evaluation, ProcessGroup, evaluate_dataset, save_evaluation
from vsd_jax.inference.model import Model, create_model
from vsd_jax.migrations import matches_eval_source
from vsd_jax.models.weights.model_file import read_metadata
from vsd_jax.training.data import EvaluationTarget, open_targets
from vsd_jax.training.workdir import Workdir, read_model_origins
from vsd_jax.utils.files import write_text

UNREPORTED_OPTIONS = "dtype", "runtime", "plugins"  # these select an implementation, so results do not list them


class Options(NamedTuple):
    """The options of an evaluation. The defaults evaluate a run as its config specifies."""

    data: tuple[str, ...] = ()  # data set specs that replace the run's evaluation sets
    protocol: str | None = None
    oracle: bool = False  # whether TENet is excited with the ground truth
    model: Mapping[str, Any] = {}  # keywords for `create_model`

    def get_targets(self) -> list[EvaluationTarget]:
        """Returns a target for each spec in `data`."""
        return [EvaluationTarget(spec) for spec in self.data]


def get_process_group() -> ProcessGroup:
    """Returns the connected processes. Only JAX connects processes, so it is not imported just to count them."""
    if "jax" not in sys.modules:
        return SINGLE_PROCESS
    import jax

    from vsd_jax.training.distributed import gather_objects

    return ProcessGroup(jax.process_index(), jax.process_count(), gather_objects)


def evaluate_distributed(
    model: Model, dataset: Dataset, protocol: str | None, training_record: TrainingRecord, oracle: bool = False
) -> Evaluation:
    """Evaluates one shard of the sequences in each process, and returns the combined result in all of them."""
    process_group = get_process_group()
    return evaluate_dataset(
        model, dataset, protocol or None, oracle=oracle, process_group=process_group, training_record=training_record
    )


def evaluate_model(name: str | Path, options: Options, datasets: list[Dataset]) -> Iterator[Evaluation]:
    """Yields an evaluation of the model `name` for each of `datasets`."""
    model = create_model(name, **options.model)
    training_record = TrainingRecord.parse(read_metadata(name).seen, read_model_origins(name))
    reported = {key: value or str(value) for key, value in options.model.items() if key not in UNREPORTED_OPTIONS}
    reported |= {"reference_frame": True} if "reference_frame" in reported else {}  # results contain no paths
    for dataset in datasets:
        evaluation = evaluate_distributed(model, dataset, options.protocol, training_record, options.oracle)
        yield replace(evaluation, options=reported | evaluation.options)


def assess_run(workdir: Workdir, options: Options, datasets: list[Dataset] | None = None) -> Iterator[Evaluation]:
    """Yields an evaluation of a run for each data set. `options` override the run's data sets, protocol and dtype."""
    record = workdir.read_record()
    protocol = options.protocol or (None if options.data else record["eval"]["protocol"])
    options = options._replace(protocol=protocol, model={"dtype": record["dtype"], **options.model})
    step, total_steps = read_metadata(workdir.path).step, record["run"]["steps"]
    datasets = datasets or open_targets(options.get_targets() or workdir.read_targets())
    for evaluation in evaluate_model(workdir.path, options, datasets):
        if step < total_steps:
            evaluation.counts["unfinished_at_step"] = step
            evaluation.notes.append(f"The run is unfinished: these are the weights of step {step} of {total_steps}.")
        yield evaluation


def save_to_workdir(evaluation: Evaluation, target: EvaluationTarget, workdir: Workdir) -> Path:
    """Saves `evaluation` in a directory named after its data set, protocol and options, and returns the directory.

    The name gets a numeric suffix if another data set of the same name already uses it.
    """
    name = re.sub(r"\W+", "-", " ".join([evaluation.name, evaluation.protocol, *evaluation.format_options()]))
    source, is_run_target = json.dumps(target.get_root()) + "\n", target in workdir.read_targets()
    directory, suffix = workdir.eval_directory / name.strip("-"), 1
    while directory.exists() and not matches_eval_source(directory / "source.json", source, is_run_target):
        suffix += 1
        directory = workdir.eval_directory / f"{name.strip('-')}-{suffix}"
    directory.mkdir(parents=True, exist_ok=True)
    write_text(directory / "source.json", source)
    save_evaluation(evaluation, directory)
    return directory
