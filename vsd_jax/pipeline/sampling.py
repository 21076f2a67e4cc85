"""Seeded sampling of anchor frames, and a bounded cache of decoded frames."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np

from vsd_jax.datasets.types import Sequence
from vsd_jax.media.resize import resize
from vsd_jax.media.types import Image, Mask

ACTIVE_BLOCK_COUNT = 32  # blocks of video files that the sampler draws from at any time


class FrameCache:
    """An LRU cache of frames and masks at one size. Video is decoded in blocks, with `radius` frames on each side."""

    def __init__(self, size: int, radius: int, megabytes: int) -> None:
        self.size, self.radius = (size, size), radius
        cached = lru_cache(maxsize=max(1, megabytes * 2**20 // (4 * size**2)))
        self._get_image, self.get_mask = cached(self._read_image), cached(self._read_mask)
        self.get_ignore_mask, self.get_background = cached(self._read_ignore_mask), cached(self._read_background)
        self._get_block = lru_cache(maxsize=3 * ACTIVE_BLOCK_COUNT)(self._read_block)

    def get_frame(self, sequence: Sequence, index: int, anchor: int) -> Image:
        """Returns frame `index`, which must be within `radius` of the frame `anchor`."""
        if sequence.frames.block_size == 1:
            return self._get_image(sequence, index)
        return self._get_block(sequence, anchor // sequence.frames.block_size)[index]

    def _read_image(self, sequence: Sequence, index: int) -> Image:
        (image,) = sequence.frames.read(index, index + 1)
        return resize(image, self.size)

    def _read_mask(self, sequence: Sequence, index: int) -> Mask:
        return resize(sequence.masks[index](), self.size)

    def _read_ignore_mask(self, sequence: Sequence, index: int) -> Mask:
        return resize((sequence.ignore[index]() > 0) * np.uint8(255), self.size)

    def _read_background(self, sequence: Sequence, index: int) -> Image:
        return resize(sequence.backgrounds[index](), self.size)

    def _read_block(self, sequence: Sequence, block_index: int) -> dict[int, Image]:
        first = block_index * sequence.frames.block_size
        start, stop = max(0, first - self.radius), min(len(sequence), first + sequence.frames.block_size + self.radius)
        return {index: resize(image, self.size) for index, image in enumerate(sequence.frames.read(start, stop), start)}


class FrameSampler:
    """An infinite, seeded sequence of (sequence, anchor frame index). Each epoch visits every anchor once."""

    def __init__(
        self, sequences: list[Sequence], get_anchors: Callable[[Sequence], Iterable[int]], seed: list[int]
    ) -> None:
        self.sequences, self.seed = sequences, seed
        anchors = [np.fromiter(get_anchors(sequence), np.int64) for sequence in sequences]
        self.sequence_indices = np.repeat(np.arange(len(sequences)), [len(indices) for indices in anchors])
        self.frame_indices = np.concatenate([np.zeros(0, np.int64), *anchors])
        self.block_lengths = np.array([s.frames.block_size for s in sequences], np.int64)[self.sequence_indices]
        self._get_permutation = lru_cache(maxsize=3)(self._shuffle)

    def __len__(self) -> int:
        return len(self.frame_indices)

    def __getitem__(self, position: int) -> tuple[Sequence, int]:
        epoch, offset = divmod(position, len(self))
        index = self._get_permutation(epoch)[offset]
        return self.sequences[self.sequence_indices[index]], int(self.frame_indices[index])

    def _shuffle(self, epoch: int) -> np.ndarray:
        """Gives each block a random start in the epoch and draws its frames soon after, while it is still cached."""
        rng, count = np.random.default_rng([*self.seed, epoch]), len(self)
        block_keys = self.sequence_indices << 32 | self.frame_indices // self.block_lengths
        _, block_indices = np.unique(block_keys, return_inverse=True)
        duration = np.minimum(1, ACTIVE_BLOCK_COUNT * self.block_lengths / count)
        return np.argsort((rng.random(count)[block_indices] + duration * rng.random(count)) % 1, kind="stable")


def sample_mixture(samplers: list[FrameSampler], weights: tuple[int, ...], position: int) -> tuple[Sequence, int]:
    """Returns item `position` of the interleaving in which each cycle takes `weights[i]` items from `samplers[i]`."""
    cycle, offset = divmod(position, sum(weights))
    slots = (((rank + 1) / weight, index, rank) for index, weight in enumerate(weights) for rank in range(weight))
    _, index, rank = sorted(slots)[offset]  # spreads each sampler over the cycle, so that every batch is mixed
    return samplers[index][cycle * weights[index] + rank]
