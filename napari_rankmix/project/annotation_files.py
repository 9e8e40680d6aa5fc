"""The paths and labels of stored annotations. This module does not import shapely, which would slow `status`."""

from contextlib import suppress
from pathlib import Path

import msgspec

from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.project import Project


class _DocumentLabels(msgspec.Struct):
    """A stored document, with its geometry left undecoded."""

    areas: dict[str, msgspec.Raw]
    outside: str | None
    labels_digest: str = ""


def list_unknown_annotation_labels(project: Project) -> list[str]:
    """Return the sorted labels of applied annotations that are no class of the target, skipping corrupt files."""
    scope, labels = project.review_scope, set()
    stored_paths = set(_get_directory(project).glob("*.json"))
    for slide_id in project.slides if stored_paths else ():
        if (path := get_annotation_path(project, slide_id)) in stored_paths:
            with suppress(ValueError):
                document = msgspec.json.decode(path.read_bytes(), type=_DocumentLabels)
                stored_labels = filter(None, (*document.areas, document.outside))
                labels |= {scope.resolve_label(label, document.labels_digest) for label in stored_labels}
    return sorted(label for label in labels if not scope.is_known_label(label))


def _get_directory(project: Project) -> Path:
    directory = project.directory / "annotations"
    return directory if project.target.name == LABEL_TARGET else directory / make_file_stem(project.target.name)


def get_annotation_path(project: Project, slide_id: str) -> Path:
    """Return the path for the slide's current scan. That of `label` and a first scan is fixed by format 1."""
    return _get_directory(project) / f"{make_file_stem(slide_id)}{project.review_scope.get_scan_suffix(slide_id)}.json"
