"""Find the header of a table of slides or of patients, and the roles of its columns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.identifiers import find_patient_stems, is_file_name
from napari_rankmix.domain.tables import is_missing
from napari_rankmix.formats.sheets import Sheets, TableLimitError
from napari_rankmix.formats.splits import convert_split_file, find_test_flag_column
from napari_rankmix.formats.tables import (
    MissingColumnError,
    MissingHeaderError,
    Table,
    find_table,
    is_comment,
    normalize_column_name,
    read_limited_sheets,
)

SLIDE_COLUMN_NAMES = ("slide_id", "slide", "slide_name", "filename", "file", "image_id", "image", "wsi", "name", "id")
GENERIC_COLUMN_NAMES = ("name", "id", "image", "wsi", "file", "sample", "sampleid")
"""Normalized names under which a table of patients may have a person's name, a record number or a "yes"."""
PATIENT_COLUMN_NAMES = (
    # GDC's `case_id` is a UUID, whereas slides are named after the submitter's barcode.
    "patient_id", "patient", "case_submitter_id", "cases.submitter_id", "bcr_patient_barcode", "case_id", "case",
    "subject_id", "subject", "participant_id", "patient_identifier", "patient_barcode", "participant",
)  # fmt: skip
ROLES = {
    "id": SLIDE_COLUMN_NAMES,
    "label": ("label", "diagnosis", "class", "target", "subtype", "category", "ground_truth", "dx"),
    "patient": PATIENT_COLUMN_NAMES,
    "site": ("site", "site_id", "hospital", "centre", "center", "institution", "lab", "data_provider"),
    "quality": ("quality", "quality_grade"),
    "mpp": ("mpp", "microns_per_pixel", "um_per_px", "pixel_size"),
    "split": ("split", "set", "subset", "partition", "data_split", "train_test"),
    "fold": ("fold", "kfold", "cv_fold", "fold_id"),
}
MAX_SLIDES = 100_000


def is_generic_column(name: str) -> bool:
    """Return whether the column `name` may hold slides, but does not prove that the rows are slides."""
    return normalize_column_name(name) in GENERIC_COLUMN_NAMES


def open_study_table(path: Path, column_overrides: Mapping[str, str]) -> Table:
    """Read the table at `path` and find its columns. It has the role "id" if its rows are slides, else "patient".

    `column_overrides` maps roles in `ROLES` to column names or 1-based numbers; "0" disables a role.
    """
    return _find_study_table(path, read_limited_sheets(path, MAX_SLIDES), column_overrides)


def open_study_tables(paths: Sequence[Path], column_overrides: Mapping[str, str]) -> list[Table]:
    """Apply `open_study_table` to each of `paths`, with those of `column_overrides` that concern it.

    A column name applies to the tables that have it, and raises `RankmixError` if none has. A column number applies to
    the tables without a recognized header, or else to the first table.
    """
    if len(paths) == 1:
        return [open_study_table(paths[0], column_overrides)]
    numbers = {role: name for role, name in column_overrides.items() if name.isdecimal() and name != "0"}
    names = {role: name for role, name in column_overrides.items() if role not in numbers}
    tables = []
    applied_roles: set[str] = set()
    errors: dict[str, RankmixError] = {}
    for path in paths:
        sheets = read_limited_sheets(path, MAX_SLIDES)
        try:
            table, error_by_role = _find_with_available_columns(path, sheets, names)
        except MissingHeaderError:
            table, error_by_role = _find_with_available_columns(path, sheets, names | numbers)
            applied_roles |= numbers.keys()
        tables.append(table)
        applied_roles |= names.keys() - error_by_role.keys()
        errors |= error_by_role
    for role in sorted(errors.keys() - applied_roles):
        raise errors[role]
    if numbers.keys() - applied_roles:
        sheets = read_limited_sheets(paths[0], MAX_SLIDES)
        tables[0], _ = _find_with_available_columns(paths[0], sheets, names | numbers)
    return tables


def _find_with_available_columns(
    path: Path, sheets: Sheets, column_overrides: Mapping[str, str]
) -> tuple[Table, dict[str, RankmixError]]:
    """Return the table under those of `column_overrides` that it has a column for, and the error of each other one."""
    overrides = dict(column_overrides)
    error_by_role: dict[str, RankmixError] = {}
    while True:
        try:
            return _find_study_table(path, sheets, overrides), error_by_role
        except MissingColumnError as error:
            error_by_role |= dict.fromkeys(error.roles, error)
        except MissingHeaderError as error:
            named_roles = [role for role in ("id", "patient") if not overrides.get(role, "0").isdecimal()]
            if not named_roles:
                raise
            error_by_role[named_roles[0]] = error
        overrides = {role: name for role, name in overrides.items() if role not in error_by_role}
        if "label" in error_by_role:  # The label is another table's column, and this table's must not mix with it.
            overrides["label"] = "0"


def _find_study_table(path: Path, sheets: Sheets, column_overrides: Mapping[str, str]) -> Table:
    if split_table := convert_split_file(path, next(iter(sheets.values()))):
        if len(split_table.rows) > MAX_SLIDES:
            raise TableLimitError(path, MAX_SLIDES, "rows")
        named_roles = [role for role, name in column_overrides.items() if role != "split" and not name.isdecimal()]
        if named_roles:
            missing_name = column_overrides[named_roles[0]]
            raise MissingColumnError(f"{path.name} lists a split, and has no column {missing_name}.", named_roles)
        return replace(split_table, sheet_names=tuple(sheets))
    overrides = dict(column_overrides)
    if overrides.get("split") == "0":
        overrides.setdefault("fold", "0")
    table = _find_rows_of_slides_or_patients(path, sheets, overrides)
    # A column that was named for one role is not also parsed, and refused, as a split because of its name.
    named_indices = {table.columns.get(role) for role in overrides}
    columns = {
        role: index
        for role, index in table.columns.items()
        if role in overrides or role not in ("split", "fold") or index not in named_indices
    }
    if "split" not in overrides.keys() | columns.keys() and (flag_index := find_test_flag_column(table)) is not None:
        columns["split"] = flag_index
    return replace(table, columns=columns)


def _find_rows_of_slides_or_patients(path: Path, sheets: Sheets, overrides: Mapping[str, str]) -> Table:
    if overrides.get("id", "0") != "0":
        return _find_slide_table(path, sheets, overrides)
    patient_table: Table | None = None
    if "id" in overrides:
        if patient_table := _find_patient_table(path, sheets, overrides):
            return patient_table
        raise MissingHeaderError(f"Invalid --id-column 0: {path.name} has no patient column. Give --patient-column.")
    try:
        slide_table = _find_slide_table(path, sheets, overrides)
    except MissingHeaderError, MissingColumnError:
        if not (patient_table := _find_patient_table(path, sheets, overrides)):
            raise
    else:
        index = slide_table.columns["id"]
        if slide_table.columns.get("patient") == index:
            is_generic_name = normalize_column_name(slide_table.header[index]) in ("id", "name")
            patient_table = _find_patient_table(path, sheets, overrides) if is_generic_name else None
        elif "patient" not in slide_table.columns or is_comment(slide_table.header):
            patient_table = _find_enclosing_patient_table(path, sheets, overrides, slide_table)
        elif all(is_missing(record["id"]) for _, record in slide_table.iter_records()):
            patient_table = _find_patient_table(path, sheets, overrides)  # Anonymization empties a column of names.
        if not patient_table:
            return slide_table
    if _has_slide_names([record["patient"] for _, record in patient_table.iter_records()]):
        return replace(patient_table, columns=patient_table.columns | {"id": patient_table.columns["patient"]})
    return patient_table


def _find_slide_table(path: Path, sheets: Sheets, overrides: Mapping[str, str]) -> Table:
    try:
        return find_table(path, sheets, ROLES, overrides, max_rows=MAX_SLIDES)
    except MissingHeaderError as error:
        raise MissingHeaderError(
            f"{error} Name the columns with --id-column or --patient-column, by number if there is no header "
            "(--id-column 1 --label-column 2)."
        ) from None


def _find_patient_table(path: Path, sheets: Sheets, overrides: Mapping[str, str]) -> Table | None:
    """Return the table under a header with a patient column, without the role "id"; None if there is no such header."""
    # With the patient role disabled, its column can still be that of the slides.
    patient_overrides = {role: name for role, name in overrides.items() if (role, name) != ("patient", "0")}
    patient_roles = {"patient": PATIENT_COLUMN_NAMES} | ROLES
    try:
        return find_table(path, sheets, patient_roles, patient_overrides | {"id": "0"}, max_rows=MAX_SLIDES)
    except MissingHeaderError:
        return None


def _find_enclosing_patient_table(
    path: Path, sheets: Sheets, overrides: Mapping[str, str], slide_table: Table
) -> Table | None:
    """Return the table of patients in which the header of `slide_table` is only a comment or a data row."""
    if overrides.get("patient", "").isdecimal():
        return None
    with suppress(RankmixError):  # A title that mentions patients need not be a valid header.
        table = _find_patient_table(path, sheets, overrides)
        if table is None or is_comment(table.header):
            return None
        if is_comment(slide_table.header):
            return table if any(cells is table.header for _, cells in slide_table.rows) else None
        if (  # A data row matches a column name through a cell such as "WSI".
            len(table.columns) >= len(slide_table.columns)
            and sum(map(bool, table.header)) >= sum(map(bool, slide_table.header))
            and any(cells is slide_table.header for _, cells in table.rows)
        ):
            return table
    return None


def _has_slide_names(patient_ids: list[str]) -> bool:
    """Return whether `patient_ids` are the names of slides, as "a.svs" and "patient_004_node_1" are."""
    if 2 * sum(map(is_file_name, patient_ids)) > len(patient_ids):
        return True
    return any(
        sum(name.lower().startswith(stem) for name in names) > 1
        for stem, names in find_patient_stems(patient_ids).items()
    )
