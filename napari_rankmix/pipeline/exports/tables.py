"""CSV export of slides, labels, tiles and the worklist. `path` is a temporary path from `output.write_output_file`."""

from collections.abc import Iterable
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.analysis.worklist import WorklistItem
from napari_rankmix.domain.cohort import TEST_FOLD, Slide
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.reviews import UNUSABLE, ReviewKey, decode_tile_label
from napari_rankmix.domain.table_join import MAPPED_TARGET_COLUMN
from napari_rankmix.domain.targets import LABEL_TARGET, QUALITY_TARGET, Target
from napari_rankmix.formats.csv_output import escape_formula, write_escaped_table, write_table
from napari_rankmix.pipeline.calls import CALL_COLUMNS, get_slide_call
from napari_rankmix.pipeline.exports.run_marks import get_run_mark
from napari_rankmix.pipeline.exports.selection import SlideSelection
from napari_rankmix.pipeline.reviewed_map import ReviewedMap, compute_reviewed_map, list_other_classes
from napari_rankmix.pipeline.run_outputs import RunOutputs, SlideOutputs
from napari_rankmix.pipeline.training_labels import get_training_label

LOCATION_COLUMNS = ("slide_id", "x", "y", "size")
NOT_SCORED = "not scored"
"""The `excluded` cell of a slide that had no features, or was not in the cohort, when the run was trained."""


def write_slide_table(
    path: Path, run_outputs: RunOutputs, review_index: ReviewIndex, selection: SlideSelection
) -> None:
    """Write a row for each slide, with its current label."""
    header = ["slide_id", "patient_id", "label", "fold", *list_score_columns(run_outputs)]
    header += ["original_label", "site", "quality"]
    header += ["unusual_share"] if run_outputs.ensemble else []
    header += [*CALL_COLUMNS, *list_threshold_columns(run_outputs)] if run_outputs.run else []
    rows = (build_slide_row(run_outputs, review_index, slide) for slide in selection.slides.values())
    write_table(path, header, ([row.get(column, "") for column in header] for row in rows))


def list_score_columns(run_outputs: RunOutputs) -> list[str]:
    """Return `predicted` and a score column for each of the run's classes; none without a run."""
    return ["predicted", *(f"score_{name}" for name in run_outputs.classes.negative_last)] if run_outputs.run else []


def list_threshold_columns(run_outputs: RunOutputs) -> list[str]:
    """Return a threshold column for each of the run's classes; none if a single threshold decides."""
    return [f"threshold_{name}" for name in run_outputs.classes.negative_last if len(run_outputs.classes.scored) > 1]


def write_label_table(path: Path, target: Target, review_index: ReviewIndex, selection: SlideSelection) -> None:
    """Write the labels of `target` with the reviewers' corrections, in a form that `init` reads.

    The label columns are named after the target's column, so that `init` corrects that target and no other.
    """
    column = LABEL_TARGET if target.name == LABEL_TARGET else target.column or target.name
    header = ["slide_id", "patient_id", column, "site", "quality", "mpp", "split"]
    header = list(dict.fromkeys([*header, f"original_{column}", "original_quality"]))
    header += [MAPPED_TARGET_COLUMN] if target.value_map else []

    def build_row(slide: Slide) -> list[Any]:
        row = {
            "slide_id": slide.slide_id,
            "patient_id": slide.patient_id,
            "site": slide.site,
            "quality": review_index.get_grade(slide),
            "mpp": slide.mpp,
            "split": "test" if slide.fold == TEST_FOLD else "train",
            "original_quality": slide.original_quality,
            MAPPED_TARGET_COLUMN: target.name,
        }
        if not target.is_quality:
            row |= {column: review_index.get_slide_label(slide), f"original_{column}": slide.original_label}
        return [row[name] for name in header]

    write_table(path, header, map(build_row, selection.slides.values()))


def write_tile_table(path: Path, run_outputs: RunOutputs, review_index: ReviewIndex, selection: SlideSelection) -> None:
    """Write a row for each tile, in bag order, with its corner in OpenSlide's level-0 pixels."""
    run_outputs.project.require_bag_store(run_outputs.bag_store.key if run_outputs.bag_store else None)
    header = [*LOCATION_COLUMNS, *(f"score_{name}" for name in run_outputs.classes.scored if run_outputs.run)]
    if run_outputs.ensemble:
        header += ["ensemble_label", "agreement", "abstained", "unusual"]
    reviewed_header = ["review_label", *(f"reviewed_{name}" for name in run_outputs.classes.scored if run_outputs.run)]
    extra_cells = _get_mark_cells(run_outputs)

    def generate_rows(slide_id: str) -> Iterable[Iterable[Any]]:
        reviewed_map = compute_reviewed_map(run_outputs, review_index, slide_id)
        if not (model_columns := _list_model_columns(run_outputs, slide_id, reviewed_map.inputs.outputs)):
            return ()
        return zip(
            *_pad_columns(model_columns, len(header)),
            *_pad_columns(_list_reviewed_columns(run_outputs, reviewed_map), len(reviewed_header)),
            *map(repeat, extra_cells.values()),
            strict=False,
        )

    rows = chain.from_iterable(map(generate_rows, selection.slides))
    write_escaped_table(path, [*header, *reviewed_header, *extra_cells], rows)


def write_worklist_table(path: Path, run_outputs: RunOutputs, items: Iterable[WorklistItem]) -> None:
    """Write the worklist's `items`, in their order."""
    extra_cells = _get_mark_cells(run_outputs)
    rows = ([*get_location_cells(item.key), item.reason, item.key.kind, *extra_cells.values()] for item in items)
    write_table(path, [*LOCATION_COLUMNS, "reason", "kind", *extra_cells], rows)


def get_location_cells(key: ReviewKey) -> list[Any]:
    """Return the cells of `LOCATION_COLUMNS`. Only a tile has a box."""
    return [key.slide_id, *(key.box or ("", "", ""))]


def get_current_label(run_outputs: RunOutputs, review_index: ReviewIndex, slide: Slide) -> str:
    """Return the label of `slide` after reviews. For the quality target it is the class of the slide's grade."""
    if not run_outputs.project.target.is_quality:
        return review_index.get_slide_label(slide)
    recipe = run_outputs.run.recipe if run_outputs.run else TrainRecipe(target=QUALITY_TARGET)
    return get_training_label(slide, review_index, run_outputs.project.target, recipe, run_outputs.classes)


def build_slide_row(run_outputs: RunOutputs, review_index: ReviewIndex, slide: Slide) -> dict[str, Any]:
    """Return the cells of `slide` by column. The columns of its call are absent if the run did not score it."""
    run_record, grade = run_outputs.records.get(slide.slide_id), review_index.get_grade(slide)
    fold = run_record.fold if run_record else slide.fold
    row: dict[str, Any] = {
        "slide_id": slide.slide_id,
        "patient_id": slide.patient_id,
        "label": get_current_label(run_outputs, review_index, slide),
        "fold": "test" if fold == TEST_FOLD else fold,
        "original_label": slide.original_label,
        "site": slide.site,
        "quality": grade,
        "excluded": UNUSABLE if grade == UNUSABLE else NOT_SCORED,
    }
    if run_outputs.ensemble and run_record:
        row["unusual_share"] = run_outputs.ensemble.result.unusual_share.get(slide.slide_id, "")
    if call := get_slide_call(run_outputs, slide.slide_id, review_index):
        row |= {"predicted": call.predicted} | dict(zip(CALL_COLUMNS, call.get_column_values(), strict=True))
        row |= {f"score_{name}": score for name, score in call.scores.items()}
        thresholds = run_outputs.predictions[slide.slide_id].thresholds
        row |= {f"threshold_{name}": threshold for name, threshold in thresholds.items()}
    return row


def _get_mark_cells(run_outputs: RunOutputs) -> dict[str, str]:
    """An up-to-date run gets no column, which would be empty in millions of rows."""
    return {"warnings": mark} if (mark := get_run_mark(run_outputs)) else {}


def _pad_columns(columns: list[Iterable[Any]], column_count: int) -> list[Iterable[Any]]:
    return [*columns, *[repeat("")] * (column_count - len(columns))]


def _list_reviewed_columns(run_outputs: RunOutputs, reviewed_map: ReviewedMap) -> list[Iterable[Any]]:
    reviews = reviewed_map.tile_labels.select_entries(reviewed_map.tile_labels.is_reviewed)
    labels = np.full(len(reviewed_map.is_final), "", object)
    for code in np.unique(reviews.codes).tolist():
        label = decode_tile_label(code, run_outputs.classes, list_other_classes(run_outputs))
        labels[reviews.rows[reviews.codes == code]] = escape_formula(label or "")
    scores = reviewed_map.scores
    return [labels, *(() if scores is None else scores.T.astype(float).round(7).tolist())]


def _list_model_columns(run_outputs: RunOutputs, slide_id: str, outputs: SlideOutputs) -> list[Iterable[Any]]:
    if outputs.tiles is None and outputs.scores is None:
        return []
    columns: list[Iterable[Any]] = [repeat(escape_formula(slide_id))]
    columns += [*outputs.tiles.xy.T.tolist(), repeat(outputs.tiles.size)] if outputs.tiles else [repeat("")] * 3
    if outputs.scores is not None:
        columns += outputs.scores.T.astype(float).round(7).tolist()
    if outputs.votes is not None and run_outputs.ensemble:
        names = np.array([escape_formula(name) for name in run_outputs.classes.names], object)
        abstained = outputs.votes.agreement < run_outputs.ensemble.result.get_threshold(
            run_outputs.records[slide_id].fold
        )
        columns += [names[outputs.votes.label], outputs.votes.agreement.tolist()]
        columns += [flags.astype(int).tolist() for flags in (abstained, outputs.votes.out_of_distribution)]
    return columns
