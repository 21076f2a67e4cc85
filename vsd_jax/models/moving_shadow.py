"""A network for fixed cameras, which compares each frame with a background image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from vsd_jax.models.layers import (
    Features,
    Head,
    Mode,
    Unit,
    he_alternating,
    normalise,
    resize_bilinear,
    resize_to,
    unit_range,
)
from vsd_jax.models.lean import Lean
from vsd_jax.models.network import Inputs, NamedMaps, NetworkResult, Output
from vsd_jax.ops import MapBatch, check_shape

BRIGHTNESS_OFFSET = 0.04  # keeps noise in black pixels from dominating the log ratio
LOG_RATIO_GAIN = 4  # makes a shadow at 0.8 of the background's brightness an input of about -1
FAINT_SHADOW_GAIN = 16  # makes 0.95 of that brightness about -0.7, after averaging the colour channels
DETECTOR_LOGIT_SCALE = 4  # keeps the tanh of a confident logit from saturating
INFERENCE_DETECTOR_WEIGHT = 2  # the detector is more reliable on real vehicles than on the composites' dark objects
MAX_DETECTOR_SIDE = 252  # the transformer takes most of the time, so only the U-Net reads a larger input


class ComparisonUNet(nn.Module):
    """Maps the stacked frame, background and log ratio to logits. Semantic features enter at stride 16.

    The logits are "moving", and "conditional": that a pixel is a shadow and not an object, given that it moves.
    """

    widths: tuple[int, ...] = (24, 40, 64, 64)  # at strides 2, 4, 8 and 16

    @nn.compact
    def __call__(self, pixels: Features, semantic_features: Features, mode: Mode) -> NamedMaps:
        x, levels = pixels, []
        for index, width in enumerate(self.widths):
            x = Unit(width, stride=2, name=f"down{index}")(x, mode)
            levels.append(x := Unit(width, name=f"encode{index}")(x, mode))
        x = levels.pop() + resize_to(Unit(x.shape[-1], 1, name="semantic")(semantic_features, mode), x)
        for dilation in 1, 2:
            x += Unit(x.shape[-1], dilation=dilation, name=f"context{dilation}")(x, mode)
        for index, level in reversed(list(enumerate(levels))):
            x = resize_to(Unit(level.shape[-1], 1, name=f"project{index}")(x, mode), level)
            x = Unit(level.shape[-1], name=f"decode{index}")(level + x, mode)
        size = pixels.shape[1:3]
        return {name: Head(he_alternating, name=name)(x, size, mode) for name in ("moving", "conditional")}


class MovingShadowNet(Lean):
    """Detects moving shadows, and moving objects without their shadows. Static shade is in neither map.

    The inherited single-image shadow detector is frozen. Its map and its encoder's features are the semantic evidence
    of a small U-Net, which also reads the frame, the background and their log ratio.
    """

    frozen_stages: int = 4
    uses_background: ClassVar[bool] = True

    def setup(self) -> None:
        super().setup()
        self.comparison = ComparisonUNet()

    def __call__(  # type: ignore[override]
        self, images: Array, background: Array, *, train: bool = False, **mode_options: Any
    ) -> NetworkResult:
        """Returns the moving shadows as `logits`, and `object_logits`. See `Network.__call__` for the arguments.

        `background` shows each image's scene without moving objects, and has the shape of `images`.
        """
        check_shape(("N", "H", "W", 3), images=images)
        check_shape(images.shape, background=background)
        frames, background = self._convert_images(images), self._convert_images(background)
        logits = self.compare_frames(frames, background, frames, Mode(train, **mode_options))
        return NetworkResult(logits["shadow"], [Output(logits["shadow"], [])], object_logits=logits["object"])

    def encode(self, inputs: Inputs, mode: Mode) -> NamedMaps:
        assert inputs.background is not None
        logits = self.compare_frames(inputs.frames, inputs.background, inputs.frames, mode)
        return {"prediction": nn.sigmoid(logits["shadow"]), "object": nn.sigmoid(logits["object"])}

    def compare_frames(self, frames: Array, background: Array, semantic_frames: Array, mode: Mode) -> NamedMaps:
        """Returns the U-Net's logits, and "shadow" and "object", which partition the moving pixels.

        The images are on 0..255. The single-image detector reads `semantic_frames`, which are `frames` except in
        training. Where it finds a shadow, its logit adds to the conditional logit, with a higher weight in inference.
        """
        shadows, features = lax.stop_gradient(self._detect_shadows(semantic_frames, replace(mode, train=False)))
        log_ratio = jnp.log((unit_range(frames) + BRIGHTNESS_OFFSET) / (unit_range(background) + BRIGHTNESS_OFFSET))
        denoised = nn.avg_pool(log_ratio.mean(-1, keepdims=True), (3, 3), padding="SAME")
        ratios = log_ratio, jnp.tanh(LOG_RATIO_GAIN * log_ratio), jnp.tanh(FAINT_SHADOW_GAIN * denoised)
        pixels = normalise(frames), normalise(background), *ratios, jnp.tanh(shadows / DETECTOR_LOGIT_SCALE)[..., None]
        logits = self.comparison(jnp.concatenate(pixels, axis=-1), features, mode)
        detector_weight = 1 if mode.train else INFERENCE_DETECTOR_WEIGHT
        moving, conditional = logits["moving"], logits["conditional"] + detector_weight * nn.relu(shadows)
        maps = {"shadow": jnp.minimum(moving, conditional), "object": jnp.minimum(moving, -conditional)}
        return maps | {"moving": moving, "conditional": conditional}

    @nn.nowrap
    def is_frozen(self, path: Sequence[str]) -> bool:
        return "comparison" not in path

    def _detect_shadows(self, frames: Array, mode: Mode) -> tuple[MapBatch, Features]:
        """Returns the single-image detector's logits, and the features of the encoder's last two stages."""
        size = frames.shape[1:3]
        frames = resize_bilinear(frames.astype(float), tuple(min(side, MAX_DETECTOR_SIDE) for side in size))
        pyramid = self.backbone(normalise(frames), mode)
        *levels, deepest = self.squeeze(pyramid, mode)
        features = [resize_to(stage, deepest) for stage in pyramid.stages[-2:]]
        return self.decoder(levels, deepest, size, mode), jnp.concatenate(features, axis=-1)
