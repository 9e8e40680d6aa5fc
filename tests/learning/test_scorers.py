"""The extension points: tile scorers, their context, and the registry of backbones."""

from typing import get_args

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from napari_rankmix.domain import recipes
from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.tile_labels import TileLabels
from napari_rankmix.learning import fold_model, fold_training, warm_start
from napari_rankmix.learning.backbones import BACKBONES
from napari_rankmix.learning.dataset import SlideBag
from napari_rankmix.learning.logistic import balance_weights, fit_logistic
from napari_rankmix.learning.scaling import Scaler
from napari_rankmix.learning.scorers import LinearTileScorer, TileScorer, score_tiles
from napari_rankmix.learning.tile_context import TileContext

CLASSES = Classes(("normal", "tumor"), "normal")


class NeighborScorer(TileScorer):
    """Linear in a tile's features and its right neighbour's. It has no `weight` for other modules to read."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.layer = torch.nn.Linear(2 * in_features, out_features)

    @classmethod
    def summarize_neighbors(cls, slide, features, scaler, rows):
        right_neighbors = slide.neighbors[0, rows]
        return scaler(features[np.where(right_neighbors >= 0, right_neighbors, rows)])

    def forward(self, features, context=None):
        return self.layer(torch.cat([features, features if context is None else context.values], dim=1))

    def fit(self, features, context, targets, weights, patient_count, directions):
        weight, bias = fit_logistic(
            torch.cat([features, context.values], 1), targets, balance_weights(targets, weights), 0.1
        )
        self.layer.load_state_dict({"weight": weight, "bias": bias})

    def get_linear_approximation(self):
        return sum(self.layer.weight.detach().chunk(2, dim=1)), self.layer.bias.detach()


class AlignmentScorer(NeighborScorer):
    """Fails unless each row arrives with its own context: a copy of the row, which mixing must keep equal to it."""

    @classmethod
    def summarize_neighbors(cls, slide, features, scaler, rows):
        return scaler(features[rows])

    def forward(self, features, context=None):
        assert torch.allclose(context.values, features) and len(context.coordinates) == len(features)
        return super().forward(features, context)


def make_slide(index, tile_count):
    """A grid ten wide. Odd slides are positive, with a lesion in the first six tiles, of which one is reviewed."""
    features = np.random.default_rng(index).standard_normal((tile_count, 8), np.float32)
    features[:6, :3] += 4 * (index % 2)
    tiles = Tiles(np.stack(np.divmod(np.arange(tile_count), 10)[::-1], axis=1) * 100, 100)
    label_array = np.array([[2], [index % 2], [1]], np.int32)
    return SlideBag(
        f"p{index}",
        index % 2,
        tile_count,
        features.view,
        tiles.find_neighbors(),
        TileLabels.from_array(label_array),
        tiles,
    )


def train_with_scorer(monkeypatch, scorer_type, **options):
    for module in (fold_model, warm_start):
        monkeypatch.setattr(module, "select_scorer_type", lambda has_morphologies: scorer_type)
    recipe = recipes.TrainRecipe(epochs=1, max_steps=6, members=1, max_tiles=24, **options)
    slides = [make_slide(index, 20 + 5 * index) for index in range(12)]
    return fold_training.TrainingSet(slides, CLASSES, recipe, lambda: None).train(recipe, 0, lambda *report: None)


def test_recipes_name_exactly_the_registered_backbones():
    assert set(get_args(recipes.BackboneName)) == set(BACKBONES)


@pytest.mark.parametrize("name", BACKBONES)
def test_every_backbone_trains_and_reloads_a_scorer_that_uses_neighbors(monkeypatch, name):
    model = train_with_scorer(monkeypatch, NeighborScorer, model=name)
    reloaded = fold_model.FoldModel.from_arrays(model.recipe, CLASSES, model.to_arrays())
    scores = fold_model.score_slide([reloaded], make_slide(101, 60)).tile_scores[:, 0]
    assert isinstance(reloaded.replicas[0].backbone.score, NeighborScorer)
    assert roc_auc_score(np.arange(60) < 6, scores) > 0.98


@pytest.mark.parametrize("mix", ["rankmix", "rankmix-distill", "direct", "shrink", "duplicate", "none"])
def test_context_stays_aligned_through_sampling_and_mixing(monkeypatch, mix):
    model = train_with_scorer(monkeypatch, AlignmentScorer, mix=mix, dropout=0)
    assert isinstance(model.replicas[0].backbone.score, AlignmentScorer)


def test_sampled_rows_keep_their_coordinates_and_their_dropped_neighbors():
    slide = make_slide(0, 30)
    context = NeighborScorer.compute_context(slide, slide.read_features(), Scaler(8), np.array([3, 25]))
    assert context.coordinates.tolist() == [[3, 0], [5, 2]]
    assert np.array_equal(context.values, slide.read_features()[[4, 26]])


@pytest.mark.parametrize(("weight", "expected"), [(0.25, [[1, 1], [np.nan, np.nan]]), (0.75, [[2, 2], [2, 2]])])
def test_a_mixed_bag_has_the_heavier_bags_coordinates(weight, expected):
    a, b = (TileContext(torch.full((count, 2), float(count)), torch.zeros(count, 0)) for count in (1, 2))
    np.testing.assert_array_equal(a.blend(b, weight).coordinates, expected)


@pytest.mark.parametrize("scorer_type", [LinearTileScorer, NeighborScorer])
def test_scoring_in_chunks_equals_scoring_the_whole_slide(scorer_type):
    torch.manual_seed(0)
    slide, scaler, scorers = make_slide(1, 1100), Scaler(8), [scorer_type(8, 2), LinearTileScorer(8, 2)]
    scaler.fit(torch.from_numpy(slide.read_features()))
    context = scorer_type.compute_context(slide, slide.read_features(), scaler, slice(None))
    expected = [scorer(scaler(slide.read_features()), context).detach().numpy() for scorer in scorers]
    np.testing.assert_allclose(score_tiles(scorers, slide, slide.read_features(), scaler), expected, atol=1e-5)
