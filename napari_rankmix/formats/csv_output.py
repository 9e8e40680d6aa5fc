"""Write CSV files whose cells a spreadsheet never evaluates as formulas."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from napari_rankmix.domain.atomic import atomic_output_path

FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a CSV file atomically, applying `escape_formula` to every cell. `read_sheets` reverses the escaping."""
    write_escaped_table(path, header, (map(escape_formula, row) for row in rows))


def write_escaped_table(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a CSV file atomically from `rows` whose text cells the caller has passed through `escape_formula`.

    This avoids a function call per cell in tables with millions of mostly numeric rows.
    """
    with atomic_output_path(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, header))
        writer.writerows(rows)


def escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Return any other `cell` unchanged."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA_PATTERN.match(cell) else cell
