"""Slide-level metrics, with 95% confidence intervals that take the patient as the independent unit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from napari_rankmix.analysis.intervals import Estimate, Interval, average_estimates, sum_intervals

RESAMPLE_COUNT = 1000
METRICS = {
    "auc": "AUC",
    "average_precision": "Average precision",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}
RANKING_METRICS = ("auc", "average_precision")
DECIMAL_COUNT = 4
SUM_CONTINUITY = 0.75
"""A mean of proportions is less discrete than one, so its terms take an interval between Jeffreys' and the exact."""


@dataclass(frozen=True, eq=False)
class ClassificationResults:
    """One model's predictions on n slides, as parallel arrays. Labels are class indices."""

    patient_ids: Sequence[str]
    true_labels: np.ndarray
    predicted_labels: np.ndarray
    scores: np.ndarray
    """Shape (n, class_count)."""
    scored_classes: Sequence[int]
    """The classes that metrics are averaged over, each against the rest."""

    def estimate_terms(self, metric: str) -> list[Estimate]:
        """Return the per-class estimates whose mean is `metric`, a key of `METRICS`; none if it is undefined."""
        present_classes = np.unique(self.true_labels).tolist()
        scored = [index for index in self.scored_classes if index in present_classes] or list(self.scored_classes)
        correct = self.predicted_labels == self.true_labels
        if metric in RANKING_METRICS:
            estimate = self._estimate_auc if metric == "auc" else self._estimate_average_precision
            terms = [estimate(self.scores[:, index], self.true_labels == index) for index in scored]
        elif metric == "accuracy":
            terms = [self._estimate_proportion(correct, np.ones_like(correct))]
        elif metric == "specificity":
            terms = [
                self._estimate_proportion(self.predicted_labels != index, self.true_labels != index) for index in scored
            ]
        else:
            indices = {"balanced_accuracy": present_classes, "sensitivity": scored}[metric]
            terms = [self._estimate_proportion(correct, self.true_labels == index) for index in indices]
        return [] if None in terms else [term for term in terms if term]

    @cached_property
    def _patient_indices(self) -> np.ndarray:
        return np.unique(np.asarray(self.patient_ids), return_inverse=True)[1]

    def _sum_by_patient(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._patient_indices, values)

    def _count_effective_patients(self, mask: np.ndarray) -> float:
        """Return Kish's effective sample size of the slides in `mask`, if each patient's were perfectly correlated."""
        slide_counts = self._sum_by_patient(mask)
        return float(slide_counts.sum() ** 2 / (slide_counts @ slide_counts))

    def _estimate_proportion(self, success: np.ndarray, mask: np.ndarray) -> Estimate | None:
        if not mask.any():
            return None
        value, sample_size = float(success[mask].mean()), self._count_effective_patients(mask)
        influence = self._sum_by_patient(mask * (success - value) / mask.sum())
        return Estimate(value, influence, lambda true_value: true_value * (1 - true_value) / sample_size)

    def _estimate_auc(self, scores: np.ndarray, positive: np.ndarray) -> Estimate | None:
        """The influence is DeLong's; the model is Hanley and McNeil's, with its larger term on the smaller class."""
        if positive.all() or not positive.any():
            return None
        ranks, positives, negatives = _count_by_rank(scores, positive)
        positive_placements = 1 - (negatives.cumsum() - negatives / 2)[ranks] / negatives.sum()
        negative_placements = (positives.cumsum() - positives / 2)[ranks] / positives.sum()
        value = float(positive_placements[positive].mean())
        influence = np.where(
            positive, (positive_placements - value) / positives.sum(), (negative_placements - value) / negatives.sum()
        )
        smaller, larger = sorted(self._count_effective_patients(mask) for mask in (positive, ~positive))

        def compute_variance(true_value: float) -> float:
            auc = max(true_value, 1 - true_value)
            factor = 1 + (larger - 1) * auc / (1 + auc) + (smaller - 1) * (1 - auc) / (2 - auc)
            return auc * (1 - auc) * factor / (smaller * larger)

        return Estimate(value, self._sum_by_patient(influence), compute_variance)

    def _estimate_average_precision(self, scores: np.ndarray, positive: np.ndarray) -> Estimate | None:
        """The variance model is binomial in the number of positive patients."""
        if not positive.any():
            return None
        ranks, positives, negatives = _count_by_rank(scores, positive)
        predicted_positive_counts = (positives + negatives).cumsum()
        precisions = positives.cumsum() / predicted_positive_counts
        value = float(precisions[ranks][positive].mean())
        # A slide changes the precision at its own rank and at every later one.
        gains, losses = (
            (positives * change / predicted_positive_counts)[::-1].cumsum()[::-1]
            for change in (1 - precisions, precisions)
        )
        influence = np.where(positive, (precisions + gains)[ranks] - value, -losses[ranks]) / positives.sum()
        sample_size = self._count_effective_patients(positive)
        return Estimate(
            value, self._sum_by_patient(influence), lambda true_value: true_value * (1 - true_value) / sample_size
        )


def estimate_metric(results_by_seed: Sequence[ClassificationResults], metric: str) -> list[float] | None:
    """Return [estimate, low, high] of `metric`, averaged over seeds on the same slides; None if undefined."""
    return _round_interval(_compute_interval(results_by_seed, metric), minimum=0)


def summarize_metrics(results: ClassificationResults) -> dict[str, Any]:
    """Return the slide count under "slides" and, unless it is 0, `estimate_metric` under each key of `METRICS`."""
    if not len(results.true_labels):
        return {"slides": 0}
    return {"slides": len(results.true_labels)} | {metric: estimate_metric([results], metric) for metric in METRICS}


def compute_paired_difference(
    first: Sequence[ClassificationResults], second: Sequence[ClassificationResults], metric: str = "auc"
) -> list[float] | None:
    """Return [estimate, low, high] of `second` minus `first`, each averaged over its seeds, on the same slides."""
    before, after = _compute_interval(first, metric), _compute_interval(second, metric)
    if before is None or after is None:
        return None
    return _round_interval(sum_intervals([after, before.negate()]), minimum=-1)


def draw_bootstrap_weights(patient_ids: Sequence[str], resample_count: int = RESAMPLE_COUNT) -> np.ndarray:
    """Return (1 + resample_count, slide_count) weights: a row of ones, then a seeded patient-level bootstrap."""
    unique_ids, patient_indices = np.unique(np.asarray(patient_ids), return_inverse=True)
    draws = np.random.default_rng(0).multinomial(
        len(unique_ids), np.full(len(unique_ids), 1 / len(unique_ids)), resample_count
    )
    return np.vstack([np.ones(len(patient_indices)), draws[:, patient_indices]])


def classify_difference(difference: list[float] | None) -> str:
    """Classify a result of `compute_paired_difference` by whether its interval excludes 0."""
    if difference is None:
        return "cannot be computed"
    return "better" if difference[1] > 0 else "worse" if difference[2] < 0 else "within noise"


def _compute_interval(results_by_seed: Sequence[ClassificationResults], metric: str) -> Interval | None:
    if not len(results_by_seed[0].true_labels):
        return None
    terms = [
        average_estimates(term)
        for term in zip(*(results.estimate_terms(metric) for results in results_by_seed), strict=True)
    ]
    if not terms:
        return None
    is_ranking = metric in RANKING_METRICS
    if len(terms) == 1:
        return terms[0].compute_score_interval() if is_ranking else terms[0].compute_beta_interval()
    # One-against-the-rest rankings share slides: with two classes, both describe the same ordering.
    return sum_intervals(
        [term.compute_score_interval() if is_ranking else term.compute_beta_interval(SUM_CONTINUITY) for term in terms],
        weight=1 / len(terms),
        prior_correlation=1 / (len(terms) - 1) if is_ranking else 0,
    )


def _round_interval(interval: Interval | None, minimum: float) -> list[float] | None:
    """Bounds are rounded outwards, so that rounding never gives zero width."""
    if interval is None:
        return None
    scale = 10**DECIMAL_COUNT
    low, high = np.floor(interval.low * scale) / scale, np.ceil(interval.high * scale) / scale
    return [round(interval.value, DECIMAL_COUNT), float(max(minimum, low)), float(min(1, high))]


def _count_by_rank(scores: np.ndarray, positive: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each slide's rank among the distinct scores, highest first, and each rank's positives and negatives."""
    ranks = np.unique(-scores, return_inverse=True)[1]
    return ranks, np.bincount(ranks, positive), np.bincount(ranks, ~positive)
