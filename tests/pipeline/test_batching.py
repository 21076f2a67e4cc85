"""Sampling, augmentation and batching of training examples."""

from collections import Counter
from dataclasses import replace

import cv2
import numpy as np
import pytest

from tests.helpers.training import are_trees_equal
from vsd_jax.datasets.precomputed_flow import load_provided_flow
from vsd_jax.datasets.specs import open_dataset
from vsd_jax.datasets.types import Dataset, Sequence
from vsd_jax.errors import InputError
from vsd_jax.ops import warp
from vsd_jax.pipeline.augmentations.transforms import Augmentation, shrink_and_pad
from vsd_jax.pipeline.batching import BatchLoader
from vsd_jax.pipeline.sampling import ACTIVE_BLOCK_COUNT, FrameSampler, sample_mixture
from vsd_jax.pipeline.streams import Clips, Stills, Triples

VIDEOS = open_dataset("rendered:shadow-videos", "eval")
FLIPS = Augmentation(flip_x=True, flip_y=True)
IDENTITY = Augmentation()


class IndexedFrames:
    """Frames whose pixels encode their video and frame index, and which record the length of each read."""

    def __init__(self, video, length, block=1):
        self.video, self.length, self.block_size, self.read_lengths = video, length, block, []

    def __len__(self):
        return self.length

    def read(self, start, stop):
        self.read_lengths.append(stop - start)
        return (np.full((32, 32, 3), (self.video, *divmod(i % 2**16, 256)), np.uint8) for i in range(start, stop))


class MasksAsFrames(IndexedFrames):
    """A sequence's masks as its frames, so that they are augmented along with its flow."""

    def __init__(self, sequence):
        super().__init__(0, len(sequence))
        self.masks = sequence.masks

    def read(self, start, stop):
        return (np.dstack([self.masks[i]()] * 3) for i in range(start, stop))


def create_videos(*lengths, block=1, labelled=lambda index: True):
    def masks(length):
        return {i: lambda: np.full((32, 32), 255, np.uint8) for i in range(min(length, 100)) if labelled(i)}

    return [Sequence(str(v), str(v), IndexedFrames(v, n, block), masks(n)) for v, n in enumerate(lengths)]


def create_loader(stream, *sets, augmentation=IDENTITY, size=32, batch_size=4, seed=0, set_weights=()):
    datasets = [Dataset("set", tuple(sequences), "stict") for sequences in sets]
    return BatchLoader(
        {"stream": stream}, {"key": datasets}, augmentation, size, batch_size, seed, set_weights=set_weights
    )


def decode_indices(frames):
    pixel = frames[..., 0, 0, :].astype(int)
    return pixel[..., 0], 256 * pixel[..., 1] + pixel[..., 2]


def test_no_brightness_threshold_solves_the_rendered_shadows():
    for spec in ("rendered:shadow-stills", "rendered:shadow-videos"):
        sequences = open_dataset(spec, "eval").sequences
        grey = np.array([cv2.cvtColor(next(s.frames.read(0, 1)), cv2.COLOR_RGB2GRAY) for s in sequences])
        target = np.array([s.masks[0]() > 0 for s in sequences])
        assert 0.05 < target.mean() < 0.3
        for dark in (grey < level for level in range(0, 256, 2)):
            assert (dark & target).sum() / (dark | target).sum() < 0.5


def test_salient_videos_come_without_the_flow_that_would_outline_their_answer():
    for role in ("train", "eval"):
        assert not any(
            s.forward_flow or s.backward_flow for s in open_dataset("rendered:salient-videos", role).sequences
        )


def test_rendered_splits_share_no_scene():
    train, test = (open_dataset("rendered:salient-videos", role).sequences[:20] for role in ("train", "eval"))
    assert len({next(s.frames.read(0, 1)).tobytes() for s in train + test}) == 40


@pytest.mark.parametrize(
    ("augmentation", "size", "gap"),
    [(IDENTITY, 96, 1), (FLIPS, 96, 1), (FLIPS, 64, 1), (FLIPS, 96, 2)],
)
def test_augmented_flow_aligns_neighbouring_masks(augmentation, size, gap):
    sequences = [replace(s, frames=MasksAsFrames(s)) for s in VIDEOS.sequences]
    loader = create_loader(Triples(("key",), gap=gap), sequences, augmentation=augmentation, size=size, batch_size=24)
    triples = loader.get_batch(0)["stream"]
    previous, current, following = (triples["frames"][..., 0] / np.float32(255)).swapaxes(0, 1)
    for neighbour, flow in [(previous, triples["backward"]), (following, triples["forward"])]:
        warped, in_view = warp(neighbour, flow)
        inside = (current > 0.5) & in_view  # what a moving shadow uncovers has no counterpart
        assert (warped[inside] < 0.1).mean() < 0.25 * (neighbour[inside] < 0.1).mean()


@pytest.mark.parametrize(("size", "crop"), [(64, 1), (32, 1), (100, 1), (64, 0.5)])
def test_flow_stays_exact_under_geometric_transforms(size, crop):
    y, x = np.indices((48, 80))
    ramps = [(20 + (x - 4 * t) + 2 * (y + 3 * t)).astype(np.uint8) for t in range(3)]  # moving by (4, -3) a frame
    flow = np.broadcast_to(np.float32([4, -3]), (48, 80, 2))
    masks = {t: ramps[t].copy for t in range(3)}
    moving = Sequence("ramp", "ramp", IndexedFrames(0, 3), masks, {}, {1: flow.copy}, {1: (-flow).copy})
    augmentation, sequences = replace(FLIPS, crop=crop), [replace(moving, frames=MasksAsFrames(moving))]
    triples = create_loader(
        Triples(("key",)), sequences, augmentation=augmentation, size=size, batch_size=24
    ).get_batch(0)["stream"]
    previous, current, following = triples["frames"][..., 0].astype(np.float32).swapaxes(0, 1)
    assert len({tuple(np.sign(field[0, 0])) for field in triples["forward"]}) == 4
    for neighbour, field in [(previous, triples["backward"]), (following, triples["forward"])]:
        warped, in_view = warp(neighbour, field)
        assert np.abs(warped - current)[in_view].mean() < 0.4 < 1.5 < np.abs(neighbour - current).mean()


def test_estimated_flow_follows_the_frames_as_augmented():
    without_flow = [replace(s, forward_flow={}, backward_flow={}) for s in VIDEOS.sequences]
    for stream, keys in [(Triples(("key",)), ["backward", "forward"]), (Clips(("key",), length=10), ["flow"])]:
        true, estimated = (
            create_loader(stream, s, augmentation=FLIPS, size=96).get_batch(0)["stream"]
            for s in (VIDEOS.sequences, without_flow)
        )
        for key in keys:
            assert np.median(np.linalg.norm(true[key] - estimated[key], axis=-1)) < 0.3
            assert np.median(np.linalg.norm(true[key], axis=-1)) > 0.5


def test_incomplete_precomputed_flow_is_not_used():
    sequence = VIDEOS.sequences[0]
    assert load_provided_flow(replace(sequence, forward_flow={0: sequence.forward_flow[0]}), 0, 2) is None


def test_epoch_visits_every_valid_triple_once():
    loader = create_loader(Triples(("key",), gap=2), create_videos(5, 4, 15), batch_size=6)
    for steps in [(0, 1), (2, 3)]:
        videos, frames = decode_indices(np.concatenate([loader.get_batch(step)["stream"]["frames"] for step in steps]))
        assert (videos == videos[:, :1]).all() and (np.diff(frames) == 2).all()
        assert sorted(zip(videos[:, 1], frames[:, 1], strict=True)) == [(0, 2)] + [(2, t) for t in range(2, 13)]


def test_long_video_is_sampled_uniformly():
    (video,) = create_videos(108_000, block=16)
    sampler = FrameSampler([video], lambda sequence: range(len(sequence)), [0])
    sampled = [sampler[position][1] for position in range(8000)]
    assert len(set(sampled)) == 8000 and np.histogram(sampled, 4, (0, 108_000))[0].min() > 1500
    assert len({frame // 16 for frame in sampled[4000:4064]}) > ACTIVE_BLOCK_COUNT / 2


def test_long_video_is_decoded_about_once():
    (video,) = create_videos(108_000, block=16)
    loader = create_loader(Triples(("key",)), [video], batch_size=8)
    for step in range(250):
        loader.get_batch(step)
    assert max(video.frames.read_lengths) == 18 and sum(video.frames.read_lengths) < 1.6 * 2000
    assert loader._cache._get_block.cache_info().currsize <= 3 * ACTIVE_BLOCK_COUNT < len(video.frames.read_lengths)


def test_batch_is_deterministic_under_sharding_or_prefetching():
    def loader(seed=0):
        augmentation = replace(FLIPS, shrink=0.6, crop=0.7, rotate=10, colour=0.3)
        return create_loader(Stills(("key",)), VIDEOS.sequences, augmentation=augmentation, seed=seed)

    expected = loader().get_batch(7)
    with loader().prefetch_batches(range(5, 9)) as stream:
        assert are_trees_equal(list(stream)[2], expected)
    shards = [loader().get_batch(7, process, 2)["stream"] for process in range(2)]
    assert all(
        np.array_equal(np.concatenate([h[key] for h in shards]), expected["stream"][key]) for key in expected["stream"]
    )
    assert not are_trees_equal(loader(seed=1).get_batch(7), expected) and not are_trees_equal(
        loader().get_batch(8), expected
    )


def test_mask_gets_the_same_geometric_transform_as_its_image():
    sequences = [replace(s, frames=MasksAsFrames(s)) for s in VIDEOS.sequences]
    geometry = replace(FLIPS, shrink=0.6, crop=0.7, rotate=20)
    stills = create_loader(Stills(("key",)), sequences, augmentation=geometry, size=64).get_batch(0)["stream"]
    assert stills["masks"].any()
    np.testing.assert_allclose(stills["frames"][..., 0].astype(int), stills["masks"], atol=2)


def test_shrinking_pads_by_reflection():
    np.testing.assert_array_equal(
        shrink_and_pad(np.tile(np.float32([0, 0, 2, 2, 4, 4]), (6, 1)), 2 / 3)[0, 2:], [2.5, 4, 2.5, 1.5]
    )


def test_clips_are_drawn_around_labelled_frames():
    loader = create_loader(Clips(("key",), length=4), create_videos(40, labelled=lambda index: index % 13 == 0))
    assert loader.count_steps_per_epoch() == 3  # ten clips that do not overlap, four a step
    for step in range(5):
        clips = loader.get_batch(step)["stream"]
        _, frames = decode_indices(clips["frames"])
        assert (np.diff(frames) == 1).all() and clips["labelled"].any(axis=1).all()
        np.testing.assert_array_equal(clips["labelled"], frames % 13 == 0)
        np.testing.assert_array_equal(clips["masks"].any(axis=(2, 3)), clips["labelled"])


@pytest.mark.parametrize("length", [1, 2, 5])
def test_padding_of_short_videos_is_unlabelled(length):
    clips = create_loader(Clips(("key",), length=4), create_videos(length)).get_batch(0)["stream"]
    assert (clips["present"] == (np.arange(4) < length)).all() and (clips["labelled"] == clips["present"]).all()


def test_animated_image_moves_its_mask_with_its_frames():
    stills = [
        replace(s, frames=MasksAsFrames(s)) for s in open_dataset("rendered:salient-stills", "eval").sequences[:4]
    ]
    clips = create_loader(
        Clips(("key",), length=4), stills, augmentation=Augmentation(animate=True), size=96
    ).get_batch(0)["stream"]
    np.testing.assert_allclose(clips["frames"][..., 0].astype(int), clips["masks"], atol=2)
    assert clips["present"].all() and clips["flow"].any() and (clips["masks"][:, 0] != clips["masks"][:, 3]).any()


def test_datasets_alternate_between_batches():
    first, second = create_videos(3, 50)
    loader = create_loader(Stills(("key",), repeat=2, alternate_datasets=True), [first], [second])
    sampled = [Counter(decode_indices(loader.get_batch(step)["stream"]["frames"])[0].tolist()) for step in range(4)]
    assert sampled == [{0: 8}, {1: 8}, {0: 8}, {1: 8}]


def test_error_names_dataset_without_examples():
    with pytest.raises(InputError, match="needs video of at least 3 frames, and set has none"):
        create_loader(Triples(("key",)), create_videos(1, 2))


def test_set_weights_override_dataset_sizes():
    small, large = create_videos(3, 90)
    loader = create_loader(Stills(("key",)), [small], [large], set_weights=(2, 1))
    videos, frames = decode_indices(np.concatenate([loader.get_batch(step)["stream"]["frames"] for step in range(9)]))
    assert Counter(frames[videos == 0].tolist()) == {0: 8, 1: 8, 2: 8} and len(set(frames[videos == 1])) == 12


@pytest.mark.parametrize("set_weights", [(1,), (1, 0), (1, 1, 1)])
def test_invalid_set_weights_are_rejected(set_weights):
    with pytest.raises(InputError, match="one positive integer for each of: set, set"):
        create_loader(Stills(("key",)), create_videos(3), create_videos(3), set_weights=set_weights)


@pytest.mark.parametrize(("subject_side", "expected_range"), [(40, (1 / 1.9**2, 1 / 1.2**2)), (10, (0.04, 0.05))])
def test_zoom_magnifies_the_subject_up_to_its_limit(subject_side, expected_range):
    mask = np.zeros((192, 192), np.uint8)
    mask[20 : 20 + subject_side, 130 : 130 + subject_side] = 255
    image = Sequence("image", "image", IndexedFrames(0, 1), {0: mask.copy})
    loader = create_loader(Stills(("key",)), [image], augmentation=Augmentation(zoom=1), size=96, batch_size=16)
    fractions = loader.get_batch(0)["stream"]["masks"].mean((1, 2)) / 255
    assert 0.95 * expected_range[0] < fractions.min() and fractions.max() < expected_range[1]


def test_weighted_data_sets_are_spread_over_each_cycle():
    samplers = [[name] * 8 for name in "ab"]
    assert "".join(sample_mixture(samplers, (4, 2), position) for position in range(6)) == "aabaab"
