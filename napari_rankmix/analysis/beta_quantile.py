"""Quantiles of the beta distribution. Importing `scipy.special` for them would double the time of `status`."""

import math

TOLERANCE = 1e-12
MAX_STEP_COUNT = 100
MAX_TERM_COUNT = 10_000


def compute_beta_quantile(alpha: float, beta: float, probability: float) -> float:
    """Return the x at which the CDF of Beta(`alpha`, `beta`) is `probability`, for positive shapes and 0 < p < 1.

    Newton's method is used, with bisection whenever a step leaves the interval that is known to contain x.
    """
    log_normalizer = math.lgamma(alpha + beta) - math.lgamma(alpha) - math.lgamma(beta)
    low, high, x = 0.0, 1.0, alpha / (alpha + beta)
    for _ in range(MAX_STEP_COUNT):
        if not 0 < x < 1 or high - low < TOLERANCE:
            break
        kernel = math.exp(log_normalizer + alpha * math.log(x) + beta * math.log1p(-x))
        # The fraction converges quickly only below the distribution's centre; above it, the CDF's symmetry is used.
        if x < (alpha + 1) / (alpha + beta + 2):
            residual = kernel * _evaluate_fraction(alpha, beta, x) - probability
        else:
            residual = 1 - kernel * _evaluate_fraction(beta, alpha, 1 - x) - probability
        if abs(residual) < TOLERANCE:
            break
        low, high = (x, high) if residual < 0 else (low, x)
        next_x = x - residual * x * (1 - x) / kernel if kernel else x
        x = next_x if low < next_x < high else (low + high) / 2
    return x


def _evaluate_fraction(alpha: float, beta: float, x: float) -> float:
    """Return the CDF at `x` divided by its kernel: the incomplete beta's continued fraction, by Lentz's method."""
    value, numerator_ratio, denominator_ratio = alpha, 1.0, 0.0
    for index in range(1, MAX_TERM_COUNT):
        half_index, is_odd = divmod(index, 2)
        factor = -(alpha + half_index) * (alpha + beta + half_index) if is_odd else half_index * (beta - half_index)
        coefficient = factor * x / ((alpha + (index - 1)) * (alpha + index))
        numerator_ratio = 1 + coefficient / numerator_ratio
        denominator_ratio = 1 / (1 + coefficient * denominator_ratio)
        value *= numerator_ratio * denominator_ratio
        if is_odd and abs(numerator_ratio * denominator_ratio - 1) < 1e-14:
            break
    return 1 / value
