"""Format the results of imports as lines of text."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from napari_rankmix.domain.formatting import format_count, format_truncated_list

if TYPE_CHECKING:  # Importing these at run time would slow every command's start.
    from napari_rankmix.pipeline.imports.annotations import AnnotationImport
    from napari_rankmix.pipeline.imports.histoqc import HistoqcImport
    from napari_rankmix.pipeline.imports.reviews import ReviewImport


def format_review_import(result: ReviewImport) -> list[str]:
    """Return the lines that `import reviews` prints. The last one gives the totals."""
    lines = []
    if len(result.sheet_names) > 1:
        other_names = format_truncated_list(result.sheet_names[1:])
        lines.append(
            f"Only the sheet {result.sheet_names[0]} was read, and not: {other_names}. "
            "To import another, save it as a file of its own."
        )
    if result.unmatched_names:
        lines.append(f"Not slides of the project: {format_truncated_list(result.unmatched_names)}. Correct those rows.")
    if result.repeated_lines:
        lines.append(
            f"Skipped line {format_truncated_list(map(str, result.repeated_lines))}: a later row gives the same "
            "reviewer's different answer. If they are different people, name each in a column called reviewer."
        )
    if result.outdated_lines:
        lines.append(
            f"Skipped line {format_truncated_list(map(str, result.outdated_lines))}: those answers were corrected "
            "or undone after they were first recorded, and the corrections stand. To return to them, give --revert."
        )
    if result.assumed_reviewer and result.conflicting_reviewer:
        lines.append(
            f"Rows without a reviewer differ from answers of {result.conflicting_reviewer!r}, so both are kept and "
            f"these count as reviewer {result.assumed_reviewer!r}. Name reviewers with --reviewer or in a column."
        )
    elif result.assumed_reviewer and result.existing_count:
        lines.append(
            f"Rows without a reviewer count as reviewer {result.assumed_reviewer!r}. "
            "If they are another person's, import them with --reviewer."
        )
    existing_clause = f"; {result.existing_count:,} were there already" if result.existing_count else ""
    return [*lines, f"Imported {format_count(result.imported_count, 'review')}{existing_clause}."]


def format_annotation_import(result: AnnotationImport) -> list[str]:
    """Return the lines that `import annotations` prints. The last one gives the totals."""
    return _format_annotations(
        result,
        unmapped_hint=" Say what they are with --map NAME=CLASS, or NAME=ignore.",
        kept_hint=" To remove them, give --replace.",
    )


def format_annotation_summary(result: AnnotationImport) -> list[str]:
    """Return the lines that the window shows after an import of annotations. They name no command-line option."""
    return _format_annotations(result, unmapped_hint="", kept_hint="")


def _format_annotations(result: AnnotationImport, *, unmapped_hint: str, kept_hint: str) -> list[str]:
    lines = list(result.errors)
    if result.unmapped_names:
        lines.append(f"Outlines named {format_truncated_list(result.unmapped_names)} were left out.{unmapped_hint}")
    if result.replaced_labels:
        lines.append(f"Replaced the earlier outlines of {_format_labels_by_slide(result.replaced_labels)}.")
    if result.kept_labels:
        lines.append(f"Kept the earlier outlines of {_format_labels_by_slide(result.kept_labels)}.{kept_hint}")
    outside = result.outside
    if result.still_negative_ids:
        outside += f", but stays negative on {format_truncated_list(result.still_negative_ids)}"
    totals = f"{format_count(result.outline_count, 'outline')} on {format_count(result.slide_count, 'slide')}"
    return [*lines, f"Imported {totals}; tissue outside them is {outside}."]


def _format_labels_by_slide(labels_by_slide: Mapping[str, tuple[str, ...]]) -> str:
    return format_truncated_list(
        f"{slide_id} ({format_truncated_list(labels)})" for slide_id, labels in labels_by_slide.items()
    )


def format_histoqc_import(result: HistoqcImport) -> list[str]:
    """Return the lines that `import histoqc` prints. The last one gives the totals."""
    lines = (
        [f"Not slides of the project: {format_truncated_list(result.unmatched_names)}."]
        if result.unmatched_names
        else []
    )
    slide_total = format_count(result.slide_count, "slide")
    return [*lines, f"Imported HistoQC's measures of {slide_total}. rankmix qc lists them beside its own."]
