"""Messages about the training of runs, ensembles and comparisons."""

from napari_rankmix.domain.formatting import format_count, format_interval, format_truncated_list
from napari_rankmix.domain.recipes import EnsembleRecipe
from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.domain.warnings import RunWarning
from napari_rankmix.messages.models import format_no_call_slides
from napari_rankmix.messages.warnings import format_staleness, format_warning
from napari_rankmix.pipeline.models.provisional import ProvisionalEmbeddingResult
from napari_rankmix.pipeline.models.train import TrainingOutcome, TrainingResult
from napari_rankmix.pipeline.run_metrics import compute_current_metrics
from napari_rankmix.pipeline.run_outputs import RunOutputs


def format_training_shard(result: TrainingResult) -> list[str]:
    """Return the message for a shard of a run."""
    folds = format_count(result.trained_fold_count, "fold")
    return [f"Trained {folds} of run {result.run.id}. Train once without --shard to finish it."]


def format_training_result(result: TrainingResult, run_outputs: RunOutputs) -> list[str]:
    """Return a finished run's outcome, its AUCs, and the classes and slides that it moved, omitted or cannot call."""
    run = result.run
    name = run.id if run.recipe.target == LABEL_TARGET else f"{run.id} for {run.recipe.target}"
    is_up_to_date = result.outcome is TrainingOutcome.UP_TO_DATE
    messages = [f"Run {name} is up to date." if is_up_to_date else f"Finished run {name}."]
    if run_outputs.are_metrics_withdrawn:
        messages.append(format_warning(RunWarning.METRICS_WITHDRAWN))
    else:
        for split_name, metrics in compute_current_metrics(run_outputs).items():
            unit = "patient" if "patients" in metrics else "slide"
            count = format_count(metrics[f"{unit}s"], unit)
            messages.append(f"AUC {format_interval(metrics['auc'])} on {count}, {split_name}.")
    if changes := run_outputs.staleness.changes:
        messages.append(format_staleness(changes))
    if omitted_classes := [*run_outputs.project.rare_classes, *run.snapshot.omitted_classes]:
        messages.append(
            f"Left out of training, with too few patients: {format_truncated_list(omitted_classes)}. "
            "Slides with such a label are scored, and count as unlabelled."
        )
    if result.moved_slide_ids:
        slide_ids = format_truncated_list(result.moved_slide_ids)
        messages.append(f"Moved to the fold of another patient who has a copy of one of their files: {slide_ids}.")
    if run.snapshot.unscored:
        slide_ids = format_truncated_list(run.snapshot.unscored)
        messages.append(f"Left out for want of features: {slide_ids}. See rankmix status.")
    return [*messages, *format_no_call_slides(run_outputs.list_no_call_slides())]


def format_provisional_run(result: ProvisionalEmbeddingResult) -> list[str]:
    """Return a message on the provisional run that embedding paused for, and on any error in training it."""
    messages = []
    if result.run:
        messages.append(
            f"Run {result.run.id} was provisional, on {format_count(len(result.run.snapshot.cases), 'slide')}."
        )
    if result.error_message:
        messages.append(f"The provisional model is incomplete, and embedding went on: {result.error_message}")
    return messages


def format_ensemble_training(recipe: EnsembleRecipe, outcome: TrainingOutcome) -> list[str]:
    """Return the message for the `outcome` of training an ensemble with `recipe`."""
    match outcome:
        case TrainingOutcome.UP_TO_DATE:
            return ["The ensemble is up to date."]
        case TrainingOutcome.SHARD_FINISHED:
            return ["Trained this shard's members. Run it once without --shard to finish."]
        case TrainingOutcome.FINISHED:
            return [f"Finished an ensemble of {recipe.size} {recipe.members} members."]


def format_comparison_shard(run_count: int) -> list[str]:
    """Return the message for a shard of a comparison that trained `run_count` runs."""
    return [f"Trained {format_count(run_count, 'run')}. Compare once without --shard to finish."]
