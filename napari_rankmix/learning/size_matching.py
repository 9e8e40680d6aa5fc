"""Scoring slides at a common tile count, where the tile count alone would predict the label.

A maximum over more tiles is higher, so any top-k statistic or attention pooling separates large bags from small ones.
Where the classes differ in size, the training data cannot show how much of a score is due to size. So a larger slide
is scored as the mean over random subsets of one size, whose expectation does not depend on the slide's tile count.
"""

import numpy as np
from scipy.special import fdtrc
from scipy.stats import trim_mean

SIGNIFICANCE_LEVEL = 0.01
MAX_LOG_SIZE_DIFFERENCE = 0.1
"""Between the classes' mean log tile counts, once those are capped at the subset size."""
TRIMMED_FRACTION = 0.1
"""A few tiny slides must not lower the subset size for the whole cohort."""
CANDIDATE_COUNT = 128
MIN_SUBSET_COUNT = 8


def fit_subset_size(tile_counts: np.ndarray, labels: np.ndarray) -> int:
    """Return the largest cap on `tile_counts` (n,) that makes the classes alike in size; 0 if they need none."""
    groups = [np.log(tile_counts[labels == label]) for label in np.unique(labels)]
    if not _differ_significantly(groups):
        return 0
    candidates = np.unique(np.geomspace(tile_counts.min(), tile_counts.max(), CANDIDATE_COUNT).round())
    means = [trim_mean(np.minimum(group[:, None], np.log(candidates)), TRIMMED_FRACTION) for group in groups]
    subset_size = int(candidates[np.ptp(means, axis=0) <= MAX_LOG_SIZE_DIFFERENCE].max())
    return subset_size if subset_size < tile_counts.max() else 0


def draw_subsets(tile_count: int, subset_size: int) -> np.ndarray:
    """Return (subsets, `subset_size`) ascending row indices, fixed by the arguments, that cover the rows evenly."""
    rng, subsets_per_pass = np.random.default_rng(0), -(-tile_count // subset_size)
    passes = [
        np.resize(rng.permutation(tile_count), (subsets_per_pass, subset_size))
        for _ in range(-(-MIN_SUBSET_COUNT // subsets_per_pass))
    ]
    return np.sort(np.concatenate(passes), axis=1)


def equalize_variance(smoothed_scores: np.ndarray, neighbors: np.ndarray | None) -> np.ndarray:
    """Rescale (m, outputs) scores from `SlideBag.smooth_scores` to the variance of a tile with four neighbours.

    Smoothing averages fewer tiles at a border, and small or fragmented tissue is mostly border.
    """
    neighbor_counts = np.zeros(len(smoothed_scores)) if neighbors is None else (neighbors >= 0).sum(axis=0)
    variances = np.where(neighbor_counts > 0, (1 + 1 / neighbor_counts.clip(1)) / 4, 1)
    mean = smoothed_scores.mean(axis=0, dtype=float)
    return mean + (smoothed_scores - mean) * np.sqrt((1 + 1 / 4) / 4 / variances)[:, None]


def _differ_significantly(groups: list[np.ndarray]) -> bool:
    """Run a one-way ANOVA. `scipy.stats.f_oneway` warns on constant groups, which bags of a fixed size give."""
    values = np.concatenate(groups)
    between_dof, within_dof = len(groups) - 1, len(values) - len(groups)
    if not between_dof or not within_dof:
        return False
    between = sum(len(group) * (group.mean() - values.mean()) ** 2 for group in groups) / between_dof
    within = sum(len(group) * group.var() for group in groups) / within_dof
    return bool(fdtrc(between_dof, within_dof, between / max(within, 1e-12)) < SIGNIFICANCE_LEVEL)
