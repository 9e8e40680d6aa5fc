"""Tell the answers to tiles that the worklist asked again from a table that is merely imported again."""

from collections.abc import Sequence
from functools import cache

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.analysis.worklist import REASON_CONTRADICTED
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.formats.review_table import ReviewRow
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.slide_items import find_contradicted_boxes
from napari_rankmix.project.project import Project


def find_second_answers(project: Project, review_index: ReviewIndex, rows: Sequence[ReviewRow]) -> set[ReviewKey]:
    """Return the answered tiles that the worklist lists as contradicted, and that `rows` answer for that reason.

    A row does so if its `reason` says so. Otherwise all do if the table repeats no other answered tile, which an
    earlier table or an export of the reviews would. Tiles on which reviewers disagree are ignored.
    """
    answered_rows = [
        row for row in rows if row.review.key.box and len(set(review_index.get_answers(row.review.key).values())) == 1
    ]
    if not answered_rows or project.runs.get_current_run() is None:
        return set()
    run_outputs = RunOutputs.load(project)

    @cache
    def get_boxes(slide_id: str) -> set[Box]:
        return find_contradicted_boxes(run_outputs, review_index, slide_id)

    def is_asked_again(row: ReviewRow) -> bool:
        return row.review.key.box in get_boxes(row.review.key.slide_id)

    if any(row.reason for row in answered_rows):
        return {row.review.key for row in answered_rows if row.reason == REASON_CONTRADICTED and is_asked_again(row)}
    return {row.review.key for row in answered_rows} if all(map(is_asked_again, answered_rows)) else set()
