"""What `status` reports about targets, runs and classes."""

import json
import shutil

import pytest
from factories import FAST_TRAINING_OPTIONS, append_reviews, create_bag_project, run_command, write_csv

from napari_rankmix import api
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.messages.status import format_project_status
from napari_rankmix.project.project import Project

RELEASED_KEYS = {
    "project", "synthetic", "slides", "patients", "classes", "negative", "encoder", "embedded", "tiles", "problems",
    "reviews", "reviewers", "damaged_lines", "runs", "run", "metrics", "ensemble", "unseen_reviews", "warnings",
    "no_call", "jobs",
}  # fmt: skip


@pytest.fixture(scope="module")
def _stage_directory(tmp_path_factory):
    extra = {"stage": ["early", "early", "late", "late"] * 4}
    directory = create_bag_project(
        tmp_path_factory.mktemp("status"), ["tumor", "normal"] * 8, 20, extra=extra
    ).directory
    rows = [(f"s{index}", f"p{index // 2}") for index in range(16)]
    api.init(directory, write_csv(directory.parent / "patients.csv", "slide_id patient_id", rows))
    api.train(directory, target="stage", **FAST_TRAINING_OPTIONS)
    return directory


@pytest.fixture
def directory(_stage_directory, tmp_path):
    """Return a project with two slides for each patient, in which only the column `stage` has a run."""
    return shutil.copytree(_stage_directory, tmp_path / "project")


def get_text(directory, **options):
    return "\n".join(format_project_status(api.status(directory, **options)))


def test_json_describes_the_given_target_and_keeps_the_released_keys(directory):
    append_reviews(Project(directory), [(ReviewKey("s0", "slide"), "normal")])
    status = json.loads(run_command("status", directory, "--target", "stage", "--json").stdout)
    assert status.keys() >= RELEASED_KEYS
    assert (status["classes"], status["reviews"]) == ({"early": 8, "late": 8}, 0)


def test_each_target_is_listed_with_its_current_run(directory):
    run_id = Project(directory, "stage").runs.get_current_run().id
    runs = {name: summary["run"] for name, summary in api.status(directory)["targets"].items()}
    assert runs == {"label": None, "quality": None, "stage": run_id}


def test_stale_run_of_another_target_is_marked(directory, tmp_path):
    assert "stale" not in get_text(directory)
    rows = [("s0", "late"), ("s1", "late")]
    api.init(directory, write_csv(tmp_path / "later.csv", "slide_id stage", rows))
    (line,) = (line for line in get_text(directory).splitlines() if line.startswith("Target stage"))
    assert "stale: labels changed (2 slides)" in line


def test_stale_warning_is_printed_once_for_two_stale_targets(directory):
    api.train(directory, **FAST_TRAINING_OPTIONS)
    api.withdraw_slides(directory, ["s0"])
    text = get_text(directory)
    assert text.count("The run is stale") == 1 and "; stale: slides withdrawn (1 slide)." in text


@pytest.mark.parametrize(
    ("table_label", "reviewed_label", "expected_count"),
    [("late", "", 7), ("early", "late", 7), ("lat", "", 7), ("early", "", 8)],
)
def test_patient_whose_only_positive_slide_has_no_features_is_left_out(
    directory, tmp_path, table_label, reviewed_label, expected_count
):
    api.set_target(directory, "stage", negative="early")
    api.init(directory, write_csv(tmp_path / "later.csv", "slide_id patient_id stage", [("extra", "p0", table_label)]))
    if reviewed_label:
        append_reviews(Project(directory, "stage"), [(ReviewKey("extra", "slide"), reviewed_label)])
    api.train(directory, target="stage", **FAST_TRAINING_OPTIONS)
    assert api.status(directory, target="stage")["metrics"]["out of fold, per patient"]["patients"] == expected_count


def test_metrics_are_given_per_patient(directory):
    assert "out of fold, per patient" in get_text(directory, target="stage")


def test_metrics_are_withdrawn_when_a_patient_spans_folds(directory, tmp_path):
    rows = [(f"s{index}", f"q{index % 4}") for index in range(16)]
    api.init(directory, write_csv(tmp_path / "later.csv", "slide_id patient_id", rows))
    text = get_text(directory, target="stage")
    assert "metrics are withdrawn" in text and "AUC" not in text


def test_withdrawn_slides_are_listed(directory):
    api.withdraw_slides(directory, ["p0"])
    assert "Withdrawn: 2 slides (s0" in get_text(directory)


def test_rare_class_is_counted_apart_from_the_trainable_ones(tmp_path):
    status = api.status(create_bag_project(tmp_path, ["tumor", "normal"] * 6 + ["tumro"], 10).directory)
    assert (status["classes"], status["rare_classes"]) == ({"normal": 6, "tumor": 6}, {"tumro": 1})
    assert "Too rare to train on: tumro (1 slide)." in format_project_status(status)
