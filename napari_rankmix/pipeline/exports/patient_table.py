"""CSV export of one row for each patient, pooled by the same functions as the per-patient metrics."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from napari_rankmix.analysis.patient_pooling import pool_predictions, pool_table_labels
from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.results import NO_CALL, Prediction
from napari_rankmix.formats.csv_output import write_table
from napari_rankmix.pipeline.calls import CALL_COLUMNS, get_slide_call, list_run_warnings
from napari_rankmix.pipeline.exports.selection import SlideSelection
from napari_rankmix.pipeline.exports.tables import (
    NOT_SCORED,
    build_slide_row,
    list_score_columns,
    list_threshold_columns,
)
from napari_rankmix.pipeline.run_metrics import complete_predictions
from napari_rankmix.pipeline.run_outputs import RunOutputs

CONFLICTING_LABELS = "slides have different labels"
LABEL_NOT_SHOWN = "no counted slide has the patient's label"
SLIDES_NOT_SCORED = "some slides were not scored"


def write_patient_table(
    path: Path, run_outputs: RunOutputs, review_index: ReviewIndex, selection: SlideSelection
) -> None:
    """Write a row for each patient who has a selected slide. The row pools all of that patient's slides."""
    header = ["patient_id", "label", "fold", *list_score_columns(run_outputs), "original_label", "site", "slide_count"]
    header += [*CALL_COLUMNS, *list_threshold_columns(run_outputs)] if run_outputs.run else []
    slides_by_patient = defaultdict(list)
    for slide in run_outputs.project.slides.values():
        slides_by_patient[slide.patient_id].append(slide)
    predictions = complete_predictions(run_outputs) if run_outputs.run else {}
    rows = (
        _build_patient_row(run_outputs, review_index, slides_by_patient[patient_id], predictions)
        for patient_id in dict.fromkeys(slide.patient_id for slide in selection.slides.values())
    )
    write_table(path, header, ([row.get(column, "") for column in header] for row in rows))


def _build_patient_row(
    run_outputs: RunOutputs, review_index: ReviewIndex, slides: list[Slide], predictions: dict[str, Prediction]
) -> dict[str, Any]:
    slide_rows, classes = [build_slide_row(run_outputs, review_index, slide) for slide in slides], run_outputs.classes
    scored_rows = [row for row in slide_rows if "predicted" in row]
    counted_rows = [row for row in scored_rows if not row["excluded"]]
    label, original_label = (
        pool_table_labels([row[column] for row in slide_rows], run_outputs.project.classes)
        for column in ("label", "original_label")
    )
    patient_row: dict[str, Any] = {
        "patient_id": slides[0].patient_id,
        "label": label,
        "fold": _join_distinct(row["fold"] for row in scored_rows or slide_rows),
        "original_label": original_label,
        "site": _join_distinct(slide.site for slide in slides),
        "slide_count": len(slides),
        "excluded": _get_exclusion(label, slide_rows, counted_rows),
    }
    if not scored_rows:
        return patient_row
    slide_ids = [row["slide_id"] for row in counted_rows or scored_rows]
    calls = [call for slide_id in slide_ids if (call := get_slide_call(run_outputs, slide_id, review_index))]
    prediction = pool_predictions([predictions[slide_id] for slide_id in slide_ids], classes)
    # A slide without a call may hold a lesion, so the other slides cannot make the patient negative.
    is_no_call = (any if prediction.predicted == classes.negative else all)(call.is_no_call for call in calls)
    warnings: list[str] = [warning for call in calls for warning in call.slide_warnings]
    warnings += [SLIDES_NOT_SCORED for row in slide_rows if row["excluded"] == NOT_SCORED]
    return (
        patient_row
        | {
            "predicted": NO_CALL if is_no_call else prediction.predicted,
            "run": calls[0].run,
            "threshold": prediction.threshold,
            "warnings": _join_distinct([*warnings, *list_run_warnings(run_outputs)]),
        }
        | {f"score_{name}": score for name, score in prediction.scores.items()}
        | {f"threshold_{name}": threshold for name, threshold in prediction.thresholds.items()}
    )


def _get_exclusion(label: str, slide_rows: list[dict[str, Any]], counted_rows: list[dict[str, Any]]) -> str:
    if not counted_rows:
        return _join_distinct(row["excluded"] for row in slide_rows)
    if not label:
        return CONFLICTING_LABELS if any(row["label"] for row in slide_rows) else ""
    return "" if any(row["label"] == label for row in counted_rows) else LABEL_NOT_SHOWN


def _join_distinct(values: Iterable[object]) -> str:
    return "; ".join(filter(None, dict.fromkeys(map(str, values))))
