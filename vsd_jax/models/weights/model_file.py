"""The model file: a safetensors file of weights, whose metadata describes how to rebuild the network.

Importing this module and reading metadata do not import JAX. Functions that take `model` accept a workdir, a
.safetensors file or the name of a bundled model.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict, get_type_hints

import msgspec
import numpy as np
import safetensors.numpy

from vsd_jax.errors import InputError
from vsd_jax.migrations import FORMAT_VERSION, check_format_version, get_default_network, migrate_tensor_names
from vsd_jax.models.weights.quantization import dequantize_weights, quantize_weights
from vsd_jax.utils.files import resolve_path, write_atomically

if TYPE_CHECKING:
    from vsd_jax.models.network import Network, Variables

FORMAT_NAME = "vsd-jax"
MODEL_FILENAME = "model.safetensors"
BUNDLED_MODELS = {
    name: Path(__file__).parents[2] / "bundled" / f"{name}.safetensors"
    for name in ("shadow", "shadow-large", "shadow-moving", "saliency", "saliency-large")
}
MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format


class ModelMetadata(NamedTuple):
    """A model's metadata. Model files store these field names, so they must not change."""

    method: str
    model: dict[str, Any]  # the config's `model.*` keys
    image_size: Annotated[int, msgspec.Meta(ge=1)]  # the side of the training crops, in pixels
    step: int = 0  # the number of training steps taken
    seen: str = ""  # encoded hashes of the training frames
    training: dict[str, Any] = {}  # noqa: RUF012 - the training config, without data names or paths
    inference: dict[str, Any] = {}  # noqa: RUF012 - defaults for the keywords of `vsd_jax.load`
    network_name: str = ""
    borrowed: dict[str, str] = {}  # noqa: RUF012 - the `Hub` file of the frozen weights that this file omits
    ranges: Mapping[str, list[list[float]]] = {}  # activation ranges from int8 calibration

    @property
    def inference_size(self) -> int:
        """The side of the network's square input at inference, in pixels."""
        return self.inference.get("size") or self.image_size

    def build_network(self) -> Network:
        """Returns the Flax module that the weights belong to."""
        from vsd_jax.models.registry import build_network

        return build_network(self.network_name or get_default_network(self.method), self.model)


# msgspec reads a NamedTuple only from an array, and the file stores an object.
_MetadataSchema = TypedDict("_MetadataSchema", get_type_hints(ModelMetadata, include_extras=True), total=False)  # type: ignore[misc]


def write_model(
    path: Path, metadata: ModelMetadata, variables: Variables, *, bits: int = 32, self_contained: bool = False
) -> None:
    """Writes a model file, with the kernels quantized if `bits` is below 32.

    Frozen weights that equal the pretrained encoder's are stored as a reference to the hub, unless `self_contained`.
    """
    from flax.traverse_util import flatten_dict

    from vsd_jax.models.weights.pretrained import strip_pretrained_weights

    tensors = {name: np.asarray(x, np.float32, order="C") for name, x in flatten_dict(variables, sep="/").items()}
    tensors, hub = (tensors, None) if self_contained else strip_pretrained_weights(metadata.build_network(), tensors)
    tensors = quantize_weights(tensors, bits) if bits < 32 else tensors
    write_stored_tensors(path, metadata._replace(borrowed=hub._asdict() if hub else {}), tensors)


def write_stored_tensors(path: Path, metadata: ModelMetadata, tensors: dict[str, np.ndarray]) -> None:
    """Writes `metadata` and the flat `tensors` unchanged, atomically and with a checksum."""
    metadata_json = json.dumps(metadata._asdict())
    header = {"format": FORMAT_NAME, "format_version": str(FORMAT_VERSION), "description": metadata_json}
    header["checksum"] = compute_checksum(tensors, metadata_json)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(tensors, header))


def read_model(model: str | Path) -> tuple[ModelMetadata, Variables]:
    """Returns the metadata and the float32 Flax variables of `model`. Downloads weights that it stores by reference."""
    from flax.traverse_util import unflatten_dict

    from vsd_jax.models.encoders.base import Hub
    from vsd_jax.models.weights.pretrained import merge_pretrained_weights

    metadata, tensors = read_stored_tensors(model)
    tensors = {name: np.asarray(tensor, np.float32) for name, tensor in dequantize_weights(tensors).items()}
    if non_finite := [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]:
        raise InputError(f"{resolve_model_path(model)}: {non_finite[0]} is not finite. Use an earlier model.")
    if metadata.borrowed:
        tensors = merge_pretrained_weights(metadata.build_network(), tensors, Hub(**metadata.borrowed))
    return metadata, {"batch_stats": {}} | unflatten_dict(tensors, sep="/")


def read_stored_tensors(model: str | Path) -> tuple[ModelMetadata, dict[str, np.ndarray]]:
    """Returns the metadata and the flat, possibly quantized tensors of `model`, after verifying its checksum."""
    path = resolve_model_path(model)
    metadata, header = _read_header(path)
    try:
        tensors = safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is corrupt ({error}). Copy it again from its source.") from None
    if compute_checksum(tensors, header["description"]) != header.get("checksum"):
        raise InputError(f"{path} is corrupt: its weights do not match its checksum. Copy it again from its source.")
    return metadata, migrate_tensor_names(tensors)


def read_metadata(model: str | Path) -> ModelMetadata:
    """Returns the metadata of `model` without reading its weights."""
    return _read_header(resolve_model_path(model))[0]


def resolve_model_path(model: str | Path) -> Path:
    """Returns the path of the .safetensors file that `model` names. Raises InputError if it does not exist."""
    if isinstance(model, str) and model in BUNDLED_MODELS:
        return BUNDLED_MODELS[model]
    path = resolve_path(model)
    if path.is_dir() and not (path / MODEL_FILENAME).exists():
        raise InputError(f"{path} contains no {MODEL_FILENAME}. A run writes it at its first checkpoint.")
    if not path.exists():
        names = ", ".join(BUNDLED_MODELS)
        raise InputError(f"There is no model {model}. Pass a workdir, a .safetensors file or: {names}.")
    return path / MODEL_FILENAME if path.is_dir() else path


def compute_checksum(tensors: Mapping[str, np.ndarray], metadata_json: str = "") -> str:
    """Returns the hexadecimal CRC-32 of `metadata_json` and of each tensor's name, shape, dtype and bytes."""
    crc = zlib.crc32(metadata_json.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{tensor.shape}{tensor.dtype}".encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(tensor).data, crc)
    return f"{crc:08x}"


def _read_header(path: Path) -> tuple[ModelMetadata, dict[str, str]]:
    """Returns the validated metadata and the raw `__metadata__` strings of the safetensors header.

    The header is JSON that follows its 8-byte length. The library's header reader cannot open gs:// paths.
    """
    try:
        with path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
            header = msgspec.json.decode(file.read(length), type=dict[str, dict | None]).get("__metadata__") or {}
    except ValueError:
        advice = "Convert it with `vsd import-stict`." if path.suffix == ".pth" else "Copy it again from its source."
        raise InputError(f"{path} is corrupt, or is not a safetensors file. {advice}") from None
    if header.get("format") != FORMAT_NAME:
        raise InputError(f"{path} is not a vsd-jax model. `vsd train` and `vsd import-stict` write models.")
    try:
        check_format_version(path, msgspec.convert(header["format_version"], int, strict=False))
        msgspec.convert(fields := json.loads(header["description"]), _MetadataSchema)
        return ModelMetadata(**fields), header
    except (KeyError, TypeError, json.JSONDecodeError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is corrupt: its metadata cannot be read ({error}).") from None
