"""The `qc` command and `quality.csv`."""

import shutil

import numpy as np
import pytest
from factories import append_reviews, read_csv

from napari_rankmix import api
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.project.project import Project
from napari_rankmix.slides.synthetic import draw_slide, write_slide


def test_qc_suggests_grade_3_for_a_blurred_slide_without_grading_it(tmp_path, cohort):
    slides = shutil.copytree(cohort / "slides", tmp_path / "slides")
    write_slide(slides / "s7.tif", draw_slide(np.random.default_rng(7), 5, 4, False, 2.2)[0])
    api.init(project_directory := tmp_path / "p", cohort / "labels.csv", slides)
    api.qc(project_directory)
    assert [row["suggested_grade"] for row in read_csv(project_directory / "quality.csv")] == ["1"] * 7 + ["3"]
    project = Project(project_directory)
    assert project.load_review_index().get_grade(project.slides["s7"]) == ""


def test_qc_lists_histoqc_measures(trained, tmp_path):
    (tmp_path / "results.tsv").write_text(
        "#start_time:\t2020\n#dataset:filename\tcomments\trms_contrast\ns0.tif\t\t0.25\n"
    )
    api.import_histoqc(trained.directory, tmp_path / "results.tsv")
    api.qc(trained.directory)
    assert read_csv(trained.directory / "quality.csv")[0]["histoqc_rms_contrast"] == "0.25"


def test_qc_overwrites_its_table_unless_edited(trained):
    api.qc(trained.directory)
    append_reviews(trained, [(ReviewKey("s0", "quality"), "3")])
    api.qc(trained.directory)
    path = trained.directory / "quality.csv"
    assert read_csv(path)[0]["grade"] == "3"
    path.write_bytes(expected := path.read_bytes().replace(b"s0,A,3", b"s0,A,2"))
    with pytest.raises(api.RankmixError, match="edited"):
        api.qc(trained.directory)
    assert path.read_bytes() == expected


def test_qc_gives_an_unmeasurable_slide_a_row_with_the_reason(tmp_path, cohort):
    slides = shutil.copytree(cohort / "slides", tmp_path / "slides")
    write_slide(slides / "s3.tif", np.full((896, 896, 3), 243, np.uint8))
    api.init(project_directory := tmp_path / "p", cohort / "labels.csv", slides)
    api.qc(project_directory)
    rows = read_csv(project_directory / "quality.csv")
    assert [bool(row["problem"]) for row in rows] == [index == 3 for index in range(8)]
    assert {name for name, cell in rows[3].items() if cell} == {"slide_id", "site", "problem"}
    assert "tissue" in rows[3]["problem"]
