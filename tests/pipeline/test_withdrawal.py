"""Withdrawn slides and patients leave the cohort, and stay out."""

import pytest
from factories import append_reviews, export_rows, read_files, write_csv

from napari_rankmix import api
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.pipeline.models.snapshot import take_snapshot
from napari_rankmix.project.project import Project

ROWS = [(f"s{index}", f"p{index // 2}", ("normal", "tumor")[index // 2 % 2]) for index in range(24)]


def init_rows(directory, rows):
    return api.init(directory, write_csv(directory.parent / "table.csv", "slide_id patient_id label", rows))


@pytest.fixture
def directory(tmp_path):
    init_rows(tmp_path / "project", ROWS)
    return tmp_path / "project"


@pytest.mark.parametrize(("identifier", "expected"), [("s2", {"s2"}), ("s2.svs", {"s2"}), ("P1", {"s2", "s3"})])
def test_withdrawal_removes_only_those_slides(directory, identifier, expected):
    slides = Project(directory).slides
    api.withdraw_slides(directory, [identifier])
    assert Project(directory).slides == {name: slide for name, slide in slides.items() if name not in expected}


def test_withdrawn_patient_leaves_training_and_exports(bags):
    append_reviews(bags, [(ReviewKey("s3", "slide"), "tumor")])
    api.withdraw_slides(bags.directory, "p3")
    project = Project(bags.directory)
    snapshot = take_snapshot(project, project.get_bag_store(), TrainRecipe()).snapshot
    assert {record.slide_id for record in snapshot.cases} == bags.slides.keys() - {"s3"}
    for kind in ("slides", "labels", "reviews", "tiles"):
        assert "s3" not in {row["slide_id"] for row in export_rows(kind, project)}


def test_patient_stays_withdrawn_when_a_table_lists_them_again_and_adds_a_slide(directory):
    api.withdraw_slides(directory, "p1")
    intake = init_rows(directory, [*ROWS, ("new", "p1", "tumor")])
    assert Project(directory).cohort.withdrawn_ids == {"s2", "s3", "new"}
    assert "Left out, since their patient is withdrawn: new." in intake.summary


def test_patient_stays_withdrawn_under_a_corrected_id(directory):
    api.withdraw_slides(directory, "p1")
    init_rows(directory, [(slide_id, "P-001", "tumor") for slide_id in ("s2", "s3", "new")])
    assert Project(directory).cohort.withdrawn_ids == {"s2", "s3", "new"}


def test_reinstated_patient_has_their_fold_and_reviews(directory, run):
    append_reviews(Project(directory), [(ReviewKey("s2", "slide"), "normal")])
    expected_slides, expected_reviews = Project(directory).slides, export_rows("reviews", directory)
    assert "Withdrew 2 slides: s2, s3." in run("withdraw", directory, "p1")[1]
    assert "Reinstated 2 slides: s2, s3." in run("withdraw", directory, "p1", "--undo")[1]
    assert (Project(directory).slides, export_rows("reviews", directory)) == (expected_slides, expected_reviews)


def test_slide_of_a_withdrawn_patient_cannot_be_reinstated_alone(directory):
    api.withdraw_slides(directory, "p1")
    with pytest.raises(api.RankmixError, match="its patient p1 is withdrawn"):
        api.reinstate_slides(directory, "s2")


@pytest.mark.parametrize(
    ("ids", "message"), [(["s1", "nobody"], "named nobody"), ([row[0] for row in ROWS], "every slide"), ([], "empty")]
)
def test_refused_withdrawal_changes_nothing(directory, ids, message):
    expected = read_files(directory)
    with pytest.raises(api.RankmixError, match=message):
        api.withdraw_slides(directory, ids)
    assert read_files(directory) == expected


@pytest.mark.parametrize(("prefix", "expected"), [("slide:", {"1"}), ("patient:", {"2", "3"})])
def test_id_of_a_slide_and_of_another_patient_needs_a_prefix(tmp_path, prefix, expected):
    init_rows(tmp_path / "project", [(index, index // 2, "tumor") for index in range(6)])
    with pytest.raises(api.RankmixError, match="slide:1 or patient:1"):
        api.withdraw_slides(tmp_path / "project", "1")
    api.withdraw_slides(tmp_path / "project", f"{prefix}1")
    assert Project(tmp_path / "project").cohort.withdrawn_ids == expected


@pytest.mark.parametrize(("later_patient", "expected"), [("a", {"a", "new"}), ("Q", {"a"})])
def test_slide_that_is_its_own_patient_withdraws_only_that_patient_id(tmp_path, later_patient, expected):
    init_rows(directory := tmp_path / "project", [("a", "", "tumor"), ("A", "", "tumor")])
    api.withdraw_slides(directory, "a")
    init_rows(directory, [("a", later_patient, "tumor"), ("new", later_patient, "tumor")])
    assert Project(directory).cohort.withdrawn_ids == expected
    api.reinstate_slides(directory, "a")
    assert not Project(directory).cohort.withdrawn_ids
