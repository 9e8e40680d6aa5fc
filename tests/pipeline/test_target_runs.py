"""Training for several targets of one project."""

import shutil

import pytest
from factories import FAST_TRAINING_OPTIONS, append_reviews, create_bag_project, export_rows, write_csv

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.jobs import slurm
from napari_rankmix.jobs.records import Job, JobRequest, Step, find_job
from napari_rankmix.jobs.worker import execute_job
from napari_rankmix.learning.member_sampling import build_tile_pool
from napari_rankmix.pipeline.models.bag_dataset import BagDataset
from napari_rankmix.pipeline.models.snapshot import take_snapshot
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project

LABELS = ["tumor", "normal"] * 10
COLUMNS = {"msi": ["MSI", "MSI", "MSS", "MSS"] * 5, "quality": ["3", "1"] * 10}


@pytest.fixture(scope="module")
def _original_directory(tmp_path_factory):
    directory = create_bag_project(tmp_path_factory.mktemp("targets"), LABELS, extra=COLUMNS).directory
    api.train(directory, **FAST_TRAINING_OPTIONS)
    api.train(directory, target="msi", **FAST_TRAINING_OPTIONS)
    return directory


@pytest.fixture
def directory(_original_directory, tmp_path):
    """Return a copy of a project with run 1 for the label and run 2 for the column `msi`."""
    return shutil.copytree(_original_directory, tmp_path / "project")


def get_current_run(directory, target=None):
    return Project(directory, target).runs.get_current_run()


def test_each_target_keeps_its_own_current_run(directory):
    assert [get_current_run(directory, name).number for name in (None, "msi")] == [1, 2]
    assert [record.label for record in get_current_run(directory, "msi").snapshot.cases[:2]] == ["MSI", "MSI"]
    assert not RunOutputs.load(Project(directory, "msi")).staleness.changes


def test_predict_uses_the_target_or_the_run(directory):
    assert api.predict(directory, "s0")[0].call.scores.keys() == {"normal", "tumor"}
    for options in ({"target": "msi"}, {"run": 2}):
        assert api.predict(directory, "s0", **options)[0].call.scores.keys() == {"MSS", "MSI"}


def test_run_of_another_target_is_refused(directory):
    with pytest.raises(api.RankmixError, match="Invalid run=1: it predicts label"):
        api.predict(directory, "s0", target="msi", run=1)


def test_unknown_target_is_refused_before_a_job_starts(directory):
    job_count = len(api.jobs(directory))
    with pytest.raises(api.RankmixError, match=r"mis.*msi"):
        api.train(directory, target="mis", background=True)
    assert len(api.jobs(directory)) == job_count


def test_ensemble_belongs_to_its_target_also_when_resumed(directory):
    job = api.ensemble(directory, target="msi", size=3)
    assert find_job(Project(directory), job.id).request.target == "msi"
    assert "The ensemble is up to date." in api.resume(directory, job.id).lines
    assert get_current_run(directory, "msi").get_current_ensemble() and not api.status(directory)["ensemble"]


def test_slurm_tasks_keep_the_target(directory, monkeypatch):
    targets = []

    def execute_tasks(project, tasks, log_directory):
        for task in tasks:
            targets.append(task.request.target)
            execute_job(Project(directory), task)
        return "1"

    monkeypatch.setattr(slurm, "_submit_array", execute_tasks)
    api.ensemble(directory, target="msi", size=3, slurm=True)
    assert targets == ["msi"] * 6 and get_current_run(directory, "msi").get_current_ensemble()


def test_comparison_trains_on_its_target(directory):
    api.compare(directory, target="msi", models=["abmil"], mixes=["none"], seeds=1, **FAST_TRAINING_OPTIONS)
    (run,) = Project(directory).study_runs.list_all_runs()
    assert run.snapshot.classes.names == ("MSS", "MSI")


def test_format_1_request_names_the_quality_target_in_its_options(directory):
    step = Step(name="train", options=TrainRecipe(target="quality", **FAST_TRAINING_OPTIONS).model_dump())
    execute_job(Project(directory), Job.create(Project(directory), JobRequest(title="train", steps=(step,))))
    assert [get_current_run(directory, name).number for name in (None, "quality")] == [1, 3]


def test_storage_protects_the_current_run_of_each_target(directory):
    api.train(directory, target="msi", seed=1, **FAST_TRAINING_OPTIONS)
    runs = {entry.name[5:8]: entry.in_use for entry in api.storage(directory) if entry.name.startswith("runs/")}
    assert runs == {"001": True, "002": False, "003": True}


def test_correcting_one_column_leaves_the_other_target_current(directory):
    api.init(directory, write_csv(directory.parent / "correction.csv", "slide_id msi", [("s0", "MSS")]))
    assert [bool(RunOutputs.load(Project(directory, name)).staleness.changes) for name in (None, "msi")] == [
        False,
        True,
    ]


@pytest.mark.parametrize("columns", [{}, {"msi": COLUMNS["msi"]}])
def test_imported_model_keeps_its_target(directory, tmp_path, columns):
    api.export("model", directory, tmp_path / "model", target="msi")
    other = create_bag_project(tmp_path / "other", LABELS, seed=1, extra=columns).directory
    api.import_model(other, tmp_path / "model")
    run_outputs = RunOutputs.load(Project(other, "msi"))
    assert run_outputs.run.result.imported and not run_outputs.staleness.changes
    assert bool(run_outputs.run.result.metrics) == bool(columns)
    assert get_current_run(other) is None and Project(other).classes.names == ("normal", "tumor")


def test_rare_class_is_named_and_left_out(tmp_path):
    project = create_bag_project(tmp_path, [*LABELS, "tumro"])
    lines = api.train(project.directory, **FAST_TRAINING_OPTIONS).lines
    snapshot = project.runs.get_current_run().snapshot
    assert snapshot.classes.names == ("normal", "tumor") and len(snapshot.list_folds()) == 5
    assert any("too few patients: tumro" in line for line in lines)
    assert export_rows("slides", project)[-1]["predicted"] and api.status(project.directory)["warnings"] == []


def test_class_without_features_does_not_block_training(bags):
    rows = [(f"a{index}", f"a{index}", "adenoma") for index in range(6)]
    api.init(bags.directory, write_csv(bags.directory.parent / "more.csv", "slide_id patient_id label", rows))
    lines = api.train(bags.directory, **FAST_TRAINING_OPTIONS).lines
    assert any("too few patients: adenoma" in line for line in lines)
    api.ensemble(bags.directory, size=3)
    status = api.status(bags.directory)
    assert (len(status["runs"]), status["ensemble"], status["warnings"]) == (1, True, [])


def test_tile_only_class_trains_as_a_negative(bags):
    api.set_target(bags.directory, "label", tile_classes=["necrosis"])
    project = Project(bags.directory)
    append_reviews(project, [(ReviewKey("s0", "tile", Box(300, 0, 100)), "necrosis")])
    snapshot, tile_labels, _ = take_snapshot(project, project.get_bag_store(), TrainRecipe())
    bag = BagDataset(project.get_bag_store(), snapshot, tile_labels).get_bag(snapshot.cases[0].with_updates(label=""))
    assert snapshot.classes.names == ("normal", "tumor") and bag.get_rank_offsets(snapshot.classes)[3, 0] < 0
    pool = build_tile_pool([bag], snapshot.classes, model=None)
    assert (pool.rows.tolist(), pool.labels.tolist()) == ([3], [0])


def test_labelling_slides_with_an_omitted_class_makes_the_run_stale(tmp_path):
    directory = create_bag_project(tmp_path, [*LABELS, "", "", ""]).directory
    api.set_target(directory, "label", classes=["normal", "tumor", "adenoma"])
    api.train(directory, **FAST_TRAINING_OPTIONS)
    assert api.status(directory)["warnings"] == []
    api.init(directory, write_csv(tmp_path / "more.csv", "slide_id label", [("s20", "adenoma"), ("s21", "adenoma")]))
    assert api.status(directory)["stale"] == {"labels changed": ["s20", "s21"]}
