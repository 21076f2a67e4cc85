"""Optical flow on the host: estimation, warping, and Middlebury .flo files."""

import struct
import threading
from pathlib import Path

import cv2
import numpy as np

from vsd_jax.errors import InputError
from vsd_jax.media.images import MAX_PIXELS, FilePath
from vsd_jax.media.resize import resize, resize_flow
from vsd_jax.media.types import Flow, Image

MIN_FLOW_SIDE = 32  # DIS requires its patches to fit at two scales
FLO_HEADER, FLO_MAGIC = struct.Struct("<4sii"), b"PIEH"  # the header is the magic number, the width and the height
MAX_VALID_FLOW = 1e8  # larger values in a .flo file mark pixels with unknown flow
_thread_local = threading.local()


def estimate_flow(source: Image, target: Image) -> Flow:
    """Returns DIS flow on `source`'s grid: `source[y, x]` corresponds to `target[y + dy, x + dx]`."""
    height, width = source.shape[:2]
    size = max(height, MIN_FLOW_SIDE), max(width, MIN_FLOW_SIDE)
    grey = [resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), size) for image in (source, target)]
    if getattr(_thread_local, "size", None) != size:  # DIS keeps the buffers and scales of its first input
        _thread_local.size, _thread_local.dis = size, cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        _thread_local.dis.setFinestScale(0 if max(size) <= 128 else 1)
    return resize_flow(_thread_local.dis.calc(*grey, None), (height, width))


def flip_flow(flow: Flow, axis: int) -> Flow:
    """Mirrors `flow` along `axis` (0 is vertical), and negates the component along that axis."""
    return np.flip(flow, axis) * np.array([1, -1] if axis == 0 else [-1, 1], np.float32)


def estimate_motion(frame: Image, previous_frame: Image | None, next_frame: Image | None) -> Flow:
    """Returns TENet's motion input: the negated backward flow of `frame`, or else its forward flow, or else zeros."""
    if previous_frame is not None:
        return -estimate_flow(frame, previous_frame)
    return np.zeros((*frame.shape[:2], 2), np.float32) if next_frame is None else estimate_flow(frame, next_frame)


def warp_with_flow(array: np.ndarray, flow: Flow) -> np.ndarray:
    """Backward-warps `array`: samples it bilinearly at (x + dx, y + dy), replicating the border."""
    flags = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    return cv2.remap(array, flow, None, flags, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]


def read_flo(path: FilePath, data: bytes | None = None) -> Flow:
    """Reads the .flo file `path`, or `data` if given. Pixels with unknown flow are NaN."""
    data = Path(path).read_bytes() if data is None else data
    magic, width, height = FLO_HEADER.unpack_from(data.ljust(FLO_HEADER.size, b"\0"))
    if magic != FLO_MAGIC:
        raise InputError(f"{path} is not a .flo file. Replace or remove it.")
    if min(width, height) < 1 or len(data) != FLO_HEADER.size + 8 * width * height:
        raise InputError(f"{path} has {len(data):,} bytes, but its header says {width}x{height}. Replace or remove it.")
    if width * height > MAX_PIXELS:
        raise InputError(f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels. Downscale it.")
    flow = np.frombuffer(data, "<f4", offset=FLO_HEADER.size).reshape(height, width, 2).astype(np.float32)
    is_valid = np.abs(flow) <= MAX_VALID_FLOW
    flow[~(is_valid[..., 0] & is_valid[..., 1])] = np.nan
    return flow


def encode_flo(flow: Flow) -> bytes:
    return FLO_HEADER.pack(FLO_MAGIC, flow.shape[1], flow.shape[0]) + flow.astype("<f4").tobytes()
