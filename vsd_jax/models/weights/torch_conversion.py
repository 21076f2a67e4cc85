"""Reading PyTorch state dicts, and converting them to Flax variables."""

import pickle
import re
import struct
import tarfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from vsd_jax.errors import InputError

StateDict = Mapping[str, np.ndarray]
LayerNameMap = Mapping[str, tuple[str, str]]  # a regex for a Unit's path -> PyTorch's (convolution, BatchNorm) names

CONV_NAMES = {"kernel": "weight", "bias": "bias"}
BATCH_NORM_NAMES = {"scale": "weight", "shift": "bias", "mean": "running_mean", "variance": "running_var"}
STORAGE_DTYPES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2", "LongStorage": "<i8"}


def get_torch_name(path: str, name_map: LayerNameMap) -> str:
    """Returns the state dict's key for the variable of a `Unit` at `path`, such as "layer1_0/unit1/kernel"."""
    layer, _, variable = path.rpartition("/")
    match, (conv, norm) = next((m, names) for regex, names in name_map.items() if (m := re.fullmatch(regex, layer)))
    return f"{match.expand(conv if variable in CONV_NAMES else norm)}.{(CONV_NAMES | BATCH_NORM_NAMES)[variable]}"


def convert_state_dict(
    state_dict: StateDict, shapes: dict[str, Any], get_name: Callable, unused: str, source: str | Path
) -> dict[str, Any]:
    """Returns variables with the structure of `shapes`. A missing, misshapen or unexpected tensor is an InputError.

    Args:
        state_dict: The PyTorch tensors.
        shapes: The variables to fill, as `jax.ShapeDtypeStruct`s.
        get_name: Maps a variable's path to its key in `state_dict`, or to one key per block if it is stacked.
        unused: A regular expression for the keys that may be left over.
        source: The file to name in error messages.
    """
    remaining, converted = {name.removeprefix("module."): tensor for name, tensor in state_dict.items()}, {}

    def pop_tensor(name: str, shape: tuple[int, ...], is_kernel: bool) -> np.ndarray:
        if name not in remaining:
            raise InputError(f"{source} lacks the tensor {name}.")
        tensor = np.asarray(remaining.pop(name), np.float32)
        expected = (shape[-1], shape[-2], *shape[:-2]) if is_kernel else shape  # HWIO to OIHW
        if tensor.shape != expected:
            raise InputError(f"{source} has {name} with shape {list(tensor.shape)}; expected {list(expected)}.")
        if not np.isfinite(tensor).all():
            raise InputError(f"{source} has non-finite values in {name}.")
        return np.moveaxis(tensor, (0, 1), (-1, -2)) if is_kernel else tensor

    for path, variable in flatten_dict(shapes, sep="/").items():
        names, is_kernel = get_name(path.partition("/")[2]), path.endswith("/kernel")
        if isinstance(names, str):
            converted[path] = pop_tensor(names, variable.shape, is_kernel)
        else:
            converted[path] = np.stack([pop_tensor(name, variable.shape[1:], is_kernel) for name in names])
    if extra := [name for name in remaining if not re.match(rf"{unused}|.*\.num_batches_tracked$", name)]:
        raise InputError(f"{source} has the unexpected tensor {extra[0]} ({len(extra)} unexpected in total).")
    return unflatten_dict(converted, sep="/")


def read_state_dict(path: Path) -> StateDict:
    """Reads a .safetensors file, or a state dict saved by PyTorch, without executing pickled code."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if path.suffix == ".safetensors":
        try:
            return safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is corrupt, or is not a safetensors file ({error}).") from None
    try:
        return _read_legacy_tar(path) if tarfile.is_tarfile(path) else _read_pth(path)
    except ImportError:
        raise InputError(f"Reading {path.name} needs PyTorch: pip install 'torch>=2.6'.") from None
    except Exception:  # unpickling raises many exception types
        raise InputError(f"{path} is corrupt, or is not a plain state dict of tensors.") from None


def _read_pth(path: Path) -> StateDict:
    import torch

    return {name: x.detach().float().numpy() for name, x in torch.load(path, "cpu", weights_only=True).items()}


class _TorchParameter:
    def __init__(self, tensor: Any = None, *_: object) -> None:
        self.tensor = tensor

    def __setstate__(self, state: tuple) -> None:
        self.tensor = state[0]


class _RestrictedUnpickler(pickle.Unpickler):
    """Constructs only OrderedDicts and parameters. Any other global resolves to its name, which is not callable."""

    def __init__(self, file: BytesIO, tensors: dict[int, np.ndarray] | None = None) -> None:
        super().__init__(file, encoding="latin1")
        self.tensors = tensors or {}

    def find_class(self, module: str, name: str) -> Any:
        return {"OrderedDict": OrderedDict, "Parameter": _TorchParameter}.get(name, name)

    def persistent_load(self, key: Any) -> np.ndarray:
        return self.tensors[int(key)]


def _read_legacy_tar(path: Path) -> dict[str, np.ndarray]:
    """Reads the tar format of the original ImageNet ResNets, which `torch.load` reads only by executing pickles."""
    with tarfile.open(path) as tar:
        members = {member.name: BytesIO(file.read()) for member in tar if (file := tar.extractfile(member))}
    tensors = _read_tensors(members["tensors"], _read_storages(members["storages"]))
    state_dict = _RestrictedUnpickler(members["pickle"], tensors).load()
    return {name: x.tensor if isinstance(x, _TorchParameter) else x for name, x in state_dict.items()}


def _read_storages(file: BytesIO) -> dict[int, np.ndarray]:
    storages = {}
    for _ in range(_RestrictedUnpickler(file).load()):
        key, _, storage_type = _RestrictedUnpickler(file).load()
        dtype, (size,) = np.dtype(STORAGE_DTYPES[storage_type]), struct.unpack("<q", file.read(8))
        storages[key] = np.frombuffer(file.read(size * dtype.itemsize), dtype)
    views = _RestrictedUnpickler(file).load()
    return storages | {key: storages[root][start : start + size] for key, root, start, size in views}


def _read_tensors(file: BytesIO, storages: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    tensors = {}
    for _ in range(_RestrictedUnpickler(file).load()):
        key, storage, _ = _RestrictedUnpickler(file).load()
        (rank,) = struct.unpack("<i4x", file.read(8))
        layout, flat = struct.unpack(f"<{2 * rank + 1}q", file.read(8 * (2 * rank + 1))), storages[storage]
        *strides, offset = (count * flat.itemsize for count in layout[rank:])  # in bytes
        tensors[key] = np.ndarray(layout[:rank], flat.dtype, flat, offset, strides)  # this checks the view's bounds
    return tensors
