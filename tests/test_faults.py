"""Fault tolerance of a whole project: read-only volumes, corrupt files, missing locks and clock skew."""

import os
import shutil
import subprocess
import time

import pytest
from factories import COMMAND, FAST_TRAINING_OPTIONS, append_reviews, export_rows, read_files, write_csv

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.jobs.records import HEARTBEAT_TIMEOUT_SECONDS, Job, JobRequest, Worker
from napari_rankmix.project.project import Project
from napari_rankmix.project.serialization import write_record

TILE_KEY = ReviewKey("s0", "tile", Box(224, 224, 224))
UNSAFE_SLIDE_IDS = ["../x", "CON", "a", "A", "病理 é", "=1+1", "d/b", "d_b"]


def get_file_kind(path):
    """Return a key that is equal for project files with the same role. `path` is relative to the project."""
    name = path.parent.name[:2] if path.suffix == ".safetensors" else path.name
    return path.parent.parts[:1], len(path.parts), name


def test_read_only_project_supports_inspection_and_export(run, trained, read_only, tmp_path):
    append_reviews(trained, [(TILE_KEY, "normal")])
    read_only.append(trained.directory)
    for command in ("status", "jobs", "storage", "slurm"):
        assert run(command, trained.directory)[::2] == (0, "")
    assert run("predict", trained.directory, "s0")[::2] == (0, "")
    assert run("report", trained.directory, "--out", tmp_path / "report.html")[::2] == (0, "")
    for kind in ("slides", "tiles", "worklist", "reviews", "labels", "audit", "geojson", "heatmaps", "model"):
        assert run("export", kind, trained.directory, "--out", tmp_path / kind)[::2] == (0, "")
    for arguments in (["train"], ["embed"], ["qc"], ["report"], ["tissue", "s0", "all"]):
        exit_code, _, stderr = run(arguments[0], trained.directory, *arguments[1:])
        assert exit_code == 1 and len(stderr.splitlines()) == 1 and "Read-only file system" in stderr


@pytest.mark.parametrize("corrupt", [lambda content: content[: len(content) // 2], lambda _: b"", lambda _: b"[7]\n"])
def test_corrupt_file_gives_single_line_error(run, trained, tmp_path, corrupt):
    append_reviews(trained, [(TILE_KEY, "normal")])
    path_by_kind = {get_file_kind(path): path for path in sorted(read_files(trained.directory), reverse=True)}
    commands = [["status"], ["jobs"], ["storage"]]
    commands += [["export", kind, "--out", tmp_path / "out"] for kind in ("slides", "tiles", "worklist")]
    assert len(path_by_kind) > 20
    for path in (trained.directory / name for name in path_by_kind.values()):
        content = path.read_bytes()
        path.write_bytes(corrupt(content))
        for arguments in commands:
            project_index = 2 if arguments[0] == "export" else 1
            exit_code, _, stderr = run(*arguments[:project_index], trained.directory, *arguments[project_index:])
            assert exit_code == 0 or (len(stderr.splitlines()) == 1 and path.name in stderr), (path, arguments, stderr)
        path.write_bytes(content)


def test_concurrent_jobs_without_locks_write_identical_outputs(bags, tmp_path):
    copy_directory = shutil.copytree(bags.directory, tmp_path / "copy")
    program = "import filelock; filelock.FileLock.acquire = lambda *_, **__: open('/no/locks/here')\n" + COMMAND[-1]
    command = [*COMMAND[:-1], program, "train", copy_directory, "--epochs", "2", "--max-steps", "12"]
    api.train(bags.directory, **FAST_TRAINING_OPTIONS)
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_files(copy_directory, "runs/**/*.safetensors") == read_files(bags.directory, "runs/**/*.safetensors")
    assert [run.id for run in Project(copy_directory).runs.list_runs()] == [bags.runs.get_current_run().id]


@pytest.mark.parametrize("skew_seconds", [-86_400, 86_400])
def test_remote_job_state_is_independent_of_clock_skew(bags, monkeypatch, skew_seconds):
    live_job, stale_job = (Job.create(bags, JobRequest(title="train", steps=())) for _ in range(2))
    for job, age_seconds in ((live_job, 1), (stale_job, HEARTBEAT_TIMEOUT_SECONDS + 60)):
        write_record(job.directory / "worker.json", Worker(host="another machine", pid=1, create_time=0))
        job.report_progress("Training", 0.5, None)
        os.utime(job.directory / "events.jsonl", (time.time() - age_seconds,) * 2)
    monkeypatch.setattr(time, "time", lambda get_time=time.time: get_time() + skew_seconds)
    assert (live_job.get_status().state, stale_job.get_status().state) == ("running", "interrupted")


def test_unsafe_slide_ids_get_distinct_files_inside_the_output_directories(cohort, encoder, tmp_path, tmp_path_factory):
    slide_directory = tmp_path_factory.mktemp("slides")
    for index, name in enumerate(UNSAFE_SLIDE_IDS):
        path = slide_directory / f"{name.removeprefix('../')}.tif{'f' * (index % 2)}"
        path.parent.mkdir(exist_ok=True)
        shutil.copy(cohort / "slides" / f"s{index}.tif", path)
    rows = [(name, f"p{i}", "normal" if i % 2 else "tumor") for i, name in enumerate(UNSAFE_SLIDE_IDS)]
    project = tmp_path / "inside" / "projet é"
    api.init(project, write_csv(tmp_path / "labels.csv", "slide_id patient_id label", rows), slide_directory)
    api.embed(project, encoder=encoder)
    append_reviews(
        Project(project), [(TILE_KEY._replace(slide_id=name), "normal") for name in UNSAFE_SLIDE_IDS[:4]], "../y"
    )
    api.train(project, **FAST_TRAINING_OPTIONS)
    assert [row["slide_id"] for row in export_rows("slides", project)] == [
        name.replace("=", "'=") for name in UNSAFE_SLIDE_IDS
    ]
    for kind in ("geojson", "heatmaps", "figures"):
        api.export(kind, project, output_directory := project.with_name(kind))
        stems = {path.name.lower().split(".")[0] for path in output_directory.iterdir()}
        assert len(stems) >= 8 and "con" not in stems
    assert {path.name for path in tmp_path.iterdir()} == {"labels.csv", "inside"}
    assert {path.name for path in project.parent.iterdir()} == {
        "projet é",
        "exported-slides.csv",
        "geojson",
        "heatmaps",
        "figures",
    }


def test_storage_lists_and_removes_only_stale_temporary_files(run, bags):
    files_before, directory = read_files(bags.directory), bags.get_bag_store().directory
    for name in (".old.partial", ".tmpOld", ".recent.partial"):
        (directory / name).write_bytes(bytes(1_000_000))
    for name in (".old.partial", ".tmpOld"):
        os.utime(directory / name, (time.time() - 7200,) * 2)
    assert "leftovers" in run("storage", bags.directory)[1]
    assert "2.0 MB" in run("storage", bags.directory, "--remove", "leftovers")[1]
    assert {path.name for path in read_files(bags.directory).keys() ^ files_before.keys()} == {".recent.partial"}


def test_newline_in_slurm_setting_is_rejected(bags):
    settings_path = bags.directory / "project.toml"
    settings_path.write_text(settings_path.read_text() + '[slurm]\npartition = "a\\nreboot"')
    with pytest.raises(api.RankmixError, match=r"project\.toml"):
        api.train(bags.directory, slurm=True)
