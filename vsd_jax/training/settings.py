"""Configs as flat dicts, and the keys that affect a run's result. Evaluation imports this, so it imports no JAX."""

import json
from collections.abc import Mapping
from typing import Any

from vsd_jax.datasets.specs import resolve_spec
from vsd_jax.migrations import drop_legacy_defaults

# These keys do not affect the trained weights, so they may change when a run resumes.
RESUME_SAFE_KEYS = (
    "log_every",
    "checkpoint_every",
    "parallel",
    "remat",
    "cache_mb",
    "data.eval",
    "eval.protocol",
    "eval.every",
)


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values of the nested `config` by dotted key."""
    flat_config: dict[str, Any] = {}
    for key, value in config.items():
        flat_config |= flatten_config(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat_config


def get_result_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of the nested `config` that affect the result, with dotted keys and JSON value types.

    Label options are removed from the data specs. The data fingerprints detect their effect, and a run must be able to
    resume with an option that restores an earlier release's reading of its labels.
    """
    data = {key: [resolve_spec(spec, keep_options=False) for spec in specs] for key, specs in config["data"].items()}
    flat_config = drop_legacy_defaults(flatten_config(json.loads(json.dumps({**config, "data": data}))))
    return {key: value for key, value in flat_config.items() if key not in RESUME_SAFE_KEYS}
