"""Selection and ordering of the items to review."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest
from typing import NamedTuple

import numpy as np

from napari_rankmix.analysis.random_controls import get_control_priorities
from napari_rankmix.analysis.tile_proposals import TileProposals
from napari_rankmix.domain.colormaps import compute_max_votes
from napari_rankmix.domain.geometry import FloatArray, Mask, Tiles
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.domain.sampling import select_top_k
from napari_rankmix.domain.tile_labels import TileLabels

REASON_TOP_TILE = "confirm top tile"
REASON_BORDER = "lesion border"
REASON_HIGH_ON_NEGATIVE = "high on a negative slide"
REASON_ENSEMBLE_SPLIT = "ensemble split"
REASON_CONTRADICTED = "label contradicted"
REASON_OUT_OF_DISTRIBUTION = "unlike training data"
REASON_DISAGREEMENT = "readers disagree"
REASON_RANDOM_CONTROL = "random control"
REASON_UNGRADED = "may be poor quality"
REASON_SCHEDULE = (
    REASON_TOP_TILE, REASON_CONTRADICTED, REASON_TOP_TILE, REASON_HIGH_ON_NEGATIVE, REASON_DISAGREEMENT,
    REASON_TOP_TILE, REASON_RANDOM_CONTROL, REASON_TOP_TILE, REASON_UNGRADED, REASON_TOP_TILE,
    REASON_CONTRADICTED, REASON_ENSEMBLE_SPLIT, REASON_TOP_TILE, REASON_TOP_TILE, REASON_RANDOM_CONTROL,
    REASON_TOP_TILE, REASON_CONTRADICTED, REASON_TOP_TILE, REASON_HIGH_ON_NEGATIVE, REASON_DISAGREEMENT,
    REASON_TOP_TILE, REASON_OUT_OF_DISTRIBUTION, REASON_TOP_TILE, REASON_RANDOM_CONTROL, REASON_TOP_TILE,
    REASON_CONTRADICTED, REASON_TOP_TILE,
)  # fmt: skip
"""One round of the worklist. Top tiles share their turns with lesion borders, and together improve the maps most."""
REASONS = (
    REASON_TOP_TILE,
    REASON_BORDER,
    REASON_CONTRADICTED,
    REASON_HIGH_ON_NEGATIVE,
    REASON_DISAGREEMENT,
    REASON_ENSEMBLE_SPLIT,
    REASON_UNGRADED,
    REASON_OUT_OF_DISTRIBUTION,
    REASON_RANDOM_CONTROL,
)
MAX_ITEMS_PER_SLIDE = 12
MIN_VOTE_FRACTION = 0.7
"""An ensemble is split below this fraction of votes, and can contradict a label from it on."""
DUPLICATE_CORRELATION = 0.9
"""Two tiles of a slide are near duplicates above this cosine similarity of their mean-centered features."""


class WorklistItem(NamedTuple):
    """An item to review. `row` indexes the slide's bag, and a higher `priority` comes first within a reason."""

    key: ReviewKey
    reason: str
    row: int | None = None
    priority: float = 0
    expected_change: float = 0
    """See `TileProposals.expected_changes`; 0 for the items that the reviewed map did not select."""


@dataclass(frozen=True, eq=False)
class SlideEvidence:
    """One slide's labels and model outputs, from which its worklist items are selected."""

    slide_id: str
    tiles: Tiles
    tile_labels: TileLabels
    confirmed_rows: np.ndarray
    """Rows labelled or confirmed after the votes were available; they are never listed as contradicted."""
    proposals: TileProposals | None = None
    """None without a model map."""
    opposing_logits: FloatArray | None = None
    """(tile_count,): positive for the reviews to ask again."""
    votes: np.ndarray | None = None
    """(tile_count, class_count) ensemble vote counts."""
    out_of_distribution: Mask | None = None
    """(tile_count,): True for out-of-distribution tiles."""


def generate_slide_items(slide: SlideEvidence, max_count: int = MAX_ITEMS_PER_SLIDE) -> Iterator[WorklistItem]:
    """Yield up to `max_count` tiles for each model-based reason. Random controls come from `select_controls`."""
    proposals = slide.proposals
    priorities_by_reason = {REASON_CONTRADICTED: compute_contradictions(slide)}
    if proposals:
        priorities_by_reason[REASON_TOP_TILE] = proposals.lesion_priorities
        priorities_by_reason[REASON_HIGH_ON_NEGATIVE] = proposals.false_alarm_priorities
    if slide.votes is not None and slide.out_of_distribution is not None and not (proposals and proposals.is_settled):
        is_unlabelled = np.ones(len(slide.tiles), bool)
        is_unlabelled[slide.tile_labels.rows] = False
        tie_breakers = np.random.default_rng([zlib.crc32(slide.slide_id.encode()), 1]).random(len(slide.tiles)) / 100
        vote_fractions = compute_max_votes(slide.votes) / slide.votes[0].sum()
        is_split = is_unlabelled & (vote_fractions < MIN_VOTE_FRACTION)
        priorities_by_reason[REASON_ENSEMBLE_SPLIT] = (1 - vote_fractions + tie_breakers) * is_split
        is_unusual = is_unlabelled & slide.out_of_distribution
        priorities_by_reason[REASON_OUT_OF_DISTRIBUTION] = (
            slide.out_of_distribution.mean() + tie_breakers
        ) * is_unusual
    for reason, priorities in priorities_by_reason.items():
        candidates = np.flatnonzero(priorities)
        for row in candidates[select_top_k(priorities[candidates], max_count)].tolist():
            key = ReviewKey(slide.slide_id, "tile", slide.tiles.get_box(row))
            item = WorklistItem(key, reason, row, float(priorities[row]))
            if proposals and reason in (REASON_TOP_TILE, REASON_HIGH_ON_NEGATIVE):
                item = item._replace(expected_change=float(proposals.expected_changes[row]))
            is_border = proposals and reason == REASON_TOP_TILE and proposals.is_border[row]
            yield item._replace(reason=REASON_BORDER) if is_border else item


def compute_contradictions(slide: SlideEvidence) -> np.ndarray:
    """Return (tile_count,) priorities of the labels that the votes or the reviewed map contradict; 0 for the rest.

    Those of the reviewed map are above 3, so that a doubtful tile is asked again before its slide's label is.
    """
    priorities, labels = np.zeros(len(slide.tiles)), slide.tile_labels
    if slide.votes is not None:
        votes = slide.votes[labels.rows]
        vote_fractions = compute_max_votes(votes) / slide.votes[0].sum()
        is_contradicted = labels.has_class & (votes.argmax(axis=1) != labels.codes)
        priorities[labels.rows] = vote_fractions * (is_contradicted & (vote_fractions >= MIN_VOTE_FRACTION))
        priorities[slide.confirmed_rows] = 0
    if slide.opposing_logits is not None:
        priorities = np.where(slide.opposing_logits > 0, 3 + slide.opposing_logits, priorities)
    return priorities


class ControlCandidates(NamedTuple):
    """One slide's unlabelled tiles of highest control priority, as parallel arrays."""

    slide_id: str
    rows: np.ndarray
    priorities: np.ndarray
    tiles: Tiles


def find_control_candidates(slide: SlideEvidence, max_count: int) -> ControlCandidates:
    """Return up to `max_count` candidates. They depend on no model output."""
    priorities = get_control_priorities(slide.slide_id, len(slide.tiles))
    priorities[slide.tile_labels.rows] = -1
    rows = select_top_k(priorities, max_count)
    rows = rows[priorities[rows] >= 0]
    return ControlCandidates(slide.slide_id, rows, priorities[rows], Tiles(slide.tiles.xy[rows], slide.tiles.size))


def select_controls(slides: Sequence[ControlCandidates], max_count: int) -> list[WorklistItem]:
    """Return the `max_count` candidates of highest priority: a simple random sample of the unlabelled tiles."""
    priorities = np.concatenate([np.zeros(0), *(slide.priorities for slide in slides)])
    min_priority = priorities[select_top_k(priorities, max_count)].min(initial=1)
    return [
        WorklistItem(
            ReviewKey(slide.slide_id, "tile", slide.tiles.get_box(index)),
            REASON_RANDOM_CONTROL,
            int(slide.rows[index]),
            float(slide.priorities[index]),
        )
        for slide in slides
        for index in np.flatnonzero(slide.priorities >= min_priority).tolist()
    ]


def remove_near_duplicates(
    items: list[WorklistItem],
    read_features: Callable[[list[int]], np.ndarray],
    answered_rows: list[int],
    center: np.ndarray,
) -> list[WorklistItem]:
    """Return one slide's `items` without near duplicates of an earlier item or of `answered_rows`.

    `center` is the slide's mean feature vector. Contradicted labels and lesion borders are always kept.
    """
    items = sorted(items, key=lambda item: REASONS.index(item.reason))
    vectors = read_features(answered_rows + [item.row or 0 for item in items]).astype(np.float32) - center
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12
    is_similar, kept_indices = vectors @ vectors.T > DUPLICATE_CORRELATION, list(range(len(answered_rows)))
    for index, item in enumerate(items, len(answered_rows)):
        if item.reason in (REASON_CONTRADICTED, REASON_BORDER) or not is_similar[index, kept_indices].any():
            kept_indices.append(index)
    return [items[index - len(answered_rows)] for index in kept_indices[len(answered_rows) :]]


def remove_shown_items(items: Iterable[WorklistItem], shown_items: Sequence[WorklistItem]) -> list[WorklistItem]:
    """Return `items` without the keys of `shown_items`, except those whose label has come into doubt since."""
    shown_keys, questions = {item.key for item in shown_items}, {(item.key, item.reason) for item in shown_items}
    return [
        item
        for item in items
        if item.key not in shown_keys
        or (item.reason in (REASON_CONTRADICTED, REASON_DISAGREEMENT) and (item.key, item.reason) not in questions)
    ]


def interleave_by_reason(items: Iterable[WorklistItem], turn_offset: int = 0) -> list[WorklistItem]:
    """Order `items` by `REASON_SCHEDULE`, and within a reason round-robin over slides by descending priority.

    Each key occurs once. Controls stay in priority order across slides, which `select_evaluation_rows` relies on.
    The schedule starts `turn_offset` turns in, so that a list that is remade after each answer reaches every reason.
    """
    groups: dict[str, dict[str, list[WorklistItem]]] = defaultdict(lambda: defaultdict(list))
    for item in sorted(items, key=lambda item: -item.priority):
        reason = REASON_TOP_TILE if item.reason == REASON_BORDER else item.reason
        groups[reason]["" if reason == REASON_RANDOM_CONTROL else item.key.slide_id].append(item)
    queues = {
        reason: filter(None, chain.from_iterable(zip_longest(*slides.values()))) for reason, slides in groups.items()
    }
    items_by_key: dict[ReviewKey, WorklistItem] = {}
    schedule = [reason for reason in REASON_SCHEDULE if reason in queues]
    turns = islice(cycle(schedule), turn_offset % max(1, len(schedule)), None)
    while queues:
        if (reason := next(turns)) in queues:
            if next_item := next((item for item in queues[reason] if item.key not in items_by_key), None):
                items_by_key[next_item.key] = next_item
            else:
                del queues[reason]
    return list(items_by_key.values())
