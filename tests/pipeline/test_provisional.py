"""`rankmix run`, its slide order and its provisional run."""

import shutil
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from factories import FAST_TRAINING_OPTIONS, export_rows, write_csv
from hypothesis import given
from hypothesis import strategies as st

from napari_rankmix import api
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.warnings import RunWarning
from napari_rankmix.jobs.launch import build_retrain_request
from napari_rankmix.pipeline.extraction.embed import prepare_embedding
from napari_rankmix.pipeline.models import provisional
from napari_rankmix.pipeline.models.provisional import embed_with_provisional_run, order_slides
from napari_rankmix.project.project import Project
from napari_rankmix.slides.synthetic import draw_slide, write_slide

SLIDE_COUNT = 16
SECONDS_PER_SLIDE = 60
"""After nine slides, a tenth would exceed the budget of 540 s."""


@pytest.fixture(scope="module")
def slide_directory(tmp_path_factory):
    """Return a directory with `labels.csv` and slides that are sorted by class, as cohorts often are."""
    directory = tmp_path_factory.mktemp("large")
    labels = ["normal"] * 10 + ["tumor"] * 6
    for index, label in enumerate(labels):
        pixels = draw_slide(np.random.default_rng(index), 4, 3, label == "tumor")[0]
        write_slide(directory / "slides" / f"s{index:02d}.tif", pixels)
    rows = [(f"s{index:02d}", f"p{index}", label) for index, label in enumerate(labels)]
    write_csv(directory / "labels.csv", "slide_id patient_id label", rows)
    return directory


@pytest.fixture(scope="module")
def _cancelled_directory(slide_directory, encoder, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cancelled") / "project"
    api.init(directory, slide_directory / "labels.csv", slide_directory / "slides")
    with pytest.raises(api.Cancelled):
        embed_slowly(Project(directory), encoder, cancel_at="A provisional model is ready")
    return directory


@pytest.fixture
def cancelled(_cancelled_directory, tmp_path):
    """Return a project whose embedding was cancelled just after its provisional run."""
    return Project(shutil.copytree(_cancelled_directory, tmp_path / "project"))


@pytest.fixture
def project(slide_directory, tmp_path):
    api.init(tmp_path / "project", slide_directory / "labels.csv", slide_directory / "slides")
    return Project(tmp_path / "project")


def embed_slowly(project, encoder, seconds_per_slide=SECONDS_PER_SLIDE, cancel_at=None):
    """Embed under a clock that advances with each bag, and cancel at the first activity with prefix `cancel_at`."""
    store = prepare_embedding(project, {"encoder": encoder})

    def report_progress(activity, fraction):
        if cancel_at and activity.startswith(cancel_at):
            raise api.Cancelled

    def get_time():
        return seconds_per_slide * len(list(store.directory.glob("*.safetensors")))

    return embed_with_provisional_run(project, store, TrainRecipe(**FAST_TRAINING_OPTIONS), report_progress, get_time)


@given(st.lists(st.tuples(st.sampled_from(["a", "b", "c", ""]), st.integers(0, 11)), max_size=40))
def test_every_prefix_of_the_order_balances_classes_and_patients(rows):
    slides = [Slide(f"s{i}", f"p{patient}", patient % 5, label) for i, (label, patient) in enumerate(rows)]
    labels = {slide.slide_id: slide.label for slide in slides if slide.label}
    ordered = order_slides(slides, labels)
    assert Counter(ordered) == Counter(slides) and ordered == order_slides(slides[::-1], labels)
    totals = Counter(labels.values())
    for length in range(len(labels) + 1):
        counts = Counter(slide.label for slide in ordered[:length])
        assert "" not in counts
        for name, total in totals.items():
            assert counts[name] >= min(total, max(counts.values(), default=0) - 1)
            patient_count = len({slide.patient_id for slide in slides if slide.label == name})
            prefix_patients = {slide.patient_id for slide in ordered[:length] if slide.label == name}
            assert len(prefix_patients) == min(counts[name], patient_count)


def test_provisional_run_starts_within_the_budget_on_balanced_slides(cancelled):
    run = cancelled.runs.get_current_run()
    assert sorted(Counter(record.label for record in run.snapshot.cases).values()) == [4, 5]
    assert api.status(cancelled.directory)["embedded"] == 9


def test_provisional_run_gives_votes_and_a_worklist(cancelled):
    assert all(row["agreement"] for row in export_rows("tiles", cancelled)) and export_rows("worklist", cancelled)


def test_provisional_run_is_marked_in_status_exports_and_predictions(cancelled):
    assert api.status(cancelled.directory)["warnings"] == [RunWarning.PROVISIONAL]
    scored_rows = [row for row in export_rows("slides", cancelled) if row["predicted"]]
    assert len(scored_rows) == 9 and all(RunWarning.PROVISIONAL in row["warnings"] for row in scored_rows)
    assert RunWarning.PROVISIONAL in api.predict(cancelled.directory, scored_rows[0]["slide_id"])[0].call.warnings
    assert "provisional" in api.report(cancelled.directory).read_text("utf-8")


def test_run_command_resumes_and_replaces_the_provisional_run(cancelled, run):
    code, output, _ = run("run", cancelled.directory)
    status = api.status(cancelled.directory)
    assert code == 0 and "Embedded 7 slides" in output
    assert (len(status["runs"]), status["run"], status["warnings"]) == (2, status["runs"][1], [])
    assert status["ensemble"] and status["metrics"]["out of fold"]["slides"] == SLIDE_COUNT


def test_resumed_embedding_makes_no_second_provisional_run(cancelled, encoder):
    assert embed_slowly(cancelled, encoder, 600).run is None and len(cancelled.runs.list_runs()) == 1


def test_cancelled_provisional_training_is_resumed_without_a_new_budget(project, encoder):
    with suppress(api.Cancelled):
        embed_slowly(project, encoder, cancel_at="Provisional model")
    assert project.runs.get_current_run() is None
    result = embed_slowly(project, encoder)
    assert len(result.run.snapshot.cases) == 10 and result.embedding.bag_count == SLIDE_COUNT


def test_quick_cohort_gets_no_provisional_run(project, encoder):
    result = embed_slowly(project, encoder, seconds_per_slide=10)
    assert result.embedding.embedded_count == SLIDE_COUNT and not project.runs.list_runs()


def test_complete_current_run_is_not_replaced(cancelled, encoder):
    api.train(cancelled.directory, **FAST_TRAINING_OPTIONS)
    run_id = cancelled.runs.get_current_run().id
    assert not cancelled.runs.get_current_run().snapshot.is_provisional
    assert embed_slowly(cancelled, encoder, 600).run is None and cancelled.runs.get_current_run().id == run_id


def test_failed_provisional_run_does_not_stop_embedding(project, encoder, monkeypatch):
    def fail(*args, **kwargs):
        raise RankmixError("No space.")

    monkeypatch.setattr(provisional, "train_run", fail)
    result = embed_slowly(project, encoder)
    assert (result.run, result.error_message, result.embedding.embedded_count) == (None, "No space.", SLIDE_COUNT)


def test_slurm_request_has_no_provisional_step(project):
    assert [step.name for step in build_retrain_request(project, slurm=True).steps] == ["embed", "train", "ensemble"]
