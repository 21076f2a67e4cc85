"""Quantizes a model's kernels to 8 bits or fewer, for a file of at most a quarter of the size."""

import argparse
from functools import partial

from vsd_jax.cli.arguments import add_output_arguments, add_plugin_flag, resolve_output_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a workdir, a .safetensors file or a bundled model")
    add_output_arguments(parser, "OUT.safetensors")
    add("--whole", action="store_true", help="also store a frozen encoder, so the file works offline")
    add("--bits", type=int, choices=[8, 5], default=8, help="5 applies only to transformer blocks")
    add("--size", type=int, metavar="N", help="the new file's default input size, in pixels")
    add("--refine", action=argparse.BooleanOptionalAction, help="whether the new file runs a second pass by default")
    add("--keyframe-interval", metavar="N|auto", help="on which frames the new file runs the network by default")
    add("--calibrate", metavar="DATA", help="calibrate int8 inference, for CPU speed, on these frames")
    add_plugin_flag(parser)


def run(args: argparse.Namespace) -> None:
    from vsd_jax.compression import calibrate_model
    from vsd_jax.inference.keyframes import parse_keyframe_interval
    from vsd_jax.inference.model import validate_size
    from vsd_jax.models.weights.model_file import read_model, resolve_model_path, write_model

    output = resolve_output_path(args, resolve_model_path(args.model))
    metadata, variables = read_model(args.model)
    defaults = metadata.inference | ({} if args.size is None else {"size": validate_size(args.size)})
    defaults |= {} if args.refine is None else {"refine": args.refine}
    if args.keyframe_interval is not None:
        context = metadata.build_network().context
        defaults["keyframe_interval"] = parse_keyframe_interval(args.keyframe_interval, context)
    metadata = metadata._replace(inference=defaults, ranges={})  # calibration holds only for the old weights and size
    write = partial(write_model, variables=variables, bits=args.bits, self_contained=args.whole)
    if args.calibrate is not None:
        metadata, report = calibrate_model(metadata, write, args.calibrate)
        print(report)
    write(output, metadata)
    print(f"Wrote {output}, {output.stat().st_size / 1e6:.1f} MB")
