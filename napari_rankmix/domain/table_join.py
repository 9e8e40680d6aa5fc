"""Join tables of slides and of patients, cell by cell."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from napari_rankmix.domain.cohort import normalize_name
from napari_rankmix.domain.cohort_changes import StoredTable
from napari_rankmix.domain.identifiers import get_identifier_key, get_tcga_patient
from napari_rankmix.domain.reviews import parse_grade
from napari_rankmix.domain.tables import TEST_SPLIT, get_column_key, is_missing

Cells = dict[str, str]
"""One column's values by slide id."""
ORIGINAL_PREFIX = "original_"
"""Marks a column of an exported label table that holds the values before review."""
MAPPED_TARGET_COLUMN = "mapped_target"
"""The column in which an exported label table names its target, if that has a value map. Its labels are then class
names, and not values of the source column."""


class TableJoin:
    """The `tables` of a cohort, oldest first, joined to `slide_ids`. A column is unpacked only when it is read."""

    def __init__(self, tables: Sequence[StoredTable], slide_ids: Iterable[str]) -> None:
        self.tables = tuple(tables)
        self._slide_ids = tuple(slide_ids)
        self._cells_by_column: dict[str, Cells] = {}

    @cached_property
    def column_by_key(self) -> dict[str, str]:
        """The first spelling of each column's name, by `get_column_key`."""
        names: dict[str, str] = {}
        for table in self.tables:
            for name in table.parsed.column_names:
                names.setdefault(get_column_key(name), name)
        return names

    @cached_property
    def named_patients(self) -> Cells:
        """The patient of each slide for which a table names one, as written."""
        slide_tables = [table for table in self.tables if table.slide_ids]
        patients = merge_cells(self.read_role(table, "patient") for table in slide_tables)
        return {slide_id: patient for slide_id, patient in patients.items() if patient}

    @cached_property
    def patient_by_slide(self) -> Cells:
        """Each slide's patient in the first spelling: the tables', else its TCGA barcode, else the slide id itself."""
        spellings: dict[str, str] = {}
        patients = {}
        for slide_id in self._slide_ids:
            patient = self.named_patients.get(slide_id) or get_tcga_patient(slide_id)
            # Slides "a" and "A" without a patient are two patients.
            patients[slide_id] = spellings.setdefault(get_identifier_key(patient), patient) if patient else slide_id
        return patients

    @cached_property
    def slides_by_patient_key(self) -> dict[str, list[str]]:
        """The slide ids of each patient, by `get_identifier_key`."""
        slide_ids = defaultdict(list)
        for slide_id, patient in self.patient_by_slide.items():
            slide_ids[get_identifier_key(patient)].append(slide_id)
        return dict(slide_ids)

    def list_patient_slides(self, patient_id: str) -> list[str]:
        """Return the slides of `patient_id` in any spelling. A slide that is its own patient must match exactly."""
        return [
            slide_id
            for slide_id in self.slides_by_patient_key.get(get_identifier_key(patient_id), ())
            if slide_id == patient_id or slide_id in self.named_patients or get_tcga_patient(slide_id)
        ]

    def get_role(self, role: str) -> Cells:
        """Return the latest value of `role` for each slide that some table gives one, or a blank."""
        return merge_cells(self.read_role(table, role) for table in self.tables)

    def get_splits(self) -> Cells:
        """Return `get_role("split")`, except that a fold column takes no slide out of a split column's test split."""
        splits: Cells = {}
        test_ids: set[str] = set()
        for table in self.tables:
            cells = self.read_role(table, "split")
            if "split" in table.parsed.column_by_role:
                test_ids = {slide_id for slide_id in test_ids if slide_id not in cells}
                test_ids.update(slide_id for slide_id, split in cells.items() if split == TEST_SPLIT)
            splits |= cells
        return splits | dict.fromkeys(test_ids, TEST_SPLIT)

    def get_column(self, name: str) -> Cells:
        """Return the latest cell of the column `name`, as written, for each slide that some table gives one."""
        if (key := get_column_key(name)) not in self._cells_by_column:
            # Class names only fill the gaps that the source column leaves.
            tables = sorted(self.tables, key=lambda table: not self.get_mapped_target(table, name))
            self._cells_by_column[key] = merge_cells(self.read_column(table, name) for table in tables)
        return self._cells_by_column[key]

    def get_mapped_target(self, table: StoredTable, name: str) -> str:
        """Return the target whose class names `table` has in the column `name`; "" if it has source values."""
        marker = self._get_table_columns(table).get(get_column_key(MAPPED_TARGET_COLUMN))
        return max(table.parsed.get_column(marker)) if marker and self.has_column(table, ORIGINAL_PREFIX + name) else ""

    def get_original_grades(self) -> Cells:
        """Return `get_role("quality")` without the reviews that exported label tables contained."""
        grades: Cells = {}
        for table in self.tables:
            if column := table.parsed.column_by_role.get("quality"):
                cells = self.read_column(table, ORIGINAL_PREFIX + column)
                original_grades = {
                    slide_id: parse_grade(normalize_name(cell)) or "" for slide_id, cell in cells.items()
                }
                grades |= original_grades or self.read_role(table, "quality")
        return grades

    def read_role(self, table: StoredTable, role: str) -> Cells:
        """Return one table's values of `role`; empty if it lacks the role."""
        values = table.parsed.get_role_values(role)
        return self._join_rows(table, values, _merge_splits if role == "split" else merge_repeated_cells)

    def read_column(self, table: StoredTable, name: str) -> Cells:
        """Return one table's cells of the column `name`; empty if it lacks the column."""
        own_name = self._get_table_columns(table).get(get_column_key(name))
        return self._join_rows(table, table.parsed.get_column(own_name) if own_name else None, merge_repeated_cells)

    def has_column(self, table: StoredTable, name: str) -> bool:
        """Return whether `table` has a column with some spelling of `name`."""
        return get_column_key(name) in self._get_table_columns(table)

    def _get_table_columns(self, table: StoredTable) -> Mapping[str, str]:
        return self._columns_by_table[id(table)]

    @cached_property
    def _columns_by_table(self) -> dict[int, dict[str, str]]:
        return {id(table): {get_column_key(name): name for name in table.parsed.column_names} for table in self.tables}

    @cached_property
    def _row_slides_by_table(self) -> dict[int, list[tuple[str, int]]]:
        """The (slide id, row index) pairs of each table of patients."""
        return {
            id(table): [
                (slide_id, row_index)
                for row_index, patient in enumerate(table.parsed.get_role_values("patient") or ())
                for slide_id in self.slides_by_patient_key.get(get_identifier_key(patient), ())
            ]
            for table in self.tables
            if not table.slide_ids
        }

    def _join_rows(self, table: StoredTable, values: list[str] | None, merge: Callable[[list[str]], str]) -> Cells:
        if values is None:
            return {}
        if not table.slide_ids:
            return {slide_id: values[row_index] for slide_id, row_index in self._row_slides_by_table[id(table)]}
        if len(cells := dict(zip(table.slide_ids, values, strict=True))) == len(values):
            return cells
        values_by_slide = defaultdict(list)
        for slide_id, value in zip(table.slide_ids, values, strict=True):
            values_by_slide[slide_id].append(value)
        return {slide_id: merge(slide_values) for slide_id, slide_values in values_by_slide.items()}


def merge_cells(columns: Iterable[Cells]) -> Cells:
    """Return the union of `columns`, in which the later value wins even if it is blank."""
    merged_cells: Cells = {}
    for cells in columns:
        merged_cells |= cells
    return merged_cells


def merge_repeated_cells(cells: list[str]) -> str:
    """Return the one value that a table's rows give a slide, or "" if they give several."""
    if cells.count(cells[0]) == len(cells):
        return cells[0]
    values = [cell for cell in cells if not is_missing(cell)]
    return values[0] if len(set(map(get_identifier_key, values))) == 1 else ""


def _merge_splits(splits: list[str]) -> str:
    return TEST_SPLIT if TEST_SPLIT in splits else max(splits)
