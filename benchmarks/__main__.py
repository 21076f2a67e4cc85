"""Runs the named benchmarks and prints their tables as Markdown."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from benchmarks.accelerator import measure_accelerator
from benchmarks.commands import measure_commands
from benchmarks.comparisons import COMPARISONS, VSD_JAX, is_skipped, start_worker
from benchmarks.hardware import HAS_GPU
from benchmarks.ipc import REPOSITORY
from benchmarks.large_dataset import measure_large_dataset
from benchmarks.moving_shadows import measure_moving_shadows
from benchmarks.runner import Table, compare_workers
from benchmarks.scoring import measure_scoring
from benchmarks.video import measure_video
from vsd_jax.cli.runtime import disable_triton_autotuning, restart_with_huge_pages
from vsd_jax.datasets.specs import resolve_spec
from vsd_jax.scoring.table import format_table


def measure_comparison(name: str, args: argparse.Namespace) -> Iterator[Table]:
    """Yields the timings of the comparison `name`, and a profile of vsd-jax."""
    implementations = [item for item in COMPARISONS[name].implementations if not is_skipped(item.label, args.skip)]
    if not implementations:
        sys.exit(f"--skip leaves {name} with no implementation.")
    with ExitStack() as stack:
        workers = []
        for implementation in implementations:
            workers.append(worker := start_worker(name, implementation, args.peer_python))
            stack.enter_context(closing(worker.process))
            if not HAS_GPU:  # a GPU host has enough cores to compile all workloads at once
                worker.wait_until_ready()
        for worker in workers:
            worker.wait_until_ready()
        yield Table(name, compare_workers(workers, args.rounds))
        for worker in (worker for worker in workers if worker.label == VSD_JAX.label):
            yield Table(f"{name}, vsd-jax's XLA operations", worker.process.call("profile_operations"))


DEFAULT_BENCHMARKS = {  # name: a function of the parsed arguments that returns tables
    **{name: partial(measure_comparison, name) for name in COMPARISONS},
    "scoring": lambda args: [Table("scoring", measure_scoring(args.peer_python))],
    "commands": measure_commands,
    "large-dataset": lambda _: [Table("large-dataset", measure_large_dataset())],
}
BENCHMARKS = DEFAULT_BENCHMARKS | {
    "video": measure_video,
    "moving-shadows": measure_moving_shadows,
    "accelerator": measure_accelerator,
}


def parse_arguments() -> argparse.Namespace:
    def parse_path(text: str) -> Path:
        return Path(text).absolute()  # a virtual environment's python is a symbolic link, which must not be resolved

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    names = f"{', '.join(BENCHMARKS)} (default: all but the last three)"
    add("names", nargs="*", metavar="NAME", help=names)
    add("--rounds", type=int, default=3, help="trials per implementation (default: 3)")
    add("--skip", nargs="+", default=[], metavar="WORD", help="skip rows whose label contains WORD")
    add("--peer-python", type=parse_path, default=REPOSITORY / ".venv-peers/bin/python", help="the peers' interpreter")
    add_datasets = partial(add, type=resolve_spec, nargs="+", default=[], metavar="PATH")
    add_datasets("--data", help="video, moving-shadows, commands: datasets")
    add_datasets("--fixed-camera", help="video: more datasets, on which shadow-moving is timed too")
    add("--model", default="shadow-moving", help="moving-shadows: the model to score (default: shadow-moving)")
    add("--video", type=parse_path, nargs="+", default=[], metavar="FILE", help="commands: video files to predict")
    add("--baseline", type=parse_path, metavar="VSD", help="commands: another vsd executable to compare with")
    add("--timeout", type=float, default=540, metavar="SECONDS", help="accelerator: the time limit (default: 540)")
    args = parser.parse_args()
    if unknown_names := set(args.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark: {', '.join(unknown_names)}")
    return args


def main() -> None:
    args = parse_arguments()
    for name in args.names or DEFAULT_BENCHMARKS:
        for title, rows, label_columns in BENCHMARKS[name](args):
            print(f"\n### {title}\n\n{format_table(rows, 'pipe', label_columns)}", flush=True)


if __name__ == "__main__":
    # All workers inherit these settings. The first two are those of the vsd command.
    restart_with_huge_pages()
    disable_triton_autotuning()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    main()
