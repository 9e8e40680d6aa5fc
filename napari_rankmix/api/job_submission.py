"""Build and submit the job for an API call."""

import re
from pathlib import Path

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.progress import Progress
from napari_rankmix.jobs.launch import start_job
from napari_rankmix.jobs.records import Job, JobRequest, JobStatus, Step
from napari_rankmix.project.project import Project

PathLike = str | Path


def build_request(
    title: str, steps: list[Step], slurm: bool = False, shard: str | None = None, target: str | None = None
) -> JobRequest:
    """Validate `slurm` and `shard`, and return the request for `steps`.

    Parameters
    ----------
    title : str
        The job's name in listings.
    steps : list of Step
        The steps, in order.
    slurm : bool
        Run each step as a Slurm job array.
    shard : str, optional
        "i/n": compute only shard i of n, without waiting for the project's other jobs.
    target : str, optional
        The target's name; by default the project's default target.
    """
    match = re.fullmatch(r"(\d+)/(\d+)", shard or "1/1")
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise RankmixError(f"Invalid shard={shard!r}: expected 'i/n' with 1 <= i <= n, such as '1/4'.")
    if slurm and shard:
        raise RankmixError(f"Invalid shard={shard!r}: Slurm creates its own shards. Give --slurm or --shard, not both.")
    return JobRequest(
        title=title,
        steps=tuple(steps),
        slurm=slurm,
        shard=(int(match[1]), int(match[2])),
        exclusive=shard is None,
        target=target,
    )


def submit_job(project_directory: PathLike, request: JobRequest, background: bool, progress: Progress) -> JobStatus:
    """Create a job for `request`, execute or start it, and return its status.

    Parameters
    ----------
    project_directory : str or Path
        The project directory.
    request : JobRequest
        What the job does.
    background : bool
        Start a detached worker and return immediately. Otherwise execute the job here, and raise its error.
    progress : callable
        Called with the current activity and the fraction finished, 0 to 1, unless `background` is true.
    """
    project = Project(project_directory, request.target)
    # Stored with the request, so that Slurm tasks and a resumed job keep the target if the default changes.
    request = request.with_updates(target=project.target.name)
    if background:
        return start_job(project, request).get_status()
    from napari_rankmix.jobs.worker import execute_job

    job = Job.create(project, request)
    job.register_worker()
    execute_job(project, job, progress)
    return job.get_status()
