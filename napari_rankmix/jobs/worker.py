"""Execute a job, in the calling process or as a detached worker process."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from napari_rankmix.domain.errors import Cancelled, RankmixError, format_error
from napari_rankmix.domain.progress import EtaEstimator, Progress, Shard, ignore_progress, scale_progress
from napari_rankmix.jobs.records import Job
from napari_rankmix.project.project import Project

NICENESS = 15
REPORT_INTERVAL_SECONDS = 0.25
OUT_OF_MEMORY_MESSAGE = "The job ran out of memory. Close other programs or lower --memory-mb, then resume it."


class ProgressReporter:
    """A `Progress` callback that writes throttled events to `job` and forwards them to `progress`.

    It raises `Cancelled` once the job's cancellation has been requested.
    """

    def __init__(self, job: Job, progress: Progress) -> None:
        self._job = job
        self._progress = progress
        self._last_report_time = 0.0
        self._eta_estimator = EtaEstimator()

    def __call__(self, activity: str, fraction: float) -> None:
        now = time.monotonic()
        if now - self._last_report_time < REPORT_INTERVAL_SECONDS:
            return
        if self._job.is_cancelled:
            raise Cancelled
        self._last_report_time = now
        self._job.report_progress(activity, fraction, self._eta_estimator.estimate_seconds_left(fraction))
        self._progress(activity, fraction)


def execute_job(project: Project, job: Job, progress: Progress = ignore_progress) -> list[str]:
    """Execute the job's steps in this process, record its outcome and return its messages.

    An exception is recorded and re-raised; an out-of-memory error is re-raised as `RankmixError`.
    """
    messages: list[str] = []
    try:
        with _acquire_project_lock(project, job, progress) if job.request.exclusive else nullcontext():
            for step_messages in _execute_steps(project, job, ProgressReporter(job, progress)):
                messages += step_messages
                with job.log_path.open("a", encoding="utf-8") as log_file:
                    log_file.writelines(f"{message}\n" for message in step_messages)
    except Cancelled, KeyboardInterrupt:
        job.record_outcome("cancelled", [*messages, "Cancelled. What was finished is kept."])
        raise
    except Exception as error:
        is_out_of_memory = _is_out_of_memory(error)
        error_message = OUT_OF_MEMORY_MESSAGE if is_out_of_memory else format_error(error)
        with suppress(OSError):  # A full or read-only volume must not mask `error`.
            job.record_outcome("failed", [*messages, error_message])
        if is_out_of_memory:
            raise RankmixError(error_message) from error
        raise
    job.record_outcome("finished", messages)
    return messages


def _is_out_of_memory(error: Exception) -> bool:
    """torch reports a failed allocation as a `RuntimeError`, so the message is checked as well as the type."""
    return isinstance(error, MemoryError) or any(text in str(error) for text in ("out of memory", "allocate memory"))


def _execute_steps(project: Project, job: Job, progress: Progress) -> Iterator[list[str]]:
    """Execute the job's steps in order, and yield the messages of each."""
    progress("Loading", 0)
    from napari_rankmix.jobs.slurm import run_step_on_slurm
    from napari_rankmix.jobs.steps import STEP_HANDLERS  # Imports torch, which takes seconds.

    weights = [STEP_HANDLERS[step.name].weight for step in job.request.steps]
    for index, step in enumerate(job.request.steps):
        handler = STEP_HANDLERS[step.name]
        step_progress = scale_progress(progress, sum(weights[:index]), sum(weights), weights[index])
        project = Project(project.directory, job.request.target)  # The previous step may have changed the cohort.
        unit_count = 1
        if step.output_id is None:
            output_id, unit_count = handler.prepare(project, step.options)
            step = step.with_updates(output_id=output_id)
            project = Project(project.directory, job.request.target)  # `prepare` may have stored scans or folds.
        if job.request.slurm and unit_count:
            yield run_step_on_slurm(project, job, step, unit_count, step_progress)
        else:
            yield handler.execute(project, step, Shard(*job.request.shard), step_progress)


@contextmanager
def _acquire_project_lock(project: Project, job: Job, progress: Progress) -> Iterator[None]:
    """Hold the project's job lock, and report `job` as queued while waiting for it.

    The lock only prevents contention for the cores. Outputs are written atomically, so on a filesystem that does not
    support locks the job runs without it.
    """
    lock = FileLock(project.directory / "jobs" / "turn.lock", mode=0o666)
    activity = "Waiting for another job"
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            job.report_progress(activity, 0, None, is_queued=True)
            progress(activity, 0)
            if job.is_cancelled:
                raise Cancelled from None
        except OSError, NotImplementedError:
            break
    try:
        yield
    finally:
        lock.release()


def main() -> None:
    """Execute the job in the directory `sys.argv[2]` for the project in `sys.argv[1]`."""
    # A low scheduling priority keeps the review window responsive.
    with suppress(psutil.Error):
        psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", NICENESS))
    job = Job(Path(sys.argv[2]))
    if not job.request.exclusive:
        job.register_worker()
    elif sys.platform == "linux" and os.getsid(0) == os.getpid():
        # With autogroups, niceness applies only within a session, and this process leads its own session.
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(NICENESS))
    try:
        execute_job(Project(sys.argv[1]), job)
    except Cancelled:
        print("Cancelled.")
    except (RankmixError, OSError) as error:
        sys.exit(format_error(error))


if __name__ == "__main__":
    main()
