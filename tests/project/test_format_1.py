"""Compatibility with a project, a model and their exports from the first release. Never regenerate `format-1.zip`."""

import shutil
from pathlib import Path
from statistics import fmean

import h5py
import pytest
from factories import FAST_TRAINING_OPTIONS, export_rows, read_csv
from safetensors.numpy import load_file

from napari_rankmix import api
from napari_rankmix.pipeline.calls import get_slide_call
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.annotation_store import read_stored_annotations
from napari_rankmix.project.project import Project
from napari_rankmix.project.quality_store import read_quality


@pytest.fixture
def format_1_project(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return Project(tmp_path / "project")


def test_project_opens_and_exports_the_released_values(format_1_project, tmp_path):
    for path in sorted((tmp_path / "expected").iterdir()):
        rows = [row for row in export_rows(path.stem, format_1_project) if row.get("overruled") != "True"]
        for expected_row, actual_row in zip(read_csv(path), rows, strict=True):
            assert expected_row.items() <= actual_row.items()
    assert (
        read_stored_annotations(format_1_project, "s2").areas["tumor"].area == 60_000
        and len(read_quality(format_1_project, "s0").pen) == 1
    )
    assert [job.state for job in api.jobs(format_1_project.directory)] == ["finished"] * 3
    assert format_1_project.settings.slurm.partition == "main" and "Transfer" in api.report(
        format_1_project.directory
    ).read_text("utf-8")


def test_model_bundle_reproduces_the_released_scores(format_1_project, tmp_path):
    api.init(tmp_path / "new", tmp_path / "labels.csv")
    api.import_features(tmp_path / "new", tmp_path / "features")
    api.import_model(tmp_path / "new", tmp_path / "model")
    for export_kind in ("slides", "tiles"):
        expected_rows, actual_rows = (
            read_csv(tmp_path / "expected" / f"{export_kind}.csv"),
            export_rows(export_kind, tmp_path / "new"),
        )
        assert [float(row["score_tumor"]) for row in actual_rows] == pytest.approx(
            [float(row["score_tumor"]) for row in expected_rows], abs=1e-4
        )
    assert [row["agreement"] for row in actual_rows] == [row["agreement"] for row in expected_rows]


@pytest.fixture
def shifted_bag(format_1_project, tmp_path):
    path = shutil.copy(next((tmp_path / "features").iterdir()), tmp_path / "foreign.h5")
    with h5py.File(path, "r+") as file:
        file["features"][...] += 5
    return path


def test_slide_calls_use_the_threshold_of_their_fold(format_1_project):
    run_outputs = RunOutputs.load(format_1_project)
    thresholds = {
        fold: load_file(run_outputs.run.get_weights_path(fold))["threshold"].item() for fold in run_outputs.cohort_folds
    }
    for slide_id, record in run_outputs.records.items():
        expected = thresholds.get(record.fold, fmean(thresholds.values()))
        assert get_slide_call(run_outputs, slide_id).threshold == pytest.approx(expected, abs=1e-6)


def test_run_gives_no_call_on_shifted_features(format_1_project, shifted_bag):
    assert api.predict(format_1_project.directory, shifted_bag)[0].prediction.predicted == "no call"


def test_model_bundle_gives_no_call_on_shifted_features(tmp_path, shifted_bag):
    api.init(tmp_path / "new", tmp_path / "labels.csv")
    api.import_features(tmp_path / "new", tmp_path / "features")
    api.import_model(tmp_path / "new", tmp_path / "model")
    assert api.status(tmp_path / "new")["no_call"] == []
    assert api.predict(tmp_path / "new", shifted_bag)[0].prediction.predicted == "no call"


def test_run_is_not_reused_for_the_same_inputs(format_1_project):
    old_run = format_1_project.runs.get_current_run()
    assert not format_1_project.runs.resolve_run(old_run.recipe, old_run.snapshot).is_finished
    assert api.status(format_1_project.directory)["warnings"] == ["trained by an earlier release"]


def test_run_exports_are_unchanged_after_retraining(format_1_project):
    old_run, expected = format_1_project.runs.get_current_run(), export_rows("slides", format_1_project)
    api.train(format_1_project.directory, **FAST_TRAINING_OPTIONS)
    assert api.status(format_1_project.directory)["warnings"] == []
    assert export_rows("slides", format_1_project, run=old_run.id) == expected


def test_plain_table_gets_the_released_folds(format_1_project, tmp_path):
    api.init(tmp_path / "new", tmp_path / "labels.csv")
    expected = {row["slide_id"]: int(row["fold"]) for row in read_csv(format_1_project.directory / "cohort.csv")}
    assert {slide_id: slide.fold for slide_id, slide in Project(tmp_path / "new").slides.items()} == expected
