"""Fixtures shared by all tests."""

import errno
import os
import shutil
import sys

import numpy as np
import platformdirs
import pytest
from factories import FAST_TRAINING_OPTIONS, create_bag_project, write_csv, write_tiny_encoder
from hypothesis import settings

from napari_rankmix import api
from napari_rankmix.cli.app import main
from napari_rankmix.project.project import Project
from napari_rankmix.slides.synthetic import draw_slide, write_slide

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the window's tests in one process, since two windows on one display would take each other's focus."""
    for item in items:
        if item.path.parent.name == "gui":
            item.add_marker(pytest.mark.xdist_group("gui"))


@pytest.fixture(autouse=True)
def _isolate_user_directories(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setattr(platformdirs, "user_config_path", lambda name: home / "config")
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: home / "cache")


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return str(write_tiny_encoder(tmp_path_factory.mktemp("encoder") / "tiny"))


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """Return a directory with `labels.csv` and eight synthetic slides; even indices have a lesion."""
    directory = tmp_path_factory.mktemp("cohort")
    for index in range(8):
        write_slide(
            directory / "slides" / f"s{index}.tif", draw_slide(np.random.default_rng(index), 5, 4, index % 2 == 0)[0]
        )
    rows = [(f"s{i}", f"p{i}", "normal" if i % 2 else "tumor", "AB"[i // 4]) for i in range(8)]
    write_csv(directory / "labels.csv", "slide_id patient_id label site", rows)
    return directory


@pytest.fixture(scope="session")
def _trained_directory(cohort, encoder, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained") / "project"
    api.init(directory, cohort / "labels.csv", cohort / "slides")
    api.embed(directory, encoder=encoder)
    api.train(directory, **FAST_TRAINING_OPTIONS)
    api.ensemble(directory)
    return directory


@pytest.fixture
def trained(_trained_directory, tmp_path):
    """Return a copy of a project of `cohort`, with features, a run and an ensemble."""
    return Project(shutil.copytree(_trained_directory, tmp_path / "project"))


@pytest.fixture
def bags(tmp_path):
    """Return a project of twenty bags without slides; even indices have a lesion."""
    return create_bag_project(tmp_path, ["tumor", "normal"] * 10)


@pytest.fixture
def run(monkeypatch, capsys):
    """Return a function that runs the CLI in this process, and returns (exit code, stdout, stderr)."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rankmix", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def _read_only_directories():
    directories = []

    def reject_writes(event, arguments):
        if directories and event in ("open", "os.mkdir", "os.rename", "os.remove"):
            is_write = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if is_write and str(arguments[0]).startswith(tuple(map(str, directories))):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(arguments[0]))

    sys.addaudithook(reject_writes)
    return directories


@pytest.fixture
def read_only(_read_only_directories):
    """Yield a list of directories in which writes raise EROFS. File permissions would not restrict root."""
    yield _read_only_directories
    _read_only_directories.clear()
