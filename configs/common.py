"""The config keys that all methods have. docs/configs.md explains each."""

from dataclasses import asdict

from ml_collections import ConfigDict

from vsd_jax.pipeline.augmentations.transforms import Augmentation

DINO = {"pretrained": "dinov2-small", "model.encoder": "dinov2-small", "model.stages": 4, "model.frozen_stages": 4}


def common_config() -> ConfigDict:
    return ConfigDict(
        {
            "network": "",  # empty selects the first registered network that the method can train
            "seed": 0,
            "batch_size": 4,
            "set_weights": (),  # empty samples each data set in proportion to its size
            "steps": 0,  # 0 derives the number of steps from `epochs`
            "init_from": "",
            "teacher": "",
            "log_every": 50,
            "checkpoint_every": 1000,
            "parallel": "jit",
            "dtype": "auto",
            "remat": False,
            "cache_mb": 512,
            "augment": asdict(Augmentation()),
            "optimizer": {
                "name": "adam",
                "learning_rate": 1e-3,
                "final_learning_rate": 0.0,
                "schedule": "linear",
                "warmup": 0.0,
                "cycles": 1,
                "weight_decay": 0.0,
                "encoder_share": 1.0,
                "freeze_stem": False,
            },
            "data": {"eval": "", "taught": ""},
            "inference": {"size": 0, "steady": False, "sharp": False, "refine": False, "int8": False},
            "eval": {"protocol": "", "every": 0},
        }
    )
