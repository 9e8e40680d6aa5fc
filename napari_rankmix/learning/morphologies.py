"""Detection of classes whose tiles have several appearances, which no single direction in feature space separates.

Opposite appearances cancel in a class's mean, but each adds variance. So the candidates are both signs of the axes
along which slides with the class vary more than the others. They are used only if they find significantly more lesion
tiles than one direction does, in patients that neither was fitted to. All of this runs on the slides' samples.
"""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from napari_rankmix.learning.scorers import MAX_MORPHOLOGY_COUNT

FALSE_POSITIVE_PENALTY = 2.0
"""A lesion grows while the expected fraction of false positives among its added tiles is below the reciprocal."""
COMPONENT_COUNT = 96
"""The leading principal components in which morphologies are sought."""
CANDIDATE_AXIS_COUNT = 3
REFINEMENT_ROUND_COUNT = 5
WHITENING_SHRINKAGE = 0.5
MIN_MORPHOLOGY_FRACTION = 0.1
"""Of the class's lesion tiles, net of the false positives that slides without the class predict."""
MAX_MORPHOLOGY_COSINE = 0.6
"""Directions that are more alike count as one morphology."""
MIN_T_STATISTIC = 2.5
MIN_RELATIVE_GAIN = 0.1
EVIDENCE_P_VALUE = 0.02
"""A held-out tile counts by how far its log p-value, among the tiles without the class, is below the log of this."""


def count_lesion_rows(descending_scores: np.ndarray, null_scores: np.ndarray) -> int:
    """Return the number of top tiles that maximises their count less the penalised count under sorted `null_scores`."""
    false_positive_rates = 1 - np.searchsorted(null_scores, descending_scores) / (len(null_scores) + 1)
    tile_count = len(descending_scores)
    gains = np.arange(1, tile_count + 1) - FALSE_POSITIVE_PENALTY * tile_count * false_positive_rates
    return int(gains.argmax()) + 1


def find_morphologies(
    samples: Sequence[Tensor],
    linear_scores: Sequence[np.ndarray],
    covariance: Tensor,
    patient_indices: np.ndarray,
    has_class: np.ndarray,
    lacks_class: np.ndarray,
    output_count: int,
) -> Tensor | None:
    """Return (columns, `MAX_MORPHOLOGY_COUNT`, d) initial directions, or None if one for each class is enough.

    `samples` holds each slide's scaled (n, d) rows, and `covariance` is theirs. `linear_scores` holds their
    (n, columns) scores under the self-trained single directions, which a mixture must improve on. `has_class` and
    `lacks_class` are (slides, columns) masks as in `PseudoLabeler`, whose last replica has every labelled slide.
    Directions are in descending order of their tile counts, and unused ones are zero.
    """
    feature_count, column_count = len(covariance), has_class.shape[1]
    if not (has_class.any(axis=0) & lacks_class.any(axis=0)).all():
        return None
    first_axis = max(0, feature_count - COMPONENT_COUNT)
    axes = scipy.linalg.eigh(covariance.numpy(), subset_by_index=(first_axis, feature_count - 1))[1]
    bags = [sample.numpy() @ axes for sample in samples]
    searches = [
        _DirectionSearch(bags, patient_indices, *masks) for masks in zip(has_class.T, lacks_class.T, strict=True)
    ]
    linear_null_scores = [
        np.sort(np.concatenate([linear_scores[index][:, column] for index in np.flatnonzero(mask).tolist()]))
        for column, mask in enumerate(lacks_class.T)
    ]

    def compute_evidence(index: int, column: int) -> list[float]:
        """Return a held-out slide's mean evidence under one direction, under the mixture, and under it alone."""
        single = _compute_tile_evidence(linear_scores[index][:, column], linear_null_scores[column])
        mixture = searches[column].compute_mixture_evidence(bags[index])
        return [single.mean(), mixture.mean(), (mixture * (single == 0)).mean()]

    has_several = []
    for output in range(output_count):
        *columns, map_column = range(output, column_count, output_count)
        positive_evidence, negative_evidence = (
            [
                compute_evidence(index, column)
                for column in columns
                for index in np.flatnonzero(mask[:, map_column] & ~mask[:, column]).tolist()
            ]
            for mask in (has_class, lacks_class)
        )
        has_several.append(_is_mixture_better(np.array(positive_evidence), np.array(negative_evidence)))
    if not any(has_several):
        return None
    directions = np.zeros((column_count, MAX_MORPHOLOGY_COUNT, feature_count), np.float32)
    for column, search in enumerate(searches):
        selected = search.mixture if has_several[column % output_count] else search.single
        directions[column, : len(selected)] = selected @ axes.T
    return torch.from_numpy(directions)


def _compute_tile_evidence(scores: np.ndarray, null_scores: np.ndarray) -> np.ndarray:
    p_values = 1 - np.searchsorted(null_scores, scores) / (len(null_scores) + 1)
    return np.log(EVIDENCE_P_VALUE / p_values).clip(0)


def _is_mixture_better(positive_evidence: np.ndarray, negative_evidence: np.ndarray) -> bool:
    """Decide from held-out slides' (slides, 3) results of `compute_evidence`."""
    if min(len(positive_evidence), len(negative_evidence)) < 2:
        return False
    single, mixture, _ = positive_evidence.mean(axis=0) - negative_evidence.mean(axis=0)
    # The root limits the influence of one slide with unusual tissue.
    positives, negatives = np.sqrt(positive_evidence[:, 2]), np.sqrt(negative_evidence[:, 2])
    standard_error = negatives.std(ddof=1) * np.sqrt(1 / len(positives) + 1 / len(negatives))
    is_significant = positives.mean() - negatives.mean() > MIN_T_STATISTIC * standard_error
    return bool(is_significant and mixture > (1 + MIN_RELATIVE_GAIN) * single)


class _DirectionSearch:
    """One column's (1, c) `single` and (k, c) `mixture` directions, fitted to its slides' (n, c) `bags`."""

    def __init__(
        self, bags: Sequence[np.ndarray], patient_indices: np.ndarray, has_class: np.ndarray, lacks_class: np.ndarray
    ) -> None:
        positive_indices = np.flatnonzero(has_class).tolist()
        negatives = np.concatenate([bags[index] for index in np.flatnonzero(lacks_class).tolist()])
        self._center = negatives.mean(axis=0)
        self._negatives = negatives - self._center
        self._positives = np.concatenate([bags[index] for index in positive_indices]) - self._center
        row_patients = patient_indices[positive_indices].repeat([len(bags[index]) for index in positive_indices])
        self._row_patients = np.unique(row_patients, return_inverse=True)[1]
        self._null_covariance = self._negatives.T @ self._negatives / len(negatives)
        shrinkage = WHITENING_SHRINKAGE * self._null_covariance.diagonal().mean() + 1e-6
        regularizer = shrinkage * np.eye(len(self._center), dtype=np.float32)
        self._precision = np.linalg.inv(self._null_covariance + regularizer)
        mean_direction = self._positives.mean(axis=0, keepdims=True) @ self._precision
        positive_moment = self._positives.T @ self._positives / len(self._positives)
        eigenvectors = scipy.linalg.eigh(positive_moment + regularizer, self._null_covariance + regularizer)[1]
        excess_axes = eigenvectors.T[-CANDIDATE_AXIS_COUNT:]
        self.single = self._refine_directions(mean_direction)
        self.mixture = self._refine_directions(np.vstack([self.single, excess_axes, -excess_axes]))
        self._null_scores = np.sort((self._negatives @ self.mixture.T).max(axis=1))

    def compute_mixture_evidence(self, bag: np.ndarray) -> np.ndarray:
        """Return the (n,) evidence that `mixture` finds in the tiles of a held-out (n, c) `bag`."""
        return _compute_tile_evidence(((bag - self._center) @ self.mixture.T).max(axis=1), self._null_scores)

    def _refine_directions(self, directions: np.ndarray) -> np.ndarray:
        """Self-train (k, c) `directions`, which compete for the tiles, leaving out each tile's own patient."""
        directions = self._normalize_directions(directions)
        scores = self._positives @ directions.T
        for round_index in range(REFINEMENT_ROUND_COUNT):
            best_scores = scores.max(axis=1)
            order = np.argsort(-best_scores)
            patient_count, null_scores = self._row_patients.max() + 1, self._negatives @ directions.T
            lesion_count = count_lesion_rows(best_scores[order], np.sort(null_scores.max(axis=1)))
            rows = order[: max(lesion_count, 2 * patient_count)]
            assignments = scores[rows].argmax(axis=1)
            sums = np.zeros((patient_count, *directions.shape), np.float32)
            np.add.at(sums, (self._row_patients[rows], assignments), self._positives[rows] @ self._precision)
            directions = self._normalize_directions(sums.sum(axis=0))
            null_assignments = null_scores[null_scores.max(axis=1) >= best_scores[rows[-1]]].argmax(axis=1)
            null_counts = np.bincount(null_assignments, minlength=len(directions)) * len(scores) / len(null_scores)
            counts = (np.bincount(assignments, minlength=len(directions)) - null_counts).clip(0)
            max_count = MAX_MORPHOLOGY_COUNT if round_index else len(directions)
            retained = self._select_distinct(directions, counts)[:max_count]
            directions, sums = directions[retained], sums[:, retained]
            left_out = self._normalize_directions(sums.sum(axis=0) - sums)
            scores = np.einsum("nkc,nc->nk", left_out[self._row_patients], self._positives)
        return directions

    def _select_distinct(self, directions: np.ndarray, counts: np.ndarray) -> list[int]:
        """Return the indices of `directions` by descending tile count, without the rare and the duplicates."""
        cosines = directions @ self._null_covariance @ directions.T
        first, *others = np.argsort(-counts, kind="stable").tolist()
        retained = [first]
        for index in others:
            is_common = counts[index] >= MIN_MORPHOLOGY_FRACTION * counts.sum()
            if is_common and cosines[index, retained].max() < MAX_MORPHOLOGY_COSINE:
                retained.append(index)
        return retained

    def _normalize_directions(self, directions: np.ndarray) -> np.ndarray:
        variances = ((directions @ self._null_covariance) * directions).sum(axis=-1, keepdims=True)
        return directions / np.sqrt(variances.clip(1e-12))
