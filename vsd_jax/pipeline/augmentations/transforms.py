"""Geometric and photometric augmentations, and synthetic motion for still images."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from vsd_jax.media.flow import flip_flow, warp_with_flow
from vsd_jax.media.resize import resize, resize_flow
from vsd_jax.media.types import Flow, Image, Mask

MIN_ZOOM_SIDE = 0.25  # the smallest side of a crop around a subject, as a fraction of the frame's


@dataclass(frozen=True)
class Augmentation:
    """The `augment.*` config keys."""

    flip_x: bool = False
    flip_y: bool = False
    shrink: float = 1.0  # labelled images are scaled by a factor between this and 1, and padded by reflection
    crop: float = 1.0  # each side of the crop is a fraction between this and 1 of the frame's
    zoom: float = 0.0  # the probability that a labelled example is cropped around its subject instead
    rotate: float = 0.0  # the maximum rotation of labelled images, in degrees
    colour: float = 0.0  # the strength of exposure, white balance, gamma and saturation jitter
    animate: bool = False  # whether still images become clips, with synthetic camera and foreground motion
    motionless: float = 0.0  # the probability that such a clip has no foreground motion
    cast: float = 0.0  # the probability of adding a synthetic shadow
    paste: float = 0.0  # the probability of pasting objects from `data.objects`, as non-shadow or as distractors
    degrade: float = 0.0  # the probability of blur, noise and JPEG compression
    blank: float = 0.0  # the probability of replacing an example by a featureless frame with an empty mask


class RandomTransform:
    """One random crop, flip and colour jitter, applied alike to all frames, masks and flow of an example."""

    def __init__(self, rng: Generator, augmentation: Augmentation, size: int) -> None:
        self.size = size
        sides = rng.uniform(augmentation.crop, 1, 2)
        starts = rng.uniform(0, 1 - sides)
        self.crop_box = np.column_stack([starts, starts + sides])  # [[top, bottom], [left, right]], on 0..1
        enabled = augmentation.flip_y, augmentation.flip_x
        self.flip_axes = [axis for axis, sample in enumerate(rng.random(2)) if enabled[axis] and sample < 0.5]
        self.tone_curve, self.saturation = None, 1.0
        if strength := augmentation.colour:
            exposure, gamma, saturation = np.exp(strength * rng.uniform(-1, 1, 3))
            white_balance = np.exp(strength / 4 * rng.uniform(-1, 1, 3))
            tones = exposure * white_balance * np.linspace(0, 1, 256)[:, None, None] ** gamma
            self.tone_curve, self.saturation = (255 * tones.clip(0, 1)).round().astype(np.uint8), saturation**2

    def zoom_to_subject(self, rng: Generator, mask: Mask) -> None:
        """Replaces the crop by the bounding box of `mask` with a random margin, as the refinement pass sees it."""
        left, top, width, height = cv2.boundingRect(mask >> 7)
        if width:
            extent = np.array([height, width]) / mask.shape
            centre = np.array([top, left]) / mask.shape + extent * rng.uniform(0.35, 0.65, 2)
            sides = extent * rng.uniform(1.2, 1.9, 2)
            sides = sides.clip(max(MIN_ZOOM_SIDE, min(sides.max(), 1) / 2.5), 1)
            starts = (centre - sides / 2).clip(0, 1 - sides)
            self.crop_box = np.column_stack([starts, starts + sides])

    def transform_mask(self, array: np.ndarray) -> np.ndarray:
        """Returns `array` cropped, resized to [size, size] and flipped."""
        array = resize(self._crop(array), (self.size, self.size))
        for axis in self.flip_axes:
            array = cv2.flip(array, axis)
        return array

    def transform_image(self, image: Image) -> Image:
        """Returns `image` after the geometric transform and the colour jitter."""
        image = self.transform_mask(image)
        if self.tone_curve is None:
            return image
        saturation_matrix = self.saturation * np.eye(3) + (1 - self.saturation) / 3
        return cv2.LUT(cv2.transform(image, saturation_matrix), self.tone_curve)

    def transform_flow(self, flow: Flow) -> Flow:
        """Returns `flow` after the geometric transform, with its vectors scaled and mirrored to match."""
        flow = resize_flow(self._crop(flow), (self.size, self.size))
        for axis in self.flip_axes:
            flow = flip_flow(flow, axis)
        return flow

    def _crop(self, array: np.ndarray) -> np.ndarray:
        (top, bottom), (left, right) = self.crop_box * np.array(array.shape[:2])[:, None]
        return array[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))]


def shrink_and_pad(array: np.ndarray, scale: float) -> np.ndarray:
    """Scales a square array and pads it by reflection, which gives multi-scale training one compiled shape."""
    scaled_size = round(len(array) * scale)
    padding = len(array) - scaled_size
    return cv2.copyMakeBorder(resize(array, (scaled_size,) * 2), 0, padding, 0, padding, cv2.BORDER_REFLECT_101)


def rotate_image(array: np.ndarray, degrees: float) -> np.ndarray:
    """Rotates a square array about its centre, and fills the corners by reflection."""
    if not degrees:
        return array
    matrix = cv2.getRotationMatrix2D(((len(array) - 1) / 2,) * 2, degrees, 1)
    return cv2.warpAffine(array, matrix, array.shape[:2], borderMode=cv2.BORDER_REFLECT_101)


def animate_image(
    rng: Generator, image: Image, mask: Mask, length: int, motionless_probability: float = 0
) -> tuple[list[Image], list[Mask]]:
    """Returns `length` frames and masks in which the camera and the foreground move along separate smooth fields."""
    size = len(image)
    foreground = cv2.blur(cv2.dilate(mask, np.ones((3, 3), np.uint8)), (5, 5))[..., None] / np.float32(255)
    if motionless_probability and rng.random() < motionless_probability:
        if rng.random() < 0.5:
            return [image] * length, [mask] * length
        foreground *= 0
    camera_velocity = sample_velocity(rng, size, 2, rng.uniform(0, 0.012))
    velocity = camera_velocity + foreground * sample_velocity(rng, size, 5, rng.uniform(0.001, 0.01))
    return _render_clip(image, velocity, length), _render_clip(mask, velocity, length)


def simulate_camera_pan(rng: Generator, image: Image, length: int) -> list[Image]:
    """Returns `length` frames in which only the camera moves."""
    return _render_clip(image, sample_velocity(rng, len(image), 2, 0.02), length)


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Returns a number between `low` and `high` whose logarithm is uniformly distributed."""
    return float(low * (high / low) ** rng.random())


def sample_velocity(rng: Generator, size: int, grid_size: int, speed: float) -> Flow:
    """Returns a smooth field [size, size, 2] in pixels per frame. `speed` is its scale, as a fraction of `size`."""
    grid = rng.normal(0, speed * size, 2) + rng.normal(0, speed * size / 2, (grid_size, grid_size, 2))
    return resize(grid.astype(np.float32), (size, size))


def _render_clip(array: np.ndarray, velocity: Flow, length: int) -> list[np.ndarray]:
    return [warp_with_flow(array, np.float32(time - (length - 1) / 2) * velocity) for time in range(length)]


def apply_corruptions(rng: Generator, augmentation: Augmentation, frames: list[Image]) -> tuple[list[Image], bool]:
    """Applies `blank` and `degrade`. Returns the frames, and whether they still show the labelled content."""
    if blanked := bool(augmentation.blank and rng.random() < augmentation.blank):
        frames = [_sample_blank_frame(rng, len(frames[0]))] * len(frames)
    if augmentation.degrade and rng.random() < augmentation.degrade:
        frames = _degrade_frames(rng, frames)
    return frames, not blanked


def _sample_blank_frame(rng: Generator, size: int) -> Image:
    """Returns a flat colour or a faint gradient, of any brightness."""
    colour = rng.uniform(0, 255) * rng.normal(1, rng.choice([0, 0.15]), 3)
    corners = colour + rng.normal(0, rng.choice([0, 10]), (2, 2, 1))
    return resize(corners.clip(0, 255).astype(np.uint8), (size, size))


def _degrade_frames(rng: Generator, frames: list[Image]) -> list[Image]:
    """Simulates a small sensor and a low bit rate: downsampling, blur, noise and JPEG compression."""
    side = round(len(frames[0]) * rng.uniform(0.45, 1))
    blur_sigma, noise_sigma, quality = rng.uniform(0.2, 0.9), rng.uniform(0, 6), int(rng.integers(25, 85))

    def degrade_frame(frame: Image) -> Image:
        small = cv2.GaussianBlur(resize(frame, (side, side)), (0, 0), blur_sigma)
        small = (small + noise_sigma * rng.standard_normal((side, side, 1), np.float32)).clip(0, 255).astype(np.uint8)
        _, encoded = cv2.imencode(".jpg", small[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
        return resize(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)), frame.shape[:2])

    return [degrade_frame(frame) for frame in frames]
