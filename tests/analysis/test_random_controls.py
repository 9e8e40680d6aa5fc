import numpy as np
import pytest

from napari_rankmix.analysis.random_controls import build_slide_sample, get_control_priorities, select_evaluation_rows

SLIDE_COUNT, TILE_COUNT, CONTROL_COUNT = 40, 200, 300
PRIORITIES = np.stack([get_control_priorities(f"s{index}", TILE_COUNT) for index in range(SLIDE_COUNT)])
IS_CONTROL = np.sort(PRIORITIES, axis=None)[-CONTROL_COUNT] <= PRIORITIES


def select_tiles(is_labelled, is_annotated=None):
    is_annotated = np.zeros_like(is_labelled) if is_annotated is None else is_annotated
    samples = [build_slide_sample(f"s{index}", is_labelled[index], is_annotated[index]) for index in range(SLIDE_COUNT)]
    is_selected = np.zeros_like(is_labelled)
    for index, rows in enumerate(select_evaluation_rows(samples)):
        is_selected[index, rows] = True
    return is_selected


def draw_mask(fraction, seed=0):
    return np.random.default_rng(seed).random(PRIORITIES.shape) < fraction


def test_control_priorities_equal_those_of_format_1():
    assert get_control_priorities("s0", 2).tolist() == np.random.default_rng(1662126182).random(2).tolist()


@pytest.mark.parametrize("targeted_fraction", [0, 0.05, 0.4])
def test_selection_separates_controls_from_targeted_tiles(targeted_fraction):
    is_selected = select_tiles(IS_CONTROL | draw_mask(targeted_fraction))
    assert is_selected[IS_CONTROL].all() and is_selected[~IS_CONTROL].sum() <= 5


@pytest.mark.parametrize("targeted_fraction", [0.05, 0.4])
def test_targeted_tiles_alone_give_no_usable_sample(targeted_fraction):
    assert max(select_tiles(draw_mask(targeted_fraction, seed)).sum() for seed in range(20)) < 20


def test_skipped_controls_lose_few_others():
    is_labelled = IS_CONTROL & ~draw_mask(0.1)
    assert select_tiles(is_labelled).sum() > 0.9 * is_labelled.sum()


def test_signed_off_slides_lose_no_controls_of_other_slides():
    is_labelled = IS_CONTROL.copy()
    is_labelled[::2] = draw_mask(0.05)[::2]
    assert select_tiles(is_labelled)[1::2][IS_CONTROL[1::2]].mean() > 0.95


def test_annotated_tiles_and_fully_labelled_slides_are_all_selected():
    is_annotated = draw_mask(0.2)
    is_labelled = is_annotated.copy()
    is_labelled[0] = True
    assert (select_tiles(is_labelled, is_annotated) == is_labelled).all()
