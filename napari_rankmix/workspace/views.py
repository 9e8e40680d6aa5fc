"""The project as a reviewer may see it. Widgets read only from a view, so none of them tests for blinding."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar, Literal

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.analysis.target_labels import TargetLabels
from napari_rankmix.analysis.worklist import WorklistItem
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.derived_cohort import derive_cohort
from napari_rankmix.domain.quality import ARTEFACT_TYPES
from napari_rankmix.domain.reviews import ReviewEvent
from napari_rankmix.pipeline.run_outputs import RunOutputs, SlideOutputs
from napari_rankmix.pipeline.worklist import Worklist, WorklistBuilder, WorklistFilter, build_blinded_worklist
from napari_rankmix.workspace.exposure import ExposureTracker
from napari_rankmix.workspace.loaded_slide import LoadedSlide
from napari_rankmix.workspace.reviewer import ReviewerState
from napari_rankmix.workspace.targets import list_candidate_columns

PanelName = Literal["filters", "gallery", "runs", "slides", "agreement", "target settings"]


class ReviewerView(ABC):
    """The visible part of a project, its loaded run and its review log."""

    hidden_panels: ClassVar[frozenset[PanelName]]
    artefact_types: ClassVar[tuple[str, ...]]
    """The quality maps that can be shown."""
    adapts_worklist: ClassVar[bool]
    """Whether the worklist is remade after each review. That discloses what the model expected."""
    run_outputs: RunOutputs
    review_index: ReviewIndex
    slide_order: list[str]

    @abstractmethod
    def disclose_slide(self, slide_id: str) -> str:
        """Return the display name of `slide_id`. Call it whenever data of that slide is displayed."""

    @abstractmethod
    def add_events(self, events: Iterable[ReviewEvent]) -> None:
        """Update `review_index` with `events`, which have been added to the complete index."""

    @abstractmethod
    def build_worklist(self, worklist_filter: WorklistFilter, shown_items: Sequence[WorklistItem] = ()) -> Worklist:
        """Return the items to review after `shown_items`. Slow: call it off the UI thread, and on one thread only."""

    @abstractmethod
    def list_target_names(self) -> list[str]:
        """Return the targets that the reviewer can switch to. Slow: call it off the UI thread."""

    @abstractmethod
    def redact_slide(self, loaded_slide: LoadedSlide) -> LoadedSlide:
        """Return `loaded_slide` without its hidden data."""

    @abstractmethod
    def redact_message(self, message: str) -> str:
        """Return `message` without hidden slide ids and paths."""

    @abstractmethod
    def get_blinding_notice(self, slide_id: str) -> str:
        """Return why answers on `slide_id` are not blinded although the reviewer expects it; otherwise ""."""

    @abstractmethod
    def is_answer_blinded(self, slide_ids: Iterable[str]) -> bool:
        """Return whether an answer given now on `slide_ids` counts as blinded."""


class CompleteView(ReviewerView):
    """Everything is visible, and each slide that is displayed is recorded as exposed."""

    hidden_panels = frozenset()
    artefact_types = tuple(ARTEFACT_TYPES)
    adapts_worklist = True

    def __init__(self, run_outputs: RunOutputs, reviewer: ReviewerState, exposure: ExposureTracker) -> None:
        self.run_outputs, self.review_index, self._exposure = run_outputs, reviewer.review_index, exposure
        self.slide_order = list(run_outputs.project.slides)
        self._worklist_builder = WorklistBuilder(run_outputs, self.review_index)

    def disclose_slide(self, slide_id: str) -> str:
        self._exposure.record_exposure(slide_id)
        return slide_id

    def add_events(self, events: Iterable[ReviewEvent]) -> None:
        """Do nothing: `review_index` is the complete index."""

    def build_worklist(self, worklist_filter: WorklistFilter, shown_items: Sequence[WorklistItem] = ()) -> Worklist:
        return self._worklist_builder.build_items(worklist_filter, shown_items)

    def list_target_names(self) -> list[str]:
        project = self.run_outputs.project
        names = [target.name for target in project.list_targets()]
        return list(dict.fromkeys([*names, *project.runs.list_targets(), *list_candidate_columns(project)]))

    def redact_slide(self, loaded_slide: LoadedSlide) -> LoadedSlide:
        return loaded_slide

    def redact_message(self, message: str) -> str:
        return message

    def get_blinding_notice(self, slide_id: str) -> str:
        return ""

    def is_answer_blinded(self, slide_ids: Iterable[str]) -> bool:
        return False


class BlindedView(ReviewerView):
    """No run, table values, annotations, quality measures or slide names, and only the reviewer's own answers.

    Visible answers are the blinded ones and those from `first_order` of the log on, where blinding was switched on.
    """

    hidden_panels = frozenset({"filters", "gallery", "runs", "slides", "agreement", "target settings"})
    artefact_types = ()
    adapts_worklist = False

    def __init__(
        self, run_outputs: RunOutputs, reviewer: ReviewerState, exposure: ExposureTracker, first_order: int
    ) -> None:
        self._complete_outputs, self._reviewer, self._exposure = run_outputs, reviewer, exposure
        self._first_order = first_order
        project = copy.copy(run_outputs.project)
        project.review_scope = run_outputs.project.review_scope  # It cannot be derived from the redacted copy.
        project.cohort = derive_cohort([])
        project.target_labels = TargetLabels(project.cohort, project.target, {}, {}, {})
        project.slides = {
            slide_id: _redact_table_values(slide) for slide_id, slide in run_outputs.project.slides.items()
        }
        self.run_outputs = RunOutputs(project, None)
        self.run_outputs.bag_store = (
            run_outputs.bag_store
        )  # The worklist's tiles are those of the loaded run's features.
        self.review_index = ReviewIndex()
        self.add_events(reviewer.review_index.list_events())
        self.slide_order = sorted(
            project.slides, key=lambda slide_id: hashlib.sha256((reviewer.name + slide_id).encode()).digest()
        )
        self._slide_numbers = {slide_id: number for number, slide_id in enumerate(self.slide_order, 1)}

    def disclose_slide(self, slide_id: str) -> str:
        return f"Slide {self._slide_numbers.get(slide_id, '')}".strip()

    def add_events(self, events: Iterable[ReviewEvent]) -> None:
        self.review_index.add_events(
            event
            for event in events
            if (event.retracts and not event.reviews)
            or ((event.blinded or event.order >= self._first_order) and self._reviewer.is_author(event))
        )

    def build_worklist(self, worklist_filter: WorklistFilter, shown_items: Sequence[WorklistItem] = ()) -> Worklist:
        return Worklist(
            build_blinded_worklist(self._complete_outputs, self._reviewer.review_index, self._reviewer.name)
        )

    def list_target_names(self) -> list[str]:
        """Return only targets that were defined or trained: any other column's classes would disclose its values."""
        project = self._complete_outputs.project
        return list(dict.fromkeys([*(target.name for target in project.list_targets()), *project.runs.list_targets()]))

    def redact_slide(self, loaded_slide: LoadedSlide) -> LoadedSlide:
        return replace(
            loaded_slide,
            slide=_redact_table_values(loaded_slide.slide),
            outputs=SlideOutputs(loaded_slide.outputs.tiles),
            boundaries={},
            quality=None,
            map_inputs=None,
        )

    def redact_message(self, message: str) -> str:
        slides = self.run_outputs.project.slides.values()
        names = [name for slide in slides for name in (slide.path, slide.slide_id) if name and name in message]
        for name in sorted(names, key=len, reverse=True):
            message = message.replace(name, "the slide")
        return message

    def get_blinding_notice(self, slide_id: str) -> str:
        if self._exposure.is_exposed(slide_id):
            return "You have been shown this slide's label or map, so answers on it do not count as blinded."
        return ""

    def is_answer_blinded(self, slide_ids: Iterable[str]) -> bool:
        self._exposure.read_logs()
        return not any(map(self._exposure.is_exposed, slide_ids))


def _redact_table_values(slide: Slide) -> Slide:
    return replace(slide, patient_id="", label="", original_label="", site="", quality="", original_quality="")
