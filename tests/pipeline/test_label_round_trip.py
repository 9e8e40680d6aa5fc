"""`export labels`, then `init` with that file, keeps what the tables gave."""

import pytest
from factories import append_reviews, export_rows, write_csv

from napari_rankmix import api
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.project.project import Project

STAGES = ["I", "II", "III", "IV"] * 5
VALUE_MAP = {"I": "early", "II": "early", "III": "late", "IV": "late"}


@pytest.fixture
def directory(tmp_path):
    rows = [(f"s{index}", f"p{index}", stage, stage, "good") for index, stage in enumerate(STAGES)]
    api.init(tmp_path / "project", write_csv(tmp_path / "table.csv", "slide_id patient_id label stage quality", rows))
    return tmp_path / "project"


def reimport_labels(directory, target, destination=None):
    api.export("labels", directory, path := directory.parent / "exported.csv", target=target)
    return api.init(destination or directory, path)


def get_labels(directory, target):
    return [(slide.label, slide.original_label) for slide in Project(directory, target).slides.values()]


@pytest.mark.parametrize("target", ["label", "quality"])
def test_original_grade_survives(directory, target):
    append_reviews(Project(directory), [(ReviewKey("s0", "quality"), "3")])
    for _ in range(2):
        reimport_labels(directory, target)
        row = export_rows("slides", directory, target="quality")[0]
        assert (row["quality"], row["label"], row["original_label"]) == ("3", "poor", "usable")


@pytest.mark.parametrize(("target", "column"), [("advanced", "stage"), ("stage", "stage"), ("label", "label")])
def test_mapped_target_leaves_its_source_column(directory, target, column):
    api.set_target(directory, "other", column=column)
    api.set_target(directory, target, column=column, value_map=VALUE_MAP)
    append_reviews(Project(directory, target), [(ReviewKey("s0", "slide"), "late")])
    assert f"Changed {target} of 1 slide: s0 (early to late)." in reimport_labels(directory, target).summary
    assert get_labels(directory, "other") == list(zip(STAGES, STAGES, strict=True))
    assert list(Project(directory).cohort.get_column(column).values()) == STAGES
    api.set_target(directory, target, value_map={"II": "late"})
    assert get_labels(directory, target)[:2] == [("late", "early"), ("late", "late")]


def test_export_of_mapped_target_starts_a_new_project(directory, tmp_path):
    api.set_target(directory, "advanced", column="stage", value_map=VALUE_MAP)
    append_reviews(Project(directory, "advanced"), [(ReviewKey("s0", "slide"), "late")])
    reimport_labels(directory, "advanced", tmp_path / "new")
    assert get_labels(tmp_path / "new", "stage")[:3] == [("late", "early"), ("early", "early"), ("late", "late")]
