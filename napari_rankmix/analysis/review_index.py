"""An in-memory index of review events, with the consensus rules."""

import threading
import unicodedata
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from napari_rankmix.domain.cohort import Slide, normalize_name
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewEvent, ReviewKey

ORDER_KEY, SORT_KEY = attrgetter("order"), attrgetter("order", "id")


@cache
def normalize_reviewer(name: str) -> str:
    """Return the key that identifies a reviewer, whatever the letter case, spacing and Unicode form of `name`."""
    return normalize_name(unicodedata.normalize("NFKC", name))


class StandingAnswer(NamedTuple):
    """A reviewer's latest independent answer for a key, or the key's latest adjudication."""

    reviewer: str
    label: str
    adjudicates: bool
    overruled: bool
    """Whether a later adjudication excludes this answer from the consensus. It still counts for kappa."""


class ReviewIndex:
    """The replayed review log. Its state is independent of the arrival order and of duplicate events."""

    def __init__(self, events: Iterable[ReviewEvent] = ()) -> None:
        self.events_by_id: dict[str, ReviewEvent] = {}
        self.retracted_ids: set[str] = set()
        self._sorted_events: list[ReviewEvent] = []
        self._histories: dict[str, dict[ReviewKey, list[tuple[ReviewEvent, str]]]] = defaultdict(dict)
        self._tile_consensus: dict[str, dict[Box, str | None]] = {}
        self._first_events: dict[str, ReviewEvent] = {}
        self._revisions: dict[str, int] = {}
        self._lock = threading.Lock()
        self.add_events(events)

    @property
    def next_order(self) -> int:
        """The `order` for a new event."""
        return max(1, self._sorted_events[-1].order + 1) if self._sorted_events else 1

    def add_events(self, events: Iterable[ReviewEvent]) -> None:
        """Index `events`, skipping known ids. Safe for one writing thread and any number of reading threads."""
        with self._lock:
            new_events = []
            for event in (event for event in events if event.id not in self.events_by_id):
                new_events.append(event)
                self.events_by_id[event.id] = event
                reviewer_key = normalize_reviewer(event.reviewer)
                first_event = self._first_events.setdefault(reviewer_key, event)
                if event.order <= first_event.order and event.id != first_event.id:
                    self._first_events[reviewer_key] = min(first_event, event, key=SORT_KEY)
                if event.retracts:
                    self.retracted_ids.add(event.retracts)
                for key, label in event.reviews:
                    self._histories[key.slide_id].setdefault(key, []).append((event, label))
            if new_events:
                new_events.sort(key=SORT_KEY)
                start_index = bisect_left(self._sorted_events, new_events[0].order, key=ORDER_KEY)
                self._sorted_events[start_index:] = sorted(self._sorted_events[start_index:] + new_events, key=SORT_KEY)
            for key in self.get_affected_keys(new_events) if self._tile_consensus or self._revisions else ():
                if key.slide_id in self._revisions:
                    self._revisions[key.slide_id] += 1
                if key.slide_id in self._tile_consensus:
                    self._update_tile_consensus(key, self._tile_consensus[key.slide_id])

    def is_active(self, event: ReviewEvent) -> bool:
        """Return whether `event` is in effect: no event in the index retracts it."""
        return event.id not in self.retracted_ids

    def get_revision(self, slide_id: str) -> int:
        """Return a number that changes whenever a review of `slide_id` is added or retracted."""
        with self._lock:
            return self._revisions.setdefault(slide_id, 0)

    def get_reviewer_name(self, name: str) -> str:
        """Return the log's first spelling of reviewer `name`, as in `get_answers`; `name` for a new reviewer."""
        first_event = self._first_events.get(normalize_reviewer(name))
        return first_event.reviewer if first_event else name

    def get_affected_keys(self, events: Iterable[ReviewEvent]) -> list[ReviewKey]:
        """Return the keys that the indexed `events` label or retract, with duplicates."""
        target_events = (self.events_by_id.get(event.retracts or event.id) for event in events)
        return [review.key for event in target_events if event for review in event.reviews]

    def get_events_since(self, order: int) -> list[ReviewEvent]:
        """Return the events with at least this `order`, newest first, including retracted ones."""
        return self._sorted_events[bisect_left(self._sorted_events, order, key=ORDER_KEY) :][::-1]

    def list_keys(self, slide_id: str | None = None) -> list[ReviewKey]:
        """Return every key that was ever reviewed on `slide_id`, or on all slides if it is None."""
        slide_ids = list(self._histories) if slide_id is None else [slide_id]
        return [key for selected_id in slide_ids for key in list(self._histories.get(selected_id, ()))]

    def get_history(self, key: ReviewKey) -> list[tuple[ReviewEvent, str]]:
        """Return the (event, label) pairs of `key`, oldest first, including retracted ones."""
        history = self._histories.get(key.slide_id, {}).get(key, [])
        return history if len(history) < 2 else sorted(history, key=lambda entry: (entry[0].order, entry[0].id))

    def get_answers(self, key: ReviewKey, *, independent: bool = False) -> dict[str, str]:
        """Return each reviewer's latest active label for `key`.

        An adjudication replaces all earlier labels, unless `independent` is true, which ignores adjudications.
        """
        latest_answers: dict[str, str] = {}
        for event, label in self.get_history(key):
            if not self.is_active(event) or (independent and event.adjudicates):
                continue
            if event.adjudicates:
                latest_answers.clear()
            latest_answers[self.get_reviewer_name(event.reviewer)] = label
        return latest_answers

    def get_standing_answers(self, key: ReviewKey) -> list[StandingAnswer]:
        """Return the answers that determine the consensus on `key` and the reviewers' kappa, in log order."""
        latest_answers: dict[str | None, StandingAnswer] = {}
        for event, label in self.get_history(key):
            if not self.is_active(event):
                continue
            reviewer = self.get_reviewer_name(event.reviewer)
            if event.adjudicates:
                latest_answers = {
                    reviewer_key: answer._replace(overruled=True) for reviewer_key, answer in latest_answers.items()
                }
            reviewer_key = None if event.adjudicates else reviewer
            latest_answers.pop(reviewer_key, None)
            latest_answers[reviewer_key] = StandingAnswer(reviewer, label, event.adjudicates, overruled=False)
        return list(latest_answers.values())

    def get_consensus(self, key: ReviewKey) -> str | None:
        """Return the most frequent label for `key`; None if there is none or a tie."""
        return find_majority(list(self.get_answers(key).values()))

    def get_tile_labels(self, slide_id: str, reviewer: str | None = None) -> dict[Box, str | None]:
        """Return the consensus label of each reviewed box, None for a tie; or only the labels of `reviewer`."""
        if reviewer is not None:
            reviewer_name = self.get_reviewer_name(reviewer)
            answers = ((key.box, self.get_answers(key).get(reviewer_name)) for key in self.list_keys(slide_id))
            return {box: label for box, label in answers if box and label}
        with self._lock:
            if slide_id not in self._tile_consensus:
                self._tile_consensus[slide_id] = {}
                for key in self.list_keys(slide_id):
                    self._update_tile_consensus(key, self._tile_consensus[slide_id])
            return self._tile_consensus[slide_id].copy()

    def get_slide_label(self, slide: Slide) -> str:
        """Return the consensus label, which is empty for a tie; `slide.label` if it has no review."""
        key = ReviewKey(slide.slide_id, "slide")
        return (self.get_consensus(key) or "") if self.get_answers(key) else slide.label

    def get_grade(self, slide: Slide) -> str:
        """Return the consensus grade, or "". `slide.quality` counts as one vote, which is dropped in a tie."""
        grades = list(self.get_answers(ReviewKey(slide.slide_id, "quality")).values())
        return find_majority([*grades, slide.quality] if slide.quality else grades) or find_majority(grades) or ""

    def list_disagreements(self, slide_id: str | None = None) -> list[ReviewKey]:
        """Return the keys whose current answers differ, ties first; on all slides if `slide_id` is None."""
        slide_histories = list(self._histories.values()) if slide_id is None else [self._histories.get(slide_id, {})]
        candidate_keys = (
            key for histories in slide_histories for key, history in list(histories.items()) if len(history) > 1
        )
        disputed_keys = [key for key in candidate_keys if len(set(self.get_answers(key).values())) > 1]
        return sorted(
            disputed_keys, key=lambda key: (self.get_consensus(key) is not None, key.slide_id, key.kind, key.box or ())
        )

    def list_repeated_boxes(self, slide_id: str) -> list[Box]:
        """Return the boxes on `slide_id` that have more than one active answer, by any reviewers."""
        return [
            key.box
            for key, history in list(self._histories.get(slide_id, {}).items())
            if len(history) > 1 and key.box and sum(self.is_active(event) for event, _ in history) > 1
        ]

    def list_events(self) -> list[ReviewEvent]:
        """Return all events, oldest first, including retracted ones."""
        return self._sorted_events[:]

    def list_active_events(self) -> list[ReviewEvent]:
        """Return the events that have reviews and are not retracted, oldest first."""
        return [event for event in self.list_events() if event.reviews and self.is_active(event)]

    def count_changes_since(self, order: int) -> int:
        """Count the active reviews from `order` on, plus the earlier ones retracted since. Sign-offs are ignored."""
        recent_events = self.get_events_since(order)
        retracted_events = (self.events_by_id.get(event.retracts) for event in recent_events if event.retracts)
        changed_events = [event for event in retracted_events if event and event.order < order]
        changed_events += filter(self.is_active, recent_events)
        return sum(review.key.kind != "signoff" for event in changed_events for review in event.reviews)

    def _update_tile_consensus(self, key: ReviewKey, consensus: dict[Box, str | None]) -> None:
        if key.box and (answers := self.get_answers(key)):
            consensus[key.box] = find_majority(list(answers.values()))
        elif key.box:
            consensus.pop(key.box, None)


def find_majority(votes: list[str]) -> str | None:
    """Return the most frequent of `votes`; None if there are none or the top two are tied."""
    if len(votes) < 2:
        return votes[0] if votes else None
    (top_label, top_count), *runners_up = Counter(votes).most_common(2)
    return None if runners_up and runners_up[0][1] == top_count else top_label
