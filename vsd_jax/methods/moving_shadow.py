"""Supervised training of `MovingShadowNet` on composites, in which shadows and objects move over a background."""

from collections import OrderedDict
from functools import partial

import jax
from jax import Array
from ml_collections import ConfigDict

from vsd_jax.losses import ppa_loss
from vsd_jax.methods import supervised
from vsd_jax.methods.base import Batch, Method, Setup, Tree
from vsd_jax.models.layers import unit_range
from vsd_jax.models.moving_shadow import MovingShadowNet
from vsd_jax.pipeline.streams import FixedCameraFrames, Objects, Stream

SHADOW_WEIGHT = 1.5  # relative to objects, which cover more pixels in real video


def create_streams(config: ConfigDict) -> dict[str, Stream]:
    """Returns the stream of composites, and the source of the objects in them."""
    return {"composites": FixedCameraFrames(("scenes",)), "objects": Objects(("objects",))}


def compute_loss(setup: Setup, batch_stats: Tree, batch: Batch, params: Tree) -> tuple[Array, Tree]:
    """Returns the sum of three PPA losses (STICT's Eq. 9), and (updated `batch_stats`, metrics).

    They are for the moving pixels, for the shadows among those, and for the shadows among all pixels. The first has
    `foreground_weight`, because moving pixels are rare.
    """
    examples = batch["composites"]
    inputs = examples["frames"], examples["backgrounds"], examples["semantic_frames"]
    logits, batch_stats = setup.apply(params, batch_stats, *inputs, method="compare_frames")
    shadow, objects, valid = (unit_range(examples[name]) for name in ("shadow", "object", "valid"))
    moving, weight = (shadow + objects).clip(max=1), setup.config.foreground_weight
    conditional = shadow / moving.clip(1e-3)
    losses = {
        "moving_loss": ppa_loss(logits["moving"], moving, weight, valid).mean(),
        "conditional_loss": ppa_loss(logits["conditional"], conditional, SHADOW_WEIGHT, valid * moving).mean(),
        "shadow_loss": ppa_loss(logits["shadow"], shadow, 1, valid).mean(),
    }
    loss = losses["moving_loss"] + losses["conditional_loss"] + losses["shadow_loss"]
    maps = {name: jax.nn.sigmoid(logits[name]) for name in ("shadow", "object")}
    images = OrderedDict(frame=inputs[0], background=inputs[1], **maps)
    return loss, (batch_stats, losses | {"loss": loss, "pictures": {"composites": images}})


METHOD = Method(MovingShadowNet, create_streams, supervised.init, partial(supervised.train_step, loss_fn=compute_loss))
