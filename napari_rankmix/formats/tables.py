"""Locate a sheet's header and map its columns to roles."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.identifiers import CHARACTER_REPLACEMENTS
from napari_rankmix.domain.tables import TableNote
from napari_rankmix.formats.sheets import MAX_ROWS, Rows, Sheets, TableLimitError, read_sheets

HEADER_SEARCH_ROWS = 100
GROUPED_DIGITS_PATTERN = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")

MISSING_VALUE_TOKENS = ("", "na", "n/a", "#n/a", "nan")
"""The tokens that R, pandas and spreadsheets write for a missing number, in lowercase."""


@dataclass(frozen=True)
class Table:
    """A sheet's header and data rows. `name` is the file name, for error messages."""

    name: str
    header: list[str]
    columns: dict[str, int]
    """The 0-based column index of each role that the table has."""
    rows: Rows
    sheet_names: tuple[str, ...] = ()
    """The file's non-empty sheets, starting with the one that was read."""

    def list_sheet_notes(self) -> list[TableNote]:
        """Return a note that names the sheet that was read, if the file has others."""
        if len(self.sheet_names) < 2:
            return []
        what = f"Only the sheet {self.sheet_names[0]} of {self.name} was read, and not"
        return [TableNote(what, self.sheet_names[1:], "To use another, save it as a file of its own.")]

    def iter_records(self) -> Iterable[tuple[int, dict[str, str]]]:
        """Yield each row's line number and its cells by role. A missing trailing cell is empty."""
        for line_number, cells in self.rows:
            yield (
                line_number,
                {role: cells[index] if index < len(cells) else "" for role, index in self.columns.items()},
            )

    def parse_number(self, line_number: int, role: str, text: str, *, integer: bool = False) -> float:
        """Parse `text` with a decimal point or comma, or raise `RankmixError` naming `line_number` and `role`."""
        digits = re.sub(r"(?<=\d)[\s'](?=\d{3})", "", text.translate(CHARACTER_REPLACEMENTS))
        if integer and GROUPED_DIGITS_PATTERN.fullmatch(digits):
            raise RankmixError(
                f"{self.name}, line {line_number}: {role} {text!r} is ambiguous. Write it with digits only."
            )
        try:
            value = float(digits.replace(",", "."))
            if abs(value) < 2**31 and (value.is_integer() or not integer):
                return value
        except ValueError:
            pass
        expected_type = "whole number" if integer else "number"
        raise RankmixError(
            f"{self.name}, line {line_number}: {role} {text!r} is not a {expected_type}. Correct that cell."
        )


class MissingHeaderError(RankmixError):
    """The column that identifies a row was not found."""


class MissingColumnError(RankmixError):
    """The header lacks the columns that were named for `roles`."""

    def __init__(self, message: str, roles: list[str]) -> None:
        super().__init__(message)
        self.roles = roles


def read_table(
    path: Path,
    roles: Mapping[str, Sequence[str]],
    column_overrides: Mapping[str, str] | None = None,
    *,
    max_rows: int = MAX_ROWS,
) -> Table:
    """Read the first sheet that has a header with a column for the first of `roles`, or raise `MissingHeaderError`.

    `roles` gives each role's column names in order of preference. `column_overrides` replaces them by one name or a
    1-based column number; numbers need no header, and 0 disables the role. More than `max_rows` non-empty rows below
    the header raise `TableLimitError`, without the rest being parsed.
    """
    return find_table(path, read_limited_sheets(path, max_rows), roles, column_overrides or {}, max_rows=max_rows)


def read_limited_sheets(path: Path, max_rows: int) -> Sheets:
    """Return the sheets at `path`, each truncated to enough rows to tell whether it has more than `max_rows`."""
    try:
        return read_sheets(path, max_row_count=HEADER_SEARCH_ROWS + max_rows + 1)
    except TableLimitError as error:
        raise (TableLimitError(path, max_rows, "rows") if error.unit == "rows" else error) from None


def find_table(
    path: Path,
    sheets: Sheets,
    roles: Mapping[str, Sequence[str]],
    overrides: Mapping[str, str],
    *,
    max_rows: int,
) -> Table:
    """Do the work of `read_table` on `sheets`, which `read_limited_sheets` returned for `path`."""
    if unknown_roles := [role for role in overrides if role not in roles]:
        raise RankmixError(f"Invalid key {unknown_roles[0]!r} in columns: expected one of {', '.join(roles)}.")
    explicit_indices = {role: int(name) - 1 for role, name in overrides.items() if name.isdecimal()}
    named_overrides = {role: [name] for role, name in overrides.items() if role not in explicit_indices}
    names_by_role = {
        role: [normalize_column_name(name) for name in named_overrides.get(role, names)]
        for role, names in roles.items()
    }
    id_role = next(iter(roles))
    for sheet_name, rows in sheets.items():
        columns_by_row = [_match_columns(cells, names_by_role) for _, cells in rows[:HEADER_SEARCH_ROWS]]
        candidate_indices = [index for index, columns in enumerate(columns_by_row) if id_role in columns]
        if not candidate_indices and explicit_indices.get(id_role) in columns_by_row[0].values():
            candidate_indices = [0]  # The numbered column has the name of another role, as Camelyon17's `patient` has.
        # A commented row, such as cBioPortal's display names, is the header only if no other row can be.
        header_index = max(
            candidate_indices,
            key=lambda index: (not is_comment(rows[index][1]), len(columns_by_row[index])),
            default=None,
        )
        if header_index is None:
            continue
        if len(rows) - header_index - 1 > max_rows:
            raise TableLimitError(path, max_rows, "rows")
        header = rows[header_index][1]
        columns = _drop_disabled_roles(columns_by_row[header_index] | explicit_indices)
        if missing_roles := [role for role in overrides if role not in columns | explicit_indices]:
            missing_names = [overrides[role] for role in missing_roles]
            raise MissingColumnError(
                f"{path.name} has no column {format_truncated_list(missing_names)}. "
                f"Choose from {format_truncated_list(_sort_by_similarity(header, missing_names[0]), 12)}.",
                missing_roles,
            )
        data_rows = [row for row in rows[header_index + 1 :] if row[1] != header]
        table = Table(path.name, header, columns, data_rows, tuple(dict.fromkeys([sheet_name, *sheets])))
        _validate_table(table)
        return table
    first_rows = next(iter(sheets.values()))
    if id_role in explicit_indices:
        if len(first_rows) > max_rows:
            raise TableLimitError(path, max_rows, "rows")
        return Table(path.name, [], _drop_disabled_roles(explicit_indices), first_rows, tuple(sheets))
    expected_names = named_overrides.get(id_role, roles[id_role][:3])
    raise MissingHeaderError(
        f"{path.name} has no column named {' or '.join(expected_names)}; "
        f"its first row is {format_truncated_list(map(repr, first_rows[0][1]), 8)}."
    )


def normalize_column_name(name: str) -> str:
    """Return `name` in lowercase and without punctuation, as it is compared with the names of a role."""
    return re.sub(r"[\W_]", "", name.casefold())


def _sort_by_similarity(header: list[str], name: str) -> list[str]:
    """Return `header` with the near matches of `name` first, so that a truncated list shows them."""
    title_by_key = {normalize_column_name(title): title for title in header}
    close_keys = difflib.get_close_matches(normalize_column_name(name), title_by_key)
    return list(dict.fromkeys([*(title_by_key[key] for key in close_keys), *header]))


def is_comment(cells: list[str]) -> bool:
    """Return whether the row starts with "#", other than as the title of a column of row numbers."""
    return cells[0].startswith("#") and cells[0] != "#"


def _match_columns(cells: list[str], names_by_role: Mapping[str, list[str]]) -> dict[str, int]:
    """Return the column index of each role for which `cells` contains one of its normalized names."""
    column_names = [normalize_column_name(cell) for cell in cells]
    return {
        role: column_names.index(matched_name)
        for role, names in names_by_role.items()
        if (matched_name := next((name for name in names if name in column_names), ""))
    }


def _drop_disabled_roles(columns: Mapping[str, int]) -> dict[str, int]:
    return {role: index for role, index in columns.items() if index >= 0}


def _validate_table(table: Table) -> None:
    """Raise for a duplicate name of a used column or a row longer than the header, which would be misread."""
    column_names = [normalize_column_name(name) for name in table.header]
    for index in table.columns.values():
        if index < len(column_names) and column_names[index] and column_names.count(column_names[index]) > 1:
            raise RankmixError(f"{table.name} has two columns named {table.header[index]}. Rename one of them.")
    for line_number, cells in table.rows:
        if any(cells[len(column_names) :]):
            raise RankmixError(
                f"{table.name}, line {line_number} has more cells than the header. "
                "Put quotes around text with a separator."
            )
