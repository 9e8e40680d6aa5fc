"""Import a table of reviews into the review log."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path

from napari_rankmix.analysis.review_index import ReviewIndex, normalize_reviewer
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import RankmixError, SlideError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.reviews import Review, ReviewEvent, ReviewKey
from napari_rankmix.formats.review_table import ReviewRow, open_review_table, parse_review_row
from napari_rankmix.formats.tables import Table
from napari_rankmix.pipeline.imports.current_scans import refresh_scans
from napari_rankmix.pipeline.imports.second_answers import find_second_answers
from napari_rankmix.pipeline.ingest.matching import NameIndex, add_suggestions
from napari_rankmix.project.project import Project
from napari_rankmix.slides.opening import open_source
from napari_rankmix.slides.source import MAX_SIDE_PX

DEFAULT_REVIEWER = "imported"


@dataclass(frozen=True)
class ReviewImport:
    """The result of `import_reviews`. Line numbers refer to the table."""

    imported_count: int
    existing_count: int
    """Rows whose answer was already the reviewer's current one."""
    outdated_lines: tuple[int, ...]
    """Rows that were skipped because the log holds the same answer, since corrected or undone."""
    repeated_lines: tuple[int, ...]
    """Rows that were skipped because a later row gives the same reviewer's different answer."""
    unmatched_names: tuple[str, ...]
    """Slide names that match no slide, each with any suggestion."""
    assumed_reviewer: str | None
    """The name under which rows without a reviewer were recorded, if the caller gave none."""
    conflicting_reviewer: str | None
    """The default name, if it was not used because those rows would have replaced its answers."""
    sheet_names: tuple[str, ...] = ()
    """The workbook's non-empty sheets, starting with the only one that was read."""


def import_reviews(project: Project, path: Path, reviewer: str | None = None, *, revert: bool = False) -> ReviewImport:
    """Append the new answers in the table at `path` to the log, for the project's target.

    An invalid row raises, and adds nothing.
    `reviewer` applies to rows that name none. Without it they get a generated name, such that they replace no answer.
    An answer that was corrected or undone since it was first recorded is skipped, unless `revert` is true.
    An unchanged answer is recorded again only where the worklist asked again; see `find_second_answers`.
    """
    table = open_review_table(path)
    rows, unmatched_names = _read_rows(project, table)
    _check_boxes(project, path, rows)
    rows, repeated_lines = _drop_repeated_rows(path, rows)
    review_log = refresh_scans(project).open_review_log()
    review_index = review_log.replay_events()
    second_answer_keys = find_second_answers(project, review_index, rows)
    assumed_reviewer = None
    if not (reviewer := (reviewer or "").strip()) and not all(row.reviewer for row in rows):
        # A table of nothing but answered tiles may be a second person's, unless it says that they were asked again.
        is_round = any(not review_index.get_answers(row.review.key) for row in rows)
        first_rows = [row for row in rows if not (row.review.key in second_answer_keys and (is_round or row.reason))]
        reviewer = assumed_reviewer = _choose_default_reviewer(review_index, first_rows)
    rows, repeated_default_lines = _drop_repeated_rows(
        path, [row._replace(reviewer=row.reviewer or reviewer) for row in rows]
    )

    new_rows, current_rows, outdated_lines = [], [], []
    for row in rows:
        if row.review.key in second_answer_keys and _is_current(review_index, row):
            new_rows.append(row)
        elif _is_current(review_index, row):
            current_rows.append(row)
        elif not revert and row.review.label in _get_past_labels(review_index, row):
            outdated_lines.append(row.line_number)
        else:
            new_rows.append(row)
    for event in _build_events(review_index, new_rows + _select_displaced_rows(current_rows, new_rows)):
        review_log.append_event(event)
    review_log.replay_non_tile_events()  # Updates the cached summary, so that the next `status` does not wait for it.
    return ReviewImport(
        imported_count=len(new_rows),
        existing_count=len(current_rows),
        outdated_lines=tuple(outdated_lines),
        repeated_lines=tuple(sorted(repeated_lines + repeated_default_lines)),
        unmatched_names=tuple(unmatched_names),
        assumed_reviewer=assumed_reviewer,
        conflicting_reviewer=None if assumed_reviewer in (None, DEFAULT_REVIEWER) else DEFAULT_REVIEWER,
        sheet_names=table.sheet_names,
    )


def _read_rows(project: Project, table: Table) -> tuple[list[ReviewRow], list[str]]:
    """Return the rows that have a label and a slide of the project, and the names that match no slide."""
    find_slide_ids = cache(NameIndex(project.slides).find_matches)
    rows = []
    names: dict[str, None] = {}
    for line_number, cells in table.iter_records():
        if len(slide_ids := find_slide_ids(cells["id"])) != 1:
            names[cells["id"] or f"line {line_number}"] = None
        elif cells["label"]:
            rows.append(parse_review_row(table, line_number, cells, slide_ids[0], project.target))
    unmatched_names = add_suggestions(list(names), project.slides)
    if unmatched_names and not rows:
        raise RankmixError(f"Not slides of the project: {format_truncated_list(unmatched_names)}. Correct those rows.")
    return rows, unmatched_names


def _check_boxes(project: Project, path: Path, rows: list[ReviewRow]) -> None:
    """Raise for a box that does not intersect its slide. A tile at the edge may extend beyond it."""
    get_size = cache(lambda slide_id: _read_slide_size(project, project.slides[slide_id]))
    for row in rows:
        slide_id, _, box = row.review.key
        if box is None:
            continue
        size = get_size(slide_id)
        width, height = size or (MAX_SIDE_PX, MAX_SIDE_PX)
        if not (0 < box.size <= MAX_SIDE_PX and -box.size < box.x < width and -box.size < box.y < height):
            extent = f" ({width} x {height} pixels)" if size else ""
            raise RankmixError(
                f"{path.name}, line {row.line_number}: x={box.x}, y={box.y}, size={box.size} is outside slide "
                f"{slide_id}{extent}. Give the top-left corner and a positive size in level-0 pixels."
            )


def _read_slide_size(project: Project, slide: Slide) -> tuple[int, int] | None:
    try:
        return open_source(project.get_slide_path(slide)).levels[1].size
    except SlideError:
        return None


def _drop_repeated_rows(path: Path, rows: list[ReviewRow]) -> tuple[list[ReviewRow], list[int]]:
    """Keep each reviewer's last row for each key. Also return the lines of dropped rows with another label."""
    latest_rows: dict[tuple[ReviewKey, str, bool], ReviewRow] = {}
    repeated_lines = []
    for row in rows:
        key = row.review.key, normalize_reviewer(row.reviewer), row.adjudicates
        if (earlier_row := latest_rows.pop(key, None)) and earlier_row.review != row.review:
            if not row.reviewer:
                raise RankmixError(
                    f"{path.name}, lines {earlier_row.line_number} and {row.line_number} answer the same "
                    f"{row.review.key.kind} item differently and name no reviewer. "
                    "Name each in a column called reviewer, or remove one row."
                )
            repeated_lines.append(earlier_row.line_number)
        latest_rows[key] = row
    return list(latest_rows.values()), repeated_lines


def _choose_default_reviewer(review_index: ReviewIndex, rows: list[ReviewRow]) -> str:
    """Return the first of "imported", "imported 2", ... none of whose answers the anonymous `rows` would replace."""
    anonymous_rows = [row for row in rows if not row.reviewer]
    named_reviewer_keys = {(normalize_reviewer(row.reviewer), row.review.key) for row in rows if row.reviewer}

    def replaces_answer(row: ReviewRow, name: str) -> bool:
        past_labels = _get_past_labels(review_index, row._replace(reviewer=name))
        return (name, row.review.key) in named_reviewer_keys or (
            bool(past_labels) and row.review.label not in past_labels
        )

    names = (DEFAULT_REVIEWER if number == 1 else f"{DEFAULT_REVIEWER} {number}" for number in count(1))
    return next(name for name in names if not any(replaces_answer(row, name) for row in anonymous_rows))


def _get_past_labels(review_index: ReviewIndex, row: ReviewRow) -> set[str]:
    """Return every label that the row's reviewer gave its key in the same role, retracted ones included."""
    key = normalize_reviewer(row.reviewer), row.adjudicates
    history = review_index.get_history(row.review.key)
    return {label for event, label in history if (normalize_reviewer(event.reviewer), event.adjudicates) == key}


def _is_current(review_index: ReviewIndex, row: ReviewRow) -> bool:
    key = review_index.get_reviewer_name(row.reviewer), row.review.label, row.adjudicates
    answers = review_index.get_standing_answers(row.review.key)
    return any((answer.reviewer, answer.label, answer.adjudicates) == key for answer in answers)


def _select_displaced_rows(current_rows: list[ReviewRow], new_rows: list[ReviewRow]) -> list[ReviewRow]:
    """Return the rows to record again because they must follow new ones: adjudications, and the answers after them."""
    overruled_keys = {row.review.key for row in new_rows if row.overruled and not row.adjudicates}
    adjudications = [row for row in current_rows if row.adjudicates and row.review.key in overruled_keys]
    adjudicated_keys = {row.review.key for row in new_rows + adjudications if row.adjudicates}
    return adjudications + [
        row for row in current_rows if row.review.key in adjudicated_keys and not row.adjudicates and not row.overruled
    ]


def _build_events(review_index: ReviewIndex, rows: list[ReviewRow]) -> list[ReviewEvent]:
    """Group `rows` by reviewer, in three phases: overruled answers, adjudications, and answers that follow them."""
    adjudication_counts: dict[ReviewKey, int] = defaultdict(int)
    adjudicated_keys = {row.review.key for row in rows if row.adjudicates}
    names: dict[str, str] = {}
    groups: dict[tuple[int, int, str], list[Review]] = defaultdict(list)
    for row in rows:
        key = row.review.key
        name = names.setdefault(normalize_reviewer(row.reviewer), review_index.get_reviewer_name(row.reviewer))
        if row.adjudicates:
            adjudication_counts[key] += 1  # Of several adjudications, the last row takes precedence.
            groups[1, adjudication_counts[key], name].append(row.review)
        else:
            phase = 2 if key in adjudicated_keys and not row.overruled else 0
            groups[phase, 0, name].append(row.review)
    return [
        ReviewEvent.create(order, name, tuple(reviews), adjudicates=phase == 1)
        for order, ((phase, _, name), reviews) in enumerate(sorted(groups.items()), review_index.next_order)
    ]
