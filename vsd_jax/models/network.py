"""The base class of networks: the Flax call for library users, and the methods that training and inference use."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit
from jaxtyping import Bool, Int, UInt8

from vsd_jax.errors import InputError
from vsd_jax.models.encoders.base import get_encoder_stage, is_frozen
from vsd_jax.models.layers import Features, Mode
from vsd_jax.ops import FlowBatch, MapBatch, check_shape

Variables = dict[str, Any]  # the collections "params" and "batch_stats"
NamedMaps = dict[str, MapBatch]
RANGE_TOLERANCE = 0.5  # noise and resampling may take float images this far outside [0, 1]


class Inputs(NamedTuple):
    """A batch of frames, as training and inference pass it to a network."""

    frames: Array  # [N, H, W, 3] RGB in [0, 255]: uint8, or float after augmentation
    flow: FlowBatch | None = None  # for networks with `uses_flow`
    truth: UInt8[Array, "n h w"] | None = None  # ground truth, in TENet's oracle mode only
    labelled: Bool[Array, " n"] | None = None  # which frames have ground truth
    background: Array | None = None  # like `frames`, without moving objects, for networks with `uses_background`


class Output(NamedTuple):
    """The logits of one decoder, at the input's size."""

    final: MapBatch
    scales: list[MapBatch]  # side outputs for deep supervision, finest first


class Trace(NamedTuple):
    """Encoder features, from which `predict_from` runs the decoder again for STICT's spatial interpolation."""

    stem: Features
    levels: list[Features]  # fine to coarse


class NetworkResult(NamedTuple):
    """The result of calling a network. Every array has the shape of the images without their channel axis."""

    logits: MapBatch  # the prediction, before the sigmoid
    outputs: list[Output]  # every supervised output, as `losses.supervised_loss` takes them
    spatial_logits: MapBatch | None = None  # of TENet's spatial and temporal branches
    temporal_logits: MapBatch | None = None
    object_logits: MapBatch | None = None  # of `MovingShadowNet`


class Network(nn.Module):
    """The base class of networks. Its fields are the config's `model.*` keys.

    A subclass overrides `outputs` or `encode`, and inherits the other. Inference calls `encode` once per frame, and
    then `decode` on windows of encoded frames.
    """

    context: ClassVar[int] = 0  # the number of frames on each side that `decode` reads
    uses_flow: ClassVar[bool] = False
    uses_background: ClassVar[bool] = False
    supports_excitation: ClassVar[bool] = False  # whether it has maps for online excitation and the oracle mode

    def __call__(self, images: Array, *, train: bool = False, **mode_options: Any) -> NetworkResult:
        """Returns the logits for a batch of images.

        Args:
            images: [N, H, W, 3] RGB, as uint8 in [0, 255] or floats in [0, 1]. The network normalises them.
            train: Whether BatchNorm uses batch statistics, which needs `mutable=["batch_stats"]`.
            **mode_options: Other fields of `Mode`, such as `dtype="bfloat16"` or `axis_name`.
        """
        check_shape(("N", "H", "W", 3), images=images)
        outputs, _ = self.outputs(Inputs(self._convert_images(images)), Mode(train, **mode_options))
        return NetworkResult(outputs[-1].final, outputs)

    @property
    def has_decode_step(self) -> bool:
        """Whether the subclass overrides `decode`. If not, `encode` already returns the probability maps."""
        return type(self).decode is not Network.decode

    @property
    def encoder_name(self) -> str:
        """The encoder's registry name, or "" if the network has no `encoder` field."""
        return getattr(self, "encoder", "")

    @nn.nowrap
    def is_frozen(self, path: Sequence[str]) -> bool:
        """Returns whether training leaves the variable at `path` unchanged. By default, `frozen_stages` decides."""
        return is_frozen(get_encoder_stage(path), getattr(self, "frozen_stages", 0))

    def outputs(self, inputs: Inputs, mode: Mode) -> tuple[list[Output], Any]:
        """Returns the outputs to supervise on independent frames, the prediction last, and a `Trace` or None."""
        probabilities = self.encode(inputs, mode)["prediction"]
        return [Output(logit(probabilities.clip(1e-6, 1 - 1e-6)), [])], None

    def encode(self, inputs: Inputs, mode: Mode) -> Any:
        """Returns the per-frame features for `decode`. By default these are already {"prediction": probabilities}."""
        outputs, _ = self.outputs(inputs, mode)
        return {"prediction": nn.sigmoid(outputs[-1].final)}

    def decode(self, encoded: Any, video_ids: Int[Array, " n"], online_rounds: int, mode: Mode) -> NamedMaps:
        """Returns probability maps, "prediction" among them, for all but the first and last `context` frames.

        Frames with equal `video_ids` belong to one video. `online_rounds` counts TENet's online excitation passes.
        """
        return encoded

    def init_forward(self, inputs: Inputs, mode: Mode) -> Any:
        """Runs every layer once, so that `init` creates all variables."""
        return self.encode(inputs, mode)

    def _convert_images(self, images: Array) -> Array:
        """Returns `images` in [0, 255]. The dtype determines their range, which is checked at run time for floats."""
        if images.dtype == jnp.uint8:
            return images
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise InputError(f"images has dtype {images.dtype}; expected uint8 in [0, 255] or floats in [0, 1].")
        if not self.is_initializing():  # `init` reads only the shape
            bounds = jax.lax.stop_gradient(jnp.stack([images.min(), images.max()]))
            if isinstance(bounds, jax.core.Tracer):
                jax.debug.callback(_check_range, bounds)
            else:
                _check_range(bounds)
        return 255 * images.astype(float)


def _check_range(bounds: Array) -> None:
    low, high = bounds.tolist()
    if low < -RANGE_TOLERANCE or high > 1 + RANGE_TOLERANCE:
        raise InputError(f"images has floats in [{low:.3g}, {high:.3g}]; expected unnormalised [0, 1], or uint8.")
