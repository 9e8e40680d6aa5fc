"""Export results and write the report."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.api.job_submission import PathLike
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.messages.exports import (
    format_directory_export,
    format_file_export,
    format_model_export,
    format_worklist_export,
)
from napari_rankmix.messages.warnings import format_warning
from napari_rankmix.pipeline.exports.run_marks import list_outdated_warnings
from napari_rankmix.pipeline.run_outputs import RunOutputs

if TYPE_CHECKING:  # Every command imports this module, and these import shapely.
    from napari_rankmix.pipeline.exports.output import FileContent
    from napari_rankmix.pipeline.exports.selection import SlideSelection
    from napari_rankmix.pipeline.exports.slide_files import SlideRenderer

ExportKind = Literal[
    "slides", "patients", "tiles", "worklist", "reviews", "labels", "audit",
    "geojson", "heatmaps", "figures", "images", "model",
]  # fmt: skip

_SLIDE_FILTERS = ("slide", "site", "grade")
SUPPORTED_OPTIONS: dict[ExportKind, tuple[str, ...]] = {
    "slides": ("run", *_SLIDE_FILTERS),
    "patients": ("run", *_SLIDE_FILTERS),
    "tiles": ("run", *_SLIDE_FILTERS),
    "worklist": ("run", *_SLIDE_FILTERS, "reason"),
    "reviews": _SLIDE_FILTERS,
    "labels": _SLIDE_FILTERS,
    "audit": _SLIDE_FILTERS,
    "geojson": ("run", *_SLIDE_FILTERS, "top", "threshold"),
    "heatmaps": ("run", *_SLIDE_FILTERS),
    "figures": ("run", *_SLIDE_FILTERS),
    "images": ("run", *_SLIDE_FILTERS),
    "model": ("run",),
}
_RUN_RESULT_KINDS = ("slides", "patients", "tiles", "worklist", "geojson", "heatmaps", "figures", "model")
_TARGET_FALLBACK_KINDS = ("slides", "patients", "tiles", "heatmaps", "figures", "model")
"""Without `target`, these fall back to the only target that has a run. The others hold or request reviews."""
_SLIDE_FILE_SUFFIXES = {"geojson": ".geojson", "heatmaps": ".ome.tif", "figures": ".png"}


def export(
    what: ExportKind,
    project: PathLike,
    out: PathLike,
    *,
    target: str | None = None,
    run: str | int | None = None,
    top: int | None = None,
    threshold: float | None = None,
    reason: str | None = None,
    slide: str | None = None,
    site: str | None = None,
    grade: str | None = None,
    progress: Progress = ignore_progress,
) -> list[str]:
    """Write results, reviews or a model.

    Parameters
    ----------
    what : str
        A CSV file: "slides", "patients", "tiles", "worklist", "reviews", "labels" or "audit". A directory:
        "geojson", "heatmaps", "figures", "images" or "model".
    project : str or Path
        The project directory. It may be read-only.
    out : str or Path
        The file or directory to write. Only earlier, unedited exports are replaced.
    target : str, optional
        The name of a target or column, whose labels, reviews and runs are used; by default that of `run`, or else the
        project's default target.
    run : str or int, optional
        A run's id or number; by default the target's current run. Not for "reviews", "labels" or "audit".
    top : int, optional
        For "geojson": the number of highest-scoring tiles of each class; by default 10.
    threshold : float, optional
        For "geojson": the reviewed map's score, from 0 to 1, from which an unlabelled tile has its class; by default
        0.5.
    reason : str, optional
        For "worklist": only the items with this reason.
    slide : str, optional
        Only the slide with this id. Not for "model".
    site : str, optional
        Only the slides of this site. Not for "model".
    grade : str, optional
        Only the slides with this quality grade after reviews: "1", "2", "3", "good", "medium", "poor" or "unusable".
        Not for "model".
    progress : callable, optional
        Called with an activity and the fraction done, from 0 to 1, by exports that write files for each slide.

    Returns
    -------
    list of str
        Messages: warnings if the run is outdated, one for each slide that could not be read, one if further reviews
        from the worklist are unlikely to change much, then one that says what was written.

    Raises
    ------
    RankmixError
        If an option is invalid or does not apply to `what`, the export would replace any other file, or "model"
        names a run that was trained on withdrawn slides. Nothing has been written then.
    """
    from napari_rankmix.pipeline.exports.output import write_output_file
    from napari_rankmix.pipeline.exports.selection import select_slides
    from napari_rankmix.pipeline.exports.slide_files import export_per_slide

    options = {"run": run, "top": top, "threshold": threshold, "reason": reason}
    _check_options(what, options | {"slide": slide, "site": site, "grade": grade})
    run_outputs = RunOutputs.open(project, target, run, needs_run=what in _TARGET_FALLBACK_KINDS)
    output_path = Path(out).expanduser()
    messages = [*map(format_warning, list_outdated_warnings(run_outputs))] if what in _RUN_RESULT_KINDS else []
    if what == "model":
        from napari_rankmix.pipeline.exports.model_bundle import export_model

        export_model(run_outputs, output_path)
        return messages + format_model_export(output_path)
    review_index = run_outputs.project.load_review_index()
    selection = select_slides(run_outputs.project, review_index, slide_id=slide, site=site, grade=grade)
    if what == "images":
        from napari_rankmix.pipeline.exports.images import export_images

        return format_directory_export(export_images(run_outputs, review_index, selection, output_path, progress))
    if suffix := _SLIDE_FILE_SUFFIXES.get(what):
        render = _create_slide_renderer(what, run_outputs, review_index, top, threshold)
        result = export_per_slide(run_outputs.project, selection, output_path, suffix, render, progress)
        return messages + format_directory_export(result)
    if what == "worklist":
        return messages + _export_worklist(run_outputs, review_index, selection, reason, output_path)
    content = _create_table_writer(what, run_outputs, review_index, selection)
    return messages + format_file_export(write_output_file(run_outputs.project, output_path, content))


def report(
    project: PathLike,
    out: PathLike | None = None,
    *,
    target: str | None = None,
    run: str | int | None = None,
    progress: Progress = ignore_progress,
) -> Path:
    """Write the self-contained HTML report.

    Parameters
    ----------
    project : str or Path
        The project directory.
    out : str or Path, optional
        The file to write; by default `report.html` in the project. Only an earlier, unedited export is replaced.
    target : str, optional
        The name of a target or column, whose labels, reviews and runs are used; by default that of `run`, or else the
        project's default target.
    run : str or int, optional
        A run's id or number; by default the target's current run.
    progress : callable, optional
        Called with an activity and the fraction done, from 0 to 1.

    Returns
    -------
    Path
        The file that was written.

    Raises
    ------
    RankmixError
        If there is no such target or run, or the report would replace any other file. Nothing has been written then.
    """
    from napari_rankmix.pipeline.exports.report import write_report

    target_project = RunOutputs.open(project, target, run, needs_run=True).project
    return write_report(target_project, None if out is None else Path(out).expanduser(), run, progress)


def _check_options(kind: ExportKind, options: dict[str, object]) -> None:
    if kind not in SUPPORTED_OPTIONS:
        raise RankmixError(f"There is no export {kind}. Set `what` to one of {', '.join(SUPPORTED_OPTIONS)}.")
    for name, value in options.items():
        if value is not None and name not in SUPPORTED_OPTIONS[kind]:
            raise RankmixError(
                f"Invalid {name}={value!r}: export {kind} has no such option. "
                f"Omit it; its options are {', '.join(SUPPORTED_OPTIONS[kind])}."
            )


def _create_slide_renderer(
    kind: ExportKind, run_outputs: RunOutputs, review_index: ReviewIndex, top: int | None, threshold: float | None
) -> SlideRenderer:
    if kind != "geojson" or top is not None or threshold is not None:
        run_outputs.require_run()
    if kind == "heatmaps":
        from napari_rankmix.pipeline.exports.heatmaps import render_heatmap

        return partial(render_heatmap, run_outputs, review_index)
    if kind == "figures":
        from napari_rankmix.pipeline.exports.figures import render_figure

        return partial(render_figure, run_outputs, review_index)
    from napari_rankmix.pipeline.exports.geojson import DEFAULT_THRESHOLD, DEFAULT_TOP_COUNT, render_geojson

    top = DEFAULT_TOP_COUNT if top is None else top
    threshold = DEFAULT_THRESHOLD if threshold is None else threshold
    if top < 0:
        raise RankmixError(f"Invalid top={top}: must be 0 or more.")
    if not 0 <= threshold <= 1:
        raise RankmixError(f"Invalid threshold={threshold}: must be from 0 to 1.")
    return partial(render_geojson, run_outputs, review_index, top_count=top, threshold=threshold)


def _export_worklist(
    run_outputs: RunOutputs, review_index: ReviewIndex, selection: SlideSelection, reason: str | None, output_path: Path
) -> list[str]:
    from napari_rankmix.pipeline.exports.output import write_output_file
    from napari_rankmix.pipeline.exports.tables import write_worklist_table
    from napari_rankmix.pipeline.worklist import WorklistBuilder

    worklist_filter = replace(selection.slide_filter, reason=reason).validate_values(run_outputs.project)
    worklist = WorklistBuilder(run_outputs, review_index).build_items(worklist_filter)
    content = partial(write_worklist_table, run_outputs=run_outputs, items=worklist.items)
    return format_worklist_export(write_output_file(run_outputs.project, output_path, content), worklist.is_converged)


def _create_table_writer(
    kind: ExportKind, run_outputs: RunOutputs, review_index: ReviewIndex, selection: SlideSelection
) -> FileContent:
    from napari_rankmix.pipeline.exports import patient_table, review_tables, tables

    project = run_outputs.project
    writers: dict[ExportKind, FileContent] = {
        "slides": lambda path: tables.write_slide_table(path, run_outputs, review_index, selection),
        "patients": lambda path: patient_table.write_patient_table(path, run_outputs, review_index, selection),
        "tiles": lambda path: tables.write_tile_table(path, run_outputs, review_index, selection),
        "labels": lambda path: tables.write_label_table(path, project.target, review_index, selection),
        "reviews": lambda path: review_tables.write_review_table(path, project.target.name, review_index, selection),
        "audit": lambda path: review_tables.write_audit_table(path, project, selection),
    }
    return writers[kind]
