"""Decide from the cohort whether a column with a generic name, such as `name` or `id`, holds slides."""

import re
from collections.abc import Iterable, Sequence

from napari_rankmix.domain.derived_cohort import Cohort
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.identifiers import get_identifier_key, get_tcga_patient, is_file_name, strip_feature_suffix
from napari_rankmix.domain.tables import ParsedTable, get_column_key, is_missing
from napari_rankmix.formats.label_table import is_generic_column
from napari_rankmix.pipeline.ingest.matching import NameIndex, get_short_name


class AmbiguousRowsError(RankmixError):
    """The rows of `table` may be slides or patients."""

    def __init__(self, table: ParsedTable, cause: str, finding: str = "names no known slide or file") -> None:
        column = table.column_by_role["id"]
        super().__init__(
            f"The rows of {table.name} are ambiguous: its column {column} {finding}, and {cause}. "
            f'If it holds slides, rename it to slide_id or give --id-column "{column}". If the rows are patients, '
            "remove the column or, for this table alone, give --id-column 0."
        )


def resolve_generic_columns(
    cohort: Cohort, tables: Sequence[ParsedTable], explicit_indices: set[int], file_paths: Iterable[str]
) -> dict[int, dict[str, str]]:
    """Return column overrides, by index, for those of `tables` whose slide column turns out to hold no slides.

    The user named the slide column of the tables at `explicit_indices`. `file_paths` are the slide files. Raise
    `AmbiguousRowsError` if the known slides and patients do not decide.
    """
    undecided_tables = {
        index: table
        for index, table in enumerate(tables)
        if index not in explicit_indices and _has_generic_slide_column(table)
    }
    if not undecided_tables:
        return {}
    slide_tables = [
        table for index, table in enumerate(tables) if table.row_kind == "slide" and index not in undecided_tables
    ]
    known_names = [*cohort.all_slides, *file_paths]
    if not known_names and not slide_tables:
        slide_tables = _select_first_slide_tables(list(undecided_tables.values()))
        undecided_tables = {index: table for index, table in undecided_tables.items() if table not in slide_tables}
    known_names += _collect_values(slide_tables, "id")
    name_index, overrides_by_index = NameIndex(known_names), {}
    for index, table in list(undecided_tables.items()):
        if column := _find_slide_column(table, name_index):
            _reject_row_numbers(cohort, table, slide_tables)
            slide_tables.append(undecided_tables.pop(index))
            if column != table.column_by_role["id"]:
                overrides_by_index[index] = {"id": column}
    patient_keys = _get_keys([*cohort.patient_by_slide.values(), *_collect_values(slide_tables, "patient")])
    patient_keys |= _get_keys(filter(None, map(get_tcga_patient, known_names)))
    implied_keys = _get_keys(map(get_short_name, known_names))
    slide_tables += [table.parsed for table in cohort.tables.tables if table.slide_ids]
    for index, table in undecided_tables.items():
        if column := _find_patient_column(table, slide_tables, patient_keys, implied_keys):
            overrides_by_index[index] = {"id": "0", "patient": column}
    return overrides_by_index


def _has_generic_slide_column(table: ParsedTable) -> bool:
    column = table.column_by_role.get("id")
    return bool(column and is_generic_column(column) and not any(map(is_file_name, table.get_column(column))))


def _select_first_slide_tables(tables: Sequence[ParsedTable]) -> list[ParsedTable]:
    """With no slide to compare them with, `tables` list slides, unless their own cells suggest otherwise."""
    slide_tables = [table for table in tables if not _has_person_names(table)]
    if not slide_tables:
        raise AmbiguousRowsError(tables[0], "its values look like people's names")
    for table in slide_tables:
        for other_table in slide_tables:
            if (
                _get_header(table) != _get_header(other_table)
                and _collect_keys(table, "id").isdisjoint(_collect_keys(other_table, "id"))
                and _collect_keys(table, "patient") & _collect_keys(other_table, "patient")
            ):
                raise AmbiguousRowsError(table, f"{other_table.name} has other values for the same patients")
    return slide_tables


def _reject_row_numbers(cohort: Cohort, table: ParsedTable, slide_tables: Sequence[ParsedTable]) -> None:
    """Raise if the ids of `table` seem to number its known patients, and so match numbered slides by coincidence."""
    patient_by_name = dict(cohort.tables.named_patients)
    for other_table in slide_tables:
        patient_by_name |= _get_patients_by_name(other_table)
    patients = _get_patients_by_name(table)
    shared_names = patients.keys() & patient_by_name.keys()
    moved_count = sum(
        get_identifier_key(patients[name]) != get_identifier_key(patient_by_name[name]) for name in shared_names
    )
    keys = _get_keys(patients.values())
    if (
        all(name.isdecimal() for name in patients)
        and len(keys) == len(patients)
        and 2 * moved_count > len(shared_names)
        and 2 * len(keys & _get_keys(patient_by_name.values())) > len(keys)
    ):
        raise AmbiguousRowsError(
            table, f"as slides, {moved_count} would move to other patients", "may only number the rows"
        )


def _get_patients_by_name(table: ParsedTable) -> dict[str, str]:
    pairs = zip(table.get_role_values("id") or (), table.get_role_values("patient") or (), strict=False)
    return {get_short_name(name): patient for name, patient in pairs if patient}


def _find_slide_column(table: ParsedTable, name_index: NameIndex) -> str | None:
    """Return the first generic column that names a known slide or file, starting with that of the role "id"."""
    for column in _list_generic_columns(table):
        if any(name_index.find_matches(strip_feature_suffix(cell)) for cell in table.get_column(column) if cell):
            return column
    return None


def _find_patient_column(
    table: ParsedTable, slide_tables: Sequence[ParsedTable], patient_keys: set[str], implied_keys: set[str]
) -> str | None:
    """Return the column of patients of a `table` that names no known slide; None if its rows are new slides.

    `patient_keys` are the cohort's patients, and `implied_keys` those that the names of slides and files may denote.
    """
    if any(_get_header(table) == _get_header(other_table) for other_table in slide_tables):
        return None
    patient_column = table.column_by_role.get("patient")
    known_keys = patient_keys | implied_keys if patient_column else patient_keys
    for column in [patient_column] if patient_column else _list_generic_columns(table):
        keys = _get_keys(table.get_column(column))
        if not (match_count := len(keys & known_keys)):
            continue
        if 2 * match_count <= min(len(keys), len(patient_keys or implied_keys)):
            raise AmbiguousRowsError(table, f"only {match_count} of the {len(keys)} values of {column} are patients")
        pairs = zip(table.get_column(column), table.get_column(table.column_by_role["id"]), strict=True)
        if len({tuple(map(get_identifier_key, pair)) for pair in pairs if not is_missing(pair[0])}) > len(keys):
            raise AmbiguousRowsError(table, "a known patient has several values in it")
        return column
    if _has_person_names(table):
        raise AmbiguousRowsError(table, "its values look like people's names")
    slide_column_keys = {get_column_key(other_table.column_by_role["id"]) for other_table in slide_tables}
    if (patient_column or slide_tables) and get_column_key(table.column_by_role["id"]) not in slide_column_keys:
        raise AmbiguousRowsError(table, "its rows name no known patient")
    return None


def _list_generic_columns(table: ParsedTable) -> list[str]:
    role_columns = set(table.column_by_role.values())
    other_columns = (name for name in table.column_names if is_generic_column(name) and name not in role_columns)
    return [table.column_by_role["id"], *other_columns]


def _has_person_names(table: ParsedTable) -> bool:
    """Return whether most ids are several words without a digit or an underscore."""
    names = table.get_role_values("id") or ()
    return 2 * sum(" " in name and not re.search(r"[\d_/]", name) for name in names) > len(names)


def _get_header(table: ParsedTable) -> set[str]:
    return set(map(get_column_key, table.column_names))


def _collect_values(tables: Iterable[ParsedTable], role: str) -> list[str]:
    return [value for table in tables for value in table.get_role_values(role) or ()]


def _collect_keys(table: ParsedTable, role: str) -> set[str]:
    return _get_keys(table.get_role_values(role) or ())


def _get_keys(values: Iterable[str]) -> set[str]:
    return {get_identifier_key(value) for value in values if not is_missing(value)}
