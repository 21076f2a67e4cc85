"""Saves a model as ONNX if OUT ends in .onnx, and otherwise as StableHLO: uint8 frames in, probabilities out."""

import argparse
import re

from vsd_jax.cli.arguments import add_map_flag, add_output_arguments, add_plugin_flag, resolve_output_path
from vsd_jax.utils.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a workdir, a .safetensors file, or a bundled model")
    add_output_arguments(parser, "OUT")
    parser.add_argument("--size", type=parse_size, metavar="WxH", help="the frame size; ONNX uses only its aspect")
    parser.add_argument("--online", type=int, default=0, metavar="N", help="TENet's rounds of online excitation")
    add_map_flag(parser)
    add_plugin_flag(parser)


def parse_size(text: str) -> tuple[int, int]:
    """Parses "WxH" to (height, width)."""
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected WIDTHxHEIGHT, such as 1280x720; got {text!r}")
    return int(match[2]), int(match[1])


def run(args: argparse.Namespace) -> None:
    from vsd_jax.export.forward import get_input_shapes
    from vsd_jax.export.onnx.standalone import export_onnx
    from vsd_jax.export.stablehlo import export_stablehlo
    from vsd_jax.inference.preprocessing import get_network_size
    from vsd_jax.models.weights.model_file import read_model, resolve_model_path

    output = resolve_output_path(args, resolve_model_path(args.model))
    metadata, variables = read_model(args.model)
    frame_size = args.size or (metadata.inference_size,) * 2
    network, network_size = metadata.build_network(), get_network_size(frame_size, metadata.inference_size)
    map_name = args.map or "prediction"
    if output.suffix.lower() == ".onnx":
        contents = export_onnx(network, variables, network_size, args.online, map_name).SerializeToString()
        shape = "N, H, W"
    else:
        exported = export_stablehlo(network, variables, network_size, frame_size, args.online, map_name)
        contents, shape = bytes(exported.serialize()), f"N, {frame_size[0]}, {frame_size[1]}"
    with write_atomically(output) as temporary_path:
        temporary_path.write_bytes(contents)
    input_shapes = get_input_shapes(network, ()).items()
    inputs = ", ".join(f"{x.dtype} {name} [{shape}, {x.shape[-1]}]" for name, x in input_shapes)
    print(f"Wrote {output}: {inputs} -> float32 probabilities [{shape}]")
    if omitted := [f"--{name}" for name in ("refine", "sharp", "steady") if metadata.inference.get(name)]:
        print(f"The file omits {', '.join(omitted)}, which `vsd predict` applies to this model by default.")
