"""The slides and classes of a cohort."""

from dataclasses import dataclass
from typing import Literal

TEST_FOLD = -1
"""The fold of slides that no model trains on. They are scored by the average of the fold models."""

TissueRule = Literal["auto", "faint", "strict", "all"]
"""A per-slide override of tissue detection."""


@dataclass(frozen=True)
class Slide:
    """One slide of the cohort, with its fold for one target, and the label and grade that the tables give it."""

    slide_id: str
    patient_id: str
    fold: int
    label: str = ""
    site: str = ""
    quality: str = ""
    path: str = ""
    """Relative to a slide root, with forward slashes; empty if no file was found."""
    mpp: float | None = None
    """Microns per level-0 pixel that the user gave, which override the file's own."""
    tissue: TissueRule = "auto"
    fingerprint: str = ""
    """The file's fingerprint when it was linked to this slide; empty if unknown."""
    roots: tuple[str, ...] = ()
    """The project's slide roots in which the file was linked; empty for any of them."""
    first_fingerprint: str = ""
    """The earliest known `fingerprint`. Reviews and outlines that store none belong to that scan."""
    previous_fingerprints: tuple[str, ...] = ()
    """The fingerprints of the scans that the current one superseded."""
    original_label: str = ""
    """The label before the reviews that an exported label table contained; otherwise equal to `label`."""
    original_quality: str = ""
    """The same for `quality`."""


@dataclass(frozen=True)
class Classes:
    """The diagnoses of a project. The negative class, if any, comes first and has no model output."""

    names: tuple[str, ...]
    negative: str | None = None

    @property
    def scored(self) -> tuple[str, ...]:
        """The classes that have a model output and a heatmap."""
        return tuple(name for name in self.names if name != self.negative)

    @property
    def negative_last(self) -> tuple[str, ...]:
        """The class names, with the negative class moved to the end."""
        return (*self.scored, self.negative) if self.negative else self.names

    def find_name(self, text: str) -> str | None:
        """Return the class name that equals `text` after `normalize_name`; None if there is none."""
        return next((name for name in self.names if normalize_name(name) == normalize_name(text)), None)


def normalize_name(text: str) -> str:
    """Return `text` case-folded, with its whitespace trimmed and collapsed."""
    return " ".join(text.split()).casefold()
