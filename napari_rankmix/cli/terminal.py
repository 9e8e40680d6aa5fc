"""Options, progress display and output functions that the commands share."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from napari_rankmix.domain.progress import EtaEstimator, Progress
from napari_rankmix.jobs.records import JobStatus

LOG_INTERVAL_SECONDS = 20

ProjectPath = Annotated[Path, typer.Argument(metavar="PROJECT", help="The project folder.", show_default=False)]
BackgroundOption = Annotated[bool, typer.Option("--background", help="Start a job and return; see rankmix jobs.")]
SlurmOption = Annotated[bool, typer.Option("--slurm", help="Compute on the cluster; see rankmix slurm.")]
ShardOption = Annotated[str | None, typer.Option(metavar="I/N", help="Do only part I of N, counted from 1.")]
RunOption = Annotated[str | None, typer.Option(help="A run's id or number; by default the current one.")]
TargetOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="A target, any column's name, or quality; by default the label.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_lines(lines: Iterable[str], *, err: bool = False) -> None:
    """Print `lines`, to standard error if `err`, with spaces for non-printable characters such as escape codes."""
    for line in lines:
        typer.echo("".join(character if character.isprintable() else " " for character in line), err=err)


def print_job_status(job: JobStatus) -> None:
    """Print the id of an active job, or the messages of one that has ended."""
    print_lines([f"Started job {job.id}. Follow it with rankmix jobs."] if job.active else job.lines)


@contextmanager
def open_progress_bar() -> Iterator[Progress]:
    """Yield a callback that draws a progress bar if standard output is a terminal.

    Otherwise it prints a line every `LOG_INTERVAL_SECONDS`, to standard output: standard error is reserved for errors.
    """
    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn
    from rich.progress import Progress as Bar

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[eta]}"),
    )
    eta_estimator, last_log_time = EtaEstimator(), time.monotonic()
    with Bar(*columns, console=Console(), transient=True) if sys.stdout.isatty() else nullcontext() as bar:
        task_id = bar.add_task("Starting", total=1, eta="") if bar else None

        def update_progress(activity: str, fraction: float) -> None:
            nonlocal last_log_time
            seconds_left = eta_estimator.estimate_seconds_left(fraction)
            eta_text = "" if seconds_left is None else f"about {timedelta(seconds=seconds_left)} left"
            if bar and task_id is not None:
                bar.update(task_id, description=activity, completed=fraction, eta=eta_text)
            elif time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                print_lines([f"{activity}: {fraction:.0%} {eta_text}"])

        yield update_progress
