"""Import HistoQC's measures, which `qc` lists beside its own."""

import json
from dataclasses import dataclass
from pathlib import Path

from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.formats.label_table import MAX_SLIDES
from napari_rankmix.formats.tables import MISSING_VALUE_TOKENS, read_table
from napari_rankmix.pipeline.imports.current_scans import refresh_scans
from napari_rankmix.pipeline.ingest.matching import NameIndex
from napari_rankmix.project.project import Project
from napari_rankmix.project.serialization import translate_parse_errors

MEASURES_PATH = Path("quality", "histoqc.json")
ROLES = {"id": ("dataset:filename", "filename")} | {
    name: (name,)
    for name in (
        "grayscale_brightness",
        "rms_contrast",
        "michelson_contrast",
        "blurry_removed_percent",
        "pen_markings",
        "dark",
    )
}


@dataclass(frozen=True)
class HistoqcImport:
    """The result of `import_histoqc`."""

    slide_count: int
    unmatched_names: tuple[str, ...]


def import_histoqc(project: Project, path: Path) -> HistoqcImport:
    """Store the measures in HistoQC's `results.tsv`. They replace earlier ones of the same scans."""
    table, name_index = read_table(path, ROLES, max_rows=MAX_SLIDES), NameIndex(project.slides)
    measures, unmatched_names = {}, []
    for line_number, cells in table.iter_records():
        if len(slide_ids := name_index.find_matches(name := cells.pop("id"))) == 1:
            measures[slide_ids[0]] = {
                role: table.parse_number(line_number, role, text)
                for role, text in cells.items()
                if text.lower() not in MISSING_VALUE_TOKENS
            }
        else:
            unmatched_names.append(name)
    if not measures:
        name_list = format_truncated_list(unmatched_names) or "no rows"
        raise RankmixError(f"{path.name} names no slide of the project ({name_list}). Check the path.")
    project = refresh_scans(project)
    measures_by_scan = {_get_scan_key(project, slide_id): values for slide_id, values in measures.items()}
    write_atomically(project.directory / MEASURES_PATH, json.dumps(_read_measures(project) | measures_by_scan))
    return HistoqcImport(len(measures), tuple(unmatched_names))


def read_histoqc(project: Project) -> dict[str, dict[str, float]]:
    """Return the imported measures of the slides' current scans, by slide id and measure name."""
    measures = _read_measures(project)
    return {
        slide_id: measures[key] for slide_id in project.slides if (key := _get_scan_key(project, slide_id)) in measures
    }


def _get_scan_key(project: Project, slide_id: str) -> str:
    return slide_id + project.review_scope.get_scan_suffix(slide_id)


def _read_measures(project: Project) -> dict[str, dict[str, float]]:
    path = project.directory / MEASURES_PATH
    with translate_parse_errors(path):
        return json.loads(path.read_bytes()) if path.exists() else {}
