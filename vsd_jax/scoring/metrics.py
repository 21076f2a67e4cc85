"""Per-frame metrics, computed from the joint histogram of a prediction and its ground truth.

In every function, `prediction` and `target` are uint8 arrays of one shape, pixels outside `valid_mask` are excluded,
and a pixel is foreground if its value is greater than `threshold`.
"""

import cv2
import numpy as np
from jaxtyping import Float64

from vsd_jax.media.types import Mask
from vsd_jax.scoring.spatial_metrics import BinaryMask, compute_boundary_f, compute_weighted_f, find_padded_box

JointHistogram = Float64[np.ndarray, "256 256"]  # pixel counts by [target level, prediction level]
ClassHistograms = Float64[np.ndarray, "2 256"]  # pixel counts by [target class, prediction level]
Curve = Float64[np.ndarray, "256"]  # one value per threshold or level
FrameMetrics = dict[str, float | np.ndarray]  # a metric that is undefined on a frame is omitted

BETA_SQUARED = 0.3
LEVELS = np.arange(256)
ABSOLUTE_ERRORS = np.abs(LEVELS[:, None] - LEVELS) / 255
CLASS_LABELS = np.array([0.0, 1.0])
MAX_EXACT_COUNT = 2**24  # cv2.calcHist returns float32, which represents every integer up to this value


def compute_joint_histogram(
    prediction: Mask, target: Mask | BinaryMask, valid_mask: BinaryMask | None = None
) -> JointHistogram | ClassHistograms:
    """Returns the joint histogram, which has two rows if `target` is boolean.

    Only the bounding box of the non-zero pixels is read, in strips of rows so that the counts are exact at any size.
    """
    shape, target = [2 if target.dtype == bool else 256, 256], target.view(np.uint8)
    histogram, (rows, columns) = np.zeros(shape), find_padded_box(prediction | target, 0)
    strip_height = MAX_EXACT_COUNT // max(target.shape[1], 1)
    for top in range(rows.start, rows.stop, strip_height):
        strip = np.s_[top : min(top + strip_height, rows.stop), columns]
        strip_mask = None if valid_mask is None else valid_mask[strip].view(np.uint8)
        histogram += cv2.calcHist([target[strip], prediction[strip]], [0, 1], strip_mask, shape, [0, shape[0], 0, 256])
    histogram[0, 0] += (target.size if valid_mask is None else np.count_nonzero(valid_mask)) - histogram.sum()
    return histogram


def compute_error_rates(tn: float, fp: float, fn: float, tp: float) -> FrameMetrics:
    """Returns the two per-class terms of the balanced error rate in percent, omitting a class with no pixels."""
    counts = {"shadow_ber": (fn, tp), "non_shadow_ber": (fp, tn)}
    return {key: 100 * errors / (errors + correct) for key, (errors, correct) in counts.items() if errors + correct}


def compute_f_measure(precision: Curve, recall: Curve) -> Curve:
    """Returns the F-measure at each threshold, or 0 where there is no true positive."""
    return (1 + BETA_SQUARED) * precision * recall / np.where(recall > 0, BETA_SQUARED * precision + recall, 1)


def compute_shadow_metrics(
    prediction: Mask, target: Mask, valid_mask: BinaryMask | None, threshold: int, ber_threshold: int, soft_mae: bool
) -> FrameMetrics:
    """Returns MAE, IoU, the per-class error rates, and the precision and recall of `prediction > t` for each t.

    With `soft_mae`, MAE is computed on the levels instead of the thresholded masks.
    """
    histogram = compute_joint_histogram(prediction, target, valid_mask)
    _, fp, fn, tp = _count_confusion(histogram, threshold).values()
    class_histograms = _split_by_class(histogram, threshold)
    false_positives, true_positives = _count_at_or_above(class_histograms) - class_histograms
    return {
        "mae": ((histogram * ABSOLUTE_ERRORS).sum() if soft_mae else fp + fn) / histogram.sum(),
        "iou": _compute_iou(histogram, threshold),
        "precision": (true_positives + 1e-4) / (true_positives + false_positives + 1e-4),
        "recall": (true_positives + 1e-4) / (tp + fn + 1e-4),
    } | compute_error_rates(**_count_confusion(histogram, ber_threshold))


def count_pixels(prediction: Mask, target: Mask, valid_mask: BinaryMask | None, threshold: int) -> FrameMetrics:
    """Returns the confusion counts, for protocols that pool pixels over a dataset."""
    return {**_count_confusion(compute_joint_histogram(prediction, target, valid_mask), threshold)}


def compute_sod_metrics(prediction: Mask, target: Mask, valid_mask: BinaryMask | None, threshold: int) -> FrameMetrics:
    """Returns the salient object detection metrics of the min-max normalised `prediction`.

    These are MAE, S-measure, weighted F, and the precision, recall, F and E of `prediction >= t` for each t.
    """
    foreground, background = target > threshold, target <= threshold
    if valid_mask is not None:
        foreground, background = foreground & valid_mask, background & valid_mask
    quadrants = []
    for box in _split_at_centroid(foreground):
        box_mask = None if valid_mask is None else valid_mask[box]
        quadrants.append(compute_joint_histogram(prediction[box], foreground[box], box_mask))
    counts = np.sum(quadrants, axis=0)
    values = _normalize_levels(counts)
    truncated_counts = np.stack([np.bincount((values * 255).astype(int), row, minlength=256) for row in counts])
    fp, tp = _count_at_or_above(truncated_counts)
    precision, recall = tp / np.maximum(tp + fp, 1), tp / max(counts[1].sum(), 1)
    return {
        "mae": (counts[0] @ values + counts[1] @ (1 - values)) / counts.sum(),
        "s_measure": _compute_s_measure(quadrants, values),
        "precision": precision,
        "recall": recall,
        "f": compute_f_measure(precision, recall),
        "e": _compute_e_measure(fp, tp),
        "weighted_f": compute_weighted_f(prediction, values, foreground, background),
    }


def compute_j_and_f(prediction: Mask, target: Mask, valid_mask: BinaryMask | None, threshold: int) -> FrameMetrics:
    """Returns DAVIS's region similarity J and boundary accuracy F."""
    predicted, expected = prediction > threshold, target > threshold
    iou = _compute_iou(compute_joint_histogram(predicted.view(np.uint8), expected, valid_mask), 0)
    return {"j": iou, "f": compute_boundary_f(predicted, expected, valid_mask)}


def _split_by_class(histogram: JointHistogram, threshold: int) -> ClassHistograms:
    return np.stack([histogram[: threshold + 1].sum(0), histogram[threshold + 1 :].sum(0)])


def _count_confusion(histogram: JointHistogram, threshold: int) -> dict[str, float]:
    (tn, fp), (fn, tp) = np.add.reduceat(_split_by_class(histogram, threshold), [0, threshold + 1], axis=1)
    return {"tn": tn, "fp": fp, "fn": fn, "tp": tp}


def _count_at_or_above(counts: ClassHistograms) -> ClassHistograms:
    return counts[:, ::-1].cumsum(axis=1)[:, ::-1]


def _compute_iou(histogram: JointHistogram, threshold: int) -> float:
    _, fp, fn, tp = _count_confusion(histogram, threshold).values()
    return tp / (tp + fp + fn) if tp + fp + fn else 1.0


def _compute_e_measure(fp: Curve, tp: Curve) -> Curve:
    """Returns the enhanced alignment (Fan et al., IJCAI 2018) from false and true positive counts per threshold."""
    negatives, positives = fp[0], tp[0]  # every pixel passes the lowest threshold
    area = negatives + positives
    confusion = np.array([[negatives - fp, fp], [positives - tp, tp]])  # [target class, predicted class, threshold]
    if not (negatives and positives):
        return confusion.trace() / max(area - 1, 1)
    target, predicted = CLASS_LABELS[:, None, None] - positives / area, CLASS_LABELS[:, None] - (fp + tp) / area
    alignment = 2 * target * predicted / (target**2 + predicted**2)
    return (confusion * (1 + alignment) ** 2 / 4).sum(axis=(0, 1)) / (area - 1)


def _split_at_centroid(foreground: BinaryMask) -> list[tuple[slice, slice]]:
    """Returns the four quadrants that meet at the rounded centroid of `foreground`, or at the origin if it is empty."""
    profiles = (cv2.reduce(foreground.view(np.uint8), axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S) for axis in (1, 0))
    y, x = (round(int(np.arange(sums.size) @ sums.ravel()) / max(int(sums.sum()), 1)) + 1 for sums in profiles)
    return [(rows, columns) for rows in np.s_[:y, y:] for columns in np.s_[:x, x:]]


def _normalize_levels(counts: ClassHistograms) -> Curve:
    """Returns each level's min-max normalised value, with PySODMetrics' order of operations as truncation follows."""
    values = LEVELS / 255
    low, high = values[counts.any(axis=0)][[0, -1]]
    return values if low == high else ((values - low) / (high - low)).clip(0, 1)


def _compute_moments(counts: Curve, values: Curve) -> tuple[float, float]:
    """Returns the mean and the sample variance of a histogram. The variance of a constant is exactly 0."""
    mean = (counts / counts.sum()) @ values
    return mean, counts @ (values - mean) ** 2 / max(counts.sum() - 1, 1)


def _compute_s_measure(quadrants: list[ClassHistograms], values: Curve) -> float:
    """Returns the structure measure (Fan et al., ICCV 2017) from the histograms of the four quadrants."""
    background, foreground = counts = np.sum(quadrants, axis=0)
    if not foreground.any():
        return _compute_moments(background, 1 - values)[0]
    if not background.any():
        return _compute_moments(foreground, values)[0]
    object_term = _compute_object_similarity(foreground, values) + _compute_object_similarity(background, 1 - values)
    region_term = sum(_compute_region_similarity(quadrant, values) for quadrant in quadrants if quadrant.any())
    return max(0.0, (object_term + region_term) / (2 * counts.sum()))


def _compute_object_similarity(counts: Curve, values: Curve) -> float:
    """Returns the S-measure's object term for one class, weighted by its area."""
    mean, variance = _compute_moments(counts, values)
    return counts.sum() * 2 * mean / (mean**2 + 1 + np.sqrt(variance))


def _compute_region_similarity(counts: ClassHistograms, values: Curve) -> float:
    """Returns the structural similarity of the prediction (x) and the target (y) in a quadrant, times its area."""
    mean_x, variance_x = _compute_moments(counts.sum(0), values)
    mean_y, variance_y = _compute_moments(counts.sum(1), CLASS_LABELS)
    covariance = (CLASS_LABELS - mean_y) @ counts @ (values - mean_x) / max(counts.sum() - 1, 1)
    denominator = (mean_x**2 + mean_y**2) * (variance_x + variance_y)
    return counts.sum() * (4 * mean_x * mean_y * covariance / denominator if denominator else 1.0)
