"""Checks that each command runs on a GPU, and times three workloads against PyTorch, within a time limit.

Compiling a train step can take minutes, so all checks and workloads compile at once, each in its own process. The
timings start when the last check has ended.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from benchmarks.comparisons import PYTORCH, VSD_JAX, is_skipped, start_worker
from benchmarks.runner import BenchmarkWorker, Table, compare_workers
from benchmarks.synthetic_media import write_dataset

TRAINING_DATA_KEYS = {  # by config: the papers', then those of the bundled models, which use cuDNN's attention
    "sanet": ["labelled"],
    "stict": ["labelled", "unlabelled"],
    "tenet": ["images", "videos"],
    "sanet:shadow-large": ["labelled", "objects"],
    "tenet:saliency-large": ["images", "videos", "objects"],
}
TRAINING_STEPS = 60  # BatchNorm's running statistics must converge, or SANet's products overflow in evaluation
TRAINING_IMAGE_SIZE = 112  # at the configs' own sizes, the concurrent runs would not fit in one GPU's memory
TIMED_COMPARISONS = "inference", "supervised", "stict"
TIMED_IMPLEMENTATIONS = [*(item for item in PYTORCH if item.variant != "tuned"), VSD_JAX]
CHECK_TIME_FRACTION = 0.75  # of the time limit; the remainder is reserved for the timings
MAX_MEAN_MAP_DIFFERENCE = 0.02  # between probabilities computed in bfloat16 and in float32
DEVICE_SCRIPT = """
import jax, platform
assert jax.default_backend() != "cpu", "JAX found no accelerator"
devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
print(f"{devices}, jax {jax.__version__}, Python {platform.python_version()}")
"""


class CheckResult(NamedTuple):
    status: str  # "pass", "fail" or "timeout"
    seconds: float
    output: Any  # the check's return value if it passed, and otherwise a summary of the error


@dataclass
class CommandChecks:
    """Checks that run `vsd` on the labelled videos in `dataset`. Each returns a summary of its result, or raises."""

    dataset: Path
    output_directory: Path
    deadline: float  # a `time.monotonic()` value

    def list_checks(self) -> dict[str, Callable[[], str]]:
        """Returns the checks by label."""
        checks = {"device": partial(self._run_python, "-c", DEVICE_SCRIPT)}
        for config in TRAINING_DATA_KEYS:
            checks |= {f"train {config}, {mode}": partial(self.check_train, config, mode) for mode in ("jit", "pmap")}
        checks |= {f"predict {model}": partial(self.check_predict, model) for model in ("shadow", "saliency")}
        return checks | {"eval shadow": self.check_eval, "adapt shadow": self.check_adapt}

    def check_train(self, config: str, parallel: str) -> str:
        """Trains from random weights, saves a checkpoint and evaluates."""
        workdir = self.output_directory / f"{config.replace(':', '-')}-{parallel}"
        overrides = create_training_overrides(config, self.dataset) | {"parallel": parallel}
        flags = [f"--config.{key}={value}" for key, value in overrides.items()]
        # Autotuning would lengthen compilation, and disturb that of the timed workloads.
        xla_flags = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
        self._run_vsd("train", f"--config={config}", f"--workdir={workdir}", *flags, XLA_FLAGS=xla_flags)
        first, *_, last = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
        return f"loss {first['loss']:.3f} at step 1, {last['loss']:.3f} at step {TRAINING_STEPS}"

    def check_predict(self, model: str) -> str:
        """Compares the accelerator's maps with those that the CPU computes in float32."""
        with ThreadPoolExecutor() as executor:
            cpu_maps = executor.submit(self._predict_maps, model, "cpu", "--dtype=float32", JAX_PLATFORMS="cpu")
            differences = np.abs(self._predict_maps(model, "accelerator") - cpu_maps.result())
        summary = f"maps differ from the CPU's by {differences.mean():.4f} on average, {differences.max():.3f} at most"
        assert differences.mean() <= MAX_MEAN_MAP_DIFFERENCE, summary
        return summary

    def check_eval(self) -> str:
        report = self.output_directory / "report.html"
        output = self._run_vsd("eval", "--model=shadow", f"--data={self.dataset}", f"--report={report}", "--json")
        return ", ".join(f"{key} {value:.3f}" for key, value in json.loads(output).items() if isinstance(value, float))

    def check_adapt(self) -> str:
        model_path = self.output_directory / "adapted.safetensors"
        self._run_vsd("adapt", self.dataset, "--model=shadow", f"--output={model_path}")
        return ""

    def _predict_maps(self, model: str, name: str, *flags: str, **environment: str) -> np.ndarray:
        directory, video = self.output_directory / f"{model}-{name}", min((self.dataset / "images").iterdir())
        self._run_vsd("predict", video, f"--model={model}", f"--output={directory}", *flags, **environment)
        return np.stack([PIL.Image.open(path) for path in sorted(directory.rglob("*.png"))]) / 255

    def _run_vsd(self, *arguments: object, **environment: str) -> str:
        return self._run_python("-m", "vsd_jax", *arguments, **environment)

    def _run_python(self, *arguments: object, **environment: str) -> str:
        command, timeout = [sys.executable, *map(str, arguments)], self.deadline - time.monotonic()
        options = {"env": os.environ | environment, "timeout": timeout, "stderr": subprocess.PIPE, "text": True}
        return subprocess.check_output(command, **options).strip()


def create_training_overrides(config: str, dataset: Path) -> dict[str, Any]:
    """Returns the overrides that make `config` a short run on `dataset`, with no download."""
    data_overrides = {f"data.{key}": str(dataset) for key in [*TRAINING_DATA_KEYS[config], "eval"]}
    run_overrides = {"steps": TRAINING_STEPS, "log_every": 1, "image_size": TRAINING_IMAGE_SIZE, "pretrained": "none"}
    return data_overrides | run_overrides


def run_check(label: str, check: Callable[[], Any]) -> CheckResult:
    """Calls `check`, and prints its status to stderr, followed by the stderr of a process that failed."""
    start, log = time.monotonic(), ""
    try:
        status, output = "pass", check()
    except subprocess.TimeoutExpired:
        status, output = "timeout", ""
    except subprocess.CalledProcessError as error:
        status, log = "fail", error.stderr or ""
        output = _summarize_error(log) or f"exit status {error.returncode}"
    except Exception as error:  # one check's failure must not lose the results of the others
        status, output = "fail", f"{type(error).__name__}: {error}"
    print(f"{label}: {status}\n{log}", end="", file=sys.stderr, flush=True)
    return CheckResult(status, time.monotonic() - start, output)


def measure_accelerator(args: argparse.Namespace) -> Iterator[Table]:
    """Yields the table of checks, then timings and profiles. Exits with an error at the end if any did not pass."""
    start = time.monotonic()
    check_deadline = start + CHECK_TIME_FRACTION * args.timeout
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        dataset = write_dataset(Path(directory, "dataset"), video_count=2)
        checks = CommandChecks(dataset, Path(directory), check_deadline).list_checks()
        checks = {label: check for label, check in checks.items() if not is_skipped(label, args.skip)}
        workers: dict[tuple[str, str], BenchmarkWorker] = {}  # by comparison name and check label
        for name in TIMED_COMPARISONS:
            for implementation in TIMED_IMPLEMENTATIONS:
                if not is_skipped(label := f"benchmark {name}, {implementation.label}", args.skip):
                    workers[name, label] = worker = start_worker(name, implementation, args.peer_python)
                    stack.enter_context(closing(worker.process)).deadline = check_deadline
                    checks[label] = worker.wait_until_ready
        with ThreadPoolExecutor(len(checks)) as executor:
            results = dict(zip(checks, executor.map(run_check, checks, checks.values()), strict=True))
        rows = [[label, status, output or "", f"{seconds:.0f}"] for label, (status, seconds, output) in results.items()]
        yield Table("Checks", [["", "status", "result", "seconds"], *rows], label_columns=3)

        ready_workers: dict[str, list[BenchmarkWorker]] = {}
        for (name, label), worker in workers.items():
            if results[label].status == "pass":
                worker.process.deadline = start + args.timeout
                ready_workers.setdefault(name, []).append(worker)
        for title, measure in _list_measurements(ready_workers, args.rounds).items():
            status, _, output = results[title] = run_check(title, measure)
            yield Table(title, output if status == "pass" else [["status", "result"], [status, output]])
    if failed_labels := [label for label, result in results.items() if result.status != "pass"]:
        sys.exit(f"These did not pass: {'; '.join(failed_labels)}.")


def _list_measurements(workers: dict[str, list[BenchmarkWorker]], trial_count: int) -> dict[str, Callable[[], Any]]:
    """Returns a function for each table's rows, by title. Profiles are last, so that a timeout loses them first."""
    timings = {name: partial(compare_workers, group, trial_count) for name, group in workers.items()}
    return timings | {
        f"{name}, vsd-jax's XLA operations": partial(worker.process.call, "profile_operations")
        for name, group in workers.items()
        for worker in group
        if worker.label == VSD_JAX.label
    }


def _summarize_error(log: str) -> str:
    """Returns the last line of `log` that contains "error", or else its last line."""
    lines = log.strip().splitlines()
    error_lines = [line for line in lines if "error" in line.lower()] or lines
    return textwrap.shorten(error_lines[-1], 200) if error_lines else ""
