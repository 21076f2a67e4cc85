"""Flax Linen modules; see docs/library.md. The names below are imported on first use, so this package loads no JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vsd_jax.models.conv_lstm import ConvLSTM
    from vsd_jax.models.lean import Lean, LeanTENet
    from vsd_jax.models.moving_shadow import MovingShadowNet
    from vsd_jax.models.registry import load_pretrained
    from vsd_jax.models.sanet import SANet
    from vsd_jax.models.tenet import TENet

__all__ = ["ConvLSTM", "Lean", "LeanTENet", "MovingShadowNet", "SANet", "TENet", "load_pretrained"]
_MODULES = dict(zip(__all__, ["conv_lstm", "lean", "lean", "moving_shadow", "sanet", "tenet", "registry"], strict=True))


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
