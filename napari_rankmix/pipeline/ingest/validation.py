"""Validate slide headers, and define the stored intake report."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from napari_rankmix.domain.errors import RankmixError, SlideError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.recipes import Record
from napari_rankmix.project.project import Project
from napari_rankmix.project.serialization import read_record
from napari_rankmix.slides.source import PLAUSIBLE_MPP, SlideSource

INTAKE_FILE_NAME = "intake.json"
MIN_MPP, MAX_MPP = PLAUSIBLE_MPP[0] / 5, PLAUSIBLE_MPP[1] * 5
"""The range of a pixel size that the user gives, in microns."""


class SlideHeader(NamedTuple):
    """What a slide file states about itself: microns per level-0 pixel, and the objective power."""

    path: Path
    mpp: float | None
    objective: float | None


class Problem(Record):
    """One finding of the intake: a description `what`, the affected `items`, and a `remedy`."""

    what: str
    items: tuple[str, ...] = ()
    remedy: str = ""

    def line(self, max_count: int = 8) -> str:
        """Format the problem as one line that names at most `max_count` items."""
        item_list = f": {format_truncated_list(self.items, max_count)}." if self.items else ""
        return f"{self.what}{item_list} {self.remedy}".strip()


def list_problem(what: str, items: Iterable[str], remedy: str = "") -> list[Problem]:
    """Return a list with the one problem that affects `items`, or an empty list if there are no `items`."""
    return [Problem(what=what, items=names, remedy=remedy)] if (names := tuple(items)) else []


class Intake(Record):
    """The report of an `init`. The latest is stored as `INTAKE_FILE_NAME`, without the summary's lines of changes."""

    summary: tuple[str, ...]
    problems: tuple[Problem, ...]


def read_intake(project: Project) -> Intake | None:
    """Return the stored intake report; None if the project has none."""
    path = project.directory / INTAKE_FILE_NAME
    return read_record(path, Intake) if path.exists() else None


def resolve_mpp(path: Path, source: SlideSource | SlideHeader, mpp_override: float | None) -> float:
    """Return microns per level-0 pixel: `mpp_override`, or else the header's value. There is no default.

    Raise `SlideError` if neither is set, or `mpp_override` is implausible.
    """
    if mpp_override is not None and not MIN_MPP <= mpp_override <= MAX_MPP:
        raise SlideError(
            f"Invalid mpp={mpp_override:g} for {path.name}: no scanner has that many microns per pixel. Correct it."
        )
    if mpp := mpp_override or source.mpp:
        return mpp
    raise SlideError(f"{path.name} has no pixel size. Give its microns per pixel in an mpp column or with --mpp.")


def validate_mpp(mpp: float) -> None:
    """Raise `RankmixError` unless `mpp` lies between `MIN_MPP` and `MAX_MPP`."""
    if not MIN_MPP <= mpp <= MAX_MPP:
        raise RankmixError(f"Invalid mpp={mpp:g}: expected {MIN_MPP:g} to {MAX_MPP:g} microns per pixel.")


def find_header_problem(header: SlideHeader, mpp_override: float | None) -> Problem | None:
    """Return a problem if the slide's mpp is missing, invalid, or inconsistent with its objective power."""
    try:
        mpp = resolve_mpp(header.path, header, mpp_override)
    except SlideError as error:
        return Problem(what=str(error))
    if header.objective and not math.isclose(mpp, 10 / header.objective, rel_tol=0.3):
        description = f"{header.path.name} says {header.objective:g}x but has pixels of {mpp:.3g} µm."
        return Problem(what=description, remedy="The pixel size is used; give an mpp if it is wrong.")
    return None
