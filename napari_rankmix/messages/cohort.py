"""Format the results of cohort updates as lines of text."""

from typing import TYPE_CHECKING

from napari_rankmix.domain.formatting import format_count, format_truncated_list
from napari_rankmix.domain.targets import Target

if TYPE_CHECKING:  # A run-time import would load the slide readers at every command's startup.
    from napari_rankmix.pipeline.ingest.cohort_updates import RelinkResult, TissueRuleChange
    from napari_rankmix.pipeline.ingest.withdrawal import WithdrawalResult


def format_relink_result(result: RelinkResult) -> list[str]:
    """Return the lines that `relink` prints. The last one gives the total."""
    lines = []
    if result.missing_ids:
        lines.append(f"Not found there, or another file: {format_truncated_list(result.missing_ids)}.")
    return [*lines, f"Relinked {format_count(result.relinked_count, 'slide')}."]


def format_tissue_rule_change(result: TissueRuleChange) -> list[str]:
    """Return the confirmation that a slide's tissue rule was changed."""
    return [f"{result.slide_id} will be tiled again at the next embedding or retraining."]


def format_withdrawal_result(result: WithdrawalResult) -> list[str]:
    """Return the lines that `withdraw` prints."""
    verb = "Reinstated" if result.is_reinstatement else "Withdrew"
    lines = [f"{verb} patient {patient_id}, who has no slide yet." for patient_id in result.slideless_patient_ids]
    if not result.slide_ids:
        return lines or [
            f"Nothing changed: those slides are {'not' if result.is_reinstatement else 'already'} withdrawn."
        ]
    lines += [
        f"{verb} {format_count(len(result.slide_ids), 'slide')}: {format_truncated_list(result.slide_ids, 20)}.",
        f"The project now has {format_count(result.remaining_count, 'slide')}.",
    ]
    if not result.is_reinstatement:
        lines.append("Their reviews are kept, unused. Models that were trained on them stay until you train again.")
    return lines


def format_target(target: Target) -> str:
    """Return one line with a target's name, column, classes and settings."""
    source = "slide grades" if target.is_quality else f"column {target.column}" if target.column else "reviews only"
    classes = (f"{name} (negative)" if name == target.negative else name for name in target.classes)
    descriptions = {
        "classes": classes,
        "too rare to train on": target.rare_classes,
        "tile classes": target.tile_classes,
        "mapped": (f"{value}={name}" for value, name in target.value_map.items()),
    }
    parts = (f"{title} {text}" for title, names in descriptions.items() if (text := format_truncated_list(names, 12)))
    return f"{target.name}: {'; '.join([f'{target.kind}, from {source}', *parts])}."
