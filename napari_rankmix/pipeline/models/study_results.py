"""The results of the NoisyEnsembles studies. Accuracies are out of fold, on the tiles of `EvaluationSampler`."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from napari_rankmix.analysis.abstention import CoveragePoint

type GroupTest = tuple[float, dict[tuple[str, str], float]]
"""The ANOVA's p-value, and the Holm-corrected p-value of each pair of groups."""


class MissingInput(Enum):
    """What the cohort lacks for a study."""

    TILE_LABELS = auto()
    SITES = auto()
    QUALITY = auto()
    PIXELS = auto()


class Trial(NamedTuple):
    """One level of the varied factor, tested on one site."""

    level: str
    test_site: str
    """Empty for slides without a site."""
    tile_count: int
    curve: list[CoveragePoint]
    """Empty if there are too few tiles."""


@dataclass(frozen=True)
class TrialStudy:
    """An ensemble trained at each level of one factor."""

    trials: list[Trial]
    error_messages: list[str] = field(default_factory=list)
    """One for each level that could not be trained."""
    slide_aucs: dict[str, list[float] | None] = field(default_factory=dict)
    """[estimate, low, high] for each level that has a run of its own."""


class GroupAccuracy(NamedTuple):
    """The mean, over a group's patients, of each one's tile accuracy."""

    patient_count: int
    accuracy: float


@dataclass(frozen=True)
class GroupStudy:
    """Tile accuracy by quality grade and by site. A test is None without two groups of two patients."""

    by_grade: dict[str, GroupAccuracy]
    by_site: dict[str, GroupAccuracy]
    by_site_and_grade: dict[tuple[str, str], GroupAccuracy]
    grade_test: GroupTest | None
    site_test: GroupTest | None
    tile_count: int


class SubsetAccuracy(NamedTuple):
    """The balanced accuracy on a subset of tiles; None if it has too few."""

    tile_count: int
    accuracy: float | None


@dataclass(frozen=True)
class QualityStudy:
    """The tiles that quality control passes or rejects, and those that the ensemble does not abstain on."""

    total: SubsetAccuracy
    passed: SubsetAccuracy
    rejected: SubsetAccuracy
    retained: SubsetAccuracy
    overlap_count: int
    """Tiles that are both rejected and abstained on."""


type StudyResult = TrialStudy | GroupStudy | QualityStudy | MissingInput
