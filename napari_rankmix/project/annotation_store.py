"""Imported annotations, one file for each target, slide and scan. Labels are read under the current class names."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import shapely

from napari_rankmix.domain.annotations import Annotations, AnnotationSource
from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.project.annotation_files import get_annotation_path
from napari_rankmix.project.project import Project
from napari_rankmix.project.serialization import CorruptFileError


def write_annotations(
    project: Project, slide_id: str, annotations: Annotations, sources: Sequence[AnnotationSource] = ()
) -> None:
    """Store a slide's `annotations`, with the `sources` that they were merged from."""
    document: dict[str, Any] = {
        "areas": {label: shapely.to_wkb(area, hex=True) for label, area in annotations.areas.items()},
        "outside": annotations.outside,
    }
    if labels_digest := project.review_scope.store_labels():
        document["labels_digest"] = labels_digest
    if sources:
        document["sources"] = [
            {
                "path": source.path,
                "shapes": [[label, shapely.to_wkb(area, hex=True)] for label, area in source.shapes],
                "outside": source.outside,
            }
            for source in sources
        ]
    write_atomically(get_annotation_path(project, slide_id), json.dumps(document, sort_keys=True))


def read_stored_annotations(project: Project, slide_id: str) -> Annotations | None:
    """Return a slide's merged annotations; None if none were imported."""
    with _open_document(project, slide_id) as document:
        if document is None:
            return None
        return Annotations(
            {label: shapely.from_wkb(area) for label, area in document["areas"].items()}, document["outside"]
        )


def read_annotation_sources(project: Project, slide_id: str) -> list[AnnotationSource]:
    """Return a slide's annotations by imported file. Those stored without sources form one with an empty path."""
    with _open_document(project, slide_id) as document:
        if document is None:
            return []
        if "sources" not in document:
            areas = {label: shapely.from_wkb(area) for label, area in document["areas"].items()}
            shapes = tuple((label, part) for label, area in areas.items() for part in shapely.get_parts(area))
            return [AnnotationSource("", shapes, document["outside"])]
        return [
            AnnotationSource(
                source["path"],
                tuple((label, shapely.from_wkb(area)) for label, area in source["shapes"]),
                source["outside"],
            )
            for source in document["sources"]
        ]


def compute_annotations_digest(project: Project, slide_id: str) -> str | None:
    """Return the digest of a slide's merged annotations; None if it has none. Format 1 fixes the hashed text."""
    with _open_document(project, slide_id) as document:
        if document is None:
            return None
        text = json.dumps({"areas": document["areas"], "outside": document["outside"]}, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:12]


@contextmanager
def _open_document(project: Project, slide_id: str) -> Iterator[dict[str, Any] | None]:
    path = get_annotation_path(project, slide_id)
    try:
        yield _resolve_labels(project, json.loads(path.read_bytes())) if path.exists() else None
    except ValueError, KeyError, TypeError, AttributeError, shapely.errors.ShapelyError:
        raise CorruptFileError(path) from None


def _resolve_labels(project: Project, document: dict[str, Any]) -> dict[str, Any]:
    """Rename the labels of `document` in place, merging areas whose classes were merged, and return it."""

    def resolve_label(label: str | None) -> str | None:
        return label and project.review_scope.resolve_label(label, document.get("labels_digest", ""))

    areas_by_label = defaultdict(list)
    for label, area in document["areas"].items():
        areas_by_label[resolve_label(label)].append(area)
    document["areas"] = {
        label: areas[0] if len(areas) == 1 else shapely.to_wkb(shapely.union_all(shapely.from_wkb(areas)), hex=True)
        for label, areas in areas_by_label.items()
    }
    document["outside"] = resolve_label(document["outside"])
    for source in document.get("sources", ()):
        source["shapes"] = [[resolve_label(label), area] for label, area in source["shapes"]]
        source["outside"] = resolve_label(source["outside"])
    return document
