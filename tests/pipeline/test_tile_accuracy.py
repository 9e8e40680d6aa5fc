"""Tests that tile accuracy is estimated only from tiles selected independently of the model."""

import json
import re
import shutil

import numpy as np
import pytest
from factories import FAST_TRAINING_OPTIONS, append_reviews, create_bag_project, export_rows, write_csv

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.pipeline.models.ensemble_evaluation import EvaluationSampler, evaluate_tile_accuracy
from napari_rankmix.pipeline.models.snapshot import build_tile_labels
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.worklist import build_worklist
from napari_rankmix.project.project import Project

SLIDE_COUNT, TILE_COUNT = 40, 40
ENSEMBLE_OPTIONS = {"size": 7, "epochs": 2}
TEST_SLIDE_COUNT = 8


@pytest.fixture(scope="module")
def project_template(tmp_path_factory):
    splits = ["test"] * TEST_SLIDE_COUNT + ["train"] * (SLIDE_COUNT - TEST_SLIDE_COUNT)
    labels = ["tumor", "tumor", "tumor", "normal"] * (SLIDE_COUNT // 4)
    project = create_bag_project(
        tmp_path_factory.mktemp("bags"), labels, TILE_COUNT, strength=2, extra={"split": splits}
    )
    api.train(project.directory, **FAST_TRAINING_OPTIONS)
    api.ensemble(project.directory, **ENSEMBLE_OPTIONS)
    return project.directory


@pytest.fixture
def project(project_template, tmp_path):
    return Project(shutil.copytree(project_template, tmp_path / "project"))


def get_true_label(slide_id, x, y):
    return "tumor" if int(slide_id[1:]) % 4 < 3 and int(y) == 0 and int(x) < 600 else "normal"


def import_true_labels(project, rows):
    tiles = [(row["slide_id"], row["x"], row["y"]) for row in rows if row["x"]]
    table = [(*tile, 100, get_true_label(*tile)) for tile in tiles]
    path = project.directory.parent / f"answers{len(project.load_review_index().events_by_id)}.csv"
    api.import_reviews(project.directory, write_csv(path, "slide_id x y size label", table))


def compute_true_accuracy(project, *, is_test=False):
    results = {"normal": [], "tumor": []}
    for row in export_rows("tiles", project):
        tile = row["slide_id"], row["x"], row["y"]
        if (int(tile[0][1:]) < TEST_SLIDE_COUNT) == is_test:
            results[get_true_label(*tile)].append(row["ensemble_label"] == get_true_label(*tile))
    return np.mean([np.mean(values) for values in results.values()])


def train_and_parse_accuracies(project):
    text = "\n".join(api.ensemble(project.directory, **ENSEMBLE_OPTIONS).lines)
    matches = re.findall(r"Balanced accuracy ([\d.]+) on ([\d,]+) labelled tiles, ([a-z ]+)\.", text)
    return {split: (float(accuracy), int(count.replace(",", ""))) for accuracy, count, split in matches}


def test_accuracy_after_worklist_review_rounds_approximates_true_accuracy(project):
    for _ in range(2):
        rows = export_rows("worklist", project)
        import_true_labels(project, rows[:150] + [row for row in rows[150:] if row["reason"] == "random control"][:150])
        api.train(project.directory, **FAST_TRAINING_OPTIONS)
        accuracy, tile_count = train_and_parse_accuracies(project)["out of fold"]
    assert accuracy == pytest.approx(compute_true_accuracy(project), abs=0.04) and tile_count > 250


def test_targeted_reviews_give_no_accuracy_and_no_threshold(project):
    import_true_labels(project, [row for row in export_rows("worklist", project) if row["reason"] != "random control"])
    lines = api.ensemble(project.directory, **ENSEMBLE_OPTIONS).lines
    result = project.runs.get_current_run().get_current_ensemble().result
    assert "too few tiles" in lines[1] and not any("Balanced accuracy" in line for line in lines)
    assert result.curve == [] and set(result.thresholds.values()) == {None}


def test_evaluation_sample_of_new_reviews_is_bounded_by_random_controls(project):
    run_outputs = RunOutputs.load(project)
    items = [item for item in build_worklist(run_outputs, project.load_review_index()) if item.key.box][:400]
    append_reviews(project, [(item.key, get_true_label(item.key.slide_id, *item.key.box[:2])) for item in items])
    sampler, review_index = EvaluationSampler(project, run_outputs.ensemble), project.load_review_index()
    for slide_id in project.slides:
        tiles = project.get_bag_store().read_tiles(slide_id)
        sampler.set_labels(
            slide_id, build_tile_labels(tiles, review_index.get_tile_labels(slide_id), None, project.classes)
        )
    labels_by_slide = sampler.select_rows(run_outputs.ensemble.snapshot.cases)
    selected = {(slide_id, row) for slide_id, labels in labels_by_slide.items() for row in labels.rows.tolist()}
    controls = {(item.key.slide_id, item.row) for item in items if item.reason == "random control"}
    assert len(controls) > 40 and controls <= selected and len(selected) < 2 * len(controls)


def test_test_split_is_reported_separately_from_folds(project):
    import_true_labels(project, export_rows("tiles", project))
    accuracies = train_and_parse_accuracies(project)
    fold_tile_count = (SLIDE_COUNT - TEST_SLIDE_COUNT) * TILE_COUNT
    assert accuracies == {
        "out of fold": (pytest.approx(compute_true_accuracy(project), abs=6e-4), fold_tile_count),
        "test split": (
            pytest.approx(compute_true_accuracy(project, is_test=True), abs=6e-4),
            TEST_SLIDE_COUNT * TILE_COUNT,
        ),
    }
    assert project.runs.get_current_run().get_current_ensemble().result.labelled_tiles == fold_tile_count
    assert f"rest on {fold_tile_count:,} tiles" in "".join(
        api.study(project.directory, "grades", **ENSEMBLE_OPTIONS).lines
    )


def test_imported_model_accuracy_is_not_reported_as_out_of_fold(project, tmp_path):
    api.export("model", project.directory, tmp_path / "model")
    target_project = create_bag_project(tmp_path / "other", ["tumor", "tumor", "tumor", "normal"], TILE_COUNT, seed=1)
    tiles = [
        (slide_id, x, y)
        for slide_id in target_project.slides
        for x, y in target_project.get_bag_store().read_tiles(slide_id).xy.tolist()
    ]
    append_reviews(
        target_project,
        [(ReviewKey(slide_id, "tile", Box(x, y, 100)), get_true_label(slide_id, x, y)) for slide_id, x, y in tiles],
    )
    api.import_model(target_project.directory, tmp_path / "model")
    target_project = Project(target_project.directory)
    ensemble = target_project.runs.get_current_run().get_current_ensemble()
    results = evaluate_tile_accuracy(target_project, ensemble)
    assert results and all(split.startswith("imported model") for split in results) and not ensemble.result.curve


def test_reviewed_annotated_tile_stays_in_evaluation_sample(project, tmp_path):
    geometry = {"type": "Polygon", "coordinates": [[[0, 0], [600, 0], [600, 100], [0, 100], [0, 0]]]}
    feature = {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": "tumor"}}}
    (path := tmp_path / "s8.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    api.import_annotations(project.directory, path)
    append_reviews(project, [(ReviewKey("s8", "tile", Box(x, 0, 100)), "tumor") for x in (0, 100, 200)])
    api.ensemble(project.directory, **ENSEMBLE_OPTIONS)
    result = evaluate_tile_accuracy(project, project.runs.get_current_run().get_current_ensemble())["out of fold"]
    assert result.class_counts == {"normal": 0, "tumor": 6}
