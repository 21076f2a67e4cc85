"""Evaluation of a `Model` on a dataset, through the same inference path as `vsd predict`."""

import json
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import nlargest
from itertools import chain, groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import PIL.Image
from tqdm import tqdm

from vsd_jax.datasets.leakage.hashes import cache_frame_hash
from vsd_jax.datasets.leakage.training_record import TrainingRecord
from vsd_jax.datasets.types import Dataset, Sequence
from vsd_jax.errors import InputError
from vsd_jax.inference.types import FrameInput, FramePrediction, read_frame_inputs
from vsd_jax.media.resize import resize
from vsd_jax.media.types import MASK_THRESHOLD
from vsd_jax.scoring.scorer import GroundTruth, Scorer, Scores, get_frame_name
from vsd_jax.scoring.table import format_csv
from vsd_jax.utils.concurrency import prefetch
from vsd_jax.utils.files import escape_surrogates, write_atomically, write_text
from vsd_jax.utils.sampling import sample_evenly
from vsd_jax.visualization import CELL_WIDTH_RANGE, draw_image_grid, scale_size_to_width

if TYPE_CHECKING:
    from vsd_jax.inference.model import Model

BRANCH_NAMES = "spatial", "temporal"  # auxiliary maps, which are scored if the model returns them
PREVIEW_COUNT = 6  # the number of sample frames, and of worst frames


class FramePreview(NamedTuple):
    """Thumbnails of one evaluated frame."""

    name: str
    images: dict[str, np.ndarray]  # "frame", the model's maps, then "ground truth" if the frame is labelled
    error: float  # the fraction of misclassified pixels


@dataclass(frozen=True)
class Evaluation(Scores):
    """A model's scores on one dataset, with previews of some frames."""

    samples: list[FramePreview] = field(default_factory=list)  # evenly spaced over the dataset
    worst_frames: list[FramePreview] = field(default_factory=list)  # by decreasing error


class ProcessGroup(NamedTuple):
    """The processes of a distributed evaluation. Sequences are assigned to them round-robin."""

    process_index: int = 0
    process_count: int = 1
    all_gather: Callable[[Any], list[Any]] = lambda value: [value]


SINGLE_PROCESS, EMPTY_TRAINING_RECORD = ProcessGroup(), TrainingRecord()


class _ScoredFrame(NamedTuple):
    sequence: Sequence
    frame_index: int
    result: FramePrediction
    error: float | None  # None if the protocol does not score the frame


def evaluate_dataset(
    model: "Model",
    dataset: Dataset,
    protocol: str | None = None,
    *,
    oracle: bool = False,
    process_group: ProcessGroup = SINGLE_PROCESS,
    training_record: TrainingRecord = EMPTY_TRAINING_RECORD,
) -> Evaluation:
    """Runs `model` on every frame of `dataset`, and scores the labelled frames at their ground truth's size.

    Args:
        model: The model to evaluate.
        dataset: The evaluation data. If it has no labels, only flicker is measured.
        protocol: A key of `PROTOCOLS`. Defaults to the dataset's.
        oracle: Whether to pass the ground truth to the model, which gives an upper bound.
        process_group: The processes that divide the sequences among them. All get the complete result.
        training_record: The model's training frames. Sequences that contain any are excluded, unless all do.
    """
    all_frames = _list_required_frames(Scorer(dataset, protocol))
    scorable = {sequence for sequence, _ in all_frames}
    evaluate = partial(_evaluate_sequences, model, protocol, oracle, process_group, all_frames)
    # The full leakage check hashes every frame. If a few frames of each sequence show no leakage, it runs after
    # prediction, which caches the hashes, so each frame is decoded once. A late match repeats the evaluation.
    has_leakage = training_record.find_trained_sequences(dataset.sequences, frame_budget=0)
    evaluation = None if has_leakage else evaluate(dataset)
    remaining, leaked_count, leakage_note = training_record.exclude_trained_sequences(dataset, scorable)
    if evaluation is None or remaining is not dataset:
        evaluation = evaluate(remaining)
    if leaked_count:
        evaluation.counts["sequences_trained_on"] = leaked_count
        evaluation.notes.append(leakage_note)
    if oracle:
        evaluation.notes.append("The model was given the ground truth, so these scores are an upper bound.")
    return evaluation


def _evaluate_sequences(
    model: "Model",
    protocol: str | None,
    oracle: bool,
    process_group: ProcessGroup,
    all_frames: list[tuple[Sequence, int]],
    dataset: Dataset,
) -> Evaluation:
    """Evaluates every sequence of `dataset`. `all_frames` are the required frames before any sequence was excluded."""
    scorers = {name: Scorer(dataset, protocol) for name in ("prediction", *BRANCH_NAMES)}
    if oracle and not scorers["prediction"].has_labels:
        raise InputError(f"Oracle mode needs masks, and {dataset.name} has none.")
    sequences = [sequence for sequence in dataset.sequences if sequence.masks or len(sequence) > 1]
    # Samples of the full dataset come first, so that models which exclude different sequences show the same frames.
    candidates = (sample_evenly(f, PREVIEW_COUNT) for f in (all_frames, _list_required_frames(scorers["prediction"])))
    sample_keys = [key for key in dict.fromkeys(chain(*candidates)) if key[0] in sequences][:PREVIEW_COUNT]
    shard = sequences[process_group.process_index :: process_group.process_count]
    with closing(_score_frames(model, shard, scorers, oracle)) as frames:
        selections = _select_frames(frames, sample_keys, math.ceil(PREVIEW_COUNT / len(sequences)))

    for scorer in scorers.values():
        scorer.merge_processes(process_group.all_gather)
    scores = scorers["prediction"].compute_scores()
    branches = {name: values for name in BRANCH_NAMES if (values := scorers[name].compute_scores().values)}
    scores = replace(scores, options={"online": model.online, "oracle": oracle}, branches=branches)
    samples, worst = (list(chain(*process_group.all_gather(list(map(_create_preview, kept))))) for kept in selections)
    return Evaluation(**vars(scores), samples=samples, worst_frames=nlargest(PREVIEW_COUNT, worst, attrgetter("error")))


def save_evaluation(evaluation: Evaluation, output_directory: Path) -> None:
    """Writes scores.json, videos.csv and samples.png."""
    output_directory.mkdir(parents=True, exist_ok=True)
    write_text(output_directory / "scores.json", json.dumps(evaluation.summary(), indent=1) + "\n")
    write_text(output_directory / "videos.csv", format_csv(evaluation.rows, ["video", "frames", *evaluation.values]))
    names, images, _ = zip(*evaluation.samples, strict=True)
    columns = {key: [row[key] for row in images] for key in images[0] if all(key in row for row in images)}
    with write_atomically(output_directory / "samples.png") as path:
        PIL.Image.fromarray(draw_image_grid(columns, list(map(escape_surrogates, names)))).save(path)


def _list_required_frames(scorer: Scorer) -> list[tuple[Sequence, int]]:
    sequences = (sequence for sequence in scorer.dataset.sequences if sequence.masks or len(sequence) > 1)
    return [(sequence, index) for sequence in sequences for index in scorer.get_required_indices(sequence)]


def _read_and_hash_frames(sequence: Sequence, *, flow: bool, masks: bool) -> Iterator[FrameInput]:
    for index, frame in enumerate(read_frame_inputs(sequence, flow=flow, masks=masks)):
        if frame.image.shape[2] == 3:  # a transparent frame is hashed after compositing, which needs another decode
            cache_frame_hash(sequence, index, frame.image)
        yield frame


def _predict_frames(model: "Model", sequences: list[Sequence], oracle: bool) -> Iterator[FramePrediction]:
    """Yields a prediction per frame. One thread decodes all `sequences`, so that it also prefetches single images."""
    videos = (_read_and_hash_frames(sequence, flow=model.uses_flow, masks=oracle) for sequence in sequences)
    with closing(prefetch(chain.from_iterable(videos), 4)) as decoded:
        yield from model.predict_videos(islice(decoded, len(sequence)) for sequence in sequences)


def _score_frames(
    model: "Model", sequences: list[Sequence], scorers: dict[str, Scorer], oracle: bool
) -> Generator[_ScoredFrame]:
    """Yields each frame of `sequences` after adding its maps to `scorers`, which are keyed by map name."""
    scorer, frame_count = scorers["prediction"], sum(map(len, sequences))
    with (
        closing(prefetch(_predict_frames(model, sequences, oracle), 4)) as results,
        tqdm(total=frame_count, desc=scorer.dataset.name, unit="frame", leave=False, disable=None) as progress,
    ):
        for sequence in sequences:
            scored_indices, was_cropped = set(scorer.get_scored_indices(sequence)), False
            for index, result in enumerate(islice(results, len(sequence))):
                if len(sequence) > 1:
                    flow = None if was_cropped else result.estimated_flow  # which would lead to the cropped frame
                    scorer.add_flicker(result.frame, result.to_uint8(result.frame.shape[:2]), flow)
                    was_cropped = result.cropped is not None
                ground_truth = GroundTruth.load(sequence, index) if index in scored_indices else None
                error = _score_maps(result, ground_truth, scorers) if ground_truth else None
                yield _ScoredFrame(sequence, index, result, error)
                progress.update()
            for map_scorer in scorers.values():
                map_scorer.end_sequence(sequence)


def _score_maps(result: FramePrediction, ground_truth: GroundTruth, scorers: dict[str, Scorer]) -> float:
    """Adds each map of `result` to its scorer, and returns the prediction's fraction of misclassified pixels."""
    maps = {name: result.to_uint8(ground_truth.size, name) for name in scorers if name in result.maps}
    for name, levels in maps.items():
        scorers[name].add_frame(levels, ground_truth)
    prediction, target = ground_truth.apply_valid_mask(maps["prediction"])
    return np.count_nonzero((prediction > MASK_THRESHOLD) != (target > MASK_THRESHOLD)) / target.size


def _select_frames(
    frames: Iterable[_ScoredFrame], sample_keys: list[tuple[Sequence, int]], max_per_sequence: int
) -> tuple[list[_ScoredFrame], list[_ScoredFrame]]:
    """Returns the `frames` in `sample_keys`, and the worst frames, with at most `max_per_sequence` of one sequence."""
    samples, worst = list[_ScoredFrame](), list[_ScoredFrame]()
    for sequence, sequence_frames in groupby(frames, attrgetter("sequence")):
        sequence_worst: list[_ScoredFrame] = []
        for frame in sequence_frames:
            if (sequence, frame.frame_index) in sample_keys:
                samples.append(frame)
            if frame.error is not None:
                sequence_worst = nlargest(max_per_sequence, [*sequence_worst, frame], attrgetter("error"))
        worst = nlargest(PREVIEW_COUNT, worst + sequence_worst, attrgetter("error"))
    return samples, worst


def _create_preview(frame: _ScoredFrame) -> FramePreview:
    sequence, index, result, error = frame
    images = {"frame": result.frame} | {name: result.maps[name] for name in result.maps if name == "flow"}
    images |= {name: result.to_uint8(name=name) for name in (*BRANCH_NAMES, "prediction") if name in result.maps}
    if index in sequence.masks:
        ground_truth = GroundTruth.load(sequence, index)
        images["prediction"], images["ground truth"] = ground_truth.apply_valid_mask(result.to_uint8(ground_truth.size))
    size = scale_size_to_width(result.size, min(result.size[1], CELL_WIDTH_RANGE[1]))
    thumbnails = {key: resize(image, size) for key, image in images.items()}
    return FramePreview(get_frame_name(sequence, index), thumbnails, error or 0.0)
