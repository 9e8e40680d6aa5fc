"""Commands that create, open and maintain projects."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from napari_rankmix import api
from napari_rankmix.cli.terminal import (
    BackgroundOption,
    JsonOption,
    ProjectPath,
    TargetOption,
    open_progress_bar,
    print_job_status,
    print_lines,
)
from napari_rankmix.domain.cohort import TissueRule
from napari_rankmix.domain.errors import DisplayUnavailableError
from napari_rankmix.jobs.records import JobStatus
from napari_rankmix.messages.status import format_project_status

ColumnOption = Annotated[str | None, Option(metavar="NAME", description="This column's name, or its number from 1.")]


def run_demo(
    directory: Annotated[Path, Argument(metavar="[DIR]")] = Path("rankmix-demo"),
    no_viewer: Annotated[bool, Option("--no-viewer", description="Only leave a picture of the result.")] = False,
) -> None:
    """Run the whole loop on a small synthetic cohort, and open it."""
    print_lines([f"Making a synthetic cohort in {directory}: drawn slides, with two wrong labels to find."])
    with open_progress_bar() as progress:
        status = api.demo(directory, progress=progress)
    print_lines([*status.lines, f"A picture of the result is in {directory / 'demo.png'}."])
    try:
        if not no_viewer:
            api.review(directory)
    except DisplayUnavailableError as error:
        print_lines([str(error)])


def initialize_project(
    project: ProjectPath,
    labels: Annotated[
        list[Path] | None,
        Option(metavar="TABLE", description="CSV, TSV or XLSX of slides or of patients. Repeatable; the later wins."),
    ] = None,
    slides: Annotated[
        Path | None, Option(metavar="DIR", description="The folder of slides, searched to any depth.")
    ] = None,
    negative: Annotated[
        str | None, Option(metavar="CLASS", description="The negative class, or none for subtyping.")
    ] = None,
    mpp: Annotated[
        float | None, Option(description="Microns per pixel, for slides that state none.", ge=0.01, le=50)
    ] = None,
    id_column: ColumnOption = None,
    label_column: ColumnOption = None,
    patient_column: ColumnOption = None,
    site_column: ColumnOption = None,
    quality_column: ColumnOption = None,
    mpp_column: ColumnOption = None,
    split_column: ColumnOption = None,
    fold_column: ColumnOption = None,
    patient_pattern: Annotated[
        str | None, Option(metavar="REGEX", description="Finds the patient in a slide's name.")
    ] = None,
) -> None:
    """Make a project, or add slides and tables to one."""
    column_options = {
        "id": id_column,
        "label": label_column,
        "patient": patient_column,
        "site": site_column,
        "quality": quality_column,
        "mpp": mpp_column,
        "split": split_column,
        "fold": fold_column,
    }
    columns = {role: name for role, name in column_options.items() if name}
    with open_progress_bar() as progress:
        intake = api.init(
            project,
            labels,
            slides,
            negative=negative,
            columns=columns,
            patient_pattern=patient_pattern,
            mpp=mpp,
            progress=progress,
        )
    print_lines([*intake.summary, *(problem.line() for problem in intake.problems)])


def open_review_window(
    project: Annotated[Path | None, Argument(metavar="[PROJECT]")] = None,
    reviewer: Annotated[str | None, Option(description="Your name; by default the last one used.")] = None,
    blinded: Annotated[bool, Option("--blinded", description="Hide the model, earlier labels and file names.")] = False,
    target: TargetOption = None,
) -> None:
    """Open the review window."""
    api.review(project, reviewer=reviewer, blinded=blinded, target=target)


def show_status(project: ProjectPath, as_json: JsonOption = False, target: TargetOption = None) -> None:
    """Say where a project stands."""
    status = api.status(project, target=target)
    print_lines([json.dumps(status)] if as_json else format_project_status(status))


def manage_jobs(
    project: ProjectPath,
    as_json: JsonOption = False,
    cancel: Annotated[str | None, Option(metavar="ID", description="Stop this job.")] = None,
    resume: Annotated[str | None, Option(metavar="ID", description="Go on with this job.")] = None,
    background: BackgroundOption = False,
) -> None:
    """List, cancel or resume jobs."""
    if cancel:
        api.cancel(project, cancel)
        print_lines([f"Job {cancel} will stop at its next step."])
    elif resume:
        with open_progress_bar() as progress:
            status = api.resume(project, resume, background=background, progress=progress)
        print_job_status(status)
    elif as_json:
        print_lines([json.dumps([job.model_dump() for job in api.jobs(project)])])
    else:
        print_lines([_format_job_row(job) for job in api.jobs(project)] or ["There are no jobs."])


def _format_job_row(job: JobStatus) -> str:
    detail = f"{job.share:.0%} {job.activity}" if job.active else "".join(job.lines[-1:])
    return f"{job.id}  {job.title:<12} {job.state:<11} {detail}"


def relink_slides(project: ProjectPath, slides: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Find the slides again after their folder has moved."""
    print_lines(api.relink(project, slides))


def set_tissue_rule(project: ProjectPath, slide: str, rule: TissueRule) -> None:
    """Change how tissue is found on one slide."""
    print_lines(api.fix_tissue(project, slide, rule))


def manage_storage(project: ProjectPath, remove: Annotated[list[str] | None, Option(metavar="NAME")] = None) -> None:
    """List runs and features by size, or remove old ones."""
    if remove:
        print_lines(api.remove(project, name) for name in remove)
    else:
        print_lines(
            f"{entry.size / 1e6:10,.1f} MB  {entry.name}  {entry.what}{', in use' * entry.in_use}"
            for entry in api.storage(project)
        )


def configure_slurm(
    project: ProjectPath,
    partition: str | None = None,
    account: str | None = None,
    minutes: int | None = None,
    memory_gb: int | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    tasks: Annotated[int | None, Option(description="The most tasks in one array.")] = None,
) -> None:
    """Show or change what each task asks the cluster for."""
    settings = api.set_slurm(
        project,
        partition=partition,
        account=account,
        minutes=minutes,
        memory_gb=memory_gb,
        cpus=cpus,
        gpus=gpus,
        tasks=tasks,
    )
    print_lines(f"{name}: {'default' if value is None else value}" for name, value in settings)
