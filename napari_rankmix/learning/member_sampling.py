"""Sampling of each NoisyEnsemble member's training set: a patient split, one class per patient, and label noise."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_rankmix.analysis.folds import assign_folds, compute_strata
from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.recipes import EnsembleRecipe
from napari_rankmix.domain.reviews import ARTEFACT_CODE
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.learning.dataset import SlideBag, select_sample_rows
from napari_rankmix.learning.fold_model import FoldModel
from napari_rankmix.learning.warm_start import MIN_LESION_TILE_COUNT, select_lesion_rows

SOURCE_PSEUDO_LABEL, SOURCE_ANNOTATION, SOURCE_REVIEW = 0, 1, 2
MAX_POOL_LESION_ROWS = 64
VALIDATION_SPLIT_COUNT = 4
REVIEWED_CLASS_PROBABILITY = 0.25
"""The probability that a patient contributes a class with a review in place of the class that balances the sample."""
MIN_REVIEWED_FRACTION = 0.25
"""The minimum fraction of the draws from a group of tiles that are reviewed tiles, if the group has any."""


@dataclass(frozen=True, eq=False)
class TilePool:
    """The tiles from which a fold's members are sampled, as parallel (n,) arrays."""

    slide_indices: np.ndarray
    """Indices into the slides, in ascending order."""
    rows: np.ndarray
    labels: np.ndarray
    sources: np.ndarray
    """A `SOURCE_*` constant for each tile."""
    patient_ids: np.ndarray


class MemberSample(NamedTuple):
    """One member's training and validation tiles, as indices into a `TilePool`."""

    train_indices: np.ndarray
    labels: np.ndarray
    """The labels of `train_indices` after flipping. `TilePool.labels` is never modified."""
    validation_indices: np.ndarray


def build_tile_pool(slides: Sequence[SlideBag], classes: Classes, model: FoldModel) -> TilePool:
    """Return the labelled tiles of `slides`, and pseudo-labelled tiles among the others.

    Pseudo labels go to a sample of each negative slide, and to the tiles of each positive slide that `model` ranks
    highest.
    """
    blocks = []
    for index, slide in enumerate(slides):
        training_labels = slide.select_training_labels()
        rows, codes, is_reviewed = training_labels.rows, training_labels.codes, training_labels.is_reviewed
        is_negative = (codes == ARTEFACT_CODE) | training_labels.has_tile_class
        codes = np.where(is_negative & bool(classes.negative), 0, codes)
        blocks.append(
            np.stack([np.full(len(rows), index), rows, codes, SOURCE_ANNOTATION + is_reviewed])[:, codes >= 0]
        )
        if slide.label is None:
            continue
        if (name := classes.names[slide.label]) == classes.negative:
            pseudo_label_rows = select_sample_rows(slide, len(slides))
        else:
            output = classes.scored.index(name)
            scores = model.smooth_logits(slide, model.compute_logits(slide)[0])[:, output]
            pseudo_label_rows = select_lesion_rows(scores, model.null_scores[:, output].numpy())
            # The rows are sorted by score: keep the more confident half.
            confident_count = max(min(len(pseudo_label_rows), MIN_LESION_TILE_COUNT), len(pseudo_label_rows) // 2)
            pseudo_label_rows = pseudo_label_rows[select_evenly_spaced(confident_count, MAX_POOL_LESION_ROWS)]
        pseudo_label_rows = np.setdiff1d(pseudo_label_rows, slide.tile_labels.rows)
        blocks.append(np.stack(np.broadcast_arrays(index, pseudo_label_rows, slide.label, SOURCE_PSEUDO_LABEL)))
    slide_indices, tile_rows, labels, sources = np.concatenate(blocks, axis=1).astype(int)
    return TilePool(
        slide_indices, tile_rows, labels, sources, np.array([slide.patient_id for slide in slides])[slide_indices]
    )


def sample_members(pool: TilePool, class_count: int, recipe: EnsembleRecipe, fold: int) -> list[MemberSample]:
    """Return `recipe.size` member samples of `pool`, determined by `recipe.seed` and `fold`."""
    groups_by_patient: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    order = np.argsort(pool.patient_ids, kind="stable")
    patient_ids, starts = np.unique(pool.patient_ids[order], return_index=True)
    for patient_id, patient_indices in zip(patient_ids.tolist(), np.split(order, starts[1:]), strict=True):
        groups_by_patient[patient_id] = {
            label: patient_indices[pool.labels[patient_indices] == label]
            for label in np.unique(pool.labels[patient_indices]).tolist()
        }
    strata = compute_strata(
        (patient_id, str(label)) for patient_id in groups_by_patient for label in groups_by_patient[patient_id]
    )
    stratum_sizes = Counter(strata.values())
    samples = []
    for member in range(recipe.size):
        rng = np.random.default_rng([recipe.seed, fold, member])
        split_by_patient = assign_folds(strata, VALIDATION_SPLIT_COUNT, salt=f"{recipe.seed} {fold} {member}")
        # The only patient of a stratum is never held out.
        validation_patients = [
            patient_id
            for patient_id in groups_by_patient
            if split_by_patient[patient_id] == 0 and stratum_sizes[strata[patient_id]] > 1
        ]
        train_patients = rng.permutation(sorted(groups_by_patient.keys() - set(validation_patients))).tolist()
        class_counts: Counter[int] = Counter()
        index_groups = []
        for patient_id in sorted(train_patients, key=lambda patient_id: len(groups_by_patient[patient_id])):
            groups = list(groups_by_patient[patient_id].values())
            if recipe.one_class:
                label = _select_patient_class(groups_by_patient[patient_id], pool, class_counts, rng)
                class_counts[label] += 1
                groups = [groups_by_patient[patient_id][label]]
            index_groups += [
                _sample_tiles(group, pool, -(-recipe.tiles_per_patient // len(groups)), rng) for group in groups
            ]
        train_indices = np.concatenate(index_groups)
        labels, unique_indices = pool.labels.copy(), np.unique(train_indices)
        flipped_indices = rng.permutation(unique_indices)[: round(recipe.noise * len(unique_indices))]
        labels[flipped_indices] = (
            labels[flipped_indices] + rng.integers(1, class_count, len(flipped_indices))
        ) % class_count
        validation_groups = [
            group[select_evenly_spaced(len(group), recipe.tiles_per_patient)]
            for patient_id in validation_patients
            for group in groups_by_patient[patient_id].values()
        ]
        samples.append(
            MemberSample(train_indices, labels[train_indices], np.concatenate([np.zeros(0, int), *validation_groups]))
        )
    return samples


def _select_patient_class(
    groups: dict[int, np.ndarray], pool: TilePool, class_counts: Counter[int], rng: np.random.Generator
) -> int:
    """Return the label in `groups` with the lowest `class_counts`, or at random one that has a reviewed tile."""
    labels = rng.permutation(list(groups)).tolist()
    rarest_label = min(labels, key=lambda label: class_counts[label])
    reviewed_labels = [
        label for label in labels if label != rarest_label and (pool.sources[groups[label]] == SOURCE_REVIEW).any()
    ]
    return (
        reviewed_labels[0]
        if reviewed_labels and class_counts[rarest_label] and rng.random() < REVIEWED_CLASS_PROBABILITY
        else rarest_label
    )


def _sample_tiles(group: np.ndarray, pool: TilePool, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` indices of `group`, reviewed tiles first, repeated if needed so that patients weigh equally."""
    shuffled = rng.permutation(group)
    ordered = shuffled[np.argsort(-pool.sources[shuffled], kind="stable")]
    reviewed = ordered[pool.sources[ordered] == SOURCE_REVIEW]
    extra_count = max(0, round(MIN_REVIEWED_FRACTION * count) - len(reviewed)) if len(reviewed) else 0
    return np.concatenate([np.resize(reviewed, extra_count), np.resize(ordered, count - extra_count)])


def compute_class_weights(sample: MemberSample, pool: TilePool) -> np.ndarray:
    """Return a float32 weight for each training tile, with mean 1, that balances the classes before flipping."""
    labels = pool.labels[sample.train_indices]
    counts = np.bincount(labels)
    weight_by_class = len(labels) / np.count_nonzero(counts) / counts.clip(1)
    return weight_by_class[labels].astype(np.float32)
