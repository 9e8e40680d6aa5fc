"""Typed access to a project directory."""

import os
from functools import cached_property
from pathlib import Path

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.analysis.target_labels import (
    TargetLabels,
    derive_target_labels,
    find_target_name,
    get_default_target_name,
    list_target_names,
    validate_classes,
)
from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.cohort import Classes, Slide
from napari_rankmix.domain.cohort_changes import CohortChange
from napari_rankmix.domain.derived_cohort import Cohort, derive_cohort
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.targets import LABEL_TARGET, QUALITY_TARGET, Target
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.cohort_log import CohortLog
from napari_rankmix.project.review_log import ReviewLog
from napari_rankmix.project.review_scope import ReviewScope
from napari_rankmix.project.runs import RunStore
from napari_rankmix.project.serialization import CorruptFileError
from napari_rankmix.project.settings import SETTINGS_FILE_NAME, Settings, read_settings, write_current_format
from napari_rankmix.project.slide_files import locate_slide


class Project:
    """An existing project, opened by its directory or its `project.toml`, and seen for one target.

    `target` is the name of a target or of any column; None selects the default target. The cohort is read once, on
    opening, which writes nothing: open the project again to see later changes.
    """

    def __init__(self, directory: str | Path, target: str | None = None) -> None:
        path = Path(directory).expanduser().resolve()
        project_directory = path.parent if path.name == SETTINGS_FILE_NAME else path
        settings, log = read_settings(project_directory), CohortLog(project_directory)
        cohort = derive_cohort(log.read_changes(settings))
        if not cohort.all_slides:
            raise CorruptFileError(log.directory)
        self._initialize(project_directory, settings, cohort, _resolve_target(cohort, target))

    def _initialize(self, directory: Path, stored_settings: Settings, cohort: Cohort, labels: TargetLabels) -> None:
        self.directory, self.cohort, self.target_labels, self.target = directory, cohort, labels, labels.target
        self.classes = Classes(self.target.classes, self.target.negative)
        self.rare_classes = self.target.rare_classes
        self.cohort_log = CohortLog(directory)
        self.settings = stored_settings.apply_changes(cohort.changes)
        self._stored_settings = stored_settings
        self.runs = RunStore(directory / "runs", self.target.name)
        self.study_runs = RunStore(directory / "studies" / "runs", self.target.name)

    @classmethod
    def from_changes(
        cls, directory: Path, stored_settings: Settings, changes: list[CohortChange], target: str | None = None
    ) -> Project:
        """Return the project that `changes` describe, in memory only. `directory` need not exist."""
        project, cohort = cls.__new__(cls), derive_cohort(changes)
        project._initialize(directory, stored_settings, cohort, _resolve_target(cohort, target))
        return project

    def with_change(self, change: CohortChange, target: str | None = None) -> Project:
        """Return this project as it would be after `change`, in memory only, seen for `target` or its own target."""
        changes = [*self.cohort.changes, change]
        return self.from_changes(self.directory, self._stored_settings, changes, target or self.target.name)

    def with_target(self, name: str | None) -> Project:
        """Return this state of the project seen for the target `name`; None selects the default target."""
        if name == self.target.name:
            return self
        project = Project.__new__(Project)
        project._initialize(self.directory, self._stored_settings, self.cohort, _resolve_target(self.cohort, name))
        return project

    def list_targets(self) -> list[Target]:
        """Return `label` if it has a column or classes, the configured and trained targets, and `quality`."""
        names = [*list_target_names(self.cohort), QUALITY_TARGET]
        return [
            self.target if name == self.target.name else derive_target_labels(self.cohort, name).target
            for name in names
        ]

    @cached_property
    def slides(self) -> dict[str, Slide]:
        """The slides that are not withdrawn, by slide id, with their labels and folds for this target."""
        return self.target_labels.slides

    def migrate(self) -> None:
        """Mark a format-1 project as format 2. Call this before any write that a format-1 release would misread."""
        write_current_format(self.directory)

    def store_folds(self) -> None:
        """Store this target's folds unless they are stored, so that later tables do not change them."""
        if not self.target.is_quality:  # Each of its runs stratifies by the run's own grades and `poor_from`.
            self._append_folds(self.target_labels.folds)

    def store_reviewed_folds(self) -> Project:
        """Store a target's first folds, stratified by reviewers' slide labels too, and return the updated project.

        Nothing is stored if the target has stored folds, or its labels do not allow training yet.
        """
        if self.target.is_quality or self.target.name in self.cohort.stored_folds:
            return self
        review_index = self.load_review_index()
        labels = {slide_id: review_index.get_slide_label(slide) for slide_id, slide in self.slides.items()}
        if not self.target_labels.can_store_folds(labels):
            return self
        return self.with_change(self._append_folds(self.target_labels.assign_folds(labels)))

    def _append_folds(self, folds: dict[str, int]) -> CohortChange:
        unstored_folds = self.target_labels.list_unstored_folds(folds)
        change = CohortChange(folds={self.target.name: unstored_folds} if unstored_folds else {})
        self.cohort_log.append_change(change)
        return change

    def get_slide_path(self, slide: Slide) -> Path:
        """Return the resolved path of the slide's own scan, or raise `SlideError`."""
        return locate_slide(self.directory, self.settings.slide_roots, slide)

    @cached_property
    def review_scope(self) -> ReviewScope:
        """Selects the stored reviews and annotations that apply to this target and to the slides' current scans."""
        return ReviewScope(
            self.directory / "reviews" / "labels",
            self.target,
            self.slides,
            withdrawn_ids=self.cohort.withdrawn_ids,
            read_format_1_labels=self._read_format_1_labels,
            migrate=self.migrate if self.settings.format == 1 else None,
        )

    def _read_format_1_labels(self) -> dict[str, str]:
        join = self.cohort.tables
        if not self.settings.has_format_1_cohort or self.target.name != LABEL_TARGET:
            return {}
        return {slide_id: label for slide_id, label in join.read_role(join.tables[0], "label").items() if label}

    def open_review_log(self) -> ReviewLog:
        """Return a new log handle, with its own read offsets and output files."""
        return ReviewLog(self.directory / "reviews", self.review_scope)

    def load_review_index(self) -> ReviewIndex:
        """Replay the whole review log into a new index."""
        return self.open_review_log().replay_events()

    def get_bag_store(self, key: str | None = None) -> BagStore | None:
        """Return the store named `key`, by default the current one; None if it does not exist."""
        pointer_path = self.directory / "bags" / "current"
        key = key or (pointer_path.read_text("utf-8", "replace").strip() if pointer_path.exists() else "")
        store = BagStore(self.directory / "bags" / key)
        return store if key.isalnum() and (store.directory / "recipe.json").exists() else None

    def require_bag_store(self, key: str | None = None) -> BagStore:
        """Return the result of `get_bag_store`, or raise `RankmixError` if there is none."""
        if store := self.get_bag_store(key):
            return store
        raise RankmixError(f"{self.directory.name} has no features yet. Run rankmix embed or rankmix import features.")

    def set_current_bag_store(self, store: BagStore) -> None:
        """Make `store` the default of `get_bag_store`."""
        current = self.get_bag_store()
        if current is None or current.key != store.key:
            write_atomically(self.directory / "bags" / "current", store.key)


def compute_slide_roots(project_directory: Path, slide_directory: Path) -> tuple[str, ...]:
    """Return `slide_directory` relative to the project (if on one drive, so both can move together) and absolute."""
    slide_directory, project_directory = slide_directory.resolve(), project_directory.resolve()
    relative_roots = (
        [Path(os.path.relpath(slide_directory, project_directory)).as_posix()]
        if slide_directory.anchor == project_directory.anchor
        else []
    )
    return (*relative_roots, slide_directory.as_posix())


def _resolve_target(cohort: Cohort, name: str | None) -> TargetLabels:
    target_name = get_default_target_name(cohort) if name is None else find_target_name(cohort, name)
    if target_name is None:
        choices = dict.fromkeys([*list_target_names(cohort), QUALITY_TARGET, *cohort.columns])
        raise RankmixError(
            f"Invalid target={name!r}: no target or column has that name. "
            f"Choose from {format_truncated_list(choices, 12)}."
        )
    labels = derive_target_labels(cohort, target_name)
    if target_name not in (LABEL_TARGET, *cohort.target_settings, *cohort.stored_folds):
        validate_classes(labels.target)
    return labels
