"""The wall time and peak memory of vsd commands, on the given real inputs or else on rendered ones."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image

from benchmarks.comparisons import is_skipped
from benchmarks.runner import Table
from benchmarks.synthetic_media import render_frames, write_dataset, write_video
from vsd_jax.datasets.specs import open_dataset
from vsd_jax.media.video import VideoFrames

MODELS = "shadow", "saliency"
SIZE_720P, SIZE_1080P, SIZE_4K, PHOTO_SIZE = (720, 1280), (1080, 1920), (2160, 3840), (3000, 4000)
PHOTO_COUNT = 20
NO_POSTPROCESSING_FLAGS = "--no-refine", "--no-sharp", "--no-steady"
# A child process's peak memory starts at its parent's, so each command is started by this small script.
TIMER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
result = subprocess.run(sys.argv[1:], capture_output=True, text=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(result.stderr if result.returncode else 0)
"""


class Command(NamedTuple):
    label: str
    arguments: list[object]  # output paths are relative to the working directory
    frame_count: int = 0


class Installation(NamedTuple):
    """A vsd executable, with a directory of its own for its outputs and its caches, which start empty."""

    executable: list[str]
    directory: Path

    def time_command(self, arguments: list[object]) -> tuple[float, float]:
        """Returns the seconds and the peak gigabytes. Huge page settings are not inherited, so the restart is timed."""
        environment = {
            key: value for key, value in os.environ.items() if key not in ("GLIBC_TUNABLES", "VSD_RESTARTED")
        }
        environment["XDG_CACHE_HOME"] = str(self.directory / "cache")
        command = [sys.executable, "-c", TIMER_SCRIPT, *self.executable, *map(str, arguments)]
        self.directory.mkdir(exist_ok=True)
        seconds, kilobytes = map(float, subprocess.check_output(command, env=environment, cwd=self.directory).split())
        return seconds, kilobytes / 1e6


def measure_commands(args: argparse.Namespace) -> Iterator[Table]:
    """Yields a table with a row per command. Each command also runs with `args.baseline`, if that is given.

    Commands on `args.video` and `args.data` run `args.rounds` times with warm caches. Without them, each command on
    rendered inputs runs once.
    """
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        installations = [Installation([sys.executable, "-m", "vsd_jax"], directory / "current")]
        installations += [Installation([str(args.baseline)], directory / "baseline")] if args.baseline else []
        if args.video or args.data:
            commands, trial_count = _list_real_commands(directory, args.video, args.data), args.rounds
            image = _write_image(directory)
            for installation in installations:
                for model in (model for model in MODELS if not is_skipped(model, args.skip)):
                    installation.time_command(_create_predict_arguments(model, image, "map.png"))
        else:
            commands, trial_count = _list_rendered_commands(directory), 1
        rows = [["", "seconds", "frames/s", "peak GB", *(["baseline seconds", "speed-up"] if args.baseline else [])]]
        for command in commands:
            if not is_skipped(command.label, args.skip):
                rows.append(_measure_command(command, installations, trial_count))
    yield Table("commands", rows)


def _measure_command(command: Command, installations: list[Installation], trial_count: int) -> list[str]:
    trials = [[item.time_command(command.arguments) for item in installations] for _ in range(trial_count)]
    (seconds, gigabytes), *baselines = np.median(trials, axis=0)
    frame_rate = f"{command.frame_count / seconds:.1f}" if command.frame_count else ""
    baseline_cells = [f"{value:.2f}" for baseline, _ in baselines for value in (baseline, baseline / seconds)]
    return [command.label, f"{seconds:.2f}", frame_rate, f"{gigabytes:.2f}", *baseline_cells]


def _list_real_commands(directory: Path, videos: list[Path], dataset_specs: list[str]) -> Iterator[Command]:
    for video in videos:
        frames = VideoFrames(video)
        for model in MODELS:
            label = f"predict {model}, {video.name}, {len(frames)} frames of {frames.size[0]}p"
            yield Command(label, _create_predict_arguments(model, video, "out.mp4"), len(frames))
    for spec in dataset_specs:
        yield from _list_evaluation_commands(directory, spec)


def _list_evaluation_commands(directory: Path, spec: str) -> Iterator[Command]:
    """Yields `predict` to PNG files and then `eval`, both on the frames of the evaluation split of `spec`."""
    dataset, frame_directory = open_dataset(spec, "eval"), Path(tempfile.mkdtemp(dir=directory))
    for index, sequence in enumerate(dataset.sequences):
        (video_directory := frame_directory / str(index)).mkdir()
        for path in map(Path, sequence.list_frame_files()):
            (video_directory / path.name).symlink_to(path)
    frame_count = sum(map(len, dataset.sequences))
    for model in MODELS:
        suffix = f"{model}, {dataset.name}, {frame_count} frames"
        arguments = _create_predict_arguments(model, frame_directory, frame_directory.name, "--folders=video")
        yield Command(f"predict {suffix}", arguments, frame_count)
        yield Command(f"eval {suffix}", ["eval", f"--model={model}", f"--data={spec}", "--report=a.html"], frame_count)


def _list_rendered_commands(directory: Path) -> Iterator[Command]:
    yield Command("--help", ["--help"])
    yield from _list_predict_commands(directory)
    for video_count in (3, 30):
        dataset, frame_count = write_dataset(directory / f"set{video_count}", SIZE_720P, video_count), 10 * video_count
        for arguments in (
            ["inspect", dataset],
            ["score", dataset / "masks", dataset / "masks", "--protocol=davsod"],
            ["prepare", dataset, f"--output=prepared{video_count}"],
        ):
            yield Command(f"{arguments[0]}, {frame_count} frames of 720p", arguments, frame_count)
    yield from _list_evaluation_commands(directory, str(dataset))
    arguments = ["train", "--config=sanet:demo", "--config.steps=20"]
    yield Command("train, 20 steps of sanet:demo, first run", [*arguments, "--workdir=run1"])
    yield Command("train, 20 steps of sanet:demo, second run", [*arguments, "--workdir=run2"])


def _list_predict_commands(directory: Path) -> Iterator[Command]:
    image = _write_image(directory)
    (photos := directory / "photos").mkdir()
    for index, photo in enumerate(render_frames(PHOTO_SIZE, 2) * (PHOTO_COUNT // 2)):
        PIL.Image.fromarray(photo).save(photos / f"{chr(ord('a') + index)}.jpg")
    short_video = write_video(directory / "short.mp4", SIZE_1080P, 30)
    long_video = write_video(directory / "long.mp4", SIZE_1080P, 300)
    cases = [  # (label, input, output, frame count, flags...)
        ("one image, first run", image, "map.png", 0),
        ("one image, second run", image, "map.png", 0),
        (f"{PHOTO_COUNT} photos of 12 MP", photos, "maps", PHOTO_COUNT),
        ("30 frames of 1080p", short_video, "out.mp4", 30),
        ("300 frames of 1080p", long_video, "out.mp4", 300),
        ("300 frames of 1080p, no postprocessing", long_video, "out.mp4", 300, *NO_POSTPROCESSING_FLAGS),
        ("60 frames of 4K", write_video(directory / "4k.mp4", SIZE_4K, 60), "out.mp4", 60),
    ]
    for model in MODELS:
        for label, source, output, frame_count, *flags in cases:
            arguments = _create_predict_arguments(model, source, output, *flags)
            yield Command(f"predict {model}, {label}", arguments, frame_count)


def _create_predict_arguments(model: str, source: Path, output: str, *flags: str) -> list[object]:
    return ["predict", source, f"--model={model}", f"--output={output}", "--overwrite", *flags]


def _write_image(directory: Path) -> Path:
    PIL.Image.fromarray(render_frames(SIZE_1080P, 1)[0]).save(path := directory / "image.jpg")
    return path
