"""The model map: spatial context, several morphologies of a class, and tolerance of wrong reviews."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score, roc_auc_score

from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.tile_labels import TileLabels
from napari_rankmix.learning.dataset import SlideBag
from napari_rankmix.learning.fold_model import FoldModel, score_slide
from napari_rankmix.learning.fold_training import TrainingSet
from napari_rankmix.learning.scorers import LinearTileScorer
from napari_rankmix.learning.spatial_context import find_nearest_neighbors, fit_slide_offset, remove_slide_offset

CLASSES = Classes(("normal", "tumor"), "normal")
RECIPE = TrainRecipe(epochs=1, max_steps=2)
GRID = np.stack(np.divmod(np.arange(144), 12)[::-1], axis=1)
TILES = Tiles(GRID * 100, 100)
LESION_TILE_COUNT = 9


@pytest.fixture(autouse=True, scope="module")
def _use_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def make_cohort(seed, *, shift=2.5, is_scattered=False, signs=(1,), feature_count=24, slide_count=36):
    """Return Gaussian slides and their (slides, tiles) truth. Odd slides have a lesion, shifted along a unit vector."""
    rng, slides, truth = np.random.default_rng(seed), [], np.zeros((slide_count, len(GRID)), bool)
    for index in range(slide_count):
        order = rng.permutation(len(GRID)) if is_scattered else np.argsort(np.hypot(*(GRID - rng.choice(GRID)).T))
        truth[index, order[:LESION_TILE_COUNT]] = index % 2
        features = rng.standard_normal((len(GRID), feature_count), np.float32)
        features[truth[index], :4] += signs[index // 2 % len(signs)] * shift / 2
        slides.append(SlideBag(f"p{index}", index % 2, len(GRID), features.view, TILES.find_neighbors(), tiles=TILES))
    return slides, truth


def remove_coordinates(slides):
    return [replace(slide, neighbors=None, tiles=None) for slide in slides]


def train_model(slides, recipe=RECIPE):
    """Train one fold, and reload it from its stored arrays."""
    model = TrainingSet(slides, CLASSES, recipe, lambda: None).train(recipe, 0, lambda fraction, losses: None)
    return FoldModel.from_arrays(recipe, CLASSES, model.to_arrays())


def compute_map(model, slides):
    return np.concatenate([score_slide([model], slide).tile_scores[:, 0] for slide in slides])


def compute_context_gain(**options):
    """Return the tile average precision with coordinates less that without."""
    slides, (test_slides, truth) = make_cohort(0, **options)[0], make_cohort(1, **options)
    with_context, without_context = (
        average_precision_score(truth.ravel(), compute_map(train_model(prepare(slides)), prepare(test_slides)))
        for prepare in (list, remove_coordinates)
    )
    return with_context - without_context


@pytest.fixture(scope="module")
def connected_model():
    return train_model(make_cohort(0)[0])


def test_context_improves_the_map_of_connected_lesions():
    assert compute_context_gain() > 0.15


def test_context_costs_nothing_where_lesions_are_scattered():
    assert compute_context_gain(is_scattered=True) > -0.01


def test_spatially_correlated_errors_are_not_mistaken_for_connected_lesions():
    slides, rng = make_cohort(0, shift=4, is_scattered=True)[0], np.random.default_rng(2)
    kernel = np.exp(-cdist(GRID, GRID, "sqeuclidean") / 4)
    for slide in slides:
        slide.read_features()[:] += 0.3 * kernel @ rng.standard_normal((len(GRID), 24))
    assert train_model(slides).map_model.context[0, 0] < 0.1


def test_a_lone_lesion_tile_stays_positive_and_ranks_first(connected_model):
    assert connected_model.map_model.context[0, 0] > 1
    for slide in make_cohort(1)[0][::2]:
        features = slide.read_features()
        features[65] = 0
        features[65, :4] = 2
        scores = compute_map(connected_model, [slide])
        assert scores[65] > 0.5 and np.sum(scores > scores[65]) < 3


def test_a_score_of_one_half_separates_lesions_from_other_tiles(connected_model):
    slides, truth = make_cohort(1)
    is_positive, truth = compute_map(connected_model, slides) > 0.5, truth.ravel()
    assert is_positive[truth].mean() > 0.75 and truth[is_positive].mean() > 0.6


@pytest.mark.parametrize("prepare", [list, remove_coordinates])
@pytest.mark.parametrize("signs", [(1, -1), (1, 1, -1)])
def test_opposite_morphologies_are_both_mapped(signs, prepare):
    model = train_model(prepare(make_cohort(0, shift=3, signs=signs)[0]))
    slides, truth = make_cohort(1, shift=3, signs=signs)
    assert roc_auc_score(truth.ravel(), compute_map(model, prepare(slides))) > 0.9


def test_one_morphology_keeps_the_linear_scorer(connected_model):
    assert type(connected_model.map_model.scorer) is LinearTileScorer


def test_the_paper_recipe_maps_each_tile_by_one_linear_layer():
    slides = make_cohort(0, shift=3, signs=(1, -1))[0]
    model = train_model(slides, TrainRecipe.from_preset("paper", epochs=1, max_steps=2))
    layer = model.replicas[0].backbone.score
    expected = (torch.from_numpy(slides[1].read_features()) @ layer.weight.T + layer.bias).sigmoid()
    np.testing.assert_allclose(compute_map(model, slides[1:2]), expected.detach()[:, 0], atol=1e-5)


def test_a_slides_own_labels_do_not_enter_its_map(connected_model):
    slide = make_cohort(1)[0][1]
    tile_labels = TileLabels.from_array(np.array([[0, 50], [1, 0], [1, 1]], np.int32))
    reviewed_slide = replace(slide, label=0, tile_labels=tile_labels)
    assert np.array_equal(compute_map(connected_model, [slide]), compute_map(connected_model, [reviewed_slide]))


def add_reviews(slides, truth, error_rate):
    """Review two lesion tiles and four random tiles of each slide. A conflict removes the label, as in a snapshot."""
    rng, reviewed_slides = np.random.default_rng(3), []
    for slide, is_lesion in zip(slides, truth, strict=True):
        rows = np.union1d(np.flatnonzero(is_lesion)[:2], rng.choice(len(GRID), 4))
        codes = is_lesion[rows] ^ (rng.random(len(rows)) < error_rate)
        tile_labels = TileLabels.from_array(np.array([rows, codes, np.ones_like(rows)], np.int32))
        has_conflict = codes.any() and not slide.label
        reviewed_slides.append(replace(slide, label=None if has_conflict else slide.label, tile_labels=tile_labels))
    return reviewed_slides


def test_one_wrong_review_in_ten_gives_nearly_the_map_of_correct_reviews():
    test_slides, truth = make_cohort(1)
    models = [train_model(add_reviews(*make_cohort(0), error_rate)) for error_rate in (0, 0.1)]
    correct, fallible = (average_precision_score(truth.ravel(), compute_map(model, test_slides)) for model in models)
    assert fallible > correct - 0.01


@pytest.mark.parametrize(("pitch", "jitter"), [(100, 0), (100, 4), (250, 0)])
def test_neighbors_are_the_adjacent_cells_of_an_irregular_or_sparse_grid(pitch, jitter):
    xy = GRID * pitch + np.random.default_rng(0).integers(0, jitter + 1, GRID.shape)
    is_adjacent = cdist(GRID, GRID, "chebyshev") == 1
    for row, neighbors in enumerate(find_nearest_neighbors(Tiles(xy, 100)).T):
        assert sorted(neighbors[neighbors >= 0]) == np.flatnonzero(is_adjacent[row]).tolist()


def test_a_single_tile_has_no_neighbors():
    assert (find_nearest_neighbors(Tiles(GRID[:1], 100)) == -1).all()


def test_a_slide_that_is_all_lesion_keeps_its_high_logits():
    medians = np.random.default_rng(0).normal(-3, 0.3, 40)
    parameters = fit_slide_offset(medians[:20], medians[20:])
    assert parameters[0] > 0.5 and remove_slide_offset(np.full(5, 4.0), np.array(4.0), parameters).min() > 3


def test_no_offset_is_removed_where_the_class_shifts_whole_slides():
    medians = np.random.default_rng(0).normal(-3, 0.3, 40)
    assert fit_slide_offset(medians[:20], medians[20:] + 1)[0] == 0
