"""Held-out validation of an adapted model: scores before and after adaptation, and an image grid of both masks."""

from functools import cache, partial
from statistics import fmean
from typing import NamedTuple

from vsd_jax.inference.model import Model
from vsd_jax.inference.single_frames import FrameRef, predict_frame
from vsd_jax.inference.types import FramePrediction
from vsd_jax.media.resize import resize
from vsd_jax.media.types import MASK_THRESHOLD, Image
from vsd_jax.scoring.scorer import GroundTruth
from vsd_jax.utils.files import escape_surrogates
from vsd_jax.visualization import CELL_WIDTH_RANGE, draw_image_grid, draw_overlay, scale_size_to_width

MAX_ERROR_RATIO, ERROR_MARGIN = 1.25, 0.001  # a regression is an error rate above ratio * previous rate + margin


class ValidationScore(NamedTuple):
    """The scores of one frame, or their means over several frames."""

    iou: float | None  # over the frames that have a full mask; None if no frame has one
    error_rate: float  # the fraction of the labelled pixels that are misclassified


class ValidationReport(NamedTuple):
    """The scores of the source model and of the fine-tuned model on the held-out frames."""

    before: ValidationScore
    after: ValidationScore
    held_out_count: int
    training_count: int
    has_leakage: bool = False  # whether the source model was trained on these frames or their videos

    def __str__(self) -> str:
        lines = [f"Trained on {self.training_count} of the labelled frames, and scored on {self.held_out_count} more:"]
        for name, (iou, error_rate) in {"before": self.before, "after": self.after}.items():
            iou_text = "" if iou is None else f"IoU {iou:.3f}, "
            lines.append(f"{name:<8}{iou_text}{error_rate:.2%} of labelled pixels wrong")
        if self.after.iou is None:
            lines.append("These frames have only strokes or partial labels. An IoU needs a full mask.")
        iou_gain = round((self.after.iou or 0) - (self.before.iou or 0), 3)
        if (gain := iou_gain or round(self.before.error_rate - self.after.error_rate, 4)) <= 0:
            verdict = "made the model WORSE" if gain else "changed nothing"
            lines.append(f"Adapting {verdict} on those frames. Check the labels, or label more frames.")
        elif self.after.error_rate > MAX_ERROR_RATIO * self.before.error_rate + ERROR_MARGIN:
            lines.append("Adapting made the model WORSE in wrong pixels. Check the labels, or label more frames.")
        if self.has_leakage:
            lines.append("The source model was trained on this data: these are training scores, not held-out ones.")
            lines.append("If it is an adapted model, adapt the original instead.")
        return "\n".join(lines)


class ModelComparison:
    """Scores adapted models against the `source` model, and collects both models' overlays for an image grid."""

    def __init__(self, source: Model) -> None:
        self.predict_source = cache(partial(predict_frame, source))  # callers may fill this cache in advance
        self._columns: dict[str, list[Image]] = {"before": [], "after": []}
        self._captions: list[str] = []

    def score_frames(self, adapted: Model, frames: list[FrameRef]) -> tuple[ValidationScore, ValidationScore]:
        """Returns the mean scores of the source model and of `adapted` on the held-out `frames`."""
        before, after = zip(*(self.add_row(adapted, frame, "held out") for frame in frames), strict=True)
        return _score_predictions(before, frames), _score_predictions(after, frames)

    def add_row(self, adapted: Model, frame: FrameRef, caption: str) -> list[FramePrediction]:
        """Adds `frame` to the grid, and returns the predictions of the source model and of `adapted`."""
        predictions = [self.predict_source(frame), predict_frame(adapted, frame)]
        size = scale_size_to_width(predictions[0].size, CELL_WIDTH_RANGE[1])
        for column, prediction in zip(self._columns.values(), predictions, strict=True):
            column.append(draw_overlay(resize(prediction.frame, size), prediction.to_uint8(size)))
        self._captions.append(f"{escape_surrogates(frame.name)} ({caption})")
        return predictions

    def render_grid(self) -> Image:
        return draw_image_grid(self._columns, self._captions)


def _score_predictions(predictions: tuple[FramePrediction, ...], frames: list[FrameRef]) -> ValidationScore:
    """Returns the mean scores. IoU skips frames with scribbles, which a prepared dataset stores as mostly ignored."""
    ious, error_rates = [], []
    for prediction, frame in zip(predictions, frames, strict=True):
        label = GroundTruth.load(*frame)
        masks = label.apply_valid_mask(prediction.to_uint8(label.size))
        predicted, expected = (mask > MASK_THRESHOLD for mask in masks)
        valid_count = expected.size if label.valid_mask is None else int(label.valid_mask.sum())
        error_rates.append((error_count := int((predicted != expected).sum())) / max(valid_count, 1))
        if frame.frame_index not in frame.sequence.unmarked and valid_count >= expected.size / 2:
            ious.append(1 - error_count / max(int((predicted | expected).sum()), 1))
    return ValidationScore(fmean(ious) if ious else None, fmean(error_rates))
