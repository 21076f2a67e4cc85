"""The public `load`. It is above both inference and adaptation, so it can connect a `Model` to fine-tuning."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vsd_jax.inference.model import Model, create_model
from vsd_jax.models.weights.model_file import resolve_model_path


def load(
    model: str | Path,
    *,
    size: int | None = None,
    refine: bool | None = None,
    sharp: bool | None = None,
    steady: bool | None = None,
    keyframe_interval: int | str | None = None,
    reference_frame: Any = None,
    map: str | None = None,
    online: int | None = None,
    dtype: str | None = None,
    runtime: str | None = None,
    plugins: Sequence[str | Path] = (),
) -> Model:
    """Opens a model for prediction. Options that are None take the defaults in the model file.

    Args:
        model: A workdir, a .safetensors file, or the name of a bundled model such as "shadow" or "saliency".
        size: The side of the network's square input, in pixels.
        refine: Whether to run the network a second time, on crops around the subjects.
        sharp: Whether to apply edge refinement.
        steady: Whether to apply temporal smoothing.
        keyframe_interval: The network runs on every Nth frame, or with "auto" on those that the flow does not explain.
        reference_frame: The background for a fixed-camera model, as a path, a PIL image or an RGB array.
        map: The name of the network's map to return, such as "object" for "shadow-moving".
        online: The number of TENet's online excitation rounds.
        dtype: "auto", "float32", "bfloat16" or "int8".
        runtime: "auto", "jax" or "onnx".
        plugins: Python files that register the encoders or networks that the model uses.
    """
    options: Any = {"refine": refine, "sharp": sharp, "steady": steady, "online": online, "dtype": dtype}
    options |= {"keyframe_interval": keyframe_interval, "reference_frame": reference_frame, "map": map}
    loaded = create_model(model, size=size, runtime=runtime, plugins=plugins, **options)
    model_path = resolve_model_path(model)

    def adapt_and_load(data: str | Path, output: str | Path, **adapt_options: Any) -> Model:
        from vsd_jax.adaptation.fine_tuning import adapt

        new_size = adapt_options.pop("size", size)
        print(adapt(model_path, data, output, size=new_size, **adapt_options), file=sys.stderr)
        return load(output, size=new_size, runtime=runtime, **options)

    loaded.adapt_fn = adapt_and_load
    return loaded
