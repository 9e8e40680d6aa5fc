"""Export a model from one project and import it into another."""

import json
import shutil

import h5py
import numpy as np
import pytest
from factories import FAST_TRAINING_OPTIONS, create_bag_project, export_rows, write_csv
from safetensors.numpy import load_file, save_file

from napari_rankmix import api
from napari_rankmix.pipeline.imports import model as model_import
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project
from napari_rankmix.slides.synthetic import draw_slide, write_slide

LABELS = ["tumor", "normal"] * 6


def read_project_state(directory):
    """Return the content of every file of a project, except the records of its jobs."""
    paths = (path for path in directory.rglob("*") if path.relative_to(directory).parts[0] != "jobs")
    return {path: path.read_bytes() for path in paths if path.is_file()}


def create_bag_cohort(directory, rows, copies=None):
    """Create a project of (slide id, patient id, label) `rows` with new bags, or with the files in `copies`."""
    create_bag_project(directory / "source", [label for *_, label in rows], seed=7)
    (directory / "features").mkdir()
    for index, (slide_id, *_) in enumerate(rows):
        source = (copies or {}).get(slide_id, directory / "source" / "features" / f"s{index}.h5")
        shutil.copy(source, directory / "features" / f"{slide_id}.h5")
    api.init(directory / "project", write_csv(directory / "labels.csv", "slide_id patient_id label", rows))
    api.import_features(directory / "project", directory / "features")
    return Project(directory / "project")


def get_folds(project):
    return {slide_id: record.fold for slide_id, record in RunOutputs.load(Project(project.directory)).records.items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A trained project of bags, with its exported model in `model` beside it."""
    project = create_bag_project(tmp_path_factory.mktemp("source"), LABELS)
    api.train(project.directory, **FAST_TRAINING_OPTIONS)
    api.export("model", project.directory, project.directory.parent / "model")
    return project


@pytest.fixture
def model(source):
    return source.directory.parent / "model"


@pytest.fixture
def external(tmp_path):
    """A project of bags that shares no patient with `source`."""
    return create_bag_cohort(tmp_path / "external", [(f"x{i}", f"q{i}", label) for i, label in enumerate(LABELS)])


def test_imported_model_scores_unlabeled_cohort(trained, cohort, tmp_path):
    api.export("model", trained.directory, tmp_path / "model")
    (tmp_path / "new").mkdir()
    shutil.copy(cohort / "slides" / "s0.tif", tmp_path / "new" / "seen.tif")
    write_slide(tmp_path / "new" / "unseen.tif", draw_slide(np.random.default_rng(100), 5, 4, True)[0])
    api.init(tmp_path / "q", slides=tmp_path / "new")
    api.import_model(tmp_path / "q", tmp_path / "model")
    run_outputs = RunOutputs.load(Project(tmp_path / "q"))
    assert run_outputs.predictions["seen"] == RunOutputs.load(trained).predictions["s0"]
    assert (
        run_outputs.predictions["unseen"]
        == api.predict(trained.directory, tmp_path / "new" / "unseen.tif")[0].prediction
    )
    assert (run_outputs.read_slide_outputs("unseen").votes.counts.sum(axis=1) == 15).all()
    assert export_rows("worklist", tmp_path / "q")
    assert "imported model" in api.status(tmp_path / "q")["warnings"]
    assert "test" in (tmp_path / "model" / "LICENCE.txt").read_text()


def test_export_contains_no_ids_and_no_tile_features(source, model):
    assert not any(f'"{prefix}{i}"' in (model / "model.json").read_text() for prefix in "ps" for i in range(12))
    tiles = np.concatenate([source.get_bag_store().map_features(slide_id) for slide_id in source.slides])
    reference = load_file(model / "reference0.safetensors")
    standardized = (tiles - reference["mean"]) / reference["deviation"]
    cosines = standardized @ reference["axes"] / np.linalg.norm(standardized, axis=1, keepdims=True)
    assert np.abs(cosines).max() < 0.99 and np.abs(standardized).max(axis=1).min() > 0.5


def test_export_does_not_overwrite_user_file(source, tmp_path):
    (tmp_path / "LICENCE.txt").write_text("mine")
    with pytest.raises(api.RankmixError, match="LICENCE"):
        api.export("model", source.directory, tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("LICENCE.txt", "mine")]


def test_imported_model_tests_new_patients_and_gives_no_call_out_of_distribution(model, external, tmp_path):
    api.import_model(external.directory, model)
    status = api.status(external.directory)
    assert (list(status["metrics"]), status["no_call"], status["warnings"]) == (["test split"], [], ["imported model"])
    with h5py.File(shutil.copy(tmp_path / "external" / "features" / "x0.h5", tmp_path / "shifted.h5"), "r+") as file:
        file["features"][...] += 2
    assert api.predict(external.directory, tmp_path / "shifted.h5")[0].prediction.predicted == "no call"


def test_training_patients_are_excluded_from_the_test_split(source, model, tmp_path):
    features = source.directory.parent / "features"
    with h5py.File(shutil.copy(features / "s1.h5", tmp_path / "resaved.h5"), "r+") as file:
        file["note"] = np.zeros(100)
    rows = [
        ("copy", "a", "tumor"),
        ("sibling", "a", "tumor"),
        ("resaved", "b", "normal"),
        ("second", "P2", "tumor"),
        ("s3", "c", "normal"),
        ("new1", "d", "tumor"),
        ("new2", "e", "normal"),
    ]
    project = create_bag_cohort(tmp_path, rows, {"copy": features / "s0.h5", "resaved": tmp_path / "resaved.h5"})
    api.import_model(project.directory, model)
    originals = {"copy": "s0", "sibling": "s0", "resaved": "s1", "second": "s2", "s3": "s3"}
    expected = {slide_id: source.slides[original].fold for slide_id, original in originals.items()}
    assert get_folds(project) == expected | {"new1": -1, "new2": -1}
    assert api.status(project.directory)["metrics"]["test split"]["slides"] == 2


def test_different_cohort_with_equal_serial_ids_is_the_test_split(model, tmp_path):
    project = create_bag_project(tmp_path, LABELS, seed=9)
    assert any("same serial numbers" in line for line in api.import_model(project.directory, model))
    assert set(get_folds(project).values()) == {-1}


def test_exporting_an_imported_model_keeps_its_training_cohort(source, model, external, tmp_path):
    api.import_model(external.directory, model)
    api.export("model", external.directory, tmp_path / "reexported")
    assert {path.name: path.read_bytes() for path in (tmp_path / "reexported").iterdir()} == {
        path.name: path.read_bytes() for path in model.iterdir()
    }
    (result,) = api.predict(external.directory, source.directory.parent / "features" / "s4.h5")
    assert result.fold == source.slides["s4"].fold
    assert "patient in the model's training cohort" in result.call.warnings


@pytest.mark.parametrize(
    "train_locally",
    [lambda path: api.ensemble(path, epochs=1, size=3), lambda path: api.study(path, "noise", epochs=1, size=3)],
)
def test_imported_model_stays_current(model, external, train_locally):
    api.import_model(external.directory, model)
    expected = export_rows("slides", external)
    assert any("stays current" in line for line in train_locally(external.directory).lines)
    assert external.runs.get_current_run().result.imported and export_rows("slides", external) == expected


def edit_card(directory, edit):
    card = json.loads((directory / "model.json").read_text())
    edit(card)
    (directory / "model.json").write_text(json.dumps(card))


def write_nan_weights(directory):
    arrays = load_file(directory / "fold1.safetensors")
    save_file(arrays | {"scaler.mean": arrays["scaler.mean"] * np.nan}, directory / "fold1.safetensors")


CORRUPTIONS = {
    "card": lambda directory: (directory / "model.json").write_text("{"),
    "no folds": lambda directory: edit_card(directory, lambda card: card.update(folds=[])),
    "backbone": lambda directory: edit_card(directory, lambda card: card["recipe"].update(model="abmil")),
    "encoder": lambda directory: edit_card(directory, lambda card: card["features"].update(weights_sha256="0")),
    "features": lambda directory: edit_card(directory, lambda card: card["features"].update(imported_width=32)),
    "truncated": lambda directory: (directory / "ensemble1.safetensors").write_bytes(b"\0" * 20),
    "nan": write_nan_weights,
    "missing": lambda directory: (directory / "reference0.safetensors").unlink(),
}


def test_failed_import_leaves_the_project_unchanged(trained, cohort, tmp_path, subtests):
    api.export("model", trained.directory, tmp_path / "model")
    api.init(tmp_path / "q", slides=cohort / "slides")
    expected = read_project_state(tmp_path / "q")
    for name, corrupt in CORRUPTIONS.items():
        with subtests.test(name):
            corrupt(shutil.copytree(tmp_path / "model", tmp_path / name))
            with pytest.raises(api.RankmixError):
                api.import_model(tmp_path / "q", tmp_path / name)
            assert read_project_state(tmp_path / "q") == expected


def test_failure_while_scoring_leaves_the_project_unchanged(model, external, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError("The disk is full.")

    monkeypatch.setattr(model_import, "finalize_run", raise_disk_full)
    expected = read_project_state(external.directory)
    with pytest.raises(OSError, match="disk is full"):
        api.import_model(external.directory, model)
    assert read_project_state(external.directory) == expected
