"""Estimates a fixed camera's background as a temporal median, and rejects video from a moving camera."""

from collections.abc import Iterable, Iterator
from functools import partial

import cv2
import numpy as np

from vsd_jax.errors import InputError
from vsd_jax.inference.preprocessing import PreprocessedFrame
from vsd_jax.media.types import Image, Map
from vsd_jax.utils.concurrency import read_ahead

MAX_SAMPLES, MAX_SAMPLE_STRIDE = 25, 16  # so the median covers up to 400 frames
LOOKAHEAD = MAX_SAMPLES * MAX_SAMPLE_STRIDE // 2  # centres those frames on the current one
THUMBNAIL_SIDE, BLOCKS_PER_SIDE = 64, 8  # at this resolution, a shake of 1% of the frame still correlates
MIN_TEXTURE_VARIANCE, MIN_BLOCK_CORRELATION = 2, 0.7
MIN_STATIC_FRACTION = 0.2  # of the blocks that have texture in both images; below it, they show different views
MAX_TEXTURE_MISMATCH = 0.6  # the fraction of blocks that have texture in only one of them
MIN_SHOT_LENGTH, MAX_UNSTABLE_FRAMES = 50, 150  # the camera moves if this many consecutive frames are in shorter shots
LOG_LEVELS = np.log1p(np.arange(256, dtype=np.float32))
EXPOSURE_ITERATIONS, MAX_GAMMA_PER_LOG_GAIN, MIN_LOG_VARIANCE = 3, 1.5, 3e-4
STILL_MODEL_ADVICE = "Use the model `shadow`, which needs no background."


class BackgroundError(InputError):
    """The input has no usable background: it is a single image, or its camera moves."""


def add_background(video: Iterable[PreprocessedFrame], live: bool) -> Iterator[PreprocessedFrame]:
    """Sets `background` on each frame of one video, at the frame's exposure. Unless `live`, it uses later frames too.

    A frame that already has a background keeps it. Raises BackgroundError if none can be estimated.
    """
    for frame, estimator in read_ahead(_assign_estimators(video), 0 if live else LOOKAHEAD):
        background = estimator.get_background() if frame.background is None else frame.background
        yield frame._replace(background=_match_exposure(background, frame.frame))


class MedianEstimator:
    """The per-pixel median of evenly spaced samples of one shot's latest frames."""

    def __init__(self) -> None:
        self.frame_count, self._stride = 0, 1
        self._samples: list[Image] = []
        self._median: Image | None = None

    def add_frame(self, image: Image) -> None:
        """Samples every frame at first, and doubles the stride whenever the samples exceed MAX_SAMPLES."""
        if self.frame_count % self._stride == 0:
            self._samples, self._median = [*self._samples, image], None
        self.frame_count += 1
        if len(self._samples) > MAX_SAMPLES and self._stride < MAX_SAMPLE_STRIDE:
            self._samples, self._stride = self._samples[::2], 2 * self._stride
        del self._samples[:-MAX_SAMPLES]

    def get_background(self) -> Image:
        if self._median is None:  # the upper of two middle values, because shadows and most objects are dark
            samples = np.stack(self._samples, -1, dtype=np.uint16)  # NumPy has no vectorised sort for 8 bits
            self._median = np.sort(samples)[..., len(self._samples) // 2].astype(np.uint8)
        return self._median

    def has_same_view(self, image: Image) -> bool:
        """Returns whether `image` matches the oldest or the middle sample. The former may be occluded."""
        samples = self._samples[0], self._samples[len(self._samples) // 2]
        return any(_has_same_view(sample, image) for sample in samples)


def _assign_estimators(video: Iterable[PreprocessedFrame]) -> Iterator[tuple[PreprocessedFrame, MedianEstimator]]:
    """Yields each frame with its shot's estimator, after adding the frame to it. A change of view starts a new shot."""
    estimator, previous = MedianEstimator(), None
    frame_count = change_count = unstable_count = 0
    for frame_count, frame in enumerate(video, start=1):
        if frame.background is not None:
            is_stable = not (has_changed := not _has_same_view(frame.background, frame.frame))
        else:
            if has_changed := previous is not None and not estimator.has_same_view(frame.frame):
                estimator = MedianEstimator()
                change_count += _has_same_view(previous.frame, frame.frame)  # unlike a cut, drift counts twice
            estimator.add_frame(frame.frame)
            is_stable = estimator.frame_count >= MIN_SHOT_LENGTH
        change_count, unstable_count = change_count + has_changed, 0 if is_stable else unstable_count + 1
        if has_changed and unstable_count > MAX_UNSTABLE_FRAMES:
            raise _create_view_error(frame, frame_count - unstable_count)
        yield (previous := frame), estimator
    if previous is None or unstable_count < frame_count:
        return
    if previous.background is not None or change_count >= (2 if frame_count > 2 else 1):
        raise _create_view_error(previous, 0)
    if frame_count == 1:
        raise BackgroundError(
            f"This model compares a video with its background, and the input is a single image. {STILL_MODEL_ADVICE} "
            "Or give --reference-frame=IMAGE, or --folders=video if a directory's images are frames from one camera."
        )


def _create_view_error(frame: PreprocessedFrame, start_index: int) -> BackgroundError:
    if frame.background is not None:
        return BackgroundError(
            f"The view differs from the reference frame's from frame {start_index} on. "
            "Give a reference frame from the same fixed camera, or use the model `shadow`."
        )
    return BackgroundError(
        f"This model needs a fixed camera, but the view keeps changing from frame {start_index} on. "
        + STILL_MODEL_ADVICE
    )


def _has_same_view(first: Image, second: Image) -> bool:
    """Returns whether enough textured blocks are unchanged. Correlation is insensitive to shadows and to exposure."""
    if first.shape != second.shape:
        return False
    a, b = _extract_texture(first), _extract_texture(second)
    covariance, *variances = (_resize_by_area(x, BLOCKS_PER_SIDE) for x in (a * b, a * a, b * b))
    is_textured = np.stack(variances) > MIN_TEXTURE_VARIANCE
    is_static = is_textured.all(0) & (covariance > MIN_BLOCK_CORRELATION * np.sqrt(variances[0] * variances[1]))
    has_static_blocks = is_static.sum() + 1 >= MIN_STATIC_FRACTION * is_textured.all(0).sum()  # 1 covers plain scenes
    return bool(has_static_blocks and np.mean(is_textured[0] != is_textured[1]) <= MAX_TEXTURE_MISMATCH)


def _extract_texture(image: Image) -> Map:
    grey = _resize_by_area(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32), THUMBNAIL_SIDE)
    return grey - cv2.GaussianBlur(grey, (0, 0), 2)


def _resize_by_area(array: np.ndarray, side: int) -> np.ndarray:
    return cv2.resize(array, (side, side), interpolation=cv2.INTER_AREA)


def _match_exposure(background: Image, image: Image) -> Image:
    """Maps each channel of `background` to the intensities of `image` with a gain and a gamma, as auto-exposure does.

    Both are fitted in log space, by least squares on the pixels with small residuals, which excludes moving pixels.
    The change of gamma is bounded by that of the gain, so that it cannot absorb a shadow on one bright surface.
    """
    current, reference = (LOG_LEVELS[x[::6, ::6].reshape(-1, 3)] for x in (image, background))
    is_clipped = ((current == reference) & np.isin(reference, LOG_LEVELS[[0, -1]])).all(axis=1)
    is_used = ~is_clipped | is_clipped.all()
    log_ratio, reference = (current - reference)[is_used], reference[is_used]
    slope, intercept = np.zeros(3), np.median(log_ratio, axis=0)  # gamma - 1, and the log gain
    max_slope = MAX_GAMMA_PER_LOG_GAIN * np.abs(intercept)
    for _ in range(EXPOSURE_ITERATIONS):
        residual = np.abs(log_ratio - slope * reference - intercept)
        compute_mean = partial(np.average, axis=0, weights=residual <= 2 * np.median(residual, axis=0))
        centred = reference - compute_mean(reference)
        slope = compute_mean(centred * log_ratio) / (compute_mean(centred**2) + MIN_LOG_VARIANCE)
        slope = slope.clip(-max_slope, max_slope)
        intercept = compute_mean(log_ratio - slope * reference)
    tone_curve = np.expm1((1 + slope) * LOG_LEVELS[:, None] + intercept).clip(0, 255)
    return cv2.LUT(background, tone_curve.round().astype(np.uint8)[:, None])
