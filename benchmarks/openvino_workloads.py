"""The paper's SANet in OpenVINO, with the seeded weights. Converted models are cached on disk."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.worker import Workload

os.environ["CI"] = "true"  # disables OpenVINO's and NNCF's telemetry, which starts on import

import openvino

# The weights are random, so the calibration frames affect neither accuracy nor speed.
FRAMES = np.random.default_rng(0).integers(0, 256, (4, 1, 352, 352, 3), np.uint8)
CACHE_DIRECTORY = Path(sys.prefix, "converted-models", openvino.__version__.replace("/", "-"))


def create_inference_workload(variant: str) -> Workload:
    """Maps uint8 frames to probabilities. `variant` is "f32", "bf16" or "int8", a space, and a performance hint."""
    precision, performance_hint = variant.split()
    hints = {"PERFORMANCE_HINT": performance_hint}
    if precision != "int8":
        hints["INFERENCE_PRECISION_HINT"] = precision
    model_path = get_model_path(int8=precision == "int8")
    queue = openvino.AsyncInferQueue(openvino.compile_model(model_path, "CPU", hints))

    def predict_frames(iterations: int) -> None:
        for _ in range(iterations):
            queue.start_async(FRAMES[0])
        queue.wait_all()

    return predict_frames


def get_model_path(*, int8: bool) -> Path:
    """Returns the path of the float32 or the int8 model, which is converted on first use."""
    path = CACHE_DIRECTORY / ("sanet-int8" if int8 else "sanet-float32") / "model.xml"
    if not path.exists():
        model = _quantize_model(get_model_path(int8=False)) if int8 else _convert_sanet()
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:  # an interrupted write leaves no cache entry
            openvino.save_model(model, Path(directory, path.name), compress_to_fp16=False)
            Path(directory).rename(path.parent)
    return path


def get_peak_device_bytes() -> None:
    return None


def _convert_sanet() -> openvino.Model:
    import torch

    from benchmarks.torch_sanet import load_verified_sanet
    from benchmarks.torch_workloads import SANetPredictor

    predictor = SANetPredictor(load_verified_sanet(), all_heads=False).eval()
    return openvino.convert_model(torch.export.export(predictor, (torch.from_numpy(FRAMES[0]),)))


def _quantize_model(path: Path) -> openvino.Model:
    """Applies NNCF's post-training quantization, with symmetric int8 weights and activations."""
    import nncf

    model, dataset = openvino.Core().read_model(path), nncf.Dataset(list(FRAMES))
    return nncf.quantize(model, dataset, preset=nncf.QuantizationPreset.PERFORMANCE, subset_size=len(FRAMES))


WORKLOADS = {"inference": create_inference_workload}
