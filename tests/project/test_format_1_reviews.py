"""The reviews and outlines of a format-1 project, after a write has converted it."""

import shutil
from pathlib import Path

import pytest
from factories import append_reviews, write_csv

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.project.annotation_store import compute_annotations_digest, read_stored_annotations
from napari_rankmix.project.project import Project

TILE_KEY = ReviewKey("s0", "tile", Box(0, 0, 100))


@pytest.fixture
def directory(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path / "project"


@pytest.mark.parametrize(("target", "expected_format"), [("label", 1), ("site", 2)])
def test_only_a_review_of_another_target_converts_the_project(directory, target, expected_format):
    append_reviews(Project(directory, target), [(TILE_KEY, "artefact")])
    assert Project(directory).settings.format == expected_format


def test_conversion_keeps_the_reviews_and_the_digest_that_the_run_stored(directory):
    expected_events = Project(directory).load_review_index().list_active_events()
    append_reviews(Project(directory, "site"), [(TILE_KEY, "A")])
    project = Project(directory)
    assert len(expected_events) == 3 and project.load_review_index().list_active_events() == expected_events
    assert compute_annotations_digest(project, "s2") == project.runs.get_current_run().snapshot.annotations["s2"]


def test_reviews_and_outlines_follow_a_class_that_a_later_table_renames(directory, tmp_path):
    rows = [(slide.slide_id, slide.label.replace("tumor", "cancer")) for slide in Project(directory).slides.values()]
    api.init(directory, write_csv(tmp_path / "later.csv", "slide_id label", rows))
    project = Project(directory)
    assert project.load_review_index().get_consensus(TILE_KEY) == "cancer"
    assert list(read_stored_annotations(project, "s2").areas) == ["cancer"]
