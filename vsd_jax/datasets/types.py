"""The types that all data sources share: frames, sequences and data sets."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from vsd_jax.media.images import ImageFrames
from vsd_jax.media.types import Flow, Image, Mask
from vsd_jax.media.video import VideoFrames

MASK_FIELDS = "masks", "ignore", "unmarked"
FLOW_STEPS = {"forward_flow": 1, "backward_flow": -1}  # target frame index minus source frame index, by field


class Frames(Protocol):
    """Ordered frames that are decoded on demand. Implementations are thread-safe."""

    @property
    def block_size(self) -> int:
        """The number of consecutive frames that it is efficient to decode together; 1 if seeking costs nothing."""

    def __len__(self) -> int: ...

    def get_name(self, index: int) -> str:
        """Returns the frame's file stem, or its six-digit index in a video file."""

    def read(self, start: int, stop: int) -> Iterator[Image]:
        """Yields the frames `start` to `stop - 1`."""


@dataclass(frozen=True, slots=True)
class FileLoader:
    """A function that loads a mask or a flow field, with the path of the file that it reads."""

    path: str
    load: Callable[[], Any]

    def __call__(self) -> Any:
        return self.load()


@dataclass(frozen=True, eq=False)
class Sequence:
    """A video, or an image as a video of one frame. Each mapping holds a loader function by frame index."""

    name: str
    origin: str  # identifies the frames independently of the spec, usually by their resolved path
    frames: Frames
    masks: Mapping[int, Callable[[], Mask]] = field(default_factory=dict)
    ignore: Mapping[int, Callable[[], Mask]] = field(default_factory=dict)  # non-zero where pixels are not scored
    forward_flow: Mapping[int, Callable[[], Flow]] = field(default_factory=dict)  # from frame i to i + 1, on i's grid
    backward_flow: Mapping[int, Callable[[], Flow]] = field(default_factory=dict)  # from frame i to i - 1, on i's grid
    ignored_is_background: bool = False  # VISAD's rule: ignored pixels are background in prediction and ground truth
    unmarked: Mapping[int, Callable[[], Mask]] = field(default_factory=dict)  # the part of `ignore` outside scribbles
    backgrounds: Mapping[int, Callable[[], Image]] = field(default_factory=dict)  # the same view, free of shadows

    def __len__(self) -> int:
        return len(self.frames)

    def list_frame_files(self) -> list[str]:
        """Returns the image files or the video file. A slice lists those of its parent; other sources have none."""
        frames = self.frames
        while isinstance(frames, FrameSlice):
            frames = frames.parent
        if isinstance(frames, VideoFrames):
            return [os.fspath(frames.path)]
        return [os.fspath(path) for path in frames.paths] if isinstance(frames, ImageFrames) else []

    def list_label_files(self, *fields: str) -> list[str]:
        """Returns the source file of each loader in `fields`, such as "masks", that has one."""
        loaders = (loader for name in fields for loader in getattr(self, name).values())
        return [loader.path for loader in loaders if isinstance(loader, FileLoader) and loader.path]


@dataclass(frozen=True, eq=False)
class Dataset:
    """One split of a data set, or an entire data set that has no splits."""

    name: str  # a short name for tables and directories, such as "DAVIS:val"
    sequences: tuple[Sequence, ...]
    protocol: str  # the default scoring protocol of its layout
    split: str | None = None


class LabelOptions(NamedTuple):
    """How to interpret a data set's labels."""

    classes: tuple[str, ...] = ()  # the foreground, as class names, indices or colours
    unannotated: str | None = None  # "negative" or "skip": how to read a listed image that has no annotation
    first_frame: int | None = None  # the number that label names give to a video file's first frame
    corrections: bool = False  # whether the labels only correct a model's masks
    mask_values: tuple[int | str, ...] = ()  # `classes` as the pixel values of mask files
    root: str = ""  # the data set's path, which bounds the search for class names


class ScanResult(NamedTuple):
    """The sequences found in a directory listing, and a message for each invalid file."""

    sequences: tuple[Sequence, ...] = ()
    problems: tuple[str, ...] = ()
    flat_frames: Mapping[str, tuple[str, int]] = {}  # (video name, frame index) by stem, for videos in flat directories

    def add_problems(self, problems: Iterable[str]) -> "ScanResult":
        return self._replace(problems=(*self.problems, *problems))


@dataclass(frozen=True)
class FrameSlice:
    """A contiguous range of the frames in `parent`."""

    parent: Frames
    span: range

    @property
    def block_size(self) -> int:
        return self.parent.block_size

    def __len__(self) -> int:
        return len(self.span)

    def get_name(self, index: int) -> str:
        return self.parent.get_name(self.span[index])

    def read(self, start: int, stop: int) -> Iterator[Image]:
        return self.parent.read(self.span[start:stop].start, self.span[start:stop].stop)


def slice_sequence(sequence: Sequence, span: range) -> Sequence:
    """Returns the frames in `span` with their labels, indexed from 0."""
    if len(span) == len(sequence):
        return sequence
    origin = f"{sequence.origin}[{span.start}:{span.stop}]"
    return replace(sequence, origin=origin, frames=FrameSlice(sequence.frames, span), **_reindex_labels(sequence, span))


def select_frames(sequence: Sequence, indices: Collection[int]) -> Sequence:
    """Returns a sequence of image files reduced to the frames at `indices`. Other sequences are returned unchanged."""
    if not isinstance(sequence.frames, ImageFrames) or len(indices) == len(sequence):
        return sequence
    frames = ImageFrames([sequence.frames.paths[index] for index in sorted(indices)])
    return replace(sequence, frames=frames, **_reindex_labels(sequence, sorted(indices)))


def _reindex_labels(sequence: Sequence, indices: Iterable[int]) -> dict[str, Any]:
    """Returns each field's loaders for the frames at `indices`. Flow is kept only if its target frame is kept too."""
    new_indices = {old: new for new, old in enumerate(indices)}
    return {
        name: {new: loaders[old] for old, new in new_indices.items() if old in loaders and old + step in new_indices}
        for name, step in (dict.fromkeys((*MASK_FIELDS, "backgrounds"), 0) | FLOW_STEPS).items()
        if (loaders := getattr(sequence, name))
    }
