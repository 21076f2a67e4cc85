"""Resolution of `--config=FILE:VARIANTS` and `--config.KEY=VALUE` into a validated config."""

import hashlib
import json
import math
import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

import vsd_jax.configs
from vsd_jax.datasets.specs import resolve_spec, split_specs
from vsd_jax.errors import InputError, create_unknown_name_error
from vsd_jax.methods import METHODS
from vsd_jax.migrations import ADDED_KEY_DEFAULTS, get_default_network
from vsd_jax.models.encoders import ENCODERS
from vsd_jax.models.precision import DTYPES
from vsd_jax.models.registry import NETWORKS, build_network, get_default_model_config
from vsd_jax.models.weights.model_file import BUNDLED_MODELS, ModelMetadata, read_metadata
from vsd_jax.plugins import load_installed_plugins
from vsd_jax.scoring.protocols import PROTOCOLS
from vsd_jax.training.settings import RESUME_SAFE_KEYS, flatten_config, get_result_settings
from vsd_jax.utils.files import resolve_path

PACKAGED_CONFIGS = "sanet", "stict", "tenet", "moving_shadow"
WEIGHT_SOURCE_KEYS = "pretrained", "init_from", "teacher"  # their values may be file paths
BOOLEAN_STRINGS = {"true": True, "false": False, "1": True, "0": False}
VALID_CHOICES = {
    "parallel": ("jit", "pmap"),
    "dtype": DTYPES,
    "optimizer.name": ("adam", "sgd"),
    "optimizer.schedule": ("linear", "cosine"),
    "model.frozen_stages": (0, 1, 2, 3, 4),
    "model.stages": (3, 4),
    "model.stem_stride": (1, 2, 4),
    "eval.protocol": ("", *PROTOCOLS),
}
COUNT_KEYS = "batch_size", "log_every", "checkpoint_every", "frame_gap", "clip_length", "optimizer.cycles"
WIDTH_KEYS = "model.width", "model.dilated_width", "model.lstm_width", "model.decoder_depth"
VALID_RANGES = {  # inclusive bounds; every other number must be non-negative
    **dict.fromkeys(COUNT_KEYS + WIDTH_KEYS, (1, math.inf)),
    **dict.fromkeys(("augment.shrink", "augment.crop"), (0.1, 1)),
    **dict.fromkeys(("epochs", "foreground_weight"), (0.001, math.inf)),
    "seed": (0, 2**31 - 1),
    "image_size": (32, 2048),
    "window": (3, math.inf),
    **dict.fromkeys(("optimizer.warmup", "ramp", "curriculum.hold", "curriculum.end"), (0, 1)),
    **dict.fromkeys((f"augment.{key}" for key in ("motionless", "cast", "paste", "degrade", "blank", "zoom")), (0, 1)),
    **dict.fromkeys((f"strong.{key}" for key in ("confidence", "memory", "cut_mix", "colour", "hidden")), (0, 1)),
    "strong.zoom": (0, 0.9),
    "branch_pretraining": (0, 0.9),
}


class Recipe(NamedTuple):
    """A resolved config, with its name and the keys that the user set."""

    name: str  # CONFIG-VARIANTS
    config: ConfigDict  # each `data.*` key is a tuple of absolute specs
    overridden_keys: frozenset[str]

    def get_default_workdir(self) -> Path:
        """Returns runs/CONFIG-VARIANTS-HASH, where HASH covers the keys that affect the result."""
        digest_input = get_result_settings(self.config.to_dict()) | {"holds out": not self.config.data.eval}
        return Path("runs") / f"{self.name}-{compute_digest(digest_input)}"

    def create_metadata(self) -> ModelMetadata:
        """Returns the metadata of the trained model. It contains no paths, because model files get shared."""
        config, public_sources = self.config, {"", "none", *BUNDLED_MODELS, *ENCODERS}
        training = {
            key: "a file" if key in WEIGHT_SOURCE_KEYS and value not in public_sources else value
            for key, value in flatten_config(config.to_dict()).items()
            if key not in RESUME_SAFE_KEYS
            and not key.startswith(("data.", "model.", "inference."))
            and (key in WEIGHT_SOURCE_KEYS or os.sep not in str(value))
        }
        metadata = ModelMetadata(config.method, config.model.to_dict(), config.image_size, network_name=config.network)
        return metadata._replace(training=training, inference=dict(config.get("inference", {})))


def load_recipe(spec: str, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Loads a config, applies its variants and then `overrides`, and validates the result.

    Args:
        spec: "CONFIG[:VARIANT,...]", where CONFIG is a packaged config's name or a .py file. Variants apply in order,
            except that those which are functions apply last.
        overrides: Values by dotted key. A string is parsed as the type of the key's default.
    """
    overrides = overrides or {}
    path, variant_names = _parse_config_spec(spec)
    module = runpy.run_path(str(path))
    if "get_config" not in module:
        raise InputError(f"{path} defines no get_config(). Choose from: {', '.join(PACKAGED_CONFIGS)}.")
    config, variants = module["get_config"](), module.get("VARIANTS", {})
    load_installed_plugins()
    base_class = METHODS[config.method].network
    set_network(config, config.get("network") or next(n for n, cls in NETWORKS.items() if issubclass(cls, base_class)))
    for name in variant_names:
        if name not in variants:
            raise create_unknown_name_error("variant", name, variants)
    for variant in sorted((variants[name] for name in variant_names), key=callable):
        if callable(variant):
            variant(config)
        else:
            _apply_overrides(config, variant)
    if "method" in overrides:
        raise InputError(f"The config decides the method. Choose it with --config: {', '.join(PACKAGED_CONFIGS)}.")
    _apply_overrides(config, overrides)
    if config.init_from:  # a module that a variant disabled counts as overridden, so init_from cannot re-enable it
        disabled_keys = {f"model.{key}" for key, value in config.model.items() if value is False}
        _inherit_architecture(config, {*overrides, *disabled_keys})
    _resolve_dependent_keys(config, set(overrides))
    _validate_config(config)
    return Recipe("-".join([path.stem, *variant_names]), config, frozenset(overrides))


def compute_digest(value: Any) -> str:
    """Returns eight hexadecimal digits of the SHA-256 of `value` as JSON. Workdir names contain it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def set_network(config: ConfigDict, name: str) -> None:
    """Replaces the `model.*` keys with those of the network `name`. Keys that already exist keep their values."""
    model_keys = {key: config.model.get(key, default) for key, default in get_default_model_config(name).items()}
    config.network, config.model = name, model_keys


def _parse_config_spec(spec: str) -> tuple[Path, list[str]]:
    head, colon, tail = spec.rpartition(":")
    name, variants = (head, tail) if colon and not tail.endswith(".py") else (spec, "")
    path = Path(vsd_jax.configs.__file__).with_name(f"{name}.py") if name in PACKAGED_CONFIGS else Path(name)
    if not path.expanduser().is_file() or path.suffix != ".py":
        raise InputError(f"There is no config {name}. Pass a .py file or one of: {', '.join(PACKAGED_CONFIGS)}.")
    return path.expanduser(), [variant for variant in variants.split(",") if variant]


def _apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    if "network" in overrides:
        set_network(config, overrides["network"])
    flat_config = flatten_config(config.to_dict())
    for key, value in overrides.items():
        if key not in flat_config:
            raise create_unknown_name_error("config key", key, flat_config)
        try:
            config.update_from_flattened_dict({key: _parse_value(value, flat_config[key])})
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{key} takes a value like {flat_config[key]!r}; got {value!r}.") from None


def _parse_value(value: Any, default: Any) -> Any:
    """Converts a string `value` to the type of `default`. Returns any other value unchanged."""
    if not isinstance(value, str) or default is None:
        return value
    if isinstance(default, tuple):
        return tuple(int(part) for part in value.strip("()[]").split(",") if part.strip())
    return BOOLEAN_STRINGS[value.lower()] if isinstance(default, bool) else type(default)(value)


def _resolve_dependent_keys(config: ConfigDict, overridden_keys: set[str]) -> None:
    """Resets the defaults that `overridden_keys` invalidate, and makes paths absolute."""
    overrides_training_data = any(key.startswith("data.") for key in overridden_keys - {"data.eval"})
    if "epochs" in overridden_keys and "steps" not in overridden_keys:
        config.steps = 0
    if overridden_keys & {"image_size", "inference.size"} == {"image_size"} and "size" in config.get("inference", ()):
        config.inference.size = 0
    if overrides_training_data and "data.eval" not in overridden_keys:
        config.data.eval = ""
    if overrides_training_data and "set_weights" not in overridden_keys and "set_weights" in config:
        config.set_weights = ()
    with config.ignore_type():
        for key, specs in config.data.items():
            config.data[key] = tuple(dict.fromkeys(resolve_spec(spec) for spec in split_specs(specs)))
    if config.get("teacher") and config.teacher not in BUNDLED_MODELS:
        config.teacher = str(resolve_path(config.teacher))
    _resolve_pretrained(config, overridden_keys)


def _resolve_pretrained(config: ConfigDict, overridden_keys: set[str]) -> None:
    """Makes `pretrained` and `model.encoder` agree, unless the user set both."""
    overrides_only_encoder = "model.encoder" in overridden_keys and "pretrained" not in overridden_keys
    if config.init_from or "encoder" not in config.model:
        config.pretrained = "none"
    elif overrides_only_encoder and config.pretrained in {"none", *ENCODERS}:
        config.pretrained = config.model.encoder if ENCODERS[config.model.encoder].hub else "none"
    elif config.pretrained.lower() == "none":
        config.pretrained = "none"
    elif (path := Path(config.pretrained).expanduser()).is_file() and config.pretrained not in ENCODERS:
        config.pretrained = str(path.resolve())
    elif config.pretrained not in ENCODERS:
        names = ", ".join(name for name, encoder in ENCODERS.items() if encoder.hub)
        raise InputError(f"pretrained must be {names}, none or an existing file; got {path}.")
    elif "model.encoder" not in overridden_keys:
        config.model.encoder = config.pretrained


def _inherit_architecture(config: ConfigDict, overridden_keys: set[str]) -> None:
    """Copies the network, image size and inference defaults of the `init_from` model into `config`.

    Raises InputError if an override conflicts with its architecture. `model.frozen_stages` may be overridden. A network
    that extends the model's with more layers takes only the `model.*` keys.
    """
    metadata = read_metadata(config.init_from)
    name, network = metadata.network_name or get_default_network(metadata.method), metadata.build_network()
    is_extension = config.network != name and issubclass(NETWORKS[config.network], NETWORKS[name])
    if "network" in overridden_keys and config.network != name and not is_extension:
        raise InputError(f"init_from sets network={name}. Remove the conflicting override.")
    set_network(config, config.network if is_extension else name)
    for key in get_default_model_config(name):
        if f"model.{key}" not in overridden_keys:
            config.model[key] = getattr(network, key)
        elif key != "frozen_stages" and config.model[key] != (value := getattr(network, key)):
            raise InputError(f"init_from sets model.{key}={value}. Remove the conflicting override or variant.")
    if config.init_from not in BUNDLED_MODELS:
        config.init_from = str(resolve_path(config.init_from))
    if is_extension:
        return
    if "image_size" not in overridden_keys:
        config.image_size = metadata.image_size
    for key in (key for key in config.get("inference", ()) if f"inference.{key}" not in overridden_keys):
        config.inference[key] = metadata.inference.get(key, ADDED_KEY_DEFAULTS[f"inference.{key}"])


def _validate_config(config: ConfigDict) -> None:
    """Raises InputError if a value is out of range or conflicts with another key."""
    choices = {**VALID_CHOICES, **METHODS[config.method].choices}
    for key, value in flatten_config(config.to_dict()).items():
        low, high = VALID_RANGES.get(key, (0, math.inf))
        if value is None:
            raise InputError(f"This variant needs --config.{key}=VALUE.")
        if key in choices and value not in choices[key]:
            raise create_unknown_name_error(key, str(value), filter(None, map(str, choices[key])))
        if isinstance(value, int | float) and not (math.isfinite(value) and low <= value <= high):
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InputError(f"{key} must be {allowed}; got {value}.")
        if key == "model.decoder_widths" and (len(value) != 4 or min(value) < 1):
            raise InputError(f"{key} must be four positive widths; got {value}.")
    if (size := config.get("inference", {}).get("size")) and not 32 <= size <= 2048:
        raise InputError(f"inference.size must be 0, or from 32 to 2048; got {size}.")
    if bool(config.get("teacher")) != bool(config.data.get("taught")):
        raise InputError("teacher=MODEL labels the frames of data.taught=PATH. Set both keys or neither.")
    if (config.augment.get("cast") or config.augment.get("paste")) and not config.data.get("objects"):
        raise InputError("augment.cast and augment.paste require data.objects=PATH, the source of their shapes.")
    method, network = METHODS[config.method], build_network(config.network, config.model.to_dict())
    if not method.can_train(type(network)):
        supported = ", ".join(name for name, cls in NETWORKS.items() if method.can_train(cls))
        raise InputError(f"The method {config.method} cannot train the network {config.network}. Use: {supported}.")
    if network.encoder_name:
        ENCODERS[network.encoder_name]  # raises InputError for an unknown encoder
    method.check(config, network)
