"""Read CSV, TSV and workbook files as rows of text."""

import csv
import io
import math
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from python_calamine import CalamineError, CalamineWorkbook

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.formats.csv_output import FORMULA_PATTERN

MAX_BYTES = 256 << 20
MAX_ROWS = 2_000_000
"""Empty rows count, so this exceeds the 1,048,576 rows that Excel writes for a sheet with formatted columns."""
MAX_CELLS = 50_000_000
SAMPLE_CHARACTERS, SAMPLE_ROWS = 120_000, 200
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
SEPARATORS = ",;\t|"
Rows = list[tuple[int, list[str]]]
"""The non-empty rows, each with its 1-based line number."""
Sheets = dict[str, Rows]
"""The sheets that are not empty, by name. A text file is one sheet, with an empty name."""


class TableLimitError(RankmixError):
    """A table has more than `limit` of `unit`."""

    def __init__(self, path: Path, limit: int, unit: str) -> None:
        super().__init__(f"{path.name} has more than {limit:,} {unit}, the limit for this table. Split it.")
        self.unit = unit


def read_sheets(path: Path, max_row_count: int | None = None) -> Sheets:
    """Return the sheets that are not empty; a text file is one sheet.

    Only the first `max_row_count` non-empty rows of each are returned. A file above `MAX_BYTES`, `MAX_ROWS` or
    `MAX_CELLS` raises `TableLimitError` before its cells are converted.
    """
    if not path.is_file():
        raise RankmixError(f"{path} is not a file. Give the path of a CSV, TSV or XLSX table.")
    try:
        _check_size(path)
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            with CalamineWorkbook.from_path(path) as workbook:
                sheets = {
                    name: _clean_rows(_iter_sheet_rows(path, workbook, name), max_row_count)
                    for name in workbook.sheet_names
                }
        else:
            sheets = {"": _clean_rows(_iter_text_rows(path), max_row_count)}
    except (CalamineError, csv.Error, zipfile.BadZipFile) as error:
        raise RankmixError(f"{path.name} cannot be read as a table ({error}). Save it again as CSV or XLSX.") from None
    if not any(sheets.values()):
        raise RankmixError(f"{path.name} is empty. Give a table with a row for each item.")
    return {name: rows for name, rows in sheets.items() if rows}


def _check_size(path: Path) -> None:
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES:
        raise TableLimitError(path, MAX_BYTES >> 20, "MB of uncompressed data")


def _check_shape(path: Path, row_count: int, cell_count: int) -> None:
    if row_count > MAX_ROWS + 1:  # The header does not count as a row.
        raise TableLimitError(path, MAX_ROWS, "rows")
    if cell_count > MAX_CELLS:
        raise TableLimitError(path, MAX_CELLS, "cells")


def _iter_sheet_rows(path: Path, workbook: CalamineWorkbook, name: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells). A cell merged over several rows, often a patient id, is repeated in each."""
    has_merged_cells = path.suffix.lower() != ".ods"
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merged_cells)
    last_row, last_column = sheet.end or (0, 0)
    _check_shape(path, last_row + 1, (last_row + 1) * (last_column + 1))
    grid = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merged_cells else ():
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    for line_number, row in enumerate(grid, 1):
        yield line_number, [_format_cell(cell) for cell in row]


def _iter_text_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    content = path.read_bytes()
    _check_shape(
        path,
        max(content.count(b"\n"), content.count(b"\r")),
        max(content.count(separator.encode()) for separator in SEPARATORS),
    )
    # The library's scoring assumes prose, so it is disabled: only validity selects the encoding.
    match = from_bytes(content, cp_isolation=ENCODINGS, steps=1, chunk_size=1, threshold=math.inf).best()
    if match is None:
        raise csv.Error("not UTF-8, UTF-16 or Windows-1252 text")
    text = str(match)
    reader = _create_reader(text, _detect_separator(text[:SAMPLE_CHARACTERS]), strict=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num}: {error}; check its quotation marks") from None


def _detect_separator(sample: str) -> str:
    """Return the separator that splits the most rows of `sample` into an equal number of cells."""

    def score_separator(separator: str) -> tuple[int, int]:
        rows = islice(_create_reader(sample, separator, strict=False), SAMPLE_ROWS)
        cell_count_frequencies = Counter(len(row) for row in rows if len(row) > 1)
        return max(
            ((frequency, cell_count) for cell_count, frequency in cell_count_frequencies.items()), default=(0, 0)
        )

    return max(SEPARATORS, key=score_separator)


def _create_reader(text: str, separator: str, *, strict: bool) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict)


def _clean_rows(rows: Iterable[tuple[int, list[str]]], max_row_count: int | None) -> Rows:
    stripped_rows = ((line_number, _clean_cells(cells)) for line_number, cells in rows if any(cells))
    return list(islice(((line_number, cells) for line_number, cells in stripped_rows if any(cells)), max_row_count))


def _clean_cells(cells: list[str]) -> list[str]:
    stripped_cells = [cell.rstrip("\0").strip() for cell in cells]
    return [_unescape_formula(cell) if cell.startswith(("=", "'")) else cell for cell in stripped_cells]


def _unescape_formula(cell: str) -> str:
    if cell.startswith('="') and cell.endswith('"') and '"' not in cell[2:-1]:
        return cell[2:-1]  # The ="007" form preserves leading zeros in a spreadsheet.
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell) else cell


def _format_cell(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
