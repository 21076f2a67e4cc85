"""SANet, supervised: the baseline of stict.py, without its unlabelled video.

python train.py --config=configs/sanet.py         # SBU under data/, scored on ViSha's test set
python train.py --config=configs/sanet.py:demo    # rendered data, no download
python train.py --config=configs/sanet.py:finetune --config.init_from=MODEL --config.data.labelled=PATH
"""

from typing import Any

from ml_collections import ConfigDict
from vsd_jax.configs.common import DINO, common_config


def get_config() -> ConfigDict:
    config = common_config()
    config.method = "supervised"
    config.network = "sanet"
    config.image_size = 352
    config.epochs = 64.0
    config.pretrained = "resnet50"
    config.model = {"encoder": "resnet50", "stages": 4, "width": 64, "ffm": True, "refiner": True, "dam": True}
    config.foreground_weight = 1.0
    config.labelled_stills = 0  # all of them
    config.optimizer.update(learning_rate=3e-3, encoder_share=0.1, freeze_stem=True)
    config.augment.update(flip_x=True, shrink=224 / 352)
    config.data.update(labelled="data/SBU-shadow", objects="", eval="data/ViSha")
    return config


def configure_finetune(config: ConfigDict) -> None:
    """Section 4.2: divides the learning rate and the training length by ten."""
    config.optimizer.learning_rate /= 10
    config.epochs /= 10
    config.steps //= 10
    config.init_from = None  # must be given


SHADOW_LARGE = {
    "network": "lean",
    "pretrained": "dinov2-small",
    "model.encoder": "dinov2-small",
    "model.frozen_stages": 3,
    "image_size": 252,
    "inference.size": 448,
    "steps": 2000,
    "optimizer.cycles": 2,
    "batch_size": 6,
    "checkpoint_every": 200,
    "cache_mb": 2048,
    "inference.steady": True,
    "inference.int8": True,
    "foreground_weight": 4.0,
    "optimizer.encoder_share": 0.03,
    "optimizer.warmup": 0.05,
    "optimizer.weight_decay": 0.02,
    "augment.shrink": 1.0,
    "augment.crop": 0.5,
    "augment.rotate": 10.0,
    "augment.colour": 0.25,
    "augment.cast": 0.35,
    "augment.paste": 0.65,
    "augment.degrade": 0.35,
    "augment.blank": 0.02,
    "data.labelled": "data/SBU-shadow,data/SRD,data/shadow-negatives",
    "set_weights": (10, 5, 1),
    "data.objects": "data/DUTS-objects,data/DAVIS",
    "data.eval": "data/SBU-shadow",
}

VARIANTS: dict[str, Any] = {
    "demo": {
        "image_size": 96,
        "steps": 1000,
        "checkpoint_every": 500,
        "pretrained": "none",
        "model.encoder": "tiny",
        "model.stages": 3,
        "model.width": 16,
        "optimizer.learning_rate": 8e-3,
        "optimizer.encoder_share": 1.0,
        "optimizer.warmup": 0.03,
        "augment.flip_y": True,
        "augment.shrink": 1.0,
        "augment.colour": 0.2,
        "data.labelled": "rendered:shadow-stills",
        "data.eval": "rendered:street-videos",
    },
    "small": {
        "image_size": 224,
        "steps": 1200,
        "checkpoint_every": 200,
        "pretrained": "resnet18",
        "model.encoder": "resnet18",
        "model.width": 32,
        "foreground_weight": 3.0,
        "optimizer.warmup": 0.03,
        "data.eval": "data/SBU-shadow",
    },
    "dino": DINO | {"foreground_weight": 5.0, "augment.shrink": 1.0, "augment.crop": 0.6},
    # The bundled model. `shadow` is the same weights quantized to 5 bits.
    "shadow-large": SHADOW_LARGE,
    "finetune": configure_finetune,
    # The upper part of Table 2
    "ed": {"model.ffm": False, "model.refiner": False, "model.dam": False},
    "ed_ffm": {"model.refiner": False, "model.dam": False},
    "ed_ffm_r": {"model.dam": False},
}
