"""Read a table of reviews, in the layout of `export reviews`."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from napari_rankmix.domain.cohort import Classes, normalize_name
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.identifiers import strip_zero_decimals
from napari_rankmix.domain.reviews import (
    ARTEFACT,
    CANNOT_TELL,
    GRADES,
    Review,
    ReviewKey,
    parse_grade,
    parse_tile_label,
)
from napari_rankmix.domain.tables import resolve_value
from napari_rankmix.domain.targets import QUALITY_TARGET, Target
from napari_rankmix.formats.label_table import ROLES as LABEL_ROLES
from napari_rankmix.formats.tables import (
    MISSING_VALUE_TOKENS,
    MissingHeaderError,
    Table,
    read_table,
)

REVIEWER_NOUNS = ("reviewer", "reader", "rater", "annotator", "pathologist", "observer", "grader", "user", "author")
ROLES = {
    "id": LABEL_ROLES["id"],
    "label": LABEL_ROLES["label"],
    "reviewer": (*(noun + suffix for noun in REVIEWER_NOUNS for suffix in ("", "_name", "_id")), "reviewed_by"),
} | {name: (name,) for name in ("x", "y", "size", "kind", "adjudicates", "overruled", "target", "reason")}
TRUE_TOKENS = ("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero", "vero", "waar")
FALSE_TOKENS = ("false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso", "onwaar")
"""A spreadsheet saves TRUE and FALSE in the language of its locale."""


class ReviewRow(NamedTuple):
    """One parsed row of a review table."""

    line_number: int
    review: Review
    reviewer: str
    """Empty if the row names none."""
    adjudicates: bool
    overruled: bool
    """Whether an adjudication of the same key takes precedence over this answer. True by default."""
    reason: str = ""
    """Why the worklist asked, if the table is an answered worklist."""


def open_review_table(path: Path) -> Table:
    """Read the table at `path`, or raise `RankmixError` if it lacks a slide or label column."""
    try:
        table = read_table(path, ROLES)
    except MissingHeaderError as error:
        raise RankmixError(f"{error} Start it with the header slide_id, x, y, size, label.") from None
    if "label" not in table.columns:
        raise RankmixError(f"{path.name} has no label column. Give it the columns slide_id, x, y, size, label.")
    if table.columns.get("target") == table.columns["label"]:  # "target" is also a name for the label column.
        return replace(table, columns={role: index for role, index in table.columns.items() if role != "target"})
    return table


def parse_review_row(table: Table, line_number: int, cells: dict[str, str], slide_id: str, target: Target) -> ReviewRow:
    """Parse a record of `table` as a review of `slide_id`, or raise `RankmixError` naming the invalid cell."""
    return ReviewRow(
        line_number,
        _parse_review(table, line_number, cells, slide_id, target),
        cells.get("reviewer", ""),
        _parse_flag(table, line_number, cells, "adjudicates", default=False),
        _parse_flag(table, line_number, cells, "overruled", default=True),
        normalize_name(cells.get("reason", "")),
    )


def _parse_flag(table: Table, line_number: int, cells: dict[str, str], role: str, *, default: bool) -> bool:
    token = cells.get(role, "").casefold()
    if token in MISSING_VALUE_TOKENS:
        return default
    if token not in TRUE_TOKENS and token not in FALSE_TOKENS:
        raise RankmixError(f"{table.name}, line {line_number}: invalid {role}={cells[role]!r}. Use True or False.")
    return token in TRUE_TOKENS


def _check_target(location: str, row_target_name: str, target: Target) -> None:
    if row_target_name and normalize_name(row_target_name) != normalize_name(target.name):
        raise RankmixError(
            f"{location} is a review for target {row_target_name!r}, not {target.name!r}. "
            "Give that name as --target, or remove the column called target."
        )
    if target.name == QUALITY_TARGET:
        raise RankmixError(f"{location}: target {QUALITY_TARGET!r} takes grades only. Set kind to quality.")


def _parse_review(table: Table, line_number: int, cells: dict[str, str], slide_id: str, target: Target) -> Review:
    location, kind = f"{table.name}, line {line_number}", normalize_name(cells.get("kind") or "tile")
    classes = Classes((*target.classes, *target.rare_classes))
    if kind in ("tile", "slide"):
        _check_target(location, cells.get("target", ""), target)
    text = cells["label"]
    if not parse_tile_label(text, classes, target.tile_classes):
        text = strip_zero_decimals(text)
    if kind == "tile":
        if not all(cells.get(name) for name in ("x", "y", "size")):
            raise RankmixError(
                f"{location}: a tile review needs x, y and size. Fill them in, or set kind to slide or quality."
            )
        box = Box(
            *(int(table.parse_number(line_number, name, cells[name], integer=True)) for name in ("x", "y", "size"))
        )
        key, label = ReviewKey(slide_id, "tile", box), parse_tile_label(text, classes, target.tile_classes)
        label = label or parse_tile_label(resolve_value(text, target.value_map), classes, target.tile_classes)
        allowed_labels = (*classes.names, *target.tile_classes, ARTEFACT, CANNOT_TELL)
    elif kind == "slide":
        key, label = (
            ReviewKey(slide_id, "slide"),
            classes.find_name(text) or classes.find_name(resolve_value(text, target.value_map)),
        )
        allowed_labels = classes.names
    elif kind == "quality":
        key, label = ReviewKey(slide_id, "quality"), parse_grade(normalize_name(text))
        allowed_labels = tuple(GRADES)
    else:
        raise RankmixError(f"{location}: invalid kind={cells['kind']!r}. Use tile, slide or quality.")
    if label is None:
        raise RankmixError(
            f"{location}: {text!r} is not a {kind} label. Use {format_truncated_list(allowed_labels, 12)}."
        )
    return Review(key, label)
