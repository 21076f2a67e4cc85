"""The benchmarks that compare implementations of one workload."""

import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.hardware import HAS_BFLOAT16, HAS_GPU
from benchmarks.runner import BenchmarkWorker, Implementation
from vsd_jax.models.weights.model_file import BUNDLED_MODELS


class Comparison(NamedTuple):
    implementations: list[Implementation]  # the first is the baseline
    iterations: int  # per trial


JAX_MODULE = "benchmarks.jax_workloads"
PYTORCH = [
    Implementation(f"PyTorch {variant}", "benchmarks.torch_workloads", variant)
    for variant in ("eager", "tuned", "compiled")
]
OPENVINO = [
    Implementation(f"OpenVINO {precision}, {hint.lower()}", "benchmarks.openvino_workloads", f"{precision} {hint}")
    for precision in (["f32", "bf16", "int8"] if HAS_BFLOAT16 else ["f32", "int8"])
    for hint in ("LATENCY", "THROUGHPUT")
]
VSD_JAX = Implementation("vsd-jax", JAX_MODULE, "auto")
VSD_ONNX = [
    Implementation(f"vsd-jax ONNX {variant}", JAX_MODULE, variant)
    for variant in ("float32", "int8", *BUNDLED_MODELS)
    if variant != "shadow-moving"  # it needs a fixed camera, so the video benchmark times it
]
COMPARISONS = {
    "inference": (
        Comparison([*PYTORCH, VSD_JAX], 400) if HAS_GPU else Comparison([*PYTORCH, *OPENVINO, VSD_JAX, *VSD_ONNX], 20)
    ),
    "supervised": Comparison([*PYTORCH, VSD_JAX], 100 if HAS_GPU else 3),
    "stict": Comparison([*PYTORCH, VSD_JAX], 20 if HAS_GPU else 1),
    "frozen-encoder": Comparison([*PYTORCH, VSD_JAX], 100 if HAS_GPU else 3),
    "trained-encoder": Comparison([*PYTORCH, VSD_JAX], 100 if HAS_GPU else 2),
    "adapt": Comparison([*PYTORCH, VSD_JAX], 200 if HAS_GPU else 16),
    "tenet": Comparison([VSD_JAX], 320 if HAS_GPU else 2),
}


def start_worker(name: str, implementation: Implementation, peer_python: Path) -> BenchmarkWorker:
    """Starts the worker of one implementation of the comparison `name`, in the interpreter that it needs."""
    if implementation.module != JAX_MODULE and not peer_python.exists():
        sys.exit(f"{peer_python} does not exist. benchmarks/requirements-peers.txt says how to create it.")
    python = sys.executable if implementation.module == JAX_MODULE else peer_python
    return BenchmarkWorker(python, name, implementation, COMPARISONS[name].iterations)


def is_skipped(label: str, skipped_words: list[str]) -> bool:
    return any(word in label for word in skipped_words)
