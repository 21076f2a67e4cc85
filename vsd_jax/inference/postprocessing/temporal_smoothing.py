"""Temporal smoothing (`steady`): a running mean of each pixel's logits along the optical flow."""

import numpy as np

from vsd_jax.inference.flow_confidence import MeasuredFlow, compute_flow_confidence, compute_log_luminance
from vsd_jax.inference.postprocessing.logits import from_logits, to_logits
from vsd_jax.media.flow import warp_with_flow
from vsd_jax.media.resize import resize, resize_flow
from vsd_jax.media.types import Image, Map

HISTORY_DECAY = 0.95  # per frame, where the flow is exact
PROBABILITY_EPSILON = 0.03  # bounds one frame's logit in the running mean


class TemporalSmoother:
    """Smooths the maps of consecutive frames. It averages logits, which keeps edges sharp."""

    logits: Map  # the running mean
    log_luminance: Map  # the running mean of the same frames, which also reveals gradual changes of illumination
    weight: Map  # the effective number of frames in both means

    def update(self, probabilities: Map, image: Image, backward_flow: MeasuredFlow | None) -> Map:
        """Returns the smoothed `probabilities` of `image`. A `backward_flow` of None resets the history."""
        logits, size = to_logits(probabilities, PROBABILITY_EPSILON), probabilities.shape
        log_luminance = compute_log_luminance(image)
        if backward_flow is None:
            self.logits, self.log_luminance, self.weight = logits, log_luminance, np.ones((1, 1), np.float32)
            return probabilities
        flow = backward_flow.flow
        luminance_change = log_luminance - warp_with_flow(self.log_luminance, flow)
        confidence = compute_flow_confidence(backward_flow, luminance_change)
        self.weight = 1 + HISTORY_DECAY * confidence * warp_with_flow(self.weight, flow)
        self.log_luminance = log_luminance - luminance_change * (1 - 1 / self.weight)
        history = warp_with_flow(resize(self.logits, size), resize_flow(flow, size))
        self.logits = history + (logits - history) * resize(1 / self.weight, size)
        return from_logits(self.logits, PROBABILITY_EPSILON)
