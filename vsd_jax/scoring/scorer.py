"""Streaming accumulation of frame metrics into per-sequence and per-dataset scores."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import cv2

from vsd_jax.datasets.types import Dataset, Sequence
from vsd_jax.errors import InputError, create_unknown_name_error
from vsd_jax.media.flow import estimate_flow
from vsd_jax.media.types import Flow, Image, Mask
from vsd_jax.scoring.metrics import Curve
from vsd_jax.scoring.protocols import PROTOCOLS, ScoreValues
from vsd_jax.scoring.spatial_metrics import BinaryMask, compute_flicker

EXCLUSION_NOTES = {  # by key of `Scores.counts`
    "frames_without_shadow": "Frames with no shadow, excluded from shadow_ber: {}.",
    "frames_all_shadow": "Frames that are all shadow, excluded from non_shadow_ber: {}.",
    "frames_all_ignored": "Frames excluded because every pixel is ignored: {}.",
    "videos_too_short": "Videos with fewer than three labelled frames, excluded from all scores but flicker: {}.",
}


class GroundTruth(NamedTuple):
    """A frame's ground-truth mask and its valid mask."""

    mask: Mask
    valid_mask: BinaryMask | None = None  # None if every pixel is valid
    ignored_is_background: bool = False  # score invalid pixels as true negatives instead of excluding them

    @classmethod
    def load(cls, sequence: Sequence, index: int) -> Self:
        """Reads the mask of frame `index`, and its ignore mask if it has one."""
        mask = sequence.masks[index]()
        if index not in sequence.ignore:
            return cls(mask)
        ignore_mask = cv2.resize(sequence.ignore[index](), mask.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        return cls(mask, ignore_mask == 0, sequence.ignored_is_background)

    @property
    def size(self) -> tuple[int, int]:
        return self.mask.shape[0], self.mask.shape[1]

    def apply_valid_mask(self, prediction: Mask) -> tuple[Mask, Mask]:
        """Returns `prediction` and the ground-truth mask, both set to 0 outside the valid mask."""
        valid = self.valid_mask
        return (prediction, self.mask) if valid is None else (prediction * valid, self.mask * valid)


@dataclass(frozen=True)
class Scores:
    """The scores of one dataset under one protocol."""

    name: str  # of the dataset
    protocol: str
    values: ScoreValues
    counts: dict[str, int]
    rows: list[dict[str, Any]]  # one per sequence, with "video", "frames" and its scores
    curve: tuple[Curve, Curve] | None  # (recall, precision) per threshold, if the protocol has them
    notes: list[str]
    images_only: bool  # every sequence has one frame
    options: dict[str, Any] = field(default_factory=dict)  # inference options that affect the predictions
    branches: dict[str, ScoreValues] = field(default_factory=dict)  # scores of the model's auxiliary maps

    def summary(self) -> dict[str, Any]:
        """Returns the dataset-level options, scores and counts as one flat dict."""
        branches = {f"{name}_{key}": value for name, values in self.branches.items() for key, value in values.items()}
        return {"set": self.name, "protocol": self.protocol, **self.options, **self.values, **branches, **self.counts}

    def format_options(self) -> list[str]:
        """Returns a label, such as "oracle" or "online 20", for each option with a truthy value."""
        return [key if value is True else f"{key} {value}" for key, value in self.options.items() if value]


def get_frame_name(sequence: Sequence, index: int) -> str:
    """Returns "VIDEO/FRAME" for a video frame, or the sequence name for a single image."""
    name = sequence.frames.get_name(index)
    is_image = len(sequence) == 1 and sequence.name.rpartition("/")[2] == name
    return sequence.name if is_image else f"{sequence.name}/{name}"


class RunningMeans:
    """A running mean per key, each over the updates that contain that key."""

    def __init__(self) -> None:
        self.sums, self.counts = Counter[str](), Counter[str]()

    def update(self, values: Mapping[str, Any], counts: Mapping[str, int] | None = None) -> None:
        """Adds one sample per key, or sums of `counts` samples."""
        self.sums.update(values)
        self.counts.update(counts or values.keys())

    def compute(self) -> dict[str, Any]:
        return {key: total / self.counts[key] for key, total in self.sums.items()}


class Scorer:
    """Accumulates a dataset's scores without keeping its frames.

    For each sequence, call `add_frame` on the frames at `get_scored_indices` and `add_flicker` on every frame of a
    video, then `end_sequence`. Finally call `compute_scores`. `protocol` defaults to the dataset's.
    """

    def __init__(self, dataset: Dataset, protocol: str | None = None) -> None:
        name = protocol or dataset.protocol
        if name not in PROTOCOLS:
            raise create_unknown_name_error("protocol", name, PROTOCOLS)
        self.dataset, self.protocol = dataset, PROTOCOLS[name]
        self.has_labels = any(sequence.masks for sequence in dataset.sequences)
        self._images_only = all(len(sequence) == 1 for sequence in dataset.sequences)
        self._protocol_name = name if self.has_labels else "flicker"
        if self._images_only and not self.has_labels:
            raise InputError(f"{dataset.name} has images with no masks, so there is nothing to score. Add masks/.")
        if self.has_labels and not any(map(self.get_scored_indices, dataset.sequences)):
            cause = f"{name} excludes each video's first and last labelled frame"
            raise InputError(f"{dataset.name} has no video with three labelled frames, and {cause}. Use protocol sod.")
        self._dataset_means, self._sequence_means = RunningMeans(), RunningMeans()
        self._previous: tuple[Image, Mask] | None = None
        self._rows: list[dict[str, Any]] = []
        self._ignored_count = self._sequence_frame_count = 0

    def get_scored_indices(self, sequence: Sequence) -> list[int]:
        """Returns the indices of the labelled frames that the protocol scores, in order."""
        return sorted(sequence.masks)[1:-1] if self.protocol.per_video else sorted(sequence.masks)

    def get_required_indices(self, sequence: Sequence) -> list[int] | range:
        """Returns the indices that need a prediction: the scored ones, or all in an unlabelled dataset."""
        return self.get_scored_indices(sequence) if self.has_labels else range(len(sequence))

    def add_frame(self, prediction: Mask, ground_truth: GroundTruth) -> None:
        """Scores a `prediction` that has the size of `ground_truth`."""
        valid_mask = None if ground_truth.ignored_is_background else ground_truth.valid_mask
        if valid_mask is not None and not valid_mask.any():
            self._ignored_count += 1
        else:
            prediction, target = ground_truth.apply_valid_mask(prediction)
            self._sequence_means.update(self.protocol.score_frame(prediction, target, valid_mask))
            self._sequence_frame_count += 1

    def add_flicker(self, frame: Image, prediction: Mask, backward_flow: Flow | None = None) -> None:
        """Measures flicker since the previous call. `prediction` has the size of `frame`.

        `backward_flow` is `estimate_flow(frame, previous frame)`, if the caller has already computed it.
        """
        if self._previous is not None:
            flow = estimate_flow(frame, self._previous[0]) if backward_flow is None else backward_flow
            flicker = compute_flicker(prediction, self._previous[1], flow)
            self._sequence_means.update({} if flicker is None else {"flicker": flicker})
        self._previous = frame, prediction

    def end_sequence(self, sequence: Sequence) -> None:
        """Records the row of `sequence`, and adds its metrics to the dataset's."""
        means = self._sequence_means
        if means.sums:
            frame_count = self._sequence_frame_count if self.has_labels else len(sequence)
            self._rows.append({"video": sequence.name, "frames": frame_count, **self._summarize(means)})
        for key, total in means.sums.items():
            if self.protocol.per_video and key != "flicker":
                self._dataset_means.update({key: total / means.counts[key]})
            else:
                self._dataset_means.update({key: total}, {key: means.counts[key]})
        self._sequence_means, self._sequence_frame_count, self._previous = RunningMeans(), 0, None

    def merge_processes(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """Merges the scorers of all processes, each of which has scored different sequences."""
        states = all_gather((self._dataset_means, self._ignored_count, self._rows))
        self._dataset_means, self._ignored_count, self._rows = RunningMeans(), 0, []
        for means, ignored_count, rows in states:
            self._dataset_means.update(means.sums, means.counts)
            self._ignored_count += ignored_count
            self._rows += rows
        order = {sequence.name: index for index, sequence in enumerate(self.dataset.sequences)}
        self._rows.sort(key=lambda row: order[row["video"]])

    def compute_scores(self) -> Scores:
        """Returns the scores of the sequences that have ended."""
        dataset, counts = self.dataset, {"frames": sum(row["frames"] for row in self._rows)}
        if self._ignored_count:
            counts["frames_all_ignored"] = self._ignored_count
            if not counts["frames"]:
                raise InputError(f"The ignore masks of {dataset.name} cover every pixel. Set scored pixels to 0.")
        if not self._images_only:
            counts["videos"] = len(self._rows)
        values, means = self._summarize(self._dataset_means), self._dataset_means.compute()
        if "iou" in means:  # these protocols compute BER per frame, where a class may be absent
            counts["frames_without_shadow"] = counts["frames"] - self._dataset_means.counts["shadow_ber"]
            counts["frames_all_shadow"] = counts["frames"] - self._dataset_means.counts["non_shadow_ber"]
        if self.has_labels and self.protocol.per_video:
            counts["videos_too_short"] = sum(0 < len(sequence.masks) < 3 for sequence in dataset.sequences)
        notes = [note.format(counts[key]) for key, note in EXCLUSION_NOTES.items() if counts.get(key)]
        if None in values.values():
            notes.append("BER is undefined: the ground truth has only one class.")
        curve = (means["recall"], means["precision"]) if "recall" in means else None
        return Scores(dataset.name, self._protocol_name, values, counts, self._rows, curve, notes, self._images_only)

    def _summarize(self, running_means: RunningMeans) -> ScoreValues:
        means = running_means.compute()
        flicker = {"flicker": means.pop("flicker")} if "flicker" in means else {}
        values = (self.protocol.summarize(means) if means else {}) | flicker
        return {key: None if value is None else float(value) for key, value in values.items()}
