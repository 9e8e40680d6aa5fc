"""The cohort's worklist, for the window and for export."""

import random
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from heapq import nlargest
from itertools import islice, takewhile
from typing import NamedTuple

from cachetools import LRUCache

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.analysis.worklist import (
    MAX_ITEMS_PER_SLIDE,
    REASON_CONTRADICTED,
    REASON_DISAGREEMENT,
    REASON_RANDOM_CONTROL,
    REASON_UNGRADED,
    REASONS,
    WorklistItem,
    interleave_by_reason,
    remove_shown_items,
    select_controls,
)
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.results import Prediction
from napari_rankmix.domain.reviews import GRADES, ReviewKey
from napari_rankmix.domain.targets import QUALITY_TARGET
from napari_rankmix.pipeline.reviewed_map import MapInputs, read_map_inputs
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.slide_items import SlideItems, find_slide_items
from napari_rankmix.project.project import Project

MAX_ITEM_COUNT = 2000
BLINDED_BATCH_SIZE = 200
"""The maximum number of tiles that a blinded worklist takes from each of its two sources."""
RESERVED_CONTROL_COUNT = 200
ROUND_SIZE = 20
MAX_CONVERGED_CHANGE = 0.04
"""Reviewing has converged below this mean `expected_change` of the `ROUND_SIZE` items that have the highest."""


@dataclass(frozen=True)
class WorklistFilter:
    """Restrict a worklist by reason, slide, site and quality grade. A field that is None matches everything."""

    reason: str | None = None
    slide_id: str | None = None
    site: str | None = None
    grade: str | None = None

    def validate_values(self, project: Project) -> WorklistFilter:
        """Return `self`, or raise `RankmixError` for an unknown value, which would silently match nothing."""
        sites = [slide.site for slide in project.slides.values()]
        choices: dict[str, Collection[str]] = {
            "reason": REASONS,
            "slide_id": project.slides,
            "site": sites,
            "grade": GRADES,
        }
        for field_name, value in asdict(self).items():
            if value is not None and value not in choices[field_name]:
                valid_values = format_truncated_list(dict.fromkeys(choices[field_name]), 8)
                raise RankmixError(
                    f"Invalid {field_name}={value!r} in the worklist filter. Choose from {valid_values}."
                )
        return self

    def matches(self, slide: Slide, grade: str) -> bool:
        """Return whether `slide`, whose quality grade is `grade`, passes the filter. `reason` is not checked."""
        return (
            self.slide_id in (None, slide.slide_id) and self.site in (None, slide.site) and self.grade in (None, grade)
        )


NO_FILTER = WorklistFilter()


class Worklist(NamedTuple):
    """Up to `MAX_ITEM_COUNT` items, interleaved by reason and highest priority first."""

    items: list[WorklistItem]
    is_converged: bool = False
    """Whether further reviews are unlikely to change the reviewed maps of the filtered slides much."""


class WorklistBuilder:
    """Builds the worklist of one run repeatedly, reading only the slides whose reviews changed. Not thread-safe.

    The quality target has only items about grades. With `reviewer`, items that only other reviewers have answered are
    included, for a second review.
    """

    def __init__(self, run_outputs: RunOutputs, review_index: ReviewIndex, reviewer: str | None = None) -> None:
        self._run_outputs, self._review_index = run_outputs, review_index
        self._reviewer = None if reviewer is None else review_index.get_reviewer_name(reviewer)
        self._items_by_slide: dict[str, tuple[object, SlideItems]] = {}
        self._map_inputs: LRUCache[str, MapInputs] = LRUCache(8)

    def build_items(
        self, worklist_filter: WorklistFilter = NO_FILTER, shown_items: Sequence[WorklistItem] = ()
    ) -> Worklist:
        """Return the worklist for the log as it is now, as the continuation of any `shown_items`."""
        review_index = self._review_index
        grades = {slide: review_index.get_grade(slide) for slide in self._run_outputs.project.slides.values()}
        slides = [slide for slide, grade in grades.items() if worklist_filter.matches(slide, grade)]
        max_count = min(
            MAX_ITEMS_PER_SLIDE if len(slides) > 1 else 100, max(2, MAX_ITEM_COUNT // max(1, 2 * len(slides)))
        )
        control_count = min(max_count * len(slides), MAX_ITEM_COUNT // 2)
        results = [self._get_slide_items(slide, max_count, control_count) for slide in slides]
        items = [item for result in results for item in result.items]
        review_count = sum(result.review_count for result in results)
        is_converged = self._run_outputs.run is not None and _is_converged(items, review_count, len(slides))
        candidates = [result.controls for result in results if result.controls]
        if worklist_filter.reason == REASON_RANDOM_CONTROL:
            items = select_controls(candidates, control_count)
        elif worklist_filter.reason is None:
            reserved_count = min(RESERVED_CONTROL_COUNT, MAX_ITEMS_PER_SLIDE * len(slides))
            items = _merge_controls(items, select_controls(candidates, control_count), reserved_count)
        items += [
            WorklistItem(ReviewKey(slide.slide_id, "quality"), REASON_UNGRADED, priority=prediction.scores["poor"])
            for slide in slides
            if (prediction := self._quality_predictions.get(slide.slide_id)) and not grades[slide]
        ]
        items = [
            item for item in remove_shown_items(items, shown_items) if worklist_filter.reason in (None, item.reason)
        ]
        items = interleave_by_reason(items, len(shown_items) or review_count)
        return Worklist(items[:MAX_ITEM_COUNT], is_converged)

    @cached_property
    def _quality_predictions(self) -> dict[str, Prediction]:
        project = self._run_outputs.project
        if project.target.is_quality:
            return self._run_outputs.predictions
        quality_run = project.runs.with_target(QUALITY_TARGET).get_current_run()
        return RunOutputs(project, quality_run).predictions if quality_run else {}

    def _get_slide_items(self, slide: Slide, max_count: int, control_count: int) -> SlideItems:
        cache_key = self._review_index.get_revision(slide.slide_id), max_count, control_count
        if (entry := self._items_by_slide.get(slide.slide_id)) is None or entry[0] != cache_key:
            items = find_slide_items(
                self._run_outputs,
                self._review_index,
                slide,
                self._get_map_inputs,
                self._reviewer,
                max_count,
                control_count,
            )
            entry = self._items_by_slide[slide.slide_id] = cache_key, items
        return entry[1]

    def _get_map_inputs(self, slide_id: str) -> MapInputs:
        if slide_id not in self._map_inputs:
            self._map_inputs[slide_id] = read_map_inputs(self._run_outputs, slide_id)
        return self._map_inputs[slide_id]


def build_worklist(
    run_outputs: RunOutputs,
    review_index: ReviewIndex,
    worklist_filter: WorklistFilter = NO_FILTER,
    reviewer: str | None = None,
) -> list[WorklistItem]:
    """Return the items of a new `WorklistBuilder`."""
    return WorklistBuilder(run_outputs, review_index, reviewer).build_items(worklist_filter).items


def build_blinded_worklist(run_outputs: RunOutputs, review_index: ReviewIndex, reviewer: str) -> list[WorklistItem]:
    """Return the tiles that only others have answered and the worklist's top tiles, without reasons.

    The order is shuffled with the name of `reviewer` as the seed.
    """
    reviewer = review_index.get_reviewer_name(reviewer)
    tile_keys = (key for key in review_index.list_keys() if key.box and key.slide_id in run_outputs.project.slides)
    second_review_keys = list(
        islice(
            (key for key in tile_keys if (answers := review_index.get_answers(key)) and reviewer not in answers),
            BLINDED_BATCH_SIZE,
        )
    )
    worklist_keys = [item.key for item in build_worklist(run_outputs, review_index, reviewer=reviewer) if item.key.box][
        :BLINDED_BATCH_SIZE
    ]
    keys = list(dict.fromkeys(second_review_keys + worklist_keys))
    random.Random(reviewer).shuffle(keys)
    return [WorklistItem(key, "") for key in keys]


def _merge_controls(items: list[WorklistItem], controls: list[WorklistItem], reserved_count: int) -> list[WorklistItem]:
    """Return `items` and an unbroken head of `controls`, since a gap at the model's uncertain tiles would bias them.

    The first `reserved_count` controls displace any item of the same tile. The rest end before the first such tile, so
    that a tile worth a review does not wait behind hundreds of controls.
    """
    controls, item_keys = sorted(controls, key=lambda item: -item.priority), {item.key for item in items}
    controls[reserved_count:] = takewhile(lambda item: item.key not in item_keys, controls[reserved_count:])
    control_keys = {item.key for item in controls}
    return [item for item in items if item.key not in control_keys] + controls


def _is_converged(items: list[WorklistItem], review_count: int, slide_count: int) -> bool:
    """A map counts as converged only after some reviews have checked it, and while no tile's label is in doubt."""
    if review_count < min(ROUND_SIZE, max(1, slide_count)) or any(
        item.key.box and item.reason in (REASON_CONTRADICTED, REASON_DISAGREEMENT) for item in items
    ):
        return False
    return sum(nlargest(ROUND_SIZE, (item.expected_change for item in items))) / ROUND_SIZE < MAX_CONVERGED_CHANGE
