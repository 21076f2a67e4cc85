"""How the accelerator benchmark reports its checks, with small processes in place of the commands."""

import sys
import time
from contextlib import closing

import numpy as np
import pytest

from benchmarks.accelerator import CommandChecks, run_check
from benchmarks.runner import BenchmarkWorker, Implementation


@pytest.mark.parametrize(
    ("script", "timeout", "expected"),
    [
        ("print('summary')", 600, ("pass", "summary")),
        ("import atexit, sys; atexit.register(print, 'note', file=sys.stderr); int('')", 600, ("fail", "ValueError")),
        ("import os; os._exit(3)", 600, ("fail", "exit status 3")),
        ("import time; time.sleep(600)", 0.1, ("timeout", "")),
    ],
)
def test_process_outcome_is_reported(tmp_path, script, timeout, expected):
    checks = CommandChecks(tmp_path, tmp_path, deadline=time.monotonic() + timeout)
    status, _, output = run_check("label", lambda: checks._run_python("-c", script))
    assert (status, output.partition(":")[0]) == expected


@pytest.mark.parametrize(("difference", "expected_status"), [(0.01, "pass"), (0.03, "fail"), (np.nan, "fail")])
def test_maps_must_match_the_cpu(tmp_path, monkeypatch, difference, expected_status):
    checks, maps = CommandChecks(tmp_path, tmp_path, deadline=0), {"cpu": 0.5, "accelerator": 0.5 - difference}
    monkeypatch.setattr(checks, "_predict_maps", lambda model, name, *_, **__: np.full((2, 4, 4), maps[name]))
    assert run_check("label", lambda: checks.check_predict("shadow")).status == expected_status


def test_worker_is_killed_at_its_deadline(tmp_path, monkeypatch):
    (tmp_path / "blocked_workloads.py").write_text("import threading; threading.Event().wait()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    worker = BenchmarkWorker(sys.executable, "", Implementation("stub", "blocked_workloads", ""), iterations=1)
    with closing(worker.process):
        worker.process.deadline = time.monotonic() + 0.1
        assert run_check("label", worker.wait_until_ready).status == "timeout"
