"""TENet: video salient object detection with triple excitation.

python train.py --config=configs/tenet.py         # the paper: DUTS, DAVIS and DAVSOD under data/
python train.py --config=configs/tenet.py:demo    # rendered data, no download
python train.py --config=configs/tenet.py:small --config.data.images=PATH --config.data.videos=PATH
"""

from typing import Any

from ml_collections import ConfigDict
from vsd_jax.configs.common import DINO, common_config


def get_config() -> ConfigDict:
    config = common_config()
    config.method = "tenet"
    config.network = "tenet"
    config.image_size = 256
    config.epochs = 15.0
    config.clip_length = 4
    config.curriculum = {"hold": 2 / 15, "end": 10 / 15}  # Eq. 3, as fractions of the run
    config.branch_pretraining = 0.0
    config.pretrained = "resnet34"
    config.model = {
        "encoder": "resnet34",
        "stages": 4,
        "stem_stride": 1,
        "dilated_width": 128,
        "lstm_width": 256,
        "decoder_widths": (512, 256, 128, 64),
        "decoder_depth": 3,
        "spatial_excitation": True,
        "temporal_excitation": True,
        "learned_maps": True,
    }
    config.optimizer.update(
        name="sgd", learning_rate=5e-4, final_learning_rate=1e-6, schedule="cosine", weight_decay=5e-4
    )
    config.augment.update(flip_x=True, flip_y=True)
    config.data.update(images="data/DUTS-TR", videos="data/DAVIS,data/DAVSOD", objects="")
    config.data.eval = "data/DAVIS,data/DAVSOD"
    return config


ADAMW = {"optimizer.name": "adam", "optimizer.weight_decay": 0.01, "optimizer.warmup": 0.05}

SALIENCY_LARGE = ADAMW | {
    "network": "lean-tenet",
    "pretrained": "dinov2-small",
    "model.encoder": "dinov2-small",
    "model.frozen_stages": 3,
    "image_size": 252,
    "inference.size": 336,
    "steps": 4000,
    "optimizer.cycles": 2,
    "batch_size": 6,
    "clip_length": 1,
    "checkpoint_every": 200,
    "cache_mb": 2048,
    "inference.steady": True,
    "inference.sharp": True,
    "inference.int8": True,
    "inference.refine": True,
    "curriculum.hold": 0.0,
    "curriculum.end": 0.025,
    "optimizer.learning_rate": 3e-3,
    "optimizer.schedule": "linear",
    "optimizer.encoder_share": 0.02,
    "augment.flip_y": False,
    "augment.crop": 0.55,
    "augment.zoom": 0.3,
    "augment.colour": 0.25,
    "augment.animate": True,
    "augment.motionless": 0.4,
    "augment.paste": 0.25,
    "augment.degrade": 0.25,
    "augment.blank": 0.01,
    "data.images": "data/DUTS-split",
    "data.videos": "data/DAVIS-480p",
    "set_weights": (2, 1),
    "data.objects": "data/DUTS-split,data/DAVIS-480p",
    "data.eval": "data/DAVIS,data/DUTS-split",
}

VARIANTS: dict[str, Any] = {
    "demo": ADAMW
    | {
        "image_size": 64,
        "steps": 500,
        "batch_size": 2,
        "checkpoint_every": 250,
        "pretrained": "none",
        "model.encoder": "tiny",
        "model.stages": 3,
        "model.stem_stride": 2,
        "model.dilated_width": 8,
        "model.lstm_width": 16,
        "model.decoder_widths": (32, 24, 16, 8),
        "model.decoder_depth": 1,
        "optimizer.learning_rate": 5e-3,
        "data.images": "rendered:salient-stills",
        "data.videos": "rendered:salient-videos",
        "data.eval": "rendered:salient-videos",
    },
    "small": ADAMW
    | {
        "image_size": 192,
        "steps": 1000,
        "batch_size": 2,
        "checkpoint_every": 100,
        "pretrained": "resnet18",
        "model.encoder": "resnet18",
        "model.stages": 3,
        "model.stem_stride": 4,
        "model.dilated_width": 32,
        "model.lstm_width": 32,
        "model.decoder_widths": (96, 48, 24, 8),
        "model.decoder_depth": 1,
        "optimizer.learning_rate": 2e-3,
        "optimizer.encoder_share": 0.1,
        "optimizer.freeze_stem": True,
        "augment.flip_y": False,
        "augment.crop": 0.7,
        "augment.colour": 0.2,
        "data.videos": "data/DAVIS",
        "data.eval": "data/DAVIS",
    },
    "dino": ADAMW | DINO | {"optimizer.learning_rate": 2e-3},
    # The bundled model. `saliency` is the same weights quantized to 5 bits.
    "saliency-large": SALIENCY_LARGE,
    # Fine-tunes a trained model to ignore static distractors, such as an audience
    "bystanders": {
        "init_from": None,  # must be given
        "steps": 350,
        "optimizer.cycles": 1,
        "seed": 1,
        "curriculum.end": 0.0,
        "optimizer.learning_rate": 2e-3,
        "augment.paste": 0.5,
    },
    # Table 2. Its online columns are `--online=N` and `--oracle` at evaluation.
    "spatial_only": {"model.temporal_excitation": False},
    "temporal_only": {"model.spatial_excitation": False},
    # Table 3. Its last row is the default.
    "baseline": {"model.spatial_excitation": False, "model.temporal_excitation": False},
    "curriculum": {"model.learned_maps": False},
    "learned": {"curriculum.hold": 0.0, "curriculum.end": 0.0, "branch_pretraining": 1 / 3},
}
