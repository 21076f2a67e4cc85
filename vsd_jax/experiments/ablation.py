"""Training and evaluation of a study's rows and seeds, with one subprocess per run."""

import json
import subprocess
import sys
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vsd_jax.experiments.study import StudyRow, StudyTable
from vsd_jax.methods import METHODS
from vsd_jax.training.data import open_run_datasets
from vsd_jax.training.fingerprints import compute_fingerprint
from vsd_jax.training.recipe import Recipe, compute_digest, load_recipe
from vsd_jax.training.signals import StoppedBySignal, capture_signals
from vsd_jax.training.workdir import Workdir, hash_source_weights
from vsd_jax.utils.files import write_text
from vsd_jax.utils.progress import Progress


@dataclass
class Trial:
    """One row of a study with one seed. Trials that differ only in evaluation settings share a workdir."""

    row: StudyRow
    seed_index: int
    recipe: Recipe
    workdir: Path
    train_arguments: list[str]
    input_digest: str = ""  # of the current data, initial weights and teacher
    eval_datasets: list[tuple[str, str]] = field(default_factory=list)  # (name, root)

    @property
    def scores_path(self) -> Path:
        """The name depends on all arguments, as some (`data.eval`) change the scores but not the workdir."""
        checksum, suffix = zlib.crc32(repr(sorted(self.train_arguments)).encode()), "-oracle" * self.row.oracle
        return self.workdir / "eval" / f"study-{checksum:08x}-online-{self.row.online}{suffix}.json"

    def load_scores(self) -> list[dict[str, Any]] | None:
        """Returns one summary per evaluation dataset, or None if the scores are missing or are for other inputs."""
        with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
            stored = json.loads(self.scores_path.read_bytes())
            return stored["scores"] if stored["inputs"] == self.input_digest else None
        return None


def create_trials(
    table: StudyTable, output_directory: Path, overrides: dict[str, str], seed_count: int | None = None
) -> list[Trial]:
    """Returns a trial per row and seed. Every config is loaded here, so that errors are raised before any training."""
    trials = []
    for row in table.rows:
        row_overrides = table.overrides | row.overrides | overrides
        first_seed = load_recipe(row.config, row_overrides).config.seed
        for index in range(seed_count or table.seed_count):
            recipe = load_recipe(row.config, values := row_overrides | {"seed": first_seed + index})
            arguments = [f"--config={row.config}", *(f"--config.{key}={value}" for key, value in values.items())]
            trials.append(Trial(row, index, recipe, output_directory / recipe.get_default_workdir().name, arguments))
    return trials


def resolve_inputs(trials: Iterable[Trial]) -> None:
    """Sets each trial's `input_digest` and `eval_datasets`, and gives it a new workdir if its inputs have changed."""
    cache = {}
    for trial in trials:
        config, workdir = trial.recipe.config, Workdir(trial.workdir)
        streams = METHODS[config.method].streams(config)
        if (key := repr((config.data.to_dict(), config.eval.protocol, streams))) not in cache:
            data = open_run_datasets(config, streams)
            cache[key] = data, [compute_fingerprint(dataset) for dataset in data.evaluation]
        data, eval_fingerprints = cache[key]
        training_digest = compute_digest([data.fingerprints, hash_source_weights(trial.recipe)])
        if workdir.config_file.exists() and workdir.list_input_changes(trial.recipe, data):
            trial.workdir = trial.workdir.with_name(f"{trial.workdir.name}-{training_digest}")
        trial.input_digest = compute_digest([training_digest, eval_fingerprints, config.eval.protocol])
        trial.eval_datasets = [(d.name, t.get_root()) for d, t in zip(data.evaluation, data.targets, strict=True)]


def run_trials(trials: Iterable[Trial], job_count: int, flags: Sequence[str] = ()) -> list[Path]:
    """Runs the `trials` that have no scores, seed by seed, with `flags` added. Returns the logs of failed runs."""
    pending: dict[Path, list[Trial]] = {}
    for trial in sorted(trials, key=lambda trial: trial.seed_index):
        if trial.load_scores() is None:
            pending.setdefault(trial.workdir, []).append(trial)
    failed_logs = []
    with (
        capture_signals() as signals,
        ThreadPoolExecutor(job_count) as executor,
        closing(Progress("study", "run", len(pending))) as progress,
    ):
        for log_path in executor.map(lambda group: _run_workdir(group, flags, signals), pending.values()):
            failed_logs += [log_path] if log_path else []
            progress.advance()
    if signals:
        raise StoppedBySignal("Stopped the study and its runs", signals[0])
    return failed_logs


def _run_workdir(trials: list[Trial], flags: Sequence[str], signals: list[int]) -> Path | None:
    """Trains and evaluates `trials`, which share a workdir. Returns the log's path if a command fails."""
    workdir, commands = trials[0].workdir, dict[Path, tuple[Trial, list[str]]]()
    log_path = workdir.with_name(f"{workdir.name}.log")
    for trial in sorted(trials, key=lambda trial: trial.train_arguments):
        row = trial.row
        base_trial = replace(trial, row=StudyRow(row.label, row.config))  # what `vsd train` itself evaluates
        commands.setdefault(base_trial.scores_path, (trial, ["train", *trial.train_arguments]))
        commands.setdefault(trial.scores_path, (trial, ["eval", f"--online={row.online}", *["--oracle"] * row.oracle]))
    for scores_path, (trial, arguments) in commands.items():
        command = [*arguments, *flags, f"--workdir={workdir}", "--json"]
        if signals or (stdout := _run_vsd(command, log_path, signals)) is None:
            return log_path
        scores = [json.loads(line) for line in stdout.splitlines()]
        write_text(scores_path, json.dumps({"inputs": trial.input_digest, "scores": scores}))
    return None


def _run_vsd(arguments: list[str], log_path: Path, signals: list[int]) -> bytes | None:
    """Returns the command's stdout, or None if it fails. Sends it one SIGTERM when `signals` becomes non-empty."""
    command, is_terminated = [sys.executable, "-m", "vsd_jax", *arguments], False
    with log_path.open("a") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
        while True:
            with suppress(subprocess.TimeoutExpired):
                stdout, _ = process.communicate(timeout=0.2)
                return None if process.returncode else stdout
            if signals and not is_terminated:
                process.terminate()
                is_terminated = True
