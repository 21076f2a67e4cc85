"""Scores a moving-shadow model against OpenCV's MOG2 and against `shadow`, on labelled video from fixed cameras."""

import argparse
import sys
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

import vsd_jax
from benchmarks.runner import Table
from vsd_jax.datasets.specs import open_dataset
from vsd_jax.datasets.types import Sequence
from vsd_jax.inference.background import MAX_SAMPLES
from vsd_jax.inference.model import Model
from vsd_jax.inference.types import read_frame_inputs
from vsd_jax.media.types import MASK_THRESHOLD
from vsd_jax.utils.sampling import sample_evenly

MOG2_THRESHOLDS = 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7  # the darkest shadow, as a fraction of the background's brightness
MOG2_SHADOW_LEVEL = 127
Masks = Iterator[tuple[np.ndarray, ...]]  # each frame's boolean shadow mask, and its object mask if there is one


def measure_moving_shadows(args: argparse.Namespace) -> Iterator[Table]:
    """Yields a table per data set. Its masks must mark moving shadows, and its ignore masks the static pixels."""
    if not args.data:
        sys.exit("The moving-shadows benchmark needs --data=PATH.")
    models = {name: vsd_jax.load(name) for name in (args.model, "shadow")}
    for dataset in (open_dataset(spec, "eval") for spec in args.data):
        videos = dataset.sequences
        rows = [_score_detector(name, videos, (_run_model(model, v) for v in videos)) for name, model in models.items()]
        baselines = [
            _score_detector(f"MOG2, threshold {threshold}", videos, (_run_mog2(v, threshold) for v in videos))
            for threshold in MOG2_THRESHOLDS
        ]
        rows.append(min(baselines, key=lambda row: row["mean BER"]))
        cells = ([x if isinstance(x, str) else f"{x:.2f}" for x in row.values()] for row in rows)
        yield Table(f"moving shadows, {dataset.name}", [list(rows[0]), *cells])


def _run_model(model: Model, video: Sequence) -> Masks:
    for prediction in model.predict_videos([read_frame_inputs(video, flow=False)]):
        yield tuple(
            prediction.to_uint8(name=name) > MASK_THRESHOLD
            for name in ("prediction", "object")
            if name in prediction.maps
        )


def _run_mog2(video: Sequence, threshold: float) -> Masks:
    """Starts from the video's median, and learns slowly. MOG2's default rate would absorb objects in a short video."""
    subtractor = cv2.createBackgroundSubtractorMOG2()
    subtractor.setShadowThreshold(threshold)
    samples = [next(video.frames.read(index, index + 1)) for index in sample_evenly(range(len(video)), MAX_SAMPLES)]
    subtractor.apply(np.median(samples, axis=0).astype(np.uint8))
    for frame in video.frames.read(0, len(video)):
        levels = subtractor.apply(frame, learningRate=1 / subtractor.getHistory())
        yield levels == MOG2_SHADOW_LEVEL, levels == 255


def _score_detector(label: str, videos: Iterable[Sequence], predictions: Iterable[Masks]) -> dict:
    """Returns each video's BER over its moving pixels, and the rate of marked static pixels in each map."""
    bers, static_rates = {}, []
    for video, video_masks in zip(videos, predictions, strict=True):
        marked, totals = np.zeros((2, 3)), np.zeros(3)  # by map, and by class: shadow, object and static
        for index, masks in enumerate(video_masks):
            if index in video.masks:
                shadow, static = video.masks[index]() > MASK_THRESHOLD, video.ignore[index]() > 0
                classes = np.array([shadow & ~static, ~shadow & ~static, static])
                marked[: len(masks)] += [(classes & mask).sum((1, 2)) for mask in masks]
                totals += classes.sum((1, 2))
        rates = 100 * marked / totals
        bers[video.name] = (100 - rates[0, 0] + rates[0, 1]) / 2
        static_rates.append(rates[:, 2])
    static_columns = {
        f"static % in {name} map (worst video)": f"{rates.mean():.1f} ({rates.max():.1f})"
        for name, rates in zip(("shadow", "object"), np.transpose(static_rates), strict=True)
    }
    return {"detector": label, **bers, "mean BER": np.mean(list(bers.values())), **static_columns}
