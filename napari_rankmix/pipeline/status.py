"""Summarize the state of a project as data."""

from collections import Counter
from typing import Any

from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.pipeline.calls import list_run_warnings
from napari_rankmix.pipeline.cohort_bags import read_current_bags
from napari_rankmix.pipeline.run_metrics import compute_current_metrics
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.training_labels import get_training_label
from napari_rankmix.project.annotation_files import list_unknown_annotation_labels
from napari_rankmix.project.project import Project
from napari_rankmix.project.review_counts import count_reviews


def get_project_status(project: Project) -> dict[str, Any]:
    """Return the counts, metrics and warnings of the project's target, and every target's run, as JSON values."""
    review_log, store, run_outputs = project.open_review_log(), project.get_bag_store(), RunOutputs.load(project)
    run, run_store = run_outputs.run, run_outputs.bag_store
    review_counts = count_reviews(review_log, run.log_sequence_number if run else 0)
    if store and run_store and store.key == run_store.key:
        bag_metadata = run_outputs.bags
    else:
        bag_metadata = read_current_bags(project, store) if store else {}
    error_messages = {
        slide_id: store.read_failure(slide_id) for slide_id in project.slides if store and slide_id not in bag_metadata
    }
    recipe, review_index = run.recipe if run else TrainRecipe(target=project.target.name), review_counts.review_index
    slides = project.slides.values()
    label_counts = Counter(
        get_training_label(slide, review_index, project.target, recipe, project.classes) for slide in slides
    )
    rare_counts = Counter(map(review_index.get_slide_label, slides if project.rare_classes else ()))
    return {
        "project": str(project.directory),
        "synthetic": project.settings.synthetic,
        "slides": len(project.slides),
        "patients": len({slide.patient_id for slide in slides}),
        "withdrawn": sorted(project.cohort.withdrawn_ids),
        "target": project.target.name,
        "classes": {name: label_counts[name] for name in project.classes.names},
        "rare_classes": {name: rare_counts[name] for name in project.rare_classes},
        "negative": project.classes.negative,
        "encoder": store.recipe.encoder if store else None,
        "embedded": len(bag_metadata),
        "tiles": sum(metadata.tile_count for metadata in bag_metadata.values()),
        "problems": {slide_id: message for slide_id, message in error_messages.items() if message},
        "reviews": review_counts.by_reviewer.total(),
        "reviewers": dict(review_counts.by_reviewer),
        "rescanned_reviews": dict(review_counts.by_rescanned_slide),
        "unmatched_review_labels": dict(review_counts.by_unknown_label),
        "unmatched_outline_labels": list_unknown_annotation_labels(project),
        "damaged_lines": review_log.corrupt_lines,
        "runs": [finished_run.id for finished_run in project.runs.list_finished_runs()],
        **_summarize_run(run_outputs),
        "metrics": {} if run_outputs.are_metrics_withdrawn else compute_current_metrics(run_outputs),
        "ensemble": run_outputs.ensemble is not None,
        "unseen_reviews": review_counts.change_count,
        "no_call": run_outputs.list_no_call_slides(),
        "targets": _summarize_targets(run_outputs),
    }


def _summarize_run(run_outputs: RunOutputs) -> dict[str, Any]:
    return {
        "run": run_outputs.run.id if run_outputs.run else None,
        "warnings": [warning.value for warning in list_run_warnings(run_outputs)],
        "stale": {reason.value: list(names) for reason, names in run_outputs.staleness.changes.items()},
    }


def _summarize_targets(run_outputs: RunOutputs) -> dict[str, dict[str, Any]]:
    """Return the current run of each target by name, including columns that were trained without being configured."""
    project, summaries = run_outputs.project, {}
    trained_names = project.runs.list_targets()
    for name in dict.fromkeys(
        [project.target.name, *(target.name for target in project.list_targets()), *trained_names]
    ):
        if name == project.target.name:
            summaries[name] = _summarize_run(run_outputs)
        elif name in trained_names:
            summaries[name] = _summarize_run(RunOutputs.load(project.with_target(name)))
        else:
            summaries[name] = _summarize_run(RunOutputs(project, None))
    return summaries
