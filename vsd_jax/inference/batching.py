"""Runs a network over a stream of frames: each frame is encoded once, and decoded together with its neighbours."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from itertools import batched, chain, groupby, islice
from typing import Any, NamedTuple

import numpy as np

from vsd_jax.errors import InputError
from vsd_jax.export.types import PADDING_SHOT_ID, select_map
from vsd_jax.inference.preprocessing import PreprocessedFrame
from vsd_jax.inference.runtimes import ArrayDict, Runtime
from vsd_jax.media.resize import Size
from vsd_jax.utils.concurrency import read_ahead

NetworkOutput = tuple[PreprocessedFrame, ArrayDict]  # a frame and its maps


class _FrameBatch(NamedTuple):
    frames: tuple[PreprocessedFrame, ...]
    shot_ids: np.ndarray  # one for each frame, then PADDING_SHOT_ID up to the batch size
    outputs: Any = None  # the runtime's features after encoding, and its maps after decoding


def run_network(
    runtime: Runtime, frames: Iterable[PreprocessedFrame], executor: Executor, live: bool, map_name: str
) -> Iterator[NetworkOutput]:
    """Yields each frame with its maps. Batches are padded, so each size compiles once. `live` disables read-ahead.

    The network's map `map_name` becomes the map "prediction".
    """
    for size, same_size_frames in groupby(frames, lambda item: item.frame.shape[:2]):
        # Saliency depends on the whole frame and its motion, so a network that reads flow is never tiled.
        runner = runtime if size[0] == size[1] or runtime.traits.uses_flow else TiledRuntime(runtime, size)
        batches = _create_batches(same_size_frames, 1 if live else runner.batch_size)
        first_batches = [] if live else list(islice(batches, 2))
        batches = chain(first_batches, batches)
        if runner.threaded and len(first_batches) > 1:
            futures = (executor.submit(_encode_batch, runner, batch, False) for batch in batches)
            batches = (future.result() for future in read_ahead(futures, 1))
        else:
            batches = (_encode_batch(runner, batch, True) for batch in batches)
        if runner.traits.has_decode_step:
            batches = _decode_batches(runner, batches, live)
        for batch in read_ahead(batches, not live):
            batch_maps = {name: np.asarray(values) for name, values in batch.outputs.items()}
            batch_maps["prediction"] = select_map(batch_maps, map_name)
            for index, item in enumerate(batch.frames):
                maps = {name: np.array(values[index], np.float32) for name, values in batch_maps.items()}
                if not np.isfinite(maps["prediction"]).all():
                    raise InputError(
                        "The model predicted NaN for a frame. Either its weights overflow, or the frame's precomputed "
                        "flow is not finite. Use an earlier model, or correct the flow."
                    )
                yield item, maps | ({"flow": item.flow} if runner.traits.uses_flow and item.flow is not None else {})


def _create_batches(frames: Iterator[PreprocessedFrame], batch_size: int) -> Iterator[_FrameBatch]:
    shot_id = 0
    for batch_frames in batched(frames, batch_size):
        shot_ids = np.full(batch_size, PADDING_SHOT_ID, np.int32)
        for index, item in enumerate(batch_frames):
            shot_ids[index] = shot_id = shot_id + item.starts_shot
        yield _FrameBatch(batch_frames, shot_ids)


def _encode_batch(runtime: Runtime, batch: _FrameBatch, use_all_cores: bool) -> _FrameBatch:
    padded = batch.frames + batch.frames[-1:] * (len(batch.shot_ids) - len(batch.frames))
    inputs = {"frames": np.stack([item.frame for item in padded])}
    if runtime.traits.uses_flow:
        inputs["flow"] = np.stack([item.flow for item in padded if item.flow is not None])
    if any(item.mask is not None for item in padded):
        if not runtime.traits.supports_excitation:
            raise InputError("The oracle mode needs a TENet with excitation, and this model has none.")
        empty_mask = np.zeros(padded[0].frame.shape[:2], np.uint8)
        inputs["truth"] = np.stack([empty_mask if item.mask is None else item.mask for item in padded])
        inputs["labelled"] = np.array([item.mask is not None for item in padded])
    if runtime.traits.uses_background:
        inputs["background"] = np.stack([item.background for item in padded if item.background is not None])
    return batch._replace(outputs=runtime.encode(inputs, use_all_cores))


def _decode_batches(runtime: Runtime, batches: Iterator[_FrameBatch], live: bool) -> Iterator[_FrameBatch]:
    """Decodes each batch once its context is encoded. If `live`, future frames are treated as padding."""
    first = next(batches)
    context, batch_size = runtime.traits.context, len(first.shot_ids)
    radius = math.ceil(context / batch_size)  # the context, in batches
    padding = [_FrameBatch((), np.full(batch_size, PADDING_SHOT_ID, np.int32), first.outputs)] * radius
    encoded = deque(padding, radius + 1 if live else 2 * radius + 1)
    for batch in chain([first], batches, [] if live else padding):
        encoded.append(batch)
        if len(encoded) == encoded.maxlen:
            window = [*encoded, *padding][: 2 * radius + 1]
            shot_ids = np.concatenate([neighbour.shot_ids for neighbour in window])
            shot_ids = shot_ids[radius * batch_size - context :][: batch_size + 2 * context]
            yield window[radius]._replace(outputs=runtime.decode([neighbour.outputs for neighbour in window], shot_ids))


class TiledRuntime:
    """Runs long frames of `size` as square tiles, the shape that the network was trained on.

    Tiles overlap by half, and their maps are blended with a Hann window.
    """

    def __init__(self, runtime: Runtime, size: Size) -> None:
        self._runtime, self._side, self._length = runtime, min(size), max(size)
        self._axis = 1 + size.index(self._length)
        self._starts = np.linspace(0, self._length - self._side, 2 * self._length // self._side - 1).astype(int)
        self.traits, self.online = runtime.traits, runtime.online
        self.batch_size, self.threaded = runtime.batch_size, runtime.threaded

    def encode(self, inputs: ArrayDict, use_all_cores: bool = False) -> Any:
        def crop_tile(array: np.ndarray, start: int) -> np.ndarray:
            return array.take(range(start, start + self._side), self._axis) if array.ndim > 1 else array

        tiles = ({name: crop_tile(array, start) for name, array in inputs.items()} for start in self._starts)
        outputs = [self._runtime.encode(tile, use_all_cores) for tile in tiles]
        return outputs if self.traits.has_decode_step else {name: self._blend_map(outputs, name) for name in outputs[0]}

    def decode(self, window: Sequence[list[Any]], shot_ids: np.ndarray) -> ArrayDict:
        outputs = [self._runtime.decode(features, shot_ids) for features in zip(*window, strict=True)]
        return {name: self._blend_map(outputs, name) for name in outputs[0]}

    def _blend_map(self, outputs: list[Any], name: str) -> np.ndarray:
        hann_window = np.square(np.sin(np.pi * (np.arange(self._side) + 0.5) / self._side))
        tiles = [np.asarray(maps[name]).swapaxes(self._axis, -1) for maps in outputs]
        weighted_sum, weight_sum = np.zeros((*tiles[0].shape[:-1], self._length)), np.zeros(self._length)
        for start, tile in zip(self._starts, tiles, strict=True):
            weighted_sum[..., start : start + self._side] += hann_window * tile
            weight_sum[start : start + self._side] += hann_window
        return (weighted_sum / weight_sum).swapaxes(self._axis, -1)
