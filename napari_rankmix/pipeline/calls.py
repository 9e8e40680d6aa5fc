"""Slide calls and run warnings as data. Every interface shows these, and none needs torch to get them."""

from dataclasses import dataclass

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import TEST_FOLD
from napari_rankmix.domain.results import NO_CALL, TRAINING_VERSION, Prediction
from napari_rankmix.domain.reviews import UNUSABLE
from napari_rankmix.domain.warnings import RunWarning, SlideWarning, join_warnings
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.training_labels import is_excluded

CALL_COLUMNS = ("run", "threshold", "excluded", "warnings")
"""The columns that every table of slide calls adds; see `SlideCall.get_column_values`."""


@dataclass(frozen=True)
class SlideCall:
    """What a run reports for one slide."""

    predicted: str
    """A class name, or `NO_CALL`."""
    scores: dict[str, float]
    """A probability for every class, also with `NO_CALL`."""
    run: str
    """The run's id."""
    threshold: float | None
    """The score of the positive class from which it is predicted; None where no single threshold decides."""
    excluded: str
    """Why the slide is excluded from training and metrics; empty if it is not."""
    slide_warnings: tuple[SlideWarning, ...]
    """With `NO_CALL`, the first is its reason."""
    run_warnings: tuple[RunWarning, ...]

    @property
    def is_no_call(self) -> bool:
        """Whether the class is withheld because the slide is out of distribution."""
        return SlideWarning.OUT_OF_DISTRIBUTION in self.slide_warnings

    @property
    def warnings(self) -> tuple[SlideWarning | RunWarning, ...]:
        """The slide's warnings, then the run's."""
        return (*self.slide_warnings, *self.run_warnings)

    def get_column_values(self) -> tuple[str, float | str, str, str]:
        """Return the cells of `CALL_COLUMNS`."""
        return self.run, "" if self.threshold is None else self.threshold, self.excluded, join_warnings(self.warnings)


def list_run_warnings(run_outputs: RunOutputs) -> tuple[RunWarning, ...]:
    """Return the warnings on the run of `run_outputs`; empty if there is no run."""
    if run_outputs.run is None:
        return ()
    result = run_outputs.run.result
    conditions = {
        RunWarning.METRICS_WITHDRAWN: run_outputs.are_metrics_withdrawn,
        RunWarning.STALE: bool(run_outputs.staleness.changes),
        RunWarning.PROVISIONAL: run_outputs.run.snapshot.is_provisional,
        RunWarning.IMPORTED: result.imported,
        RunWarning.TRAINING_OVERLAP: result.imported and bool(run_outputs.cohort_folds),
        RunWarning.TRANSDUCTIVE: run_outputs.bag_store is not None and run_outputs.bag_store.recipe.transductive,
        RunWarning.EARLIER_RELEASE: result.training_version < TRAINING_VERSION,
    }
    return tuple(warning for warning, applies in conditions.items() if applies)


def get_slide_call(run_outputs: RunOutputs, slide_id: str, review_index: ReviewIndex | None = None) -> SlideCall | None:
    """Return the call on a slide of the cohort, or None if the run did not score it.

    With `review_index`, a slide that was graded unusable after the run also counts as excluded.
    """
    record, prediction = run_outputs.records.get(slide_id), run_outputs.predictions.get(slide_id)
    if record is None or prediction is None:
        return None
    run, slide = run_outputs.require_run(), run_outputs.project.slides.get(slide_id)
    metadata = run_outputs.bag_store.read_metadata(slide_id) if run_outputs.bag_store else None
    conditions = {
        SlideWarning.FEATURES_CHANGED: metadata is not None and metadata.compute_digest() != record.bag,
        SlideWarning.LABEL_CONFLICT: record.conflict and not run.result.imported,
    }
    is_unusable = review_index and slide and is_excluded(review_index.get_grade(slide), run_outputs.project.target)
    return build_call(
        run_outputs,
        prediction,
        record.fold,
        excluded=UNUSABLE if is_unusable else record.excluded,
        warnings=tuple(warning for warning, applies in conditions.items() if applies),
    )


def build_call(
    run_outputs: RunOutputs,
    prediction: Prediction,
    fold: int,
    *,
    excluded: str = "",
    warnings: tuple[SlideWarning, ...] = (),
) -> SlideCall:
    """Return the call for a `prediction` by the models of `fold`, or by all of the run's for `TEST_FOLD`."""
    run = run_outputs.require_run()
    conditions = {
        SlideWarning.OUT_OF_DISTRIBUTION: prediction.is_out_of_distribution,
        SlideWarning.TRAINING_PATIENT: run.result.imported and fold != TEST_FOLD,
    }
    return SlideCall(
        predicted=NO_CALL if prediction.is_out_of_distribution else prediction.predicted,
        scores=prediction.scores,
        run=run.id,
        threshold=run.read_threshold(fold) if prediction.threshold is None else prediction.threshold,
        excluded=excluded,
        slide_warnings=(*(warning for warning, applies in conditions.items() if applies), *warnings),
        run_warnings=list_run_warnings(run_outputs),
    )
