"""Compatibility with a project of format 2 and its exports. Never regenerate `format-2.zip`."""

import shutil
from pathlib import Path

import pytest
from factories import export_rows, read_csv, read_files

from napari_rankmix import api
from napari_rankmix.project.annotation_store import read_stored_annotations
from napari_rankmix.project.project import Project


@pytest.fixture
def directory(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-2.zip"), tmp_path)
    return tmp_path / "project"


@pytest.mark.parametrize("target", ["label", "instability"])
@pytest.mark.parametrize("kind", ["slides", "patients", "tiles", "reviews", "labels"])
def test_read_only_project_exports_the_stored_values(directory, read_only, tmp_path, target, kind):
    read_only.append(directory)
    expected_rows = read_csv(tmp_path / "expected" / target / f"{kind}.csv")
    for expected_row, actual_row in zip(expected_rows, export_rows(kind, directory, target=target), strict=True):
        assert expected_row.items() <= actual_row.items()


def test_project_opens_with_its_tables_overrides_and_withdrawal(directory):
    project = Project(directory)
    slides = project.slides
    assert (slides["s1"].label, slides["s1"].path, slides["s1"].mpp) == ("tumor", "s1.svs", 0.5)
    assert (slides["s2"].tissue, slides["s3"].mpp, project.settings.slurm.partition) == ("faint", 0.25, "main")
    assert project.cohort.get_values("s13")["age"] == "50" and project.cohort.withdrawn_ids == {"s11", "s12"}
    assert read_stored_annotations(project, "s5").areas["tumor"].area == 30_000


def test_project_opens_with_its_targets(directory):
    target = api.list_targets(directory)[1]
    assert (target.name, target.classes, target.tile_classes) == ("instability", ("MSS", "MSI-H"), ("necrosis",))


def test_stored_tables_are_the_given_files(directory, tmp_path):
    assert set(read_files(directory, "cohort/tables/*").values()) == set(read_files(tmp_path, "*.csv").values())
