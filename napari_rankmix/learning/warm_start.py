"""Linear self-training: pseudo labels for the tiles of each slide, computed before any network is trained.

The direction of a class is the whitened difference between the mean of its tiles and the mean of the other slides. It
is a sum over patients, so leaving one out is cheap, and no slide's tiles are selected by a direction fitted to them.
A class with several morphologies has a direction for each, and a tile's score is the highest of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.reviews import ARTEFACT_CODE, encode_targets
from napari_rankmix.domain.sampling import select_evenly_spaced, select_top_k
from napari_rankmix.learning.dataset import RankOffset, SlideBag, is_rejected, select_sample_rows
from napari_rankmix.learning.morphologies import count_lesion_rows, find_morphologies
from napari_rankmix.learning.scaling import Scaler
from napari_rankmix.learning.scorers import TileScorer, select_scorer_type
from napari_rankmix.learning.spatial_context import (
    ContextStatistics,
    ContextStrength,
    combine_scores,
    compute_context_statistics,
    compute_neighbor_scores,
    fit_context_strength,
)
from napari_rankmix.learning.tile_context import TileContext, concatenate_contexts

ROUND_COUNT = 4
COVARIANCE_SHRINKAGE = 1.0
"""Times the mean variance, added to the diagonal of the feature covariance."""
MIN_LESION_TILE_COUNT = 3
"""The minimum number of tiles that `select_lesion_rows` returns, if the slide has that many."""
INITIAL_CONTEXT = ContextStrength(strength=1.0, clustering=0.5)
"""For the first round, before there are scores to fit the context to."""
UNUSED_MORPHOLOGY_OFFSET = 1e3
MAX_BATCH_LESION_ROWS = 32
MAX_HARD_NEGATIVE_ROWS = 8
LESION_WEIGHT_EXPONENT = 2
"""A lesion's lower-scoring tiles are often its healthy margin, so the weight rises with the score."""
CONFIRMED_WEIGHT, REJECTED_WEIGHT, ARTEFACT_WEIGHT = 0.5, 3.0, 30.0
"""Weights of tile labels. A negative slide's tile has weight 1, and a lesion of n tiles at most sqrt(n).

A confirmed tile weighs little more than a sure pseudo label: a few heavy tiles would make the scorer noisier.
"""
FULL_WEIGHT_LABEL_COUNT = 8
"""Above this number of labels of one class on one slide, each label's weight decreases."""
REVIEW_ERROR_RATE = 0.1
MIN_REVIEW_RELIABILITY = 0.15
"""The least factor on a confirmation's weight: reviews must still correct a model that is confidently wrong."""


def select_lesion_rows(scores: np.ndarray, null_scores: np.ndarray) -> np.ndarray:
    """Return the indices of a positive slide's probable lesion tiles, by descending (m,) `scores`.

    `null_scores` is sorted and comes from slides without the class. The count maximises the selected tiles minus the
    penalised number expected under `null_scores`, and lies between `MIN_LESION_TILE_COUNT` and m.
    """
    order = np.argsort(-scores)
    return order[: max(MIN_LESION_TILE_COUNT, count_lesion_rows(scores[order], null_scores))]


@dataclass(frozen=True, eq=False)
class PseudoLabelBatch:
    """One slide's scaled (n, d) features and (n, outputs) targets, for fitting the score function."""

    features: Tensor
    context: TileContext
    targets: Tensor
    weights: Tensor
    """(n, outputs): 0 where the target is unknown."""


class PseudoLabeler:
    """Self-training for all of a fold's replicas at once, so that they share each pass over the features.

    `samples` holds each slide's scaled `sample_features`. `training_mask` (slides, replicas) marks the slides that each
    replica trains on. The other slides calibrate that replica, so they must not influence its pseudo labels: otherwise
    it separates them even when the features are noise. A column is one pair of replica and output, with the outputs of
    a replica adjacent. The last replica is the map scorer's, which trains on every slide. `heartbeat` may raise to
    cancel.

    Attributes
    ----------
    scorer_type : type of TileScorer
        The scorer that can represent the morphologies that were found.
    """

    def __init__(
        self,
        slides: Sequence[SlideBag],
        samples: list[Tensor],
        scaler: Scaler,
        classes: Classes,
        training_mask: np.ndarray,
        heartbeat: Callable[[], None],
    ) -> None:
        self._slides = slides
        self._scaler = scaler
        self._classes = classes
        self._heartbeat = heartbeat
        self._output_count, self._replica_count = len(classes.scored), training_mask.shape[1]
        labels = [-1 if slide.label is None else slide.label for slide in slides]
        has_class = np.tile(encode_targets(labels, classes).astype(bool), self._replica_count)
        is_labelled = np.array([slide.label is not None for slide in slides])[:, None]
        is_counted = training_mask.repeat(self._output_count, axis=1) & is_labelled
        self._has_class, self._lacks_class = has_class & is_counted, ~has_class & is_counted
        rows = torch.cat(samples)
        centered = rows - rows.mean(dim=0)
        covariance = (centered.T @ centered / len(rows)).double()
        self._covariance = covariance.float()
        self._inverse_covariance = torch.linalg.inv(
            covariance + COVARIANCE_SHRINKAGE * covariance.diag().mean() * torch.eye(len(covariance))
        ).float()
        patient_ids = [slide.patient_id for slide in slides]
        self._patient_indices = torch.as_tensor(np.unique(patient_ids, return_inverse=True)[1])
        column_count = self._has_class.shape[1]
        # The `moments` of `_compute_log_odds`, without and with context.
        self._own_score_moments, self._combined_score_moments = np.zeros((2, 3, column_count))
        means = torch.stack([sample.mean(dim=0) for sample in samples])[:, None, None].expand(-1, column_count, 1, -1)
        is_negative = torch.as_tensor(self._lacks_class, dtype=torch.float32)[..., None]
        self._negative_means = self._compute_leave_one_out_means(means, is_negative)[0]
        self._update_directions(means, torch.as_tensor(self._has_class, dtype=torch.float32)[..., None])
        self._run_rounds()
        linear_scores = [
            (sample @ self._directions[index, :, 0].T).numpy() - self._offsets[index, :, 0]
            for index, sample in enumerate(samples)
        ]
        initial_directions = find_morphologies(
            samples,
            linear_scores,
            self._covariance,
            self._patient_indices.numpy(),
            self._has_class,
            self._lacks_class,
            self._output_count,
        )
        self.scorer_type = select_scorer_type(initial_directions is not None)
        if initial_directions is not None:
            self._set_directions(initial_directions.expand(len(slides), -1, -1, -1))
            self._run_rounds()

    def get_map_context(self) -> np.ndarray:
        """Return the (2, outputs) fields of each output's `ContextStrength`, fitted on all of the slides."""
        return np.array(self._contexts[-self._output_count :], np.float32).T

    def compute_ranks(self, index: int, features: np.ndarray) -> np.ndarray:
        """Return (m, replicas, outputs) scores plus rank offsets of slide `index`, from its unscaled `features`."""
        slide, scores = self._slides[index], self._compute_morphology_scores(index, features).max(axis=2)
        scores = self._combine_scores(scores, compute_neighbor_scores(scores, slide.context_neighbors))
        scores = scores.reshape(len(scores), self._replica_count, self._output_count)
        return scores + slide.get_rank_offsets(self._classes)[:, None]

    def fit_scorer(
        self, scorer: TileScorer, replica_index: int, batches: Sequence[PseudoLabelBatch], patient_count: int
    ) -> None:
        """Warm-start `scorer` on one replica's `batches`, which come from `patient_count` patients."""
        scorer.fit(
            features=torch.cat([batch.features for batch in batches]),
            context=concatenate_contexts([batch.context for batch in batches]),
            targets=torch.cat([batch.targets for batch in batches]),
            weights=torch.cat([batch.weights for batch in batches]),
            patient_count=patient_count,
            directions=self._directions.mean(dim=0).split(self._output_count)[replica_index],
        )

    def build_batch(self, index: int, replica_index: int, features: np.ndarray, ranks: np.ndarray) -> PseudoLabelBatch:
        """Return the pseudo labels and tile labels of slide `index`, given one replica's (m, outputs) `ranks`."""
        slide, first_column = self._slides[index], replica_index * self._output_count
        columns = slice(first_column, first_column + self._output_count)
        has_class, lacks_class = self._has_class[index, columns], self._lacks_class[index, columns]
        row_groups = [select_sample_rows(slide, len(self._slides))] if lacks_class.any() else []
        lesion_rows = np.zeros(0, int)
        for output in range(self._output_count):
            if has_class[output]:
                lesion_rows = self._select_lesion(ranks[:, output], first_column + output)
                lesion_rows = lesion_rows[select_evenly_spaced(len(lesion_rows), MAX_BATCH_LESION_ROWS)]
                row_groups.append(lesion_rows)
            elif lacks_class[output]:
                row_groups.append(select_top_k(ranks[:, output], min(MAX_HARD_NEGATIVE_ROWS, slide.tile_count // 256)))
        pseudo_label_rows = np.setdiff1d(np.concatenate([np.zeros(0, int), *row_groups]), slide.tile_labels.rows)
        is_positive = np.isin(pseudo_label_rows, lesion_rows)[:, None] & has_class
        training_labels = slide.select_training_labels()
        labelled_rows, codes = training_labels.rows, training_labels.codes
        targets = encode_targets(codes, self._classes)
        batch_rows = np.concatenate([pseudo_label_rows, labelled_rows])
        own_scores = self._compute_morphology_scores(index, features[pseudo_label_rows]).max(axis=2)[:, columns]
        # Context also selects a lesion's healthy margin, which the tiles' own scores tell apart.
        probabilities = expit(_compute_log_odds(own_scores, self._own_score_moments[:, columns]))
        lesion_weights = _compute_lesion_weights(ranks[pseudo_label_rows], probabilities, is_positive)
        # A wrong rejection is one among thousands of negatives, but a wrong confirmation one among few positives.
        reliabilities = self._compute_reliabilities(ranks[labelled_rows] - RankOffset.CONFIRMED, columns)
        is_confirmed = training_labels.is_reviewed[:, None] & (targets > 0)
        label_weights = _compute_label_weights(codes, targets) * np.where(is_confirmed, reliabilities, 1)
        weights = np.vstack([lesion_weights + lacks_class, label_weights])
        return PseudoLabelBatch(
            self._scaler(features[batch_rows]),
            self.scorer_type.compute_context(slide, features, self._scaler, batch_rows),
            torch.as_tensor(np.vstack([is_positive, targets]), dtype=torch.float32),
            torch.as_tensor(weights, dtype=torch.float32),
        )

    def _select_lesion(self, ranks: np.ndarray, column: int) -> np.ndarray:
        rows = select_lesion_rows(ranks, self._null_scores[column])
        return rows[~is_rejected(ranks[rows])]

    def _compute_reliabilities(self, scores: np.ndarray, columns: slice) -> np.ndarray:
        """Return the (n, outputs) probabilities that confirmations are right, given leave-one-out `scores`."""
        log_odds = _compute_log_odds(scores, self._combined_score_moments[:, columns])
        prior_log_odds = np.log((1 - REVIEW_ERROR_RATE) / REVIEW_ERROR_RATE)
        return expit(prior_log_odds + log_odds).clip(MIN_REVIEW_RELIABILITY)

    def _run_rounds(self) -> None:
        self._contexts = [INITIAL_CONTEXT] * self._has_class.shape[1]
        for _ in range(ROUND_COUNT):
            self._run_round()
        self._update_null_scores()

    def _run_round(self) -> None:
        """Select each positive slide's lesions, and refit the directions and the context."""
        negative_statistics = self._update_null_scores()
        positive_statistics: list[list[ContextStatistics]] = [[] for _ in self._contexts]
        lesion_scores: list[list[list[float]]] = [[] for _ in self._contexts]
        means, fractions = torch.zeros(self._directions.shape), torch.zeros(self._directions.shape[:3])
        for index in np.flatnonzero(self._has_class.any(axis=1)).tolist():
            self._heartbeat()
            slide = self._slides[index]
            features, rank_offsets = slide.read_features(), slide.get_rank_offsets(self._classes)
            morphology_scores = self._compute_morphology_scores(index, features)
            scores = morphology_scores.max(axis=2)
            neighbor_scores = compute_neighbor_scores(scores, slide.context_neighbors)
            combined = self._combine_scores(scores, neighbor_scores)
            for column in np.flatnonzero(self._has_class[index]).tolist():
                offsets = rank_offsets[:, column % self._output_count]
                if slide.context_neighbors is not None:
                    positive_statistics[column].append(
                        compute_context_statistics(
                            scores[:, column], neighbor_scores[:, column], np.flatnonzero(offsets > 0)
                        )
                    )
                if not len(rows := self._select_lesion(combined[:, column] + offsets, column)):
                    continue
                core_rows = rows[: max(MIN_LESION_TILE_COUNT, len(rows) // 4)]
                lesion_scores[column].append([scores[core_rows, column].mean(), combined[core_rows, column].mean()])
                rows = rows[select_evenly_spaced(len(rows), 4 * MAX_BATCH_LESION_ROWS)]
                membership = torch.eye(means.shape[2])[morphology_scores[rows, column].argmax(axis=1)].T
                means[index, column] = membership @ self._scaler(features[rows]) / membership.sum(1, True).clamp_min(1)
                fractions[index, column] = membership.mean(dim=1)
        self._update_directions(means, fractions)
        self._contexts = list(map(fit_context_strength, positive_statistics, negative_statistics, strict=True))
        medians = np.array([np.median(pairs or [[0, 0]], axis=0) for pairs in lesion_scores])
        self._own_score_moments[2], self._combined_score_moments[2] = medians.T

    def _compute_morphology_scores(self, index: int, features: np.ndarray) -> np.ndarray:
        """Return (m, columns, morphologies) scores of unscaled `features`, along the directions of slide `index`."""
        scores = self._scaler.project(features, self._directions[index].flatten(0, 1))
        return scores.reshape(len(scores), *self._offsets.shape[1:]) - self._offsets[index]

    def _combine_scores(self, scores: np.ndarray, neighbor_scores: np.ndarray) -> np.ndarray:
        return combine_scores(scores, neighbor_scores, np.array(self._contexts, np.float32)[:, 0])

    def _update_directions(self, means: Tensor, weights: Tensor) -> None:
        """Set the directions from (slides, columns, morphologies, d) lesion `means`, and `weights` without the d."""
        lesion_means, is_used = self._compute_leave_one_out_means(means, weights)
        self._set_directions(((lesion_means - self._negative_means) * is_used) @ self._inverse_covariance)

    def _set_directions(self, directions: Tensor) -> None:
        """Scale (slides, columns, morphologies, d) `directions` to scores of unit variance, so that they compare."""
        deviations = ((directions @ self._covariance) * directions).sum(dim=3, keepdim=True).clamp_min(0).sqrt()
        self._directions = directions / deviations.clamp_min(1e-12)
        is_used = deviations[..., 0] > 0
        is_unused = ~is_used & is_used.any(dim=2, keepdim=True)
        offsets = (self._directions * self._negative_means).sum(dim=3)
        self._offsets = offsets.masked_fill(is_unused, UNUSED_MORPHOLOGY_OFFSET).numpy()

    def _update_null_scores(self) -> list[list[ContextStatistics]]:
        """Set each column's null scores from a sample of its slides without the class, and return their statistics."""
        null_scores: list[list[np.ndarray]] = [[np.zeros((2, 1))] for _ in self._contexts]
        statistics: list[list[ContextStatistics]] = [[] for _ in self._contexts]
        for index in np.flatnonzero(self._lacks_class.any(axis=1)).tolist():
            self._heartbeat()
            scores, neighbor_scores = self._score_sample(index)
            combined = self._combine_scores(scores, neighbor_scores)
            for column in np.flatnonzero(self._lacks_class[index]).tolist():
                null_scores[column].append(np.stack([scores[:, column], combined[:, column]]))
                if self._slides[index].context_neighbors is not None:
                    statistics[column].append(compute_context_statistics(scores[:, column], neighbor_scores[:, column]))
        pairs_by_column = [np.hstack(parts) for parts in null_scores]
        self._null_scores = [np.sort(pairs[1]) for pairs in pairs_by_column]
        moments = np.array([(pairs.mean(axis=1), pairs.var(axis=1)) for pairs in pairs_by_column])
        self._own_score_moments[:2], self._combined_score_moments[:2] = moments.T
        return statistics

    def _score_sample(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, columns) own and neighbours' scores of a slide's sample, reading only the rows needed."""
        slide = self._slides[index]
        rows = select_sample_rows(slide, len(self._slides))
        neighbors = None if slide.context_neighbors is None else slide.context_neighbors[:, rows]
        read_rows = rows if neighbors is None else np.union1d(rows, neighbors[neighbors >= 0])
        scores = self._compute_morphology_scores(index, slide.read_features()[read_rows]).max(axis=2)
        if neighbors is not None:
            neighbors = np.where(neighbors >= 0, np.searchsorted(read_rows, neighbors), -1)
        return scores[np.searchsorted(read_rows, rows)], compute_neighbor_scores(scores, neighbors)

    def _compute_leave_one_out_means(self, means: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Average `means` with `weights` over the other patients' slides; over the same patient's if there are none.

        Also return where there was anything to average.
        """
        sums = torch.cat([means * weights[..., None], weights[..., None]], dim=3)
        patient_sums = torch.zeros_like(sums).index_add_(0, self._patient_indices, sums)[self._patient_indices]
        other_sums = sums.sum(dim=0) - patient_sums
        other_sums = torch.where(other_sums[..., -1:] > 1e-3, other_sums, patient_sums)
        return other_sums[..., :-1] / other_sums[..., -1:].clamp_min(1e-3), other_sums[..., -1:] > 0


def _compute_log_odds(scores: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Return the log likelihood ratio of lesion to null for (n, k) `scores`, under Gaussians of equal variance.

    `moments` is (3, k): the null's mean and variance, and the lesions' mean.
    """
    null_means, null_variances, lesion_means = moments
    separations = (lesion_means - null_means).clip(0)
    return separations * (scores - null_means - separations / 2) / null_variances.clip(1e-6)


def _compute_lesion_weights(ranks: np.ndarray, probabilities: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return (n, outputs) weights of the `is_positive` tiles, which sum to the root of their expected lesion count."""
    weights = np.zeros(is_positive.shape)
    if len(scores := ranks[is_positive]):
        low, high = np.quantile(scores, [0, 0.9])
        relative_weights = ((scores - low + 1e-3) / (high - low + 1e-3)).clip(max=1) ** LESION_WEIGHT_EXPONENT
        relative_weights = relative_weights * probabilities[is_positive].clip(1e-3)
        weights[is_positive] = relative_weights / max(1, relative_weights.sum()) ** 0.5
    return weights


def _compute_label_weights(codes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    _, code_indices, counts = np.unique(codes, return_inverse=True, return_counts=True)
    full_weights = np.where(
        targets, CONFIRMED_WEIGHT, np.where(codes == ARTEFACT_CODE, ARTEFACT_WEIGHT, REJECTED_WEIGHT)[:, None]
    )
    return full_weights / np.sqrt((counts[code_indices, None] / FULL_WEIGHT_LABEL_COUNT).clip(1))
