"""Snapshots of a run's training inputs: labels after reviews, exclusions and folds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from napari_rankmix.analysis.folds import assign_folds, compute_fold_count, compute_strata, find_patient_groups
from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.annotations import Annotations
from napari_rankmix.domain.cohort import TEST_FOLD, Classes
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.geometry import Box, Tiles
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.results import SlideRecord, Snapshot
from napari_rankmix.domain.reviews import CANNOT_TELL, NO_CODE, UNUSABLE, encode_tile_label
from napari_rankmix.domain.targets import Target
from napari_rankmix.domain.tile_labels import TileLabels
from napari_rankmix.pipeline.cohort_bags import compute_patient_folds, list_linked_patients, read_current_bags
from napari_rankmix.pipeline.training_labels import get_table_labels, get_training_label, is_excluded
from napari_rankmix.project.annotation_store import compute_annotations_digest, read_stored_annotations
from napari_rankmix.project.bags import BagMetadata, BagStore
from napari_rankmix.project.project import Project

MIN_FOLDS_PER_CLASS = 2
"""With fewer, the fold that holds the class out has no example of it to train on."""


class TrainingInputs(NamedTuple):
    """A snapshot, its tile labels by slide id, and its position in the review log."""

    snapshot: Snapshot
    tile_labels: dict[str, TileLabels]
    log_sequence_number: int
    """The `order` of the first review event that the snapshot does not include."""


def take_snapshot(
    project: Project, store: BagStore, recipe: TrainRecipe, classes: Classes | None = None
) -> TrainingInputs:
    """Return the current training inputs of `project` for `recipe.target`, on the bags in `store`.

    Slides without a bag of their current scan are listed in `Snapshot.unscored`. Patients who share a file are put in
    one fold. `classes` are those of existing models; by default, the target's classes that can be trained.
    """
    project = project.with_target(recipe.target)
    review_index, bags = project.load_review_index(), read_current_bags(project, store)
    records = _build_records(project, bags, review_index, recipe, classes or project.classes)
    if classes is None:
        classes = _select_trainable_classes(records, project.classes)
        if classes != project.classes:
            records = _build_records(project, bags, review_index, recipe, classes)
    tile_reviews, annotation_digests, tile_labels = {}, {}, {}
    for slide_id in (record.slide_id for record in records if not project.target.is_quality):
        if digest := compute_annotations_digest(project, slide_id):
            annotation_digests[slide_id] = digest
        if review_labels := review_index.get_tile_labels(slide_id):
            tile_reviews[slide_id] = "".join(
                f"{box.x} {box.y} {box.size} {review_labels[box] or CANNOT_TELL}\n" for box in sorted(review_labels)
            )
        if (review_labels or digest) and (tiles := store.read_tiles(slide_id)):
            annotations = read_stored_annotations(project, slide_id) if digest else None
            tile_labels[slide_id] = build_tile_labels(
                tiles, review_labels, annotations, classes, project.target.tile_classes
            )
    snapshot = Snapshot(
        features=store.key,
        classes=classes,
        cases=tuple(records),
        tile_reviews=tile_reviews,
        annotations=annotation_digests,
        unscored={
            # This text is hashed into run ids, and must not change.
            slide_id: store.read_failure(slide_id) or "It has no features."
            for slide_id in sorted(project.slides.keys() - bags.keys())
        },
        omitted_classes=tuple(name for name in project.classes.names if name not in classes.names),
        tile_classes=project.target.tile_classes,
    )
    return TrainingInputs(snapshot, tile_labels, review_index.next_order)


def has_label_conflict(review_labels: Mapping[Box, str | None], label: str, classes: Classes) -> bool:
    """Return whether the slide's `label` is the negative class while a tile is reviewed as a scored class."""
    return label == classes.negative and not set(classes.scored).isdisjoint(review_labels.values())


def build_tile_labels(
    tiles: Tiles,
    review_labels: Mapping[Box, str | None],
    annotations: Annotations | None,
    classes: Classes,
    tile_classes: Sequence[str] = (),
) -> TileLabels:
    """Return the labels of `tiles`, from `review_labels` by level-0 box (None for a tie) and `annotations`.

    Reviews override annotations, and smaller boxes override larger ones. `tile_classes` are the tile-only classes.
    """
    codes = (
        annotations.compute_tile_codes(tiles, classes, tile_classes)
        if annotations
        else np.full(len(tiles), NO_CODE, np.int32)
    )
    is_reviewed = np.zeros(len(tiles), bool)
    boxes = sorted(review_labels, key=lambda box: (-box.size, box))
    code_by_label = {
        review_label: encode_tile_label(review_label or CANNOT_TELL, classes, tile_classes)
        for review_label in set(review_labels.values())
    }
    exact_rows = tiles.find_exact_rows(np.fromiter(chain.from_iterable(boxes), np.int64).reshape(-1, 3))
    for box, row in zip(boxes, exact_rows.tolist(), strict=True):
        rows = row if row >= 0 else tiles.find_overlapping_rows(box)
        codes[rows], is_reviewed[rows] = code_by_label[review_labels[box]], True
    labelled_rows = np.flatnonzero(codes != NO_CODE)
    return TileLabels(labelled_rows.astype(np.int32), codes[labelled_rows], is_reviewed[labelled_rows])


def check_trainable(snapshot: Snapshot, target: Target) -> None:
    """Raise `RankmixError` unless there are at least two classes and every fold's training slides have them all."""
    folds_by_class = _get_folds_by_class(snapshot.cases, snapshot.classes)
    hint = "Grade more slides" if target.is_quality else "Add labelled slides with rankmix init and embed them"
    if target.rare_classes:
        hint = f"Left out, with too few patients: {format_truncated_list(target.rare_classes)}. {hint}"
    if len(present_classes := [name for name, class_folds in folds_by_class.items() if class_folds]) < 2:
        description = f"only one class, {present_classes[0]}" if present_classes else "no labelled slide with features"
        raise RankmixError(f"Training needs two classes, and there is {description}. {hint}.")
    if small_classes := [name for name, folds in folds_by_class.items() if len(folds) < MIN_FOLDS_PER_CLASS]:
        raise RankmixError(
            f"Too few patients to split in class {format_truncated_list(small_classes)}: "
            f"at least two are required, in different folds. {hint}."
        )


def _build_records(
    project: Project, bags: Mapping[str, BagMetadata], review_index: ReviewIndex, recipe: TrainRecipe, classes: Classes
) -> list[SlideRecord]:
    """Return a record for each slide in `bags`, sorted by id."""
    folds, target, records = compute_patient_folds(project, bags), project.target, []
    for slide in (project.slides[slide_id] for slide_id in sorted(bags)):
        label, grade = get_training_label(slide, review_index, target, recipe, classes), review_index.get_grade(slide)
        table_label, original_label = get_table_labels(slide, target, recipe, classes)
        review_labels = {} if target.is_quality else review_index.get_tile_labels(slide.slide_id)
        records.append(
            SlideRecord(
                slide_id=slide.slide_id,
                patient_id=slide.patient_id,
                fold=folds[slide.patient_id],
                label=label,
                original_label=original_label,
                site=slide.site,
                grade=grade,
                bag=bags[slide.slide_id].compute_digest(),
                excluded=UNUSABLE if is_excluded(grade, target) else "",
                conflict=has_label_conflict(review_labels, label, classes),
                table_label=None if table_label == original_label else table_label,
            )
        )
    if target.is_quality:
        return _stratify_folds(records, find_patient_groups(folds, list_linked_patients(project, bags)))
    return records


def _get_folds_by_class(records: Sequence[SlideRecord], classes: Classes) -> dict[str, set[int]]:
    """Return the cross-validation folds in which each class has a slide label to train on."""
    folds_by_class: dict[str, set[int]] = {name: set() for name in classes.names}
    for record in records:
        if record.label and record.fold != TEST_FOLD and not (record.excluded or record.conflict):
            folds_by_class[record.label].add(record.fold)
    return folds_by_class


def _select_trainable_classes(records: Sequence[SlideRecord], classes: Classes) -> Classes:
    """Return the `classes` that every fold can train on; all of them if that leaves fewer than two."""
    folds_by_class = _get_folds_by_class(records, classes)
    names = tuple(name for name, folds in folds_by_class.items() if len(folds) >= MIN_FOLDS_PER_CLASS)
    if len(names) < 2 or names == classes.names:
        return classes
    return replace(classes, names=names, negative=classes.negative if classes.negative in names else None)


def _stratify_folds(records: list[SlideRecord], groups: Mapping[str, str]) -> list[SlideRecord]:
    """Return `records` with folds stratified by labels that the tables lack. The test split is unchanged."""
    strata = compute_strata((groups[record.patient_id], record.label) for record in records if record.fold != TEST_FOLD)
    folds = assign_folds(strata, compute_fold_count(strata))
    return [record.model_copy(update={"fold": folds.get(groups[record.patient_id], TEST_FOLD)}) for record in records]
