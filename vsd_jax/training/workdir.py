"""A run's directory: its files, its lock, and the check that a command may resume it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import filelock
import msgspec

from vsd_jax.errors import InputError
from vsd_jax.migrations import FORMAT_VERSION, check_format_version, get_original_values, migrate_record
from vsd_jax.models.weights.model_file import BUNDLED_MODELS, MODEL_FILENAME, resolve_model_path
from vsd_jax.training.data import EvaluationTarget, RunDatasets
from vsd_jax.training.fingerprints import describe_fingerprint_change
from vsd_jax.training.settings import flatten_config, get_result_settings
from vsd_jax.utils.files import is_remote, resolve_path, write_text

if TYPE_CHECKING:
    from vsd_jax.training.recipe import Recipe


class _FingerprintSchema(msgspec.Struct):
    frames: int
    masks: int
    names: str


class _RunSchema(msgspec.Struct):
    steps: int
    fingerprints: dict[str, list[_FingerprintSchema]]
    by_content: bool
    started_from: dict[str, str]
    scored_on: list[EvaluationTarget]


class _EvalSchema(msgspec.Struct):
    protocol: str


class _RecordSchema(msgspec.Struct):
    """The fields of config.json that are read back. The file has others too."""

    method: str
    dtype: str
    data: dict[str, list[str]]
    eval: _EvalSchema
    run: _RunSchema


class Workdir:
    """The paths of a run's files, in a local directory or a bucket. Constructing it creates nothing."""

    def __init__(self, path: str | Path) -> None:
        self.path = resolve_path(path)
        self.config_file, self.origins_file = self.path / "config.json", self.path / "trained_on.json"
        self.metrics_file, self.model_file = self.path / "metrics.jsonl", self.path / MODEL_FILENAME
        self.checkpoint_directory, self.eval_directory = self.path / "checkpoints", self.path / "eval"
        self._lock_file, self._lock_token = self.path / ".lock", uuid4().hex

    def read_record(self) -> dict[str, Any]:
        """Returns the validated config.json: the config's keys, "format_version", and derived values under "run"."""
        if not self.config_file.is_file():
            raise InputError(f"{self.path} is not a workdir: it has no config.json. `vsd train` prints its workdir.")
        try:
            record = json.loads(self.config_file.read_bytes())  # unlike msgspec, json accepts non-UTF-8 path escapes
            check_format_version(self.config_file, record["format_version"])
            msgspec.convert(record := migrate_record(record), _RecordSchema)
            return record
        except (KeyError, TypeError, UnicodeError, json.JSONDecodeError, msgspec.ValidationError) as error:
            raise InputError(
                f"{self.config_file} is corrupt, or was not written by vsd-jax ({type(error).__name__}: {error}). "
                f"Restore it, or choose another --workdir. `--model={self.model_file}` needs no config."
            ) from None

    def read_targets(self) -> list[EvaluationTarget]:
        """Returns the run's evaluation targets."""
        return msgspec.convert(self.read_record()["run"]["scored_on"], list[EvaluationTarget])

    def read_origins(self) -> set[str]:
        """Returns the origins of the training sequences, including those of the `init_from` run."""
        with suppress(FileNotFoundError, ValueError):
            return msgspec.convert(json.loads(self.origins_file.read_bytes()), set[str])
        raise InputError(f"{self.origins_file} is missing or corrupt. The run's `vsd train` command rewrites it.")

    def check_resumable(self, recipe: Recipe, datasets: RunDatasets) -> None:
        """Raises InputError if the directory holds a different run, or foreign files that a run would overwrite."""
        if not self.config_file.exists():
            for path in self.metrics_file, self.model_file, self.checkpoint_directory:
                if path.exists():
                    raise InputError(f"{self.path} has {path.name} but no config.json. Choose another --workdir.")
        elif changes := self._list_config_changes(recipe, datasets) or self.list_input_changes(recipe, datasets):
            details = "\n  ".join([f"{self.path} holds a different run:", *changes])
            raise InputError(f"{details}\nRevert these changes to resume it, or choose another --workdir.")

    def list_input_changes(self, recipe: Recipe, datasets: RunDatasets) -> list[str]:
        """Returns a message for each training set and weights file that differs from the recorded one."""
        run, changes = self.read_record()["run"], []
        for key, fingerprints in datasets.fingerprints.items():
            if len(recorded := run["fingerprints"].get(key, ())) != len(fingerprints):
                changes.append(f"data.{key}: different data sets are excluded from training")
                continue
            for old, new in zip(recorded, fingerprints, strict=True):
                if change := describe_fingerprint_change(old, new):
                    changes.append(f"data.{key}: {new['set']} changed ({change})")
        for key, digest in hash_source_weights(recipe).items():
            if run["started_from"].get(key, digest) != digest:
                changes.append(f"{key}: {recipe.config[key]} changed")
        return changes

    def write_run(self, recipe: Recipe, datasets: RunDatasets, total_steps: int) -> None:
        """Writes config.json and trained_on.json."""
        run = {
            "name": recipe.name,
            "steps": total_steps,
            "fingerprints": datasets.fingerprints,
            "by_content": datasets.by_content,
            "started_from": hash_source_weights(recipe),
            "scored_on": msgspec.to_builtins(datasets.targets),
        }
        inherited = read_model_origins(recipe.config.init_from) if recipe.config.init_from else set()
        write_text(self.origins_file, json.dumps(sorted(datasets.get_training_origins() | inherited)))
        self._write_record({"format_version": FORMAT_VERSION, **recipe.config.to_dict(), "run": run})

    def clear_content_fingerprints(self) -> None:
        """Removes the recorded content hashes, so that the run can resume after a corrupt data file is replaced."""
        record = self.read_record()
        for fingerprints in record["run"]["fingerprints"].values():
            for fingerprint in fingerprints:
                fingerprint.pop("contents", None)
        self._write_record(record)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Creates the directory and locks it until the block or the process ends. Deletes stale temporary files.

        A bucket cannot detect that a lock's owner has exited, so there the latest process takes the lock over, and the
        earlier one fails in `check_lock_owner`.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        if is_remote(self.path):
            write_text(self._lock_file, self._lock_token)
            yield
            return
        try:
            lock = filelock.FileLock(self._lock_file).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"Another process is training in {self.path}. Stop it, or change --workdir.") from None
        with lock:
            for stale_file in self.path.glob(".partial-*.*"):  # left by `write_atomically` in a killed run
                stale_file.unlink()
            yield

    def check_lock_owner(self) -> None:
        """Raises InputError if another process has taken over the lock of a remote workdir."""
        if is_remote(self.path) and self._lock_file.read_text() != self._lock_token:
            raise InputError(f"Another process has taken over the run in {self.path}, so this one stops.")

    def _list_config_changes(self, recipe: Recipe, datasets: RunDatasets) -> list[str]:
        config = recipe.config.to_dict()
        old, new = get_result_settings(get_recorded_config(self.read_record())), get_result_settings(config)
        changes = [  # recorded keys that the config no longer has are ignored
            f"{key} was {old.get(key, 'its default')}, and is {new.get(key, value)}"
            for key, value in flatten_config(config).items()
            if old.get(key) != new.get(key)
        ]
        had_holdout = any(target.held_out for target in self.read_targets())
        if had_holdout and not any(target.held_out for target in datasets.targets):
            changes.append("data.eval was not set, so 10% of the training data was held out")
        return changes

    def _write_record(self, record: dict[str, Any]) -> None:
        write_text(self.config_file, json.dumps(record, indent=1) + "\n")


def get_recorded_config(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the nested config that a workdir's `record` stores."""
    return {key: value for key, value in record.items() if key not in ("run", "format_version")}


def restore_original_recipe(recipe: Recipe, path: str | Path | None) -> Recipe:
    """Returns `recipe` with the values that its existing run started with: see `migrations.get_original_values`.

    The run is at `path`, or else in the default workdir that those values hash to.
    """
    from vsd_jax.training.recipe import set_network  # imports JAX, which evaluating a run does not need

    for directory in [path] if path else sorted(recipe.get_default_workdir().parent.glob(f"{recipe.name}-*")):
        with suppress(InputError):  # not a valid workdir; `train` reports that if it is this run's
            config, record = deepcopy(recipe.config), Workdir(directory).read_record()
            values = get_original_values(config.to_dict(), record, recipe.overridden_keys, BUNDLED_MODELS)
            if "network" in values:
                set_network(config, values["network"])
            known_keys = flatten_config(config.to_dict())
            config.update_from_flattened_dict({key: value for key, value in values.items() if key in known_keys})
            if path or recipe._replace(config=config).get_default_workdir() == directory:
                return recipe._replace(config=config)
    return recipe


def read_model_origins(model: str | Path) -> set[str]:
    """Returns the training origins that the workdir of `model` records, or an empty set if it is not in a workdir."""
    path = resolve_model_path(model)
    workdir = Workdir(path.parent)
    return workdir.read_origins() if path.name == MODEL_FILENAME and workdir.origins_file.exists() else set()


def hash_source_weights(recipe: Recipe) -> dict[str, str]:
    """Returns a digest of each file of initial weights or of the teacher's weights, by config key.

    Bundled models are omitted, so that a run still resumes after a release replaces one.
    """
    config = recipe.config
    model_keys = (key for key in ("init_from", "teacher") if config.get(key, "") not in ("", *BUNDLED_MODELS))
    files = {key: resolve_model_path(config[key]) for key in model_keys}
    if Path(config.pretrained).is_absolute():
        files["pretrained"] = Path(config.pretrained)
    return {key: hashlib.sha256(file.read_bytes()).hexdigest()[:16] for key, file in files.items()}
