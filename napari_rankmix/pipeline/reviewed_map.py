"""The reviewed map of a slide, as a pure function of the run and the review log. No metric may use it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.analysis.reviewed_map import ClassMap, LabelEffect, ModelMap, compute_class_map
from napari_rankmix.domain.annotations import Annotations
from napari_rankmix.domain.cohort import Classes, Slide
from napari_rankmix.domain.geometry import Box, FloatArray, Mask, Tiles
from napari_rankmix.domain.reviews import NO_CODE, SIGNED_OFF, UNSURE_CODE, ReviewKey
from napari_rankmix.domain.tile_labels import NO_TILE_LABELS, TileLabels
from napari_rankmix.pipeline.models.snapshot import build_tile_labels
from napari_rankmix.pipeline.run_outputs import RunOutputs, SlideOutputs
from napari_rankmix.project.annotation_store import read_stored_annotations

MIN_DISPUTING_SCORE = 0.9
"""An unlabelled tile with this model score disputes a negative label, whatever the call on the slide."""


@dataclass(frozen=True, eq=False)
class MapInputs:
    """The part of a slide's reviewed map that no review changes. Keep it to update the map quickly."""

    outputs: SlideOutputs
    model_map: ModelMap | None
    """None if the run did not score the slide's bag."""
    annotation_labels: TileLabels
    classes: Classes
    """Those of the run, by which the other fields are coded."""


@dataclass(frozen=True, eq=False)
class ReviewedMap:
    """A slide's model map combined with its label, outlines and reviews. Everything is coded by the run's classes."""

    inputs: MapInputs
    label: str
    """The slide's label after reviews; empty if it has none."""
    tile_labels: TileLabels
    """From reviews and outlines. Classes that the run lacks are coded as tile-only classes."""
    is_final: Mask
    """(tile_count,): True where the label is from an outline, or the tile was answered more than once."""
    class_maps: tuple[ClassMap, ...]
    """One for each scored class; empty if the slide has no model map."""
    is_label_disputed: bool
    """Whether the label excludes a class, but is not applied because the model or a tile's label contradicts it."""

    @property
    def scores(self) -> FloatArray | None:
        """(tile_count, scored_class_count) values from 0 to 1, in bag order; None without a model map."""
        return np.stack([class_map.scores for class_map in self.class_maps], axis=1) if self.class_maps else None


def read_map_inputs(run_outputs: RunOutputs, slide_id: str) -> MapInputs:
    """Read the model map and the outlines of `slide_id`."""
    outputs = run_outputs.read_slide_outputs(slide_id)
    return build_map_inputs(run_outputs, outputs, read_stored_annotations(run_outputs.project, slide_id))


def build_map_inputs(run_outputs: RunOutputs, outputs: SlideOutputs, annotations: Annotations | None) -> MapInputs:
    """Return the inputs for a slide whose `outputs` and `annotations` were already read."""
    model_map = None if outputs.scores is None else ModelMap(outputs.tiles, outputs.scores)
    return MapInputs(
        outputs, model_map, _encode_labels(run_outputs, outputs.tiles, {}, annotations), run_outputs.classes
    )


def compute_reviewed_map(
    run_outputs: RunOutputs,
    review_index: ReviewIndex,
    slide_id: str,
    inputs: MapInputs | None = None,
    reviewer: str | None = None,
) -> ReviewedMap:
    """Return the reviewed map of `slide_id`.

    `inputs` is the result of `read_map_inputs`, if the caller has it. With `reviewer`, only that reviewer's tile
    reviews are used, and otherwise the consensus.
    """
    inputs = inputs or read_map_inputs(run_outputs, slide_id)
    slide, classes = run_outputs.project.slides[slide_id], run_outputs.classes
    tiles, model_map = inputs.outputs.tiles, inputs.model_map
    tile_count = len(tiles) if tiles else len(model_map.scores) if model_map else 0
    review_labels = _encode_labels(run_outputs, tiles, review_index.get_tile_labels(slide_id, reviewer))
    codes, is_reviewed = np.full(tile_count, NO_CODE, np.int32), np.zeros(tile_count, bool)
    for labels in (inputs.annotation_labels, review_labels):
        codes[labels.rows], is_reviewed[labels.rows] = labels.codes, labels.is_reviewed
    rows = np.flatnonzero(codes != NO_CODE).astype(np.int32)
    is_final = (codes != NO_CODE) & ~is_reviewed
    is_final[_encode_labels(run_outputs, tiles, dict.fromkeys(review_index.list_repeated_boxes(slide_id))).rows] = True

    label, class_maps, is_disputed = _get_label(run_outputs, review_index, slide), [], False
    excludes_others = label in classes.names and classes.negative in (label, None)
    is_decided = (codes != NO_CODE) & (codes != UNSURE_CODE)
    for column, name in enumerate(classes.scored if model_map else ()):
        assert model_map is not None
        signs = (2 * (codes == classes.names.index(name)).astype(np.int8) - 1) * is_decided
        effect = LabelEffect.PRESENT if name == label else LabelEffect.NONE
        if excludes_others and name != label:
            prediction = run_outputs.predictions.get(slide_id)
            is_model_opposed = (prediction is None or prediction.predicted != label) or (
                model_map.scores[~is_decided, column].max(initial=0) >= MIN_DISPUTING_SCORE
            )
            if (signs > 0).any() or (is_model_opposed and not _is_label_confirmed(review_index, slide)):
                is_disputed = True
            else:
                effect = LabelEffect.ABSENT
        class_maps.append(compute_class_map(model_map, column, effect, signs, is_reviewed, is_final))
    tile_labels = TileLabels(rows, codes[rows], is_reviewed[rows])
    return ReviewedMap(inputs, label, tile_labels, is_final, tuple(class_maps), is_disputed)


def list_other_classes(run_outputs: RunOutputs) -> tuple[str, ...]:
    """Return the names that `ReviewedMap.tile_labels` codes as tile-only classes unless the run has them."""
    project = run_outputs.project
    return (*project.classes.names, *project.rare_classes, *project.target.tile_classes)


def _encode_labels(
    run_outputs: RunOutputs,
    tiles: Tiles | None,
    review_labels: Mapping[Box, str | None],
    annotations: Annotations | None = None,
) -> TileLabels:
    if not tiles or not (review_labels or annotations):
        return NO_TILE_LABELS
    return build_tile_labels(tiles, review_labels, annotations, run_outputs.classes, list_other_classes(run_outputs))


def _get_label(run_outputs: RunOutputs, review_index: ReviewIndex, slide: Slide) -> str:
    if run_outputs.project.target.is_quality:  # A grade does not state that any tile has or lacks a fault.
        return ""
    label, classes = review_index.get_slide_label(slide), run_outputs.classes
    if label == run_outputs.project.classes.negative and label not in classes.names:  # The negative class was renamed.
        return classes.negative or label
    return label


def _is_label_confirmed(review_index: ReviewIndex, slide: Slide) -> bool:
    """Return whether `slide` is signed off, or its label was given twice. The table counts as once."""
    if SIGNED_OFF in review_index.get_answers(ReviewKey(slide.slide_id, "signoff")).values():
        return True
    history = review_index.get_history(ReviewKey(slide.slide_id, "slide"))
    labels = [slide.label, *(label for event, label in history if review_index.is_active(event))]
    return labels.count(review_index.get_slide_label(slide)) > 1
