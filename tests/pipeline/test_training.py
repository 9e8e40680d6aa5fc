"""Tests of cross-validated training: accuracy, leakage, determinism and snapshots."""

import gc
import shutil
from typing import get_args
from unittest.mock import Mock

import numpy as np
import pytest
from factories import FAST_TRAINING_OPTIONS, append_reviews, create_bag_project, export_rows
from sklearn.metrics import roc_auc_score

from napari_rankmix import api
from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.recipes import MixName, TrainRecipe
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.learning.dataset import SlideBag
from napari_rankmix.learning.fold_training import TrainingSet
from napari_rankmix.learning.trainer import TrainingBag
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project
from napari_rankmix.project.review_log import gc_disabled


def make_tile_key(slide_id, row):
    return ReviewKey(slide_id, "tile", Box(row % 10 * 100, row // 10 * 100, 100))


def get_latest_auc(project):
    return project.runs.list_finished_runs()[-1].result.metrics["out of fold"]["auc"][0]


def test_training_on_slide_labels_localizes_lesion_tiles(bags):
    api.train(bags.directory)
    slides, tiles = export_rows("slides", bags), export_rows("tiles", bags)
    assert (
        get_latest_auc(bags)
        == roc_auc_score([row["label"] == "tumor" for row in slides], [float(row["score_tumor"]) for row in slides])
        == 1
    )
    is_lesion = [int(row["slide_id"][1:]) % 2 == 0 and row["y"] == "0" and int(row["x"]) < 600 for row in tiles]
    assert roc_auc_score(is_lesion, [float(row["score_tumor"]) for row in tiles]) > 0.99
    assert all(row["predicted"] == row["label"] for row in slides)


def test_uninformative_features_give_chance_auc(tmp_path):
    project = create_bag_project(tmp_path, ["tumor", "normal"] * 40, tiles=20, strength=0)
    api.train(project.directory, **FAST_TRAINING_OPTIONS)
    assert 0.3 < get_latest_auc(project) < 0.66


def test_each_mixing_method_and_backbone_gives_distinct_weights(tmp_path):
    project = create_bag_project(tmp_path, ["tumor", "normal"] * 4, tiles=[20, 35, 50, 1, 28, 9, 41, 15])
    option_sets = [{"mix": mix} for mix in get_args(MixName)] + [
        {"model": "frmil"},
        {"model": "abmil"},
        {"recipe": "paper"},
    ]
    for options in option_sets:
        api.train(project.directory, **options, epochs=3, members=1)
    weights = [
        b"".join(run.get_weights_path(fold).read_bytes() for fold in (0, 1))
        for run in project.runs.list_finished_runs()
    ]
    # The frozen teacher and the live student may rank such small bags identically.
    assert len(weights) == len(option_sets) and len(set(weights)) >= len(option_sets) - 1


def test_held_out_patient_reviews_do_not_affect_their_outputs(bags):
    def train_and_read_outputs():
        api.train(bags.directory, **FAST_TRAINING_OPTIONS)
        api.ensemble(bags.directory)
        run_outputs = RunOutputs.load(bags)
        return [
            (
                run_outputs.predictions[slide_id],
                run_outputs.read_slide_outputs(slide_id).scores.tobytes(),
                run_outputs.read_slide_outputs(slide_id).votes.counts.tobytes(),
            )
            for slide_id in ("s0", other_slide_id)
        ]

    other_slide_id = next(slide_id for slide_id, slide in bags.slides.items() if slide.fold != bags.slides["s0"].fold)
    before = train_and_read_outputs()
    append_reviews(
        bags,
        [
            (ReviewKey("s0", "slide"), "normal"),
            (make_tile_key("s0", 0), "normal"),
            (make_tile_key("s0", 30), "artefact"),
        ],
    )
    after = train_and_read_outputs()
    assert before[0] == after[0] and before[1] != after[1]
    assert set(bags.runs.get_current_run().result.metrics) == {"out of fold", "out of fold, original labels"}


def test_test_split_is_excluded_from_training(tmp_path):
    project = create_bag_project(tmp_path, ["tumor", "normal"] * 6, extra={"split": ["test"] * 4 + ["train"] * 8})
    api.train(project.directory, **FAST_TRAINING_OPTIONS)
    append_reviews(project, [(ReviewKey("s0", "slide"), "normal"), (make_tile_key("s2", 50), "tumor")])
    api.train(project.directory, **FAST_TRAINING_OPTIONS)
    first, second = project.runs.list_finished_runs()
    assert first.result.predictions == second.result.predictions and first.result.metrics["test split"]["auc"][0] == 1


def test_sharded_training_matches_unsharded_for_the_same_seed(bags, tmp_path):
    sharded_project = Project(shutil.copytree(bags.directory, tmp_path / "other"))
    api.train(bags.directory, **FAST_TRAINING_OPTIONS)
    assert "up to date" in api.train(bags.directory, **FAST_TRAINING_OPTIONS).lines[0]
    assert len(bags.runs.list_runs()) == 1
    for shard in ("2/2", "1/2", None):
        assert not sharded_project.runs.list_finished_runs()
        api.train(sharded_project.directory, shard=shard, **FAST_TRAINING_OPTIONS)
    assert sharded_project.runs.get_current_run().result.predictions == bags.runs.get_current_run().result.predictions
    api.train(sharded_project.directory, seed=1, **FAST_TRAINING_OPTIONS)
    assert sharded_project.runs.get_current_run().result.predictions != bags.runs.get_current_run().result.predictions


def test_exceeding_memory_budget_rereads_rows_and_gives_identical_weights():
    # The sampled rows take 12 MB, and one fold may keep an eighth of `memory_mb`.
    features = np.random.default_rng(0).standard_normal((12, 2100, 128), np.float32)

    def train_with_memory_limit(memory_mb):
        readers = [Mock(return_value=bag) for bag in features]
        bags = [SlideBag(f"p{index}", index % 2, 2100, reader) for index, reader in enumerate(readers)]
        recipe = TrainRecipe(epochs=1, max_steps=8, members=1, max_tiles=2000, warm_start=False, memory_mb=memory_mb)
        training_set = TrainingSet(bags, Classes(("normal", "tumor"), "normal"), recipe, lambda: None)
        return training_set.train(recipe, 0, lambda *args: None).to_arrays(), sum(
            reader.call_count for reader in readers
        )

    (expected, ample_read_count), (actual, limited_read_count) = (
        train_with_memory_limit(2048),
        train_with_memory_limit(64),
    )
    assert limited_read_count > ample_read_count
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("labels", [["a", "b", "c"], ["a", "b", "normal"]])
def test_multiclass_run_scores_tiles_per_class(tmp_path, labels):
    project = create_bag_project(tmp_path, labels * 6)
    api.train(project.directory, **FAST_TRAINING_OPTIONS)
    api.ensemble(project.directory)
    outputs = RunOutputs.load(project).read_slide_outputs("s1")
    assert get_latest_auc(project) > 0.98 and outputs.scores.shape == (60, 3 - ("normal" in labels))
    assert (outputs.scores[:6].argmax(axis=1) == 1).all()
    assert (outputs.votes.label[:6] == project.classes.names.index("b")).all()


def test_reviews_set_snapshot_conflicts_exclusions_and_ties(bags):
    append_reviews(
        bags,
        [
            (make_tile_key("s1", 3), "tumor"),
            (ReviewKey("s2", "quality"), "unusable"),
            (ReviewKey("s4", "quality"), "3"),
            (make_tile_key("s6", 1), "tumor"),
        ],
    )
    append_reviews(bags, [(make_tile_key("s6", 1), "normal")], "second")
    api.train(bags.directory, **FAST_TRAINING_OPTIONS)
    snapshot = bags.runs.get_current_run().snapshot
    assert [record.slide_id for record in snapshot.cases if record.conflict] == ["s1"]
    assert [record.slide_id for record in snapshot.cases if record.excluded] == ["s2"]
    assert snapshot.tile_reviews["s6"] == "100 0 100 cannot tell\n"
    worklist_entries = {(row["slide_id"], row["reason"], row["kind"]) for row in export_rows("worklist", bags)}
    assert {("s1", "label contradicted", "slide"), ("s6", "readers disagree", "tile")} <= worklist_entries
    assert "s2" not in {row[0] for row in worklist_entries}


def test_single_tile_review_in_large_bag_changes_other_patients_scores(tmp_path):
    project = create_bag_project(tmp_path, ["tumor", "normal"] * 6, tiles=[10_000] + [60] * 11)
    store = project.get_bag_store()
    for slide_id in project.slides:
        features = store.map_features(slide_id)
        if project.slides[slide_id].label == "tumor":
            features[6:9, :3] += 4
            features[6:9, 10:14] += 6
        store.write_bag(slide_id, features, store.read_tiles(slide_id), slide_id)

    def train_and_score_lookalike_tiles():
        api.train(project.directory, **FAST_TRAINING_OPTIONS)
        api.ensemble(project.directory)
        slide_outputs = [
            RunOutputs.load(project).read_slide_outputs(slide_id)
            for slide_id, slide in project.slides.items()
            if slide.label == "tumor" and slide.fold != project.slides["s0"].fold
        ]
        return np.mean([outputs.scores[6:9] for outputs in slide_outputs]), np.mean(
            [outputs.votes.counts[6:9, 1] for outputs in slide_outputs]
        )

    before = train_and_score_lookalike_tiles()
    append_reviews(project, [(make_tile_key("s0", 7), "artefact")])
    after = train_and_score_lookalike_tiles()
    assert after[0] < before[0] and after[1] < before[1] - 0.25


def test_quality_target_ranks_ungraded_slides(tmp_path):
    labels = ["tumor" if index % 20 == 0 else "normal" for index in range(81)]
    grades = ["unusable" if label == "tumor" else "1" for label in labels[:-3]] + [""] * 3
    project = create_bag_project(tmp_path, labels, tiles=20, extra={"quality": grades})
    api.train(project.directory, target="quality", **FAST_TRAINING_OPTIONS)
    quality_project = project.with_target("quality")
    assert get_latest_auc(quality_project) > 0.95 and not any(
        record.excluded for record in quality_project.runs.get_current_run().snapshot.cases
    )
    assert export_rows("worklist", project, reason="may be poor quality")[0]["slide_id"] == "s80"


@pytest.mark.parametrize("target", ["label", "quality"])
def test_duplicate_feature_files_are_assigned_to_one_fold(tmp_path, target):
    extra = {"quality": ["3", "1"] * 10, "split": ["train"] * 19 + ["test"]}
    project = create_bag_project(tmp_path / "first", ["tumor", "normal"] * 10, extra=extra)
    copies = {"s2": "s0", "s4": "s0", "s6": "s0", "s8": "s0", "s1": "s19"}
    feature_directory = shutil.copytree(tmp_path / "first" / "features", tmp_path / "features")
    for slide_id, original in copies.items():
        shutil.copy(feature_directory / f"{original}.h5", feature_directory / f"{slide_id}.h5")
    api.import_features(project.directory, feature_directory)
    assert len({project.slides[slide_id].fold for slide_id in copies}) > 2
    lines = api.train(project.directory, target=target, **FAST_TRAINING_OPTIONS).lines
    folds = {row["slide_id"]: row["fold"] for row in export_rows("slides", project)}
    assert all(folds[slide_id] == folds[original] for slide_id, original in copies.items()) and folds["s1"] == "test"
    assert ("a copy of one of their files" in lines[-1]) == (target == "label")


@pytest.mark.parametrize("rows", [[], [700, 3], list(range(999, 0, -7))])
def test_read_feature_rows_matches_array_indexing(bags, rows):
    features = np.random.default_rng(0).random((1000, 24), np.float32)
    bags.get_bag_store().write_bag("s0", features, None, "synthetic")
    assert np.array_equal(bags.get_bag_store().read_feature_rows("s0", rows), features[rows])


def test_class_too_small_to_split_raises_before_creating_a_run(tmp_path):
    project = create_bag_project(tmp_path, ["rare"] + ["normal"] * 5)
    with pytest.raises(api.RankmixError, match="class rare"):
        api.train(project.directory)
    assert not project.runs.list_runs()


def test_training_bags_are_freed_without_garbage_collection(bags):
    gc.collect()
    with gc_disabled():
        api.train(bags.directory, mix="remix-append", **FAST_TRAINING_OPTIONS)
        assert not [instance for instance in gc.get_objects() if type(instance) is TrainingBag]
