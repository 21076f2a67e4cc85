"""Perceptual frame hashes that survive resizing and re-encoding, and nearest-neighbour matching of them."""

import zlib
from collections import abc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from weakref import WeakKeyDictionary

import cv2
import numpy as np

from vsd_jax.datasets.frame_scan import THREAD_COUNT
from vsd_jax.datasets.types import Sequence
from vsd_jax.errors import InputError
from vsd_jax.media.types import Image
from vsd_jax.utils.sampling import sample_evenly

GRID_SIDE = 8
MIN_CONTRAST = 2.0  # the standard deviation of the cells, in grey levels, below which a frame is too flat to identify
NO_HASHES = np.zeros((0, GRID_SIDE**2), np.uint8)
# Distances between zero-mean, unit-length hashes. Re-encoding moves a hash by about 0.01, downscaling to a quarter by
# up to 0.08, different traffic under a fixed camera by 0.08 or more, and a different photograph by 0.4 or more.
IMAGE_TOLERANCE_RANGE = 0.03, 0.12  # from an image with near-duplicates to an image without any
VIDEO_TOLERANCE_RANGE = 0.015, 0.05  # from little motion to much motion
MIN_DISTINCT_DISTANCE = 0.12  # between two frames of a video that count as separate evidence of a match

FrameHashes = dict[int, np.ndarray]  # by frame index. Flat and corrupt frames have no hash

_hash_cache: WeakKeyDictionary[Sequence, dict[int, np.ndarray | None]] = WeakKeyDictionary()


def hash_image(image: Image) -> np.ndarray | None:
    """Returns the min-max normalised brightness of an 8x8 grid as uint8 [64], or None for a flat image."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    cells = cv2.resize(grey, (GRID_SIDE, GRID_SIDE), interpolation=cv2.INTER_AREA).ravel()
    if cells.std() < MIN_CONTRAST:
        return None
    return np.round((cells - cells.min()) * 255 / np.ptp(cells)).astype(np.uint8)


def hash_frames(frame_indices: abc.Mapping[Sequence, abc.Sequence[int]]) -> dict[Sequence, FrameHashes]:
    """Returns the hashes of the given frames of each sequence. Hashes are cached for the lifetime of the sequence."""
    chunks = []
    for sequence, indices in frame_indices.items():
        missing = np.array(sorted(set(indices) - _hash_cache.setdefault(sequence, {}).keys()), int)
        breaks = (np.diff(missing) > 1) | (missing[1:] % (16 * sequence.frames.block_size) == 0)
        chunks += [(sequence, chunk.tolist()) for chunk in np.split(missing, np.flatnonzero(breaks) + 1) if len(chunk)]
    with ThreadPoolExecutor(THREAD_COUNT) as pool:  # on an exception, `map` cancels the pending chunks
        for (sequence, _), hashes in zip(chunks, pool.map(lambda chunk: _hash_chunk(*chunk), chunks), strict=True):
            _hash_cache[sequence] |= hashes
    return {s: {i: row for i in frame_indices[s] if (row := _hash_cache[s][i]) is not None} for s in frame_indices}


def cache_frame_hash(sequence: Sequence, index: int, image: Image) -> None:
    """Caches the hash of `image`, the decoded frame `index`, so that `hash_frames` does not decode it again."""
    if index not in (hashes := _hash_cache.setdefault(sequence, {})):
        hashes[index] = hash_image(image)


def sample_frame_indices(
    sequences: abc.Iterable[Sequence], max_sequences: int, budget: int
) -> dict[Sequence, list[int]]:
    """Returns frame indices for up to `max_sequences` sequences: about `budget` over all videos, and 3 or more of each.

    Resumed runs and stored training records depend on these indices, so they must not change.
    """
    selected, quota = shuffle_by_name(sequences)[:max_sequences], budget
    video_lengths = sorted(len(sequence) for sequence in selected if len(sequence) > 1)
    for position, length in enumerate(video_lengths):  # the quota that a short video leaves goes to the longer ones
        quota = max(budget // (len(video_lengths) - position), 3)
        budget -= min(length, quota)
    counts = {s: len(s) if len(s) <= quota else max(quota // s.frames.block_size, 3) for s in selected}
    return {s: sample_evenly(range(len(s)), count, include_endpoints=True) for s, count in counts.items()}


def shuffle_by_name(sequences: abc.Iterable[Sequence]) -> list[Sequence]:
    """Returns `sequences` ordered by the CRC of their names, so that copies of a dataset get the same order."""
    return sorted(sequences, key=lambda sequence: zlib.crc32(sequence.name.encode(errors="surrogateescape")))


def stack_hashes(groups: abc.Iterable[FrameHashes]) -> np.ndarray:
    """Returns all hashes in `groups` as uint8 [N, 64]."""
    return np.vstack([NO_HASHES, *(row for hashes in groups for row in hashes.values())])


def deduplicate_hashes(hashes: np.ndarray) -> np.ndarray:
    """Returns the distinct rows of `hashes` in ascending order. Rows sort many times faster as single byte strings."""
    return np.unique(hashes.view(f"V{GRID_SIDE**2}")).view(np.uint8).reshape(-1, GRID_SIDE**2)


class HashIndex:
    """Nearest-neighbour search among the rows of `hashes`, which is uint8 [N, 64]."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._vectors = _normalise_hashes(hashes)

    def find_candidates(self, hashes: FrameHashes) -> np.ndarray:
        """Returns the nearest row for each of `hashes` that is within the widest tolerance of one."""
        rows, distances, _ = self._find_nearest(_normalise_hashes(stack_hashes([hashes])))
        return rows[distances < IMAGE_TOLERANCE_RANGE[1]]

    def find_matches(self, hashes: FrameHashes, *, is_image: bool) -> dict[int, int]:
        """Returns the matching row by frame index, or nothing unless the image or video matches as a whole.

        Other clips from a fixed camera share its empty scene. A video must therefore match in two distinct frames or
        in all frames, with a tolerance that shrinks with its motion.
        """
        if not hashes:
            return {}
        rows, distances, second_distances = self._find_nearest(queries := _normalise_hashes(stack_hashes([hashes])))
        if is_image:
            matched = distances < np.clip(second_distances / 4, *IMAGE_TOLERANCE_RANGE)
        else:
            motion = np.median(np.linalg.norm(queries - queries.mean(axis=0), axis=1))
            matched = distances < np.clip(motion / 2, *VIDEO_TOLERANCE_RANGE)
            separations = np.linalg.norm(queries[matched] - queries[matched][:1], axis=1)
            matched &= matched.all() or (separations > MIN_DISTINCT_DISTANCE).any()
        return {index: int(row) for index, row, is_match in zip(hashes, rows, matched, strict=True) if is_match}

    def _find_nearest(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each query's nearest row, the distance to it, and the distance to the second nearest row."""
        rows, top_cosines = np.zeros(len(queries), int), np.full((2, len(queries)), -1.0)
        for start in range(0, len(queries) if len(self._vectors) else 0, 256):
            batch, cosines = slice(start, start + 256), queries[start : start + 256] @ self._vectors.T
            rows[batch], top_cosines[0, batch] = cosines.argmax(axis=1), cosines.max(axis=1)
            cosines[np.arange(len(cosines)), rows[batch]] = -1
            top_cosines[1, batch] = cosines.max(axis=1)
        distances = np.sqrt(np.maximum(2 - 2 * top_cosines, 0))
        return rows, distances[0], distances[1]


def _normalise_hashes(hashes: np.ndarray) -> np.ndarray:
    centred = hashes - hashes.mean(axis=1, keepdims=True, dtype=np.float32)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True)


def _hash_chunk(sequence: Sequence, indices: list[int]) -> dict[int, np.ndarray | None]:
    hashes: dict[int, np.ndarray | None] = dict.fromkeys(indices)
    with suppress(InputError, OSError):  # training and scoring report corrupt frames themselves
        for index, image in enumerate(sequence.frames.read(indices[0], indices[-1] + 1), indices[0]):
            hashes[index] = hash_image(image)
    return hashes
