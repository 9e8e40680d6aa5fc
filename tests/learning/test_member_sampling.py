"""Sampling of ensemble members' training tiles, and selection of lesion rows."""

import numpy as np

from napari_rankmix.domain.recipes import EnsembleRecipe
from napari_rankmix.learning.member_sampling import SOURCE_PSEUDO_LABEL, SOURCE_REVIEW, TilePool, sample_members
from napari_rankmix.learning.warm_start import select_lesion_rows

PATIENT_INDICES = np.repeat(np.arange(24), 200)
LABELS = np.arange(len(PATIENT_INDICES)) % 2


def make_pool(sources):
    return TilePool(PATIENT_INDICES, np.arange(len(PATIENT_INDICES)), LABELS, sources, PATIENT_INDICES.astype(str))


def test_members_have_distinct_patient_splits_one_class_per_patient_and_flipped_labels():
    samples = sample_members(make_pool(np.full(len(PATIENT_INDICES), SOURCE_PSEUDO_LABEL)), 2, EnsembleRecipe(), 0)
    assert len({frozenset(PATIENT_INDICES[sample.train_indices]) for sample in samples}) == 15
    for sample in samples:
        train_patients, validation_patients = (
            set(PATIENT_INDICES[sample.train_indices]),
            set(PATIENT_INDICES[sample.validation_indices]),
        )
        assert (len(train_patients), len(validation_patients), train_patients & validation_patients) == (18, 6, set())
        assert len(set(zip(PATIENT_INDICES[sample.train_indices], LABELS[sample.train_indices], strict=True))) == 18
        assert len(set(sample.train_indices)) == 18 * 40
        assert LABELS[sample.train_indices].mean() == LABELS[sample.validation_indices].mean() == 0.5
        assert (sample.labels != LABELS[sample.train_indices]).mean() == 0.15


def test_reviewed_tile_is_in_every_sample_with_its_patient_and_class():
    sources = np.where(np.arange(len(PATIENT_INDICES)) == 7, SOURCE_REVIEW, SOURCE_PSEUDO_LABEL)
    samples = sample_members(make_pool(sources), 2, EnsembleRecipe(), 0)
    samples_with_class = [
        sample
        for sample in samples
        if ((PATIENT_INDICES[sample.train_indices] == 0) & (LABELS[sample.train_indices] == 1)).any()
    ]
    assert len(samples_with_class) >= 4 and all(7 in sample.train_indices for sample in samples_with_class)


def test_select_lesion_rows_recovers_lesion_fractions_from_a_thousandth_to_one():
    rng = np.random.default_rng(0)
    null_scores = np.sort(rng.normal(size=20_000))
    for lesion_tile_count in (20, 2000, 20_000):
        rows = select_lesion_rows(rng.normal(size=20_000) + 6 * (np.arange(20_000) < lesion_tile_count), null_scores)
        assert 0.9 * lesion_tile_count <= (rows < lesion_tile_count).sum() <= len(rows) <= 1.1 * lesion_tile_count + 10
