"""Runs that the cohort has outdated."""

import shutil

import numpy as np
import pytest
from factories import FAST_TRAINING_OPTIONS, append_reviews, create_bag_project, export_rows, write_csv

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.domain.warnings import RunWarning, StaleReason
from napari_rankmix.pipeline.models.ensemble_evaluation import evaluate_tile_accuracy
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project
from napari_rankmix.slides.synthetic import draw_slide, write_slide

LABELS = ["tumor", "normal"] * 10


@pytest.fixture(scope="module")
def _original_directory(tmp_path_factory):
    project = create_bag_project(tmp_path_factory.mktemp("stale"), LABELS)
    append_reviews(project, [(ReviewKey("s0", "tile", Box(0, 0, 100)), "tumor")])
    api.train(project.directory, **FAST_TRAINING_OPTIONS)
    api.ensemble(project.directory, size=3)
    return project.directory


@pytest.fixture
def directory(_original_directory, tmp_path):
    """Return a copy of a project of twenty bags, with a run and an ensemble."""
    return shutil.copytree(_original_directory, tmp_path / "project")


@pytest.fixture
def rescanned(cohort, encoder, tmp_path):
    """Return a trained project whose file of slide s0 was then overwritten."""
    shutil.copytree(cohort / "slides", tmp_path / "slides")
    api.init(tmp_path / "project", cohort / "labels.csv", tmp_path / "slides")
    api.embed(tmp_path / "project", encoder=encoder)
    api.train(tmp_path / "project", **FAST_TRAINING_OPTIONS)
    write_slide(tmp_path / "slides" / "s0.tif", draw_slide(np.random.default_rng(99), 4, 5, False)[0])
    return tmp_path / "project"


def add_table(directory, header, rows):
    api.init(directory, write_csv(directory.parent / "correction.csv", header, rows))


def load_outputs(directory):
    return RunOutputs.load(Project(directory))


def merge_patients(directory):
    """Make four slides of each class one patient's."""
    add_table(directory, "slide_id patient_id", [(f"s{i}", f"q{i % 2}{i // 8}") for i in range(20)])


def test_new_reviews_and_a_repeated_table_leave_the_run_current(directory):
    append_reviews(Project(directory), [(ReviewKey("s1", "slide"), "tumor"), (ReviewKey("s2", "quality"), "unusable")])
    add_table(directory, "slide_id patient_id label", [(f"s{i}", f"p{i}", label) for i, label in enumerate(LABELS)])
    assert api.status(directory)["warnings"] == []


@pytest.mark.parametrize(
    ("header", "rows", "reason", "expected"),
    [
        ("slide_id label", [("s0", "normal")], StaleReason.LABELS, ("s0",)),
        ("slide_id label", [("s0", ""), ("s1", "normal")], StaleReason.LABELS, ("s0",)),
        ("slide_id patient_id", [("s3", "renamed")], StaleReason.PATIENTS, ("s3",)),
        ("slide_id split", [("s4", "test")], StaleReason.FOLDS, ("s4",)),
        ("slide_id label", [("new", "tumor")], StaleReason.ADDED, ("new",)),
        ("slide_id label", [(f"s{i}", "cancer") for i in range(0, 20, 2)], StaleReason.CLASSES, ("cancer", "tumor")),
    ],
)
def test_correction_marks_the_run_stale_with_its_reason(directory, run, header, rows, reason, expected):
    add_table(directory, header, rows)
    assert load_outputs(directory).staleness.changes[reason] == expected
    assert api.status(directory)["warnings"] == [RunWarning.STALE] and reason in run("status", directory)[1]


def test_stale_run_is_marked_in_exports_and_predictions(directory):
    add_table(directory, "slide_id label", [("s0", "normal")])
    assert all(RunWarning.STALE in row["warnings"] for row in export_rows("slides", directory))
    assert RunWarning.STALE in api.predict(directory, "s5")[0].call.warnings


def test_ensemble_retrains_a_stale_run(directory):
    add_table(directory, "slide_id label", [("s0", "normal")])
    api.ensemble(directory, size=3)
    status = api.status(directory)
    assert (status["run"], status["ensemble"], status["warnings"]) == (status["runs"][1], True, [])


def test_patient_across_folds_withdraws_every_metric(directory, run):
    assert evaluate_tile_accuracy(Project(directory), load_outputs(directory).ensemble)
    merge_patients(directory)
    status = api.status(directory)
    assert status["metrics"] == {} and RunWarning.METRICS_WITHDRAWN in status["warnings"]
    assert evaluate_tile_accuracy(Project(directory), load_outputs(directory).ensemble) == {}
    for text in (run("status", directory)[1], api.report(directory).read_text("utf-8")):
        assert "withdrawn" in text and "out of fold" not in text and "never saw" not in text


def test_training_after_merging_patients_keeps_each_in_one_fold(directory):
    merge_patients(directory)
    api.train(directory, **FAST_TRAINING_OPTIONS)
    records = load_outputs(directory).records.values()
    assert len({(record.patient_id, record.fold) for record in records}) == 6
    assert api.status(directory)["warnings"] == []


def test_merging_patients_of_one_fold_keeps_the_metrics(directory):
    slides = Project(directory).slides
    slide_ids = [slide_id for slide_id, slide in slides.items() if slide.fold == slides["s0"].fold]
    add_table(directory, "slide_id patient_id", [(slide_id, "p0") for slide_id in slide_ids])
    assert api.status(directory)["warnings"] == [RunWarning.STALE] and api.status(directory)["metrics"]


def test_class_that_sorts_first_leaves_stored_votes_and_scores_their_classes(directory):
    def read_model_columns():
        columns = ("slide_id", "x", "y", "score_tumor", "ensemble_label", "agreement")
        return [[row[column] for column in columns] for row in export_rows("tiles", directory)]

    expected = read_model_columns()
    add_table(directory, "slide_id patient_id label", [(f"a{i}", f"a{i}", "adenoma") for i in range(6)])
    assert Project(directory).classes.scored == ("adenoma", "tumor") and read_model_columns() == expected


def test_withdrawn_slide_has_no_outputs_and_cannot_be_predicted(directory):
    api.withdraw_slides(directory, ["s0"])
    run_outputs = load_outputs(directory)
    assert run_outputs.staleness.changes == {StaleReason.WITHDRAWN: ("s0",)}
    assert "s0" not in run_outputs.predictions and run_outputs.read_slide_outputs("s0").scores is None
    assert "was withdrawn" in api.predict(directory, "s0")[0].problem


def test_withdrawn_slide_is_not_trained_on(directory):
    api.withdraw_slides(directory, ["s0"])
    api.train(directory, **FAST_TRAINING_OPTIONS)
    snapshot = load_outputs(directory).run.snapshot
    assert len(snapshot.cases) == 19 and '"s0"' not in snapshot.model_dump_json()


def test_withdrawn_slide_is_not_embedded(cohort, encoder, tmp_path):
    api.init(tmp_path / "project", cohort / "labels.csv", cohort / "slides")
    api.withdraw_slides(tmp_path / "project", [f"s{index}" for index in range(1, 8)])
    api.embed(tmp_path / "project", encoder=encoder)
    assert [path.name[:2] for path in tmp_path.glob("project/bags/*/*.safetensors")] == ["s0"]


def test_old_scan_gives_no_map_or_prediction_at_any_stage(rescanned, cohort):
    old_scores = load_outputs(rescanned).predictions["s0"].scores
    assert load_outputs(rescanned).read_slide_outputs("s0").tiles is None
    new_scores = api.predict(rescanned, "s0")[0].prediction.scores
    assert new_scores != old_scores
    for update in (
        lambda: api.init(rescanned, cohort / "labels.csv", rescanned.parent / "slides"),
        lambda: api.embed(rescanned),
    ):
        update()
        run_outputs = load_outputs(rescanned)
        assert run_outputs.staleness.changes == {StaleReason.RESCANNED: ("s0",)}
        assert "s0" not in run_outputs.predictions and run_outputs.read_slide_outputs("s0").scores is None
        assert api.predict(rescanned, "s0")[0].prediction.scores == new_scores


def test_embedding_records_a_rescan_without_init(rescanned):
    api.embed(rescanned)
    assert load_outputs(rescanned).staleness.changes == {StaleReason.RESCANNED: ("s0",)}


def test_withdrawn_slide_is_not_pretrained_on(cohort, tmp_path):
    api.init(tmp_path / "project", cohort / "labels.csv", cohort / "slides")
    api.withdraw_slides(tmp_path / "project", [f"s{index}" for index in range(2, 8)])
    status = api.pretrain(tmp_path / "project", epochs=1, batch=4, tile_px=32, tiles_per_slide=2)
    assert status.lines[-1].startswith("Pretrained on 4 tiles.")
