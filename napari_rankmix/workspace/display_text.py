"""Display text for tiles, slides, reviews and runs. Session data is read through the reviewer's view."""

import re
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import PurePosixPath

from napari_rankmix.analysis.agreement import PairAgreement
from napari_rankmix.analysis.metrics import classify_difference
from napari_rankmix.domain.formatting import format_count, format_interval
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import GRADES, Review, ReviewKey
from napari_rankmix.domain.warnings import RunWarning
from napari_rankmix.messages.warnings import format_call, format_warning
from napari_rankmix.pipeline.calls import get_slide_call, list_run_warnings
from napari_rankmix.pipeline.ingest.intake_report import find_class_problems, summarize_cohort
from napari_rankmix.pipeline.ingest.validation import Intake, read_intake
from napari_rankmix.project.project import Project
from napari_rankmix.workspace.job_monitor import RunComparison
from napari_rankmix.workspace.session import Session
from napari_rankmix.workspace.thumbnails import TissueThumbnail
from napari_rankmix.workspace.window_messages import replace_command_hints

NO_CLASSES_MESSAGE = "There are no classes yet. Choose a target, or press Classes, above the slide list."
CLASS_PROBLEM_PREFIXES = ("Classes with", "Only one class", "Every site holds")
"""Mark the stored problems of `find_class_problems`, which are of the default target at the last intake."""
METRIC_PATTERN = re.compile(r"AUC|[Aa]ccuracy|[Ss]ensitivity|[Ss]pecificity|out.of.fold|never saw")
COHORT_COLUMNS = ("Slide", "Label", "Model", "Grade", "Seen")
AGREEMENT_ITEM_NAMES = {"tile": "tiles", "slide": "slide labels", "quality": "grades (weighted)"}
RUN_QUALIFIERS = {
    RunWarning.PROVISIONAL: "provisional",
    RunWarning.STALE: "stale",
    RunWarning.METRICS_WITHDRAWN: "stale",
}


def format_run_qualifier(session: Session) -> str:
    """Return " (stale)", " (provisional)" or both, to follow a word for the loaded run or its model; otherwise ""."""
    warnings = list_run_warnings(session.run_outputs)
    words = dict.fromkeys(word for warning, word in RUN_QUALIFIERS.items() if warning in warnings)
    return f" ({', '.join(words)})" if words else ""


def format_intake(intake: Intake, max_item_count: int = 8) -> str:
    """Return the intake report, with at most `max_item_count` items per problem."""
    lines = [*intake.summary, *(problem.line(max_item_count) for problem in intake.problems)]
    return replace_command_hints("\n".join(lines))


def format_current_intake(project: Project) -> str:
    """Return the summary of the cohort and target as they are now, and the last intake's remaining problems."""
    stored_intake = read_intake(project)
    calibrated_names = {PurePosixPath(slide.path).name for slide in project.slides.values() if slide.mpp}
    stored_problems = (
        problem
        for problem in (stored_intake.problems if stored_intake else ())
        if problem.what.partition(" has no pixel size")[0] not in calibrated_names
        and not problem.what.startswith(CLASS_PROBLEM_PREFIXES)
    )
    problems = tuple(dict.fromkeys([*find_class_problems(project), *stored_problems]))
    return format_intake(Intake(summary=tuple(summarize_cohort(project)), problems=problems))


def format_job_log(session: Session, log: str) -> str:
    """Return `log` for the window. While the loaded run's metrics are withdrawn, lines with a metric are omitted."""
    lines = replace_command_hints(log).splitlines()
    if session.run_outputs.are_metrics_withdrawn and any(map(METRIC_PATTERN.search, lines)):
        lines = [format_warning(RunWarning.METRICS_WITHDRAWN), *filterfalse(METRIC_PATTERN.search, lines)]
    return "\n".join(lines)


def format_tile_details(session: Session, box: Box) -> list[str]:
    """Return phrases on the score, votes and labels of the loaded slide's tile at `box`."""
    loaded_slide, classes = session.loaded_slide, session.run_outputs.classes
    if loaded_slide is None or loaded_slide.is_unrecorded_rescan:
        return []
    key = ReviewKey(loaded_slide.slide.slide_id, "tile", box)
    row = loaded_slide.find_row(box)
    outputs = loaded_slide.outputs
    phrases = []
    if row is not None:
        if outputs.scores is not None:
            column = int(outputs.scores[row].argmax())
            phrases.append(f"model's {classes.scored[column]} score {outputs.scores[row, column]:.2f}")
        if outputs.votes is not None:
            counts = outputs.votes.counts[row]
            phrases.append(f"{counts.max()} of {counts.sum()} vote {classes.names[counts.argmax()]}")
            if outputs.votes.out_of_distribution[row]:
                phrases.append("unlike training data")
    answers = session.view.review_index.get_answers(key)
    if len(set(answers.values())) > 1:
        return [*phrases, *(f"{name} says {label}" for name, label in answers.items())]
    return phrases + [f"labelled {label}" for label in [session.view.review_index.get_consensus(key)] if label]


def format_cohort_row(session: Session, slide_id: str) -> tuple[str, ...]:
    """Return the cells of `COHORT_COLUMNS`, for display."""
    review_index, slide = session.view.review_index, session.project.slides[slide_id]
    call = get_slide_call(session.run_outputs, slide_id, review_index)
    tile_count, sign_off = (
        len(review_index.get_tile_labels(slide_id)),
        review_index.get_consensus(ReviewKey(slide_id, "signoff")),
    )
    return (
        session.view.disclose_slide(slide_id),
        review_index.get_slide_label(slide),
        format_call(call) if call else "",
        GRADES.get(review_index.get_grade(slide), ""),
        "done" if sign_off else str(tile_count or ""),
    )


def list_call_details(session: Session, slide_id: str) -> list[str]:
    """Return sentences on the run's call for `slide_id`: its score and threshold, exclusion and slide warnings."""
    if (call := get_slide_call(session.run_outputs, slide_id, session.view.review_index)) is None:
        return []
    scored_classes, threshold = session.run_outputs.classes.scored, ""
    if call.threshold is not None and not call.is_no_call:
        threshold_class = scored_classes[0] if len(scored_classes) == 1 else call.predicted
        threshold = f" ({threshold_class} score {call.scores[threshold_class]:.2f}, threshold {call.threshold:.2f})"
    exclusion = [f"Left out of training: {call.excluded}."] if call.excluded else []
    return [
        f"Model{format_run_qualifier(session)}: {call.predicted}{threshold}.",
        *map(format_warning, call.slide_warnings),
        *exclusion,
    ]


def format_review_history(session: Session) -> list[str]:
    """Return one line per review of the first selected tile and of the loaded slide, newest first."""
    if session.loaded_slide is None:
        return []
    review_index, slide_id = session.view.review_index, session.loaded_slide.slide.slide_id
    keys = [
        *session.selection[:1],
        ReviewKey(slide_id, "slide"),
        ReviewKey(slide_id, "quality"),
        ReviewKey(slide_id, "signoff"),
    ]
    entries = sorted(
        ((event, key, label) for key in keys for event, label in review_index.get_history(key)),
        key=lambda entry: -entry[0].order,
    )
    lines = []
    for event, key, label in entries:
        flags = {
            "blinded": event.blinded,
            "adjudication": event.adjudicates,
            "undone": event.id in review_index.retracted_ids,
        }
        active_flags = [flag for flag, is_set in flags.items() if is_set]
        description = (
            label if key.kind == "signoff" else f"{key.kind} {GRADES.get(label) if key.kind == 'quality' else label}"
        )
        lines.append(
            f"{event.time[:16].replace('T', ' ')} UTC, {event.reviewer}: {', '.join([description, *active_flags])}"
        )
    return lines


def format_reviews(reviews: Sequence[Review]) -> str:
    """Return a phrase for the non-empty `reviews` of one event, such as "3 tiles as tumor"."""
    (key, label), count = reviews[0], len(reviews)
    if count > 1:
        return f"{count} tiles as {label}" if len({review.label for review in reviews}) == 1 else f"{count} reviews"
    phrases = {"tile": f"tile as {label}", "slide": f"slide as {label}", "quality": f"quality {GRADES.get(label)}"}
    return phrases.get(key.kind, label)


def format_pair_agreement(pair: PairAgreement) -> str:
    """Return a line with the kappa and the item count of two reviewers."""
    kappa = "undefined" if pair.kappa is None else f"{pair.kappa:.2f}"
    items = f"{pair.item_count} {AGREEMENT_ITEM_NAMES[pair.kind]}"
    return f"{pair.first_reviewer} and {pair.second_reviewer}: {kappa} on {items}"


def format_run_comparison(comparison: RunComparison) -> str:
    """Return one sentence per AUC difference, or the reason that there is none."""
    if numbers := comparison.get_run_numbers(RunWarning.METRICS_WITHDRAWN):
        return f"No figure is given: the metrics of {_format_runs(numbers)} are withdrawn, as a patient spans folds."
    if numbers := comparison.get_run_numbers(RunWarning.PROVISIONAL):
        return f"No figure is given for provisional {_format_runs(numbers)}."
    if comparison.auc_differences is None:
        return "These runs answer different questions, so they cannot be compared."
    sentences = [
        f"AUC on the {label_set}: {format_interval(difference, '+')}, {classify_difference(difference)}."
        for label_set, difference in comparison.auc_differences.items()
    ]
    if numbers := comparison.get_run_numbers(RunWarning.STALE):
        sentences.append(f"The cohort has changed since {_format_runs(numbers)}, which can also make a difference.")
    return " ".join(sentences)


def _format_runs(numbers: Sequence[int]) -> str:
    return " and ".join(f"run {number}" for number in numbers)


def format_explanation(label: str, has_salient_region: bool) -> str:
    """Return the caption of the Grad-CAM heatmap for a tile that the ensemble classified as `label`."""
    if has_salient_region:
        return f"Yellow is what most spoke for {label}."
    return f"No part stands out: it is {label} for lack of what marks the other classes."


def format_tissue_summary(thumbnail: TissueThumbnail) -> str:
    """Return the tile count of a slide, or the error that prevented its tissue detection."""
    if thumbnail.error_message is not None:
        return replace_command_hints(thumbnail.error_message)
    return "no tissue" if thumbnail.tile_count is None else format_count(thumbnail.tile_count, "tile")
