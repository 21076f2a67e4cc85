"""The arguments that several commands share: model options, config overrides and output paths."""

import argparse
from pathlib import Path
from typing import Any

from vsd_jax.errors import InputError
from vsd_jax.utils.files import parse_local_path, prepare_output_path


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    """Adds --plugin. For a command that has it, `main` configures JAX and loads the plug-ins before `run`."""
    text = "a file that registers your own encoders, networks or methods; may be repeated"
    parser.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help=text)


def add_map_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--map", metavar="NAME", help="the network's map to use, such as `object` for shadow-moving")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--refine", action=switch, help="run a second pass on crops around the subjects (default: set by the model)")
    add("--steady", action=switch, help="apply temporal smoothing along the optical flow (default: set by the model)")
    add("--sharp", action=switch, help="align the mask's edges with the frame's (default: set by the model)")
    add("--size", type=int, metavar="N", help="the side of the network's input in pixels; larger is finer and slower")
    add("--online", type=int, metavar="N", help="TENet's rounds of online excitation (default: 0)")
    add("--dtype", choices=["auto", "float32", "bfloat16", "int8"], help="the compute precision (default: auto)")
    add("--runtime", choices=["auto", "jax", "onnx"], help="the inference backend (default: onnx on a CPU, else jax)")
    interval = (
        "run the network on every Nth frame, or where the flow fails, and interpolate (default: set by the model)"
    )
    add("--keyframe-interval", metavar="N|auto", help=interval)
    add("--reference-frame", type=parse_path_argument, metavar="IMAGE", help="a fixed camera's background")
    add_map_flag(parser)
    add_plugin_flag(parser)


def get_model_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords for `load` that were set on the command line."""
    names = (
        "refine",
        "steady",
        "sharp",
        "size",
        "online",
        "dtype",
        "runtime",
        "keyframe_interval",
        "reference_frame",
        "map",
    )
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def parse_overrides(arguments: list[str]) -> dict[str, str]:
    """Parses `--config.KEY=VALUE` and `--config.KEY VALUE` arguments into values by key."""
    overrides, remaining = {}, iter(arguments)
    for argument in remaining:
        key, equals, value = argument.removeprefix("--config.").partition("=")
        if not argument.startswith("--config."):
            raise InputError(f"Unknown argument {argument}. A config key is set as --config.KEY=VALUE.")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{argument} has no value. Write {argument}=VALUE.")
        overrides[key] = value
    return overrides


def parse_path_argument(text: str) -> Path:
    """Converts an argument to a local path, for argparse's `type=`. Rejects URLs."""
    try:
        return parse_local_path(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_table_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--table", type=parse_path_argument, metavar="FILE", help="save scores as .md, .csv or .tex")


def add_output_arguments(parser: argparse.ArgumentParser, metavar: str) -> None:
    """Adds the `output` and `--overwrite` arguments of a command that converts a model file."""
    parser.add_argument("output", type=parse_path_argument, metavar=metavar)
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output, but never the input")


def resolve_output_path(args: argparse.Namespace, source: Path) -> Path:
    """Returns the output path, with its directory created. Rejects `source`, and unrequested overwrites."""
    return prepare_output_path(args.output.expanduser(), source, args.overwrite)
