"""DINOv2 (Oquab et al., 2024), a vision transformer, as an encoder with a small convolutional path for fine detail."""

from functools import cache, partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from vsd_jax.models.convolution import Features, compute_einsum
from vsd_jax.models.encoders.base import Encoder, Hub, Pyramid
from vsd_jax.models.layers import Dense, LayerNorm, Mode, PatchEmbed, Unit, resize_bilinear, resize_to, scan_blocks

Tokens = Float[Array, "n t c"]
PATCH_SIZE, GRID_SIZE, HEAD_DIM = 14, 37, 64  # the position embeddings form a square grid of GRID_SIZE

# Our layer and variable names, mapped to those of Hugging Face's transformers
STEM_NAMES = {
    "stem/kernel": "embeddings.patch_embeddings.projection.weight",
    "stem/bias": "embeddings.patch_embeddings.projection.bias",
    "stem_class": "embeddings.cls_token",
    "stem_positions": "embeddings.position_embeddings",
    "stem_norm/scale": "layernorm.weight",  # the final norm, applied to every stage's output
    "stem_norm/bias": "layernorm.bias",
}
BLOCK_NAMES = {
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "output": "attention.output.dense",
    "widen": "mlp.fc1",
    "narrow": "mlp.fc2",
    "norm1": "norm1",
    "norm2": "norm2",
    "gain1": "layer_scale1.lambda1",
    "gain2": "layer_scale2.lambda1",
}
SUFFIXES = {"kernel": ".weight", "scale": ".weight", "bias": ".bias", "": ""}


class TransformerBlock(nn.Module):
    """A pre-norm attention and MLP block with layer scale. Returns (tokens, None), as `scan_blocks` requires."""

    @nn.compact
    def __call__(self, x: Tokens, mode: Mode) -> tuple[Tokens, None]:
        width = x.shape[-1]
        y = LayerNorm(name="norm1")(x)
        query, key, value = (Dense(width, name=name)(y, mode) for name in ("query", "key", "value"))
        y = compute_attention(query, key, value, mode)
        x += self.param("gain1", nn.initializers.ones, (width,)) * Dense(width, name="output")(y, mode)
        y = nn.gelu(Dense(4 * width, name="widen")(LayerNorm(name="norm2")(x), mode), approximate=False)
        return x + self.param("gain2", nn.initializers.ones, (width,)) * Dense(width, name="narrow")(y, mode), None


def compute_attention(query: Tokens, key: Tokens, value: Tokens, mode: Mode) -> Tokens:
    """Computes multi-head scaled dot-product attention, with `HEAD_DIM` channels per head."""
    q, k, v = (x.reshape(*x.shape[:2], -1, HEAD_DIM) for x in (query, key, value))
    if mode.dtype == "bfloat16" and not mode.portable and has_fused_attention():
        return _compute_fused_attention(*(x.astype(mode.dtype) for x in (q, k, v))).reshape(query.shape)
    q, k, v = (x.swapaxes(1, 2) for x in (q * HEAD_DIM**-0.5, k, v))
    weights = jax.nn.softmax(compute_einsum("nhqc,nhkc->nhqk", q, k, mode.dtype))
    return compute_einsum("nhqk,nhkc->nhqc", weights, v, mode.dtype).swapaxes(1, 2).reshape(query.shape)


@jax.custom_jvp
def _compute_fused_attention(query: Array, key: Array, value: Array) -> Array:
    """Runs cuDNN's attention, or XLA's where it is differentiated.

    JAX rejects cuDNN's gradient for an odd token count, which an even patch grid and the class token add up to.
    """
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


_compute_fused_attention.defjvp(partial(jax.jvp, partial(jax.nn.dot_product_attention, implementation="xla")))


def has_fused_attention() -> bool:
    """Returns whether cuDNN's fused attention is available, which needs an NVIDIA Ampere GPU or newer."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8


class DINOv2(Encoder):
    """Each stage is a quarter of the blocks. Stages 1 and 2 are concatenated with convolutional features."""

    width: int = 384
    depth: int = 12
    unused = r"embeddings\.mask_token|encoder\.layer\."  # the latter for blocks beyond `depth`

    @nn.compact
    def __call__(self, images: Features, mode: Mode) -> Pyramid:
        stages = self._run_transformer(images, mode)
        fine = [images]  # at strides 1, 2, 4 and 8
        for index, width in enumerate((16, 24, 32), start=1):
            fine.append(Unit(width, stride=2, name=f"fine{index}")(fine[-1], mode))
        for index, level in enumerate(fine[2:]):
            projected = Unit(level.shape[-1], 1, name=f"squeeze{index + 1}")(stages[index], mode)
            stages[index] = jnp.concatenate([level, resize_to(projected, level)], axis=-1)
        return Pyramid(fine[1], fine[2], stages)

    @nn.nowrap
    def _run_transformer(self, images: Features, mode: Mode) -> list[Features]:
        """Returns the normalised patch tokens after each stage. `images` are resized to a multiple of the patch."""
        rows, columns = (max(1, round(side / PATCH_SIZE)) for side in images.shape[1:3])
        images = resize_bilinear(images, (rows * PATCH_SIZE, columns * PATCH_SIZE))
        patches = PatchEmbed(self.width, PATCH_SIZE, name="stem")(images, mode)
        token = self.param("stem_class", nn.initializers.normal(0.02), (1, 1, self.width))
        positions = self.param("stem_positions", nn.initializers.normal(0.02), (1, 1 + GRID_SIZE**2, self.width))
        grid = positions[0, 1:].reshape(GRID_SIZE, GRID_SIZE, -1)
        patches += jnp.einsum("hwc,ih,jw->ijc", grid, *map(_get_bicubic_matrix, (rows, columns)), precision="highest")
        token = jnp.broadcast_to(token + positions[:, :1], (images.shape[0], 1, self.width))
        x = jnp.concatenate([token, jax.lax.collapse(patches, 1, 3)], axis=1)
        norm, stages = LayerNorm(name="stem_norm"), []
        for stage in range(1, self.stages + 1):
            x, _ = scan_blocks(TransformerBlock, self.depth // 4, mode)(name=f"layer{stage}")(x, mode)
            stages.append(norm(x[:, 1:]).reshape(patches.shape))
        return stages

    def source(self, path: str) -> str | list[str]:
        if path in STEM_NAMES:
            return STEM_NAMES[path]
        stage, layer, leaf = [*path.removeprefix("layer").split("/"), ""][:3]
        blocks = np.arange(self.depth).reshape(4, -1)[int(stage) - 1]
        return [f"encoder.layer.{block}.{BLOCK_NAMES[layer]}{SUFFIXES[leaf]}" for block in blocks]


@cache
def _get_bicubic_matrix(length: int) -> np.ndarray:
    """Returns the matrix that resizes the position grid to `length` as PyTorch does (a = -0.75; JAX uses -0.5)."""
    centres = (np.arange(length)[:, None] + 0.5) * GRID_SIZE / length - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    a, d = -0.75, np.abs(taps - centres)
    weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("it,itj->ij", weights, np.eye(GRID_SIZE)[taps.clip(0, GRID_SIZE - 1)]).astype(np.float32)


SMALL_WEIGHTS = Hub(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
BASE_WEIGHTS = Hub(
    "facebook/dinov2-base",
    "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
)
ENCODERS: dict[str, Encoder] = {
    "dinov2-small": DINOv2(SMALL_WEIGHTS),
    "dinov2-small-8": DINOv2(SMALL_WEIGHTS, depth=8),  # the first eight blocks
    "dinov2-base": DINOv2(BASE_WEIGHTS, width=768),
}
