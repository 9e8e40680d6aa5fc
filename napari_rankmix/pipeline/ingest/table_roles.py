"""Read the tables of one `init`, and decide which of their columns continue the project's roles."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from napari_rankmix.analysis.target_labels import get_label_column
from napari_rankmix.domain.cohort_changes import StoredTable
from napari_rankmix.domain.derived_cohort import Cohort
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.identifiers import get_identifier_key, get_tcga_patient
from napari_rankmix.domain.table_join import ORIGINAL_PREFIX
from napari_rankmix.domain.tables import ParsedTable, TableNote, get_column_key, is_missing
from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.formats.study_table import parse_table, parse_tables
from napari_rankmix.formats.tables import MissingColumnError, MissingHeaderError
from napari_rankmix.pipeline.ingest.matching import get_short_name
from napari_rankmix.pipeline.ingest.row_kinds import resolve_generic_columns
from napari_rankmix.pipeline.ingest.validation import Problem
from napari_rankmix.project.project import Project

ColumnOverrides = Mapping[str, str] | Sequence[Mapping[str, str]]
"""Column names or 1-based numbers by role: for whichever tables have them, or one mapping for each table."""


def read_tables(
    project: Project,
    paths: Sequence[Path],
    columns: ColumnOverrides,
    patient_pattern: str | None,
    file_paths: Collection[str],
) -> tuple[list[StoredTable], list[Problem]]:
    """Return the tables at `paths`, not yet joined to slides, and the notes on how they were read.

    `project` is seen for `label`. A column that the user named for a role keeps that role in later tables.
    `file_paths` are the slide files, whose names reveal a column of slides that holds something else.
    """
    if not paths:
        return [], []
    named_columns = _get_named_columns(project.cohort)
    if isinstance(columns, Mapping):
        tables, overrides = (
            _parse_with_known_keys(paths, columns, named_columns, patient_pattern),
            [columns] * len(paths),
        )
    elif len(overrides := list(columns)) == len(paths):
        tables = [
            _parse_with_known_keys([path], table_overrides, named_columns, patient_pattern)[0]
            for path, table_overrides in zip(paths, overrides, strict=True)
        ]
    else:
        raise RankmixError(f"Invalid columns: {len(overrides)} mappings for {len(paths)} tables. Give one for each.")
    stored_tables: list[StoredTable] = []
    table_options: list[dict[str, str]] = []
    explicit_indices = set()
    slide_names = {*project.cohort.all_slides, *map(get_short_name, file_paths)}
    for index, (path, table, table_overrides) in enumerate(zip(paths, tables, overrides, strict=True)):
        applied_overrides = _select_applied_overrides(table, table_overrides)
        keys = set(map(get_column_key, table.column_names))
        inherited_overrides = {
            role: name
            for role, name in named_columns.items()
            if role not in table_overrides and get_column_key(name) in keys and not name.isdecimal()
        }
        if inherited_overrides.keys() - _select_applied_overrides(table, inherited_overrides).keys():
            table = parse_table(path, applied_overrides | inherited_overrides, patient_pattern=patient_pattern)
        explicit_roles = (applied_overrides | inherited_overrides).keys() & table.column_by_role.keys()
        other_names = (other.get_role_values("id") or () for other in tables if other.name != table.name)
        if _lists_tcga_patients(table, slide_names.union(*other_names)):
            patient_overrides = {"id": "0", "patient": applied_overrides.get("id", table.column_by_role["id"])}
            table = parse_table(path, applied_overrides | inherited_overrides | patient_overrides)
            explicit_roles -= {"id", "patient"}
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        stored_tables.append(StoredTable(table, digest=digest, explicit_roles=tuple(sorted(explicit_roles))))
        table_options.append(applied_overrides | inherited_overrides)
        if "id" in applied_overrides:
            explicit_indices.add(index)
    parsed_tables = [table.parsed for table in stored_tables]
    for index, role_overrides in resolve_generic_columns(
        project.cohort, parsed_tables, explicit_indices, file_paths
    ).items():
        stored_tables[index] = _reparse_table(
            paths[index], stored_tables[index], table_options[index] | role_overrides, patient_pattern
        )
    problems = [
        Problem(what=note.what, items=note.items, remedy=note.remedy)
        for table in stored_tables
        for note in table.parsed.notes
    ]
    return _select_label_columns(project, stored_tables, problems), problems


def _parse_with_known_keys(
    paths: Sequence[Path], overrides: Mapping[str, str], named_columns: Mapping[str, str], patient_pattern: str | None
) -> list[ParsedTable]:
    """Apply `parse_tables`. If a header is not found, look for the slide and patient columns of `named_columns`."""
    try:
        return parse_tables(paths, overrides, patient_pattern=patient_pattern)
    except MissingHeaderError:
        for roles in (("id", "patient"), ("id",), ("patient",)):
            if all(role not in overrides and not named_columns.get(role, "0").isdecimal() for role in roles):
                with suppress(MissingHeaderError, MissingColumnError):
                    key_columns = {role: named_columns[role] for role in roles}
                    return parse_tables(paths, {**overrides, **key_columns}, patient_pattern=patient_pattern)
        raise


def _reparse_table(
    path: Path, table: StoredTable, overrides: Mapping[str, str], patient_pattern: str | None
) -> StoredTable:
    """Return `table` under `overrides`, which replace its slide column, with a note that says so."""
    is_patient_table = overrides["id"] == "0"
    parsed = parse_table(path, overrides, patient_pattern=None if is_patient_table else patient_pattern)
    reading = "a table of patients" if is_patient_table else f"a table of the slides in {overrides['id']}"
    what = f"{parsed.name} was read as {reading}, since this column names no known slide"
    note = TableNote(what, (table.parsed.column_by_role["id"],), "If it holds slides, give --id-column.")
    return structs.replace(
        table,
        parsed=replace(parsed, notes=(note, *parsed.notes)),
        explicit_roles=tuple(role for role in table.explicit_roles if role != "id"),
    )


def _lists_tcga_patients(table: ParsedTable, slide_names: set[str]) -> bool:
    """Return whether the slide names of `table` are really the patient barcodes of longer `slide_names`."""
    names = set(table.get_role_values("id") or ())
    if not names or not all(get_tcga_patient(name) == name for name in names) or not names.isdisjoint(slide_names):
        return False
    return not {name.upper() for name in names}.isdisjoint(
        (get_tcga_patient(name) or "").upper() for name in slide_names
    )


def _get_named_columns(cohort: Cohort) -> dict[str, str]:
    """Return the column that the user last named for each role."""
    columns: dict[str, str] = {}
    for change in cohort.changes:
        for table in change.tables:
            columns |= {role: table.parsed.column_by_role[role] for role in table.explicit_roles}
        if (settings := change.targets.get(LABEL_TARGET)) and settings.column:
            columns["label"] = settings.column
    return columns


def _select_applied_overrides(table: ParsedTable, overrides: Mapping[str, str]) -> dict[str, str]:
    """Return those of `overrides` that agree with the roles of `table`."""
    return {
        role: name
        for role, name in overrides.items()
        if (name == "0" and role not in table.column_by_role)
        or (name.isdecimal() and role in table.column_by_role)
        or get_column_key(name) == get_column_key(table.column_by_role.get(role, ""))
    }


def _select_label_columns(project: Project, tables: list[StoredTable], problems: list[Problem]) -> list[StoredTable]:
    """Return `tables` without the label role where a column such as "subtype" holds another outcome than the label."""
    label_column = get_label_column(project.cohort)
    class_keys = {get_identifier_key(cell) for cell in project.target_labels.cells.values() if not is_missing(cell)}
    # Format 1 did not store the name of the label column.
    is_name_unknown = not any(
        table.digest and "label" in table.parsed.column_by_role for table in project.cohort.tables.tables
    )

    def get_priority(index: int) -> tuple[bool, bool, bool]:
        table = tables[index]
        key = get_column_key(table.parsed.column_by_role["label"])
        return "label" not in table.explicit_roles, key != LABEL_TARGET, table.parsed.row_kind != "slide"

    selected_tables, has_explicit_column = list(tables), False
    labelled_indices = (index for index, table in enumerate(tables) if "label" in table.parsed.column_by_role)
    for index in sorted(labelled_indices, key=get_priority):
        parsed, is_explicit = tables[index].parsed, "label" in tables[index].explicit_roles
        column = parsed.column_by_role["label"]
        keys = {get_identifier_key(cell) for cell in set(parsed.get_role_values("label") or ()) if not is_missing(cell)}
        is_other_export = get_column_key(column) != LABEL_TARGET and ORIGINAL_PREFIX + column in parsed.column_names
        is_same_outcome = (
            not label_column
            or get_column_key(column) == LABEL_TARGET
            or (parsed.row_kind == "slide" and (is_name_unknown or not keys.isdisjoint(class_keys)))
        )
        if (
            is_explicit
            or get_column_key(column) == get_column_key(label_column)
            or (is_same_outcome and not has_explicit_column and not is_other_export)
        ):
            label_column, is_name_unknown = column, False
            has_explicit_column |= is_explicit
            class_keys |= keys
            continue
        selected_tables[index] = structs.replace(tables[index], parsed=_drop_label_role(parsed))
        if not is_other_export:
            what = f"Kept as a separate target, since the labels come from {label_column}"
            problems.append(Problem(what=what, items=(column,), remedy="To replace them, give --label-column."))
    return selected_tables


def _drop_label_role(table: ParsedTable) -> ParsedTable:
    return replace(
        table,
        column_by_role={role: name for role, name in table.column_by_role.items() if role != "label"},
        packed_roles={role: cells for role, cells in table.packed_roles.items() if role != "label"},
    )
