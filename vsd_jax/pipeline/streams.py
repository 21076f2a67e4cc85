"""Streams, the kinds of example that methods train on. Each builds a dict of arrays around one anchor frame."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.random import Generator

from vsd_jax.datasets.precomputed_flow import load_provided_flow, load_provided_motion
from vsd_jax.datasets.types import Sequence
from vsd_jax.media.flow import estimate_flow, estimate_motion
from vsd_jax.media.types import Flow, Image, Mask
from vsd_jax.pipeline.augmentations import transforms
from vsd_jax.pipeline.augmentations.copy_paste import apply_copy_paste, paste_distractors
from vsd_jax.pipeline.augmentations.fixed_camera import Scene, render_example
from vsd_jax.pipeline.augmentations.transforms import Augmentation, RandomTransform
from vsd_jax.pipeline.sampling import FrameCache, FrameSampler

Example = dict[str, np.ndarray]


class SampleContext(NamedTuple):
    """The anchor frame of one example, its randomness, and access to its transformed frames and masks."""

    sequence: Sequence
    anchor: int
    transform: RandomTransform
    rng: Generator
    batch_random: float  # uniform on 0..1, and the same for the whole batch
    cache: FrameCache
    augmentation: Augmentation
    objects: FrameSampler | None = None

    def get_frame(self, index: int) -> Image:
        """Returns frame `index` of the sequence, after the transform."""
        return self.transform.transform_image(self.cache.get_frame(self.sequence, index, self.anchor))

    def get_mask(self, index: int) -> Mask:
        """Returns the mask of frame `index`, after the transform."""
        return self.transform.transform_mask(self.cache.get_mask(self.sequence, index))

    def get_valid_mask(self, index: int) -> Mask:
        """Returns 255 where the frame's mask counts in the loss, and 0 where it is ignored."""
        if index not in self.sequence.ignore:
            return np.full((self.transform.size,) * 2, 255, np.uint8)
        return ~self.transform.transform_mask(self.cache.get_ignore_mask(self.sequence, index))

    def sample_object(self) -> tuple[Image, Mask]:
        """Returns a random frame and mask of the `Objects` stream, uncropped, with their own flip and colour jitter."""
        assert self.objects is not None
        sequence, anchor = self.objects[int(self.rng.integers(len(self.objects)))]
        transform = RandomTransform(self.rng, replace(self.augmentation, crop=1), self.transform.size)
        context = self._replace(sequence=sequence, anchor=anchor, transform=transform)
        return context.get_frame(anchor), context.get_mask(anchor)


@dataclass(frozen=True)
class Stream:
    """The base class of streams."""

    keys: tuple[str, ...]  # the `data.*` keys that it reads
    repeat: int = 1  # a batch has `repeat * batch_size` of its examples
    alternate_datasets: bool = False  # whether the data sets alternate from step to step

    labelled: ClassVar[bool] = True
    requirement: ClassVar[str] = "masks"  # what a data set must have to give any example, for error messages
    radius: ClassVar[int] = 0  # the largest distance in frames between the anchor and a frame that an example reads

    def get_anchors(self, sequence: Sequence) -> Iterable[int]:
        """Returns the indices of the frames that can be anchors."""
        return sorted(sequence.masks)

    def count_examples(self, sequence: Sequence) -> int:
        """Returns the number of examples that `sequence` adds to an epoch."""
        return len(list(self.get_anchors(sequence)))

    def build_example(self, context: SampleContext) -> Example:
        """Returns the augmented example at the context's anchor."""
        raise NotImplementedError


@dataclass(frozen=True)
class Stills(Stream):
    """A labelled frame, in uint8: "frames" [H, W, 3], "masks" [H, W], and the valid mask "known" [H, W]."""

    def build_example(self, context: SampleContext) -> Example:
        rng, augmentation, index = context.rng, context.augmentation, context.anchor
        degrees, scale = augmentation.rotate * rng.uniform(-1, 1), 1 - context.batch_random * (1 - augmentation.shrink)
        arrays = context.get_frame(index), context.get_mask(index), context.get_valid_mask(index)
        frame, mask, valid = (transforms.shrink_and_pad(transforms.rotate_image(x, degrees), scale) for x in arrays)
        if context.objects is not None:
            frame, mask, valid = apply_copy_paste(
                rng, (frame, mask, valid), context.sample_object, augmentation.cast, augmentation.paste
            )
        (frame,), has_content = transforms.apply_corruptions(rng, augmentation, [frame])
        return {"frames": frame, "masks": mask * has_content, "known": valid}


@dataclass(frozen=True)
class Objects(Stream):
    """The source of objects for `augment.cast` and `augment.paste`. It adds no entry to a batch."""

    labelled: ClassVar[bool] = False  # its masks are not targets


@dataclass(frozen=True)
class Unlabelled(Stream):
    """Any frame: "frames" [H, W, 3]."""

    labelled: ClassVar[bool] = False
    requirement: ClassVar[str] = "frames"

    def get_anchors(self, sequence: Sequence) -> Iterable[int]:
        return range(self.radius, len(sequence) - self.radius)

    def build_example(self, context: SampleContext) -> Example:
        return {"frames": context.get_frame(context.anchor)}


@dataclass(frozen=True)
class FixedCameraFrames(Unlabelled):
    """A composite that imitates a frame from a fixed camera, in uint8.

    It has "frames", "backgrounds" and "semantic_frames" [H, W, 3], and the masks "shadow", "object" and "valid" [H, W].
    """

    def build_example(self, context: SampleContext) -> Example:
        sequence, index, uniform_sample = context.sequence, context.anchor, context.rng.random()
        scene = Scene.from_static_image(context.get_frame(index))
        if uniform_sample < 0.2:  # a real object in its own surroundings, which moves
            scene = Scene.from_salient_object(*context.sample_object(), texture=scene.frame)
        elif uniform_sample < 0.35:  # or which is static
            scene = Scene.from_static_image(context.sample_object()[0])
        elif uniform_sample < 0.75 and index in sequence.backgrounds:  # a real shadow, which moves
            background = context.transform.transform_image(context.cache.get_background(sequence, index))
            scene = scene._replace(background=background, shadow=context.get_mask(index))
            scene = scene._replace(valid=context.get_valid_mask(index))
        return render_example(context.rng, scene, context.sample_object)


@dataclass(frozen=True)
class Triples(Unlabelled):
    """Frames t - gap, t and t + gap as "frames" [3, H, W, 3], with the "backward" and "forward" flow from frame t."""

    gap: int = 1
    animate: bool = False  # whether still images are used too, with synthetic camera motion

    @property
    def requirement(self) -> str:  # type: ignore[override]
        return f"video of at least {2 * self.gap + 1} frames"

    @property
    def radius(self) -> int:  # type: ignore[override]
        return self.gap

    def get_anchors(self, sequence: Sequence) -> Iterable[int]:
        return [0] if self.animate and len(sequence) == 1 else super().get_anchors(sequence)

    def build_example(self, context: SampleContext) -> Example:
        indices = previous, anchor, following = context.anchor - self.gap, context.anchor, context.anchor + self.gap
        if len(context.sequence) == 1:
            images = transforms.simulate_camera_pan(context.rng, context.get_frame(anchor), 3)
        else:
            images = [context.get_frame(index) for index in indices]

        def get_flow(index: int, image: Image) -> Flow:
            flow = load_provided_flow(context.sequence, anchor, index)
            return estimate_flow(images[1], image) if flow is None else context.transform.transform_flow(flow)

        backward, forward = get_flow(previous, images[0]), get_flow(following, images[2])
        return {"frames": np.stack(images), "backward": backward, "forward": forward}


@dataclass(frozen=True)
class Clips(Stream):
    """`length` consecutive frames around a labelled one: "frames", "flow", "masks" and "known", each [T, H, W, ...].

    The booleans "labelled" [T] mark the frames that have a mask, and "present" [T] those that are not padding.
    """

    length: int = 1

    @property
    def radius(self) -> int:  # type: ignore[override]
        return self.length

    def count_examples(self, sequence: Sequence) -> int:
        return math.ceil(len(sequence) / self.length) if sequence.masks else 0

    def build_example(self, context: SampleContext) -> Example:
        sequence, rng, augmentation = context.sequence, context.rng, context.augmentation
        indices, frames, masks = self._read_clip(context)
        corrupted, has_content = transforms.apply_corruptions(rng, augmentation, list(frames.values()))
        frames = dict(zip(frames, corrupted, strict=True))
        has_distractors = has_content and context.objects is not None and rng.random() < augmentation.paste
        clip = []
        for index in indices:
            frame, mask = frames[index], masks.get(index, np.zeros_like(frames[index][..., 0]))
            if (precomputed := load_provided_motion(sequence, index)) is None:
                flow = estimate_motion(frame, frames.get(index - 1), frames.get(index + 1))
            else:
                flow = context.transform.transform_flow(precomputed)
            if has_distractors:
                frame, mask, flow = paste_distractors(rng, frame, mask, flow, context.sample_object)
            valid, labelled = context.get_valid_mask(min(index, len(sequence) - 1)), np.array(index in masks)
            mask = mask * has_content
            clip.append({"frames": frame, "flow": flow, "masks": mask, "known": valid, "labelled": labelled})
        clip += [clip[-1] | {"labelled": np.array(False)}] * (self.length - len(clip))  # pads a short video
        return stack_examples(clip) | {"present": np.arange(self.length) < len(indices)}

    def _read_clip(self, context: SampleContext) -> tuple[range, dict[int, Image], dict[int, Mask]]:
        """Returns the clip's frame indices, its frames with the neighbour that flow needs, and its masks."""
        rng, frame_count = context.rng, len(context.sequence)
        if frame_count == 1 and context.augmentation.animate:
            images, masks = transforms.animate_image(
                rng, context.get_frame(0), context.get_mask(0), self.length + 1, context.augmentation.motionless
            )
            return range(1, self.length + 1), dict(enumerate(images)), dict(enumerate(masks))
        start = max(0, min(context.anchor - int(rng.integers(self.length)), frame_count - self.length))
        indices = range(start, min(start + self.length, frame_count))
        frames = {i: context.get_frame(i) for i in range(max(0, start - 1), min(max(indices.stop, 2), frame_count))}
        return indices, frames, {i: context.get_mask(i) for i in indices if i in context.sequence.masks}


def stack_examples(examples: list[Example]) -> Example:
    """Stacks each array of the examples along a new first axis."""
    return {name: np.stack([example[name] for example in examples]) for name in examples[0]}
