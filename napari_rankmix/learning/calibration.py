"""Calibration: from a slide's tile and bag logits to class probabilities, fitted on held-out training patients."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, logit, softmax

TOP_FRACTIONS = np.geomspace(1e-3, 1, 13)
"""A slide's profile is the mean logit of its top-scoring tiles, at each of these fractions of the tile count."""
CALIBRATION_FRACTION_INDICES = (0, 4, 8, 12)
"""The indices into `TOP_FRACTIONS` that become calibration features."""
MIN_TOP_TILE_COUNT = 3
"""The minimum k of a top-k mean, unless the scores are already averaged by a fitted context."""
RIDGE_PENALTY = 1.0
THRESHOLD_TEMPERATURE = 1.0
"""The scale, in logits, of the sigmoid that smooths balanced accuracy in `fit_threshold`."""
CALIBRATION_FEATURE_COUNT = len(CALIBRATION_FRACTION_INDICES) + 2
"""The selected top-k means, then the bag logit and the mean-pooling logit."""
CHANCE_DEVIANCE = 3.0
"""About the deviance that fitting the correlated, bounded weights explains when the features are noise."""
MIN_SHRINKAGE_FACTOR = 0.25
"""Above zero, so that weak features still rank the slides."""
SIGNIFICANT_DEVIANCE = 11.3
"""The 99th percentile of a chi-squared distribution with `CHANCE_DEVIANCE` degrees of freedom."""
SLOPE_PRIOR_SLIDE_COUNT = 2
"""The weight, in slides, of the previous interval's slope in a null profile."""


def compute_top_k_means(scores: np.ndarray, min_count: int = MIN_TOP_TILE_COUNT) -> np.ndarray:
    """Return the (fractions, outputs) profile of a slide's (m, outputs) tile logits `scores`.

    k is at least `min_count`. It is a fraction of m, because a fixed k would give a mean that grows with tissue area.
    """
    totals = np.cumsum(-np.sort(-scores, axis=0), axis=0, dtype=float)
    counts = _count_top_tiles(len(scores), min_count)
    return totals[counts - 1] / counts[:, None]


def _count_top_tiles(tile_count: int, min_count: int) -> np.ndarray:
    return np.round(TOP_FRACTIONS * tile_count).clip(min(min_count, tile_count)).astype(int)


def fit_null_profile(
    profiles: np.ndarray, tile_counts: Sequence[int], min_count: int = MIN_TOP_TILE_COUNT
) -> np.ndarray:
    """Return one output's expected (fractions,) profile, from (n, fractions) `profiles` of slides without its class.

    A small slide's profile is flat below `min_count` tiles, so a plain mean would be too low for large slides.
    Each interval's slope comes from the slides that resolve it, and is extrapolated where none does.
    """
    increments = -np.diff(profiles, axis=1).sum(axis=0)
    log_widths = np.diff(np.log([_count_top_tiles(count, min_count) for count in tile_counts]), axis=1).sum(axis=0)
    step, slope = np.log(TOP_FRACTIONS[1] / TOP_FRACTIONS[0]), 0.0
    expected = np.full(len(TOP_FRACTIONS), profiles[:, -1].mean())
    for index in reversed(range(len(increments))):
        prior_width = SLOPE_PRIOR_SLIDE_COUNT * step if slope else 1e-12
        slope = (increments[index] + prior_width * slope) / (log_widths[index] + prior_width)
        expected[index] = expected[index + 1] + slope * step
    return expected


def compute_calibration_features(
    slide_logits: np.ndarray, tile_count: int, null_profile: np.ndarray, min_count: int
) -> np.ndarray:
    """Return (`CALIBRATION_FEATURE_COUNT`, outputs) features of one slide.

    `slide_logits` (fractions + 2, outputs) is the profile, the bag logits and the mean-pooling logits. `null_profile`
    (fractions, outputs) is subtracted at the effective fractions, which `min_count` raises on a slide with a
    small `tile_count`.
    """
    log_fractions = np.log(TOP_FRACTIONS[list(CALIBRATION_FRACTION_INDICES)].clip(min(1, min_count / tile_count)))
    expected = np.stack([np.interp(log_fractions, np.log(TOP_FRACTIONS), column) for column in null_profile.T], axis=1)
    return np.vstack([slide_logits[list(CALIBRATION_FRACTION_INDICES)] - expected, slide_logits[len(TOP_FRACTIONS) :]])


def compute_class_logits(features: np.ndarray, weights: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Return (n, classes) logits of (n, `CALIBRATION_FEATURE_COUNT`, outputs) `features`.

    A negative class has index 0 and no output, so its logit is its bias.
    """
    logits = np.einsum("neo,e->no", features, weights)
    return np.pad(logits, ((0, 0), (len(biases) - logits.shape[1], 0))) + biases


def fit_calibration(
    features: np.ndarray, labels: np.ndarray, class_count: int, *, requires_significance: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return (`CALIBRATION_FEATURE_COUNT`,) weights, shared by the classes, and (classes,) biases.

    `features` is (n, `CALIBRATION_FEATURE_COUNT`, outputs) and `labels` is (n,). The weights shrink by the fraction of
    their explained deviance that chance accounts for, so that uninformative features give probabilities near the
    prevalence. With `requires_significance`, they are zero unless that deviance reaches `SIGNIFICANT_DEVIANCE`.
    """
    center = features.mean(axis=0)
    scale = np.sqrt(np.square(features - center).mean(axis=(0, 2))).clip(1e-6)
    scaled = (features - center) / scale[:, None]
    # Platt's label smoothing: a few separable slides must not give probabilities of 0 or 1.
    label_smoothing = 1 / (np.bincount(labels, minlength=class_count)[labels, None] + 2)
    targets = np.where(np.eye(class_count)[labels], 1 - label_smoothing, label_smoothing / (class_count - 1))

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, biases = np.split(parameters, [CALIBRATION_FEATURE_COUNT])
        logits = compute_class_logits(scaled, weights, biases)
        errors = softmax(logits, axis=1) - targets
        weight_gradient = np.einsum("no,neo->e", errors[:, -features.shape[2] :], scaled) + RIDGE_PENALTY * weights
        loss = RIDGE_PENALTY / 2 * weights @ weights - (targets * log_softmax(logits, axis=1)).sum()
        return loss, np.r_[weight_gradient, errors.sum(axis=0)]

    # Weights are non-negative, except that of the mean over all tiles, which may compensate for the slide's stain.
    mean_index = len(CALIBRATION_FRACTION_INDICES) - 1
    bounds = [(0.05, None)] + [(None if i == mean_index else 0, None) for i in range(1, CALIBRATION_FEATURE_COUNT)]
    initial_parameters = np.zeros(CALIBRATION_FEATURE_COUNT + class_count)
    solution = minimize(compute_loss, initial_parameters, jac=True, bounds=bounds + [(None, None)] * class_count).x
    fitted_weights, fitted_biases = np.split(solution, [CALIBRATION_FEATURE_COUNT])
    log_likelihood = log_softmax(compute_class_logits(scaled, fitted_weights, fitted_biases), axis=1)
    log_prevalence = np.log(np.bincount(labels)[labels] / len(labels))
    deviance = 2 * (log_likelihood[np.arange(len(labels)), labels] - log_prevalence).sum()
    shrunk_weights = fitted_weights * max(MIN_SHRINKAGE_FACTOR, 1 - CHANCE_DEVIANCE / max(deviance, CHANCE_DEVIANCE))
    if requires_significance and deviance < SIGNIFICANT_DEVIANCE:
        shrunk_weights = np.zeros_like(shrunk_weights)
    biases = _fit_offsets(compute_class_logits(scaled, shrunk_weights, np.zeros(class_count)), targets)
    weights = shrunk_weights / scale
    return weights, biases - compute_class_logits(center[None], weights, np.zeros(class_count))[0]


def _fit_offsets(logits: np.ndarray, target_weights: np.ndarray) -> np.ndarray:
    """Return the (classes,) offsets to `logits` that minimise the cross-entropy with `target_weights` (n, classes)."""

    def compute_loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(logits + offsets, axis=1)
        errors = np.exp(log_probabilities) * target_weights.sum(axis=1, keepdims=True) - target_weights
        return -(target_weights * log_probabilities).sum(), errors.sum(axis=0)

    return minimize(compute_loss, np.zeros(logits.shape[1]), jac=True, method="L-BFGS-B").x


def fit_class_thresholds(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return (classes,) thresholds that sum to 1, from held-out (n, classes) `probabilities` and their `labels`.

    Choosing the highest ratio of probability to threshold weighs the classes equally, however rare they are.
    """
    class_count = probabilities.shape[1]
    if class_count == 2:
        threshold = fit_threshold(probabilities[:, 1], labels == 1)
        return np.array([1 - threshold, threshold])
    # A class without a held-out slide has nothing to balance; the pseudo-count keeps its offset finite.
    target_weights = np.eye(class_count)[labels] + 1e-3 * probabilities
    return softmax(-_fit_offsets(np.log(probabilities.clip(1e-12)), target_weights / target_weights.sum(axis=0)))


def fit_threshold(probabilities: np.ndarray, is_positive: np.ndarray) -> float:
    """Return the threshold on (n,) `probabilities` that maximises a smoothed balanced accuracy.

    The smoothing keeps one or two slides from determining the result.
    """
    logits = logit(probabilities.clip(1e-6, 1 - 1e-6))
    candidates = np.linspace(logits.min(), logits.max(), 201)
    soft_predictions = expit((logits - candidates[:, None]) / THRESHOLD_TEMPERATURE)
    youden_index = soft_predictions[:, is_positive].mean(axis=1) - soft_predictions[:, ~is_positive].mean(axis=1)
    return float(expit(candidates[np.argmax(youden_index)]))
