"""The time per frame of the small bundled models on real video, against the paper's SANet in OpenVINO."""

import argparse
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing

import numpy as np

import vsd_jax
from benchmarks.comparisons import OPENVINO, is_skipped, start_worker
from benchmarks.runner import Table
from vsd_jax.cli.runtime import configure
from vsd_jax.datasets.specs import open_dataset
from vsd_jax.datasets.types import Sequence
from vsd_jax.inference.model import Model

SAMPLE_FRAME_COUNT = 48  # enough to time a network that runs on every frame, as its cost does not depend on the video
WARMUP_FRAME_COUNT = 8
BASELINES = "OpenVINO f32", "OpenVINO int8"  # each at its faster performance hint


def measure_video(args: argparse.Namespace) -> Iterator[Table]:
    """Yields a table for the evaluation split of each dataset in `args.data` and `args.fixed_camera`.

    Trials are interleaved, and no time includes decoding. vsd-jax's include resizing and postprocessing, and OpenVINO's
    are of the network alone.
    """
    if not (args.data or args.fixed_camera):
        sys.exit("The video benchmark needs --data=PATH or --fixed-camera=PATH.")
    configure()
    fixed_camera_datasets = [open_dataset(spec, "eval") for spec in args.fixed_camera]
    datasets = [open_dataset(spec, "eval") for spec in args.data] + fixed_camera_datasets
    if len({dataset.name for dataset in datasets}) < len(datasets):
        sys.exit("The datasets of the video benchmark must have different names.")
    cases = {}  # (model, sequences, frame limit) by (dataset name, label)
    for name in ("shadow", "saliency", "shadow-moving"):
        for label, options, is_sampled in [(name, {}, False), (f"{name}, every frame", {"keyframe_interval": 1}, True)]:
            if not is_skipped(label, args.skip):
                model = vsd_jax.load(name, **options)
                if not is_sampled and model.keyframe_interval == 1:
                    continue  # the "every frame" row is identical
                for dataset in fixed_camera_datasets if model.uses_background else datasets:
                    measure_stream(model, dataset.sequences[:1], WARMUP_FRAME_COUNT)
                    sample = dataset.sequences[:1], SAMPLE_FRAME_COUNT
                    cases[dataset.name, label] = model, *(sample if is_sampled else (dataset.sequences, sys.maxsize))
    trial_seconds = defaultdict(list)  # per frame, by (dataset name, label). OpenVINO's dataset name is None
    with ExitStack() as stack:
        workers = []
        for implementation in (item for item in OPENVINO if not is_skipped(item.label, args.skip)):
            workers.append(worker := start_worker("inference", implementation, args.peer_python))
            stack.enter_context(closing(worker.process))
            worker.wait_until_ready()
        for _ in range(args.rounds):
            for worker in workers:
                trial_seconds[None, worker.label].append(worker.process.call("run_trial", ""))
            for key, case in cases.items():
                trial_seconds[key].append(measure_stream(*case))
    for dataset in datasets:
        seconds_by_label = {label: s for (name, label), s in trial_seconds.items() if name in (None, dataset.name)}
        title = f"{dataset.name}, {sum(map(len, dataset.sequences))} frames"
        yield Table(title, create_speedup_rows(seconds_by_label))


def measure_stream(model: Model, sequences: Iterable[Sequence], max_frame_count: int) -> float:
    """Returns the seconds per frame of `model.stream` on the first `max_frame_count` frames of each sequence."""
    seconds, frame_count = 0.0, 0
    for sequence in sequences:
        frames = list(sequence.frames.read(0, min(len(sequence), max_frame_count)))
        start = time.perf_counter()
        deque(model.stream(frames), maxlen=0)
        seconds, frame_count = seconds + time.perf_counter() - start, frame_count + len(frames)
    return seconds / frame_count


def create_speedup_rows(trial_seconds: dict[str, list[float]]) -> list[list[str]]:
    """Returns a header, and a row for each label with its speed-up over each of BASELINES that was timed."""
    milliseconds = {label: 1000 * np.percentile(seconds, [0, 50, 100]) for label, seconds in trial_seconds.items()}
    baseline_ms = {
        baseline: min(medians)
        for baseline in BASELINES
        if (medians := [median for label, (_, median, _) in milliseconds.items() if label.startswith(baseline)])
    }
    return [["", "median ms/frame", "range", *(f"speed-up over {baseline}" for baseline in baseline_ms)]] + [
        [label, f"{median:.1f}", f"{low:.1f}-{high:.1f}", *(f"{ms / median:.2f}" for ms in baseline_ms.values())]
        for label, (low, median, high) in milliseconds.items()
    ]
