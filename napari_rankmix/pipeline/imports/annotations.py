"""Import annotations, which become tile labels when a snapshot is taken."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import shapely

from napari_rankmix.domain.annotations import AnnotationSource
from napari_rankmix.domain.cohort import Classes, Slide, normalize_name
from napari_rankmix.domain.errors import RankmixError, SlideError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.identifiers import NEGATIVE_NAMES
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.reviews import parse_tile_label
from napari_rankmix.domain.targets import QUALITY_TARGET
from napari_rankmix.formats.annotations import SUFFIXES, Shape, read_annotations
from napari_rankmix.pipeline.imports.annotation_sources import merge_sources, update_sources
from napari_rankmix.pipeline.imports.current_scans import refresh_scans
from napari_rankmix.pipeline.ingest.matching import group_files_by_slide
from napari_rankmix.project.annotation_store import read_annotation_sources, write_annotations
from napari_rankmix.project.project import Project
from napari_rankmix.slides.opening import open_source

IGNORE = "ignore"


@dataclass(frozen=True)
class AnnotationImport:
    """The result of `import_annotations`."""

    outline_count: int
    slide_count: int
    outside: str
    errors: tuple[str, ...]
    """The error message of each file that was skipped."""
    unmapped_names: tuple[str, ...]
    """Annotation names that have no class, and were skipped."""
    replaced_labels: dict[str, tuple[str, ...]]
    """By slide id, the labels of which earlier annotations were removed."""
    kept_labels: dict[str, tuple[str, ...]]
    """By slide id, the labels of which earlier annotations remain."""
    still_negative_ids: tuple[str, ...]
    """Slides whose outside stays negative from an earlier import, although `outside` is "unknown"."""


def read_shapes(
    project: Project, path: Path, slide_id: str | None = None, progress: Progress = ignore_progress
) -> tuple[dict[str, list[Shape]], list[str]]:
    """Return each slide's shapes, and the errors of skipped files. `slide_id` names the slide of a single file."""
    files_by_id, error_messages = _read_files(project, path, slide_id, progress)
    shapes_by_id = {matched_id: list(chain.from_iterable(files.values())) for matched_id, files in files_by_id.items()}
    return shapes_by_id, error_messages


def build_label_map(
    names: set[str], classes: Classes, mapping: Mapping[str, str], tile_classes: Sequence[str] = ()
) -> dict[str, str]:
    """Return the tile label of each of `names` that has one: its value in `mapping`, or the class of that name.

    Raise `RankmixError` if a value of `mapping` is neither a tile label nor `IGNORE`.
    """
    normalized_mapping = {normalize_name(name): label for name, label in mapping.items()}
    for label in normalized_mapping.values():
        if normalize_name(label) != IGNORE and not parse_tile_label(label, classes, tile_classes):
            raise RankmixError(
                f"Invalid mapping: {label!r} is not a class. "
                f"Map outlines to {format_truncated_list((*classes.names, *tile_classes), 12)}, artefact or {IGNORE}."
            )
    labels: dict[str, str] = {}
    for name in names:
        mapped_name = normalized_mapping.get(normalize_name(name), name)
        negative_label = classes.negative if normalize_name(mapped_name) in NEGATIVE_NAMES else None
        if tile_label := parse_tile_label(mapped_name, classes, tile_classes) or negative_label:
            labels[name] = tile_label
    return labels


def import_annotations(
    project: Project,
    path: Path,
    mapping: Mapping[str, str] | None = None,
    outside: str = "unknown",
    slide_id: str | None = None,
    progress: Progress = ignore_progress,
    *,
    replace: bool = False,
) -> AnnotationImport:
    """Add the annotations at or below `path`. They replace those that they correct, or all if `replace` is true.

    `outside` is "unknown" or "negative": the label of unannotated tissue. `slide_id` names the slide of a single file.
    """
    if project.target.name == QUALITY_TARGET:
        raise RankmixError(f"Invalid target={QUALITY_TARGET!r}: it is trained on grades, and has no outlines.")
    if outside not in ("unknown", "negative") or (outside == "negative" and not project.classes.negative):
        raise RankmixError(
            f"Invalid outside={outside!r}: use unknown, or negative if the project has a negative class."
        )
    files_by_id, error_messages = _read_files(project, path, slide_id, progress)
    shapes = [shape for files in files_by_id.values() for file_shapes in files.values() for shape in file_shapes]
    names = {shape.name for shape in shapes}
    target = project.target
    labels = build_label_map(names, project.classes, mapping or {}, (*target.tile_classes, *target.rare_classes))
    unmapped_names = sorted(
        name for name in names - labels.keys() if normalize_name(name) not in map(normalize_name, mapping or ())
    )
    # With outside="negative", a skipped lesion annotation would be labelled as normal tissue.
    if unmapped_names and (not labels or outside == "negative"):
        raise RankmixError(
            f"Outlines named {format_truncated_list(unmapped_names)} match no class. "
            f"Say what they are with --map NAME=CLASS, or NAME={IGNORE}."
        )
    outside_label = project.classes.negative if outside == "negative" else None
    project, updates = refresh_scans(project), {}
    for matched_id, files in files_by_id.items():
        new_sources = [
            AnnotationSource(
                file.resolve().as_posix(),
                tuple((labels[shape.name], shape.geometry) for shape in file_shapes if shape.name in labels),
                outside_label,
            )
            for file, file_shapes in files.items()
        ]
        updates[matched_id] = update_sources(
            read_annotation_sources(project, matched_id), new_sources, replace_all=replace
        )
    still_negative_ids = []
    for matched_id, update in updates.items():
        annotations = merge_sources(update.sources)
        write_annotations(project, matched_id, annotations, update.sources)
        if annotations.outside != outside_label:
            still_negative_ids.append(matched_id)
    return AnnotationImport(
        outline_count=sum(shape.name in labels for shape in shapes),
        slide_count=len(files_by_id),
        outside=outside,
        errors=tuple(error_messages),
        unmapped_names=tuple(unmapped_names),
        replaced_labels={
            matched_id: tuple(sorted(update.replaced_labels))
            for matched_id, update in updates.items()
            if update.replaced_labels
        },
        kept_labels={
            matched_id: tuple(sorted(update.kept_labels))
            for matched_id, update in updates.items()
            if update.kept_labels
        },
        still_negative_ids=tuple(still_negative_ids),
    )


def _read_files(
    project: Project, path: Path, slide_id: str | None, progress: Progress
) -> tuple[dict[str, dict[Path, list[Shape]]], list[str]]:
    """Return the shapes by slide id and file, and the errors of the slides that were skipped."""
    if slide_id is not None and not (slide_id in project.slides and path.is_file()):
        raise RankmixError(
            f"Invalid slide={slide_id!r} or path={path}: --slide takes a slide of the project and one file."
        )
    paths_by_id, error_messages = (
        ({slide_id: [path]}, []) if slide_id else group_files_by_slide(project.slides, path, SUFFIXES)
    )
    files_by_id = {}
    for index, (matched_id, paths) in enumerate(paths_by_id.items()):
        progress("Reading outlines", index / len(paths_by_id))
        try:
            files_by_id[matched_id] = _read_slide_files(project, project.slides[matched_id], paths)
        except SlideError as error:
            error_messages.append(str(error))
    if not files_by_id:
        raise RankmixError(error_messages[-1])
    return files_by_id, error_messages


def _read_slide_files(project: Project, slide: Slide, paths: list[Path]) -> dict[Path, list[Shape]]:
    source = open_source(project.get_slide_path(slide)) if slide.path else None
    files = {path: read_annotations(path, source.origin if source else (0, 0)) for path in paths}
    areas = [shape.geometry for shapes in files.values() for shape in shapes]
    if source and areas and not shapely.intersects(shapely.box(0, 0, *source.levels[1].size), areas).any():
        raise SlideError(
            f"Every outline in {paths[0].name} lies outside {slide.slide_id}. Check that it belongs to this slide."
        )
    return files
