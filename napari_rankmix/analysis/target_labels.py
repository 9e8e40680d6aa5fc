"""Derive a target's classes, and each slide's label and fold for it, from a cohort."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from napari_rankmix.analysis.folds import MAX_FOLDS, assign_slide_folds
from napari_rankmix.domain.cohort import TEST_FOLD, Slide, normalize_name
from napari_rankmix.domain.cohort_changes import StoredFold, StoredTable, TargetSettings
from napari_rankmix.domain.derived_cohort import Cohort
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.identifiers import find_negative_class, get_identifier_key
from napari_rankmix.domain.reviews import ARTEFACT, CANNOT_TELL, UNUSABLE
from napari_rankmix.domain.table_join import ORIGINAL_PREFIX, Cells, merge_cells
from napari_rankmix.domain.tables import get_column_key, resolve_column
from napari_rankmix.domain.targets import LABEL_TARGET, MAX_CLASSES, QUALITY_CLASSES, QUALITY_TARGET, Target

QUALITY_LABEL_BY_GRADE = {"1": "usable", "2": "usable", "3": "poor", UNUSABLE: "poor"}
"""The classes under the default `TrainRecipe.poor_from`."""
MIN_CLASS_SIZE = 2
"""The patients that a class needs for every fold's training slides to have one."""


@dataclass(frozen=True, eq=False)
class TargetLabels:
    """A cohort seen for one target. Mappings are by slide id, and lack the withdrawn slides."""

    cohort: Cohort
    target: Target
    cells: Cells
    """The tables' values, as written."""
    labels: Cells
    """A class, a rare class, or "" if the value is missing."""
    original_labels: Cells

    @cached_property
    def folds(self) -> dict[str, int]:
        """Each slide's fold, or `TEST_FOLD`."""
        return self.assign_folds(self.labels)

    @cached_property
    def slides(self) -> dict[str, Slide]:
        """The slides with their labels and folds."""
        return {
            slide.slide_id: replace(
                slide,
                fold=self.folds[slide.slide_id],
                label=self.labels[slide.slide_id],
                original_label=self.original_labels[slide.slide_id],
            )
            for slide in self.cohort.active_slides
        }

    def assign_folds(self, labels: Mapping[str, str]) -> dict[str, int]:
        """Return each slide's fold. Patients without a given or stored one are stratified by `labels`."""
        classes = set(self.target.classes)
        return assign_slide_folds(
            self.cohort.active_slides,
            {slide_id: label for slide_id, label in labels.items() if label in classes},
            self.cohort.given_folds,
            self.cohort.stored_folds.get(self.target.name, {}),
        )

    def can_store_folds(self, labels: Mapping[str, str]) -> bool:
        """Return whether the target has stored folds, or `labels` allow training and so stratify the first ones."""
        if self.target.name in self.cohort.stored_folds:
            return True
        sizes = count_training_patients(self.cohort, labels)
        return sum(sizes[name] >= MIN_CLASS_SIZE for name in self.target.classes) >= 2

    def list_unstored_folds(self, folds: Mapping[str, int]) -> dict[str, StoredFold]:
        """Return those of `folds` that differ from the stored ones. The test split is not stored."""
        stored_folds = self.cohort.stored_folds.get(self.target.name, {})
        return {
            slide_id: stored_fold
            for slide_id, fold in folds.items()
            if fold != TEST_FOLD
            and (stored_fold := StoredFold(self.cohort.patient_by_slide[slide_id], fold)) != stored_folds.get(slide_id)
        }


def list_target_names(cohort: Cohort) -> list[str]:
    """Return `label` if it has a column or classes, then the targets that were configured or trained."""
    label_settings = cohort.target_settings.get(LABEL_TARGET, TargetSettings())
    has_label = get_label_column(cohort) or label_settings.classes
    names = dict.fromkeys([*cohort.target_settings, *cohort.stored_folds])
    return [LABEL_TARGET] * bool(has_label) + [name for name in names if name not in (LABEL_TARGET, QUALITY_TARGET)]


def get_default_target_name(cohort: Cohort) -> str:
    """Return the target of a command that names none: `label`, else the only configured one, else the only trained one.

    If there is none, the result is `label`, which then has no classes.
    """
    names = list_target_names(cohort)
    if LABEL_TARGET in names:
        return LABEL_TARGET
    names = [name for name in names if name in cohort.target_settings] or names
    return names[0] if len(names) == 1 else LABEL_TARGET


def find_target_name(cohort: Cohort, name: str) -> str | None:
    """Return the target that `name` denotes, in any spelling: a target's name or a column's; None if it is neither."""
    key = get_column_key(name)
    for target_name in (LABEL_TARGET, QUALITY_TARGET, *cohort.target_settings, *cohort.stored_folds):
        if get_column_key(target_name) == key:
            return target_name
    return LABEL_TARGET if name and key == get_column_key(get_label_column(cohort)) else cohort.find_column(name)


def get_label_column(cohort: Cohort) -> str:
    """Return the name of the column that last supplied the target `label`, exported tables aside; "" if none did."""
    column = ""
    for change in cohort.changes:
        for table in change.tables:
            name = table.parsed.column_by_role.get("label")
            if name and not (column and cohort.tables.has_column(table, ORIGINAL_PREFIX + name)):
                column = name
        if settings := change.targets.get(LABEL_TARGET):
            column = settings.column or column
    return column


def derive_target_labels(cohort: Cohort, name: str) -> TargetLabels:
    """Return the classes and labels of the target `name`, which is a result of `find_target_name`."""
    if name == QUALITY_TARGET:
        target = Target(name, name, negative=QUALITY_CLASSES.negative, classes=QUALITY_CLASSES.names)
        grades = {slide.slide_id: slide.quality for slide in cohort.active_slides}
        labels = {slide_id: QUALITY_LABEL_BY_GRADE.get(grade, "") for slide_id, grade in grades.items()}
        original_labels = {
            slide.slide_id: QUALITY_LABEL_BY_GRADE.get(slide.original_quality, "") for slide in cohort.active_slides
        }
        return TargetLabels(cohort, target, grades, labels, original_labels)
    settings = cohort.target_settings.get(name, TargetSettings())
    column = get_label_column(cohort) if name == LABEL_TARGET else cohort.find_column(settings.column or name) or ""
    sources = _list_label_sources(cohort) if name == LABEL_TARGET else _list_column_sources(cohort, name, column)
    value_map = settings.value_map or {}
    mapped_keys = set(map(get_identifier_key, value_map))
    defined_classes = [value for value in settings.classes or () if get_identifier_key(value) not in mapped_keys]
    label_by_cell = _map_cells_to_labels([cells for source in sources for cells in source], defined_classes, value_map)
    cells, original_cells = (merge_cells(source[index] for source in sources) for index in (0, 1))
    cells = {slide.slide_id: cells.get(slide.slide_id, "") for slide in cohort.active_slides}
    labels = {slide_id: label_by_cell[cell] for slide_id, cell in cells.items()}
    original_labels = {slide_id: label_by_cell[original_cells.get(slide_id, "")] for slide_id in cells}

    values = {*labels.values(), *defined_classes} - {""}
    rare_classes = _find_rare_classes(values, count_training_patients(cohort, labels)) - set(defined_classes)
    classes = sorted(values - rare_classes, key=lambda value: (normalize_name(value), value))
    negative = _select_negative_class(classes, settings.negative)
    class_keys = set(map(get_identifier_key, values))
    target = Target(
        name=name,
        column=column,
        kind=settings.kind or "classification",
        negative=negative,
        value_map=value_map,
        tile_classes=tuple(
            value for value in settings.tile_classes or () if get_identifier_key(value) not in class_keys
        ),
        classes=tuple(sorted(classes, key=lambda value: value != negative)),
        rare_classes=tuple(sorted(rare_classes)),
    )
    return TargetLabels(cohort, target, cells, labels, original_labels)


def validate_classes(target: Target) -> None:
    """Raise `RankmixError` if `target` has too many classes, or one whose name is a reserved review label."""
    names = (*target.classes, *target.rare_classes, *target.tile_classes)
    if len(names) > MAX_CLASSES:
        option = "--label-column" if target.name == LABEL_TARGET else "--column"
        raise RankmixError(
            f"The column {target.column} has {len(names):,} distinct values, over the limit of {MAX_CLASSES} classes. "
            f"Name the right column with {option}."
        )
    if reserved_names := [name for name in names if normalize_name(name) in (ARTEFACT, CANNOT_TELL)]:
        raise RankmixError(
            f"{format_truncated_list(reserved_names)} is a reserved review label and cannot be a class. "
            "Rename or blank it."
        )


def count_training_patients(cohort: Cohort, labels: Mapping[str, str]) -> Counter[str]:
    """Return the number of patients outside the test split for each of `labels`, which are by slide id."""
    patients = cohort.patient_by_slide
    test_patients = {patients[slide_id] for slide_id in labels if cohort.given_folds.get(slide_id) == TEST_FOLD}
    pairs = {(patients[slide_id], label) for slide_id, label in labels.items()}
    return Counter(label for patient, label in pairs if label and patient not in test_patients)


def _list_column_sources(
    cohort: Cohort, name: str, column: str, table_count: int | None = None
) -> list[tuple[Cells, Cells]]:
    """Return the (cells, original cells) of `column` in each of the first `table_count` tables that have it."""
    sources: list[tuple[Cells, Cells]] = []
    for table in cohort.tables.tables[:table_count]:
        if column and (cells := cohort.tables.read_column(table, column)):
            sources.append(_build_source(cohort, name, table, column, cells, sources))
    return sources


def _build_source(
    cohort: Cohort,
    name: str,
    table: StoredTable,
    column: str,
    cells: Cells,
    earlier_sources: Sequence[tuple[Cells, Cells]],
) -> tuple[Cells, Cells]:
    """Return the (cells, original cells) that `table` contributes to the target `name`, given its `cells` of `column`.

    The export of a target with a value map replaces no source value: it gives only that target its corrected labels.
    """
    original_cells = cohort.tables.read_column(table, ORIGINAL_PREFIX + column) or cells
    if not (mapped_target := cohort.tables.get_mapped_target(table, column)):
        return cells, original_cells
    source_cells = merge_cells(source[1] for source in earlier_sources)
    new_cells = {slide_id: cell for slide_id, cell in cells.items() if slide_id not in source_cells}
    new_original_cells = {slide_id: original_cells[slide_id] for slide_id in new_cells}
    if get_column_key(mapped_target) == get_column_key(name):
        new_cells = {
            slide_id: source_cells.get(slide_id, cell) if cell == original_cells[slide_id] else cell
            for slide_id, cell in cells.items()
        }
    return new_cells, new_original_cells


def _list_label_sources(cohort: Cohort) -> list[tuple[Cells, Cells]]:
    """Return the (cells, original cells) of each table's label role. A column setting replaces the earlier tables'."""
    join, table_count = cohort.tables, 0
    sources: list[tuple[Cells, Cells]] = []
    for change in cohort.changes:
        for table in change.tables:
            table_count += 1
            if column := table.parsed.column_by_role.get("label"):
                cells = join.read_role(table, "label")
                sources.append(_build_source(cohort, LABEL_TARGET, table, column, cells, sources))
        if (settings := change.targets.get(LABEL_TARGET)) and settings.column:
            sources = _list_column_sources(cohort, LABEL_TARGET, settings.column, table_count)
    return sources


def _map_cells_to_labels(
    columns: Iterable[Cells], defined_classes: Sequence[str], value_map: Mapping[str, str]
) -> dict[str, str]:
    """Return the label of each distinct cell. A class keeps its commonest spelling in the first table that had it."""
    spellings = {get_identifier_key(name): name for name in defined_classes}
    # A defined class is a class even if its name spells "missing".
    value_map = {**value_map, **{name: name for name in defined_classes}}
    label_by_cell = {"": ""}
    for cells in columns:
        values = resolve_column((cell for cell, _ in Counter(cells.values()).most_common()), value_map)
        for cell, value in values.items():
            label_by_cell.setdefault(cell, spellings.setdefault(get_identifier_key(value), value))
    return label_by_cell


def _find_rare_classes(values: set[str], sizes: Counter[str]) -> set[str]:
    """Return the `values` to leave out, given their patient counts. The two largest classes are never left out."""
    second_size = [0, 0, *sorted(sizes.values())][-2]
    if second_size < MIN_CLASS_SIZE:
        return set()
    min_size = MIN_CLASS_SIZE + 1 if second_size >= MAX_FOLDS else MIN_CLASS_SIZE
    return {value for value in values if sizes[value] < min_size}


def _select_negative_class(classes: list[str], setting: str | None) -> str | None:
    if setting == "":
        return None
    name_by_key = {get_identifier_key(name): name for name in classes}
    return name_by_key.get(get_identifier_key(setting or "")) or find_negative_class(classes)
