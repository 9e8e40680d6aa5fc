"""The stored inputs and results of runs and ensembles."""

from typing import Any

from pydantic import Field

from napari_rankmix.domain.cohort import TEST_FOLD, Classes
from napari_rankmix.domain.recipes import EnsembleRecipe, Record, TrainRecipe

TRAINING_VERSION = 2
"""Part of every run's id. Increment it when the same recipe and snapshot would give other models or calls."""
NO_CALL = "no call"
"""What interfaces show in place of a class for an out-of-distribution slide."""
MAX_OUT_OF_DISTRIBUTION_FRACTION = 0.25


class SlideRecord(Record):
    """One slide's state in a run's snapshot."""

    DIGEST_KEYS = (
        "slide_id", "patient_id", "fold", "label", "original_label", "site", "grade", "bag", "excluded", "conflict",
    )  # fmt: skip

    slide_id: str
    patient_id: str
    fold: int
    label: str
    """The training label, after reviews; empty if unknown."""
    original_label: str
    site: str
    grade: str
    bag: str
    """The digest of its `BagMetadata`."""
    excluded: str = ""
    """The reason why it is scored but not trained on; empty if it is not excluded."""
    conflict: bool = False
    """Whether a reviewed tile contradicts `label`, in which case only its tile labels are trained on."""
    table_label: str | None = None
    """The tables' label if not `original_label`: after `export labels` and `init`, or of an omitted class."""

    def get_table_label(self) -> str:
        """Return the label that the tables gave, before reviews."""
        return self.original_label if self.table_label is None else self.table_label


class Snapshot(Record):
    """The labels, exclusions and folds that a run trained on."""

    DIGEST_KEYS = (
        "features", "classes", "cases", "tile_reviews", "annotations", "unscored",
    )  # fmt: skip

    features: str
    classes: Classes
    cases: tuple[SlideRecord, ...]
    tile_reviews: dict[str, str]
    """Each slide's consensus labels, as lines of x, y, size and label, which load much faster than records. Ties are
    stored as "cannot tell".
    """
    annotations: dict[str, str]
    """The digest of each slide's imported annotations."""
    unscored: dict[str, str]
    """For each slide without a bag, the reason."""
    omitted_classes: tuple[str, ...] = ()
    """The target's classes that are not in `classes`, because too few of their patients could be trained on."""
    tile_classes: tuple[str, ...] = ()
    """The target's tile-only classes, which train as negatives."""
    is_provisional: bool = False
    """Whether it was taken while the cohort was still being embedded."""

    def list_folds(self) -> list[int]:
        """Return the sorted cross-validation folds, without `TEST_FOLD`."""
        return sorted({record.fold for record in self.cases} - {TEST_FOLD})

    def list_training_records(self, fold: int) -> list[SlideRecord]:
        """Return the records that the models of `fold` may use for training, validation or calibration."""
        return [record for record in self.cases if record.fold not in (fold, TEST_FOLD) and not record.excluded]


class Prediction(Record):
    """The models' prediction for one slide. Interfaces show `pipeline.calls.SlideCall`, which is derived from it."""

    predicted: str
    """A run stores a class even for an out-of-distribution slide, so that `NO_CALL` removes no error from a metric."""
    scores: dict[str, float]
    """A probability for every class."""
    threshold: float | None = None
    """With one scored class, the score from which it is predicted; otherwise the threshold of `predicted`. None in
    training version 1.
    """
    thresholds: dict[str, float] = Field(default_factory=dict)
    """A threshold for every class; they sum to 1. `predicted` has the highest ratio of score to threshold. Empty in
    training version 1.
    """
    distance_ratio: float | None = None
    """The slide's distance from the training slides over the limit for a call; None if it was not measured."""

    @property
    def is_out_of_distribution(self) -> bool:
        """Whether the slide is too far from the training slides for a call."""
        return self.distance_ratio is not None and self.distance_ratio > 1


class RunResult(Record):
    """The content of a run's `result.json`, which is written last and marks the run as finished."""

    recipe: TrainRecipe
    finished: str
    predictions: dict[str, Prediction]
    metrics: dict[str, Any]
    imported: bool = False
    """Whether its models were trained in another project."""
    training_version: int = 1
    """The `TRAINING_VERSION` that trained its models."""

    def list_no_call_slides(self) -> list[str]:
        """Return the ids of the slides that are out of distribution."""
        return [slide_id for slide_id, prediction in self.predictions.items() if prediction.is_out_of_distribution]


class EnsembleResult(Record):
    """The content of an ensemble's `result.json`, which is written last and marks it as finished."""

    recipe: EnsembleRecipe
    finished: str
    thresholds: dict[int, int | None]
    """For each fold, the agreement that reached the target accuracy on its training patients; None if none did."""
    unusual_share: dict[str, float]
    """The fraction of each slide's tiles that are out of distribution."""
    curve: list[tuple[int, float, float | None, dict[str, float]]]
    """Threshold, coverage, balanced accuracy and coverage by class, on out-of-fold tiles that were labelled regardless
    of the model. In format 1 files it and `labelled_tiles` also count tiles that the worklist chose, which biases
    them: display `evaluate_tile_accuracy` instead.
    """
    labelled_tiles: int

    def get_threshold(self, fold: int) -> int:
        """Return the minimum vote count for `fold`: unanimity if it missed the target accuracy.

        A fold without a threshold, such as `TEST_FOLD`, takes the maximum over all folds.
        """
        thresholds = [self.thresholds[fold]] if fold in self.thresholds else self.thresholds.values()
        return max(threshold or self.recipe.size for threshold in thresholds)

    def list_out_of_distribution_slides(self) -> list[str]:
        """Return the ids of the slides whose `unusual_share` exceeds `MAX_OUT_OF_DISTRIBUTION_FRACTION`."""
        return [
            slide_id for slide_id, fraction in self.unusual_share.items() if fraction > MAX_OUT_OF_DISTRIBUTION_FRACTION
        ]
