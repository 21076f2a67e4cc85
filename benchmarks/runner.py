"""Comparison of implementations of one workload, with interleaved trials in separate worker processes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.ipc import WorkerProcess


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header
    label_columns: int = 1  # the number of leading columns that are aligned left


class Implementation(NamedTuple):
    label: str
    module: str  # the workload module; see worker.py
    variant: str


class BenchmarkWorker:
    """One implementation's worker process and timings. The workload starts to load in the background."""

    def __init__(self, python: str | Path, benchmark: str, implementation: Implementation, iterations: int) -> None:
        self.label, self.process = implementation.label, WorkerProcess(python, "benchmarks.worker")
        self.process.send_request("load_workload", implementation.module, benchmark, implementation.variant, iterations)
        self.first_call_seconds = 0.0
        self.trial_seconds: dict[str, list[float]] = {}  # per iteration, by scenario

    def wait_until_ready(self) -> None:
        if not self.trial_seconds:
            self.first_call_seconds, scenarios = self.process.receive_response()
            self.trial_seconds = {scenario: [] for scenario in scenarios}


def compare_workers(workers: list[BenchmarkWorker], trial_count: int) -> list[list[str]]:
    """Runs `trial_count` trials on each ready worker. Returns a table with speed-ups relative to the first worker."""
    for _ in range(trial_count):
        for worker in workers:
            for scenario, seconds in worker.trial_seconds.items():
                seconds.append(worker.process.call("run_trial", scenario))
    baseline_ms = 1000 * np.median(workers[0].trial_seconds[""])
    rows = [["", "median ms", "range", "speed-up", "peak GB", "first call s"]]
    for worker in workers:
        worker_cells = [f"{worker.process.call('get_peak_bytes') / 1e9:.1f}", f"{worker.first_call_seconds:.0f}"]
        for scenario, seconds in worker.trial_seconds.items():
            low, median, high = 1000 * np.percentile(seconds, [0, 50, 100])
            timing_cells = [f"{median:.2f}", f"{low:.2f}-{high:.2f}", f"{baseline_ms / median:.2f}"]
            rows.append([worker.label + scenario, *timing_cells, *worker_cells])
    return rows
