"""The record of training frames that a model file stores, and the exclusion of those frames from evaluation.

The stored text is `FORMAT[,COUNT...]:BASE64`, with 64 bytes for each hash. A video that is too long to hash in full is
sampled, and each COUNT gives the number of consecutive hashes from one such video. All other hashes follow those.
"""

import base64
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vsd_jax.datasets.leakage.hashes import (
    NO_HASHES,
    HashIndex,
    deduplicate_hashes,
    hash_frames,
    sample_frame_indices,
    stack_hashes,
)
from vsd_jax.datasets.types import Dataset, Sequence
from vsd_jax.errors import InputError
from vsd_jax.utils.sampling import sample_evenly

MAX_HASHED_SEQUENCES, VIDEO_FRAME_BUDGET = 12_000, 4096  # hashed for each dataset
COMPLETE_FORMAT, PARTIAL_FORMAT = "grid8", "grid8-partial"


def encode_training_record(
    datasets: Iterable[Dataset], inherited: str | None = None, frame_budget: int = VIDEO_FRAME_BUDGET
) -> str:
    """Returns the stored text for a model trained on `datasets`.

    `inherited` is the text of the model that training started from. About `frame_budget` video frames of each dataset
    are hashed, plus up to three labelled frames of each video, in case its sampled frames show only an empty scene.
    """
    previous = TrainingRecord(is_complete=True) if inherited is None else TrainingRecord.parse(inherited)
    ungrouped, videos, is_complete = [previous.hashes], list(previous.sampled_videos), previous.is_complete
    for dataset in dict.fromkeys(datasets):
        sampled = sample_frame_indices(dataset.sequences, MAX_HASHED_SEQUENCES, frame_budget)
        indices = {sequence: sampled[sequence] + sample_evenly(sorted(sequence.masks), 3) for sequence in sampled}
        for sequence, hashes in hash_frames(indices).items():
            (videos if len(sampled[sequence]) < len(sequence) else ungrouped).append(stack_hashes([hashes]))
        is_complete &= len(dataset.sequences) <= MAX_HASHED_SEQUENCES
    header = ",".join([COMPLETE_FORMAT if is_complete else PARTIAL_FORMAT, *(str(len(video)) for video in videos)])
    rows = np.vstack([*videos, deduplicate_hashes(np.vstack(ungrouped))])
    return f"{header}:{base64.b64encode(rows.tobytes()).decode()}"


class TrainingRecord(NamedTuple):
    """The frames that a model was trained on."""

    hashes: np.ndarray = NO_HASHES  # of images, and of videos that were hashed in full
    sampled_videos: tuple[np.ndarray, ...] = ()  # the hashes of each longer video
    is_complete: bool = False  # whether every training sequence was hashed
    origins: frozenset[str] = frozenset()  # the training paths that a workdir lists, used where hashes are missing

    @classmethod
    def parse(cls, text: str, origins: Iterable[str] = ()) -> "TrainingRecord":
        """Parses the stored `text`, which is empty for a model without a record."""
        header, _, data = text.partition(":")
        format_name, *counts = header.split(",")
        if text and format_name not in (COMPLETE_FORMAT, PARTIAL_FORMAT):
            raise InputError(f"The model's training record has the unknown format {format_name!r}. Upgrade vsd-jax.")
        rows = np.frombuffer(base64.b64decode(data), np.uint8).reshape(-1, NO_HASHES.shape[1])
        *videos, hashes = np.split(rows, np.array(counts, int).cumsum())
        return cls(hashes, tuple(videos), format_name == COMPLETE_FORMAT, frozenset(origins))

    def find_trained_sequences(self, sequences: Iterable[Sequence], frame_budget: int = sys.maxsize) -> set[Sequence]:
        """Returns the `sequences` that the model was trained on, fully or partly, hashing `frame_budget` of frames.

        Most frames of a sampled video are not recorded, so it is also matched in reverse: its recorded hashes are
        looked up among the frames of each video in `sequences`.
        """
        sequences = list(sequences)
        listed = {s for s in sequences if self.origins and not self.origins.isdisjoint(_list_origins(s))}
        if not len(recorded := deduplicate_hashes(np.vstack([self.hashes, *self.sampled_videos]))):
            return listed
        index, videos, trained = HashIndex(recorded), [dict(enumerate(rows)) for rows in self.sampled_videos], set()
        for sequence, hashes in hash_frames(sample_frame_indices(sequences, sys.maxsize, frame_budget)).items():
            labelled, is_image = {i: hashes[i] for i in sequence.masks if i in hashes}, len(sequence) == 1
            reverse_index = HashIndex(stack_hashes([hashes]))
            if (
                (sequence in listed and not (self.is_complete and hashes))
                or index.find_matches(hashes, is_image=is_image)
                or (len(labelled) < len(hashes) and index.find_matches(labelled, is_image=False))
                or (not is_image and any(reverse_index.find_matches(video, is_image=False) for video in videos))
            ):
                trained.add(sequence)
        return trained

    def exclude_trained_sequences(self, dataset: Dataset, scorable: Iterable[Sequence]) -> tuple[Dataset, int, str]:
        """Returns `dataset` without the trained-on sequences, their count, and a note for the user.

        If all `scorable` sequences were trained on, none is removed, and the note calls the result a training score.
        """
        if not (trained := self.find_trained_sequences(dataset.sequences)):
            return dataset, 0, ""
        subject = "run" if self.origins else "model"
        note = f"The {subject} trained on {len(trained)} of these {len(dataset.sequences)} sequences"
        if trained.issuperset(scorable):
            return dataset, len(trained), f"{note}: this is a training score, not a held-out one."
        caveat = "" if self.is_complete else " Its record is incomplete, so it may have trained on others too."
        remaining = tuple(sequence for sequence in dataset.sequences if sequence not in trained)
        return replace(dataset, sequences=remaining), len(trained), f"{note}, which are left out.{caveat}"


def _list_origins(sequence: Sequence) -> list[str]:
    """Returns the origin of `sequence` and the paths of its frames, which a run may have read as separate images."""
    return [sequence.origin, *map(str, getattr(sequence.frames, "paths", ()))]
