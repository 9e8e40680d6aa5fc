"""Messages about the results of `qc`."""

from napari_rankmix.domain.errors import format_error
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.pipeline.extraction.qc import QualityResult


def format_quality_result(result: QualityResult) -> list[str]:
    """Return a message for each slide that could not be measured, the suggested grades, and the table's path."""
    messages = [format_error(error) for error in result.errors.values()]
    grade_counts = (f"{sum(row.suggested_grade == grade for row in result.rows)} of grade {grade}" for grade in "123")
    messages.append(f"Suggested: {', '.join(grade_counts)}.")
    if poor_rows := [row for row in result.rows if row.suggested_grade == "3"]:
        poor_rows.sort(key=lambda row: row.usable_fraction)
        messages.append(f"Poorest: {format_truncated_list([row.slide.slide_id for row in poor_rows])}.")
    return [*messages, f"Wrote {result.path}. Nothing was excluded."]
