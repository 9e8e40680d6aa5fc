"""Deterministic index selection: evenly spaced and top-k."""

import numpy as np


def select_evenly_spaced(row_count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices into `row_count` rows, ascending."""
    selected_count = min(row_count, max_count)
    return np.arange(selected_count) * row_count // max(1, selected_count)


def select_top_k(scores: np.ndarray, max_count: int) -> np.ndarray:
    """Return the indices of the `max_count` highest `scores`, by descending score."""
    rows = np.argpartition(-scores, max_count)[:max_count] if max_count < len(scores) else np.arange(len(scores))
    return rows[np.lexsort((rows, -scores[rows]))]
