"""Parse a table of slides or of patients into a `ParsedTable`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from napari_rankmix.domain.cohort import normalize_name
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.identifiers import (
    find_patient_stems,
    get_identifier_key,
    strip_feature_suffix,
    strip_file_suffix,
)
from napari_rankmix.domain.reviews import parse_grade
from napari_rankmix.domain.tables import (
    TEST_SPLIT,
    ParsedTable,
    TableNote,
    clean_value,
    get_column_key,
    is_missing,
    pack_cells,
)
from napari_rankmix.formats.label_table import open_study_tables
from napari_rankmix.formats.splits import list_flag_columns, parse_split_column
from napari_rankmix.formats.tables import Table

SUMMARY_ROW_PATTERN = re.compile(r"(grand )?totals?:?|sum|\W+", re.IGNORECASE)
MAX_COLUMNS = 25_000
Columns = dict[str, list[str]]
"""Cells by column name or by role, one per row."""


def parse_table(
    path: Path, column_overrides: Mapping[str, str] | None = None, *, patient_pattern: str | None = None
) -> ParsedTable:
    """Parse the table at `path`, or raise `RankmixError` if it is invalid, ambiguous or has no rows.

    `column_overrides` maps roles to column names or 1-based numbers; "0" disables a role. `patient_pattern` is a
    regular expression, applied to each slide name without regard to case: its first group, or else its whole match, is
    the patient of a row that names none.
    """
    return parse_tables([path], column_overrides, patient_pattern=patient_pattern)[0]


def parse_tables(
    paths: Sequence[Path], column_overrides: Mapping[str, str] | None = None, *, patient_pattern: str | None = None
) -> list[ParsedTable]:
    """Apply `parse_table` to each of `paths`. `open_study_tables` specifies which overrides apply to which table."""
    overrides = column_overrides or {}
    is_one_per_slide = overrides.get("patient") == "0"
    tables = open_study_tables(paths, overrides)
    if (is_one_per_slide or patient_pattern is not None) and not any("id" in table.columns for table in tables):
        # Both options derive patients from slides, so the only identifiers are those of slides.
        tables = [replace(table, columns=table.columns | {"id": table.columns["patient"]}) for table in tables]
    return [_parse_opened_table(table, patient_pattern, is_one_per_slide=is_one_per_slide) for table in tables]


def _parse_opened_table(table: Table, patient_pattern: str | None, *, is_one_per_slide: bool) -> ParsedTable:
    if is_shared_column := _has_slides_as_patients(table):
        table = replace(table, columns={role: index for role, index in table.columns.items() if role != "patient"})
    notes = table.list_sheet_notes()
    table = _merge_redcap_rows(table)
    table = replace(table, rows=_select_rows(table, notes))
    if not table.rows:
        raise RankmixError(f"{table.name} holds no slides or patients. Check the path.")
    line_numbers = [line_number for line_number, _ in table.rows]
    columns, column_by_role = _build_columns(table)
    roles = _normalize_roles(table, {role: columns[name] for role, name in column_by_role.items()}, notes)
    roles |= _parse_splits(table.name, columns, column_by_role, line_numbers)
    if "split" not in roles:
        flag_names = tuple(table.header[index] for index in list_flag_columns(table))
        what = f"Columns of {table.name} that may mark a split, and were not read as one"
        notes.append(TableNote(what, flag_names, "To use one, name it with --split-column."))
    if "id" not in roles:
        line_numbers = _merge_patient_rows(table.name, line_numbers, columns, roles, notes)
    elif patient_pattern is not None:
        roles["patient"] = _apply_patient_pattern(table.name, patient_pattern, roles, notes)
    return ParsedTable(
        name=table.name,
        row_kind="slide" if "id" in roles else "patient",
        line_numbers=tuple(line_numbers),
        packed_columns={name: pack_cells(cells) for name, cells in columns.items()},
        column_by_role=column_by_role,
        packed_roles={role: pack_cells(values) for role, values in roles.items()},
        patient_rule="one_per_slide" if is_one_per_slide else "shared_column" if is_shared_column else "default",
        notes=tuple(note for note in notes if note.items),
    )


def _has_slides_as_patients(table: Table) -> bool:
    """Return whether the patient column is the slide column, or a copy of one whose ids contain their patients."""
    if not {"id", "patient"} <= table.columns.keys():
        return False
    if table.columns["id"] == table.columns["patient"]:
        return True
    return all(
        strip_file_suffix(record["id"]) == strip_file_suffix(record["patient"]) for _, record in table.iter_records()
    ) and bool(find_patient_stems(record["id"] for _, record in table.iter_records()))


def _merge_redcap_rows(table: Table) -> Table:
    """Fill the blanks of each slide's row from its record's rows without a slide, where these give one value.

    REDCap exports a repeating instrument as rows of their own, in which the other instruments' fields are blank.
    """
    if "redcap_repeat_instrument" not in table.header or not {"id", "patient"} <= table.columns.keys():
        return table
    records = [record for _, record in table.iter_records()]
    cells_by_patient: dict[str, list[list[str]]] = defaultdict(list)
    for (_, cells), record in zip(table.rows, records, strict=True):
        if record["patient"] and not record["id"]:
            cells_by_patient[record["patient"]].append(cells)
    merged_patients, rows = {record["patient"] for record in records if record["id"]}, []
    for (line_number, cells), record in zip(table.rows, records, strict=True):
        if record["id"]:
            columns = zip_longest(cells, *cells_by_patient[record["patient"]], fillvalue="")
            rows.append((line_number, [column[0] or _merge_cells(list(column)) or "" for column in columns]))
        elif not record["patient"] or record["patient"] not in merged_patients:
            rows.append((line_number, cells))
    return replace(table, rows=rows)


def _select_rows(table: Table, notes: list[TableNote]) -> list[tuple[int, list[str]]]:
    """Return the rows that name a slide or, in a table of patients, a patient."""
    key_role, noun = ("id", "slide") if "id" in table.columns else ("patient", "patient")
    records = [record for _, record in table.iter_records()]
    # Camelyon17 lists each patient's archive, with a stage of another vocabulary, among the slides.
    has_other_rows = not all(record[key_role].lower().endswith(".zip") for record in records)
    rows, unnamed_lines, archive_names = [], [], []
    for row, record in zip(table.rows, records, strict=True):
        name = record[key_role]
        if name and not record.get("label") and SUMMARY_ROW_PATTERN.fullmatch(name):
            continue
        if _is_missing_identifier(name):
            unnamed_lines.append(f"line {row[0]}")
        elif has_other_rows and name.lower().endswith(".zip"):
            archive_names.append(name)
        else:
            rows.append(row)
    notes += [
        TableNote(f"No {noun} is named in {table.name}", tuple(unnamed_lines), "Fill it in to use the row."),
        TableNote(f"Rows of {table.name} that name an archive and not a slide, left out", tuple(archive_names)),
    ]
    return rows


def _build_columns(table: Table) -> tuple[Columns, dict[str, str]]:
    """Return the cells by unique column name, and each role's column name. Empty unnamed columns are dropped."""
    column_count = max(len(table.header), *(len(cells) for _, cells in table.rows))
    if column_count > MAX_COLUMNS:
        raise RankmixError(
            f"{table.name} has {column_count:,} columns, over the limit of {MAX_COLUMNS:,}. Remove those not needed."
        )
    for role, index in table.columns.items():
        if index >= column_count:
            raise RankmixError(
                f"Invalid --{role}-column {index + 1}: {table.name} has {column_count} columns. Give a lower number."
            )
    header = table.header + [""] * (column_count - len(table.header))
    columns: Columns = {}
    name_by_index: dict[int, str] = {}
    key_counts: Counter[str] = Counter()
    for index, (title, *cells) in enumerate(zip_longest(header, *(cells for _, cells in table.rows), fillvalue="")):
        if not title and not any(cells) and index not in table.columns.values():
            continue
        name = " ".join(title.split()) or f"column_{index + 1}"
        while key_counts[key := get_column_key(name)]:
            key_counts[key] += 1
            name = f"{name} ({key_counts[key]})"
        key_counts[key] += 1
        columns[name], name_by_index[index] = cells, name
    return columns, {role: name_by_index[index] for role, index in table.columns.items()}


def _normalize_roles(table: Table, cells_by_role: Columns, notes: list[TableNote]) -> Columns:
    """Return the values of all roles but "split" and "fold", as `ParsedTable.get_role_values` specifies them."""
    line_numbers = [line_number for line_number, _ in table.rows]
    roles: Columns = {}
    if "id" in cells_by_role:
        roles["id"] = [strip_feature_suffix(name) for name in cells_by_role["id"]]
    if "label" in cells_by_role:
        roles["label"] = [clean_value(cell) for cell in cells_by_role["label"]]
    for role in ("patient", "site"):
        if role in cells_by_role:
            counts = Counter(cells_by_role[role])
            missing_counts = {cell: count for cell, count in counts.items() if cell and _is_missing_identifier(cell)}
            roles[role] = ["" if cell in missing_counts else cell for cell in cells_by_role[role]]
            items = tuple(f"{cell} ({count})" for cell, count in missing_counts.items())
            notes.append(TableNote(f"Read as a missing {role} in {table.name}", items))
    if "quality" in cells_by_role:
        cells = cells_by_role["quality"]
        roles["quality"] = [parse_grade(normalize_name(cell)) or "" for cell in cells]
        invalid_grades = tuple(
            f"{cell!r} on line {line_number}"
            for line_number, cell, grade in zip(line_numbers, cells, roles["quality"], strict=True)
            if not grade and not is_missing(cell)
        )
        remedy = "Use 1, 2, 3, good, medium, poor or unusable."
        notes.append(TableNote(f"Quality grades of {table.name} that were left out", invalid_grades, remedy))
    if "mpp" in cells_by_role:
        roles["mpp"] = [
            "" if _is_missing_identifier(cell) else repr(table.parse_number(line_number, "mpp", cell))
            for line_number, cell in zip(line_numbers, cells_by_role["mpp"], strict=True)
        ]
    return roles


def _parse_splits(
    table_name: str, columns: Columns, column_by_role: Mapping[str, str], line_numbers: list[int]
) -> Columns:
    """Return the roles "split" and "fold". The column of either can give both, and a test row has no fold."""
    parsed_columns = {
        role: parse_split_column(table_name, name, columns[name], line_numbers)
        for role in ("split", "fold")
        if (name := column_by_role.get(role))
    }
    if not parsed_columns:
        return {}
    splits = [
        TEST_SPLIT if TEST_SPLIT in values else next(filter(None, values), "")
        for values in zip(*(splits for splits, _ in parsed_columns.values()), strict=True)
    ]
    folds = next((folds for _, folds in reversed(parsed_columns.values()) if any(folds)), None)
    if folds is None:
        return {"split": splits}
    folds = ["" if split == TEST_SPLIT else fold for split, fold in zip(splits, folds, strict=True)]
    return {"split": splits, "fold": folds}


def _apply_patient_pattern(table_name: str, pattern: str, roles: Columns, notes: list[TableNote]) -> list[str]:
    """Return the patient of each row: the one that it names, or else the match of `pattern` in its slide name."""
    try:
        expression = re.compile(pattern, re.IGNORECASE)
    except re.error as error:
        raise RankmixError(f"Invalid patient_pattern={pattern!r}: {error}. Give a regular expression.") from None
    patients = [
        patient or ((match[min(expression.groups, 1)] or "") if (match := expression.search(name)) else "")
        for name, patient in zip_longest(roles["id"], roles.get("patient", ()), fillvalue="")
    ]
    if not any(patients):
        raise RankmixError(
            f"Invalid patient_pattern={pattern!r}: it matches no slide of {table_name}, such as {roles['id'][0]}."
        )
    unmatched_names = tuple(name for name, patient in zip(roles["id"], patients, strict=True) if not patient)
    notes.append(TableNote("Slides that --patient-pattern does not match", unmatched_names))
    return patients


def _merge_patient_rows(
    table_name: str, line_numbers: list[int], columns: Columns, roles: Columns, notes: list[TableNote]
) -> list[int]:
    """Merge each patient's rows in `columns` and `roles`, in place, and return the line of each merged row.

    A value takes precedence over a missing one. Different values give an empty cell, except that "test" is kept.
    """
    indices_by_patient: dict[str, list[int]] = defaultdict(list)
    for index, patient in enumerate(roles["patient"]):
        indices_by_patient[get_identifier_key(patient)].append(index)
    groups = list(indices_by_patient.values())
    if len(groups) == len(line_numbers):
        return line_numbers
    conflicts = []
    for name, cells in columns.items():
        merged_cells = [_merge_cells([cells[index] for index in group]) for group in groups]
        columns[name] = [cell or "" for cell in merged_cells]
        if conflict_count := merged_cells.count(None):
            conflicts.append(f"{name} ({conflict_count})")
    for role, values in roles.items():
        grouped_values = ([values[index] for index in group] for group in groups)
        roles[role] = [
            TEST_SPLIT if role == "split" and TEST_SPLIT in group else _merge_cells(group) or ""
            for group in grouped_values
        ]
    what = f"Columns of {table_name} in which a patient's rows disagree, left empty for that many patients"
    remedy = "To use them, keep one row per patient or, if the rows are slides, give --id-column."
    notes.append(TableNote(what, tuple(conflicts), remedy))
    return [line_numbers[group[0]] for group in groups]


def _merge_cells(cells: list[str]) -> str | None:
    """Return the one value among `cells`, or a spelling of "missing" if there is none; None if there are several."""
    if cells.count(cells[0]) == len(cells):
        return cells[0]
    cell_by_key = {get_identifier_key(cell): cell for cell in reversed(cells) if not is_missing(cell)}
    return None if len(cell_by_key) > 1 else next(iter(cell_by_key.values()), max(cells))


def _is_missing_identifier(text: str) -> bool:
    """Return whether `text` is missing in a column where "None" cannot be a grade."""
    return is_missing(text) or text.casefold() == "none"
