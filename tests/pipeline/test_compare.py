"""Tests of the comparison of backbones and mixing methods."""

from factories import FAST_TRAINING_OPTIONS, create_bag_project

from napari_rankmix import api


def test_compare_reports_difference_within_noise(tmp_path):
    project = create_bag_project(tmp_path, ["tumor", "normal"] * 4)
    lines = api.compare(project.directory, models=["abmil"], mixes=["rankmix"], seeds=2, **FAST_TRAINING_OPTIONS).lines
    assert "within noise" in next(line for line in lines if " rankmix " in line)
    assert any(line.startswith("mean pooling") for line in lines)
    assert project.runs.get_current_run() is None and len(project.study_runs.list_finished_runs()) == 4
    api.train(project.directory, model="abmil", seed=1, **FAST_TRAINING_OPTIONS)
    # A comparison's runs skip the out-of-distribution check, so they have no `distance_ratio`.
    expected = {
        slide_id: prediction.model_copy(update={"distance_ratio": None})
        for slide_id, prediction in project.runs.get_current_run().result.predictions.items()
    }
    assert project.study_runs.list_finished_runs()[-1].result.predictions == expected
