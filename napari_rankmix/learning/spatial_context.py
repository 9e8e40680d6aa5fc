"""Spatial context: a tile's score combined with its neighbours', with a strength fitted to the training slides.

A lesion raises a tile's score by some d, and the mean score of its neighbours by `clustering` times d. The best linear
predictor of the lesion from the two scores follows from that ratio and their covariance, so it needs no tile labels.
Errors that are spatially correlated, as on real slides, also occur on slides without the class, and are subtracted.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from napari_rankmix.domain.geometry import Tiles

NEIGHBOR_COUNT = 8
NEIGHBOR_RADIUS = 1.6
"""In tile pitches: it includes a grid's diagonal neighbours, with a margin for rounded coordinates."""
TAIL_DEVIATIONS = 1.5
"""Tiles that score this many robust standard deviations above their slide's mean are probable lesion tiles."""
CLUSTERING_VALUES = np.linspace(0, 0.95, 20)
CLUSTERING_PRIOR = np.where(CLUSTERING_VALUES == 0, 16.0, CLUSTERING_VALUES > 0.19)
"""Even odds that lesions are scattered and that they are connected."""
MAX_STRENGTH = 3.0
LONE_TILE_QUANTILE = 0.995
"""A tile above this quantile of the tiles without the class, and above 0.5, stays above 0.5 whatever its neighbours."""
FLOOR_SLOPE = 4.0
MAX_OFFSET_WEIGHT = 0.7


class ContextStrength(NamedTuple):
    """The fitted parameters of one output."""

    strength: float = 0.0
    """The weight of the neighbours' mean score, where the tile's own has weight 1."""
    clustering: float = 0.0
    """The fraction of a lesion tile's neighbours that are in the lesion, in excess of chance."""


class ContextStatistics(NamedTuple):
    """What `fit_context_strength` needs of one slide and output. Pairs are of own score and neighbours' score."""

    tail_excess: np.ndarray
    """(2,) the scores of the slide's probable lesion tiles above its mean, summed with weights, per tile."""
    mean: np.ndarray
    """(2,)"""
    second_moment: np.ndarray
    """(2, 2)"""


def find_nearest_neighbors(tiles: Tiles) -> np.ndarray:
    """Return the (`NEIGHBOR_COUNT`, m) rows of each tile's nearest tiles within `NEIGHBOR_RADIUS`; -1 for none.

    The pitch is the tile size, or the median distance to the nearest tile if that is larger. So grids may overlap,
    have gaps or have several origins.
    """
    distances, rows = KDTree(tiles.xy).query(tiles.xy, range(2, NEIGHBOR_COUNT + 2))
    pitch = max(tiles.size, float(np.median(distances[:, 0]))) if len(tiles) > 1 else tiles.size
    return np.ascontiguousarray(np.where(distances <= NEIGHBOR_RADIUS * pitch, rows, -1).T, np.int32)


def compute_neighbor_scores(scores: np.ndarray, neighbors: np.ndarray | None) -> np.ndarray:
    """Return the (n, k) mean of (m, k) `scores` over each column of (neighbours, n) `neighbors`; `scores` for None.

    A mean of fewer neighbours shrinks towards the slide's mean, so that its variance does not depend on their count.
    Otherwise borders, and with them small or fragmented slides, would have the highest scores.
    """
    if neighbors is None:
        return scores
    slide_mean = scores.mean(axis=0, dtype=float).astype(scores.dtype)
    padded = np.vstack([scores - slide_mean, np.zeros_like(scores[:1])])
    sums = sum(padded.take(rows, axis=0) for rows in neighbors)
    counts = (neighbors >= 0).sum(axis=0, dtype=np.float32).clip(1)[:, None]
    return slide_mean + sums / np.sqrt(len(neighbors) * counts)


def compute_context_statistics(
    scores: np.ndarray, neighbor_scores: np.ndarray, confirmed_rows: np.ndarray | None = None
) -> ContextStatistics:
    """Summarise one slide's (m,) `scores` and `neighbor_scores`. `confirmed_rows` are labelled with the class."""
    pairs = np.stack([scores, neighbor_scores]).astype(float)
    centered = pairs - pairs[0].mean()
    lower_quartile, upper_quartile = np.quantile(scores, [0.25, 0.75])
    deviation = (upper_quartile - lower_quartile) / 1.349
    weights = (centered[0] - TAIL_DEVIATIONS * deviation).clip(0)
    if confirmed_rows is not None:
        weights[confirmed_rows] = weights[confirmed_rows].clip(deviation)
    return ContextStatistics(centered @ weights / len(scores), pairs.mean(axis=1), pairs @ pairs.T / len(scores))


def fit_context_strength(
    positives: Sequence[ContextStatistics], negatives: Sequence[ContextStatistics]
) -> ContextStrength:
    """Fit one output's context, from slides with and without its class. With under two of either, it is off."""
    if min(len(positives), len(negatives)) < 2:
        return ContextStrength()
    # At the true clustering, the neighbours' excess less that fraction of the tiles' own is alike in both groups.
    residuals = [
        np.array([slide.tail_excess[1] - CLUSTERING_VALUES * slide.tail_excess[0] for slide in group])
        for group in (positives, negatives)
    ]
    variances = sum(group.var(axis=0, ddof=1) / len(group) for group in residuals) + 1e-24
    squared_t = (residuals[0].mean(axis=0) - residuals[1].mean(axis=0)) ** 2 / variances
    posterior = CLUSTERING_PRIOR * (1 + squared_t / len(positives)) ** (-(len(positives) + 1) / 2) + 1e-300
    clustering = float(np.average(CLUSTERING_VALUES, weights=posterior))
    slides = [*positives, *negatives]
    mean = np.mean([slide.mean for slide in slides], axis=0)
    covariance = np.mean([slide.second_moment for slide in slides], axis=0) - np.outer(mean, mean)
    # The adjugate of the covariance times (1, clustering): the determinant cancels in the ratio.
    own_weight = covariance[1, 1] - clustering * covariance[0, 1]
    neighbor_weight = clustering * covariance[0, 0] - covariance[0, 1]
    return ContextStrength(float(np.clip(neighbor_weight / max(own_weight, 1e-12), 0, MAX_STRENGTH)), clustering)


def combine_scores(scores: np.ndarray, neighbor_scores: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Return the weighted mean of (m, k) `scores` and `neighbor_scores`, whose weights are 1 and (k,) `strengths`."""
    return (scores + strengths * neighbor_scores) / (1 + strengths)


def smooth_with_equal_variance(scores: np.ndarray, neighbors: np.ndarray | None, strengths: np.ndarray) -> np.ndarray:
    """Return `combine_scores` of (m, k) `scores`, with a noise variance that is the same for tiles without neighbours.

    The top tiles of a slide then do not depend on how fragmented its tissue is.
    """
    if neighbors is None:
        return scores
    combined = combine_scores(scores, compute_neighbor_scores(scores, neighbors), strengths)
    is_isolated, slide_mean = (neighbors < 0).all(axis=0), scores.mean(axis=0, dtype=float)
    gains = np.sqrt(1 + strengths**2 / len(neighbors))
    combined[is_isolated] = slide_mean + gains * (combined[is_isolated] - slide_mean)
    return combined


def fit_slide_offset(null_medians: np.ndarray, positive_medians: np.ndarray) -> np.ndarray:
    """Return one output's (3,) `parameters` of `remove_slide_offset`, from held-out slides' median tile logits.

    Stain and scanner shift all of a slide's logits. Where the class shifts the median too, as large lesions and
    diffuse changes do, the weight is zero.
    """
    center, deviation = null_medians.mean(), null_medians.std()
    effect_size = (positive_medians.mean() - center) / max(deviation, 1e-6) if len(positive_medians) else np.inf
    return np.array([MAX_OFFSET_WEIGHT * np.clip(2.5 - 2 * effect_size, 0, 1), center, 3 * deviation], np.float32)


def remove_slide_offset(logits: np.ndarray, medians: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """Subtract a part of the offset of a slide's (outputs,) `medians` from its (m, outputs) `logits`.

    `parameters` is (3, outputs): the weight, the median that slides without the class have, and the largest offset
    that they explain. A slide that is all lesion therefore keeps its high logits.
    """
    weights, centers, limits = parameters
    return logits - weights * np.clip(medians - centers, -limits, limits)


def compute_map_logits(
    logits: np.ndarray, neighbors: np.ndarray | None, context: np.ndarray, null_logits: np.ndarray
) -> np.ndarray:
    """Return the (m, outputs) logits of the model map, from the tiles' own `logits`.

    `context` is (2, outputs), the fields of `ContextStrength`. `null_logits` is (2, outputs): the mean and the
    `LONE_TILE_QUANTILE` of the own logits of tiles without the class. The mean logits of such tiles and of lesion
    tiles are preserved, so 0 remains the cut between them.
    """
    if neighbors is None:
        return logits
    (strengths, clustering), (null_mean, null_quantile) = context, null_logits
    scale = 1 + strengths * clustering
    evidence = logits - null_mean + strengths * (compute_neighbor_scores(logits, neighbors) - null_mean)
    margin = logits - null_quantile.clip(0)
    # Below the quantile the floor falls steeply, so that it is continuous but soon has no effect.
    floor = np.minimum(margin / scale, FLOOR_SLOPE * margin)
    return np.maximum(null_mean + evidence / scale, floor)
