"""Mixup of two bags that differ in length."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Ranker = Callable[[Tensor], Tensor]
"""Maps an (m, d) bag to (m,) scores."""
MIXING_METHODS = ("rankmix", "direct", "shrink", "duplicate", "random")


def select_top_rows(scores: Tensor, k: int) -> Tensor:
    """Return the ascending indices of the `k` highest of the (m,) `scores`."""
    is_selected = torch.zeros(len(scores), dtype=torch.bool, device=scores.device)
    is_selected[scores.topk(k, sorted=False).indices] = True
    return is_selected.nonzero()[:, 0]


def select_aligned_rows(
    a: Tensor, b: Tensor, method: str, rank_a: Ranker | None, rank_b: Ranker | None, rng: np.random.Generator
) -> list[Tensor | slice]:
    """Return the row indices of `a` and of `b` to mix; see `mix_bags` for `method`.

    Both select the same number of rows, except that "direct" leaves the shorter bag to be padded.
    """
    if method not in MIXING_METHODS:
        raise ValueError(f"Invalid mixing method={method!r}: expected one of {', '.join(MIXING_METHODS)}.")
    min_length, max_length = sorted((len(a), len(b)))
    method = ("shrink", "duplicate")[rng.integers(2)] if method == "random" else method

    def select_rows(bag: Tensor, rank: Ranker | None) -> Tensor | slice:
        if method == "duplicate" and len(bag) < max_length:
            return torch.arange(max_length, device=bag.device) % min_length
        if method == "shrink" and len(bag) > min_length:
            start = int(rng.integers(max_length - min_length + 1))
            return slice(start, start + min_length)
        if method == "rankmix" and len(bag) > min_length:
            if rank is None:
                raise ValueError(
                    "Invalid rank=None: method='rankmix' needs a function from a bag to one score per row."
                )
            with torch.no_grad():
                return select_top_rows(rank(bag), min_length)
        return slice(None)

    return [select_rows(a, rank_a), select_rows(b, rank_b)]


def blend_bags(a: Tensor, b: Tensor, weight: float) -> Tensor:
    """Return `(1 - weight) * a + weight * b`, after padding the shorter bag with rows of zeros."""
    row_count = max(len(a), len(b))
    return torch.lerp(pad_rows(a, row_count), pad_rows(b, row_count), weight)


def pad_rows(rows: Tensor, row_count: int, value: float = 0.0) -> Tensor:
    """Return the (m, k) `rows` extended with `value` to (`row_count`, k)."""
    return rows if len(rows) >= row_count else F.pad(rows, (0, 0, 0, row_count - len(rows)), value=value)


def mix_bags(
    a: Tensor,
    b: Tensor,
    weight: float,
    method: str = "rankmix",
    rank: Ranker | tuple[Ranker, Ranker] | None = None,
    rng: np.random.Generator | None = None,
) -> Tensor:
    """Mix two bags of different lengths. Train the result on the target (1 - weight) y_a + weight y_b.

    Parameters
    ----------
    a, b : Tensor
        (m_a, d) and (m_b, d) features.
    weight : float
        The fraction of `b`, in [0, 1].
    method : {"rankmix", "direct", "shrink", "duplicate", "random"}
        How the lengths are made equal. "rankmix" keeps the longer bag's highest-ranked rows in their order, "shrink"
        keeps a random window of it, "direct" pads the shorter bag with zeros, "duplicate" repeats it, and "random"
        is "shrink" or "duplicate" with equal probability.
    rank : callable or pair of callables, optional
        From an (m, d) bag to (m,) scores; called without gradients. A pair ranks `a` and `b` separately. Only
        "rankmix" needs it.
    rng : numpy.random.Generator, optional
        For "shrink" and "random". By default an unseeded generator.

    Returns
    -------
    Tensor
        (m, d) features. m is min(m_a, m_b) for "rankmix" and "shrink", and max(m_a, m_b) for "direct" and "duplicate".

    Raises
    ------
    ValueError
        If `method` is unknown, or is "rankmix" without `rank` on bags of different lengths.
    """
    rank_a, rank_b = rank if isinstance(rank, tuple) else (rank, rank)
    rows_a, rows_b = select_aligned_rows(a, b, method, rank_a, rank_b, rng or np.random.default_rng())
    return blend_bags(a[rows_a], b[rows_b], weight)
