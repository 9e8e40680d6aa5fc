"""Migration from format 1: it changes no exported value, and is atomic."""

import shutil
import subprocess
from pathlib import Path

import pytest
from factories import COMMAND, export_rows, read_files, write_csv, write_project

from napari_rankmix import api
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.project.project import Project
from napari_rankmix.project.settings import Settings

EXPORT_KINDS = ("slides", "patients", "tiles", "reviews", "labels", "audit", "worklist")
KILL_PROGRAM = """
import itertools, os, signal, sys
counter = itertools.count(1)
def kill_at_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).startswith({directory!r}) and next(counter) == {rename_number}:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
sys.addaudithook(kill_at_rename)
"""


@pytest.fixture
def directory(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path / "project"


def export_all(directory):
    return {kind: export_rows(kind, directory) for kind in EXPORT_KINDS}


def get_state(directory):
    if not (directory / "project.toml").exists():
        return None
    project = Project(directory)
    return project.slides, project.target, project.settings.slurm, project.settings.slide_roots


def test_read_only_project_exports_the_values_of_the_migrated_one(directory, read_only):
    read_only.append(directory)
    expected = export_all(directory)
    read_only.clear()
    api.set_slurm(directory, cpus=2)
    assert Project(directory).settings.format == 2 and export_all(directory) == expected


def test_opening_and_inspecting_write_nothing(directory):
    expected = read_files(directory)
    for function in (api.status, api.list_targets, api.set_slurm):
        function(directory)
    assert read_files(directory) == expected


def test_original_table_changes_nothing_in_a_format_1_project(directory, tmp_path):
    expected = export_all(directory)
    api.init(directory, tmp_path / "labels.csv")
    assert export_all(directory) == expected


def test_format_1_classes_stay_until_a_new_table_replaces_them(tmp_path):
    labels = ["normal", "tumor"] * 5 + ["NA", "NA"]
    slides = [Slide(f"s{index}", f"p{index}", index % 2, label) for index, label in enumerate(labels)]
    settings = Settings(classes=("normal", "NA", "tumor", "tumro"), negative="normal")
    project = write_project(tmp_path / "project", settings, slides)
    assert (project.classes.names, project.slides["s11"].label) == (settings.classes, "NA")
    api.init(project.directory, write_csv(tmp_path / "table.csv", "slide_id diagnosis", [("s0", "normal")]))
    assert Project(project.directory).classes.names == ("normal", "tumor")


@pytest.mark.parametrize("exists", [True, False])
def test_init_killed_at_any_rename_leaves_the_old_or_the_new_project(directory, tmp_path, exists):
    table_path = write_csv(
        tmp_path / "table.csv", "slide_id patient_id label", [("s0", "q", ""), ("new", "q", "tumor")]
    )

    def create_copy(name):
        return shutil.copytree(directory, tmp_path / name) if exists else tmp_path / name

    old_state = get_state(reference := create_copy("reference"))
    api.init(reference, table_path)
    new_state, states = get_state(reference), []
    for rename_number in range(1, 10):
        copy = create_copy(f"killed{rename_number}")
        program = KILL_PROGRAM.format(directory=str(copy), rename_number=rename_number) + COMMAND[-1]
        command = [*COMMAND[:-1], program, "init", copy, "--labels", table_path]
        exit_code = subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode
        states.append(get_state(copy))
        api.init(copy, table_path)
        assert get_state(copy) == new_state
        if exit_code == 0:
            break
    new_index = states.index(new_state)
    assert exit_code == 0 and new_index == 3
    assert states == [old_state] * new_index + [new_state] * (len(states) - new_index)
