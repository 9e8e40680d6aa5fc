"""The text of `rankmix status`."""

from collections.abc import Mapping
from typing import Any

from napari_rankmix.domain.formatting import format_count, format_interval, format_truncated_list
from napari_rankmix.domain.targets import LABEL_TARGET, QUALITY_TARGET
from napari_rankmix.domain.warnings import RunWarning
from napari_rankmix.messages.models import format_no_call_slides
from napari_rankmix.messages.warnings import format_stale_reasons, format_staleness, format_warning


def format_project_status(status: Mapping[str, Any]) -> list[str]:
    """Return the messages for `status`, which is the result of `api.status`."""
    messages = _format_cohort(status)
    if status["encoder"]:
        messages.append(f"{status['embedded']} have features from {status['encoder']}, in {status['tiles']:,} tiles.")
    messages += status["problems"].values()
    messages += _format_reviews(status)
    messages.append(_format_current_run(status))
    messages += [
        f"AUC {format_interval(metrics['auc'])}, {split_name}." for split_name, metrics in status["metrics"].items()
    ]
    messages += format_no_call_slides(status["no_call"])
    messages += _format_warnings(status)
    messages += [
        _format_other_target(name, summary)
        for name, summary in status["targets"].items()
        if name != status["target"] and (summary["run"] or name != QUALITY_TARGET)
    ]
    messages += [f"Job {job['id']} ({job['title']}) is {job['state']}: {job['share']:.0%}." for job in status["jobs"]]
    return messages


def _format_cohort(status: Mapping[str, Any]) -> list[str]:
    class_counts = ", ".join(f"{name} {count}" for name, count in status["classes"].items()) or "no labels"
    slides = format_count(status["slides"], "synthetic slide" if status["synthetic"] else "slide")
    target_clause = "" if status["target"] == LABEL_TARGET else f", target {status['target']}"
    messages = [f"{slides} of {format_count(status['patients'], 'patient')}{target_clause}: {class_counts}."]
    if status["rare_classes"]:
        messages.append(f"Too rare to train on: {_format_counts(status['rare_classes'], 'slide')}.")
    if withdrawn_ids := status["withdrawn"]:
        messages.append(
            f"Withdrawn: {format_count(len(withdrawn_ids), 'slide')} ({format_truncated_list(withdrawn_ids)})."
        )
    return messages


def _format_reviews(status: Mapping[str, Any]) -> list[str]:
    messages = [f"{format_count(status['reviews'], 'review')} by {format_count(len(status['reviewers']), 'reader')}."]
    if status["rescanned_reviews"]:
        messages.append(
            f"Kept but not applied, since they were made on another scan: "
            f"{_format_counts(status['rescanned_reviews'], 'review')}."
        )
    unmatched_labels = [
        *(f"{label!r} ({format_count(count, 'review')})" for label, count in status["unmatched_review_labels"].items()),
        *(f"{label!r} (outlines)" for label in status["unmatched_outline_labels"]),
    ]
    if unmatched_labels:
        messages.append(
            f"Not trained on, since they name no current class: {format_truncated_list(unmatched_labels)}. "
            f"To apply them, run rankmix target PROJECT {status['target']} --map NAME=CLASS."
        )
    return messages + [f"A damaged line was passed over: {location}." for location in status["damaged_lines"]]


def _format_counts(counts: Mapping[str, int], noun: str) -> str:
    return format_truncated_list([f"{name} ({format_count(count, noun)})" for name, count in counts.items()])


def _format_warnings(run_summary: Mapping[str, Any]) -> list[str]:
    return [
        format_staleness(run_summary["stale"]) if warning == RunWarning.STALE else format_warning(RunWarning(warning))
        for warning in run_summary["warnings"]
    ]


def _format_other_target(name: str, run_summary: Mapping[str, Any]) -> str:
    """Abbreviate the warnings, whose full sentences would seem to repeat those on the current target's run."""
    if not run_summary["run"]:
        return f"Target {name}: no run yet."
    phrases = [
        f"stale: {format_stale_reasons(run_summary['stale'])}" if warning == RunWarning.STALE else warning
        for warning in run_summary["warnings"]
    ]
    return f"Target {name}: {'; '.join([f'run {run_summary["run"]}', *phrases])}."


def _format_current_run(status: Mapping[str, Any]) -> str:
    """Describe the current run or, if there is none, name the next command."""
    if not status["run"]:
        if not status["embedded"]:
            return "Next: rankmix embed."
        if not status["classes"]:
            return "Next: choose what to predict with rankmix target, or give a column as --target."
        return f"Next: rankmix train{'' if status['target'] == LABEL_TARGET else f' --target {status["target"]}'}."
    ensemble_clause = "with an ensemble" if status["ensemble"] else "without an ensemble"
    unseen_count = status["unseen_reviews"]
    review_clause = f"has not seen {unseen_count:,} of them" if unseen_count else "has none to catch up on"
    return f"Run {status['run']}, {ensemble_clause}, {review_clause}."
