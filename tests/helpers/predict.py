"""A stub model and file readers for the tests of `vsd predict`."""

from collections import deque

import numpy as np
import PIL.Image

from tests.helpers.videos import (
    list_packet_spans,
)
from vsd_jax.cli import main
from vsd_jax.inference.types import FramePrediction


class RedChannelModel:
    """Predicts the red channel as the probability, with a latency of several frames like a real model."""

    uses_background = False

    def __init__(self):
        self.loads, self.video_lengths, self.channel_counts = [], [], set()

    def load(self, name, *, online=0, **options):
        self.loads.append((name, online))
        return self

    def predict_videos(self, videos):
        pending = deque()
        for video in videos:
            self.video_lengths.append(0)
            for image, *_ in video:
                self.video_lengths[-1] += 1
                self.channel_counts.add(image.shape[2])
                pending.append(FramePrediction(image, {"prediction": image[..., 0] / np.float32(255)}, image.shape[:2]))
                if len(pending) > 5:
                    yield pending.popleft()
        yield from pending


def run_predict(command):
    return main(["predict", *command.split()])


def read_png(path):
    return np.asarray(PIL.Image.open(path))


def read_tree(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def corrupt_packet(path):
    offset, length = list_packet_spans(path)[24]
    data = bytearray(path.read_bytes())
    data[offset : offset + length] = bytes(length)
    path.write_bytes(data)
