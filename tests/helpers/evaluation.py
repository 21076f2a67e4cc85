"""In-memory datasets, a stub model and reference scores for the scoring and evaluation tests."""

import json

import cv2
import numpy as np

from tests.helpers import paths
from vsd_jax.datasets.types import Dataset, Sequence
from vsd_jax.inference.types import FramePrediction
from vsd_jax.media.resize import resize
from vsd_jax.scoring.scorer import GroundTruth, Scorer

REFERENCE_DIRECTORY = paths.REFERENCE / "scores"
EMPTY_MASK, FULL_MASK = np.zeros((4, 4), np.uint8), np.full((4, 4), 255, np.uint8)
HALF_MASK = np.concatenate([FULL_MASK[:2], EMPTY_MASK[2:]])


class ListFrames(list):
    """Frames held in memory, named 000, 001 and so on."""

    def get_name(self, index):
        return f"{index:03}"

    def read(self, start, stop):
        return iter(self[start:stop])


class RedChannelModel:
    """A stub `Model` that predicts each frame's red channel at half resolution, or the mask in oracle mode.

    With `branches`, it also returns an empty spatial map, a temporal map equal to the prediction, and flow.
    """

    uses_flow, online = False, 0

    def __init__(self, branches=False):
        self.branches, self.video_lengths = branches, []

    def predict_videos(self, videos):
        for video in videos:
            self.video_lengths.append(0)
            for image, _, mask, *_ in video:
                self.video_lengths[-1] += 1
                size = image.shape[0] // 2, image.shape[1] // 2
                red = resize(image[..., 0] if mask is None else mask, size) / np.float32(255)
                maps = {"prediction": red}
                if self.branches:
                    maps |= {"spatial": 0 * red, "temporal": red, "flow": np.ones((*size, 2), np.float32)}
                yield FramePrediction(resize(image, size), maps, image.shape[:2])


def make_red_square_video(name="video", length=5, labelled=None, inverted=()):
    """Returns a sequence of a red square on a panning texture, with masks at twice the frames' resolution.

    `labelled` has the indices of the frames with a mask (default: all), and `inverted` those whose mask is inverted.
    """
    scene = cv2.blur(np.random.default_rng(0).integers(256, size=(64, 96 + 2 * length, 3), dtype=np.uint8), (5, 5))
    scene[..., 0] = 0
    scene[16:48, 40:72, 0] = 255
    frames = ListFrames(scene[:, 2 * index : 2 * index + 96].copy() for index in range(length))
    masks = [frame[..., 0].repeat(2, 0).repeat(2, 1) ^ 255 * (index in inverted) for index, frame in enumerate(frames)]
    return Sequence(name, name, frames, {i: masks[i].copy for i in (range(length) if labelled is None else labelled)})


def make_dataset(*sequences, protocol="stict"):
    return Dataset("toy:test", sequences, protocol)


def load_reference_scores(protocol):
    """Returns the scores that the protocol's official implementation gives for the maps in REFERENCE_DIRECTORY."""
    files = (REFERENCE_DIRECTORY / name for name in ("expected.json", "expected_more.json"))
    return {key: value for file in files for key, value in json.loads(file.read_text()).get(protocol, {}).items()}


def score_videos(protocol, *videos, **sequence_fields):
    """Scores videos given as lists of (prediction, ground truth) or (prediction, ground truth, ignore mask)."""
    sequences = [
        Sequence(
            f"video{video_index}",
            "",
            frames,
            masks={index: frame[1].copy for index, frame in enumerate(frames)},
            ignore={index: frame[2].copy for index, frame in enumerate(frames) if len(frame) == 3},
            **sequence_fields,
        )
        for video_index, frames in enumerate(videos)
    ]
    scorer = Scorer(Dataset("set", tuple(sequences), protocol))
    for sequence in sequences:
        for index in scorer.get_scored_indices(sequence):
            scorer.add_frame(sequence.frames[index][0], GroundTruth.load(sequence, index))
        scorer.end_sequence(sequence)
    return scorer.compute_scores()


def load_reference_videos():
    """Returns the (prediction, ground truth) pairs of each video in REFERENCE_DIRECTORY."""
    return [
        [
            tuple(
                cv2.imread(REFERENCE_DIRECTORY / side / video.name / path.name, 0) for side in ("predictions", "truth")
            )
            for path in sorted(video.iterdir())
        ]
        for video in sorted((REFERENCE_DIRECTORY / "truth").iterdir())
    ]
