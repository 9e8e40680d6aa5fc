"""The self-contained HTML report. It includes a slide's id and tissue pixels, and none of its file's metadata."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2

from napari_rankmix.analysis.abstention import MIN_TILES_PER_CLASS
from napari_rankmix.analysis.agreement import compute_reviewer_agreement
from napari_rankmix.analysis.evaluation import (
    build_classification_results,
    compute_run_differences,
    list_cross_validated_records,
)
from napari_rankmix.analysis.metrics import METRICS, classify_difference, summarize_metrics
from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import TEST_FOLD
from napari_rankmix.domain.errors import SlideError
from napari_rankmix.domain.formatting import format_interval, format_truncated_list
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.resources import read_resource_text
from napari_rankmix.domain.results import NO_CALL, Snapshot
from napari_rankmix.domain.reviews import get_timestamp
from napari_rankmix.domain.sampling import select_top_k
from napari_rankmix.domain.warnings import SlideWarning
from napari_rankmix.pipeline.calls import get_slide_call, list_run_warnings
from napari_rankmix.pipeline.exports import charts
from napari_rankmix.pipeline.exports.figures import create_slide_figure
from napari_rankmix.pipeline.exports.output import check_output_file, write_output_file
from napari_rankmix.pipeline.exports.report_problems import list_public_problems
from napari_rankmix.pipeline.exports.tables import get_current_label
from napari_rankmix.pipeline.extraction.qc import list_quality_rows
from napari_rankmix.pipeline.models.ensemble_evaluation import evaluate_tile_accuracy
from napari_rankmix.pipeline.run_metrics import compute_current_metrics, filter_snapshot
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.status import get_project_status
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Run
from napari_rankmix.project.studies import is_study_stale, is_study_withdrawn, read_studies
from napari_rankmix.slides.opening import open_slide
from napari_rankmix.slides.tiling import read_tile

MAX_ILLUSTRATED_SLIDES = 40
PATCHES_PER_SLIDE = 6
PATCH_SIDE_PX = 160
PANEL_SIDE_PX = 480
MIN_CONFIDENT_SCORE = 0.6
REPORT_FILE_NAME = "report.html"
LEGACY_REPORT_PATTERN = re.compile(rb"<!doctype html>.*: RankMix report</title>", re.DOTALL)


def write_report(
    project: Project,
    output_path: Path | None = None,
    run: str | int | None = None,
    progress: Progress = ignore_progress,
) -> Path:
    """Write the report on `run` (default: the target's current one) and return its path (default: in the project)."""
    output_path = output_path or project.directory / REPORT_FILE_NAME
    legacy_pattern = LEGACY_REPORT_PATTERN if output_path.absolute() == project.directory / REPORT_FILE_NAME else None
    if legacy_pattern is None:
        check_output_file(project, output_path)
    page = _render_report(RunOutputs.load(project, run), progress)
    return write_output_file(project, output_path, page, legacy_pattern=legacy_pattern)


def _render_report(run_outputs: RunOutputs, progress: Progress) -> str:
    project, review_index = run_outputs.project, run_outputs.project.load_review_index()
    quality_rows, project_status = list_quality_rows(project, review_index), get_project_status(project)
    quality_figure = charts.create_quality_figure(quality_rows) if len(quality_rows) > 2 else None
    context: dict[str, Any] = {
        "project_name": project.directory.name,
        "provenance": f"{get_timestamp()[:10]} with napari-rankmix {version('napari-rankmix')}",
        "status": project_status,
        "problems": list_public_problems(project, project_status["problems"]),
        "run_warnings": list_run_warnings(run_outputs),
        "target_name": project.target.name,
        "stale_reasons": list(run_outputs.staleness.changes),
        "are_metrics_withdrawn": run_outputs.are_metrics_withdrawn,
        "run": run_outputs.run,
        "ensemble": run_outputs.ensemble,
        "features": run_outputs.bag_store.recipe if run_outputs.bag_store else None,
        "agreement": compute_reviewer_agreement(review_index),
        "studies": _list_studies(run_outputs),
        "quality_rows": sorted(quality_rows, key=lambda row: row.usable_fraction),
        "quality_chart": charts.encode_figure_uri(quality_figure) if quality_figure else None,
        "metric_names": METRICS,
    }
    if run_outputs.run:
        flagged_slides = _collect_flagged_slides(run_outputs, review_index, progress)
        context |= _build_run_context(run_outputs, run_outputs.run) | {"flagged_slides": flagged_slides}
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "format_interval": format_interval,
        "classify_difference": classify_difference,
        "format_truncated_list": format_truncated_list,
    }
    return environment.from_string(read_resource_text("report.html")).render(context)


def _list_studies(run_outputs: RunOutputs) -> list[dict[str, Any]]:
    project = run_outputs.project
    return [
        {
            "study": study,
            "is_stale": is_study_stale(project, study),
            # A format-1 study does not record its cohort, which is then taken to be the run's.
            "is_withdrawn": is_study_withdrawn(project, study)
            or (not study.slides and run_outputs.are_metrics_withdrawn),
        }
        for study in read_studies(project).values()
    ]


def _build_run_context(run_outputs: RunOutputs, run: Run) -> dict[str, Any]:
    """Return the template variables for `run`. Those of its metrics are absent if these are withdrawn."""
    snapshot = filter_snapshot(run_outputs)
    return {
        "no_call_count": len(run_outputs.list_no_call_slides()),
        "out_of_distribution_count": len(_list_out_of_distribution_slides(run_outputs)),
        "fold_count": len(run_outputs.cohort_folds),
        "relabeled_records": [record for record in snapshot.cases if record.label != record.original_label],
        "excluded_records": [record for record in snapshot.cases if record.excluded],
        "tile_review_count": sum(lines.count("\n") for lines in snapshot.tile_reviews.values()),
    } | ({} if run_outputs.are_metrics_withdrawn else _build_metric_context(run_outputs, run, snapshot))


def _build_metric_context(run_outputs: RunOutputs, run: Run, snapshot: Snapshot) -> dict[str, Any]:
    """Return the template variables for the metrics of `run`, and for its changes since the first comparable run."""
    project, predictions, metrics_by_view = (
        run_outputs.project,
        run_outputs.predictions,
        compute_current_metrics(run_outputs),
    )
    classes, records = snapshot.classes, list_cross_validated_records(snapshot)
    if run.result.imported:  # Patients outside TEST_FOLD were in the model's training cohort.
        records = [record for record in snapshot.cases if record.fold == TEST_FOLD and not record.excluded]
    results = build_classification_results(records, predictions, classes)
    group_metrics: dict[str, dict[str, Any]] = {"site": {}, "grade": {}}
    for factor, metrics in group_metrics.items():
        for value in sorted({getattr(record, factor) for record in records if record.label} - {""}):
            group = (record for record in records if getattr(record, factor) == value)
            metrics[value] = summarize_metrics(build_classification_results(group, predictions, classes))
    class_indices = range(len(classes.names))
    confusion_matrix = [
        [int(((results.true_labels == row) & (results.predicted_labels == column)).sum()) for column in class_indices]
        for row in class_indices
    ]
    candidates = (
        RunOutputs(project, other) for other in project.runs.list_finished_runs() if other.number < run.number
    )
    first = next((other for other in candidates if other.classes == classes and _is_baseline(other)), None)
    tile_accuracies = evaluate_tile_accuracy(project, run_outputs.ensemble) if run_outputs.ensemble else {}
    has_two_classes = len(set(results.true_labels)) > 1
    return {
        "group_metrics": group_metrics,
        "slide_metrics": {name: view for name, view in metrics_by_view.items() if "patients" not in view},
        "patient_metrics": {name: view for name, view in metrics_by_view.items() if "patients" in view},
        "has_negative_class": classes.negative is not None,
        "performance_chart": charts.render_performance_chart(results, classes) if has_two_classes else None,
        "confusion_matrix": confusion_matrix,
        "tile_accuracies": [
            (split, accuracy, charts.render_coverage_chart(accuracy.curve, classes) if accuracy.curve else None)
            for split, accuracy in tile_accuracies.items()
        ],
        "min_tiles_per_class": MIN_TILES_PER_CLASS,
        "first_run": first and first.run,
        "auc_differences": compute_run_differences(snapshot, first.predictions, predictions) if first else {},
    }


def _is_baseline(run_outputs: RunOutputs) -> bool:
    """A gain over a provisional run comes from more slides, and a loss against a leaked one from the leak."""
    return not run_outputs.require_run().snapshot.is_provisional and not run_outputs.are_metrics_withdrawn


def _list_out_of_distribution_slides(run_outputs: RunOutputs) -> list[str]:
    slide_ids = run_outputs.ensemble.result.list_out_of_distribution_slides() if run_outputs.ensemble else []
    return [slide_id for slide_id in slide_ids if slide_id in run_outputs.records]


def _collect_flagged_slides(
    run_outputs: RunOutputs, review_index: ReviewIndex, progress: Progress
) -> list[dict[str, Any]]:
    """Return misclassified, low-confidence and out-of-distribution slides, by ascending score for their label."""
    out_of_distribution_ids = set(_list_out_of_distribution_slides(run_outputs))
    flags = []
    for slide_id in run_outputs.records:
        if (call := get_slide_call(run_outputs, slide_id, review_index)) is None:
            continue
        label = get_current_label(run_outputs, review_index, run_outputs.project.slides[slide_id])
        is_misclassified = not call.is_no_call and label in call.scores and label != call.predicted
        checks = {
            NO_CALL: call.is_no_call,
            f"labelled {label}, predicted {call.predicted}": is_misclassified,
            "the score is undecided": max(call.scores.values()) < MIN_CONFIDENT_SCORE and not call.is_no_call,
            "unlike the training data": slide_id in out_of_distribution_ids and not call.is_no_call,
        }
        reasons = [reason for reason, applies in checks.items() if applies]
        if reasons or SlideWarning.LABEL_CONFLICT in call.slide_warnings:
            flags.append((call.scores.get(label, 0.5), slide_id, "; ".join([*reasons, *call.slide_warnings])))
    slides: list[dict[str, Any]] = []
    for index, (_, slide_id, reason) in enumerate(sorted(flags)):
        progress("Drawing doubtful slides", min(1, index / min(len(flags), MAX_ILLUSTRATED_SLIDES)))
        images = _render_slide_images(run_outputs, review_index, slide_id) if index < MAX_ILLUSTRATED_SLIDES else {}
        slides.append({"id": slide_id, "reason": reason, "figure": None, "patches": []} | images)
    return slides


def _render_slide_images(run_outputs: RunOutputs, review_index: ReviewIndex, slide_id: str) -> dict[str, Any]:
    """Return data URIs of the slide's figure and top tiles; an empty dict if it has no map or cannot be read."""
    project, outputs = run_outputs.project, run_outputs.read_slide_outputs(slide_id)
    if outputs.tiles is None or outputs.scores is None:
        return {}
    try:
        pyramid = open_slide(project.get_slide_path(project.slides[slide_id]), display=True)
        max_scores = outputs.scores.max(axis=1)
        patches = [
            (charts.encode_pixels_uri(pixels), float(max_scores[row]))
            for row in select_top_k(max_scores, PATCHES_PER_SLIDE)
            if (pixels := read_tile(pyramid, outputs.tiles.get_box(row), PATCH_SIDE_PX)) is not None
        ]
        figure = create_slide_figure(run_outputs, slide_id, PANEL_SIDE_PX, review_index)
        return {"figure": charts.encode_figure_uri(figure, "jpeg"), "patches": patches}
    except SlideError:
        return {}
