"""Simulates a fixed camera: a frame with moving objects and shadows, and an imperfect estimate of its background."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from vsd_jax.media.flow import warp_with_flow
from vsd_jax.media.resize import resize
from vsd_jax.media.types import Image, Map, Mask
from vsd_jax.pipeline.augmentations import copy_paste
from vsd_jax.pipeline.augmentations.copy_paste import Composite, Light, ObjectSampler, PasteOptions
from vsd_jax.pipeline.augmentations.transforms import sample_log_uniform

CONTACT_LIGHT = Light(penumbra=(0.002, 0.008), ambient=(0.05, 0.3))
HARD_LIGHT = Light(penumbra=(0.002, 0.012), ambient=(0.1, 0.65))
SOFT_LIGHT = Light(penumbra=(0.005, 0.04), ambient=(0.55, 0.88), tint=(-0.04, 0.07))
FAINT_LIGHT = Light(penumbra=(0.01, 0.05), ambient=(0.82, 0.95), tint=(-0.02, 0.02))
LIGHTS = (HARD_LIGHT, CONTACT_LIGHT), (SOFT_LIGHT, SOFT_LIGHT), (FAINT_LIGHT, SOFT_LIGHT)  # (cast, under an object)
LIGHT_PROBABILITIES = 0.45, 0.25, 0.3
OBJECT_SCALES = 0.1, 1.2  # an object's longer side, as a fraction of the frame's
VEHICLE_PROBABILITY = 0.4  # a synthetic vehicle is an object's convex hull, with a deep shadow under it
TRUNCATION_PROBABILITY = 0.3  # otherwise, most regions that cross the frame's edge would be shadows


class Scene(NamedTuple):
    """A photograph, the same view without anything that moves in it, and the masks of what moves."""

    frame: Image
    background: Image
    shadow: Mask
    objects: Mask
    valid: Mask

    @classmethod
    def from_static_image(cls, image: Image) -> "Scene":
        empty = np.zeros(image.shape[:2], np.uint8)
        return cls(image, image, empty, empty, ~empty)

    @classmethod
    def from_salient_object(cls, image: Image, mask: Mask, texture: Image) -> "Scene":
        """Treats the object in `mask` as moving. The background is inpainted there, with the detail of `texture`."""
        small_size = len(image) // 6, len(image) // 6
        hole = cv2.dilate(resize(mask, small_size), np.ones((3, 3)))
        colours = resize(cv2.inpaint(resize(image, small_size), hole, 2, cv2.INPAINT_TELEA), mask.shape)
        filler = colours + (texture.astype(np.float32) - cv2.blur(texture, (9, 9))) / 2
        alpha = cv2.blur(cv2.dilate(mask, np.ones((3, 3))), (3, 3))[..., None] / np.float32(255)
        background = cv2.convertScaleAbs(image + alpha * (filler - image))
        return cls.from_static_image(image)._replace(background=background, objects=mask)


def render_example(rng: Generator, scene: Scene, sample_object: ObjectSampler) -> dict[str, np.ndarray]:
    """Adds moving shadows and objects to `scene`, and returns an example of the stream `FixedCameraFrames`."""
    light, contact_light = LIGHTS[rng.choice(len(LIGHTS), p=LIGHT_PROBABILITIES)]
    is_hard_light, size = light is HARD_LIGHT, len(scene.frame)
    composite = Composite.from_uint8(scene.frame, scene.shadow, scene.valid, scene.objects)
    if rng.random() < (0.25 if is_hard_light else 0.55):
        shape = copy_paste.sample_shadow_shape(rng, sample_object, size)
        composite = copy_paste.cast_shadow(rng, composite, shape, light)
    for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 4, 5])):
        image, mask = sample_object()
        is_vehicle, is_truncated = rng.random(2) < (VEHICLE_PROBABILITY, TRUNCATION_PROBABILITY)
        options = PasteOptions(
            light,
            contact_light,
            OBJECT_SCALES,
            keeps_patch=False,
            is_truncated=is_truncated,
            has_ground_clearance=is_vehicle,
        )
        mask = _fill_convex_hull(mask) if is_vehicle else mask
        composite = copy_paste.paste_object(rng, composite, image, mask, options)
    penumbra_gain = 1 if is_hard_light else 1.3  # so that more of a wide penumbra counts as shadow
    shadow, frame = np.minimum(penumbra_gain * composite.shadow, 1 - composite.objects), composite.image
    if is_hard_light:  # cameras compress dark tones, so a deep shadow is not a multiple of its background
        flattened = cv2.blur(frame, (9, 9)) + rng.uniform(-12, 6)
        frame = frame + (rng.uniform(0, 0.6) * cv2.erode(shadow, np.ones((5, 5))))[..., None] * (flattened - frame)
    camera = _Camera.sample(rng)
    frame = camera.record_image(rng, _change_illumination(rng, frame), noise_gain=1)
    background = _disturb_background(rng, scene.background, sample_object)
    background = camera.record_image(rng, background, noise_gain=rng.choice([0.25, 0.25, 1]))  # a median, or one frame

    # The single-image detector finds nearly all synthetic shadows, but misses faint real ones. Hiding shadows from it
    # stops the U-Net from relying on it.
    semantic_frame = frame
    if rng.random() < (0.1 if is_hard_light else 0.6):
        semantic_frame = np.where(composite.objects[..., None] > 0.5, frame, background)
    masks = {"shadow": shadow, "object": composite.objects, "valid": composite.valid}
    images = {"frames": frame, "backgrounds": background, "semantic_frames": semantic_frame}
    return images | {name: cv2.convertScaleAbs(mask, alpha=255) for name, mask in masks.items()}


class _Camera(NamedTuple):
    """The degradations that a frame and its background share."""

    haze: float  # the weight of a flat grey, which lowers the contrast
    blur_sigma: float
    noise_sigma: float
    jpeg_quality: int

    @classmethod
    def sample(cls, rng: Generator) -> "_Camera":
        haze = max(0, rng.uniform(-0.5, 0.35))
        return cls(haze, rng.uniform(0.3, 1.1), sample_log_uniform(rng, 0.5, 8), int(rng.integers(35, 98)))

    def record_image(self, rng: Generator, image: np.ndarray, noise_gain: float) -> Image:
        """Returns the float32 `image` after haze, blur, noise and JPEG compression."""
        noise = rng.standard_normal((*image.shape[:2], rng.choice([1, 3])), np.float32)
        image = image + np.float32(self.haze) * (140 - image)
        image = cv2.GaussianBlur(image, (0, 0), self.blur_sigma) + np.float32(noise_gain * self.noise_sigma) * noise
        quality = self.jpeg_quality if noise_gain == 1 else 95
        _, encoded = cv2.imencode(
            ".jpg", image.clip(0, 255).round().astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, quality]
        )
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))


def _fill_convex_hull(mask: Mask) -> Mask:
    """Fills the hull of the object's upper three quarters. The gaps between wheels or legs contain real shadow."""
    _, top, _, height = cv2.boundingRect(mask >> 7)
    points = cv2.findNonZero(mask[: top + 3 * height // 4] >> 7)
    return mask if points is None else cv2.fillConvexPoly(mask.copy(), cv2.convexHull(points), (255,))


def _change_illumination(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Multiplies `image` by a change of exposure and white balance, and by a smooth field."""
    strength = rng.choice([0.004, 0.01, 0.025])
    log_gain = strength * (
        rng.normal() + rng.normal(0, 0.4, 3) + 0.4 * _sample_smooth_field(rng, len(image), 3)[..., None]
    )
    return image * np.exp(log_gain).astype(np.float32)


def _disturb_background(rng: Generator, background: Image, sample_object: ObjectSampler) -> np.ndarray:
    """Returns `background` in float32, with camera shake, swaying foliage, and ghosts of objects that have left."""
    size, image = len(background), background.astype(np.float32)
    if rng.random() < 0.2:
        colours, alpha = copy_paste.position_object(rng, *sample_object())
        opacity = rng.uniform(0.1, 0.7) * (_sample_smooth_field(rng, size, 10) + 0.5).clip(0, 1)
        image += (alpha * opacity)[..., None] * (colours - image)
    flow = np.zeros((size, size, 2), np.float32)
    if rng.random() < 0.3:
        flow += rng.normal(0, 0.7, 2)
    if rng.random() < 0.5:
        foliage = (2 * _sample_smooth_field(rng, size, 4)).clip(0, 1)
        amplitude = rng.uniform(0.5, 2.5) * foliage
        flow += np.dstack([amplitude * _sample_smooth_field(rng, size, size // 8) for _ in range(2)])
        # Leaves also change brightness as they turn, so that change follows the local contrast.
        contrast = cv2.blur(np.abs(image - cv2.blur(image, (5, 5))), (5, 5))
        flicker = _sample_smooth_field(rng, size, size // 6) + 0.7 * _sample_smooth_field(rng, size, 8)
        image += contrast * (rng.uniform(0.3, 1.2) * foliage * flicker)[..., None]
    return warp_with_flow(image, flow)


def _sample_smooth_field(rng: Generator, size: int, grid_size: int) -> Map:
    """Returns standard normal noise on a coarse grid, interpolated to [size, size]."""
    return resize(rng.standard_normal((grid_size, grid_size), np.float32), (size, size))
