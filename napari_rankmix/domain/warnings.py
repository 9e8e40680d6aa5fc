"""Conditions that qualify a run's results or one slide's call.

Each value is the short phrase written to `warnings` columns and JSON, so it must stay stable. The full sentences are
in `messages.warnings`.
"""

from collections.abc import Iterable
from enum import StrEnum


class RunWarning(StrEnum):
    """A condition that applies to every result of a run."""

    METRICS_WITHDRAWN = "metrics withdrawn: a patient spans the run's folds"
    STALE = "stale: the cohort changed since the run"
    PROVISIONAL = "provisional: trained on part of the cohort"
    IMPORTED = "imported model"
    TRAINING_OVERLAP = "cohort overlaps the model's training patients"
    TRANSDUCTIVE = "encoder trained on this cohort"
    EARLIER_RELEASE = "trained by an earlier release"


class StaleReason(StrEnum):
    """A difference between a run's snapshot and the cohort. New reviews and annotations are not one."""

    LABELS = "labels changed"
    PATIENTS = "patient ids changed"
    FOLDS = "folds changed"
    CLASSES = "classes changed"
    ADDED = "slides added"
    WITHDRAWN = "slides withdrawn"
    RESCANNED = "slides rescanned"
    FEATURES = "features changed"


class SlideWarning(StrEnum):
    """A condition that applies to one slide's call."""

    OUT_OF_DISTRIBUTION = "out of distribution: unlike the training slides"
    NOT_CHECKED = "not compared with the training slides"
    TRAINING_PATIENT = "patient in the model's training cohort"
    FEATURES_CHANGED = "features changed since the run"
    LABEL_CONFLICT = "reviewed tiles contradict the label"


def join_warnings(warnings: Iterable[RunWarning | SlideWarning]) -> str:
    """Return the value of a `warnings` column: the phrases, separated by semicolons."""
    return "; ".join(warnings)
