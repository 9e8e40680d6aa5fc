"""A stored run's metrics and snapshot, restricted to the slides that are still in the cohort."""

from collections import defaultdict
from typing import Any

from napari_rankmix.analysis.evaluation import SlideLabels, compute_patient_metrics, compute_run_metrics
from napari_rankmix.domain.results import Prediction, Snapshot
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.training_labels import get_table_labels, get_training_label
from napari_rankmix.project.review_counts import count_reviews


def compute_current_metrics(run_outputs: RunOutputs) -> dict[str, Any]:
    """Return the run's metrics by view name; none if they are withdrawn.

    Withdrawn and rescanned slides do not count, and a run that stored no per-patient views gets them. A patient's
    label comes from all their slides in the cohort, so one whose only positive slide was not scored is left out.
    """
    run = run_outputs.run
    if run is None or run_outputs.are_metrics_withdrawn:
        return {}
    snapshot, metrics = filter_snapshot(run_outputs), run.result.metrics
    if len(snapshot.cases) < len(run.snapshot.cases):
        metrics = compute_run_metrics(snapshot, complete_predictions(run_outputs))
    if len({record.patient_id for record in snapshot.cases}) == len(snapshot.cases):
        return metrics
    slide_metrics = {name: view for name, view in metrics.items() if "patients" not in view}
    unrecorded_labels = _collect_unrecorded_labels(run_outputs)
    if len(slide_metrics) < len(metrics) and not unrecorded_labels:
        return metrics
    return slide_metrics | compute_patient_metrics(snapshot, complete_predictions(run_outputs), unrecorded_labels)


def _collect_unrecorded_labels(run_outputs: RunOutputs) -> dict[str, list[SlideLabels]]:
    """Return, by the run's patient id, the labels of the slides that the run did not score or took for unlabelled."""
    project, records = run_outputs.project, run_outputs.records
    run_patient_ids = {project.slides[slide_id].patient_id: record.patient_id for slide_id, record in records.items()}
    slides = [
        slide
        for slide_id, slide in project.slides.items()
        if slide.patient_id in run_patient_ids and not (slide_id in records and records[slide_id].label)
    ]
    if not slides:
        return {}
    review_index, labels = count_reviews(project.open_review_log(), 0).review_index, defaultdict(list)
    recipe, classes = run_outputs.require_run().recipe, run_outputs.classes
    for slide in slides:
        if project.target.is_quality:
            label = get_training_label(slide, review_index, project.target, recipe, classes)
            original_label = get_table_labels(slide, project.target, recipe, classes)[1]
        else:
            label, original_label = review_index.get_slide_label(slide), slide.original_label
        if {label, original_label} - {"", classes.negative}:
            labels[run_patient_ids[slide.patient_id]].append(SlideLabels(label, original_label))
    return labels


def filter_snapshot(run_outputs: RunOutputs) -> Snapshot:
    """Return the run's snapshot without the records and tile reviews of withdrawn and rescanned slides."""
    snapshot, records = run_outputs.require_run().snapshot, run_outputs.records
    tile_reviews = {slide_id: lines for slide_id, lines in snapshot.tile_reviews.items() if slide_id in records}
    return snapshot.model_copy(update={"cases": tuple(records.values()), "tile_reviews": tile_reviews})


def complete_predictions(run_outputs: RunOutputs) -> dict[str, Prediction]:
    """Return the run's predictions by slide id, with the thresholds that training version 1 stored in its weights."""
    run, predictions = run_outputs.require_run(), {}
    for slide_id, prediction in run_outputs.predictions.items():
        predictions[slide_id] = prediction
        if prediction.threshold is None:
            threshold = run.read_threshold(run_outputs.records[slide_id].fold)
            predictions[slide_id] = prediction.model_copy(update={"threshold": threshold})
    return predictions
