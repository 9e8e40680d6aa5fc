"""Messages for the warnings on runs and slides. They name no command, so the window can show them."""

from collections.abc import Mapping, Sequence

from napari_rankmix.domain.formatting import format_count, format_truncated_list
from napari_rankmix.domain.results import NO_CALL
from napari_rankmix.domain.warnings import RunWarning, SlideWarning, StaleReason
from napari_rankmix.pipeline.calls import SlideCall, list_run_warnings
from napari_rankmix.pipeline.run_outputs import RunOutputs

_WARNING_MESSAGES: dict[RunWarning | SlideWarning, str] = {
    RunWarning.METRICS_WITHDRAWN: (
        "The run's metrics are withdrawn: slides that it took for different patients are one patient's, so its models "
        "scored patients that they had trained on. Train again."
    ),
    RunWarning.STALE: "The run is stale: the cohort has changed since. Train again to update it.",
    RunWarning.PROVISIONAL: (
        "The model is provisional: it was trained on the first slides to be embedded. Use it to start reviewing, and "
        "do not report its results."
    ),
    RunWarning.IMPORTED: "The model was trained in another project.",
    RunWarning.TRAINING_OVERLAP: (
        "Some of these patients were in the model's training cohort. They are scored by the fold that left them out, "
        "and do not count as a test."
    ),
    RunWarning.TRANSDUCTIVE: (
        "The encoder was trained on this cohort's slides, held-out ones included, so results may be optimistic."
    ),
    RunWarning.EARLIER_RELEASE: (
        "The model was trained by an earlier release. Train again for the current calibration and slide checks."
    ),
    SlideWarning.OUT_OF_DISTRIBUTION: (
        "The slide is unlike the training slides (another tissue, stain or scanner, or no tissue), so its scores do "
        "not support a diagnosis."
    ),
    SlideWarning.NOT_CHECKED: "The model cannot tell whether this slide is like its training slides.",
    SlideWarning.TRAINING_PATIENT: (
        "The patient was in the model's training cohort, so the slide is scored by the fold that left them out."
    ),
    SlideWarning.FEATURES_CHANGED: "The slide's tiles have changed since it was scored. Train again to update it.",
    SlideWarning.LABEL_CONFLICT: "A reviewed tile contradicts the slide's label, so the label was not trained on.",
}


def format_warning(warning: RunWarning | SlideWarning) -> str:
    """Return `warning` as one or two sentences."""
    return _WARNING_MESSAGES[warning]


def format_run_warnings(run_outputs: RunOutputs) -> list[str]:
    """Return a message for each warning on the run, with the reasons why it is stale. No slide is named."""
    changes = run_outputs.staleness.changes
    return [
        format_staleness(changes) if warning is RunWarning.STALE else format_warning(warning)
        for warning in list_run_warnings(run_outputs)
    ]


def format_staleness(changes: Mapping[StaleReason, Sequence[str]] | Mapping[str, Sequence[str]]) -> str:
    """Return the message for `RunWarning.STALE`, with the reasons and counts in `changes` from `Staleness`."""
    return f"The run is stale: {format_stale_reasons(changes)}. Train again to update it."


def format_stale_reasons(changes: Mapping[StaleReason, Sequence[str]] | Mapping[str, Sequence[str]]) -> str:
    """Return the reasons in `changes` as a phrase, such as "labels changed (2 slides)"."""
    descriptions = []
    for reason, names in changes.items():
        detail = format_truncated_list(names) if reason == StaleReason.CLASSES else format_count(len(names), "slide")
        descriptions.append(f"{reason} ({detail})")
    return ", ".join(descriptions)


def format_call(call: SlideCall) -> str:
    """Return the predicted class with its score, as in "tumor 0.93", or "no call"."""
    return NO_CALL if call.is_no_call else f"{call.predicted} {call.scores[call.predicted]:.2f}"
