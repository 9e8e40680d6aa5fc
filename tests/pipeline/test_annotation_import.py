"""A later `import annotations` replaces the annotations that it corrects, and no others."""

import hashlib
import json

import pytest
import shapely
from factories import write_project

from napari_rankmix import api
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.project.annotation_store import compute_annotations_digest, read_stored_annotations
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.settings import Settings


@pytest.fixture
def project(tmp_path):
    settings = Settings(classes=("normal", "tumor"), negative="normal")
    return write_project(tmp_path / "project", settings, [Slide("s", "p", 0)])


def import_squares(project, name, squares, **options):
    """Import (label, left, side) squares from the file `name`, and return the messages as one text."""
    features = [
        {"geometry": shapely.geometry.mapping(shapely.box(left, 0, left + side, side)), "properties": {"name": label}}
        for label, left, side in squares
    ]
    (path := project.directory.parent / name).parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(features))
    return " ".join(api.import_annotations(project.directory, path, slide="s", **options))


def get_areas(project):
    return {label: area.area for label, area in read_stored_annotations(project, "s").areas.items()}


@pytest.mark.parametrize("name", ["a/s.geojson", "b/s.geojson", "a/folds.geojson"])
def test_artefact_file_preserves_tumor_annotations_and_outside_label(project, name):
    import_squares(project, "a/s.geojson", [("tumor", 0, 10)], outside="negative")
    for side in (3, 2):
        assert "Kept the earlier outlines of s (tumor)" in import_squares(project, name, [("artefact", 0, side)])
    assert (get_areas(project), read_stored_annotations(project, "s").outside) == (
        {"tumor": 96, "artefact": 4},
        "normal",
    )


@pytest.mark.parametrize("name", ["a/s.geojson", "corrected/s.geojson", "a/s_v2.geojson"])
def test_corrected_file_replaces_its_annotations_and_reports_it(project, name):
    import_squares(project, "a/s.geojson", [("tumor", 0, 10), ("tumor", 50, 5)], outside="negative")
    import_squares(project, "b/s.geojson", [("artefact", 0, 2)])
    assert "Replaced the earlier outlines of s (tumor)" in import_squares(project, name, [("tumor", 0, 6)])
    assert (get_areas(project), read_stored_annotations(project, "s").outside) == ({"tumor": 32, "artefact": 4}, None)


def test_overwritten_file_preserves_annotations_of_other_files(project):
    import_squares(project, "a/s.geojson", [("tumor", 0, 10)])
    import_squares(project, "b/s.geojson", [("artefact", 20, 2)])
    import_squares(project, "a/s.geojson", [("tumor", 0, 5), ("artefact", 30, 3)])
    assert get_areas(project) == {"tumor": 25, "artefact": 13}


def test_class_deleted_from_same_file_is_removed(project):
    import_squares(project, "s.geojson", [("tumor", 0, 10)])
    import_squares(project, "s.geojson", [("normal", 20, 3)])
    assert get_areas(project) == {"normal": 9}


def test_file_with_new_name_adds_disjoint_annotations(project):
    import_squares(project, "left.geojson", [("tumor", 0, 10)])
    import_squares(project, "right.geojson", [("tumor", 10, 2)])
    assert get_areas(project) == {"tumor": 104}


def test_replace_removes_all_earlier_annotations(project):
    import_squares(project, "a/s.geojson", [("tumor", 0, 10)])
    import_squares(project, "b/s.geojson", [("artefact", 0, 2)])
    import_squares(project, "b/s.geojson", [("artefact", 0, 2)], replace=True)
    assert get_areas(project) == {"artefact": 4}


def test_repeated_import_is_idempotent(project):
    import_squares(project, "a/s.geojson", [("tumor", 0, 10)])
    import_squares(project, "b/s.geojson", [("artefact", 0, 2)])
    expected = compute_annotations_digest(project, "s")
    assert "Replaced" not in import_squares(project, "a/s.geojson", [("tumor", 0, 10)])
    assert compute_annotations_digest(project, "s") == expected


@pytest.fixture
def first_release_text(project):
    text = json.dumps({"areas": {"tumor": shapely.to_wkb(shapely.box(0, 0, 10, 10), hex=True)}, "outside": "normal"})
    (project.directory / "annotations").mkdir()
    (project.directory / "annotations" / f"{make_file_stem('s')}.json").write_text(text)
    return text


def test_first_release_annotations_keep_digest(project, first_release_text):
    assert compute_annotations_digest(project, "s") == hashlib.sha256(first_release_text.encode()).hexdigest()[:12]


@pytest.mark.usefixtures("first_release_text")
def test_first_release_annotations_are_replaced_per_class(project):
    import_squares(project, "b/s.geojson", [("artefact", 0, 2)])
    assert get_areas(project) == {"tumor": 96, "artefact": 4}
    import_squares(project, "a/s.geojson", [("tumor", 20, 5)])
    assert get_areas(project) == {"tumor": 25, "artefact": 4}
