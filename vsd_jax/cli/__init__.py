"""The `vsd` command line. Each subcommand's module is imported only when that subcommand runs."""

import argparse
import importlib
import io
import sys

from vsd_jax.cli import runtime
from vsd_jax.cli.arguments import parse_overrides
from vsd_jax.errors import InputError
from vsd_jax.plugins import load_plugins
from vsd_jax.training.signals import StoppedBySignal

COMMANDS = {  # name: (module, summary)
    "train": ("train", "train a model or resume a run, then evaluate it"),
    "adapt": ("adapt", "fine-tune a model on a few labelled frames of your video"),
    "suggest": ("suggest", "select the most useful frames to label"),
    "eval": ("evaluate", "evaluate runs or models, and write a report"),
    "predict": ("predict", "predict masks for images or video"),
    "score": ("score", "score any tool's predictions against the ground truth"),
    "inspect": ("inspect", "describe a data set and list its problems"),
    "prepare": ("prepare", "pack a data set into TFDS shards"),
    "ablate": ("ablate", "train config variants over seeds and tabulate their scores"),
    "import-stict": ("import_stict", "convert a checkpoint released by STICT's authors"),
    "compress": ("compress", "quantize a model's weights to 8 or 5 bits"),
    "export": ("export", "export a model to ONNX or StableHLO"),
}


def main(argv: list[str] | None = None) -> int:
    """Runs a subcommand and returns its exit status. Its module defines `add_arguments(parser)` and `run(args)`."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="vsd", description="Video shadow and salient object detection.")
    parser.epilog = "The bundled models are shadow, shadow-large, shadow-moving, saliency and saliency-large."
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            module = importlib.import_module(f"vsd_jax.cli.{module_name}")
            subparser.description = module.__doc__
            module.add_arguments(subparser)
    args, unparsed = parser.parse_known_args(argv)
    if unparsed and "overrides" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names may not be valid UTF-8
    from vsd_jax.media.images import allow_large_images

    try:
        args.overrides = parse_overrides(unparsed)
        if "plugin" in args:  # the command builds a network
            runtime.configure()
            load_plugins(args.plugin)
        with allow_large_images():
            return module.run(args) or 0
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except StoppedBySignal as stop:
        print(stop, file=sys.stderr)
        return stop.exit_status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
