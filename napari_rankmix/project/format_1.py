"""Read the cohort of a format-1 project as the first change of its log."""

import csv
import json
from pathlib import Path

import msgspec

from napari_rankmix.domain.cohort import TEST_FOLD, Slide
from napari_rankmix.domain.cohort_changes import CohortChange, Scan, StoredFold, StoredTable, TargetSettings
from napari_rankmix.domain.identifiers import find_negative_class
from napari_rankmix.domain.tables import TEST_SPLIT, TRAIN_SPLIT, ParsedTable, pack_cells
from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.project.serialization import CorruptFileError
from napari_rankmix.project.settings import Settings

COHORT_FILE_NAME = "cohort.csv"


def read_format_1_change(project_directory: Path, settings: Settings) -> CohortChange:
    """Return `cohort.csv` and the classes of `settings` as one change. Raise `CorruptFileError` if it is invalid."""
    slides = _read_slides(project_directory / COHORT_FILE_NAME)
    folds = {slide.slide_id: StoredFold(slide.patient_id, slide.fold) for slide in slides if slide.fold != TEST_FOLD}
    is_subtyping = settings.negative is None and len(settings.classes) > 1 and find_negative_class(settings.classes)
    # The classes stay as stored, however small, since stored runs have them. `init` releases them with a new table.
    target = TargetSettings(classes=settings.classes, negative="" if is_subtyping else settings.negative)
    return CohortChange(
        new_slides=tuple(Scan(slide.slide_id, slide.path, slide.roots, slide.fingerprint) for slide in slides),
        tables=(_build_table(slides),),
        tissue_rules={slide.slide_id: slide.tissue for slide in slides if slide.tissue != "auto"},
        targets={LABEL_TARGET: target},
        folds={LABEL_TARGET: folds},
    )


def _read_slides(path: Path) -> list[Slide]:
    try:
        with path.open(newline="", encoding="utf-8") as file:
            rows = [
                row | {"mpp": row["mpp"] or None, "roots": json.loads(row.get("roots") or "[]")}
                for row in csv.DictReader(file)
            ]
        slides = msgspec.convert(rows, list[Slide], strict=False)
    except ValueError, KeyError, csv.Error, msgspec.ValidationError:
        slides = []
    if not slides:
        raise CorruptFileError(path)
    return slides


def _build_table(slides: list[Slide]) -> StoredTable:
    values_by_role = {
        "id": [slide.slide_id for slide in slides],
        "patient": [slide.patient_id if slide.patient_id != slide.slide_id else "" for slide in slides],
        "label": [slide.label for slide in slides],
        "site": [slide.site for slide in slides],
        "quality": [slide.quality for slide in slides],
        "mpp": ["" if slide.mpp is None else repr(slide.mpp) for slide in slides],
        "split": [TEST_SPLIT if slide.fold == TEST_FOLD else "" for slide in slides],
    }
    if any(values_by_role["split"]):
        values_by_role["split"] = [split or TRAIN_SPLIT for split in values_by_role["split"]]
    packed_roles = {role: pack_cells(values) for role, values in values_by_role.items() if any(values)}
    column_by_role = {role: {"id": "slide_id", "patient": "patient_id"}.get(role, role) for role in packed_roles}
    parsed = ParsedTable(
        name=COHORT_FILE_NAME,
        row_kind="slide",
        line_numbers=tuple(range(2, len(slides) + 2)),
        packed_columns={column_by_role[role]: cells for role, cells in packed_roles.items()},
        column_by_role=column_by_role,
        packed_roles=packed_roles,
    )
    return StoredTable(parsed, tuple(values_by_role["id"]))
