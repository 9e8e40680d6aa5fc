"""Tests of `predict` and of out-of-distribution slide calls."""

import shutil

import h5py
import numpy as np
import pytest
from factories import (
    FAST_TRAINING_OPTIONS,
    append_reviews,
    create_bag_project,
    export_rows,
    read_csv,
    write_csv,
    write_svs,
)
from safetensors.numpy import load_file

from napari_rankmix import api
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.pipeline.calls import get_slide_call
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project
from napari_rankmix.slides.synthetic import draw_slide, write_slide

OUT_OF_DISTRIBUTION = "out of distribution: unlike the training slides"


def copy_with_new_fingerprint(source, target):
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(source.read_bytes() + b"\0")
    return target


def write_new_slide(path, seed=100):
    write_slide(path, draw_slide(np.random.default_rng(seed), 5, 4, True)[0])
    return path


def test_cohort_slide_has_one_score_by_id_copy_and_resaved_copy(trained, cohort, tmp_path):
    source = cohort / "slides" / "s0.tif"
    copies = shutil.copy(source, tmp_path / "renamed.tif"), copy_with_new_fingerprint(source, tmp_path / "resaved.tif")
    expected = RunOutputs.load(trained).predictions["s0"]
    assert [result.prediction for result in api.predict(trained.directory, ["s0", *copies])] == [expected] * 3
    assert expected.scores["tumor"] == float(export_rows("slides", trained)[0]["score_tumor"])


def test_new_slide_is_scored_by_all_folds_and_rescan_by_its_held_out_fold(trained, tmp_path):
    paths = [write_new_slide(tmp_path / f"{name}.tif") for name in ("new", "s0")]
    new, absent, rescan = api.predict(trained.directory, [paths[0], tmp_path / "absent.tif", paths[1]])
    assert (new.fold, rescan.fold) == (-1, trained.slides["s0"].fold)
    assert new.prediction.predicted in ("normal", "tumor") and new.prediction.scores != rescan.prediction.scores
    assert "absent.tif" in absent.problem


def test_predict_uses_the_cohorts_mpp_and_tissue_rule(trained, cohort, tmp_path):
    default_tiles = trained.get_bag_store().read_tiles("s0")
    api.init(trained.directory, write_csv(tmp_path / "mpp.csv", "slide_id label mpp", [("s0", "tumor", 0.7)]))
    api.fix_tissue(trained.directory, "s0", "all")
    copy = copy_with_new_fingerprint(cohort / "slides" / "s0.tif", tmp_path / "copy" / "s0.tif")
    (result,) = api.predict(trained.directory, copy, mpp=0.25)
    api.embed(trained.directory)
    expected_tiles = trained.get_bag_store().read_tiles("s0")
    assert result.tiles.size == expected_tiles.size == 160 != default_tiles.size
    assert np.array_equal(result.tiles.xy, expected_tiles.xy)
    assert result.prediction == api.predict(trained.directory, "s0")[0].prediction


def test_noise_image_gets_no_call_with_reason_and_scores(trained, tmp_path, run):
    noise_path = write_svs(tmp_path / "noise.svs", np.random.default_rng(0).integers(0, 256, (896, 896, 3), np.uint8))
    exit_code, output, _ = run("predict", trained.directory, noise_path, "--out", tmp_path / "calls.csv")
    (row,) = read_csv(tmp_path / "calls.csv")
    assert exit_code == 0 and "noise: no call" in output and "unlike the training slides" in output
    assert (row["predicted"], row["warnings"]) == ("no call", OUT_OF_DISTRIBUTION)
    assert float(row["score_tumor"]) + float(row["score_normal"]) == pytest.approx(1, abs=1e-5)


def test_output_table_has_run_threshold_and_exclusion(trained, tmp_path):
    append_reviews(trained, [(ReviewKey("s1", "quality"), "unusable")])
    api.predict(trained.directory, ["s0", "s1"], out=tmp_path / "calls.csv")
    rows = read_csv(tmp_path / "calls.csv")
    assert [row["excluded"] for row in rows] == ["", "unusable"]
    for row in rows:
        assert (row["run"], row["warnings"]) == (trained.runs.get_current_run().id, "")
        assert (row["predicted"] == "tumor") == (float(row["score_tumor"]) >= float(row["threshold"]))


def test_unrelated_existing_output_file_raises_before_scoring(trained, tmp_path):
    (path := tmp_path / "existing.csv").write_text("existing")
    with pytest.raises(api.RankmixError, match=r"existing\.csv"):
        api.predict(trained.directory, "s0", out=path, progress=lambda *_: pytest.fail("scoring began"))
    assert path.read_text() == "existing"


def test_reembedded_slide_gets_features_changed_warning(trained):
    api.fix_tissue(trained.directory, "s0", "all")
    api.embed(trained.directory)
    assert get_slide_call(RunOutputs.load(Project(trained.directory)), "s0").warnings == (
        "features changed since the run",
        "stale: the cohort changed since the run",
    )


@pytest.fixture(scope="module")
def outlier_projects(tmp_path_factory):
    """Two trained projects, without ensembles. They differ only in that the second has an outlier bag for `s0`."""
    projects = []
    for offset in (0, 20):
        directory = tmp_path_factory.mktemp("outlier")
        project = create_bag_project(directory, ["tumor", "normal"] * 8)
        store = project.get_bag_store()
        metadata, features = store.read_metadata("s0"), np.array(store.map_features("s0"))
        store.write_bag("s0", features - offset, store.read_tiles("s0"), metadata.source)
        api.train(project.directory, **FAST_TRAINING_OPTIONS)
        projects.append(project)
    return projects


def test_only_the_outlier_slide_of_a_cohort_gets_no_call(outlier_projects):
    assert [api.status(project.directory)["no_call"] for project in outlier_projects] == [[], ["s0"]]
    assert get_slide_call(RunOutputs.load(outlier_projects[1]), "s0").predicted == "no call"


def test_no_call_removes_no_slide_from_the_metrics(outlier_projects):
    assert api.status(outlier_projects[1].directory)["metrics"]["out of fold"]["slides"] == 16


def test_reference_ignores_the_held_out_patients(outlier_projects):
    held_out_fold = outlier_projects[0].slides["s0"].fold
    for fold in outlier_projects[0].runs.get_current_run().list_trained_folds():
        clean_reference, outlier_reference = (
            load_file(project.runs.get_current_run().get_reference_path(fold)) for project in outlier_projects
        )
        assert all(np.array_equal(clean_reference[name], outlier_reference[name]) for name in clean_reference) == (
            fold == held_out_fold
        )


def test_outlier_feature_file_gets_no_call_and_all_tumor_file_gets_a_call(outlier_projects, tmp_path):
    rng = np.random.default_rng(1)
    for name, offset in (("outlier", 2.0), ("tumour", np.r_[[4.0] * 3, [0] * 21])):
        shutil.copy(outlier_projects[0].directory.parent / "features" / "s1.h5", tmp_path / f"{name}.h5")
        with h5py.File(tmp_path / f"{name}.h5", "r+") as file:
            file["features"][...] = rng.standard_normal((60, 24)) + offset
    results = api.predict(outlier_projects[0].directory, [tmp_path / "outlier.h5", tmp_path / "tumour.h5"])
    assert [result.prediction.predicted for result in results] == ["no call", "tumor"]
