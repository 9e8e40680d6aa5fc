"""Count the reviews of one target from the log's summary, without indexing its tile reviews."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from napari_rankmix.analysis.review_index import ReviewIndex, normalize_reviewer
from napari_rankmix.domain.reviews import CLASS_KINDS
from napari_rankmix.project.review_log import ReviewLog
from napari_rankmix.project.review_scope import ReviewScope
from napari_rankmix.project.review_summary import LogSummary, hash_event_ids


@dataclass(frozen=True)
class ReviewCounts:
    """Counts of the reviews that are not retracted, on slides that are not withdrawn."""

    review_index: ReviewIndex
    """The reviews of every kind but "tile"."""
    by_reviewer: Counter[str]
    """The reviews that apply, under the first spelling of each reviewer's name."""
    by_unknown_label: Counter[str]
    """Those of them whose label is no class of the target."""
    by_rescanned_slide: Counter[str]
    """The reviews that do not apply because they were made on another scan, by slide id."""
    change_count: int
    """`ReviewIndex.count_changes_since` for the whole log."""


class _ReviewGroup(NamedTuple):
    """Active reviews with the same reviewer, slide, scan and label."""

    first_order: int
    reviewer: str
    slide_id: str
    is_current_scan: bool
    label: str | None
    """The resolved label; None for a kind that is not in `CLASS_KINDS`."""
    review_count: int
    change_count: int = 0


def count_reviews(review_log: ReviewLog, since_order: int) -> ReviewCounts:
    """Count the reviews of `review_log`'s scope, and their changes from the event order `since_order` on."""
    (review_index, summary), scope = review_log.replay_non_tile_events(), review_log.scope
    groups = [*_iter_non_tile_groups(summary, scope, review_index), *_iter_tile_groups(summary, scope, since_order)]
    groups.sort(key=lambda group: group[:2])
    spellings, is_known_label = dict[str, str](), cache(scope.is_known_label)
    by_reviewer, by_unknown_label, by_rescanned_slide = Counter[str](), Counter[str](), Counter[str]()
    for group in (group for group in groups if group.review_count):
        if not group.is_current_scan:
            by_rescanned_slide[group.slide_id] += group.review_count
            continue
        by_reviewer[spellings.setdefault(normalize_reviewer(group.reviewer), group.reviewer)] += group.review_count
        if group.label is not None and not is_known_label(group.label):
            by_unknown_label[group.label] += group.review_count
    change_count = review_index.count_changes_since(since_order)
    change_count += sum(group.change_count for group in groups if group.is_current_scan)
    return ReviewCounts(review_index, by_reviewer, by_unknown_label, by_rescanned_slide, change_count)


def _iter_non_tile_groups(summary: LogSummary, scope: ReviewScope, review_index: ReviewIndex) -> Iterator[_ReviewGroup]:
    for record in {record.id: record for record in reversed(summary.records)}.values():
        event, fingerprints = scope.filter_event(record.to_event(), all_scans=True), dict(record.scans)
        for (slide_id, kind, _), label in event.reviews if review_index.is_active(event) else ():
            is_current_scan = scope.is_current_scan(slide_id, fingerprints.get(slide_id, ""))
            class_label = label if kind in CLASS_KINDS else None
            yield _ReviewGroup(event.order, event.reviewer, slide_id, is_current_scan, class_label, 1)


def _iter_tile_groups(summary: LogSummary, scope: ReviewScope, since_order: int) -> Iterator[_ReviewGroup]:
    events = summary.tile_events
    is_first_copy = np.zeros(len(events), bool)
    is_first_copy[np.unique(events["id_hash"], return_index=True)[1]] = True
    retractions = [(record.retracts, record.order) for record in summary.records if record.retracts]
    is_active = is_first_copy & ~np.isin(events["id_hash"], hash_event_ids([event_id for event_id, _ in retractions]))
    recently_retracted_ids = [event_id for event_id, order in retractions if order >= since_order]
    is_recently_retracted = is_first_copy & np.isin(events["id_hash"], hash_event_ids(recently_retracted_ids))
    is_change = np.where(events["order"] >= since_order, is_active, is_recently_retracted)

    event_indices = np.repeat(np.arange(len(events)), events["review_count"])
    keys = events["context_index"][event_indices].astype(np.int64) << 32 | summary.answer_indices
    group_keys, group_indices = np.unique(keys, return_inverse=True)
    is_active_review = is_active[event_indices]
    review_counts = np.bincount(group_indices[is_active_review], minlength=len(group_keys))
    change_counts = np.bincount(group_indices[is_change[event_indices]], minlength=len(group_keys))
    first_orders = np.full(len(group_keys), np.iinfo(np.int64).max)
    np.minimum.at(first_orders, group_indices[is_active_review], events["order"][event_indices[is_active_review]])

    get_fingerprints = cache(lambda context_index: dict(summary.contexts[context_index][3]))
    columns = (column.tolist() for column in (group_keys, first_orders, review_counts, change_counts))
    for key, first_order, review_count, change_count in zip(*columns, strict=True):
        context_index, answer_index = divmod(key, 1 << 32)
        reviewer, target_name, labels_digest, _ = summary.contexts[context_index]
        slide_id, label = summary.answers[answer_index]
        if scope.is_in_target(target_name, slide_id, "tile"):
            is_current_scan = scope.is_current_scan(slide_id, get_fingerprints(context_index).get(slide_id, ""))
            label = scope.resolve_label(label, labels_digest)
            yield _ReviewGroup(first_order, reviewer, slide_id, is_current_scan, label, review_count, change_count)
