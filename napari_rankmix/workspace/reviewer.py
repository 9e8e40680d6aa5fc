"""Append, undo and redo review events for one reviewer."""

from collections.abc import Iterable

from psygnal import Signal

from napari_rankmix.analysis.review_index import ReviewIndex, normalize_reviewer
from napari_rankmix.domain.reviews import Review, ReviewEvent
from napari_rankmix.project.project import Project


class ReviewerState:
    """The reviewer's name and redo stack, with the project's review log and its index."""

    events_added = Signal(list)
    """Emitted with the new events, before `changed`."""
    changed = Signal(set)
    """Emitted with the ids of the slides whose reviews changed."""

    def __init__(self, project: Project, name: str) -> None:
        self._target_name = project.target.name
        self.log = project.open_review_log()
        self.review_index = self.log.replay_events()
        """The complete log. Widgets read the index of the session's view instead."""
        self._redo_stack: list[ReviewEvent] = []
        self.set_name(name)

    def set_name(self, name: str) -> None:
        """Use `name`, in the spelling that the log already has for it. It is empty until the reviewer gives one."""
        self.name = self.review_index.get_reviewer_name(" ".join(name.split())) if name.strip() else ""
        self._redo_stack.clear()

    def is_author(self, event: ReviewEvent) -> bool:
        """Return whether this reviewer made `event`, under any spelling of the name."""
        return bool(self.name) and normalize_reviewer(event.reviewer) == normalize_reviewer(self.name)

    def record_reviews(
        self, reviews: Iterable[Review], run: str | None, adjudicates: bool = False, blinded: bool = False
    ) -> None:
        """Append `reviews` as one event. Return once it is on disk, or raise with nothing changed."""
        self._append_event(
            ReviewEvent.create(
                self.review_index.next_order,
                self.name,
                tuple(reviews),
                run=run,
                blinded=blinded,
                adjudicates=adjudicates,
            )
        )
        self._redo_stack.clear()

    def undo(self, visible_index: ReviewIndex) -> ReviewEvent | None:
        """Retract and return this reviewer's latest event on this target, if it is in `visible_index`."""
        active_events = (
            event
            for event in self.review_index.get_events_since(0)
            # A grade is visible under every target, but its event can also hold another target's labels.
            if event.reviews
            and event.target == self._target_name
            and self.review_index.is_active(event)
            and self.is_author(event)
        )
        latest = next(active_events, None)
        if latest is None or latest.id not in visible_index.events_by_id:
            return None
        self._append_event(ReviewEvent.create(self.review_index.next_order, self.name, retracts=latest.id))
        self._redo_stack.append(latest)
        return latest

    def redo(self) -> ReviewEvent | None:
        """Append a copy of the last undone event and return the original; None if the redo stack is empty."""
        if not self._redo_stack:
            return None
        undone_event = self._redo_stack[-1]
        self._append_event(
            ReviewEvent.create(
                self.review_index.next_order,
                self.name,
                undone_event.reviews,
                run=undone_event.run,
                blinded=undone_event.blinded,
                adjudicates=undone_event.adjudicates,
            )
        )
        return self._redo_stack.pop()

    def add_events(self, events: list[ReviewEvent]) -> None:
        """Index those of `events`, which must be on disk, that are not indexed yet."""
        if new_events := [event for event in events if event.id not in self.review_index.events_by_id]:
            self.review_index.add_events(new_events)
            self.events_added.emit(new_events)
            self.changed.emit({key.slide_id for key in self.review_index.get_affected_keys(new_events)})

    def _append_event(self, event: ReviewEvent) -> None:
        self.add_events([self.log.append_event(event)])
