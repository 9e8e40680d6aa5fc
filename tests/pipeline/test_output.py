"""Overwrite protection and atomicity of the output writer."""

import os
import re
import shutil
import stat

import platformdirs
import pytest
from factories import write_csv

from napari_rankmix import api
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.pipeline.exports.output import check_output_file, write_output_file, write_outputs
from napari_rankmix.project.project import Project


@pytest.fixture
def project(tmp_path):
    api.init(tmp_path / "project", write_csv(tmp_path / "table.csv", "slide_id label", [("s0", "tumor")]))
    return Project(tmp_path / "project")


@pytest.fixture
def output_directory(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.is_file() and path.read_text() for path in directory.rglob("*")
    }


def test_previous_output_is_replaced_without_sidecar_files(project, output_directory):
    for text in ("first", "second"):
        write_output_file(project, output_directory / "a.csv", text)
    assert read_files(output_directory) == {"a.csv": "second"}


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_user_file_is_refused_directly_and_through_links(project, output_directory, link):
    (path := output_directory / "labels.csv").write_text("user data")
    if link:
        link(path, path := output_directory / "link.csv")
    expected = read_files(output_directory)
    with pytest.raises(RankmixError, match=r"Cannot replace .*\.csv"):
        write_output_file(project, path, "export")
    assert read_files(output_directory) == expected


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Named pipes are POSIX files.")
@pytest.mark.parametrize("name", ["pipe", "link"])
def test_named_pipe_is_refused(project, output_directory, name):
    os.mkfifo(output_directory / "pipe")
    (output_directory / "link").symlink_to("pipe")
    with pytest.raises(RankmixError, match="not a regular file"):
        write_output_file(project, output_directory / name, "export")
    assert stat.S_ISFIFO((output_directory / name).stat().st_mode)


def test_link_to_previous_output_is_kept_and_its_target_replaced(project, output_directory):
    write_output_file(project, output_directory / "a.csv", "first")
    (output_directory / "latest.csv").symlink_to("a.csv")
    write_output_file(project, output_directory / "latest.csv", "second")
    assert (output_directory / "latest.csv").is_symlink() and (output_directory / "a.csv").read_text() == "second"


def test_output_edited_with_equal_size_and_time_is_refused(project, output_directory):
    stat_result = (path := write_output_file(project, output_directory / "a.csv", "tumor")).stat()
    path.write_text("TUMOR")
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    with pytest.raises(RankmixError, match="edited"):
        check_output_file(project, path)


def test_refusal_of_last_file_leaves_whole_batch_unwritten(project, output_directory):
    write_output_file(project, output_directory / "previous", "first")
    write_output_file(project, output_directory / "obsolete", "first")
    (output_directory / "user").write_text("user data")
    expected = read_files(output_directory)
    with pytest.raises(RankmixError), write_outputs(project, output_directory) as batch:
        batch.remove_file("obsolete")
        for name in ("previous", "new/file", "user"):
            batch.write_file(name, "second")
    assert read_files(output_directory) == expected


def test_file_saved_during_export_is_refused(project, output_directory):
    with pytest.raises(RankmixError), write_outputs(project, output_directory) as batch:
        batch.write_file("a.csv", "export")
        (output_directory / "a.csv").write_text("user data")
    assert read_files(output_directory) == {"a.csv": "user data"}


def test_export_repeats_from_read_only_project(project, output_directory, read_only):
    read_only.append(project.directory)
    for text in ("first", "second"):
        write_output_file(project, output_directory / "a.csv", text)
    assert read_files(output_directory) == {"a.csv": "second"}


def test_export_repeats_for_another_user_after_project_and_output_moved(project, tmp_path, monkeypatch):
    write_output_file(project, project.directory / "report.html", "first")
    moved_project = Project(shutil.move(project.directory, tmp_path / "moved"))
    monkeypatch.setattr(platformdirs, "user_config_path", lambda name: tmp_path / "other-user")
    assert write_output_file(moved_project, moved_project.directory / "report.html", "second").read_text() == "second"


def test_unrecorded_file_with_identical_content_becomes_an_output(project, output_directory):
    (output_directory / "a.csv").write_text("first")
    for text in ("first", "second"):
        write_output_file(project, output_directory / "a.csv", text)
    assert read_files(output_directory) == {"a.csv": "second"}


def test_legacy_file_is_renamed_and_later_edits_are_refused(project):
    (path := project.directory / "quality.csv").write_text("header,old")
    write_output_file(project, path, "header,new", legacy_pattern=re.compile(b"header"))
    assert (project.directory / "quality.earlier.csv").read_text() == "header,old" and path.read_text() == "header,new"
    (project.directory / "quality.earlier.csv").unlink()
    path.write_text("header,edited")
    with pytest.raises(RankmixError, match="edited"):
        write_output_file(project, path, "header,new", legacy_pattern=re.compile(b"header"))


@pytest.mark.parametrize("name", ["project.toml", "intake.json", "cohort/tables/a.csv", "reviews/a.csv", "jobs/a.csv"])
def test_project_files_are_refused(project, name):
    with pytest.raises(RankmixError, match="part of the project"):
        write_output_file(project, project.directory / name, "export")
