"""Tests of the reviewed map's arithmetic, on planted model maps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_rankmix.analysis.reviewed_map import LabelEffect, ModelMap, compute_class_map
from napari_rankmix.analysis.tile_neighborhood import FULL_WEIGHT, TileNeighborhood
from napari_rankmix.analysis.worklist import (
    REASON_RANDOM_CONTROL,
    REASON_SCHEDULE,
    REASON_TOP_TILE,
    WorklistItem,
    interleave_by_reason,
)
from napari_rankmix.domain.geometry import Box, Tiles
from napari_rankmix.domain.reviews import ReviewKey

SIDE = 20
TILES = Tiles(np.stack(np.divmod(np.arange(SIDE**2), SIDE)[::-1], axis=1) * 100, 100)


def make_scores(lesion_score):
    scores = np.full((SIDE, SIDE), 0.01, np.float32)
    scores[3:8, 3:8] = lesion_score
    return scores


def compute_scores(scores, signs, effect=LabelEffect.NONE, *, is_outline=False):
    signs = signs.astype(np.int8).ravel()
    is_labelled = signs != 0
    model_map = ModelMap(TILES, scores.reshape(-1, 1))
    class_map = compute_class_map(model_map, 0, effect, signs, is_labelled & (not is_outline), is_labelled & is_outline)
    return class_map.scores.reshape(SIDE, SIDE)


def make_signs(sign, *indices):
    signs = np.zeros((SIDE, SIDE))
    signs[indices] = sign
    return signs


def test_neighbor_mean_equals_the_plain_gaussian_sum_across_gaps():
    rng = np.random.default_rng(0)
    cells = np.argwhere(rng.random((12, 12)) < 0.8)[:, ::-1]
    cells[cells[:, 0] > 7, 0] += 100_000
    values, offsets = rng.random(len(cells)), cells[:, None] - cells
    weights = np.exp(-(offsets**2).sum(axis=2) / 2) * (np.abs(offsets).max(axis=2) <= 2) - np.eye(len(cells))
    expected = weights @ values / np.sqrt(FULL_WEIGHT * weights.sum(axis=1).clip(0.5))
    assert TileNeighborhood(Tiles(cells * 224 + 31, 224)).average_neighbors(values) == pytest.approx(expected, abs=1e-5)


def test_map_without_any_label_equals_the_model_map():
    scores = np.random.default_rng(0).random((SIDE, SIDE), np.float32)
    assert np.array_equal(compute_scores(scores, make_signs(0)), scores)


@given(st.integers(0, 1000), st.sampled_from(LabelEffect))
def test_review_decides_its_own_tile_whatever_the_model_and_label_say(seed, effect):
    rng = np.random.default_rng(seed)
    scores = rng.choice(np.array([0, 1e-9, 0.4, 1], np.float32), (SIDE, SIDE))
    signs = rng.choice([-1, 0, 0, 0, 1], (SIDE, SIDE))
    result = compute_scores(scores, signs, effect)
    assert result[signs > 0].min() >= 0.95 - 1e-6 and result[signs < 0].max() <= 0.05 + 1e-6
    assert ((result >= 0) & (result <= 1)).all()


def test_confirmation_raises_doubtful_neighbors_and_no_distant_tile():
    result = compute_scores(make_scores(0.4), make_signs(1, 5, 5))
    assert result[4:7, 4:7].min() > 0.5 and result[12:] == pytest.approx(0.01, abs=1e-6)


@pytest.mark.parametrize(("sign", "position"), [(-1, (5, 5)), (1, (14, 14))])
def test_wrong_review_flips_no_confident_neighbor(sign, position):
    scores, signs = make_scores(0.95), make_signs(sign, *position)
    assert np.array_equal((compute_scores(scores, signs) > 0.5)[signs == 0], (scores > 0.5)[signs == 0])


def test_rejections_elsewhere_do_not_fade_a_lesion():
    scores = make_scores(0.7)
    scores[13:] = 0.9
    assert compute_scores(scores, make_signs(-1, slice(13, None)))[3:8, 3:8] == pytest.approx(0.7, abs=1e-4)


def test_lone_confident_tile_survives_the_rejection_of_all_its_neighbors():
    scores, signs = make_scores(0.9), make_signs(-1, slice(12, 17), slice(12, 17))
    scores[14, 14], signs[14, 14] = 0.98, 0
    assert compute_scores(scores, signs)[14, 14] > 0.5


def test_outline_decides_its_tiles_and_moves_no_others():
    signs = make_signs(1, slice(3, 6), slice(3, 8))
    assert compute_scores(make_scores(0.4), signs, is_outline=True) == pytest.approx(
        np.where(signs, 1, make_scores(0.4)), abs=1e-6
    )


def test_positive_label_raises_a_faint_map_and_leaves_a_clear_one():
    faint_scores = make_scores(0.03) / 10
    assert compute_scores(faint_scores, make_signs(0), LabelEffect.PRESENT).sum() == pytest.approx(2, abs=0.1)
    assert compute_scores(make_scores(0.9), make_signs(0), LabelEffect.PRESENT) == pytest.approx(make_scores(0.9))


def test_review_moves_neighbors_less_where_the_map_has_no_spatial_structure():
    scattered_scores = np.random.default_rng(0).permutation(make_scores(0.4).ravel()).reshape(SIDE, SIDE)
    scattered_scores[5, 5:7] = 0.4
    gains = [compute_scores(scores, make_signs(1, 5, 5))[5, 6] - 0.4 for scores in (scattered_scores, make_scores(0.4))]
    assert 0 < 3 * gains[0] < gains[1]


def test_list_remade_after_each_answer_starts_with_a_control_at_the_scheduled_rate():
    reasons = (REASON_TOP_TILE, REASON_RANDOM_CONTROL)
    items = [WorklistItem(ReviewKey(reason, "tile", Box(0, 0, 1)), reason) for reason in reasons]
    schedule = [reason for reason in REASON_SCHEDULE if reason in reasons]
    assert [interleave_by_reason(items, offset)[0].reason for offset in range(2 * len(schedule))] == 2 * schedule
