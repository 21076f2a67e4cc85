"""Converts the inputs of the Python API (arrays, PIL images, paths and OpenCV captures) to uint8 frames."""

import os
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps

from vsd_jax.errors import InputError
from vsd_jax.media import images
from vsd_jax.media.video import VideoFrames


def is_single_image(source: Any) -> bool:
    """Returns whether `source` is an image, as opposed to a video."""
    if isinstance(source, str | os.PathLike):
        return images.get_suffix(os.fspath(source)) in images.IMAGE_SUFFIXES
    return isinstance(source, PIL.Image.Image) or (hasattr(source, "__array__") and np.ndim(source) != 4)


def iterate_frames(source: Any, bgr: bool) -> Iterator[np.ndarray]:
    """Yields the uint8 RGB or RGBA frames of an image or a video. `bgr` applies to arrays only."""
    if is_single_image(source):
        yield _to_array(source, bgr)
    elif isinstance(source, str | os.PathLike):
        video = VideoFrames(_resolve_file(source))
        frames = enumerate(video.read_decodable(0, len(video), alpha=True))  # raises at the end if the file is corrupt
        yield from (frame for count, (index, frame) in frames if count == index)  # stops at a missing frame
    elif isinstance(source, cv2.VideoCapture):
        if not source.isOpened():
            raise InputError("Got a cv2.VideoCapture that is not open. Check its file or its camera index.")
        while (frame := source.read()[1]) is not None:
            yield _to_array(frame, bgr=True)
    elif isinstance(source, list | tuple) and all(isinstance(path, str | os.PathLike) for path in source):
        yield from images.ImageFrames([_resolve_file(path) for path in source]).read(0, len(source), alpha=True)
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        yield from (_to_array(frame, bgr) for frame in source)
    else:
        raise InputError(f"Got {type(source).__name__}; expected an array, PIL image, path, VideoCapture or iterable.")


def read_reference_frame(source: Any) -> np.ndarray:
    """Returns an RGB copy of one image, which is a path, a PIL image or an RGB array."""
    return _to_array(source, bgr=False)[..., :3].copy()


def _to_array(source: Any, bgr: bool) -> np.ndarray:
    if isinstance(source, str | os.PathLike):
        return images.read_image(_resolve_file(source), alpha=True)
    if isinstance(source, PIL.Image.Image):
        return _validate_frame(_convert_pil_image(source))
    array = _validate_frame(np.asarray(source))
    return cv2.cvtColor(array, cv2.COLOR_BGR2RGB if array.shape[2] == 3 else cv2.COLOR_BGRA2RGBA) if bgr else array


def _resolve_file(source: str | os.PathLike) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a directory. Pass a list of its frames' paths, or use `vsd predict`.")
    if not path.exists():
        raise InputError(f"There is no file {path}. Check the path.")
    return path


def _convert_pil_image(image: PIL.Image.Image) -> np.ndarray:
    """Returns the pixels that `read_image` would return for the image's file."""
    image = PIL.ImageOps.exif_transpose(image)
    if images.is_high_bit_depth(image):
        PIL.Image.fromarray(np.asarray(image)).save(file := BytesIO(), "TIFF")
        return images.read_image("The image", file.getvalue())
    image = image.convert("LA") if image.mode == "La" else image  # Pillow converts "La" only to "LA"
    return images.convert_to_srgb(image, image.info.get("icc_profile"), alpha=True)


def _validate_frame(array: np.ndarray) -> np.ndarray:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (3, 4) or not array.size:
        raise InputError(f"Got {array.dtype} {list(array.shape)}; expected frames of uint8 RGB [H, W, 3], or RGBA.")
    if array.shape[0] * array.shape[1] > images.MAX_PIXELS:
        raise InputError(f"Got frames of {list(array.shape)}; the limit is {images.MAX_PIXELS // 10**6} megapixels.")
    return array
