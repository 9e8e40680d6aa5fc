"""Random controls, and the selection of the labelled tiles on which accuracy can be estimated without bias.

The worklist favors tiles with uncertain predictions, so accuracy on all labelled tiles is biased. The review log
does not record why a tile was asked. Instead every tile has a fixed random priority, and controls are asked in
descending priority across the cohort. The tiles above the priority that reviewers have reached are therefore a simple
random sample, whichever interface, round or reason gave each one its label.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CENSUS_FRACTION = 0.95
"""A slide with this fraction of its tiles labelled has negligible selection bias, so all of them are used."""
GAP_PENALTY = 2
"""The cutoff extends over a range of priorities only if it holds more than this many answers for each gap."""


def get_control_priorities(slide_id: str, tile_count: int) -> np.ndarray:
    """Return (tile_count,) uniform values in [0, 1). Stored reviews depend on them: never change the seed."""
    return np.random.default_rng(zlib.crc32(slide_id.encode())).random(tile_count)


class SlideSample(NamedTuple):
    """One slide's candidates for the evaluation sample. Rows are those of its bag."""

    unconditional_rows: np.ndarray
    """Rows that are labelled regardless of any model."""
    control_rows: np.ndarray
    """Labelled rows at the head of the slide's control order."""
    control_priorities: np.ndarray
    gap_priorities: np.ndarray
    """The priorities of the unlabelled tiles between `control_rows`, and of the one that ends them."""


def build_slide_sample(slide_id: str, is_labelled: np.ndarray, is_annotated: np.ndarray) -> SlideSample:
    """Return a slide's candidates from two (tile_count,) masks. "Cannot tell" and artefacts count as labelled.

    The head of the control order ends at two consecutive unlabelled tiles. So a skipped control loses no later one,
    and a slide that left the worklist, as a signed-off one does, adds a single gap.
    """
    empty = np.zeros(0, int)
    if is_labelled.mean() >= CENSUS_FRACTION:
        return SlideSample(np.flatnonzero(is_labelled), empty, empty, empty)
    annotated_rows = np.flatnonzero(is_labelled & is_annotated)
    if len(annotated_rows) == is_labelled.sum():
        return SlideSample(annotated_rows, empty, empty, empty)
    priorities = get_control_priorities(slide_id, len(is_labelled))
    rows = np.flatnonzero(~is_annotated)
    rows = rows[np.argsort(-priorities[rows])]
    is_gap = ~is_labelled[rows]
    ends = np.flatnonzero(is_gap[:-1] & is_gap[1:])
    head = rows[: ends[0] + 1] if len(ends) else rows
    control_rows = head[is_labelled[head]]
    return SlideSample(annotated_rows, control_rows, priorities[control_rows], priorities[head[~is_labelled[head]]])


def select_evaluation_rows(slides: Sequence[SlideSample]) -> list[np.ndarray]:
    """Return each slide's sorted rows that were labelled regardless of the model: annotated, census, or controls.

    The controls' cutoff is the change point in priority below which answers become sparse.
    """
    answered_priorities = np.concatenate([np.zeros(0), *(slide.control_priorities for slide in slides)])
    priorities = np.concatenate([answered_priorities, *(slide.gap_priorities for slide in slides)])
    order = np.argsort(-priorities)
    scores = np.where(order < len(answered_priorities), 1, -GAP_PENALTY).cumsum()
    cutoff = priorities[order[scores.argmax()]] if scores.max(initial=0) > 0 else np.inf
    return [
        np.union1d(slide.unconditional_rows, slide.control_rows[slide.control_priorities >= cutoff]) for slide in slides
    ]
