"""Project initialization: name matching, classes, folds and the intake report."""

import shutil

import pytest
from factories import export_rows, make_tissue, write_csv, write_svs

from napari_rankmix import api
from napari_rankmix.project.project import Project


def run_init(tmp_path, rows, files=(), header="slide_id label", **options):
    for seed, name in enumerate(files):
        write_svs(tmp_path / "slides" / name, make_tissue(256, 256, seed))
    table_path = write_csv(tmp_path / "labels.csv", header, rows)
    intake = api.init(
        tmp_path / "p", table_path, tmp_path / "slides" if (tmp_path / "slides").exists() else None, **options
    )
    return Project(tmp_path / "p"), "\n".join([*intake.summary, *(problem.line() for problem in intake.problems)])


def test_ids_remain_strings_and_only_slide_extensions_are_stripped(tmp_path):
    names = ["007", "1.10", "1.1", "12E3", "a.b.svs", "deep"]
    files = ["007.svs", "1.10.svs", "1.1.svs", "12E3.SVS", "a.b.svs", "x/y/deep.svs"]
    project, _ = run_init(tmp_path, zip(names, ["low", "high"] * 3, strict=True), files)
    assert {name: slide.path for name, slide in project.slides.items()} == dict(
        zip([*names[:4], "a.b", "deep"], files, strict=True)
    )
    assert (project.classes.names, project.classes.negative) == (("high", "low"), None)


def test_all_mismatches_are_reported_and_suggestions_not_applied(tmp_path):
    project, report = run_init(
        tmp_path, [("a", "x"), ("case_7", "y"), ("b", "x"), ("b", "y")], ["a.svs", "a.tiff", "Case-007.svs", "b.svs"]
    )
    assert "a (a.svs, a.tiff)" in report and "case_7 (is it Case-007.svs?)" in report
    assert (
        "without a row, left out: Case-007.svs" in report
        and "two labels: b" in report
        and "each slide counts as one" in report
    )
    assert [(slide.path, slide.label) for slide in project.slides.values()] == [("", "x"), ("", "y"), ("b.svs", "")]


def test_label_spellings_merge_and_negative_class_is_reported(tmp_path):
    project, report = run_init(tmp_path, enumerate(["Tumor", "tumor ", "TUMOR", "Benign", "Tumor"]))
    assert project.classes.names == ("Benign", "Tumor") and "The negative class is Benign" in report


def test_patient_slides_and_duplicate_files_share_fold(tmp_path):
    rows = [(f"TCGA-AA-{i // 2:04d}-0{i % 2}Z", "xy"[i // 2 % 2]) for i in range(24)]
    run_init(tmp_path, rows, [f"{name}.svs" for name, _ in rows])
    shutil.rmtree(tmp_path / "p")
    shutil.copy(tmp_path / "slides" / f"{rows[0][0]}.svs", tmp_path / "slides" / f"{rows[4][0]}.svs")
    project, report = run_init(tmp_path, rows)
    folds = [slide.fold for slide in project.slides.values()]
    assert (
        folds[::2] == folds[1::2]
        and folds[0] == folds[4]
        and set(folds) == set(range(5))
        and "Copies of one file" in report
    )


def test_site_confounded_with_label_is_reported(tmp_path):
    assert (
        "Every site holds one class"
        in run_init(tmp_path, [(i, "xy"[i % 2], "AB"[i % 2]) for i in range(6)], header="id label hospital")[1]
    )
    assert "Every site holds one class" in api.report(tmp_path / "p").read_text("utf-8")


def test_invalid_headers_are_reported_and_other_slides_processed(tmp_path, encoder):
    write_svs(tmp_path / "slides" / "bare.svs", make_tissue(448, 448), mpp=None)
    write_svs(tmp_path / "slides" / "odd.svs", make_tissue(600, 600), mpp=0.22)
    (tmp_path / "slides" / "broken.svs").write_text("no")
    project, report = run_init(tmp_path, [(name, "x") for name in ("bare", "odd", "broken")])
    for expected_text in (
        "bare.svs has no pixel size",
        "odd.svs says 20x but has pixels of 0.22",
        "broken.svs cannot be read",
        "Only one class",
    ):
        assert expected_text in report
    assert len(api.embed(project.directory, encoder=encoder).lines) == 3
    assert {(row["slide_id"], row["size"]) for row in export_rows("tiles", project)} == {("odd", "509")}
    with pytest.raises(api.RankmixError, match="only one class"):
        api.train(project.directory)
    api.init(project.directory, slides=tmp_path / "slides", mpp=0.5)
    api.embed(project.directory)
    assert {(row["slide_id"], row["size"]) for row in export_rows("tiles", project)} == {
        ("odd", "509"),
        ("bare", "224"),
    }


def test_second_init_preserves_folds_and_moves_test_patients(tmp_path):
    header = "slide_id label case_id split"
    original_project, _ = run_init(tmp_path, [(i, "xy"[i % 2], f"p{i}", "train") for i in range(12)], header=header)
    folds = {name: slide.fold for name, slide in original_project.slides.items()}
    updated_project, report = run_init(
        tmp_path, [(20, "x", "P3", ""), (21, "x", "p4", "Test"), (22, "y", "new", "")], header=header
    )
    assert {name: slide.fold for name, slide in updated_project.slides.items()}.items() >= (
        folds | {"20": folds["3"], "4": -1, "21": -1}
    ).items()
    assert "test split, where their patient is: 4" in report


def test_moved_directory_is_relinked(trained, cohort, tmp_path):
    moved_directory = shutil.copytree(cohort / "slides", tmp_path / "new place é" / "inner")
    (moved_directory / "s1.tif").write_bytes((moved_directory / "s2.tif").read_bytes())
    assert api.relink(trained.directory, moved_directory.parent) == [
        "Not found there, or another file: s1.",
        "Relinked 7 slides.",
    ]
    project = Project(trained.directory)
    assert project.get_slide_path(project.slides["s0"]) == (moved_directory / "s0.tif").resolve()


def test_newer_format_version_is_rejected(trained):
    path = trained.directory / "project.toml"
    path.write_text(path.read_text().replace("format = 2", "format = 3\nnovelty = true"))
    with pytest.raises(api.RankmixError, match="newer release"):
        api.status(trained.directory)
