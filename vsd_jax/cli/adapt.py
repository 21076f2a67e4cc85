"""Fine-tunes a model on a few labelled frames of your video, and reports held-out scores."""

import argparse

from vsd_jax.cli.arguments import add_plugin_flag, parse_path_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a labelled dataset, or the video file or directory that --labels annotates")
    add("--labels", metavar="PATH[@CLASS]", help="a directory of masks, or an annotation tool's export")
    add("--model", default="shadow", help="a workdir, a .safetensors file or a bundled model (default: shadow)")
    outputs = "the adapted model; the image grid OUT-proof.png is written beside it"
    add("--output", type=parse_path_argument, required=True, metavar="OUT.safetensors", help=outputs)
    add("--overwrite", action="store_true", help="replace existing outputs, but never the source model")
    add("--size", type=int, metavar="N", help="the side of the network's input, which the new model keeps")
    add_plugin_flag(parser)
    parser.epilog = "--config.KEY=VALUE sets a key of configs/adapt.py, as in --config.steps=600."
    parser.set_defaults(overrides={})


def run(args: argparse.Namespace) -> None:
    from vsd_jax.adaptation.fine_tuning import adapt

    options = {"labels": args.labels, "size": args.size, "overwrite": args.overwrite, "config": args.overrides}
    print(adapt(args.model, args.data, args.output, **options))
