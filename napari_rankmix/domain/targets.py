"""Prediction targets: which column a model predicts, and how its values become classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from napari_rankmix.domain.cohort import Classes

LABEL_TARGET = "label"
QUALITY_TARGET = "quality"
QUALITY_CLASSES = Classes(("usable", "poor"), "usable")
MAX_CLASSES = 64

TargetKind = Literal["classification"]


@dataclass(frozen=True)
class Target:
    """What a model predicts. Reviews and runs refer to a target by its `name`."""

    name: str
    column: str
    """The cohort column that holds the slides' values; empty if only reviewers label the slides."""
    kind: TargetKind = "classification"
    negative: str | None = None
    """The negative class; None for subtyping."""
    value_map: Mapping[str, str] = field(default_factory=dict)
    """The class of each listed cell value. An empty class marks the value as missing."""
    tile_classes: tuple[str, ...] = ()
    """Classes that only tiles can have, such as necrosis."""
    classes: tuple[str, ...] = ()
    """The trainable slide classes, the negative class first."""
    rare_classes: tuple[str, ...] = ()
    """Values with too few patients to train on. Their slides keep the label, but count as unlabelled in training."""

    @property
    def is_quality(self) -> bool:
        """Whether the labels are slide grades, which all targets share."""
        return self.name == QUALITY_TARGET
