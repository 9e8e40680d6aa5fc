"""Reviews, review events, and the encoding of their labels."""

import uuid
import zlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import numpy as np

from napari_rankmix.domain.cohort import Classes, normalize_name
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.targets import LABEL_TARGET

ReviewKind = Literal["tile", "slide", "quality", "signoff"]
CLASS_KINDS = ("tile", "slide")
"""The kinds of review whose label is a class name."""

CANNOT_TELL = "cannot tell"
ARTEFACT = "artefact"
UNUSABLE = "unusable"
SIGNED_OFF = "signed off"
GRADES = {"1": "good", "2": "medium", "3": "poor", UNUSABLE: UNUSABLE}
"""Grade names by stored value, best first."""
NO_CODE, UNSURE_CODE, ARTEFACT_CODE = -1, -2, -3
MAX_TILE_CLASS_CODE = -4
"""Codes up to this one denote tile-only classes."""


class ReviewKey(NamedTuple):
    """The item that a review labels. Only tile reviews have a box."""

    slide_id: str
    kind: ReviewKind
    box: Box | None = None


class Review(NamedTuple):
    """A label assigned to one item."""

    key: ReviewKey
    label: str


class ReviewEvent(NamedTuple):
    """One key press, stroke or import: one line of the log, and one undo step."""

    id: str
    order: int
    """A logical clock: 1 + the highest order that the writer had read. Wall clocks differ between machines."""
    time: str
    reviewer: str
    reviews: tuple[Review, ...] = ()
    retracts: str | None = None
    """The id of the event that this one undoes."""
    run: str | None = None
    """The id of the run that was loaded."""
    blinded: bool = False
    """Whether model output and other answers were hidden."""
    adjudicates: bool = False
    """Whether it resolves a disagreement, and so overrides earlier answers."""
    target: str = LABEL_TARGET
    """The name of the target that it was made for. `ReviewLog.append_event` sets this and the following fields."""
    scans: tuple[tuple[str, str], ...] = ()
    """The id and fingerprint of each reviewed slide. The reviews of a slide that is absent are of its first scan."""
    labels_digest: str = ""
    """Identifies the slides' labels at the time, and so what each class name meant; empty for those of format 1."""

    @classmethod
    def create(cls, order: int, reviewer: str, reviews: tuple[Review, ...] = (), **fields: Any) -> ReviewEvent:
        """Return an event with a new id, the current time, and any other `fields`."""
        return cls(uuid.uuid4().hex, order, get_timestamp(), reviewer, reviews, **fields)

    def get_fingerprint(self, slide_id: str) -> str:
        """Return the fingerprint of the scan of `slide_id` that was reviewed; empty for the slide's first scan."""
        return next((fingerprint for scan_id, fingerprint in self.scans if scan_id == slide_id), "")


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def parse_grade(text: str) -> str | None:
    """Return the key of `GRADES` for `text`, a normalized number or name; None if it matches none."""
    return next((grade for grade, name in GRADES.items() if text in (grade, f"{grade}.0", name)), None)


def parse_tile_label(text: str, classes: Classes, tile_classes: Sequence[str] = ()) -> str | None:
    """Return the class, tile-only class, `ARTEFACT` or `CANNOT_TELL` that `text` matches; None if it matches none."""
    special_labels = {ARTEFACT: ARTEFACT, "artifact": ARTEFACT, CANNOT_TELL: CANNOT_TELL}
    name = Classes((*classes.names, *tile_classes)).find_name(text)
    return name or special_labels.get(normalize_name(text.replace("_", " ")))


def encode_tile_label(label: str, classes: Classes, tile_classes: Sequence[str] = ()) -> int:
    """Return the index of `label` in `classes.names`, or else `UNSURE_CODE`, `ARTEFACT_CODE` or `NO_CODE`.

    One of `tile_classes` gets a code up to `MAX_TILE_CLASS_CODE` that depends on its name alone, so that a stored
    code keeps its meaning when classes are added, removed or reordered.
    """
    if label in classes.names:
        return classes.names.index(label)
    if label in tile_classes:
        return MAX_TILE_CLASS_CODE - (zlib.crc32(normalize_name(label).encode()) >> 2)
    return {CANNOT_TELL: UNSURE_CODE, ARTEFACT: ARTEFACT_CODE}.get(label, NO_CODE)


def decode_tile_label(code: int, classes: Classes, tile_classes: Sequence[str] = ()) -> str | None:
    """Invert `encode_tile_label`. Return None for `NO_CODE`, and for a class that is not in `tile_classes`."""
    labels = (*classes.names, *tile_classes, CANNOT_TELL, ARTEFACT)
    return next((label for label in labels if encode_tile_label(label, classes, tile_classes) == code), None)


def encode_targets(codes: np.ndarray | Sequence[int], classes: Classes) -> np.ndarray:
    """Return (len(codes), scored_class_count) one-hot targets.

    The negative class, tile-only classes and artefacts are all zeros.
    """
    scored_indices = [classes.names.index(name) for name in classes.scored]
    return np.equal.outer(np.asarray(codes), scored_indices).astype(np.float32)
