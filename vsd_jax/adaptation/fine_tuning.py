"""Fine-tunes a model on a few labelled frames, validates it on held-out frames, and writes the adapted model file."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from flax.traverse_util import flatten_dict

from vsd_jax.adaptation.feature_cache import FeatureCache
from vsd_jax.adaptation.fitting import fit_stages
from vsd_jax.adaptation.method import METHOD
from vsd_jax.adaptation.validation import ModelComparison, ValidationReport, ValidationScore
from vsd_jax.datasets.discovery.label_verification import VALIDATION_GRID_SUFFIX
from vsd_jax.datasets.labelled import open_labelled
from vsd_jax.datasets.leakage.training_record import TrainingRecord, encode_training_record
from vsd_jax.datasets.specs import open_dataset
from vsd_jax.datasets.types import Dataset
from vsd_jax.errors import InputError
from vsd_jax.inference.model import create_model
from vsd_jax.inference.single_frames import FrameRef, sample_frames_evenly
from vsd_jax.methods import register_method
from vsd_jax.models.encoders.base import ENCODER_SCOPE
from vsd_jax.models.network import Variables
from vsd_jax.models.weights import model_file, quantization
from vsd_jax.models.weights.model_file import ModelMetadata
from vsd_jax.plugins import load_plugins
from vsd_jax.training.recipe import Recipe, load_recipe
from vsd_jax.utils.files import parse_local_path, prepare_output_path, write_atomically
from vsd_jax.utils.sampling import sample_evenly

CONFIG_PATH = files("vsd_jax.configs") / "adapt.py"
USER_KEYS = "seed", "steps", "batch_size", "views", "foreground_weight", "dtype", "cache_mb", "optimizer", "augment"
MAX_HELD_OUT_FRAMES, PREVIEW_FRAME_COUNT = 6, 4
MAX_HASHED_FRAMES = 300  # longer videos are sampled for the training record, which bounds the decoding time

register_method("adapt", METHOD)


class AdaptationResult(NamedTuple):
    model: Path
    sheet: Path  # the image grid of masks before and after adaptation
    proof: ValidationReport | None  # None if only one frame is labelled, as none can be held out

    def __str__(self) -> str:
        report = self.proof or "There is no score, as that needs a second labelled frame. Check the image grid."
        return f"{report}\nModel: {self.model}\nImage grid: {self.sheet}"


def adapt(
    model: str | Path,
    data: str | Path,
    output: str | Path,
    *,
    labels: str | Path | None = None,
    size: int | None = None,
    overwrite: bool = False,
    config: Mapping[str, Any] | None = None,
    plugins: Sequence[str | Path] = (),
) -> AdaptationResult:
    """Fine-tunes the layers after the encoder of `model` on the labelled frames of `data`.

    Args:
        model: A workdir, a .safetensors file or the name of a bundled model.
        data: A labelled dataset, or the video file or directory that `labels` annotates.
        output: The NAME.safetensors file to write. The image grid NAME-proof.png is written beside it.
        labels: A directory of masks or an annotation tool's export.
        size: The side of the network's input in pixels, which becomes the adapted model's default.
        overwrite: Whether existing outputs may be replaced. `model` itself is never replaced.
        config: Overrides for the keys of configs/adapt.py.
        plugins: Python files that register the encoder or network of `model`.
    """
    if (output := parse_local_path(output).expanduser()).suffix != ".safetensors":
        raise InputError(f"output must be a model file that ends in .safetensors; got {output}.")
    spec = str(data)
    dataset = open_dataset(spec, "train", corrections=True) if labels is None else open_labelled(spec, str(labels))
    labelled = [FrameRef(sequence, index) for sequence in dataset.sequences for index in sorted(sequence.masks)]
    if not labelled:
        raise InputError(f"{data} has no labels. Pass --labels=PATH; `vsd suggest` selects frames to label.")
    grid_path = output.with_name(f"{output.stem}{VALIDATION_GRID_SUFFIX}")
    for path in (output, grid_path):
        prepare_output_path(path, model_file.resolve_model_path(model), overwrite)
    load_plugins(plugins)
    metadata, variables = model_file.read_model(model)
    source = create_model((metadata, variables), size=size, runtime="jax")
    if source.uses_background:
        raise InputError(f"{model} reads a background, so it cannot be adapted. Adapt `shadow` or `saliency` instead.")
    held_out, previews = select_validation_frames(labelled), sample_frames_evenly(dataset, PREVIEW_FRAME_COUNT)
    stage_frames = [[frame for frame in labelled if frame not in held_out], labelled] if held_out else [labelled]
    recipe = _load_adaptation_recipe(model, source.size[0], len(stage_frames), config or {})
    augmented = FeatureCache(recipe.config, source, metadata.build_network(), variables).augment_frames(labelled)
    inference_defaults = metadata.inference | ({"size": int(size)} if size else {})
    metadata = metadata._replace(inference=inference_defaults, ranges={})  # calibration holds only for the old weights
    used_data = replace(dataset, sequences=tuple(sequence for sequence in dataset.sequences if sequence.masks))

    stages = [replace(dataset, sequences=tuple(augmented[frame] for frame in frames)) for frames in stage_frames]
    comparison, report = ModelComparison(source), None

    def score_candidate(variables: Variables) -> tuple[ValidationScore, ValidationScore]:
        with TemporaryDirectory(prefix="vsd-adapt-") as directory:  # scores must include the file's quantization
            _write_in_source_format(candidate := Path(directory, output.name), metadata, variables, model)
            return comparison.score_frames(create_model(candidate, runtime="jax"), held_out)

    with ExitStack() as stack:  # predictions run in a second thread, as compilation and steps leave cores idle
        stack.callback((executor := ThreadPoolExecutor(1, "validation")).shutdown, cancel_futures=True)
        fitted = stack.enter_context(closing(fit_stages(recipe, variables, stages)))
        source_predictions = executor.map(comparison.predict_source, held_out + previews)
        scores = executor.submit(score_candidate, next(fitted)) if held_out else None
        (variables,) = fitted
        list(source_predictions)
        if scores:
            has_leakage = _has_leakage(TrainingRecord.parse(metadata.seen), used_data, held_out)
            report = ValidationReport(*scores.result(), len(held_out), len(labelled) - len(held_out), has_leakage)

    training = recipe.create_metadata().training
    settings = {f"adapt.{key}": value for key, value in training.items() if key.partition(".")[0] in USER_KEYS}
    record = encode_training_record([stages[-1], used_data], metadata.seen, MAX_HASHED_FRAMES)
    metadata = metadata._replace(seen=record, training=metadata.training | settings)
    _write_in_source_format(output, metadata, variables, model)
    adapted = create_model(output, runtime="jax")
    for frame in previews:
        comparison.add_row(adapted, frame, "labelled" if frame in augmented else "unlabelled")
    with write_atomically(grid_path) as temporary_path:
        PIL.Image.fromarray(comparison.render_grid()).save(temporary_path)
    return AdaptationResult(output, grid_path, report)


def select_validation_frames(labelled: list[FrameRef]) -> list[FrameRef]:
    """Returns every second frame, up to MAX_HELD_OUT_FRAMES, so that each lies between training frames."""
    return sample_evenly(labelled[1::2], MAX_HELD_OUT_FRAMES)


def _has_leakage(record: TrainingRecord, dataset: Dataset, frames: list[FrameRef]) -> bool:
    """Returns whether `record` has any of `frames`, or any video of `dataset` that they belong to."""
    if record.find_trained_sequences(frame.to_sequence() for frame in frames):
        return True
    videos = record.find_trained_sequences(dataset.sequences, MAX_HASHED_FRAMES)
    return any(frame.sequence in videos for frame in frames)


def _load_adaptation_recipe(model: str | Path, size: int, stage_count: int, overrides: Mapping[str, Any]) -> Recipe:
    if unknown_keys := [key for key in overrides if key.partition(".")[0] not in USER_KEYS]:
        raise InputError(f"adapt takes no config key {unknown_keys[0]}. Choose from: {', '.join(USER_KEYS)}.")
    defaults = {"init_from": str(model), "image_size": size, "model.frozen_stages": 4, "optimizer.cycles": stage_count}
    recipe = load_recipe(str(CONFIG_PATH), {**defaults, **overrides})
    if not recipe.config.steps:
        raise InputError("steps must be at least 1; got 0.")
    return recipe


def _write_in_source_format(path: Path, metadata: ModelMetadata, variables: Variables, source: str | Path) -> None:
    """Writes `variables` in the storage format of the `source` model.

    Unchanged tensors keep the source's bytes, or its reference to the hub, so they are not quantized twice. Changed
    tensors are quantized to int8 if the source's were quantized.
    """
    stored, trained = model_file.read_stored_tensors(source)[1], flatten_dict(variables, sep="/")
    trainable = {name: tensor for name, tensor in stored.items() if ENCODER_SCOPE not in name.split("/")}
    original = quantization.dequantize_weights(trainable)
    changed = {name: trained[name] for name in original if not np.array_equal(trained[name], original[name])}
    to_quantize = {name: changed[name] for name in changed if name + quantization.SCALE_SUFFIX in stored}
    model_file.write_stored_tensors(path, metadata, stored | changed | quantization.quantize_weights(to_quantize, 8))
