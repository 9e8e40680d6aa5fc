"""Exports and the report for patients, targets, and cohorts that changed after a run."""

import json
import re
import shutil

import numpy as np
import pytest
import tifffile
from factories import FAST_TRAINING_OPTIONS, append_reviews, create_bag_project, export_rows, read_csv, write_csv
from sklearn.metrics import roc_auc_score

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.pipeline.exports.figures import create_slide_figure
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project
from napari_rankmix.project.studies import Study, StudyTable, write_study
from napari_rankmix.slides.synthetic import draw_slide, write_slide

TABLE_EXPORTS = ["slides", "patients", "tiles", "worklist", "reviews", "labels", "audit"]
LABELS = ["tumor", "normal", "normal", "normal"] * 6
"""Each patient has two slides: one of each class for an even index, and two normal ones for an odd index."""
TILE_KEY = ReviewKey("s0", "tile", Box(0, 0, 100))
SLIDE_TILE_KEY = ReviewKey("s0", "tile", Box(224, 224, 224))
PRIVATE_PATTERN = re.compile(r"Quixby|Zanther|19[56]\d-0[34]-\d\d|full_name|birth_date", re.IGNORECASE)


def apply_table(project, header, rows):
    """Give `init` a further table, and return the reopened project."""
    api.init(project.directory, write_csv(project.directory.parent / "correction.csv", header, rows))
    return Project(project.directory)


def read_report(project, **options):
    """Return the report without its embedded images."""
    return re.sub(r'"data:[^"]*"', '""', api.report(project.directory, **options).read_text("utf-8"))


def update_prediction(project, slide_id, **fields):
    path = project.runs.get_current_run().directory / "result.json"
    result = json.loads(path.read_text())
    result["predictions"][slide_id] |= fields
    path.write_text(json.dumps(result))


@pytest.fixture(scope="module")
def _study_directory(tmp_path_factory):
    columns = {
        "msi": ["MSI", "MSI", "MSS", "MSS"] * 6,
        "full_name": [f"Quixby {index // 2}" for index in range(24)],
        "birth_date": [f"1951-03-{10 + index // 2}" for index in range(24)],
    }
    project = create_bag_project(tmp_path_factory.mktemp("study"), LABELS, extra=columns)
    apply_table(project, "slide_id patient_id", [(f"s{index}", f"case{index // 2}") for index in range(24)])
    api.train(project.directory, **FAST_TRAINING_OPTIONS)
    api.ensemble(project.directory)
    return project.directory


@pytest.fixture
def study(_study_directory, tmp_path):
    return Project(shutil.copytree(_study_directory, tmp_path / "project"))


def test_patient_with_one_positive_slide_is_labelled_and_predicted_positive(study):
    rows = export_rows("patients", study)
    assert list(rows[0])[:6] == ["patient_id", "label", "fold", "predicted", "score_tumor", "score_normal"]
    assert [row["label"] for row in rows] == ["tumor", "normal"] * 6
    assert [row["fold"] for row in rows] == [row["fold"] for row in export_rows("slides", study)[::2]]
    for row in rows:
        assert (row["predicted"] == "tumor") == (float(row["score_tumor"]) >= float(row["threshold"]))


def test_patient_metrics_of_status_and_report_follow_from_the_patient_table(study):
    rows, metrics = export_rows("patients", study), api.status(study.directory)["metrics"]["out of fold, per patient"]
    auc = roc_auc_score([row["label"] == "tumor" for row in rows], [float(row["score_tumor"]) for row in rows])
    accuracy = sum(row["label"] == row["predicted"] for row in rows) / len(rows)
    assert (metrics["auc"][0], metrics["accuracy"][0]) == pytest.approx((auc, accuracy), abs=1e-4)
    assert "<td>out of fold, per patient</td><td>12</td>" in read_report(study)


def test_run_stored_without_patient_metrics_gets_them(study):
    expected, path = api.status(study.directory)["metrics"], study.runs.get_current_run().directory / "result.json"
    result = json.loads(path.read_text())
    del result["metrics"]["out of fold, per patient"]
    path.write_text(json.dumps(result))
    assert api.status(study.directory)["metrics"] == expected


def test_slide_without_a_call_withholds_only_a_negative_patient_call(study):
    for slide_id, score in (("s0", 0.99), ("s2", 0.01)):
        predicted = "tumor" if score > 0.5 else "normal"
        update_prediction(study, slide_id, predicted=predicted, scores={"normal": 1 - score, "tumor": score})
    for slide_id in ("s1", "s3"):
        update_prediction(study, slide_id, distance_ratio=3)
    calls = [(row["predicted"], row["score_tumor"]) for row in export_rows("patients", study)[:2]]
    assert calls == [("tumor", "0.99"), ("no call", "0.01")]


def test_patient_keeps_the_label_but_not_the_score_of_an_excluded_slide(study):
    append_reviews(study, [(ReviewKey("s0", "quality"), "unusable")])
    (row,) = export_rows("patients", study, slide="s0")
    assert (row["label"], row["excluded"]) == ("tumor", "no counted slide has the patient's label")
    assert row["score_tumor"] == export_rows("slides", study)[1]["score_tumor"]


def test_patients_are_exported_before_a_run(bags):
    assert list(export_rows("patients", bags)[0].values())[:2] == ["p0", "tumor"]


def test_each_target_exports_its_own_labels_reviews_and_run(study, run, tmp_path):
    api.train(study.directory, target="msi", **FAST_TRAINING_OPTIONS)
    append_reviews(Project(study.directory, "msi"), [(TILE_KEY, "MSI")])
    assert run("export", "slides", study.directory, "--target", "msi", "--out", tmp_path / "msi.csv")[0] == 0
    row = read_csv(tmp_path / "msi.csv")[0]
    assert row["label"] == "MSI" and row["score_MSI"] and row["run"] != export_rows("slides", study)[0]["run"]
    for kind in ("reviews", "audit"):
        assert [len(export_rows(kind, study, target=target)) for target in ("msi", None)] == [1, 0]
    assert "confirm top tile" in {row["reason"] for row in export_rows("worklist", study, target="msi")}
    assert "tumor" not in read_report(study, target="msi") and "MSI" not in read_report(study)


def test_quality_target_exports_grades_and_lists_ungraded_slides(study):
    study = apply_table(study, "slide_id quality", [(f"s{index}", "1133"[index % 4]) for index in range(20)])
    api.train(study.directory, target="quality", **FAST_TRAINING_OPTIONS)
    expected = {(f"s{index}", "quality") for index in range(20, 24)}
    assert {(row["slide_id"], row["kind"]) for row in export_rows("worklist", study, target="quality")} == expected
    assert [row["label"] for row in export_rows("slides", study, target="quality")[1:3]] == ["usable", "poor"]
    assert expected < {(row["slide_id"], row["kind"]) for row in export_rows("worklist", study)}


@pytest.mark.parametrize("kind", TABLE_EXPORTS)
def test_withdrawn_patient_is_in_no_table(study, kind):
    event = append_reviews(study, [(TILE_KEY, "tumor")])
    append_reviews(study, [], retracts=event.id)
    append_reviews(study, [(TILE_KEY._replace(slide_id=slide_id), "normal") for slide_id in ("s1", "s2")])
    api.withdraw_slides(study.directory, ["case0"])
    cells = {cell for row in export_rows(kind, study) for cell in row.values()}
    assert cells & {"s2", "case1"} and not cells & {"s0", "s1", "case0", event.id}


def test_withdrawn_patient_is_not_named_or_counted_in_the_report(study):
    update_prediction(study, "s0", distance_ratio=3)
    assert re.search(r"\bs0\b", read_report(study))
    api.withdraw_slides(study.directory, ["case0"])
    page = read_report(study)
    assert not re.search(r"\b(s0|s1|case0)\b", page) and "<td>out of fold</td><td>22</td>" in page


@pytest.mark.parametrize("kind", ["geojson", "heatmaps", "figures", "images"])
def test_repeated_export_deletes_the_files_of_a_withdrawn_slide(trained, tmp_path, kind):
    append_reviews(trained, [(SLIDE_TILE_KEY, "tumor")])
    api.export(kind, trained.directory, directory := tmp_path / "out", slide="s0")
    assert list(directory.rglob("s0*"))
    api.withdraw_slides(trained.directory, ["s0"])
    api.export(kind, trained.directory, directory, slide="s1")
    assert not list(directory.rglob("s0*"))


def test_model_trained_on_a_withdrawn_patient_is_refused(study, tmp_path):
    api.withdraw_slides(study.directory, ["case0"])
    with pytest.raises(api.RankmixError, match="trained on 2 withdrawn slides"):
        api.export("model", study.directory, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_stale_run_is_marked_in_every_export_of_its_results(trained, tmp_path):
    project = apply_table(trained, "slide_id label", [("s7", "tumor")])
    for kind in ("slides", "patients", "tiles", "worklist"):
        assert all("stale" in row["warnings"] for row in export_rows(kind, project))
    for kind in ("geojson", "heatmaps", "model"):
        api.export(kind, project.directory, tmp_path / kind)
    features = json.loads((tmp_path / "geojson" / "s0.geojson").read_text())["features"]
    assert all("stale" in feature["properties"]["name"] for feature in features)
    assert "stale" in tifffile.tiffcomment(tmp_path / "heatmaps" / "s0.ome.tif")
    assert "stale" in (tmp_path / "model" / "WARNINGS.txt").read_text()
    assert "stale" in create_slide_figure(RunOutputs.load(project), "s0").get_suptitle()
    assert "Since this run: labels changed" in read_report(project)


def test_provisional_run_is_marked(study):
    path = study.runs.get_current_run().directory / "snapshot.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"is_provisional": True}))
    assert "provisional" in export_rows("tiles", study, slide="s0")[0]["warnings"]
    assert "(provisional)" in read_report(study)


def test_report_shows_no_metric_once_a_patient_spans_folds(study):
    write_study(study, "compare", Study(title="Backbones", tables=(StudyTable(header=("AUC",), rows=(("0.987",),)),)))
    assert "0.987" in read_report(study)
    project = apply_table(study, "slide_id patient_id", [(f"s{index}", f"case{index % 4}") for index in range(24)])
    page = read_report(project)
    assert "are withdrawn" in page and not re.search(r"never saw|\d\.\d{3}\b|ROC|Predicted ", page.split("Methods")[0])


def test_model_is_refused_once_a_patient_spans_folds(study, tmp_path):
    apply_table(study, "slide_id patient_id", [(f"s{index}", f"case{index % 4}") for index in range(24)])
    with pytest.raises(api.RankmixError, match="spans its folds"):
        api.export("model", study.directory, tmp_path / "model")


def test_added_class_that_sorts_first_changes_no_score_vote_or_worklist_item(study):
    def export_values(kind):
        rows = export_rows(kind, study, slide="s0")
        return [{column: cell for column, cell in row.items() if column != "warnings"} for row in rows]

    append_reviews(study, [(TILE_KEY, "tumor")])
    api.ensemble(study.directory)
    expected = {kind: export_values(kind) for kind in ("slides", "tiles", "worklist")}
    project = apply_table(study, "slide_id label", [(f"s{index}", "adenoma") for index in range(2, 22, 4)])
    assert project.classes.names == ("normal", "adenoma", "tumor")
    assert {kind: export_values(kind) for kind in expected} == expected
    assert export_rows("slides", project)[2]["label"] == "adenoma"


def test_tile_only_class_is_exported_and_leaves_the_worklist(trained, tmp_path):
    api.set_target(trained.directory, "label", tile_classes=["necrosis"])
    item = next(row for row in export_rows("worklist", trained, slide="s0") if row["kind"] == "tile")
    key = ReviewKey("s0", "tile", Box(int(item["x"]), int(item["y"]), int(item["size"])))
    append_reviews(Project(trained.directory), [(key, "necrosis")])
    for kind in ("geojson", "images"):
        api.export(kind, trained.directory, tmp_path / kind, slide="s0")
    feature = json.loads((tmp_path / "geojson" / "s0.geojson").read_text())["features"][0]
    assert feature["properties"]["classification"]["name"] == export_rows("reviews", trained)[0]["label"] == "necrosis"
    assert len(list((tmp_path / "images" / "necrosis").iterdir())) == 1
    assert (item["x"], item["y"]) not in {(row["x"], row["y"]) for row in export_rows("worklist", trained, slide="s0")}


def test_images_of_a_renamed_class_leave_its_old_directory(trained, tmp_path):
    append_reviews(trained, [(SLIDE_TILE_KEY, "tumor")])
    api.export("images", trained.directory, directory := tmp_path / "out")
    apply_table(trained, "slide_id label", [(f"s{index}", "cancer") for index in range(0, 8, 2)])
    api.export("images", trained.directory, directory)
    assert [path.parent.name for path in directory.rglob("*.png")] == ["cancer"]


def test_earlier_scan_is_applied_in_no_export(cohort, encoder, tmp_path):
    slide_directory = shutil.copytree(cohort / "slides", tmp_path / "slides")
    api.init(directory := tmp_path / "project", cohort / "labels.csv", slide_directory)
    api.embed(directory, encoder=encoder)
    api.train(directory, **FAST_TRAINING_OPTIONS)
    append_reviews(Project(directory), [(SLIDE_TILE_KEY, "tumor"), (ReviewKey("s0", "slide"), "normal")])
    api.export("geojson", directory, tmp_path / "out", slide="s0")
    write_slide(slide_directory / "s0.tif", draw_slide(np.random.default_rng(99), 5, 4, True)[0])
    api.init(directory, cohort / "labels.csv", slide_directory)
    for kind in ("geojson", "heatmaps", "figures", "images"):
        api.export(kind, directory, tmp_path / "out", slide="s0")
    assert not list((tmp_path / "out").rglob("s0*"))
    assert not any(export_rows(kind, directory, slide="s0") for kind in ("tiles", "reviews", "worklist"))
    for kind in ("slides", "patients"):
        assert [(row["label"], row["score_tumor"]) for row in export_rows(kind, directory, slide="s0")] == [
            ("tumor", "")
        ]
    assert [row["earlier_scan"] for row in export_rows("audit", directory)] == ["True"] * 2


@pytest.mark.parametrize(("target", "original", "corrected"), [("label", "tumor", "normal"), ("msi", "MSI", "MSS")])
def test_exported_labels_given_to_init_keep_the_original_labels(study, tmp_path, target, original, corrected):
    append_reviews(Project(study.directory, target), [(ReviewKey("s0", "slide"), corrected)])
    other_target = "msi" if target == "label" else "label"
    other_labels = [row["label"] for row in export_rows("slides", study, target=other_target)]
    for _ in range(2):
        api.export("labels", study.directory, tmp_path / "corrected.csv", target=target)
        api.init(study.directory, tmp_path / "corrected.csv")
    api.train(study.directory, target=target, **FAST_TRAINING_OPTIONS)
    row = export_rows("slides", study, target=target)[0]
    assert (row["label"], row["original_label"]) == (corrected, original)
    assert "<td>out of fold, original labels</td>" in read_report(study, target=target)
    assert [row["label"] for row in export_rows("slides", study, target=other_target)] == other_labels


@pytest.mark.parametrize("project_name", ["project", "second"])
def test_export_given_to_init_is_replaced_only_by_its_own_kind(study, tmp_path, project_name):
    api.export("labels", study.directory, path := tmp_path / "table.csv")
    api.init(tmp_path / project_name, path)
    expected = path.read_bytes()
    with pytest.raises(api.RankmixError, match="given to init"):
        api.export("slides", study.directory, path)
    with pytest.raises(api.RankmixError, match="given to init"):
        api.report(study.directory, path)
    assert path.read_bytes() == expected
    append_reviews(Project(study.directory), [(ReviewKey("s0", "slide"), "normal")])
    api.export("labels", study.directory, path)
    assert read_csv(path)[0]["label"] == "normal"


def test_every_file_of_the_project_is_refused(study):
    append_reviews(study, [(TILE_KEY, "tumor")])
    for path in study.directory.iterdir():
        with pytest.raises(api.RankmixError, match="part of the project"):
            api.export("slides", study.directory, path / "new.csv" if path.is_dir() else path)


def test_columns_that_were_not_asked_for_are_in_no_output(study, tmp_path):
    rows = [("s0", "Zanther", "1962-04-01"), ("s1", "Zanther", "NA"), ("s99", "Zanther Junior", "1963-04-02")]
    apply_table(study, "slide_id full_name birth_date", rows)
    for kind in [*TABLE_EXPORTS, "geojson", "model"]:
        api.export(kind, study.directory, tmp_path / "out" / kind)
    (tmp_path / "out" / "report").write_text(read_report(study), "utf-8")
    for path in (path for path in (tmp_path / "out").rglob("*") if path.is_file()):
        assert not PRIVATE_PATTERN.search(path.read_text("latin-1")), path.name
