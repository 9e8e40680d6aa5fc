"""Export of the review log as CSV files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from napari_rankmix.analysis.review_index import ReviewIndex, StandingAnswer
from napari_rankmix.formats.csv_output import write_table
from napari_rankmix.pipeline.exports.selection import SlideSelection
from napari_rankmix.pipeline.exports.tables import LOCATION_COLUMNS, get_location_cells
from napari_rankmix.project.project import Project


def write_review_table(path: Path, target_name: str, review_index: ReviewIndex, selection: SlideSelection) -> None:
    """Write each reviewer's latest independent answer and each item's last adjudication.

    Rows with `adjudicates` False give the reviewers' kappa, and rows with `overruled` False give the consensus.
    """
    keys = [key for key in review_index.list_keys() if key.kind != "signoff" and selection.includes(key.slide_id)]
    rows = (
        [*get_location_cells(key), answer.label, answer.reviewer, key.kind, answer.adjudicates, answer.overruled]
        for key in sorted(keys, key=lambda key: (key.slide_id, key.kind, key.box or ()))
        for answer in sorted(review_index.get_standing_answers(key), key=_get_answer_sort_key)
    )
    header = [*LOCATION_COLUMNS, "label", "reviewer", "kind", "adjudicates", "overruled", "target"]
    write_table(path, header, ([*row, target_name] for row in rows))


def write_audit_table(path: Path, project: Project, selection: SlideSelection) -> None:
    """Write the target's review events in log order, including undone ones, retractions and those on earlier scans."""
    flag_columns = ["run", "blinded", "adjudicates", "retracted", "retracts", "earlier_scan"]
    header = ["gesture", "order", "time", "reviewer", *LOCATION_COLUMNS, "label", "kind", *flag_columns]
    write_table(path, header, _generate_audit_rows(project, selection))


def _get_answer_sort_key(answer: StandingAnswer) -> tuple[bool, bool, str]:
    """Sort overruled answers first, then the adjudication, then the other answers, each by reviewer."""
    return not answer.overruled, not answer.adjudicates, answer.reviewer


def _generate_audit_rows(project: Project, selection: SlideSelection) -> Iterator[list[Any]]:
    review_index = ReviewIndex(project.open_review_log().read_new_events(all_scans=True))
    for event in review_index.list_events():
        prefix = [event.id, event.order, event.time, event.reviewer]
        flags = [event.run, event.blinded, event.adjudicates, event.id in review_index.retracted_ids, event.retracts]
        for key, label in event.reviews:
            if selection.includes(key.slide_id):
                is_earlier_scan = not project.review_scope.is_applied(event, key.slide_id)
                yield [*prefix, *get_location_cells(key), label, key.kind, *flags, is_earlier_scan]
        if event.retracts and not event.reviews:
            # A retracted event of another target or of withdrawn slides is indexed without reviews.
            is_indexed = event.retracts in review_index.events_by_id
            slide_ids = {key.slide_id for key in review_index.get_affected_keys([event])} if is_indexed else {""}
            if any(map(selection.includes, slide_ids)):
                yield [*prefix, *[""] * 5, "retraction", *flags, ""]
