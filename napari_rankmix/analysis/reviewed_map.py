"""The arithmetic of the reviewed map: a slide's model map, updated with its own label, outlines and reviews.

Each class is treated separately, in logits. The constants were chosen on simulated reviews; see docs/methods.md.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from napari_rankmix.analysis.tile_neighborhood import TileNeighborhood
from napari_rankmix.domain.geometry import FloatArray, Mask, Tiles

MIN_PROBABILITY = 1e-7
REVIEW_LOGIT = 4.0
"""The evidence of one review, as its neighbours see it. It is finite, so that a wrong review moves them little."""
PROPAGATION_WEIGHT = 8.0
"""The logits that a tile gains if the probabilities of all its neighbours rise from 0 to 1."""
REVIEW_WEIGHT = 5.0
"""The further logits that a tile gains if all its neighbours are confirmed, or loses if all are rejected."""
MAX_NEIGHBOR_LOGIT = 3.5
"""The bound on the sum of those two terms, so that neighbours do not overturn a confident score."""
ITERATION_COUNT = 2
MIN_LESION_TILE_COUNT = 2.0
MAX_PRESENCE_LOGIT = 4.0
"""A slide of a class is raised by at most this, until its probabilities sum to `MIN_LESION_TILE_COUNT`."""
ABSENCE_LOGIT = 6.0
"""A slide that is accepted as free of a class is lowered by this."""
REVIEW_MARGIN = 0.05
"""A tile that was reviewed once is within this of 0 or 1, and the closer the more the other evidence agrees."""
FULL_AUTOCORRELATION, MIN_COUPLING = 0.4, 0.2
"""Neighbours count in proportion to the map's autocorrelation up to the first, and at least by the second."""


class LabelEffect(Enum):
    """What a slide's label says about one class."""

    NONE = auto()
    PRESENT = auto()
    ABSENT = auto()


@dataclass(frozen=True, eq=False)
class ModelMap:
    """A slide's (tile_count, scored_class_count) out-of-fold `scores`, with what is derived from them alone."""

    tiles: Tiles | None
    """None for a bag without coordinates."""
    scores: FloatArray

    @cached_property
    def logits(self) -> FloatArray:
        """The finite logits of `scores`."""
        return np.log(self.scores.clip(MIN_PROBABILITY) / (1 - self.scores).clip(MIN_PROBABILITY))

    @cached_property
    def neighborhood(self) -> TileNeighborhood | None:
        """None without tile coordinates."""
        return TileNeighborhood(self.tiles) if self.tiles else None

    @cached_property
    def couplings(self) -> list[float]:
        """For each class, how much a tile says about its neighbours on this slide, from 0 to 1."""
        if self.neighborhood is None:
            return [0.0] * self.scores.shape[1]
        correlations = map(self.neighborhood.compute_autocorrelation, self.logits.T)
        return [min(1, max(MIN_COUPLING, correlation / FULL_AUTOCORRELATION)) for correlation in correlations]


@dataclass(frozen=True, eq=False)
class ClassMap:
    """The reviewed map of one class. Arrays have the shape (tile_count,)."""

    scores: FloatArray
    evidence: FloatArray
    """The logits from the model, the neighbours and a positive slide label; not from the tile's own label."""
    signs: np.ndarray
    """1 where a review or an outline gives the tile this class, -1 where it gives another label, and otherwise 0."""
    effect: LabelEffect

    def select_tiles(self, threshold: float) -> Mask:
        """Return the tiles of this class: labelled ones by their label, and the others from a score of `threshold`."""
        return np.where(self.signs == 0, self.scores >= threshold, self.signs > 0)


def compute_class_map(
    model_map: ModelMap, column: int, effect: LabelEffect, signs: np.ndarray, is_reviewed: Mask, is_final: Mask
) -> ClassMap:
    """Return the reviewed map of the class in `column`. Without a label of any kind it equals the model map.

    `signs` is as in `ClassMap`. Only the labels where `is_reviewed` affect other tiles, since an outline states its own
    border. Those where `is_final`, outlines and answers given twice, get a score of exactly 0 or 1.
    """
    model_scores, logits = model_map.scores[:, column], model_map.logits[:, column]
    if effect is LabelEffect.NONE and not signs.any():
        return ClassMap(model_scores, logits, signs, effect)
    review_signs = signs * is_reviewed
    label_logits = signs * np.where(is_final, np.float32(3 * REVIEW_LOGIT), np.float32(REVIEW_LOGIT))

    def add_presence(values: FloatArray) -> FloatArray:
        return values + _compute_presence_logit(values + label_logits) if effect is LabelEffect.PRESENT else values

    evidence = add_presence(logits)
    if (review_signs.any() or evidence[0] != logits[0]) and (neighborhood := model_map.neighborhood):
        for _ in range(ITERATION_COUNT):
            probabilities = compute_sigmoid(evidence + label_logits)
            # The model map already reflects the neighbours' own scores, so only changes to them are passed on.
            messages = PROPAGATION_WEIGHT * (probabilities - model_scores) * (signs == review_signs)
            messages += REVIEW_WEIGHT * (probabilities * (review_signs != 0) - (review_signs < 0))
            neighbor_logits = neighborhood.average_neighbors(messages).clip(-MAX_NEIGHBOR_LOGIT, MAX_NEIGHBOR_LOGIT)
            evidence = add_presence(logits + model_map.couplings[column] * neighbor_logits)
    scores = compute_sigmoid(evidence - ABSENCE_LOGIT * (effect is LabelEffect.ABSENT))
    rows = np.flatnonzero(signs)
    targets = signs[rows] > 0
    scores[rows] = targets + REVIEW_MARGIN * ~is_final[rows] * (scores[rows] - targets)
    return ClassMap(scores, evidence, signs, effect)


def compute_sigmoid(logits: FloatArray) -> FloatArray:
    """Return the probabilities of `logits`, which must be above -88 to fit float32."""
    return np.asarray(1 / (1 + np.exp(-logits)), np.float32)


def _compute_presence_logit(logits: FloatArray) -> float:
    """Return the least shift, up to `MAX_PRESENCE_LOGIT`, at which the probabilities sum to the minimum lesion size."""
    expected_count, shift = min(MIN_LESION_TILE_COUNT, len(logits) / 4), 0.0
    for _ in range(4):  # Newton's method on the logarithm of the sum, which is nearly linear.
        probabilities = compute_sigmoid(logits + shift)
        total = float(probabilities.sum()) + MIN_PROBABILITY
        if total >= expected_count and not shift:
            break
        slope = max(0.1, float(probabilities @ (1 - probabilities)) / total)
        shift = min(MAX_PRESENCE_LOGIT, max(0, shift + float(np.log(expected_count / total)) / slope))
    return shift
