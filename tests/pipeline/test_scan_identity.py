"""Another scan under a slide's name never replaces the slide."""

import shutil

import pytest
from factories import make_tissue, read_csv, write_csv, write_project, write_svs

from napari_rankmix import api
from napari_rankmix.project.project import Project


def write_batch(directory, seeds):
    for number, seed in enumerate(seeds, 1):
        write_svs(directory / f"000{number}.svs", make_tissue(256, 256, seed))
    return directory


def init_with_rows(project, rows, slides=None, header="slide_id label patient_id"):
    return api.init(project, write_csv(project.parent / "table.csv", header, rows), slides)


def read_project_files(project):
    return {path: path.read_bytes() for path in project.rglob("*") if path.is_file()}


def get_slide_path(project, slide_id):
    opened_project = Project(project)
    return opened_project.get_slide_path(opened_project.slides[slide_id])


def drop_new_columns(project):
    """Rewrite the project in format 1, with the cohort.csv columns of the first release."""
    header = "slide_id patient_id fold label site quality path mpp tissue"
    opened_project = Project(project)
    write_project(project, opened_project.settings, opened_project.slides.values())
    rows = [[row[name] for name in header.split()] for row in read_csv(project / "cohort.csv")]
    write_csv(project / "cohort.csv", header, rows)


@pytest.fixture
def new_project(tmp_path):
    rows = [("0001", "tumor", "A"), ("0002", "normal", "B")]
    init_with_rows(tmp_path / "project", rows, write_batch(tmp_path / "first", [1, 2]))
    return tmp_path / "project"


@pytest.fixture(params=["current", "first release"])
def project(new_project, request):
    if request.param == "first release":
        drop_new_columns(new_project)
    return new_project


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("slide_id label patient_id", ("0001", "normal", "C")),
        ("slide_id label", ("0001.svs", "tumor")),
        (None, None),
    ],
)
def test_init_rejects_a_second_batch_that_reuses_a_file_name(project, tmp_path, header, row):
    second_directory, expected = write_batch(tmp_path / "second", [3]), read_project_files(project)
    with pytest.raises(api.RankmixError, match="already has slides named 0001"):
        init_with_rows(project, [row], second_directory, header) if row else api.init(project, slides=second_directory)
    assert read_project_files(project) == expected


def test_init_rejects_another_patients_scan_written_over_the_file(new_project, tmp_path):
    with pytest.raises(api.RankmixError, match="already has slides named 0001"):
        init_with_rows(new_project, [("0001", "tumor", "C")], write_batch(tmp_path / "first", [3]))


def test_init_accepts_a_rescan_written_over_the_file(new_project, tmp_path):
    intake = init_with_rows(new_project, [("0001", "tumor", "A")], write_batch(tmp_path / "first", [3]))
    assert "overwritten by another scan: 0001" in " ".join(problem.line() for problem in intake.problems)


@pytest.mark.parametrize("name", ["0001", "0001.svs"])
def test_init_rejects_a_row_that_also_matches_a_scan_in_a_new_subdirectory(project, tmp_path, name):
    write_batch(tmp_path / "first" / "later", [3])
    with pytest.raises(api.RankmixError, match="same file name"):
        init_with_rows(project, [(name, "normal", "C")], tmp_path / "first")


def test_init_keeps_both_scans_when_the_row_names_the_subdirectory(project, tmp_path):
    write_batch(tmp_path / "first" / "later", [3])
    init_with_rows(project, [("later/0001.svs", "normal", "C")], tmp_path / "first")
    paths = {slide.patient_id: slide.path for slide in Project(project).slides.values()}
    assert paths == {"A": "0001.svs", "B": "0002.svs", "C": "later/0001.svs"}


def test_file_without_a_row_in_a_later_batch_does_not_shadow_a_slide(project, tmp_path):
    init_with_rows(project, [("0003", "normal", "C")], write_batch(tmp_path / "second", [3, 4, 5]))
    assert get_slide_path(project, "0001") == tmp_path / "first" / "0001.svs"


def test_init_relinks_moved_slides(project, tmp_path):
    (tmp_path / "archive").mkdir()
    moved_directory = (tmp_path / "first").rename(tmp_path / "archive" / "2024")
    init_with_rows(project, [("0001", "tumor", "A"), ("0002", "normal", "B")], moved_directory.parent)
    assert get_slide_path(project, "0001") == moved_directory / "0001.svs"


@pytest.mark.parametrize("directory", [None, "first", "copy"])
def test_init_corrects_the_label_and_patient_of_the_same_scan(project, tmp_path, directory):
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    init_with_rows(project, [("0001", "normal", "Z")], directory and tmp_path / directory)
    slide = Project(project).slides["0001"]
    assert (slide.label, slide.patient_id) == ("normal", "Z")


def test_init_rejects_a_new_patient_for_a_scan_that_it_cannot_verify(new_project, tmp_path):
    drop_new_columns(new_project)
    shutil.rmtree(tmp_path / "first")
    with pytest.raises(api.RankmixError, match="not known to be the same"):
        init_with_rows(new_project, [("0001", "tumor", "C")], write_batch(tmp_path / "second", [3]))


def test_relink_never_uses_another_scan(project, tmp_path):
    lines = api.relink(project, write_batch(tmp_path / "second", [3, 2]))
    assert lines == ["Not found there, or another file: 0001.", "Relinked 1 slide."]
    assert get_slide_path(project, "0001") == tmp_path / "first" / "0001.svs"
    shutil.rmtree(tmp_path / "first")
    init_with_rows(project, [("0001", "normal", "A")])
    with pytest.raises(api.RankmixError, match="not known to be the same scan"):
        get_slide_path(project, "0001")


def test_matching_scan_is_used_once_it_replaces_a_rejected_one(project, tmp_path):
    api.relink(project, write_batch(tmp_path / "second", [3, 2]))
    (tmp_path / "first" / "0001.svs").replace(tmp_path / "second" / "0001.svs")
    assert get_slide_path(project, "0001") == tmp_path / "second" / "0001.svs"


def test_first_release_project_is_protected_by_its_bags_fingerprints(new_project, tmp_path, encoder):
    api.embed(new_project, encoder=encoder)
    drop_new_columns(new_project)
    shutil.rmtree(tmp_path / "first")
    api.relink(new_project, write_batch(tmp_path / "second", [3, 2]))
    with pytest.raises(api.RankmixError, match="not known to be the same scan"):
        get_slide_path(new_project, "0001")


def test_project_moves_together_with_its_slides(new_project, tmp_path):
    (tmp_path / "drive").mkdir()
    for name in ("project", "first"):
        (tmp_path / name).rename(tmp_path / "drive" / name)
    assert get_slide_path(tmp_path / "drive" / "project", "0001") == tmp_path / "drive" / "first" / "0001.svs"
