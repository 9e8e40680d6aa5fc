"""List, cancel and resume jobs, and configure Slurm."""

from napari_rankmix.api.job_submission import PathLike, submit_job
from napari_rankmix.domain.cohort_changes import CohortChange
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.recipes import SlurmSettings
from napari_rankmix.jobs.records import JobStatus, find_job, list_jobs
from napari_rankmix.project.project import Project


def jobs(project: PathLike) -> list[JobStatus]:
    """List a project's jobs.

    Parameters
    ----------
    project : str or Path
        The project directory.

    Returns
    -------
    list of JobStatus
        Oldest first. `state` is "queued", "running", "finished", "failed", "cancelled" or "interrupted". `share` is
        the fraction finished, 0 to 1, and `lines` holds the messages of a job that is no longer `active`.
    """
    return [job.get_status() for job in list_jobs(Project(project))]


def cancel(project: PathLike, job: str) -> None:
    """Request that a job stop at its next progress report, and return without waiting. Completed outputs are kept.

    Parameters
    ----------
    project : str or Path
        The project directory.
    job : str
        The job's id.

    Raises
    ------
    RankmixError
        If there is no such job, or it is neither queued nor running.
    """
    stored_job = find_job(Project(project), job)
    if not (status := stored_job.get_status()).active:
        raise RankmixError(f"Cannot cancel job {job}: it is not running (state={status.state!r}). See rankmix jobs.")
    stored_job.cancel()


def resume(project: PathLike, job: str, *, background: bool = False, progress: Progress = ignore_progress) -> JobStatus:
    """Submit a job's request again, as a new job. Completed outputs are not recomputed.

    Parameters
    ----------
    project : str or Path
        The project directory.
    job : str
        The id of the job to resume.
    background : bool
        Start a detached job and return immediately.
    progress : callable
        Called with the current activity and the fraction finished, 0 to 1.

    Returns
    -------
    JobStatus
        The new job's status. Unless `background` is true, `lines` holds its messages.

    Raises
    ------
    RankmixError
        If there is no such job.
    """
    return submit_job(project, find_job(Project(project), job).request, background, progress)


def set_slurm(
    project: PathLike,
    *,
    partition: str | None = None,
    account: str | None = None,
    minutes: int | None = None,
    memory_gb: int | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    tasks: int | None = None,
) -> SlurmSettings:
    """Set the resources that each Slurm task requests. A setting left at None keeps its value.

    Parameters
    ----------
    project : str or Path
        The project directory.
    partition : str, optional
        The partition; initially the cluster's default.
    account : str, optional
        The account to charge; initially the cluster's default.
    minutes : int, optional
        The time limit of each task in minutes; initially 240.
    memory_gb : int, optional
        The memory of each task in gigabytes; initially the cluster's default.
    cpus : int, optional
        The number of CPUs of each task; initially 4.
    gpus : int, optional
        The number of GPUs of each task; initially 0.
    tasks : int, optional
        The maximum number of tasks in one job array, 1 to 1000; initially 16.

    Returns
    -------
    SlurmSettings
        All settings after the change, as attributes with these names.

    Raises
    ------
    RankmixError
        If a value is invalid. No setting has changed then.
    """
    open_project = Project(project)
    previous_settings = open_project.settings.slurm
    settings = previous_settings.with_updates(
        partition=partition, account=account, minutes=minutes, memory_gb=memory_gb, cpus=cpus, gpus=gpus, tasks=tasks
    )
    changed_values = {name: value for name, value in settings if value != getattr(previous_settings, name)}
    open_project.cohort_log.append_change(CohortChange(slurm=changed_values))
    return settings
