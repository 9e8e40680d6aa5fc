"""The reviewed map of the displayed slide, kept up to date with the review log."""

from functools import partial

from psygnal import Signal

from napari_rankmix.pipeline.reviewed_map import ReviewedMap, compute_reviewed_map
from napari_rankmix.workspace.session import Session

CHANNEL = "reviewed map"


class LiveMap:
    """Computes a slide's first map synchronously, so that it is never missing, and updates it in the background."""

    changed = Signal()

    def __init__(self, session: Session) -> None:
        self._session = session
        self._reviewed_map: ReviewedMap | None = None
        session.reviewer.changed.connect(self._on_reviews_changed)
        session.context_changed.connect(self._discard_map)

    def get_map(self) -> ReviewedMap | None:
        """Return the map of the loaded slide; None if it has no model map that the reviewer may see."""
        if (task := self._create_task()) is None:
            return None
        if self._reviewed_map is None or self._reviewed_map.inputs is not task.keywords["inputs"]:
            self._session.task_runner.invalidate(CHANNEL)
            self._reviewed_map = task()
        return self._reviewed_map

    def _create_task(self) -> partial[ReviewedMap] | None:
        session, loaded_slide = self._session, self._session.loaded_slide
        if loaded_slide is None or loaded_slide.map_inputs is None:
            return None
        slide_id, inputs = loaded_slide.slide.slide_id, loaded_slide.map_inputs
        # After a run is loaded, the displayed slide is that of the previous run until it has been read again.
        if inputs.classes != session.run_outputs.classes or slide_id not in session.project.slides:
            return None
        return partial(compute_reviewed_map, session.run_outputs, session.view.review_index, slide_id, inputs=inputs)

    def _discard_map(self) -> None:
        self._reviewed_map = None

    def _on_reviews_changed(self, slide_ids: set[str]) -> None:
        loaded_slide = self._session.loaded_slide
        if (
            loaded_slide is None
            or self._reviewed_map is None
            or self._reviewed_map.inputs is not loaded_slide.map_inputs
        ):
            self._reviewed_map = None
        elif loaded_slide.slide.slide_id in slide_ids and (task := self._create_task()):
            self._session.task_runner.submit(CHANNEL, task, self._on_map_computed)

    def _on_map_computed(self, reviewed_map: ReviewedMap) -> None:
        loaded_slide = self._session.loaded_slide
        self._reviewed_map = reviewed_map if loaded_slide and reviewed_map.inputs is loaded_slide.map_inputs else None
        self.changed.emit()
