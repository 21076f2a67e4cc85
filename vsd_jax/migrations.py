"""Compatibility with model files and workdirs that earlier releases wrote. Imports no JAX.

A "record" is a workdir's parsed config.json. Flat config keys are dotted, as in `--config.KEY`.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from vsd_jax.errors import InputError

FORMAT_VERSION = 2  # of model files and workdirs

# Add each new config key here, with the JSON value that reproduces the behaviour from before the key existed. At that
# value the key is omitted from the workdir hash and the resume check, so existing runs keep their workdirs and resume.
ADDED_KEY_DEFAULTS: dict[str, Any] = {
    # Added in format version 2.
    **dict.fromkeys(("augment.motionless", "augment.cast", "augment.paste", "augment.degrade", "augment.blank"), 0),
    **dict.fromkeys(("model.frozen_stages", "model.map_size", "inference.size", "labelled_stills"), 0),
    **dict.fromkeys(("model.rgb_only", "model.pretrained_flow", "model.drop_motion"), True),
    **dict.fromkeys(("inference.steady", "inference.sharp", "inference.int8", "log_shares"), False),
    "teacher": "",
    "data.objects": [],
    "data.taught": [],
    # Added since.
    "augment.zoom": 0,
    "inference.refine": False,
    "set_weights": [],
    "optimizer.cycles": 1,
}
VERSION_1_DEMO_DATASETS = {"rendered:street-videos": "rendered:shadow-videos"}  # current spec: version 1 spec


def check_format_version(path: Path, version: int) -> None:
    """Raises InputError if the file at `path` has a newer format `version` than this release reads."""
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; expected at most {FORMAT_VERSION}. Upgrade vsd-jax.")


def get_default_network(method: str) -> str:
    """Returns the network name for a file that stores only its `method`, as version 1 files do."""
    return {"supervised": "sanet", "stict": "sanet"}.get(method, method)


def migrate_tensor_names[T](tensors: Mapping[str, T]) -> dict[str, T]:
    """Renames the version 1 encoder scope `resnet` to `backbone` in a model's or checkpoint's flat `tensors`."""
    encoder_scope = re.compile(r"(?<=[./])resnet(?=[./](stem|new_stem|layer\d_))")
    return {encoder_scope.sub("backbone", name): tensor for name, tensor in tensors.items()}


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Returns `record` with the fields that version 1 did not store.

    Version 1 matched evaluation data by path and not by content. Its runs must resume on the same training frames, so
    `by_content` is false for them.
    """
    run = {"by_content": False, "started_from": {}} | record["run"]
    return {"network": get_default_network(record["method"])} | record | {"run": run}


def drop_legacy_defaults(flat_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `flat_config` without the keys whose value is what their absence from an older config implies."""
    implied = ADDED_KEY_DEFAULTS | {"network": get_default_network(flat_config["method"])}
    return {key: value for key, value in flat_config.items() if (key, value) not in implied.items()}


def get_original_values(
    config: Mapping[str, Any], record: Mapping[str, Any], overridden_keys: Collection[str], bundled: Collection[str]
) -> dict[str, Any]:
    """Returns the flat config values that a run needs to resume after a release replaced its inputs.

    A run keeps the demo videos that it trained on, and the architecture of the bundled model that it started from.

    Args:
        config: The nested config that the run's command produces now.
        record: The run's migrated record.
        overridden_keys: The keys that the command sets, which keep their values.
        bundled: The names of the bundled models.
    """
    values: dict[str, Any] = {}
    for key, specs in config["data"].items():
        old_specs = [VERSION_1_DEMO_DATASETS.get(spec, spec) for spec in specs]
        if f"data.{key}" not in overridden_keys and record["data"].get(key) == old_specs != list(specs):
            values[f"data.{key}"] = tuple(old_specs)
    if values.keys() == {"data.eval"}:  # a run that did not train on the old videos is evaluated on the new ones
        values = {}
    if config["init_from"] in bundled and record.get("init_from") == config["init_from"]:
        values |= {key: value for key, value in ADDED_KEY_DEFAULTS.items() if key.startswith("inference.")}
        values |= {"network": record["network"], "image_size": record["image_size"], "model.frozen_stages": 0}
        for section in ("model", "inference"):
            for key, value in record.get(section, {}).items():
                values[f"{section}.{key}"] = tuple(value) if isinstance(value, list) else value
    return {key: value for key, value in values.items() if key == "network" or key not in overridden_keys}


def matches_eval_source(source_file: Path, source: str, is_run_target: bool) -> bool:
    """Returns whether an existing results directory belongs to the data set whose source.json text is `source`.

    Version 1 wrote no `source_file`, so a directory without one belongs to one of the run's own evaluation targets.
    """
    return source_file.read_bytes() == source.encode() if source_file.exists() else is_run_target
