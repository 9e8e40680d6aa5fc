"""Session state of the review window: the loaded run and slide, the selection, and navigation."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache
from psygnal import Signal

from napari_rankmix.domain.errors import RankmixError, format_error
from napari_rankmix.domain.formatting import format_count
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewEvent, ReviewKey
from napari_rankmix.pipeline.calls import list_run_warnings
from napari_rankmix.pipeline.ingest.cohort_updates import record_rescans
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.worklist import NO_FILTER, Worklist, WorklistFilter
from napari_rankmix.project.project import Project
from napari_rankmix.slides.prefetch import prefetcher
from napari_rankmix.workspace.exposure import ExposureTracker
from napari_rankmix.workspace.item_cursor import ItemCursor
from napari_rankmix.workspace.loaded_slide import LoadedSlide, load_slide
from napari_rankmix.workspace.preferences import (
    Bookmark,
    load_bookmark,
    load_preferences,
    save_bookmark,
    save_preferences,
)
from napari_rankmix.workspace.reviewer import ReviewerState
from napari_rankmix.workspace.task_runner import TaskRunner
from napari_rankmix.workspace.views import BlindedView, CompleteView, ReviewerView

UNBLINDED_CHANNELS = (
    "agreement",
    "comparison",
    "curve",
    "difference",
    "explanation",
    "figure",
    "gallery",
    "reviewed map",
)
"""The channels whose pending results must not be delivered to a blinded window."""


class LoadedRun(NamedTuple):
    """The identity of the loaded run, which blinding does not hide."""

    id: str
    number: int
    log_sequence_number: int
    ensemble_id: str | None


class Session:
    """The state of one open project, for one target.

    The target, its classes and the slides' scans are fixed for the lifetime of a session, and with them the meaning of
    every key and review. When one of them changes, `replaced` delivers a new session.

    The constructor reads the whole review log: call it on a worker thread, then call `start` on the UI thread.
    """

    slide_changed = Signal()
    selection_changed = Signal()
    focus_requested = Signal(object)
    """Emitted with a box, or None for the whole slide."""
    worklist_changed = Signal()
    context_changed = Signal()
    """Emitted when the run, the cohort or the reviewer has changed."""
    message_posted = Signal(str, bool)
    """Emitted with the text and whether it is an error."""
    name_requested = Signal()
    """Emitted when an action requires a reviewer name and none is set."""
    replacing_changed = Signal(bool)
    """Emitted with the new value of `is_being_replaced`."""
    replaced = Signal(object)
    """Emitted with the unstarted `Session` that succeeds this one, which the receiver closes."""

    def __init__(
        self, project: Project, reviewer: str | None = None, blinded: bool = False, bookmark: Bookmark | None = None
    ) -> None:
        self.task_runner = TaskRunner()
        self.reviewer = ReviewerState(project, (reviewer or "").strip() or load_preferences().reviewer)
        self.exposure = ExposureTracker(project, self.reviewer)
        self.bookmark = (bookmark or load_bookmark(project)).with_target(project.target.name)
        try:
            self._complete_outputs = _load_outputs(project, self.bookmark.run)
        except RankmixError:
            self._complete_outputs = _load_outputs(project, None)
        self.is_being_replaced = False
        """Whether a successor is loading. No review is recorded or undone meanwhile."""
        self._blinded_from_order = self.reviewer.review_index.next_order if blinded else None
        self.view = self._create_view()
        self.display_revision = 0
        """Incremented whenever the current item has to be drawn before it can be answered."""
        self._drawn_revision = -1
        self._pending_run_id: str | None = None
        self.loaded_slide: LoadedSlide | None = None
        self.selection: tuple[ReviewKey, ...] = ()
        self.worklist, self.worklist_filter = ItemCursor(), NO_FILTER
        self.is_converged = False
        """Whether further reviews from the worklist are unlikely to change much."""
        self._is_worklist_outdated = True
        self.active_cursor: ItemCursor | None = None
        """The cursor that the selection came from, and that labelling advances in."""
        self.canvas_size = (800, 800)
        self._slide_cache: LRUCache[tuple[RunOutputs, str], LoadedSlide] = LRUCache(6)
        self._cache_lock = threading.Lock()
        self._requested_slide_id: str | None = None
        self._requested_key: ReviewKey | None = None
        self._is_slide_pending = False
        self._reported_rescan_ids: set[str] = set()

    @property
    def run_outputs(self) -> RunOutputs:
        """The outputs of the loaded run, as far as `view` shows them."""
        return self.view.run_outputs

    @property
    def project(self) -> Project:
        """For reading only: it may be redacted or out of date. Writers call `open_project`."""
        return self.run_outputs.project

    @property
    def slide_order(self) -> list[str]:
        """The slide ids in display order."""
        return self.view.slide_order

    @property
    def is_blinded(self) -> bool:
        """The state of the switch. What may be shown is decided by `view` alone."""
        return self._blinded_from_order is not None

    @property
    def loaded_run(self) -> LoadedRun | None:
        """The identity of the loaded run, or None."""
        run, ensemble = self._complete_outputs.run, self._complete_outputs.ensemble
        return (
            LoadedRun(run.id, run.number, run.log_sequence_number, ensemble.id if ensemble else None) if run else None
        )

    @property
    def is_drawn(self) -> bool:
        """Whether the current item has reached the screen, and so can be answered."""
        return not (self.is_loading or self.is_being_replaced) and self._drawn_revision == self.display_revision

    @property
    def is_loading(self) -> bool:
        """Whether the requested slide has yet to replace the displayed one."""
        return self.loaded_slide is None or self._is_slide_pending

    def start(self) -> None:
        """Connect the signals, navigate to the bookmark or the first slide, and build the worklist."""
        self.task_runner.failed.connect(self.report_error)
        self.reviewer.events_added.connect(self._on_events_added)
        is_resumed = self.bookmark.slide_id in self.project.slides and not self.is_blinded
        self.navigate_to(
            ReviewKey(self.bookmark.slide_id, "tile", self.bookmark.box)
            if is_resumed
            else ReviewKey(self.slide_order[0], "slide")
        )
        self.refresh_worklist()
        if corrupt_count := len(self.reviewer.log.corrupt_lines):
            self.report_error(f"Passed over {format_count(corrupt_count, 'damaged line')} of the review log.")
        if self.is_blinded and not self.reviewer.name:  # The blinded list depends on the name.
            self.name_requested.emit()

    def close(self) -> None:
        """Stop the background tasks and save the bookmark."""
        self.task_runner.close()
        save_bookmark(self.project, self.bookmark)

    def open_project(self) -> Project:
        """Return the project as it is on disk now, for this session's target."""
        return Project(self.project.directory, self.project.target.name)

    def has_cohort(self, project: Project) -> bool:
        """Return whether `project` has the same targets, columns and slides as this session's unredacted project."""
        own_project = self._complete_outputs.project
        return (
            project.target == own_project.target
            and project.slides == own_project.slides
            and project.cohort.columns == own_project.cohort.columns
            and project.cohort.target_settings == own_project.cohort.target_settings
        )

    def switch_target(self, name: str) -> None:
        """Replace this session with one for target `name`, on the same slide."""
        self._replace_session(name, self.bookmark)

    def require_redraw(self) -> None:
        """Accept no answer until the current item has been drawn again."""
        self.display_revision += 1

    def mark_drawn(self, display_revision: int) -> None:
        """Note that the item of `display_revision` is on the screen."""
        self._drawn_revision = display_revision

    def report_error(self, error_message: str) -> None:
        """Post `error_message`, redacted by the view."""
        self.message_posted.emit(self.view.redact_message(error_message), True)

    def navigate_to(self, key: ReviewKey, *, move_camera: bool = True, cursor: ItemCursor | None = None) -> None:
        """Display the tile or slide `key`, and make `cursor` the active one.

        Until an uncached slide has loaded, the previous one stays displayed and the selection is empty.
        """
        self._requested_slide_id, self._requested_key, self.active_cursor = key.slide_id, key, cursor
        with self._cache_lock:
            cached_slide = self._slide_cache.get((self.run_outputs, key.slide_id))
        if cached_slide:
            self.task_runner.invalidate("slide")
            self._on_slide_loaded(key, move_camera, cached_slide)
        else:
            self._is_slide_pending = move_camera or self.is_loading
            self.set_selection(())
            self.task_runner.submit(
                "slide",
                partial(self._load_and_cache_slide, self.view, key),
                partial(self._on_slide_loaded, key, move_camera),
            )

    def set_selection(self, keys: Sequence[ReviewKey]) -> None:
        """Replace the selected tiles."""
        self.selection = tuple(keys)
        self.selection_changed.emit()

    def select_boxes(self, boxes: Sequence[Box]) -> None:
        """Select tiles of the loaded slide, and deactivate the cursor."""
        if self.loaded_slide and not self.is_loading:
            self.active_cursor = None
            self.set_selection([ReviewKey(self.loaded_slide.slide.slide_id, "tile", box) for box in boxes])
            self.update_bookmark(box=boxes[0] if len(boxes) == 1 else None)

    def go_to_item(self, cursor: ItemCursor, index: int) -> None:
        """Navigate to item `index` of `cursor` and prefetch the next; post a message if it is out of range."""
        if cursor is self.worklist and not cursor.items and not self.task_runner.is_channel_idle("worklist"):
            self.message_posted.emit("The worklist is still being made.", False)
            return
        if not 0 <= index < len(cursor.items):
            self.message_posted.emit(
                "That is the end of the list." if index > 0 or not cursor.items else "That is the first item.", False
            )
            return
        cursor.move_to(index)
        self.navigate_to(cursor.items[index].key, cursor=cursor)
        self._prefetch_next_item(cursor)

    def step_item(self, step: int) -> None:
        """Move the active cursor by `step` items. Without one, return to the worklist's current item."""
        cursor = self.active_cursor or self.worklist
        self.go_to_item(cursor, 0 if cursor.index is None else cursor.index + step * (self.active_cursor is not None))

    def step_slide(self, step: int) -> None:
        """Move by `step` slides in `slide_order`, wrapping around, and prefetch the slide after that."""
        index = self.slide_order.index(self._requested_slide_id or self.slide_order[0]) + step
        self.navigate_to(ReviewKey(self.slide_order[index % len(self.slide_order)], "slide"))
        next_key = ReviewKey(self.slide_order[(index + step) % len(self.slide_order)], "slide")
        self.task_runner.submit(
            "prefetch", partial(self._load_and_cache_slide, self.view, next_key, prefetch=True), delayed=True
        )

    def refresh_worklist(self, worklist_filter: WorklistFilter | None = None) -> None:
        """Rebuild the worklist in the background; with the previous filter if `worklist_filter` is None."""
        self.worklist_filter, self._is_worklist_outdated = worklist_filter or self.worklist_filter, True
        self.task_runner.submit(
            "worklist", partial(self.view.build_worklist, self.worklist_filter), self._on_worklist_loaded
        )

    def load_run(self, run_id: str | None) -> None:
        """Load run `run_id`, or the current run if None. Also reread the project's slides, features and annotations."""
        self._pending_run_id = run_id
        self.task_runner.submit("run", lambda: _load_outputs(self.open_project(), run_id), self._on_run_loaded)

    def reload_project(self) -> None:
        """Read the project again, and keep the loaded run and ensemble: newer ones are only offered."""
        current_outputs = self._complete_outputs

        def read_outputs() -> RunOutputs:
            project = self.open_project()
            run_outputs = RunOutputs(
                project, project.runs.find_run(current_outputs.run.id) if current_outputs.run else None
            )
            run_outputs.ensemble = current_outputs.ensemble
            list_run_warnings(run_outputs)
            return run_outputs

        if self._pending_run_id and not self.task_runner.is_channel_idle("run"):
            self.load_run(self._pending_run_id)
        else:
            self.task_runner.submit("run", read_outputs, self._on_run_loaded)

    def change_project(self, change: Callable[[], list[str]]) -> None:
        """Queue `change`, which should call `open_project`; then show its messages and the changed project."""
        self.task_runner.queue_write(change, self.report_change)

    def report_change(self, messages: list[str]) -> None:
        """Post the `messages` of a completed write, and show the changed project."""
        self.message_posted.emit(self.view.redact_message(" ".join(messages)), False)
        self.reload_project()

    def set_reviewer(self, name: str, blinded: bool) -> None:
        """Set the reviewer's name and switch blinding on or off."""
        was_blinded = self.is_blinded
        self.reviewer.set_name(name)
        if self.reviewer.name:
            save_preferences(reviewer=self.reviewer.name)
        self.exposure.load_reviewer()
        self._blinded_from_order = self.reviewer.review_index.next_order if blinded else None
        self.view = self._create_view()
        if blinded or was_blinded:
            self._restart_review()
        else:
            self.context_changed.emit()
            self.selection_changed.emit()

    def poll_reviews(self) -> None:
        """Read other reviewers' new events. A read advances the log's offsets, so it must never be superseded."""
        if self.task_runner.is_channel_idle("reviews"):
            self.task_runner.submit("reviews", self.reviewer.log.read_new_events, self.reviewer.add_events)

    def update_bookmark(self, **changes: object) -> None:
        """Replace the bookmark's fields in `changes`, and save it in the background."""
        self.bookmark = self.bookmark.model_copy(update=changes)
        self.task_runner.submit("bookmark", partial(save_bookmark, self.project, self.bookmark), delayed=True)

    def _replace_session(self, target_name: str, bookmark: Bookmark) -> None:
        if self.is_being_replaced:
            return
        directory, reviewer_name, blinded_from_order = (
            self.project.directory,
            self.reviewer.name,
            self._blinded_from_order,
        )

        def load_successor() -> Session:
            successor = Session(
                Project(directory, target_name), reviewer_name, blinded_from_order is not None, bookmark
            )
            successor._blinded_from_order = blinded_from_order
            successor.view = successor._create_view()
            return successor

        def on_loaded(successor: Session) -> None:
            successor.exposure.continue_from(self.exposure)
            self.replaced.emit(successor)

        def on_error(error: Exception) -> None:
            self._set_being_replaced(False)
            self.report_error(format_error(error))

        self._set_being_replaced(True)
        self.task_runner.queue_write(load_successor, on_loaded, on_error)  # It must see the queued writes.

    def _set_being_replaced(self, is_being_replaced: bool) -> None:
        self.is_being_replaced = is_being_replaced
        self.replacing_changed.emit(is_being_replaced)

    def _create_view(self) -> ReviewerView:
        if self._blinded_from_order is None:
            return CompleteView(self._complete_outputs, self.reviewer, self.exposure)
        return BlindedView(self._complete_outputs, self.reviewer, self.exposure, self._blinded_from_order)

    def _on_events_added(self, events: list[ReviewEvent]) -> None:
        self.view.add_events(events)
        if not self.view.adapts_worklist:
            return
        if self._is_worklist_outdated:
            self.refresh_worklist()
            return
        view, cursor, worklist_filter = self.view, self.worklist, self.worklist_filter
        self.task_runner.submit(
            "worklist",
            # `shown_items` is read after the delay, by when an answer has advanced the cursor.
            lambda: view.build_worklist(worklist_filter, tuple(cursor.shown_items.values())),
            self._on_worklist_adapted,
            delayed=True,
        )

    def _on_worklist_adapted(self, worklist: Worklist) -> None:
        self.worklist.replace_upcoming_items(worklist.items)
        self.is_converged = worklist.is_converged
        self.worklist_changed.emit()
        if self.active_cursor is self.worklist:
            self._prefetch_next_item(self.worklist)

    def _prefetch_next_item(self, cursor: ItemCursor) -> None:
        if cursor.index is not None and cursor.index + 1 < len(cursor.items):
            key = cursor.items[cursor.index + 1].key
            self.task_runner.submit(
                "prefetch", partial(self._load_and_cache_slide, self.view, key, prefetch=True), delayed=True
            )

    def _restart_review(self) -> None:
        """Replace the state that was derived from the previous view."""
        for channel in UNBLINDED_CHANNELS:
            self.task_runner.invalidate(channel)
        self.worklist, self.active_cursor, self.is_converged = ItemCursor(), None, False
        if self.loaded_slide:
            self.loaded_slide = self.view.redact_slide(self.loaded_slide)
        self.message_posted.emit("", False)
        self.worklist_changed.emit()
        self.context_changed.emit()
        if self.is_blinded:
            self.navigate_to(ReviewKey(self.slide_order[0], "slide"))
        else:
            self._reload_slide()
        self.refresh_worklist()

    def _reload_slide(self) -> None:
        slide_id = self._requested_slide_id if self._requested_slide_id in self.project.slides else self.slide_order[0]
        key = self._requested_key if self.is_loading else next(iter(self.selection), None)
        if key is None or key.slide_id != slide_id:
            key = ReviewKey(slide_id, "slide")
        self.navigate_to(
            key, move_camera=self.is_loading or slide_id != self._requested_slide_id, cursor=self.active_cursor
        )

    def _load_and_cache_slide(self, view: ReviewerView, key: ReviewKey, *, prefetch: bool = False) -> LoadedSlide:
        run_outputs = view.run_outputs
        with self._cache_lock:
            loaded_slide = self._slide_cache.get((run_outputs, key.slide_id))
        loaded_slide = loaded_slide or view.redact_slide(
            load_slide(run_outputs, run_outputs.project.slides[key.slide_id], self._report_build_progress)
        )
        if loaded_slide.pyramid:
            with self._cache_lock:
                self._slide_cache[run_outputs, key.slide_id] = loaded_slide
            level, area = loaded_slide.compute_visible_area(key.box, self.canvas_size)
            if prefetch:
                prefetcher.prefetch_view(loaded_slide.pyramid, level, area)
            else:
                loaded_slide.pyramid.read_region(level, area)
        return loaded_slide

    def _report_build_progress(self, activity: str, fraction: float) -> None:
        self.task_runner.call_on_ui_thread(
            lambda: self.message_posted.emit(f"Building the slide's overview, once only: {fraction:.0%}", False)
        )

    def _on_slide_loaded(self, key: ReviewKey, move_camera: bool, loaded_slide: LoadedSlide) -> None:
        if loaded_slide.pyramid and not loaded_slide.pyramid.path.exists():
            loaded_slide = self.view.redact_slide(load_slide(self.run_outputs, loaded_slide.slide))
        if move_camera or self.is_loading:
            self.require_redraw()
        self._is_slide_pending = False
        self.selection = (key,) if key.box and loaded_slide.pyramid else ()
        if loaded_slide is not self.loaded_slide:
            self.loaded_slide = loaded_slide
            self.slide_changed.emit()
        if move_camera:
            self.focus_requested.emit(key.box)
        self.selection_changed.emit()
        run = self.loaded_run
        self.update_bookmark(slide_id=key.slide_id, box=key.box, run=run.id if run else None)
        if loaded_slide.error_message:
            self.report_error(loaded_slide.error_message)
        if loaded_slide.is_unrecorded_rescan and key.slide_id not in self._reported_rescan_ids:
            self._reported_rescan_ids.add(key.slide_id)
            self.task_runner.queue_write(lambda: record_rescans(self.open_project()), lambda _: self.reload_project())

    def _on_worklist_loaded(self, worklist: Worklist) -> None:
        """Keep the displayed item current, so that no key press labels a tile that the reviewer has not seen."""
        items, self.is_converged, self._is_worklist_outdated = worklist.items, worklist.is_converged, False
        is_active, selected_keys = self.active_cursor is self.worklist, self.selection[:1]
        current_item = (
            self.worklist.current if is_active else next((item for item in items if (item.key,) == selected_keys), None)
        )
        self.worklist = (
            ItemCursor([current_item, *(item for item in items if item.key != current_item.key)], 0)
            if current_item
            else ItemCursor(items)
        )
        self.active_cursor = (
            self.worklist if current_item and (is_active or self.active_cursor is None) else self.active_cursor
        )
        self.worklist_changed.emit()
        self.selection_changed.emit()

    def _on_run_loaded(self, run_outputs: RunOutputs) -> None:
        if _get_review_scope(run_outputs.project) != _get_review_scope(self._complete_outputs.project):
            run_id = run_outputs.run.id if run_outputs.run else None
            self._replace_session(self.project.target.name, self.bookmark.model_copy(update={"run": run_id}))
            return
        self._complete_outputs, self._pending_run_id = run_outputs, None
        self.view = self._create_view()
        self.context_changed.emit()
        self._reload_slide()
        self.refresh_worklist()


def _load_outputs(project: Project, run_id: str | None) -> RunOutputs:
    run_outputs = RunOutputs.load(project, run_id)
    if (run_target := run_outputs.project.target.name) != project.target.name:
        raise RankmixError(f"Run {run_id} predicts {run_target}, not {project.target.name}. Switch the target first.")
    list_run_warnings(run_outputs)  # Caches the comparison with the cohort, which is too slow for the UI thread.
    return run_outputs


def _get_review_scope(project: Project) -> object:
    """Return a value that changes whenever keys, stored reviews or pixel coordinates may change their meaning.

    The labels are included because the review log follows a renamed class by them.
    """
    scans = [(slide.slide_id, slide.fingerprint, slide.mpp, slide.label) for slide in project.slides.values()]
    return project.target, scans
