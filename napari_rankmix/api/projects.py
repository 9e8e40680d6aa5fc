"""Create, open and maintain projects. Heavy packages are imported only by the calls that need them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_rankmix.api.job_submission import PathLike, submit_job
from napari_rankmix.domain.cohort import TissueRule
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.progress import Progress, ignore_progress, scale_progress
from napari_rankmix.jobs.launch import build_retrain_request
from napari_rankmix.jobs.records import JobStatus, list_active_jobs
from napari_rankmix.messages.cohort import format_relink_result, format_tissue_rule_change
from napari_rankmix.messages.storage import format_storage_removal
from napari_rankmix.pipeline.status import get_project_status
from napari_rankmix.pipeline.storage import StorageEntry, list_storage_entries, remove_storage_entry
from napari_rankmix.project.project import Project

if TYPE_CHECKING:
    from napari_rankmix.pipeline.ingest.validation import Intake


def init(
    project: PathLike,
    labels: PathLike | Sequence[PathLike] | None = None,
    slides: PathLike | None = None,
    *,
    negative: str | None = None,
    columns: Mapping[str, str] | Sequence[Mapping[str, str]] | None = None,
    patient_pattern: str | None = None,
    mpp: float | None = None,
    progress: Progress = ignore_progress,
) -> Intake:
    """Create a project, or add slides and tables to one. Patients keep their folds.

    Parameters
    ----------
    project : str or Path
        The project directory. It is created if it does not exist.
    labels : str, Path or a list of them, optional
        CSV, TSV, XLSX, XLS or ODS tables with a row for each slide or each patient. A later table wins cell by cell,
        blanks included. Without one, new slides have no label.
    slides : str or Path, optional
        The directory of slide files, searched recursively. By default, the project's earlier directories.
    negative : str, optional
        The negative class, or "none" for subtyping. By default, a class with a name such as "normal" or "benign".
    columns : mapping of str to str, or a list with one for each table, optional
        From "id", "label", "patient", "site", "quality", "mpp", "split" or "fold" to that column's name, or its number
        from 1.
    patient_pattern : str, optional
        A regular expression that finds the patient in a slide's name.
    mpp : float, optional
        Microns per level-0 pixel, for slides that state none.
    progress : callable, optional
        Called with a description of the current step and the completed fraction, from 0 to 1.

    Returns
    -------
    Intake
        ``summary`` holds lines that describe the cohort and the cells that changed. ``problems`` holds what was left
        out or needs attention; ``problem.line()`` formats one.

    Raises
    ------
    RankmixError
        If a table cannot be read, or another scan would replace a slide of the project. Nothing is changed.
    """
    from napari_rankmix.pipeline.ingest import initialization

    table_paths = (
        [] if labels is None else labels if isinstance(labels, Sequence) and not isinstance(labels, str) else [labels]
    )
    return initialization.initialize_project(
        Path(project).expanduser(),
        [Path(path).expanduser() for path in table_paths],
        None if slides is None else Path(slides).expanduser(),
        negative=negative,
        columns=columns,
        patient_pattern=patient_pattern,
        mpp=mpp,
        progress=progress,
    )


def demo(folder: PathLike, *, progress: Progress = ignore_progress) -> JobStatus:
    """Create a synthetic cohort, run the pipeline on it, and save a picture of the result as ``demo.png``.

    Parameters
    ----------
    folder : str or Path
        A new or empty directory, or that of an earlier demo. It becomes the project directory.
    progress : callable, optional
        Called with a description of the current step and the completed fraction, from 0 to 1.

    Returns
    -------
    JobStatus
        The finished job.

    Raises
    ------
    RankmixError
        If `folder` holds other files.
    """
    from napari_rankmix.pipeline.demo import create_demo, write_demo_figure

    project = create_demo(Path(folder), scale_progress(progress, 0, 5))
    job_status = submit_job(folder, build_retrain_request(project), False, scale_progress(progress, 1, 5, 4))
    write_demo_figure(project)
    return job_status


def review(
    project: PathLike | None = None, *, reviewer: str | None = None, blinded: bool = False, target: str | None = None
) -> None:
    """Open the review window, and return when it is closed.

    Parameters
    ----------
    project : str or Path, optional
        The project directory. Without it, the window offers to create or open a project.
    reviewer : str, optional
        The name under which reviews are recorded. By default, the last one used.
    blinded : bool, default False
        Hide the model's output, earlier labels and file names.
    target : str, optional
        The target to review: its name, or any column's. By default, the last one reviewed.

    Raises
    ------
    RankmixError
        If there is no display, or no such target.
    """
    if project is None and target is not None:
        raise RankmixError(f"Invalid target={target!r}: a target needs a project. Name the project too.")
    project_directory = None if project is None else Project(project, target).directory
    from napari_rankmix.gui.display import require_display

    require_display()
    from napari_rankmix.gui.window import run_window

    run_window(project_directory, reviewer, blinded, target)


def status(project: PathLike, *, target: str | None = None) -> dict[str, Any]:
    """Return the state of a project.

    Parameters
    ----------
    project : str or Path
        The project directory.
    target : str, optional
        A target's name, or any column's. By default ``label``, or else the project's only target.

    Returns
    -------
    dict
        What ``rankmix status --json`` prints: counts of slides, patients, classes, tiles and reviews, each slide's
        error, the current run with its metrics, and the active jobs.
    """
    opened_project = Project(project, target)
    return get_project_status(opened_project) | {"jobs": [job.model_dump() for job in list_active_jobs(opened_project)]}


def relink(project: PathLike, slides: PathLike) -> list[str]:
    """Link the project's slides to their files after they were moved. Another scan of the same name is never used.

    Parameters
    ----------
    project : str or Path
        The project directory.
    slides : str or Path
        The directory that now holds the slide files, searched recursively.

    Returns
    -------
    list of str
        The slides that were not found, if any, and then the number that were relinked.

    Raises
    ------
    RankmixError
        If `slides` holds none of the project's slides.
    """
    from napari_rankmix.pipeline.ingest import cohort_updates

    return format_relink_result(cohort_updates.relink_slides(Project(project), Path(slides)))


def fix_tissue(project: PathLike, slide: str, rule: TissueRule) -> list[str]:
    """Set how tissue is detected on one slide. The next `embed` tiles it again.

    Parameters
    ----------
    project : str or Path
        The project directory.
    slide : str
        The slide id.
    rule : {"auto", "faint", "strict", "all"}
        "faint" if tissue was missed, "strict" if glass was taken for tissue, "all" if the whole slide is tissue, and
        "auto" for the default.

    Returns
    -------
    list of str
        A confirmation.

    Raises
    ------
    RankmixError
        If `slide` or `rule` is unknown.
    """
    from napari_rankmix.pipeline.ingest import cohort_updates

    return format_tissue_rule_change(cohort_updates.set_tissue_rule(Project(project), slide, rule))


def storage(project: PathLike) -> list[StorageEntry]:
    """List the runs and features that can be removed and computed again, largest first.

    Parameters
    ----------
    project : str or Path
        The project directory.

    Returns
    -------
    list of StorageEntry
        Each has a ``name`` for `remove`, a description ``what``, a ``size`` in bytes, and ``in_use``.
    """
    return list_storage_entries(Project(project))


def remove(project: PathLike, name: str) -> str:
    """Remove a run or a set of features.

    Parameters
    ----------
    project : str or Path
        The project directory.
    name : str
        The ``name`` of an entry that `storage` lists.

    Returns
    -------
    str
        A confirmation.

    Raises
    ------
    RankmixError
        If the entry is unknown or in use, or a job is running.
    """
    opened_project = Project(project)
    if list_active_jobs(opened_project):
        raise RankmixError(f"Cannot remove {name}: a job is running and may need it. Wait for the job, or cancel it.")
    return format_storage_removal(remove_storage_entry(opened_project, name))
