"""From a model's probabilities to the chance of being right, and what that chance is good for."""

import math
from collections.abc import Sequence

import numpy as np

from lorakit.data.answers import log_odds
from lorakit.results import Coverage

TARGETS = (0.95, 0.99)
_BINS = 10
_PRIOR = np.diag([8.0, 1.0])
"""How firmly the slope is held to 1 and the intercept to 0: about as much as a few rows would hold them."""
_LEAST_SLOPE = 0.05
_ONE_SIDED_95 = 1.645


def calibrate(probabilities: Sequence[float], right: Sequence[bool]) -> tuple[float, float]:
    """Platt scaling: a logistic regression on the log-odds. Without evidence, it changes nothing."""
    known = np.array(probabilities) > 0  # An answer that was cut has none.
    odds = np.array([log_odds(math.log(value)) for value in probabilities if value])
    inputs, hits = np.stack([odds, np.ones_like(odds)], axis=1), np.array(right)[known]
    weights = unchanged = np.array([1.0, 0.0])
    for _ in range(100):
        logits = inputs @ weights
        gradient = inputs.T @ ((1 + np.tanh(logits / 2)) / 2 - hits) + _PRIOR @ (weights - unchanged)
        # Jaakkola and Jordan's bound on the curvature. Newton's own steps overshoot on a model that is sure.
        size = np.maximum(abs(logits), 1e-6)
        curvature = (inputs.T * np.tanh(size / 2) / (2 * size)) @ inputs + _PRIOR
        step = np.linalg.solve(curvature, gradient)
        # The slope stays positive, so a likelier answer is never the less trusted one.
        step[0] = min(step[0], weights[0] - _LEAST_SLOPE)
        step[1] = (gradient[1] - curvature[1, 0] * step[0]) / curvature[1, 1]
        weights = weights - step
    slope, intercept = weights.round(4).tolist()
    return slope, intercept


def calibration_error(confidences: Sequence[float], right: Sequence[bool]) -> float:
    """Expected calibration error: the mean gap between confidence and accuracy, in bins of equal width."""
    bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], confidences)
    return float(abs(np.bincount(bins, np.subtract(confidences, right))).sum() / len(right))


def coverage(confidences: Sequence[float], right: Sequence[bool]) -> list[Coverage]:
    """For each target, the lowest threshold above which the answers beat it by more than chance would."""
    # Rounded down, so that the threshold as it is printed takes in the very same answers.
    levels, places = np.unique(-np.floor(np.array(confidences) * 1e4) / 1e4, return_inverse=True)
    counts, hits = np.bincount(places).cumsum(), np.bincount(places, right).cumsum()
    found = []
    for target in TARGETS:
        doubt = _ONE_SIDED_95 * np.sqrt(counts * target * (1 - target)) + 0.5
        if len(proven := np.flatnonzero(hits - counts * target >= doubt)):
            threshold, share = abs(float(levels[proven[-1]])), float(counts[proven[-1]] / len(right))
            found.append(Coverage(accuracy=target, threshold=threshold, share=share))
        else:
            found.append(Coverage(accuracy=target, threshold=None, share=0.0))
    return found
