"""Predicts selected frames of a video without processing the whole video."""

from typing import NamedTuple

from vsd_jax.datasets.types import Dataset, Sequence, slice_sequence
from vsd_jax.errors import InputError
from vsd_jax.inference.model import Model
from vsd_jax.inference.types import FramePrediction, read_frame_inputs
from vsd_jax.scoring.scorer import get_frame_name
from vsd_jax.utils.sampling import sample_evenly

WARMUP_FRAMES = 2  # the preceding frames that temporal smoothing reads


class FrameRef(NamedTuple):
    """A reference to one frame of a dataset."""

    sequence: Sequence
    frame_index: int

    @property
    def name(self) -> str:
        return get_frame_name(*self)

    def get_clip(self, before: int, after: int) -> tuple[Sequence, int]:
        """Returns a clip with up to `before` and `after` neighbouring frames, and this frame's index in the clip.

        If `before` is positive, a video's first frame also gets the next frame, which its flow needs.
        """
        start = max(0, self.frame_index - before)
        stop = min(len(self.sequence), max(self.frame_index + after, min(before, 1)) + 1)
        return slice_sequence(self.sequence, range(start, stop)), self.frame_index - start

    def to_sequence(self) -> Sequence:
        """Returns a sequence of this frame only."""
        return self.get_clip(0, 0)[0]


def predict_frame(model: Model, frame_ref: FrameRef) -> FramePrediction:
    """Returns the prediction for one frame, computed with the neighbouring frames that `model` reads."""
    if model.runtime.traits.uses_background:
        raise InputError("This command predicts single frames, and the model needs a whole video. Use `shadow`.")
    context = model.runtime.traits.context
    clip, index = frame_ref.get_clip(max(context, model.uses_flow, WARMUP_FRAMES * model.steady), context)
    return list(model.predict_videos([read_frame_inputs(clip, flow=model.uses_flow)]))[index]


def sample_frames_evenly(dataset: Dataset, count: int) -> list[FrameRef]:
    """Returns up to `count` evenly spaced frames of `dataset`."""
    frame_refs = [FrameRef(sequence, index) for sequence in dataset.sequences for index in range(len(sequence))]
    return sample_evenly(frame_refs, count)
