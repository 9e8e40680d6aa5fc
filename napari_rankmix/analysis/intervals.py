"""95% confidence intervals for statistics of slides that are clustered by patient.

A percentile bootstrap has zero width on a sample without errors, and undercovers on one with few. These intervals
invert a variance model instead, which the sample rescales in proportion to its degrees of freedom.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from napari_rankmix.analysis.beta_quantile import compute_beta_quantile

ALPHA = 0.05
Z_SCORE = NormalDist().inv_cdf(1 - ALPHA / 2)
PRIOR_DEGREES_OF_FREEDOM = 6
"""The weight of a variance model against the sample's own variance."""
CORRELATION_PRIOR_DEGREES_OF_FREEDOM = 0.5
BISECTION_STEP_COUNT = 30


class Interval(NamedTuple):
    """An estimate, its confidence bounds, and its (patient_count,) influence values, from which correlations follow."""

    value: float
    low: float
    high: float
    influence: np.ndarray

    def negate(self) -> Interval:
        """Return the interval of the statistic's negative."""
        return Interval(-self.value, -self.high, -self.low, -self.influence)


@dataclass(frozen=True, eq=False)
class Estimate:
    """A statistic in [0, 1]."""

    value: float
    influence: np.ndarray
    """(patient_count,): the derivative of `value` by each patient's weight. Its squares sum to the sample variance."""
    model_variance: Callable[[float], float]
    """The variance at a given true value, if each patient's slides were perfectly correlated."""

    def compute_score_interval(self) -> Interval:
        """Return the true values that lie within `Z_SCORE` of their own standard errors from `value`."""
        scale = self._compute_variance_scale()

        def find_bound(outside: float) -> float:
            inside = self.value
            for _ in range(BISECTION_STEP_COUNT):
                middle = (inside + outside) / 2
                if (middle - self.value) ** 2 <= Z_SCORE**2 * scale * self.model_variance(middle):
                    inside = middle
                else:
                    outside = middle
            return outside

        return Interval(self.value, find_bound(0), find_bound(1), self.influence)

    def compute_beta_interval(self, continuity: float = 1) -> Interval:
        """Return a proportion's interval at its effective sample size.

        A `continuity` of 1 gives Clopper and Pearson's exact interval, and 0.5 gives Jeffreys'.
        """
        sample_size = 0.25 / (self._compute_variance_scale() * self.model_variance(0.5))
        successes, failures = float(self.value * sample_size), float((1 - self.value) * sample_size)
        low, high = 0.0, 1.0
        if successes > 0:
            low = compute_beta_quantile(successes + 1 - continuity, failures + continuity, ALPHA / 2)
        if failures > 0:
            high = compute_beta_quantile(successes + continuity, failures + 1 - continuity, 1 - ALPHA / 2)
        return Interval(self.value, min(self.value, low), max(self.value, high), self.influence)

    def _compute_variance_scale(self) -> float:
        """Return the ratio of the sample variance to the model's, shrunk towards 1."""
        degrees, expected = _count_degrees_of_freedom(self.influence), self.model_variance(self.value)
        if not degrees or expected <= 0:
            return 1
        ratio = float(self.influence @ self.influence) / expected
        return (degrees * ratio + PRIOR_DEGREES_OF_FREEDOM) / (degrees + PRIOR_DEGREES_OF_FREEDOM)


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of one statistic over several models that were evaluated on the same slides."""
    return replace(
        estimates[0],
        value=float(np.mean([estimate.value for estimate in estimates])),
        influence=np.mean([estimate.influence for estimate in estimates], axis=0),
    )


def sum_intervals(terms: Sequence[Interval], *, weight: float = 1, prior_correlation: float = 0) -> Interval:
    """Return the interval of `weight` (positive) times the sum of `terms`, by variance estimate recovery (MOVER).

    Sample correlations are shrunk towards `prior_correlation`, so that two terms never cancel to zero width.
    """
    correlations = np.eye(len(terms))
    for first, second in combinations(range(len(terms)), 2):
        correlations[first, second] = correlations[second, first] = _estimate_correlation(
            terms[first].influence, terms[second].influence, prior_correlation
        )
    values, lows, highs = np.array([(term.value, term.low, term.high) for term in terms]).T * weight
    lower_margin, upper_margin = (
        float(np.sqrt(max(0, margins @ correlations @ margins))) for margins in (values - lows, highs - values)
    )
    value = float(values.sum())
    return Interval(
        value, value - lower_margin, value + upper_margin, weight * np.sum([term.influence for term in terms], axis=0)
    )


def _estimate_correlation(first: np.ndarray, second: np.ndarray, prior: float) -> float:
    degrees = min(_count_degrees_of_freedom(first), _count_degrees_of_freedom(second))
    if not degrees:
        return prior
    observed = float(first @ second / np.sqrt((first @ first) * (second @ second)))
    prior_degrees = CORRELATION_PRIOR_DEGREES_OF_FREEDOM
    return (degrees * observed + prior_degrees * prior) / (degrees + prior_degrees)


def _count_degrees_of_freedom(influence: np.ndarray) -> float:
    """Return the effective number of patients that contribute to the variance (Satterthwaite)."""
    squares = influence**2
    return float(squares.sum() ** 2 / (squares @ squares)) if squares.sum() > 1e-24 else 0
