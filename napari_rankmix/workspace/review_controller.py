"""Review actions: labelling tiles and slides, grading, signing off, undo and redo."""

from collections.abc import Callable, Sequence
from functools import partial

from napari_rankmix.analysis.worklist import REASON_DISAGREEMENT
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.reviews import SIGNED_OFF, Review, ReviewEvent, ReviewKey, ReviewKind
from napari_rankmix.workspace.display_text import format_reviews
from napari_rankmix.workspace.session import Session


class ReviewController:
    """Records the reviewer's answers. An answer is rejected until the current item has been drawn."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def label_tiles(self, label: str) -> None:
        """Label the selected tiles. Never label a slide, even if the current item is one."""
        if self._check_drawn() and self._check_tile_selected():
            self._record_reviews([Review(key, label) for key in self._session.selection])

    def accept_suggestion(self) -> None:
        """Label the selected tile with `get_suggestion`, if there is one."""
        if self._check_drawn() and self._check_tile_selected() and (suggestion := self.get_suggestion()) is not None:
            self.label_tiles(suggestion)

    def get_suggestion(self) -> str | None:
        """Return the predicted class of the selected tile; None unless exactly one scored tile is selected.

        A class of the run that the target no longer has is not suggested.
        """
        session = self._session
        loaded_slide, classes = session.loaded_slide, session.run_outputs.classes
        if loaded_slide is None or session.is_loading or not session.selection:
            return None
        (first_key, *other_keys), scores = session.selection, loaded_slide.outputs.scores
        row = (
            loaded_slide.find_row(first_key.box)
            if first_key.box and not other_keys and first_key.slide_id == loaded_slide.slide.slide_id
            else None
        )
        if row is None or scores is None:
            return None
        is_negative = classes.negative and scores[row].max() < 0.5
        suggestion = classes.negative if is_negative else classes.scored[scores[row].argmax()]
        return suggestion if suggestion in session.project.classes.names else None

    def label_slide(self, label: str) -> None:
        """Set the label of the loaded slide. The labels of the quality target are derived from grades instead."""
        if self._session.project.target.is_quality:
            self._session.message_posted.emit("Not saved: this target learns from grades. Grade the slide.", False)
        else:
            self._review_slide("slide", label)

    def grade_slide(self, grade: str) -> None:
        """Set the quality grade of the loaded slide to a key of `GRADES`."""
        self._review_slide("quality", grade)

    def sign_off(self) -> None:
        """Mark the loaded slide as signed off."""
        self._review_slide("signoff", SIGNED_OFF)

    def undo(self) -> None:
        """Retract the reviewer's latest event and navigate to its item."""
        self._change_history(partial(self._session.reviewer.undo, self._session.view.review_index), "undo", "Undid")

    def redo(self) -> None:
        """Repeat the last undone event and navigate to its item."""
        self._change_history(self._session.reviewer.redo, "redo", "Redid")

    def _get_current_item_key(self) -> ReviewKey | None:
        cursor = self._session.active_cursor
        return cursor.current.key if cursor and cursor.current and not self._session.is_loading else None

    def _check_drawn(self) -> bool:
        session = self._session
        if not session.is_drawn:
            session.selection_changed.emit()  # Restores a slide layer that was hidden or deleted.
            session.message_posted.emit("An answer was ignored: it came before this item was on screen.", False)
        return session.is_drawn

    def _check_tile_selected(self) -> bool:
        session, item_key = self._session, self._get_current_item_key()
        if session.selection:
            return True
        if item_key and item_key.box is None:
            session.message_posted.emit(
                "Not saved: this question is about the whole slide. Use the slide's label or grade.", False
            )
        else:
            session.message_posted.emit("Click a tile first, or go to the next item of the worklist.", False)
        return False

    def _review_slide(self, kind: ReviewKind, label: str) -> None:
        if self._check_drawn() and (loaded_slide := self._session.loaded_slide):
            self._record_reviews([Review(ReviewKey(loaded_slide.slide.slide_id, kind), label)])

    def _record_reviews(self, reviews: Sequence[Review]) -> None:
        session, cursor = self._session, self._session.active_cursor
        item = (
            cursor.current if cursor and [review.key for review in reviews] == [self._get_current_item_key()] else None
        )
        if session.loaded_slide and session.loaded_slide.is_unrecorded_rescan:
            session.report_error("Not saved: this is a new scan, which the project has not recorded yet.")
            return
        if not session.reviewer.name:
            session.message_posted.emit("Not saved: give your name, then answer again.", False)
            session.name_requested.emit()
            return
        run = session.loaded_run
        try:
            session.reviewer.record_reviews(
                reviews,
                run.id if run else None,
                adjudicates=bool(item and item.reason == REASON_DISAGREEMENT),
                blinded=session.view.is_answer_blinded({review.key.slide_id for review in reviews}),
            )
        except RankmixError as error:
            session.report_error(str(error))
            return
        session.exposure.mark_answered()
        session.message_posted.emit(f"Saved: {format_reviews(reviews)}.", False)
        if item:
            session.step_item(1)
        elif len(reviews) > 1:
            session.set_selection(())

    def _change_history(self, change: Callable[[], ReviewEvent | None], verb: str, past_tense: str) -> None:
        session = self._session
        if session.is_being_replaced:
            return
        try:
            event = change()
        except RankmixError as error:
            session.report_error(str(error))
            return
        if event is None:
            session.message_posted.emit(f"There is nothing to {verb}.", False)
            return
        key, cursor = event.reviews[0].key, session.active_cursor or session.worklist
        is_other_slide = session.loaded_slide is None or session.loaded_slide.slide.slide_id != key.slide_id
        if (index := cursor.find_index(key)) is not None:
            session.go_to_item(cursor, index)
        elif key.slide_id in session.project.slides and (is_other_slide or (key.box and key not in session.selection)):
            session.navigate_to(key)
        session.message_posted.emit(f"{past_tense}: {format_reviews(event.reviews)}.", False)
