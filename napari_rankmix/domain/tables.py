"""The parsed form of a user's table, and the interpretation of its values."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.identifiers import (
    NUMBERED_STEM_PATTERN,
    find_numbered_stems,
    find_patient_stems,
    get_identifier_key,
    strip_zero_decimals,
)

TRAIN_SPLIT, VALIDATION_SPLIT, TEST_SPLIT = "train", "validation", "test"
CELL_SEPARATOR = "\t"

MISSING_WORDS = frozenset({
    "", "na", "nan", "null", "\\n", "unknown", "unk", "missing", "notavailable", "notapplicable", "notreported",
    "notevaluated", "notassessed", "notknown", "notspecified", "notrecorded", "notdone", "notperformed", "nottested",
    "notallowedtocollect", "nodata", "pending", "tbd",
})  # fmt: skip
"""Spellings of a missing value, in lowercase and without the characters of `IGNORED_CHARACTER_PATTERN`."""
IGNORED_CHARACTER_PATTERN = re.compile(r"[\s_\[\]<>()#'?!./–—-]")
MISSING_CODES = frozenset({"NaT", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NV", "[Discrepancy]"})
"""Codes of pandas, spreadsheets and TCGA that are missing values in this spelling only: "NAT" is a kind of tissue."""


class AmbiguousPatientsError(RankmixError):
    """`slide_names` have no patient and share `stem`. As a `patient_pattern`, `pattern` makes such stems patients."""

    def __init__(self, table_name: str, stem: str, slide_names: list[str], pattern: str) -> None:
        super().__init__(
            f"The patients of {table_name} are ambiguous: it names none for {format_truncated_list(slide_names, 2)}, "
            f"which share the stem {stem}. If the stem is the patient, add a patient_id column or give "
            f'--patient-pattern "{pattern}". If each slide is from a different patient, give --patient-column 0.'
        )
        self.stem, self.slide_names, self.pattern = stem, slide_names, pattern


@dataclass(frozen=True)
class TableNote:
    """A remark on how a table was read: a description `what`, the affected `items`, and a `remedy`."""

    what: str
    items: tuple[str, ...] = ()
    remedy: str = ""


@dataclass(frozen=True)
class ParsedTable:
    """One table, stored by column. It has only fields that JSON can hold.

    The roles are "id" (a slide name), "patient", "label", "site", "quality", "mpp", "split" and "fold".
    """

    name: str
    """The file name, for messages."""
    row_kind: Literal["slide", "patient"]
    """A table of slides has the role "id", and may repeat a slide. A table of patients has one row per patient."""
    line_numbers: tuple[int, ...]
    """The 1-based line of each row in the file."""
    packed_columns: dict[str, str]
    """The result of `pack_cells` for every column, by its unique name. With one string per column, loading
    creates no object per cell."""
    column_by_role: dict[str, str]
    """The name of the column of each role that the table has."""
    packed_roles: dict[str, str]
    """The result of `pack_cells` for the normalized values of each role that the table has."""
    patient_rule: Literal["default", "shared_column", "one_per_slide"] = "default"
    """It is "shared_column" if the column of slides is also the patient column, and "one_per_slide" if the user
    disabled the patient role, and so stated that each slide is its own patient."""
    notes: tuple[TableNote, ...] = ()

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.line_numbers)

    @property
    def column_names(self) -> tuple[str, ...]:
        """The names of all columns, in the file's order."""
        return tuple(self.packed_columns)

    def get_column(self, name: str) -> list[str]:
        """Return the cells of column `name` as written, one per row. Spellings of "missing" are kept."""
        return self.packed_columns[name].split(CELL_SEPARATOR)

    def get_role_values(self, role: str) -> list[str] | None:
        """Return the normalized value of `role` for each row; None if the table lacks the role.

        - "id": never empty. It may have directories and a slide extension, but has no feature file's extension.
        - "patient", "site": as written, or "" if missing. Compare them by `get_identifier_key`.
        - "label": the result of `clean_value`. Spellings of "missing" are kept, for `resolve_value`.
        - "quality": a key of `GRADES`; "mpp": text that `float` accepts; "fold": a non-negative integer in the
          table's own numbering; "split": `TRAIN_SPLIT`, `VALIDATION_SPLIT` or `TEST_SPLIT`. Each is "" if missing.
        """
        return self.packed_roles[role].split(CELL_SEPARATOR) if role in self.packed_roles else None


def pack_cells(cells: Iterable[str]) -> str:
    """Join one or more `cells` with `CELL_SEPARATOR`. A separator inside a cell becomes a space."""
    return CELL_SEPARATOR.join([cell.replace(CELL_SEPARATOR, " ") for cell in cells])


def get_column_key(name: str) -> str:
    """Return a key that is equal for spellings of one column name: "Slide ID" and "slide_id", but not "CD8+"."""
    return re.sub(r"[\s_.]|-(?=\w)", "", get_identifier_key(name)) or name


def is_missing(text: str) -> bool:
    """Return whether `text` is empty or spells "missing", as "NA", "'--" or "[Not Available]" do. "None" does not."""
    return IGNORED_CHARACTER_PATTERN.sub("", text).casefold() in MISSING_WORDS or text in MISSING_CODES


def clean_value(text: str) -> str:
    """Return `text` with its whitespace collapsed, and without the decimals of an integer such as "1.0"."""
    return strip_zero_decimals(" ".join(text.split()))


def resolve_value(text: str, value_map: Mapping[str, str] | None = None) -> str:
    """Return the class name for the cell `text`: its entry in `value_map`, else "" if missing, else `clean_value`.

    The keys of `value_map` are compared by `get_identifier_key`.
    """
    # Reading a table removes the apostrophe of GDC's "'--", which the user may still type.
    key = get_identifier_key(text.lstrip("'"))
    for value, class_name in (value_map or {}).items():
        if get_identifier_key(value.lstrip("'")) == key:
            return class_name
    return "" if is_missing(text) else clean_value(text)


def resolve_column(cells: Iterable[str], value_map: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the result of `resolve_value` for each distinct one of a column's `cells`.

    The exception is a column with "+" or "++", in which "-" is a result and not a missing value.
    """
    distinct_cells = dict.fromkeys(cells)
    mapping = dict(value_map or {})
    if any(cell and not cell.strip("+") for cell in distinct_cells):
        mapping.setdefault("-", "-")
    return {cell: resolve_value(cell, mapping) for cell in distinct_cells}


def get_held_out_split(splits: Iterable[str]) -> str:
    """Return the split that no model trains on, given the `splits` of all slides of a cohort.

    That is `TEST_SPLIT`, and validation slides then join cross-validation. A cohort with validation slides and no test
    slides has held out those, so the result is `VALIDATION_SPLIT`.
    """
    distinct_splits = set(splits)
    return VALIDATION_SPLIT if distinct_splits & {VALIDATION_SPLIT, TEST_SPLIT} == {VALIDATION_SPLIT} else TEST_SPLIT


def require_unambiguous_patients(table: ParsedTable, slide_names: Iterable[str]) -> None:
    """Raise `AmbiguousPatientsError` if `slide_names` seem to contain patient ids, so that a patient would span folds.

    `slide_names` are the slides of `table` for which no table of the cohort names a patient. A table of patients names
    none for a slide that it joins by the slide's own id.
    """
    if table.patient_rule == "one_per_slide":
        return
    names = list(slide_names)
    for stem, stem_names in find_patient_stems(names).items():
        raise AmbiguousPatientsError(table.name, stem, stem_names, re.sub(r"\d+", r"\\d+", stem))
    if table.patient_rule == "shared_column" or table.row_kind == "patient":
        for stem, stem_names in find_numbered_stems(names).items():
            raise AmbiguousPatientsError(table.name, stem, stem_names, NUMBERED_STEM_PATTERN.pattern)
