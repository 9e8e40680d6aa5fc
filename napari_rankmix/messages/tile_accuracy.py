"""Text for an ensemble's tile accuracy."""

from collections.abc import Mapping

import numpy as np

from napari_rankmix.analysis.abstention import MIN_TILES_PER_CLASS, TileVoteResults
from napari_rankmix.domain.formatting import format_count, format_truncated_list
from napari_rankmix.pipeline.models.ensemble_evaluation import TileAccuracy
from napari_rankmix.project.runs import Ensemble

SOURCES = "random controls, outlines and fully labelled slides"
HINT = "Answer the worklist's random controls, or import annotations."


def format_ensemble_summary(ensemble: Ensemble, results: Mapping[str, TileAccuracy]) -> list[str]:
    """Return the lines that follow training, for `results` from `evaluate_tile_accuracy`."""
    lines = [] if results else [f"No tile has been labelled, so accuracy is unknown. {HINT}"]
    for split, result in results.items():
        lines.append(_format_accuracy(split, result))
        if result.curve:
            lines.append(_format_abstention(ensemble, result))
    if out_of_distribution_ids := ensemble.result.list_out_of_distribution_slides():
        lines.append(
            f"Unlike the training data: {format_truncated_list(out_of_distribution_ids)}. Trust their votes less."
        )
    return lines


def format_curve_caption(results: Mapping[str, TileAccuracy]) -> str:
    """Return the window's caption for the curve of the first split in `results`."""
    if not results:
        return "Accuracy is unknown. Answer the worklist's random controls to measure it."
    split, result = next(iter(results.items()))
    if result.curve:
        return f"On {format_count(result.tile_count, 'tile')} from {SOURCES}, {split}.{_format_rare_classes(result)}"
    return (
        f"Too few random controls to measure accuracy: {_format_class_counts(result.class_counts)}. "
        f"It takes {MIN_TILES_PER_CLASS} of each class."
    )


def _format_accuracy(split: str, result: TileAccuracy) -> str:
    unused_note = (
        f" Not counted, since the model may have prompted them: {format_count(result.unused_count, 'reviewed tile')}."
        if result.unused_count
        else ""
    )
    if not result.curve:
        return (
            f"Tile accuracy is unknown ({split}): {SOURCES} give too few tiles, "
            f"{_format_class_counts(result.class_counts)}, and it takes {MIN_TILES_PER_CLASS} of each class."
            f"{unused_note} {HINT}"
        )
    return (
        f"Balanced accuracy {result.accuracy:.3f} on {format_count(result.tile_count, 'labelled tile')}, {split}. "
        f"They are {_format_class_counts(result.class_counts)}, on {format_count(result.slide_count, 'slide')}, "
        f"from {SOURCES}.{_format_rare_classes(result)}{unused_note}"
    )


def _format_abstention(ensemble: Ensemble, result: TileAccuracy) -> str:
    ensemble_result, class_names = ensemble.result, ensemble.snapshot.classes.names
    thresholds = {fold: ensemble_result.get_threshold(fold) for fold in result.votes_by_fold}
    votes = TileVoteResults.concatenate(result.votes_by_fold.values())
    is_retained = np.concatenate(
        [fold_votes.agreement >= thresholds[fold] for fold, fold_votes in result.votes_by_fold.items()]
    )
    coverage = {class_names.index(name): 0.0 for name in result.curve[0].class_coverage}
    for class_index in coverage:
        coverage[class_index] = float(is_retained[votes.true_labels == class_index].mean())
    accuracy = votes.select_rows(is_retained & np.isin(votes.true_labels, list(coverage))).compute_accuracy()
    threshold_text = " or ".join(map(str, sorted(set(thresholds.values()))))
    fallback_note = "" if all(ensemble_result.thresholds.values()) else " (unanimity where too few labels reach it)"
    accuracy_text = f"{accuracy:.3f}" if all(coverage.values()) else "undefined"
    coverage_text = ", ".join(
        f"{fraction:.0%} of {class_names[class_index]}" for class_index, fraction in coverage.items()
    )
    return (
        f"For a target of {ensemble_result.recipe.target_accuracy:.0%}, "
        f"the folds ask for {threshold_text} votes{fallback_note}: accuracy {accuracy_text}, keeping {coverage_text}."
    )


def _format_class_counts(class_counts: Mapping[str, int]) -> str:
    return " and ".join(f"{count:,} {name}" for name, count in class_counts.items())


def _format_rare_classes(result: TileAccuracy) -> str:
    rare_names = [name for name, count in result.class_counts.items() if count < MIN_TILES_PER_CLASS]
    return (
        f" Left out, with under {MIN_TILES_PER_CLASS} tiles: {format_truncated_list(rare_names)}." if rare_names else ""
    )
