"""Decide which of a slide's earlier annotations a newly imported file corrects."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import NamedTuple

import shapely

from napari_rankmix.domain.annotations import Annotations, AnnotationSource
from napari_rankmix.domain.reviews import ARTEFACT
from napari_rankmix.formats.annotations import Shape, resolve_overlaps


class SourceUpdate(NamedTuple):
    """The result of `update_sources`."""

    sources: list[AnnotationSource]
    """The slide's sources after the import, newest first."""
    replaced_labels: set[str]
    """Labels of which earlier annotations were removed."""
    kept_labels: set[str]
    """Labels of which earlier annotations remain, beside those of the new files."""


def update_sources(
    old_sources: Sequence[AnnotationSource], new_sources: Sequence[AnnotationSource], *, replace_all: bool = False
) -> SourceUpdate:
    """Add `new_sources` to `old_sources`, removing the annotations that they correct, or all if `replace_all`."""
    sources = [source for source in new_sources if source not in old_sources]
    changed_sources, new_paths = list(sources), {source.path for source in new_sources}
    old_paths = {source.path for source in old_sources}
    replaced_labels: set[str] = set()
    kept_labels: set[str] = set()
    for old_source in old_sources:
        if old_source in new_sources:
            sources.append(old_source)
            continue
        corrected_labels = {
            label
            for new_source in changed_sources
            for label in _find_corrected_labels(old_source, new_source, old_paths)
        }
        corrected_labels = old_source.labels if replace_all else corrected_labels
        replaced_labels |= corrected_labels
        kept_labels |= old_source.labels - corrected_labels
        # An empty source labels all tissue as `outside`; any new label but artefact contradicts that.
        is_contradicted = not old_source.shapes and (
            replace_all
            or old_source.path in new_paths
            or any(new_source.labels != {ARTEFACT} for new_source in changed_sources)
        )
        shapes = tuple(shape for shape in old_source.shapes if shape[0] not in corrected_labels)
        if shapes or (not old_source.shapes and not is_contradicted):
            sources.append(
                replace(
                    old_source,
                    path="" if old_source.path in new_paths else old_source.path,
                    shapes=shapes,
                    outside=None if corrected_labels - {ARTEFACT} else old_source.outside,
                )
            )
    return SourceUpdate(sources, replaced_labels, kept_labels)


def merge_sources(sources: Sequence[AnnotationSource]) -> Annotations:
    """Merge `sources` as if they were one file: the smaller shape takes precedence, or the first of equal ones."""
    shapes = [Shape(*shape) for source in sources for shape in source.shapes]
    outside = next((source.outside for source in sources if source.outside), None)
    return Annotations(resolve_overlaps(shapes, {shape.name: shape.name for shape in shapes}), outside)


def _find_corrected_labels(old_source: AnnotationSource, new_source: AnnotationSource, old_paths: set[str]) -> set[str]:
    """Return the labels whose shapes in `old_source` are superseded by `new_source`."""
    # Files are named after their slides, so a file of artefacts may overwrite the file of lesions.
    adds_artefacts = new_source.labels == {ARTEFACT} and ARTEFACT not in old_source.labels
    if old_source.path == new_source.path and not adds_artefacts:
        return old_source.labels
    if old_source.path and new_source.path in old_paths:  # The new file has its own earlier version.
        return set()
    shared_labels = old_source.labels & new_source.labels
    if not old_source.path or PurePosixPath(old_source.path).name == PurePosixPath(new_source.path).name:
        return shared_labels
    return {label for label in shared_labels if _has_overlap(old_source, new_source, label)}


def _has_overlap(old_source: AnnotationSource, new_source: AnnotationSource, label: str) -> bool:
    old_areas, new_areas = (
        [area for name, area in source.shapes if name == label] for source in (old_source, new_source)
    )
    pairs = shapely.STRtree(old_areas).query(new_areas, predicate="intersects").T
    return any(not new_areas[new_index].touches(old_areas[old_index]) for new_index, old_index in pairs)
