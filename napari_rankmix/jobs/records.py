"""Job state, stored as files in the project so that any process on any host can read it."""

import json
import os
import socket
import uuid
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import psutil
from pydantic import Field

from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.recipes import Record, map_to_key
from napari_rankmix.project.filesystem_time import get_filesystem_time
from napari_rankmix.project.project import Project
from napari_rankmix.project.serialization import read_record, write_record

TerminalState = Literal["finished", "failed", "cancelled"]

HEARTBEAT_TIMEOUT_SECONDS = 900
"""A worker on another host counts as terminated after this long without a progress event."""
STARTUP_TIMEOUT_SECONDS = 30
"""A job counts as interrupted if no worker has registered after this long."""
CREATE_TIME_TOLERANCE_SECONDS = 5
"""A process whose creation time differs by more than this has reused the worker's pid."""
INTERRUPTED_MESSAGE = "It was stopped from outside, or ran out of memory. Resume it."


class ProgressEvent(NamedTuple):
    """One line of a job's `events.jsonl`, stored as a JSON array in this field order."""

    activity: str
    fraction: float
    seconds_left: float | None
    is_queued: bool


class Step(Record):
    """One operation of a job. `name` is a key of `jobs.steps.STEP_HANDLERS`."""

    name: Annotated[str, map_to_key("verb")]
    options: dict[str, Any] = Field(default_factory=dict)
    output_id: Annotated[str | None, map_to_key("begun")] = None
    """The result of the handler's `prepare` phase. If set, that phase is skipped, so all tasks share one output."""


class JobRequest(Record):
    """The steps of a job, in order, and how to execute them. `shard` is (number from 1, shard count)."""

    title: str
    steps: tuple[Step, ...]
    slurm: bool = False
    shard: tuple[int, int] = (1, 1)
    exclusive: Annotated[bool, map_to_key("alone")] = True
    """Whether to hold the project's job lock while executing."""
    target: str | None = None
    """The name of the target that the steps apply to; None for the project's default target."""


class Worker(Record):
    """The process that executes a job. `create_time` is in seconds since the epoch."""

    host: str
    pid: int
    create_time: Annotated[float, map_to_key("born")]


class JobOutcome(Record):
    """The terminal state of a job, and its messages for the user."""

    state: TerminalState
    lines: tuple[str, ...]


class JobStatus(Record):
    """A job's state at one time. `share` is the fraction finished, 0 to 1; `lines` is empty while it is active."""

    id: str
    title: str
    state: TerminalState | Literal["queued", "running", "interrupted"]
    pid: int | None
    activity: str = ""
    share: float = 0
    seconds_left: float | None = None
    lines: tuple[str, ...] = ()

    @property
    def active(self) -> bool:
        """Whether the job is queued or running."""
        return self.state in ("queued", "running")


class Job:
    """A job's directory: its request, worker, progress events, log, cancellation flag and outcome."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.id = directory.name
        self.log_path = directory / "log.txt"
        self._events_path = directory / "events.jsonl"

    @classmethod
    def create(cls, project: Project, request: JobRequest, directory: Path | None = None) -> Job:
        """Store `request` in `directory`; by default a new one under `jobs`, whose name sorts by creation time."""
        job_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}"[:-3] + uuid.uuid4().hex[:3]
        job = cls(directory or project.directory / "jobs" / job_id)
        write_record(job.directory / "request.json", request)
        return job

    @cached_property
    def request(self) -> JobRequest:
        """The stored request, which never changes."""
        return read_record(self.directory / "request.json", JobRequest)

    @property
    def is_cancelled(self) -> bool:
        """Whether cancellation has been requested. The worker may still be running."""
        return (self.directory / "cancel").exists()

    @property
    def has_ended(self) -> bool:
        """Whether an outcome is stored. An interrupted job has none."""
        return (self.directory / "outcome.json").exists()

    def cancel(self) -> None:
        """Request that the worker stop at its next progress report. Completed outputs are kept."""
        write_atomically(self.directory / "cancel", "")

    def register_worker(self, pid: int | None = None) -> None:
        """Record the local process `pid`, by default the calling process, as the job's worker."""
        process = psutil.Process(pid)
        write_record(
            self.directory / "worker.json",
            Worker(host=socket.gethostname(), pid=process.pid, create_time=process.create_time()),
        )

    def report_progress(
        self, activity: str, fraction: float, seconds_left: float | None, *, is_queued: bool = False
    ) -> None:
        """Append a progress event, which is also the worker's heartbeat. `fraction` is from 0 to 1."""
        event = ProgressEvent(activity, round(fraction, 4), seconds_left, is_queued)
        with self._events_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    def record_outcome(self, state: TerminalState, messages: list[str]) -> None:
        """Store the job's terminal `state` and its `messages`."""
        write_record(self.directory / "outcome.json", JobOutcome(state=state, lines=tuple(messages)))

    def get_status(self) -> JobStatus:
        """Read the job's status. A job with neither an outcome nor a live worker is "interrupted"."""
        worker_path = self.directory / "worker.json"
        worker = read_record(worker_path, Worker) if worker_path.exists() else None
        # Check liveness before the outcome: a worker that exits between the two checks has written its outcome.
        is_alive = self._is_worker_alive(worker)
        event = self._read_last_event()
        status = JobStatus(
            id=self.id,
            title=self.request.title,
            state="queued",
            pid=worker.pid if worker else None,
            activity=event.activity,
            share=event.fraction,
        )
        if self.has_ended:
            outcome = read_record(self.directory / "outcome.json", JobOutcome)
            fraction = 1 if outcome.state == "finished" else event.fraction
            return status.with_updates(state=outcome.state, lines=outcome.lines, share=fraction)
        if not is_alive:
            return status.with_updates(state="interrupted", lines=(INTERRUPTED_MESSAGE,))
        return status.with_updates(state="queued" if event.is_queued else "running", seconds_left=event.seconds_left)

    def _is_worker_alive(self, worker: Worker | None) -> bool:
        if worker is None or worker.host != socket.gethostname():
            # Both times come from the filesystem's clock, so clock skew between hosts has no effect.
            heartbeat_path = self._events_path if self._events_path.exists() else self.directory
            heartbeat_age = get_filesystem_time(self.directory.parent) - heartbeat_path.stat().st_mtime
            return heartbeat_age < (HEARTBEAT_TIMEOUT_SECONDS if worker else STARTUP_TIMEOUT_SECONDS)
        try:
            process = psutil.Process(worker.pid)
            is_same_process = abs(process.create_time() - worker.create_time) < CREATE_TIME_TOLERANCE_SECONDS
            return is_same_process and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def _read_last_event(self) -> ProgressEvent:
        try:
            # The text after the last newline is empty or partly written.
            return msgspec.json.decode(read_tail(self._events_path, 4096).split("\n")[-2], type=ProgressEvent)
        except IndexError, ValueError:
            return ProgressEvent("Starting", 0, None, is_queued=False)


def read_tail(path: Path, max_bytes: int) -> str:
    """Return the last `max_bytes` of a file as text, or "" if it does not exist. Another process may be appending."""
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - max_bytes))
        return file.read().decode(errors="replace")


def list_jobs(project: Project) -> list[Job]:
    """Return the project's jobs, oldest first."""
    return [Job(path.parent) for path in sorted(project.directory.glob("jobs/*/request.json"))]


def list_active_jobs(project: Project) -> list[JobStatus]:
    """Return the status of each queued or running job, oldest first."""
    statuses = (job.get_status() for job in list_jobs(project) if not job.has_ended)
    return [status for status in statuses if status.active]


def find_job(project: Project, job_id: str) -> Job:
    """Return the job with `job_id`, or raise `RankmixError`."""
    if job := next((job for job in list_jobs(project) if job.id == job_id), None):
        return job
    raise RankmixError(f"There is no job {job_id}. See rankmix jobs for the valid ids.")
