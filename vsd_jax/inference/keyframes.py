"""Runs the network on keyframes only, and interpolates the other frames' maps along the flow (STICT's Eq. 7)."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from itertools import chain, groupby, pairwise
from typing import Literal, NamedTuple

import cv2
import numpy as np

from vsd_jax.errors import InputError
from vsd_jax.inference.batching import NetworkOutput
from vsd_jax.inference.flow_confidence import MeasuredFlow, compute_flow_confidence, compute_log_luminance
from vsd_jax.inference.preprocessing import PreprocessedFrame
from vsd_jax.inference.runtimes import ArrayDict
from vsd_jax.media.flow import warp_with_flow
from vsd_jax.media.resize import resize, resize_flow
from vsd_jax.media.types import Flow, Image, Map, Mask

PredictFn = Callable[[Iterable[PreprocessedFrame], bool], Iterator[NetworkOutput]]  # takes frames and `live`
KeyframeInterval = int | Literal["auto"]
MAX_INTERVAL = 30  # the frames between two keyframes are held in memory
MIN_AUTO_INTERVAL, FIRST_AUTO_INTERVAL, MAX_AUTO_INTERVAL = 2, 4, 5
TARGET_DRIFT = 0.2  # 1 - IoU between a keyframe's map and the previous keyframe's warped map
# Each window is a fraction of the frame's shorter side.
MAX_MASK_ERROR, MASK_WINDOW = 0.6, 0.06  # the unexplained fraction of the mask after dilation by that window
MAX_LOCAL_ERROR, LOCAL_WINDOW = 0.99, 0.06  # the same in any part of that mask, such as one small moving shadow
MAX_REGION_ERROR, REGION_WINDOW = 0.97, 0.2  # the same in any window, which detects a change of light
OBJECT_WINDOW = 0.04  # in which a rise of the warp error since the previous frame marks a new object
MAX_RISE_BASE, MAX_RISE_GAIN = 10, 7  # that rise's limit in grey levels is base + gain * mean warp error
LIVE_ERROR_SCALE = 0.5  # tightens the mask's and the drift's limits, because no later keyframe corrects the maps
MIN_CONFIDENCE = 0.002  # where neither keyframe explains a pixel, only their distances weight them


def parse_keyframe_interval(value: object, context: int) -> KeyframeInterval:
    """Returns "auto", or `value` as an integer from 1 to MAX_INTERVAL. Raises InputError for anything else.

    Only 1 is valid for a network that reads `context` > 0 frames on each side.
    """
    text = str(value)
    if text != "auto" and not (text.isdecimal() and 1 <= int(text) <= MAX_INTERVAL):
        raise InputError(f"keyframe_interval must be auto, or an integer from 1 to {MAX_INTERVAL}; got {value!r}.")
    interval: KeyframeInterval = "auto" if text == "auto" else int(text)
    if context and interval != 1:
        raise InputError(f"This network reads neighbouring frames, so keyframe_interval must be 1; got {value!r}.")
    return interval


def run_on_keyframes(
    predict: PredictFn, frames: Iterable[PreprocessedFrame], interval: KeyframeInterval, executor: Executor, live: bool
) -> Iterator[NetworkOutput]:
    """Yields each frame with its maps, from `predict` or from interpolation. The frames need their `backward_flow`.

    The first frame of a shot is a keyframe, and so is the last, unless `live`.
    """
    if live:
        yield from _extrapolate_frames(predict, frames, interval)
        return
    pairs = pairwise(chain(frames, [None]))
    flagged = ((frame, following is None or following.starts_shot) for frame, following in pairs if frame)
    for is_still, group in groupby(flagged, lambda item: item[0].starts_shot and item[1]):
        if is_still:  # independent images are faster in batches
            yield from predict((frame for frame, _ in group), False)
        else:
            yield from _interpolate_frames(predict, group, interval, executor)


def _interpolate_frames(
    predict: PredictFn, frames: Iterable[tuple[PreprocessedFrame, bool]], interval: KeyframeInterval, executor: Executor
) -> Iterator[NetworkOutput]:
    """Takes (frame, whether it ends its shot). The caller processes one segment while the network runs for the next."""
    segment: _Segment | None = None
    outputs: Iterable[NetworkOutput] = ()
    for frame, ends_shot in frames:
        thumbnail = _Thumbnail.from_frame(frame)
        if segment and not ends_shot and segment.try_skip(thumbnail):
            continue
        future = executor.submit(_predict_keyframe, predict, thumbnail)
        yield from outputs
        keyframe = future.result()
        outputs = chain(segment.interpolate_maps(keyframe) if segment else (), [keyframe.copy_output()])
        segment = _Segment(keyframe, segment, interval, error_scale=1)
    yield from outputs


def _extrapolate_frames(
    predict: PredictFn, frames: Iterable[PreprocessedFrame], interval: KeyframeInterval
) -> Iterator[NetworkOutput]:
    """Warps maps from the previous keyframe only, so that no frame is read ahead."""
    segment = None
    for thumbnail in map(_Thumbnail.from_frame, frames):
        if segment and segment.try_skip(thumbnail):
            yield thumbnail.source, _warp_maps(segment.start, *segment.skipped[-1])
        else:
            segment = _Segment(_predict_keyframe(predict, thumbnail), segment, interval, LIVE_ERROR_SCALE)
            yield segment.start.copy_output()


class _Thumbnail(NamedTuple):
    """A frame at half the network's resolution, which is the finest at which the flow is estimated."""

    source: PreprocessedFrame
    image: Image
    log_luminance: Map
    backward_flow: Flow | None
    warp_error: Mask  # of `backward_flow`, averaged over OBJECT_WINDOW

    @classmethod
    def from_frame(cls, frame: PreprocessedFrame) -> "_Thumbnail":
        size = frame.frame.shape[0] // 2, frame.frame.shape[1] // 2
        image, flow, warp_error = resize(frame.frame, size), None, np.zeros(size, np.uint8)
        if frame.backward_flow:
            flow, warp_error = resize_flow(frame.backward_flow.flow, size), resize(frame.backward_flow.warp_error, size)
        return cls(
            frame, image, compute_log_luminance(image), flow, cv2.blur(warp_error, _get_window(size, OBJECT_WINDOW))
        )


class _Keyframe(NamedTuple):
    thumbnail: _Thumbnail
    maps: ArrayDict

    def copy_output(self) -> NetworkOutput:
        """Copies the maps, because the caller may modify them before later frames are warped from them."""
        return self.thumbnail.source, {name: values.copy() for name, values in self.maps.items()}


class _Alignment(NamedTuple):
    """The flow from a frame to a keyframe, and the confidence in it at each pixel."""

    flow: Flow
    confidence: Map

    @classmethod
    def extend(cls, neighbour: "_Alignment | None", step: Flow, frame: _Thumbnail, key: _Thumbnail) -> "_Alignment":
        """Composes `step`, the flow from `frame` to its neighbour, with that neighbour's alignment to `key`."""
        flow = step if neighbour is None else step + warp_with_flow(neighbour.flow, step)
        luminance_change = frame.log_luminance - warp_with_flow(key.log_luminance, flow)
        measured = MeasuredFlow.from_warped(flow, frame.image, warp_with_flow(key.image, flow))
        return cls(flow, compute_flow_confidence(measured, luminance_change))


class _Segment:
    """A keyframe, and the frames after it that the network skips."""

    def __init__(
        self, start: _Keyframe, previous: "_Segment | None", interval: KeyframeInterval, error_scale: float
    ) -> None:
        if start.thumbnail.backward_flow is None:  # a new shot, whose frames may have another size
            previous = None
        self.start, self._is_adaptive, self._error_scale = start, interval == "auto", error_scale
        self.skipped: list[tuple[_Thumbnail, _Alignment]] = []
        self._map = resize(start.maps["prediction"], size := start.thumbnail.warp_error.shape)
        self._near_mask = cv2.dilate((self._map > 0.5).astype(np.float32), np.ones(_get_window(size, MASK_WINDOW)))
        self._max_length = interval if isinstance(interval, int) else self._choose_length(previous)
        # A new object may vanish at once, so the frame after it is compared with the last frame before it.
        follows_new_object = previous is not None and previous._is_current and previous._has_new_object(start.thumbnail)
        self._reference: _Thumbnail = previous._reference if previous and follows_new_object else start.thumbnail
        self._is_current: bool = not follows_new_object  # whether `_reference` is the latest frame

    def try_skip(self, frame: _Thumbnail) -> bool:
        """Adds `frame` to the skipped frames, unless it must be a keyframe. Returns whether it was added."""
        if frame.source.mask is not None:  # in oracle mode, the network must read every frame's ground truth
            return False
        if len(self.skipped) + 1 >= self._max_length or (alignment := self._align_frame(frame)) is None:
            return False
        if self._is_adaptive and (self._has_new_object(frame) or not self._is_explained(alignment)):
            return False
        self.skipped.append((frame, alignment))
        self._reference, self._is_current = frame, True
        return True

    def interpolate_maps(self, end: _Keyframe) -> Iterator[NetworkOutput]:
        """Yields the skipped frames. Each pixel weights `start` and `end` by their proximity and their confidence.

        The mean is quadratic, because an arithmetic one falls below 0.5 where thin warped regions do not overlap.
        """
        to_end, following = list[_Alignment](), end.thumbnail
        for frame, _ in reversed(self.skipped):
            assert following.backward_flow is not None
            step = _invert_flow(following.backward_flow)
            to_end.append(_Alignment.extend(to_end[-1] if to_end else None, step, frame, end.thumbnail))
            following = frame
        for distance, (frame, past) in enumerate(self.skipped, start=1):
            past_weight = len(to_end) * (past.confidence + MIN_CONFIDENCE)
            future = to_end.pop()
            fraction = 1 - past_weight / (past_weight + distance * (future.confidence + MIN_CONFIDENCE))
            maps, future_maps = _warp_maps(self.start, frame, past), _warp_maps(end, frame, future)
            for name in maps.keys() - {"flow"}:
                size = maps[name].shape  # after crop refinement, it follows each keyframe's own resolution
                start_squared, end_squared = np.square(maps[name]), np.square(resize(future_maps[name], size))
                maps[name] = np.sqrt(start_squared + resize(fraction, size) * (end_squared - start_squared))
            yield frame.source, maps

    def _align_frame(self, frame: _Thumbnail) -> _Alignment | None:
        """Returns the alignment to `start` of the frame that follows the skipped ones, or None after a scene cut."""
        if frame.backward_flow is None:
            return None
        neighbour = self.skipped[-1][1] if self.skipped else None
        return _Alignment.extend(neighbour, frame.backward_flow, frame, self.start.thumbnail)

    def _choose_length(self, previous: "_Segment | None") -> int:
        """Scales the previous segment's length so that the map would drift by TARGET_DRIFT, and at most doubles it."""
        if previous is None or (alignment := previous._align_frame(self.start.thumbnail)) is None:
            return FIRST_AUTO_INTERVAL
        warped = warp_with_flow(previous._map, alignment.flow)
        drift = np.abs(warped - self._map).sum() / (np.maximum(warped, self._map).sum() + 1)
        length = (len(previous.skipped) + 1) / max(0.5, drift / (self._error_scale * TARGET_DRIFT))
        return min(max(round(length), MIN_AUTO_INTERVAL), MAX_AUTO_INTERVAL)

    def _has_new_object(self, frame: _Thumbnail) -> bool:
        """Returns whether the warp error jumps somewhere. A fast object's error was already nearby a frame earlier."""
        nearby_error = cv2.dilate(
            self._reference.warp_error, np.ones(_get_window(frame.warp_error.shape, 3 * OBJECT_WINDOW))
        )
        rise = (frame.warp_error - 2 * nearby_error.astype(np.int16)).max()
        return bool(rise > MAX_RISE_BASE + MAX_RISE_GAIN * self._reference.warp_error.mean())

    def _is_explained(self, alignment: _Alignment) -> bool:
        """Returns whether the flow explains most pixels near the mask, and some in each part of it and of the frame."""
        error, near_mask = 1 - alignment.confidence, warp_with_flow(self._near_mask, alignment.flow)
        if (error * near_mask).sum() > self._error_scale * MAX_MASK_ERROR * near_mask.sum():
            return False
        if cv2.blur(error * near_mask, _get_window(error.shape, LOCAL_WINDOW)).max() > MAX_LOCAL_ERROR:
            return False
        return bool(cv2.blur(error, _get_window(error.shape, REGION_WINDOW)).max() <= MAX_REGION_ERROR)


def _predict_keyframe(predict: PredictFn, thumbnail: _Thumbnail) -> _Keyframe:
    ((_, maps),) = predict([thumbnail.source], True)
    return _Keyframe(thumbnail, maps)


def _warp_maps(keyframe: _Keyframe, frame: _Thumbnail, alignment: _Alignment) -> ArrayDict:
    """Returns the keyframe's maps on the grid of `frame`. The map "flow" is the frame's own input."""
    flows = {size: resize_flow(alignment.flow, size) for size in {x.shape[:2] for x in keyframe.maps.values()}}
    maps = {name: warp_with_flow(x, flows[x.shape]) for name, x in keyframe.maps.items() if name != "flow"}
    return maps if frame.source.flow is None else maps | {"flow": frame.source.flow}


def _invert_flow(flow: Flow) -> Flow:
    """Returns the flow in the opposite direction, on the other frame's grid, after one fixed-point iteration."""
    return -warp_with_flow(flow, -flow)


def _get_window(size: tuple[int, ...], fraction: float) -> tuple[int, int]:
    """Returns the odd sides of a square window that spans `fraction` of the shorter side of `size`."""
    side = int(fraction * min(size)) | 1
    return side, side
