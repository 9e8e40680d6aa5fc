"""The tiles of one slide whose review would change its reviewed map most."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_rankmix.analysis.reviewed_map import ClassMap, ModelMap, compute_sigmoid
from napari_rankmix.domain.geometry import FloatArray, Mask
from napari_rankmix.domain.sampling import select_top_k
from napari_rankmix.domain.tile_labels import TileLabels

MIN_VARIANCE, MIN_BORDER_VARIANCE = 0.05, 0.02
"""The p(1 - p) from which a tile is worth a review, elsewhere and next to a confirmed tile."""
BORDER_FACTOR = 2.0
"""Multiplies the priority of a tile next to a confirmed one."""
TOP_TILE_PRIORITY = 0.2
"""The priority of the high tiles of a slide without a confirmed one. The highest p(1 - p) is 0.25."""
TOP_TILE_COUNT = 3
MAX_REJECTION_COUNT = 3
"""After this many rejections and no confirmation, a slide's tiles are not proposed merely for being its highest."""
HALVING_REVIEW_COUNT = 20
"""This many reviews halve a slide's priorities, so that one large lesion does not take every turn."""
MIN_OPPOSING_LOGIT = 1.5
NEGATIVE_SLIDE_LOGIT = 4.0
"""The evidence of a negative slide label against a confirmed tile."""
MIN_NEIGHBOR_SUPPORT = 0.25
"""A review is not asked again if the signed mean of its neighbours' labels reaches this, as inside a lasso."""


@dataclass(frozen=True, eq=False)
class TileProposals:
    """Arrays of shape (tile_count,). A priority of 0 means that the tile is not proposed."""

    lesion_priorities: FloatArray
    is_border: Mask
    """True for the tiles that touch a confirmed tile."""
    false_alarm_priorities: FloatArray
    """For the high tiles of a negative slide."""
    expected_changes: FloatArray
    """The probability that a review moves the tile across 0.5, divided by the expected size of the slide's lesion."""
    is_settled: bool
    """Whether the slide has been reviewed and no tile of it is worth a further review."""


def propose_tiles(
    model_map: ModelMap,
    class_maps: Sequence[ClassMap],
    tile_labels: TileLabels,
    *,
    is_negative: bool,
    is_disputed: bool,
) -> TileProposals:
    """Rate the unlabelled tiles of a slide by the `class_maps` of the classes that it may have.

    `is_negative` tells whether the slide has the negative label, and `is_disputed` whether that is in doubt.
    """
    assert model_map.neighborhood is not None
    scores = np.max([class_map.scores for class_map in class_maps], axis=0)
    is_confirmed = np.any([class_map.signs > 0 for class_map in class_maps], axis=0)
    is_unlabelled, is_border = np.ones(len(scores), bool), np.zeros(len(scores), bool)
    is_unlabelled[tile_labels.rows] = False
    if is_confirmed.any():
        is_border = model_map.neighborhood.find_adjacent(is_confirmed)
    variances, review_count = scores * (1 - scores), int(tile_labels.is_reviewed.sum())
    is_uncertain = variances >= np.where(is_border, MIN_BORDER_VARIANCE, MIN_VARIANCE)
    priorities = variances * is_uncertain * np.where(is_border, np.float32(BORDER_FACTOR), np.float32(1))
    is_unexplored = not is_confirmed.any() and review_count < MAX_REJECTION_COUNT
    false_alarm_priorities = np.zeros_like(scores)
    if is_negative:
        priorities *= is_border
        if is_disputed or is_unexplored:
            probabilities = compute_sigmoid(np.max([class_map.evidence for class_map in class_maps], axis=0))
            false_alarm_priorities = probabilities * (is_unlabelled & (probabilities > 0.5) & (priorities == 0))
    elif is_unexplored:
        is_high = scores >= min(0.5, scores[select_top_k(scores * is_unlabelled, TOP_TILE_COUNT)[-1]])
        priorities = np.where(is_high, TOP_TILE_PRIORITY * (1 + scores / 100), priorities.clip(max=TOP_TILE_PRIORITY))
    priorities *= is_unlabelled / np.float32(1 + review_count / HALVING_REVIEW_COUNT)
    return TileProposals(
        priorities,
        is_border,
        false_alarm_priorities,
        np.minimum(scores, 1 - scores) / max(1, float(scores.sum())),
        review_count > 0 and not is_unexplored and not priorities.any() and not false_alarm_priorities.any(),
    )


def compute_opposing_logits(
    model_map: ModelMap, class_maps: Sequence[ClassMap], is_repeatable: Mask, *, is_negative: bool
) -> FloatArray:
    """Return (tile_count,) logits of the evidence against each review where `is_repeatable`; 0 unless it is strong.

    A rejection on a slide with the negative label agrees with that label, and is never opposed.
    """
    opposing_logits = np.zeros(len(is_repeatable), np.float32)
    for class_map in class_maps if is_repeatable.any() else ():
        signs = class_map.signs
        logits = (
            (NEGATIVE_SLIDE_LOGIT - class_map.evidence) * (signs > 0) if is_negative else -signs * class_map.evidence
        )
        is_opposed = is_repeatable & (logits >= MIN_OPPOSING_LOGIT)
        if is_opposed.any() and model_map.neighborhood:
            is_opposed &= signs * model_map.neighborhood.average_neighbors(signs) < MIN_NEIGHBOR_SUPPORT
        opposing_logits = np.maximum(opposing_logits, logits * is_opposed)
    return opposing_logits
