"""`Model`, which turns a stream of frames into probability maps in constant memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from vsd_jax.errors import InputError
from vsd_jax.inference.background import BackgroundError, add_background
from vsd_jax.inference.batching import NetworkOutput, run_network
from vsd_jax.inference.crop_refinement import GUIDE_IMAGE_SCALE, refine_with_crops
from vsd_jax.inference.inputs import is_single_image, iterate_frames, read_reference_frame
from vsd_jax.inference.keyframes import parse_keyframe_interval, run_on_keyframes
from vsd_jax.inference.motion import add_backward_flow, add_flow_input
from vsd_jax.inference.postprocessing.edge_refinement import refine_edges
from vsd_jax.inference.postprocessing.temporal_smoothing import TemporalSmoother
from vsd_jax.inference.preprocessing import PreprocessedFrame, preprocess_frames
from vsd_jax.inference.runtimes import ArrayDict, InMemoryModel, Runtime, open_runtime
from vsd_jax.inference.types import FrameInput, FramePrediction
from vsd_jax.media.types import Map
from vsd_jax.models.weights.model_file import read_metadata
from vsd_jax.plugins import load_plugins
from vsd_jax.utils.concurrency import read_ahead

SIZE_RANGE = range(32, 2049)
RUNTIME_DEFAULTS = {"online": 0, "dtype": "auto", "runtime": "auto"}
PIPELINE_OPTIONS = "refine", "sharp", "steady", "keyframe_interval", "reference_frame", "map"
FLOW_LOOKAHEAD = 4  # frames whose flow is estimated while the network runs on a keyframe


def create_model(source: str | Path | InMemoryModel, *, plugins: Sequence[str | Path] = (), **options: Any) -> Model:
    """Builds a `Model` from a model file, or from `(metadata, variables)`, which runs in JAX.

    `options` are the keywords of `vsd_jax.load`. Those that are omitted or None take the defaults in the metadata.
    """
    load_plugins(plugins)
    metadata = source[0] if isinstance(source, tuple) else read_metadata(source)
    defaults: dict[str, Any] = RUNTIME_DEFAULTS | metadata.inference | {"size": metadata.inference_size}
    options = defaults | {name: value for name, value in options.items() if value is not None}
    size = validate_size(options["size"])
    runtime = open_runtime(options["runtime"], source, size, options["online"], options["dtype"])
    return Model(runtime, size, **{name: options[name] for name in PIPELINE_OPTIONS if name in options})


def validate_size(size: int) -> int:
    """Returns `size` as an int. Raises InputError unless it is an integer in SIZE_RANGE."""
    if not (isinstance(size, int | np.integer) and size in SIZE_RANGE):
        raise InputError(f"size must be an integer from {SIZE_RANGE[0]} to {SIZE_RANGE[-1]}; got {size!r}.")
    return int(size)


class Model:
    """A network runtime with its preprocessing and postprocessing. `vsd_jax.load` describes the options."""

    adapt_fn: Callable[..., Model] | None = None  # implements `adapt`; `vsd_jax.load` sets it

    def __init__(
        self,
        runtime: Runtime,
        size: int,
        *,
        refine: bool = False,
        sharp: bool = False,
        steady: bool = False,
        keyframe_interval: int | str = 1,
        reference_frame: Any = None,
        map: str = "prediction",
    ) -> None:
        self.runtime, self.size, self.refine, self.sharp, self.steady = runtime, (size, size), refine, sharp, steady
        self.online, self.uses_flow, self.map_name = runtime.online, runtime.traits.uses_flow, map
        self.uses_background = runtime.traits.uses_background
        self.keyframe_interval = parse_keyframe_interval(keyframe_interval, runtime.traits.context)
        if reference_frame is not None and not runtime.traits.uses_background:
            raise InputError("This model reads no background. Omit reference_frame, or use `shadow-moving`.")
        self.reference_frame = None if reference_frame is None else read_reference_frame(reference_frame)

    def predict(self, frames: Any, *, bgr: bool = False) -> np.ndarray:
        """Returns float32 probabilities: [H, W] for an image, or [T, H, W] for a video. Inputs are as for `stream`."""
        maps: list[Map] = []
        for probabilities in self.stream(frames, bgr=bgr):
            if maps and probabilities.shape != maps[0].shape:
                raise InputError("Got frames of different sizes; expected one [H, W, 3]. `stream` accepts any sizes.")
            maps.append(probabilities)
        if is_single_image(frames):
            return maps[0]
        if not maps and not isinstance(frames, np.ndarray):
            raise InputError("Got no frames. The iterator or capture may already be exhausted.")
        video = np.empty((len(maps), *maps[0].shape) if maps else frames.shape[:3], np.float32)
        for index in reversed(range(len(maps))):  # np.stack would hold two copies of the video
            video[index] = maps.pop()
        return video

    def stream(self, frames: Any, *, bgr: bool = False, live: bool = False) -> Iterator[Map]:
        """Yields float32 probabilities [H, W] for each frame.

        Args:
            frames: An image, a video file, a `cv2.VideoCapture`, or an iterable of uint8 arrays, PIL images or paths.
            bgr: Whether arrays are in OpenCV's channel order instead of RGB.
            live: Whether to yield each map before reading the next frame, instead of reading a few frames ahead.
        """
        errors = []

        def read_video() -> Iterator[FrameInput]:
            try:
                yield from map(FrameInput, iterate_frames(frames, bgr))
            except Exception as error:  # raised after the maps of the preceding frames
                errors.append(error)

        try:
            yield from (prediction.get_probabilities() for prediction in self.predict_videos([read_video()], live=live))
        except BackgroundError:
            if not errors:  # otherwise a read error has cut the video short
                raise
        if errors:
            raise errors[0]

    def adapt(self, data: str | Path, output: str | Path, **options: Any) -> Model:
        """Returns this model fine-tuned on `data`, and writes it to `output`. `options` are `vsd_jax.adapt`'s."""
        if self.adapt_fn is None:
            raise InputError("Model.adapt needs a model file. Open the model with `vsd_jax.load`.")
        return self.adapt_fn(data, output, **options)

    def predict_videos(
        self, videos: Iterable[Iterable[FrameInput]], *, live: bool = False
    ) -> Iterator[FramePrediction]:
        """Yields a prediction for each frame of each video, in order. An image is a video of one frame."""
        lookahead, smoother, skips_frames = int(not live), TemporalSmoother(), self.keyframe_interval != 1
        with ThreadPoolExecutor(thread_name_prefix="model") as executor:
            frames: Iterator[PreprocessedFrame] = chain.from_iterable(
                self._preprocess_video(video, live) for video in videos
            )
            if self.uses_flow or self.steady or skips_frames:
                flow_lookahead = FLOW_LOOKAHEAD if skips_frames else self.runtime.batch_size
                frames = add_backward_flow(frames, executor, lookahead * flow_lookahead)
            if self.uses_flow:
                frames = add_flow_input(frames, live)
            predict = partial(self._run_network, executor)
            if skips_frames:
                outputs = run_on_keyframes(predict, frames, self.keyframe_interval, executor, live)
            else:
                outputs = predict(frames, live)
            if self.sharp:
                futures = (executor.submit(_apply_edge_refinement, *output) for output in outputs)
                outputs = (future.result() for future in read_ahead(futures, lookahead))
            for input_frame, maps in outputs:
                probabilities = maps["prediction"]
                if self.steady:
                    probabilities = smoother.update(probabilities, input_frame.frame, input_frame.backward_flow)
                yield input_frame.create_prediction(maps, probabilities)

    def _preprocess_video(self, video: Iterable[FrameInput], live: bool) -> Iterator[PreprocessedFrame]:
        if self.reference_frame is not None:
            video = (frame._replace(background=self.reference_frame) for frame in video)
        keep_guide, guide_scale = self.sharp or self.refine, GUIDE_IMAGE_SCALE if self.refine else 1
        frames = preprocess_frames(video, self.size[0], keep_guide, guide_scale)
        return add_background(frames, live) if self.uses_background else frames

    def _run_network(
        self, executor: Executor, frames: Iterable[PreprocessedFrame], live: bool
    ) -> Iterator[NetworkOutput]:
        outputs = run_network(self.runtime, frames, executor, live, self.map_name)
        return refine_with_crops(self.runtime, outputs, executor, live, self.map_name) if self.refine else outputs


def _apply_edge_refinement(input_frame: PreprocessedFrame, maps: ArrayDict) -> NetworkOutput:
    return input_frame, maps | {"prediction": refine_edges(maps["prediction"], input_frame.frame, input_frame.guide)}
