"""Distillation: a teacher model's predictions replace the masks of a data set."""

from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from vsd_jax.datasets.types import Dataset, Sequence
from vsd_jax.inference.model import Model, create_model
from vsd_jax.inference.types import FrameInput
from vsd_jax.media.mask_files import to_binary_mask
from vsd_jax.media.types import MASK_THRESHOLD, Mask

FRAME_STRIDE = 8  # consecutive video frames are too similar to be worth a teacher pass each


def label_with_teacher(datasets: list[Dataset], teacher: str) -> list[Dataset]:
    """Returns `datasets` with soft pseudo-labels in place of their masks. The model `teacher` predicts them."""
    model = create_model(teacher, keyframe_interval=1)

    def label_sequence(sequence: Sequence) -> Sequence:
        indices = range(len(sequence))[min(1, len(sequence) - 1) :: FRAME_STRIDE]
        if model.uses_background:
            return _label_moving_pixels(model, sequence, indices)
        return replace(sequence, masks={i: partial(_predict_mask, model, sequence, i) for i in indices}, ignore={})

    return [replace(dataset, sequences=tuple(map(label_sequence, dataset.sequences))) for dataset in datasets]


def _label_moving_pixels(model: Model, sequence: Sequence, indices: range) -> Sequence:
    """Labels the frames at `indices` with a fixed-camera model. Static pixels are ignored, as they may be in shade."""
    frames = islice(sequence.frames.read(0, len(sequence)), indices.start, None, indices.step)
    masks, ignore = {}, {}
    for index, prediction in zip(indices, model.predict_videos([map(FrameInput, frames)]), strict=True):
        shadow, objects = (prediction.to_uint8(prediction.frame.shape[:2], name) for name in ("prediction", "object"))
        masks[index], ignore[index] = shadow.copy, to_binary_mask(np.maximum(shadow, objects) <= MASK_THRESHOLD).copy
    return replace(sequence, masks=masks, ignore=ignore)


def _predict_mask(model: Model, sequence: Sequence, index: int) -> Mask:
    frames = sequence.frames.read(max(0, index - model.uses_flow), index + 1)
    *_, prediction = model.predict_videos([map(FrameInput, frames)])
    return prediction.to_uint8()
