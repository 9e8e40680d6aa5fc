"""Read access to a run's tile scores, votes and predictions, shared by the window and every export."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from napari_rankmix.domain.cohort import Classes, Slide
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.geometry import FloatArray, Tiles
from napari_rankmix.domain.results import Prediction, SlideRecord
from napari_rankmix.pipeline.cohort_bags import is_scan_replaced, read_current_bags
from napari_rankmix.pipeline.staleness import Staleness, compute_staleness, has_same_bag
from napari_rankmix.project.bags import BagMetadata, BagStore
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import NO_RUN_MESSAGE, Run, Votes


@dataclass(frozen=True, eq=False)
class SlideOutputs:
    """One slide's tiles, (tiles, scored classes) scores and votes, in bag row order; each is None if unavailable."""

    tiles: Tiles | None = None
    scores: FloatArray | None = None
    votes: Votes | None = None


class RunOutputs:
    """The outputs of a finished `run` and its current ensemble. If `run` is None, only tiles are available.

    `project` is opened for the run's target. Scores and votes are indexed by `classes`, which are the run's and may
    differ from the project's. Nothing is returned for a withdrawn slide or a superseded scan.
    """

    def __init__(self, project: Project, run: Run | None) -> None:
        if run and run.recipe.target != project.target.name:
            project = project.with_target(run.recipe.target)
        self.project, self.run = project, run
        self.ensemble = run.get_current_ensemble() if run else None
        self.bag_store = project.get_bag_store(run.snapshot.features if run else None)
        self.classes: Classes = run.snapshot.classes if run else project.classes
        self._is_replaced_by_slide: dict[tuple[str, str], bool] = {}

    @classmethod
    def load(cls, project: Project, run: str | int | None = None) -> RunOutputs:
        """Return the outputs of the run that `RunStore.find_run` resolves `run` to, or of the current run for None."""
        return cls(project, project.runs.get_current_run() if run is None else project.runs.find_run(run))

    @classmethod
    def open(
        cls, directory: str | Path, target: str | None, run: str | int | None, *, needs_run: bool = False
    ) -> RunOutputs:
        """Return the outputs that a command's `target` and `run` options select. `run` implies its target.

        With `needs_run` and neither option, if the default target has no run and exactly one other has, that is used.
        Raise `RankmixError` if `run` belongs to another `target`.
        """
        project = Project(directory, target)
        run_outputs = cls.load(project, run)
        if target is not None and (run_target := run_outputs.project.target.name) != project.target.name:
            raise RankmixError(f"Invalid run={run!r}: it predicts {run_target}, not target={target!r}. Omit one.")
        if needs_run and target is None and run_outputs.run is None and len(names := project.runs.list_targets()) == 1:
            return cls.load(project.with_target(names[0]))
        return run_outputs

    @cached_property
    def bags(self) -> dict[str, BagMetadata]:
        """The metadata of the bags of the cohort's current scans, by slide id, read once."""
        return read_current_bags(self.project, self.bag_store) if self.bag_store else {}

    @cached_property
    def staleness(self) -> Staleness:
        """How the cohort differs from the run's snapshot; no difference without a run."""
        if self.run is None:
            return Staleness()
        return compute_staleness(self.project, self.run, self.bags if self.bag_store else None)

    @property
    def are_metrics_withdrawn(self) -> bool:
        """Whether a patient spans the run's folds. No metric may be shown then, and no score called out of fold."""
        return bool(self.staleness.leaked_patient_ids)

    @cached_property
    def records(self) -> dict[str, SlideRecord]:
        """The snapshot's records by slide id, without withdrawn and rescanned slides; empty without a run."""
        slides = self.project.slides
        return {
            record.slide_id: record
            for record in (self.run.snapshot.cases if self.run else ())
            if record.slide_id in slides
            and (not slides[record.slide_id].previous_fingerprints or has_same_bag(record, self.bags))
        }

    @cached_property
    def predictions(self) -> dict[str, Prediction]:
        """The predictions for the slides of `records`."""
        predictions = self.run.result.predictions if self.run else {}
        return {slide_id: prediction for slide_id, prediction in predictions.items() if slide_id in self.records}

    @cached_property
    def cohort_folds(self) -> list[int]:
        """The folds that hold a slide of the run's cohort, without `TEST_FOLD`."""
        return self.run.snapshot.list_folds() if self.run else []

    def list_no_call_slides(self) -> list[str]:
        """Return the ids of the slides of `predictions` that are out of distribution."""
        return [slide_id for slide_id, prediction in self.predictions.items() if prediction.is_out_of_distribution]

    def require_run(self) -> Run:
        """Return the run, or raise `RankmixError` if there is none."""
        if self.run is not None:
            return self.run
        if not (other_names := self.project.runs.list_targets()):
            raise RankmixError(NO_RUN_MESSAGE)
        raise RankmixError(
            f"Target {self.project.target.name} has no run yet; those with one are "
            f"{format_truncated_list(other_names)}. Give one of them as --target, or run rankmix train first."
        )

    def read_slide_outputs(self, slide_id: str) -> SlideOutputs:
        """Return the outputs for `slide_id`.

        A bag that was re-embedded after the run has different rows, so only its tiles are returned.
        """
        store, slide = self.bag_store, self.project.slides.get(slide_id)
        metadata = store.read_metadata(slide_id) if store else None
        if store is None or slide is None or metadata is None or self._is_scan_replaced(store, slide, metadata):
            return SlideOutputs()
        tiles, record = store.read_tiles(slide_id), self.records.get(slide_id)
        if self.run is None or record is None or record.bag != metadata.compute_digest():
            return SlideOutputs(tiles)
        return SlideOutputs(
            tiles, self.run.read_scores(slide_id), self.ensemble.read_votes(slide_id) if self.ensemble else None
        )

    def _is_scan_replaced(self, store: BagStore, slide: Slide, metadata: BagMetadata) -> bool:
        if (key := (slide.slide_id, metadata.source)) not in self._is_replaced_by_slide:
            self._is_replaced_by_slide[key] = is_scan_replaced(self.project, store, slide, metadata)
        return self._is_replaced_by_slide[key]
