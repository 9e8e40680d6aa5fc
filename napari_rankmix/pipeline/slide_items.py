"""The worklist items of one slide, which depend on no other slide's reviews."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.analysis.tile_proposals import compute_opposing_logits, propose_tiles
from napari_rankmix.analysis.worklist import (
    REASON_CONTRADICTED,
    REASON_DISAGREEMENT,
    ControlCandidates,
    SlideEvidence,
    WorklistItem,
    compute_contradictions,
    find_control_candidates,
    generate_slide_items,
    remove_near_duplicates,
)
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ARTEFACT_CODE, SIGNED_OFF, UNUSABLE, ReviewKey
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.pipeline.models.snapshot import build_tile_labels, has_label_conflict
from napari_rankmix.pipeline.reviewed_map import MapInputs, compute_reviewed_map, read_map_inputs
from napari_rankmix.pipeline.run_outputs import RunOutputs

MIN_LABEL_PROBABILITY = 0.25
"""A slide's label is listed as contradicted when its predicted probability is below this."""
COMPARISON_ROW_COUNT = 24
"""Per slide, the rows sampled for the feature mean, and the reviewed rows checked for near-duplicates."""


class SlideItems(NamedTuple):
    """One slide's unordered items, its candidates for random controls, and the number of its reviewed tiles."""

    items: list[WorklistItem]
    controls: ControlCandidates | None
    review_count: int


def find_slide_items(
    run_outputs: RunOutputs,
    review_index: ReviewIndex,
    slide: Slide,
    get_map_inputs: Callable[[str], MapInputs],
    reviewer: str | None,
    max_count: int,
    control_count: int,
) -> SlideItems:
    """Return up to `max_count` tiles of `slide` for each reason, and up to `control_count` candidates for controls.

    With `reviewer`, only that reviewer's answers count as given.
    """
    slide_id = slide.slide_id
    items = [
        WorklistItem(key, REASON_DISAGREEMENT, priority=review_index.get_consensus(key) is None)
        for key in (review_index.list_disagreements(slide_id) if reviewer is None else ())
    ]
    review_count = len(review_index.get_tile_labels(slide_id))
    if run_outputs.project.target.is_quality or _is_closed(review_index, slide, reviewer):
        return SlideItems(items, None, review_count)
    items += _find_label_items(run_outputs, review_index, slide, reviewer)
    if (evidence := _build_evidence(run_outputs, review_index, slide_id, get_map_inputs(slide_id), reviewer)) is None:
        return SlideItems(items, None, review_count)
    items += _remove_near_duplicates(run_outputs, list(generate_slide_items(evidence, max_count)), evidence)
    return SlideItems(items, find_control_candidates(evidence, control_count), review_count)


def find_contradicted_boxes(run_outputs: RunOutputs, review_index: ReviewIndex, slide_id: str) -> set[Box]:
    """Return the tiles of `slide_id` whose label the worklist asks about again."""
    evidence = _build_evidence(run_outputs, review_index, slide_id, read_map_inputs(run_outputs, slide_id), None)
    if evidence is None:
        return set()
    return set(map(evidence.tiles.get_box, np.flatnonzero(compute_contradictions(evidence)).tolist()))


def _is_closed(review_index: ReviewIndex, slide: Slide, reviewer: str | None) -> bool:
    """Return whether `slide` is unusable, or signed off by `reviewer` (by anyone for None)."""
    signoffs = review_index.get_answers(ReviewKey(slide.slide_id, "signoff"))
    return review_index.get_grade(slide) == UNUSABLE or (
        SIGNED_OFF in signoffs.values() if reviewer is None else reviewer in signoffs
    )


def _find_label_items(
    run_outputs: RunOutputs, review_index: ReviewIndex, slide: Slide, reviewer: str | None
) -> Iterator[WorklistItem]:
    """Yield an item if a tile review or a confident prediction contradicts the label of `slide`."""
    slide_id, classes = slide.slide_id, run_outputs.project.classes
    label = review_index.get_slide_label(slide)
    review_labels = review_index.get_tile_labels(slide_id, reviewer)
    slide_key = ReviewKey(slide_id, "slide")
    if has_label_conflict(review_labels, label, classes):
        yield WorklistItem(slide_key, REASON_CONTRADICTED, priority=3)
        return
    prediction = run_outputs.predictions.get(slide_id)
    if not prediction or prediction.is_out_of_distribution:
        return
    if label not in prediction.scores or prediction.predicted == label:
        return
    error_probability, answers = 1 - prediction.scores[label], review_index.get_answers(slide_key)
    is_reviewed = bool(answers) if reviewer is None else reviewer in answers
    if error_probability > 1 - MIN_LABEL_PROBABILITY and not is_reviewed:
        yield WorklistItem(slide_key, REASON_CONTRADICTED, priority=1 + error_probability)


def _build_evidence(
    run_outputs: RunOutputs, review_index: ReviewIndex, slide_id: str, inputs: MapInputs, reviewer: str | None
) -> SlideEvidence | None:
    """Return the tile labels, proposals and votes of `slide_id`; None if it has no tile coordinates."""
    if not (tiles := inputs.outputs.tiles):
        return None
    classes = run_outputs.classes
    reviewed_map = compute_reviewed_map(run_outputs, review_index, slide_id, inputs, reviewer)
    tile_labels, class_maps, proposals, opposing_logits = reviewed_map.tile_labels, reviewed_map.class_maps, None, None
    if inputs.model_map:
        label, is_negative = reviewed_map.label, reviewed_map.label == classes.negative
        proposals = propose_tiles(
            inputs.model_map,
            [class_maps[classes.scored.index(label)]] if label in classes.scored else class_maps,
            tile_labels,
            is_negative=is_negative,
            is_disputed=reviewed_map.is_label_disputed,
        )
        if reviewer is None:  # Asking a blinded reviewer again would disclose the model's answer.
            is_repeatable = np.zeros(len(tiles), bool)
            is_repeatable[tile_labels.rows] = tile_labels.codes != ARTEFACT_CODE
            is_repeatable &= ~reviewed_map.is_final
            opposing_logits = compute_opposing_logits(
                inputs.model_map, class_maps, is_repeatable, is_negative=is_negative
            )
    confirmed_boxes: list[Box] = []
    if run_outputs.ensemble:  # The votes do not contradict a review that was repeated, or made after they were cast.
        for box in review_index.get_tile_labels(slide_id, reviewer):
            history = review_index.get_history(ReviewKey(slide_id, "tile", box))
            if len(history) > 1 or history[0][0].order >= run_outputs.ensemble.log_sequence_number:
                confirmed_boxes.append(box)
    confirmed_rows = build_tile_labels(tiles, dict.fromkeys(confirmed_boxes), None, classes).rows
    votes = inputs.outputs.votes or (None, None)
    return SlideEvidence(slide_id, tiles, tile_labels, confirmed_rows, proposals, opposing_logits, *votes)


def _remove_near_duplicates(
    run_outputs: RunOutputs, items: list[WorklistItem], evidence: SlideEvidence
) -> list[WorklistItem]:
    """Apply `remove_near_duplicates` to one slide's tile `items`, with the features of its bag."""
    if not items or run_outputs.bag_store is None:
        return []
    read_features = partial(run_outputs.bag_store.read_feature_rows, evidence.slide_id)
    center = read_features(select_evenly_spaced(len(evidence.tiles), COMPARISON_ROW_COUNT)).mean(0, dtype=np.float32)
    reviewed_rows = evidence.tile_labels.rows[evidence.tile_labels.is_reviewed][-COMPARISON_ROW_COUNT:]
    return remove_near_duplicates(items, read_features, reviewed_rows.tolist(), center)
