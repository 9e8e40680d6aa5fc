"""Background jobs, cancellation, resumption and Slurm."""

import json
import os
import random
import shutil
import subprocess
import sys

import psutil
import pytest
from factories import COMMAND, FAST_TRAINING_OPTIONS, export_rows, run_command, wait_until

from napari_rankmix import api
from napari_rankmix.project.project import Project

KILL_COUNT = int(os.environ.get("RANKMIX_JOB_KILLS", "1"))
KILL_HOOK = """
import itertools, pathlib, sys, psutil
rename_indices = itertools.count()
def kill_before_rename(event, arguments):
    if event == "os.rename" and pathlib.Path(arguments[1]).match({pattern!r}):
        if next(rename_indices) >= {rename_index}:
            psutil.Process().kill()
sys.addaudithook(kill_before_rename)
"""
"""Makes a command kill its own process before it renames an output file, so that the kill cannot race with its exit."""


def get_latest_status(project):
    return api.jobs(project.directory)[-1]


def wait_for_jobs(project):
    """Block until no job is active, and return the status of the newest."""
    return wait_until(lambda: not any(job.active for job in api.jobs(project.directory)) and get_latest_status(project))


@pytest.mark.background_job
def test_background_job_outlives_its_parent_and_blocks_others_until_cancelled(bags, request):
    request.addfinalizer(lambda: [api.cancel(bags.directory, job.id) for job in api.jobs(bags.directory) if job.active])
    process = run_command("train", bags.directory, "--background", "--epochs", 10_000, "--max-steps", 0)
    assert "Started job" in process.stdout
    wait_until(lambda: get_latest_status(bags).activity == "Training")
    (job,) = json.loads(run_command("jobs", bags.directory, "--json").stdout)
    assert job["state"] == "running" and psutil.pid_exists(job["pid"])
    for _ in range(2):
        api.train(bags.directory, background=True, **FAST_TRAINING_OPTIONS)
    wait_until(lambda: [job.state for job in api.jobs(bags.directory)] == ["running", "queued", "queued"])
    api.cancel(bags.directory, job["id"])
    wait_for_jobs(bags)
    assert [job.state for job in api.jobs(bags.directory)] == ["cancelled", "finished", "finished"]
    assert len(bags.runs.list_finished_runs()) == 1
    assert sum("up to date" in job.lines[0] for job in api.jobs(bags.directory)) == 1


@pytest.mark.parametrize("command", ["embed", "train", "import"])
def test_killed_command_resumes_to_the_uninterrupted_result(command, request, encoder, tmp_path):
    rng, reference_project = random.Random(0), request.getfixturevalue("bags" if command == "import" else "trained")
    options = {
        "embed": ["--encoder", encoder],
        "train": ["--epochs", "2", "--max-steps", "12"],
        "import": [tmp_path / "features"],
    }[command]
    output_pattern = "runs/*/weights/*.safetensors" if command == "train" else "bags/*/*.safetensors"
    for attempt in range(KILL_COUNT):
        ignore = shutil.ignore_patterns("runs", "jobs", *["bags"] * (command != "train"))
        project = Project(shutil.copytree(reference_project.directory, tmp_path / f"try{attempt}", ignore=ignore))
        file_count = len(list(reference_project.directory.glob(output_pattern)))
        script = KILL_HOOK.format(pattern=output_pattern, rename_index=rng.randrange(1, file_count)) + COMMAND[-1]
        arguments = [command, *["features"] * (command == "import"), project.directory, *options]
        process = subprocess.run([*COMMAND[:-1], script, *arguments], stdout=subprocess.DEVNULL, check=False)
        assert process.returncode != 0 and len(list(project.directory.glob(output_pattern))) < file_count
        if command == "import":
            api.import_features(project.directory, tmp_path / "features")
        else:
            assert get_latest_status(project).state == "interrupted"
            api.resume(project.directory, get_latest_status(project).id)
        assert {path.name: path.read_bytes() for path in project.directory.glob(output_pattern)} == {
            path.name: path.read_bytes() for path in reference_project.directory.glob(output_pattern)
        }


def test_memory_and_disk_errors_are_reported_and_leave_no_partial_files(bags, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(api.RankmixError, match="ran out of memory"):
        patch.setattr("napari_rankmix.pipeline.models.train.TrainingSet", raise_memory_error)
        api.train(bags.directory, **FAST_TRAINING_OPTIONS)

    def raise_disk_full(arrays, path, metadata):
        path.write_bytes(b"partial")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("napari_rankmix.project.serialization.save_file", raise_disk_full)
        api.train(bags.directory, **FAST_TRAINING_OPTIONS)
    assert get_latest_status(bags).state == "failed" and "free disk space" in get_latest_status(bags).lines[0]
    assert not list(bags.directory.glob("runs/*/weights/*"))
    assert api.train(bags.directory, **FAST_TRAINING_OPTIONS).state == "finished"


@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="set SLURM_CONF to a running cluster's")
def test_slurm_resubmits_killed_task_and_equals_local_run(trained, encoder, tmp_path):
    project = Project(
        shutil.copytree(trained.directory, tmp_path / "copy", ignore=shutil.ignore_patterns("runs", "jobs", "bags"))
    )
    api.set_slurm(project.directory, cpus=1, minutes=10, tasks=2)
    api.embed(project.directory, encoder=encoder, slurm=True, background=True)
    worker_path = wait_until(lambda: next(project.directory.glob("jobs/*/tasks/*/2/worker.json"), None))
    psutil.Process(json.loads(worker_path.read_text())["pid"]).kill()
    assert wait_for_jobs(project).state == "finished"
    assert [path.name for path in project.directory.glob("jobs/*/tasks/embed-of-2-try-2/[0-9]")] == ["2"]
    api.train(project.directory, slurm=True, **FAST_TRAINING_OPTIONS)
    api.ensemble(project.directory, slurm=True)
    assert export_rows("tiles", project) == export_rows("tiles", trained)
    job = api.train(project.directory, slurm=True, background=True, epochs=10_000, max_steps=0)
    wait_until(lambda: list(project.directory.glob(f"jobs/{job.id}/tasks/*/1/events.jsonl")))
    api.cancel(project.directory, job.id)
    assert wait_for_jobs(project).state == "cancelled"
    wait_until(lambda: not subprocess.check_output(["squeue", "--noheader", "--name", "rankmix"]))


def test_headless_commands_need_no_qt_and_no_network(cohort, encoder, tmp_path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["qtpy", "PyQt6", "PySide6", "napari"]))
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit("network"))
from napari_rankmix import api
api.init("p", {str(cohort / "labels.csv")!r}, {str(cohort / "slides")!r})
assert api.status("p")["slides"] == 8 and "torch" not in sys.modules
api.embed("p", encoder={encoder!r}), api.train("p", epochs=1), api.report("p")
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert (tmp_path / "p" / "report.html").exists()
