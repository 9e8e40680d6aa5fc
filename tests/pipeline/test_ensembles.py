"""Tests of ensemble training, agreement thresholds and studies."""

import re

import numpy as np
import pytest
from factories import FAST_TRAINING_OPTIONS, append_reviews, create_bag_project, export_rows, write_csv

from napari_rankmix import api
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.pipeline.models.explain import Explainer
from napari_rankmix.pipeline.run_outputs import RunOutputs


@pytest.fixture
def labelled_cohort(tmp_path):
    """Return a trained two-site project with a review on every tile (one, on s2, is incorrect), and the labels."""
    extra = {"site": list("AABB") * 5, "quality": list("1122") * 5}
    project = create_bag_project(tmp_path, ["tumor", "normal"] * 10, tiles=30, strength=2, extra=extra)
    review_rows = [
        (
            f"s{slide_index}",
            row % 10 * 100,
            row // 10 * 100,
            100,
            "tumor" if (row < 6 and slide_index % 2 == 0) or (slide_index, row) == (2, 20) else "normal",
        )
        for slide_index in range(20)
        for row in range(30)
    ]
    api.import_reviews(project.directory, write_csv(tmp_path / "truth.csv", "slide_id x y size label", review_rows))
    api.train(project.directory, **FAST_TRAINING_OPTIONS)
    return project, np.array([row[-1] for row in review_rows])


def test_unanimous_votes_are_more_accurate_and_incorrect_label_is_flagged(labelled_cohort):
    project, true_labels = labelled_cohort
    reviews = export_rows("reviews", project)
    api.ensemble(project.directory, target_accuracy=0.9)
    rows, result = export_rows("tiles", project), project.runs.get_current_run().get_current_ensemble().result
    is_correct, agreement = (
        np.array([row["ensemble_label"] for row in rows]) == true_labels,
        np.array([int(row["agreement"]) for row in rows]),
    )
    assert is_correct[agreement == 15].mean() > is_correct[agreement < 15].mean()
    assert result.curve[0][2] == pytest.approx(
        np.mean([is_correct[true_labels == label].mean() for label in ("normal", "tumor")]), abs=1e-4
    )
    assert ("s2", "0", "200") in [
        (row["slide_id"], row["x"], row["y"]) for row in export_rows("worklist", project, reason="label contradicted")
    ]
    assert export_rows("reviews", project) == reviews, "label noise must not be written to the review log"


def test_thresholds_reach_the_target_accuracy_on_held_out_tiles(labelled_cohort):
    project, true_labels = labelled_cohort
    accuracies, coverages = {}, {}
    for target in (0.6, 0.97):
        api.ensemble(project.directory, target_accuracy=target)
        rows, result = export_rows("tiles", project), project.runs.get_current_run().get_current_ensemble().result
        is_correct = np.array([row["ensemble_label"] for row in rows]) == true_labels
        is_retained = np.array(
            [int(row["agreement"]) >= result.get_threshold(project.slides[row["slide_id"]].fold) for row in rows]
        )
        accuracies[target] = np.mean(
            [is_correct[is_retained & (true_labels == name)].mean() for name in set(true_labels)]
        )
        coverages[target] = is_retained.mean()
    assert coverages[0.6] == 1 and 0.3 < coverages[0.97] < 1
    assert accuracies[0.6] < accuracies[0.97] == pytest.approx(0.97, abs=0.02)


def test_train_site_ignores_labels_of_other_sites(labelled_cohort):
    def export_model_columns():
        rows = export_rows("tiles", project)
        return [{name: value for name, value in row.items() if not name.startswith("review")} for row in rows]

    project, _ = labelled_cohort
    api.ensemble(project.directory, train_site="a", epochs=2)
    before = export_model_columns()
    append_reviews(
        project, [(ReviewKey("s2", "tile", project.get_bag_store().read_tiles("s2").get_box(0)), "normal")], "imported"
    )
    api.ensemble(project.directory, train_site="A", epochs=2)
    assert export_model_columns() == before
    with pytest.raises(api.RankmixError, match="Choose from A, B"):
        api.ensemble(project.directory, train_site="C")


def test_accuracy_excludes_pseudo_labels_and_outlier_slides_are_flagged(bags):
    store = bags.get_bag_store()
    store.write_bag("s1", store.map_features("s1") * 3, store.read_tiles("s1"), "outlier")
    api.train(bags.directory, **FAST_TRAINING_OPTIONS)
    lines = api.ensemble(bags.directory).lines
    assert "accuracy is unknown" in lines[1]
    assert bags.runs.get_current_run().get_current_ensemble().result.list_out_of_distribution_slides() == ["s1"]


def test_studies_on_imported_features_give_tables_or_missing_input(labelled_cohort):
    project, _ = labelled_cohort

    def run_study(name):
        return "\n".join(api.study(project.directory, name, epochs=1, size=3).lines)

    assert len(re.findall(r"^\d+% +[AB] +0\.\d+", run_study("noise"), re.MULTILINE)) == 14
    assert len(re.findall(r"^(one|both) +[AB] ", run_study("one-class"), re.MULTILINE)) == 4
    assert len(re.findall(r"^[AB] +[AB] ", run_study("transfer"), re.MULTILINE)) == 4
    assert run_study("grades").count("ANOVA p =") == 2
    assert "Run rankmix qc" in run_study("qc") and "features were imported" in run_study("stain")
    assert project.runs.get_current_run().get_current_ensemble() is None
    assert api.report(project.directory).read_text("utf-8").count("<h2>Study:") == 6


def test_study_accuracy_matches_full_ensemble_accuracy(labelled_cohort):
    project, true_labels = labelled_cohort
    lines = api.study(project.directory, "one-class", epochs=1, size=3).lines
    assert not list(project.directory.glob("runs/*/ensembles/*/tiles"))
    api.ensemble(project.directory, epochs=1, size=3, one_class=False)
    rows = export_rows("tiles", project)
    is_correct = np.array([row["ensemble_label"] for row in rows]) == true_labels
    is_site_a = np.array([project.slides[row["slide_id"]].site == "A" for row in rows])
    balanced_accuracy = np.mean(
        [is_correct[is_site_a & (true_labels == label)].mean() for label in ("normal", "tumor")]
    )
    assert next(line for line in lines if line.startswith("both")).split()[1:3] == ["A", f"{balanced_accuracy:.3f}"]
    assert api.study(project.directory, "one-class", epochs=1, size=3).lines == lines


def test_stain_and_qc_studies_run_on_slides_and_keep_the_bag_store(trained):
    assert "no tile has been labelled" in api.study(trained.directory, "noise").lines[-1]
    append_reviews(
        trained,
        [
            (ReviewKey(slide_id, "tile", trained.get_bag_store().read_tiles(slide_id).get_box(8)), slide.label)
            for slide_id, slide in trained.slides.items()
        ],
    )
    store_key = trained.get_bag_store().key
    assert sum("Slide AUC with" in line for line in api.study(trained.directory, "stain", epochs=1, size=3).lines) == 3
    assert "are in both" in api.study(trained.directory, "qc", epochs=1, size=3).lines[-2]
    assert trained.get_bag_store().key == store_key


def test_cnn_members_resume_from_shard_and_produce_votes(trained, encoder):
    options = {"members": "cnn", "trunk": encoder, "size": 2, "epochs": 1, "tiles_per_patient": 6, "tile_um": 140}
    api.ensemble(trained.directory, shard="1/2", **options)
    modification_times = {
        path: path.stat().st_mtime_ns for path in trained.directory.glob("runs/*/ensembles/*/weights/*member*")
    }
    api.ensemble(trained.directory, **options)
    assert len(modification_times) == 4 and all(
        path.stat().st_mtime_ns == modification_time for path, modification_time in modification_times.items()
    )
    run_outputs = RunOutputs.load(trained)
    assert run_outputs.ensemble.recipe.members == "cnn"
    assert (run_outputs.read_slide_outputs("s0").votes.counts.sum(axis=1) == 2).all()
    assert Explainer(run_outputs).compute_grad_cam("s0", 5)[2] == 280
    append_reviews(trained, [(ReviewKey("s0", "tile", run_outputs.read_slide_outputs("s0").tiles.get_box(8)), "tumor")])
    options["size"] = 1
    study_text = "\n".join(api.study(trained.directory, "one-class", **options).lines)
    assert len(re.findall(r"^(one|both) +A ", study_text, re.MULTILINE)) == 2
