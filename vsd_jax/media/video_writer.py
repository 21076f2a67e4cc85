"""Writes video with the timing and audio of its source. This module imports PyAV, so import it lazily."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from heapq import merge
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from vsd_jax.errors import InputError
from vsd_jax.media.containers import BROADCAST_FORMATS, demux_packets, get_metadata_tag, open_container, to_fraction
from vsd_jax.media.resize import Size, resize
from vsd_jax.media.types import Timeline
from vsd_jax.media.video import VideoFrames
from vsd_jax.utils.files import write_atomically


class EncoderSettings(NamedTuple):
    """The codecs of one container format. `options` favour speed over file size, to leave the CPU to the model."""

    codec: str
    options: dict[str, str]
    pixel_format: str
    alpha_pixel_format: str
    audio_codec: str
    copied_audio_codecs: str  # separated by spaces


X264_OPTIONS = {"preset": "ultrafast", "qp": "21"}  # unlike crf, a constant quantizer needs no analysis pass
PRORES_OPTIONS = {"profile": "4444", "flags": "+qscale", "global_quality": "236"}  # a fixed quantizer of 2
VP9_OPTIONS = {"deadline": "realtime", "cpu-used": "8", "row-mt": "1", "crf": "20", "b": "0"}
SETTINGS_BY_SUFFIX = {
    ".mp4": EncoderSettings("libx264", X264_OPTIONS, "yuv420p", "yuv420p", "aac", "aac ac3 alac eac3 flac mp3 opus"),
    ".mov": EncoderSettings("prores_ks", PRORES_OPTIONS, "yuv444p10le", "yuva444p10le", "pcm_s24le", "aac alac"),
    ".webm": EncoderSettings("libvpx-vp9", VP9_OPTIONS, "yuv420p", "yuva420p", "libopus", "opus vorbis"),
}
MAX_SIDE = 16384  # x264's limit, and more than players accept of the other codecs
BT709_TAGS: dict[str, Any] = {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 1}  # limited range
INPUT_PIXEL_FORMATS = {(): "gray", (3,): "rgb24", (4,): "rgba"}  # by image.shape[2:]
SAMPLE_RATE, MIN_COPIED_SAMPLE_RATE = 48000, 16000  # MP4 cannot contain MP3 below 16 kHz
AUDIO_PREROLL_SECONDS = 2  # containers interleave audio and video only approximately

Interval = tuple[Fraction, Fraction]  # start and end, in seconds on the source's clock


def write_video(
    path: Path,
    frames: Iterable[tuple[int, np.ndarray]],
    timeline: Timeline,
    source: VideoFrames | None = None,
    indices: range | None = None,
) -> None:
    """Encodes `frames` atomically, in the format of `path`'s suffix.

    Args:
        path: An .mp4, .mov or .webm file.
        frames: At least one `(frame index, image)`. Images are grey, RGB or RGBA, and are resized to match the first.
        timeline: The frames' times.
        source: The video that provides the audio, the pixel aspect ratio and the timecode.
        indices: The part of `timeline` that `frames` covers, by default all of it. A part is shifted to start at 0.
    """
    frames = iter(frames)
    first = next(frames)
    height, width = size = first[1].shape[:2]
    if max(size) > MAX_SIDE:
        raise InputError(f"{path.name} is limited to {MAX_SIDE} pixels a side; got {width}x{height}. Write PNGs.")
    settings, interval, origin = SETTINGS_BY_SUFFIX[suffix := path.suffix.lower()], None, Fraction(0)
    if indices and len(indices) < len(timeline.timestamps) - 1:
        start, stop = timeline.timestamps[[indices.start, indices.stop]].tolist()
        interval = (origin := start * timeline.time_base), stop * timeline.time_base
    timescale = timeline.time_base.denominator * -(-1000 // timeline.time_base.denominator)  # exact for start offsets
    options = {} if suffix == ".webm" else {"movflags": "faststart", "movie_timescale": str(timescale)}
    with write_atomically(path) as temporary_path, ExitStack() as stack:
        output = stack.enter_context(av.open(f"file:{temporary_path}", "w", container_options=options))
        stream = _add_video_stream(output, settings, first[1], timeline)
        tracks = [_encode_video(stream, chain([first], frames), timeline, size)]
        if source is not None:
            stream.codec_context.sample_aspect_ratio = source.pixel_aspect
            container = stack.enter_context(open_container(source.path))
            if not interval and container.format.name in BROADCAST_FORMATS:
                origin = Fraction(container.start_time or 0, av.time_base)
            if suffix == ".mov" and (timecode := get_metadata_tag("timecode", *container.streams, container)):
                offset = indices.start if indices else 0  # FFmpeg carries an overflowing frame field, drop-frame too
                stream.metadata["timecode"] = re.sub(r"\d+$", lambda field: str(int(field[0]) + offset), timecode)
            for index in (each.index for each in container.streams.audio if each.codec_context):
                audio = stack.enter_context(open_container(source.path)).streams[index]  # a demuxer for each stream
                tracks.append(_add_audio_stream(output, settings, source, audio, interval))
        output.start_encoding()
        for packet in merge(*tracks, key=lambda packet: (packet.dts or 0) * to_fraction(packet.time_base)):
            shift = round(origin / to_fraction(packet.time_base))
            packet.pts, packet.dts = (packet.pts or 0) - shift, (packet.dts or 0) - shift
            output.mux(packet)


def _add_video_stream(output: OutputContainer, settings: EncoderSettings, image: np.ndarray, timeline: Timeline) -> Any:
    rate = ((len(timeline.timestamps) - 1) / timeline.get_elapsed_seconds(-1)).limit_denominator(1001)
    stream = output.add_stream(settings.codec, rate, settings.options, time_base=timeline.time_base, **BT709_TAGS)
    encoder: Any = stream.codec_context
    encoder.height, encoder.width = height, width = image.shape[:2]
    encoder.pix_fmt = settings.alpha_pixel_format if image.shape[2:] == (4,) else settings.pixel_format
    if settings.codec == "libx264" and (height % 2 or width % 2):  # its 4:2:0 requires even dimensions
        if image.ndim == 2:
            encoder.pix_fmt = "yuv444p"  # many players reject this, but a mask must match its frame exactly
        else:
            encoder.height, encoder.width = height + height % 2, width + width % 2
    encoder.flags |= av.codec.context.Flags.frame_duration
    return stream


def _encode_video(stream: av.VideoStream, frames: Iterable, timeline: Timeline, size: Size) -> Iterator[av.Packet]:
    encoder, reformatter = stream.codec_context, VideoReformatter()
    colors: dict[str, Any] = {"dst_colorspace": Colorspace.ITU709, "dst_color_range": ColorRange.MPEG}
    for index, image in frames:
        image = resize(image, size)
        if size != (encoder.height, encoder.width):
            image = cv2.copyMakeBorder(image, 0, size[0] % 2, 0, size[1] % 2, cv2.BORDER_REPLICATE)
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), INPUT_PIXEL_FORMATS[image.shape[2:]])
        frame = reformatter.reformat(frame, format=encoder.pix_fmt, threads=1, **colors)
        start, stop = timeline.timestamps[index : index + 2].tolist()
        frame.pts, frame.duration, frame.time_base = start, stop - start, timeline.time_base
        yield from stream.encode(frame)
    yield from stream.encode(None)


def _add_audio_stream(
    output: OutputContainer, settings: EncoderSettings, source: VideoFrames, stream: Any, interval: Interval | None
) -> Iterator[av.Packet]:
    """Adds the input audio `stream` to `output` immediately, and returns an iterator over its packets.

    The audio is copied if the format allows. An `interval` is always re-encoded, to trim it to the exact sample.
    """
    reader, decoder = stream.container, stream.codec_context
    is_copyable = decoder.codec.canonical_name in settings.copied_audio_codecs.split()
    if not interval and is_copyable and decoder.rate >= MIN_COPIED_SAMPLE_RATE:
        return _copy_audio(stream, output.add_stream_from_template(stream))
    seek_time = int((interval[0] - AUDIO_PREROLL_SECONDS) * av.time_base) if interval else 0
    if seek_time > max(reader.start_time or 0, 0) and not source.index.has_clock_reset:
        with suppress(av.FFmpegError):  # an unseekable file is read from its start
            reader.seek(seek_time)
    is_pcm = settings.audio_codec.startswith("pcm")
    layout = decoder.layout.name if is_pcm else {1: "mono", 6: "5.1"}.get(decoder.channels, "stereo")
    target: Any = output.add_stream(settings.audio_codec, SAMPLE_RATE, layout=layout)
    return _encode_audio(source, stream, target, interval)


def _demux_continuous(stream: Any) -> Iterator[av.Packet]:
    """Yields the packets of `stream`, with timestamps made continuous across clock resets of over 0.25 s."""
    tolerance, offset, end = round(1 / to_fraction(stream.time_base)) // 4, 0, None
    for packet in demux_packets(stream.container, stream):
        if packet.dts is not None:
            if end is not None and packet.dts + offset < end - tolerance:
                offset = end - packet.dts
            packet.pts = packet.dts = packet.dts + offset
            end = packet.dts + (packet.duration or 0)
        yield packet


def _copy_audio(stream: av.AudioStream, target: av.AudioStream) -> Iterator[av.Packet]:
    dts = None
    for packet in _demux_continuous(stream):
        if packet.dts is not None:
            dts = packet.dts if dts is None else max(packet.dts, dts + 1)  # MP4 requires increasing timestamps
            packet.stream, packet.pts, packet.dts = target, dts, dts
            yield packet


def _decode_audio(stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    for packet in chain(_demux_continuous(stream), [None]):
        with suppress(av.FFmpegError):  # a corrupt packet leaves a gap, as in a player
            yield from stream.decode(packet)


def _encode_audio(source: VideoFrames, stream: Any, target: Any, interval: Interval | None) -> Iterator[av.Packet]:
    layout = target.codec_context.layout
    resampler = av.AudioResampler("flt", layout, SAMPLE_RATE, 1024, {"async": "1"})  # async fills gaps with silence
    start, stop = (round(time * SAMPLE_RATE) for time in interval) if interval else (-(2**62), 2**62)
    position = None
    try:
        for chunk in (chunk for frame in chain(_decode_audio(stream), [None]) for chunk in resampler.resample(frame)):
            position = (chunk.pts or 0) if position is None else position  # a decoder's last frame may have no pts
            if position >= stop:
                break
            samples = chunk.to_ndarray().reshape(chunk.samples, -1)[max(start - position, 0) : stop - position]
            if samples.size:
                trimmed = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout.name)
                trimmed.sample_rate, trimmed.time_base = SAMPLE_RATE, Fraction(1, SAMPLE_RATE)
                trimmed.pts = max(position, start)
                yield from target.encode(trimmed)
            position += chunk.samples
    except (av.FFmpegError, ValueError) as error:
        raise source.index.create_error("its audio changes format") from error
    yield from target.encode(None)
