"""How well optical flow explains each pixel. Temporal smoothing and keyframe interpolation share this measure."""

from typing import NamedTuple

import cv2
import numpy as np

from vsd_jax.media.types import Flow, Image, Map, Mask

WARP_TOLERANCE_BASE, WARP_TOLERANCE_GAIN, WARP_TOLERANCE_MAX = 2, 3, 50  # tolerance = base + gain * mean warp error
DIVERGENCE_TOLERANCE = 0.35  # flow that stretches the previous frame more than this indicates a disocclusion
ILLUMINATION_TOLERANCE = 0.09  # in log luminance; the confidence falls with its fourth power, to ignore small changes
ILLUMINATION_WINDOW = 1 / 8  # of the frame's side; flow errors average out over it, and changes of light do not
LUMINANCE_OFFSET = 16  # keeps noise in dark pixels from dominating the log luminance


class MeasuredFlow(NamedTuple):
    """The optical flow from a frame to another one, with its photometric error."""

    flow: Flow
    warp_error: Mask  # the mean absolute colour difference between the frame and the warped other frame

    @classmethod
    def from_warped(cls, flow: Flow, image: Image, warped: Image) -> "MeasuredFlow":
        return cls(flow, cv2.transform(cv2.absdiff(image, warped), np.full((1, 3), 1 / 3)))


def compute_log_luminance(image: Image) -> Map:
    return np.log(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) + np.float32(LUMINANCE_OFFSET))


def compute_flow_confidence(measured: MeasuredFlow, luminance_change: Map) -> Map:
    """Returns 1 where the flow explains a pixel, and 0 after a flow error, a disocclusion or a change of light."""
    flow, warp_error = measured
    tolerance = np.float32(min(WARP_TOLERANCE_BASE + WARP_TOLERANCE_GAIN * warp_error.mean(), WARP_TOLERANCE_MAX))
    dx, dy = cv2.split(flow)
    divergence = np.maximum(cv2.Sobel(dx, -1, 1, 0, scale=-1 / 8) + cv2.Sobel(dy, -1, 0, 1, scale=-1 / 8), 0)
    window_side = int(ILLUMINATION_WINDOW * min(luminance_change.shape)) | 1
    illumination = cv2.blur(luminance_change, (window_side, window_side)) / ILLUMINATION_TOLERANCE
    residuals = cv2.blur(warp_error, (3, 3)) / tolerance, divergence / DIVERGENCE_TOLERANCE, illumination**2
    return np.exp(-sum(map(np.square, residuals)))
