"""Execute a step as a Slurm job array. Tasks report through the project's files, since many clusters lack sacct."""

import shutil
import subprocess
import time
from pathlib import Path

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.progress import Progress, scale_progress
from napari_rankmix.jobs.launch import build_module_command
from napari_rankmix.jobs.records import Job, JobRequest, Step
from napari_rankmix.project.project import Project

MAX_ATTEMPTS = 4
STATUS_POLL_SECONDS = 0.5
SQUEUE_POLL_SECONDS = 5


def run_step_on_slurm(project: Project, job: Job, step: Step, unit_count: int, progress: Progress) -> list[str]:
    """Execute the prepared `step` in at most `unit_count` shards, then in one unsharded task that assembles them.

    Block until that task has finished, and return its messages.
    """
    shard_count = min(unit_count, project.settings.slurm.tasks)
    if shard_count > 1:
        _run_array(project, job, step, shard_count, scale_progress(progress, 0, 10, 9))
        progress = scale_progress(progress, 9, 10)
    (final_task,) = _run_array(project, job, step, 1, progress)
    return list(final_task.get_status().lines)


def _run_array(project: Project, job: Job, step: Step, shard_count: int, progress: Progress) -> list[Job]:
    """Return a finished task for each shard.

    A task that leaves the queue without an outcome was killed, pre-empted or timed out, and is resubmitted.
    """
    finished_tasks: list[Job] = []
    pending_requests = [
        JobRequest(
            title=step.name, steps=(step,), shard=(number, shard_count), exclusive=False, target=job.request.target
        )
        for number in range(1, shard_count + 1)
    ]
    for attempt in range(1, MAX_ATTEMPTS + 1):
        directory = job.directory / "tasks" / f"{step.name.replace(' ', '-')}-of-{shard_count}-try-{attempt}"
        tasks = [Job.create(project, request, directory / str(request.shard[0])) for request in pending_requests]
        array_id = _submit_array(project, tasks, directory / "slurm")
        try:
            _wait_for_array(array_id, tasks, len(finished_tasks), shard_count, progress)
        except BaseException:
            subprocess.run(["scancel", "--signal=KILL", "--full", array_id], capture_output=True, check=False)
            subprocess.run(["scancel", array_id], capture_output=True, check=False)
            raise
        finished_tasks += [task for task in tasks if task.get_status().state == "finished"]
        pending_requests = [task.request for task in tasks if task not in finished_tasks]
        if not pending_requests:
            return finished_tasks
    raise RankmixError(
        f"Slurm stopped a task of step {step.name!r} {MAX_ATTEMPTS} times. "
        f"Increase --minutes or --memory-gb with rankmix slurm; logs are in {directory}."
    )


def _wait_for_array(
    array_id: str, tasks: list[Job], earlier_finished_count: int, shard_count: int, progress: Progress
) -> None:
    """Block until all `tasks` have finished or the array has left the queue. Raise a failed task's error."""
    last_query_time = time.monotonic()
    while True:
        statuses = [task.get_status() for task in tasks]
        if failed_status := next((status for status in statuses if status.state == "failed"), None):
            raise RankmixError(failed_status.lines[-1])
        finished_count = earlier_finished_count + sum(status.state == "finished" for status in statuses)
        fraction = (earlier_finished_count + sum(status.share for status in statuses)) / shard_count
        progress(f"On Slurm as job {array_id}: {finished_count} of {shard_count} tasks done", fraction)
        if finished_count == shard_count:
            return
        if time.monotonic() - last_query_time > SQUEUE_POLL_SECONDS:
            last_query_time = time.monotonic()
            if _has_left_queue(array_id):
                return
        time.sleep(STATUS_POLL_SECONDS)


def _has_left_queue(array_id: str) -> bool:
    process = subprocess.run(["squeue", "--noheader", "--jobs", array_id], capture_output=True, text=True, check=False)
    # Any other failure, such as an unreachable controller, gives no information about the array.
    return (process.returncode == 0 and not process.stdout.strip()) or "Invalid job id" in process.stderr


def _submit_array(project: Project, tasks: list[Job], log_directory: Path) -> str:
    """Submit a worker for each of `tasks` with the project's Slurm settings, and return the array's job id."""
    if not shutil.which("sbatch"):
        raise RankmixError("sbatch was not found on PATH. Run this on a cluster's login node, or omit --slurm.")
    try:
        import submitit
    except ImportError:
        raise RankmixError("--slurm requires submitit. Install napari-rankmix with its slurm extra.") from None
    settings = project.settings.slurm
    executor = submitit.SlurmExecutor(log_directory)
    optional_parameters = {
        "partition": settings.partition,
        "account": settings.account,
        "mem": settings.memory_gb and f"{settings.memory_gb}G",
        "gres": settings.gpus and f"gpu:{settings.gpus}",
    }
    executor.update_parameters(
        job_name="rankmix",
        time=settings.minutes,
        cpus_per_task=settings.cpus,
        signal_delay_s=10,
        **{name: value for name, value in optional_parameters.items() if value},
    )
    commands = [build_module_command("worker", project.directory, task.directory) for task in tasks]
    with executor.batch():
        slurm_jobs = [executor.submit(submitit.helpers.CommandFunction(command)) for command in commands]
    return slurm_jobs[0].job_id.split("_")[0]
