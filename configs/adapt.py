"""The config of `vsd adapt`, which supplies the model and the data: a short fine-tuning with the encoder frozen.

vsd adapt clip.mp4 --labels=labels --model=shadow --output=mine.safetensors --config.steps=600
"""

from ml_collections import ConfigDict
from vsd_jax.configs.common import common_config


def get_config() -> ConfigDict:
    config = common_config()
    config.update(method="adapt", pretrained="none", image_size=0, model={})  # taken from the source model
    config.update(steps=300, batch_size=1)  # if frames are held out, only the second half of the steps uses them
    config.views = 40  # augmented views, over all labelled frames. The encoder runs once per view
    config.foreground_weight = 2.0
    config.optimizer.update(learning_rate=5e-3, warmup=0.1)
    config.augment = {"flip_x": True, "flip_y": False, "crop": 0.7, "colour": 0.1}
    config.data.labelled = ""
    return config
