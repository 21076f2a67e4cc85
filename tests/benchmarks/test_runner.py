"""The benchmarks' worker processes, with stubs in place of the peer libraries."""

import ast
import subprocess
import sys
from contextlib import closing

import pytest

from benchmarks.runner import BenchmarkWorker, Implementation, compare_workers
from tests.helpers import paths

PEER_MODULES = "worker", "torch_workloads", "openvino_workloads", "pysodmetrics_worker"
PEER_PACKAGES = {"nncf", "numpy", "openvino", "py_sod_metrics", "torch"}
STUB_WORKLOADS = """
WORKLOADS = {"printing": lambda variant: lambda iterations: print("library output", flush=True)}
get_peak_device_bytes = lambda: 2 * 10**9
"""


def find_imported_packages(module):
    """Returns the top-level packages that `module` imports, directly or through other benchmark and test modules."""
    packages = set()
    for node in ast.walk(ast.parse((paths.REPOSITORY / f"{module.replace('.', '/')}.py").read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in [node.module] if isinstance(node, ast.ImportFrom) else names:
            package = name.partition(".")[0]
            packages |= find_imported_packages(name) if package in ("benchmarks", "tests") else {package}
    return packages


@pytest.mark.parametrize("module", PEER_MODULES)
def test_peer_module_imports_only_peer_libraries(module):
    assert find_imported_packages(f"benchmarks.{module}") - sys.stdlib_module_names <= PEER_PACKAGES


def test_worker_reports_timings_although_its_workload_prints(tmp_path, monkeypatch):
    (tmp_path / "stub_workloads.py").write_text(STUB_WORKLOADS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    worker = BenchmarkWorker(sys.executable, "printing", Implementation("stub", "stub_workloads", ""), iterations=2)
    with closing(worker.process):
        worker.wait_until_ready()
        _, (label, _, _, speedup, peak_gigabytes, _) = compare_workers([worker], trial_count=3)
    assert (label, speedup, peak_gigabytes, len(worker.trial_seconds[""])) == ("stub", "1.00", "2.0", 3)


def test_worker_failure_is_raised_in_the_parent():
    worker = BenchmarkWorker(sys.executable, "printing", Implementation("stub", "missing_module", ""), iterations=1)
    with closing(worker.process), pytest.raises(subprocess.CalledProcessError):
        worker.wait_until_ready()
