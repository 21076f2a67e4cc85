"""Moving shadows and objects from a fixed camera. docs/moving-shadows.md describes the model.

python train.py --config=configs/moving_shadow.py         # on top of `shadow-large`, with the data of docs/models.md
python train.py --config=configs/moving_shadow.py:demo    # rendered data, no download
"""

from typing import Any

from ml_collections import ConfigDict
from vsd_jax.configs.common import common_config


def get_config() -> ConfigDict:
    config = common_config()
    config.method = "moving-shadow"
    config.network = "moving-shadow"
    config.init_from = "shadow-large"
    config.pretrained = "none"
    config.model = {}
    config.image_size = 168
    config.epochs = 1.0
    config.steps = 2000
    config.batch_size = 8
    config.checkpoint_every = 250
    config.cache_mb = 1024
    config.foreground_weight = 3.0
    config.set_weights = (4, 1, 1)
    config.optimizer.update(learning_rate=5e-3, warmup=0.03, weight_decay=0.02)
    config.augment.update(flip_x=True, crop=0.4, colour=0.3)
    config.inference.update(size=304, int8=True)
    config.data.update(scenes="data/SRD,data/SBU-shadow,data/shadow-negatives", objects="data/DUTS-objects,data/DAVIS")
    config.data.eval = "data/CDnet-test"  # from examples/prepare_cdnet.py
    return config


VARIANTS: dict[str, Any] = {
    # The single-image detector has random weights here, so only the comparison with the background counts.
    "demo": {
        "init_from": "",
        "model.encoder": "tiny",
        "model.stages": 3,
        "model.width": 16,
        "image_size": 64,
        "inference.size": 0,
        "steps": 300,
        "set_weights": (),
        "data.scenes": "rendered:shadow-stills",
        "data.objects": "rendered:salient-stills",
        "data.eval": "rendered:street-videos",
    },
}
