"""Copy-paste augmentation.

For shadows (`apply_copy_paste`), synthetic shadows are positives and pasted objects are negatives. For video saliency
(`paste_distractors`), pasted objects are salient only if they move.
"""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from vsd_jax.media.types import Flow, Image, Map, Mask
from vsd_jax.pipeline.augmentations.transforms import sample_log_uniform, sample_velocity

ObjectSampler = Callable[[], tuple[Image, Mask]]  # returns a random image and its object mask, at the training size
OBJECT_WEIGHT = 5  # in the valid mask, relative to other pixels: pasted objects are small, and are the hard negatives
MAX_STATIC_SPEED, MIN_MOVING_SPEED = 0.001, 0.0025  # relative to the background, in frame sides per frame
MOVING_PROBABILITY = 0.2  # some pasted objects are salient, so that pasting artefacts do not predict the label
ZERO_FLOW_PROBABILITY = 0.3  # the example becomes a still image, in which every object is salient


class Light(NamedTuple):
    """The ranges from which a synthetic shadow's appearance is sampled."""

    penumbra: tuple[float, float]  # the standard deviation of the blur, as a fraction of the image's side
    ambient: tuple[float, float]  # the fraction of the brightness that remains in the shadow
    tint: tuple[float, float] = (-0.03, 0.2)  # the relative gain of blue, and loss of red


SUNLIGHT = Light(penumbra=(0.0015, 0.015), ambient=(0.2, 0.7))
DIFFUSE_LIGHT = Light(penumbra=(0.005, 0.05), ambient=(0.45, 0.82))
OCCLUDED_LIGHT = Light(penumbra=(0.0015, 0.006), ambient=(0.08, 0.45))  # underneath an object


class PasteOptions(NamedTuple):
    """How `paste_object` places an object and shades its surroundings."""

    light: Light = SUNLIGHT  # of a long shadow or a drop shadow
    contact_light: Light = OCCLUDED_LIGHT
    scales: tuple[float, float] = (0.07, 0.7)  # the range of the object's longer side, as a fraction of the image's
    keeps_patch: bool = True  # if False, the object always gets a shadow instead of a patch of its background
    is_truncated: bool = False  # whether an edge of the image cuts the object
    has_ground_clearance: bool = False  # whether a deep shadow lies under the object, as under a vehicle


class Composite(NamedTuple):
    """An example under construction, in float32: the image on 0..255, and its masks on 0..1."""

    image: np.ndarray
    shadow: Map
    valid: Map
    objects: Map  # the pasted objects

    @classmethod
    def from_uint8(cls, image: Image, *masks: Mask) -> "Composite":
        return cls(image.astype(np.float32), *(mask / np.float32(255) for mask in masks))


def apply_copy_paste(
    rng: Generator,
    example: tuple[Image, Mask, Mask],
    sample_object: ObjectSampler,
    shadow_probability: float,
    paste_probability: float,
) -> tuple[Image, Mask, Mask]:
    """Adds a synthetic shadow and one to five objects, each with its probability, to (image, mask, valid mask)."""
    composite = Composite.from_uint8(*example, np.zeros_like(example[1]))
    if rng.random() < shadow_probability:
        light = SUNLIGHT if rng.random() < 0.65 else DIFFUSE_LIGHT
        composite = cast_shadow(rng, composite, sample_shadow_shape(rng, sample_object, len(example[0])), light)
    for _ in range(rng.integers(1, 6) if rng.random() < paste_probability else 0):
        composite = paste_object(rng, composite, *sample_object(), PasteOptions())
    weights = 1 + (OBJECT_WEIGHT - 1) * composite.objects
    layers = composite.shadow, composite.valid * weights / weights.max()
    mask, valid = (cv2.convertScaleAbs(layer, alpha=255) for layer in layers)
    return cv2.convertScaleAbs(composite.image), mask, valid


def cast_shadow(rng: Generator, composite: Composite, shape: Map, light: Light) -> Composite:
    """Darkens the lit pixels inside `shape`, with a random penumbra and the blue tint of skylight."""
    shape = cv2.GaussianBlur(shape, (0, 0), len(shape) * sample_log_uniform(rng, *light.penumbra))
    ambient = rng.uniform(*light.ambient) * (1 + rng.uniform(*light.tint) * np.array([-1, 0, 1]))
    image = composite.image * (1 - (shape * (1 - composite.shadow))[..., None] * (1 - ambient).astype(np.float32))
    return composite._replace(image=image, shadow=np.maximum(composite.shadow, shape))


def paste_object(rng: Generator, composite: Composite, source: Image, mask: Mask, options: PasteOptions) -> Composite:
    """Pastes the object of `source`, often darkened, and usually with a synthetic shadow or a patch of its background.

    The patch may contain unlabelled shadows, so it is removed from the valid mask.
    """
    size, (x, y, width, height) = len(source), cv2.boundingRect(mask >> 7)
    if min(width, height) < size / 16:
        return composite
    scale = min(1.5, size * sample_log_uniform(rng, *options.scales) / max(width, height))
    source_anchor, target_anchor = np.array([x + width / 2, y + height]), size * rng.uniform((0.1, 0.2), (0.9, 1.05))
    extent = scale * np.array([width, height])
    if options.is_truncated:
        axis = rng.integers(2)
        centre = size * rng.integers(2) + extent[axis] * rng.uniform(-0.35, 0.35)
        target_anchor[axis] = centre + axis * extent[axis] / 2  # the anchor is the middle of the bottom edge

    def warp_layer(layer: np.ndarray, matrix_2x2: np.ndarray, offset: np.ndarray | float = 0) -> np.ndarray:
        matrix = np.column_stack([matrix_2x2, target_anchor + offset - matrix_2x2 @ source_anchor])
        return cv2.warpAffine(layer, matrix, (size, size))

    scaling, silhouette = scale * np.eye(2), mask / np.float32(255)
    alpha = object_alpha = cv2.erode(warp_layer(silhouette, scaling), np.ones((2, 2)))
    colours = source.astype(np.float32)
    if options.has_ground_clearance:
        offset = extent * rng.uniform((-0.05, 0.04), (0.05, 0.18))
        footprint = warp_layer(silhouette, scale * np.diag([rng.uniform(0.9, 1.1), 0.6]), offset)
        composite = cast_shadow(rng, composite, footprint, OCCLUDED_LIGHT._replace(penumbra=(0.003, 0.012)))
    if (uniform_sample := rng.random() * (1 if options.keeps_patch else 0.6)) < 0.2:  # a long shadow from a low sun
        shear = np.array([[1, rng.uniform(-1.5, 1.5)], [0, rng.choice([-1, 1]) * rng.uniform(0.2, 0.8)]])
        composite = cast_shadow(rng, composite, warp_layer(silhouette, scale * shear), options.light)
    elif uniform_sample < 0.45:  # a contact shadow, in which the object's underside is dark too
        offset = extent * rng.uniform((-0.15, 0), (0.15, 0.2))
        footprint = warp_layer(silhouette, scale * np.diag(rng.uniform((1, 0.3), (1.2, 0.6))), offset)
        composite = cast_shadow(rng, composite, footprint, options.contact_light)
        brightness = np.interp(np.arange(size), y + height * np.array([0.45, 0.85]), (1, rng.uniform(0.15, 0.7)))
        colours *= brightness[:, None, None]
    elif uniform_sample < 0.6:  # a drop shadow, as seen from above
        offset = scale * min(width, height) * rng.uniform((-0.35, -0.05), (0.35, 0.25))
        composite = cast_shadow(rng, composite, warp_layer(silhouette, scaling, offset), options.light)
    elif uniform_sample < 0.9:  # the object with a patch of its background
        box = np.zeros_like(silhouette)
        box[max(y - height // 8, 0) : y + height * 9 // 8, max(x - width // 8, 0) : x + width * 9 // 8] = 1
        alpha = warp_layer(box, scaling)
    if rng.random() < 0.5:
        grey = cv2.cvtColor(colours, cv2.COLOR_RGB2GRAY)[..., None]
        colours = (grey + rng.uniform(0.1, 1) * (colours - grey)) * rng.uniform(0.25, 0.8)
    antialiased = cv2.GaussianBlur(colours, (0, 0), 0.35 / scale)
    image = composite.image + alpha[..., None] * (warp_layer(antialiased, scaling) - composite.image)
    valid = np.maximum(composite.valid * (1 - alpha), object_alpha)
    objects = composite.objects * (1 - alpha) + object_alpha
    return Composite(image, composite.shadow * (1 - alpha), valid, objects)


def sample_shadow_shape(rng: Generator, sample_object: ObjectSampler, size: int) -> Map:
    """Returns the shadow of an occluder outside the frame: an object's silhouette, a polygon, a wall, or foliage."""
    if (uniform_sample := rng.random()) < 0.35:
        matrix: np.ndarray = cv2.getRotationMatrix2D((size / 2, size / 2), rng.uniform(0, 360), rng.uniform(0.5, 2))
        matrix[1] *= rng.uniform(0.4, 1)
        matrix[:, 2] += size * rng.uniform((-0.3, 0.1), (0.3, 0.5))
        return cv2.warpAffine(sample_object()[1] / np.float32(255), matrix, (size, size))
    if uniform_sample < 0.65:
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(3, 8)))
        vertices = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(0.2, 1.1, 2)
        vertices = size * (vertices + rng.uniform((0, 0.5), (1, 1.1)))
        return cv2.fillPoly(np.zeros((size, size), np.float32), [vertices.astype(np.int32)], (1,))
    if uniform_sample < 0.85:
        angle, (rows, columns) = rng.uniform(0, 2 * np.pi), np.indices((size, size)) / size - 0.5
        return (np.cos(angle) * columns + np.sin(angle) * rows > rng.uniform(-0.3, 0.35)).astype(np.float32)
    octaves = [rng.normal(0, cells**-0.6, (2 * cells, cells)).astype(np.float32) for cells in (2, 6, 20)]
    noise = np.sum([cv2.resize(octave, (size, size), interpolation=cv2.INTER_CUBIC) for octave in octaves], axis=0)
    return (noise + np.linspace(-1.5, 0.6, size)[:, None] > rng.uniform(-0.3, 0.5)).astype(np.float32)


def paste_distractors(
    rng: Generator, frame: Image, mask: Mask, flow: Flow, sample_object: ObjectSampler
) -> tuple[Image, Mask, Flow]:
    """Pastes up to six objects behind the subject. A static subject becomes background, and a pasted object moves."""
    speed, size = compute_relative_speed(mask, flow), len(frame)
    if is_still_image := rng.random() < ZERO_FLOW_PROBABILITY:
        speed, flow = MIN_MOVING_SPEED, np.zeros_like(flow)
    if MAX_STATIC_SPEED < speed < MIN_MOVING_SPEED:
        return frame, mask, flow
    image, target = frame.astype(np.float32), mask / np.float32(255) * (speed >= MIN_MOVING_SPEED)
    for _ in range(rng.integers(1, 7)):
        colours, alpha = position_object(rng, *sample_object())
        is_moving = not target.any() or rng.random() < MOVING_PROBABILITY
        alpha *= 1 - target
        image += alpha[..., None] * (colours - image)
        if is_still_image or is_moving:
            target = target + alpha
        if is_moving and not is_still_image:
            support = cv2.GaussianBlur(cv2.dilate(alpha, np.ones((5, 5))), (0, 0), size / 100)
            flow = flow + support[..., None] * sample_velocity(rng, size, 5, rng.uniform(0.004, 0.02))
    return cv2.convertScaleAbs(image), cv2.convertScaleAbs(target, alpha=255), flow


def compute_relative_speed(mask: Mask, flow: Flow) -> float:
    """Returns the foreground's mean speed in frame sides per frame, after subtracting affine camera motion."""
    foreground, vectors = mask[::4, ::4].ravel() >= 128, flow[::4, ::4].reshape(-1, 2)
    if foreground.all() or not foreground.any():
        return 0
    coordinates = np.column_stack([*np.indices(mask[::4, ::4].shape).reshape(2, -1), np.ones(foreground.size)])
    camera_motion = np.linalg.lstsq(coordinates[~foreground], vectors[~foreground])[0]
    residual = vectors[foreground] - coordinates[foreground] @ camera_motion
    return float(np.linalg.norm(residual, axis=1).mean() / len(mask))


def position_object(rng: Generator, source: Image, mask: Mask) -> tuple[np.ndarray, Map]:
    """Returns the colours and the alpha of the object in `source`, at a random scale and position."""
    size, (x, y, width, height) = len(source), cv2.boundingRect(mask >> 7)
    scale = min(1.5, size * rng.uniform(0.2, 0.7) / max(width, height, 1))
    offset = size * rng.uniform((0, 0.25), (1, 0.75)) - scale * np.array([x + width / 2, y + height / 2])
    layers = cv2.GaussianBlur(source, (0, 0), 0.35 / scale), mask / np.float32(255)
    colours, alpha = (cv2.warpAffine(x, np.column_stack([scale * np.eye(2), offset]), (size, size)) for x in layers)
    return colours, alpha
