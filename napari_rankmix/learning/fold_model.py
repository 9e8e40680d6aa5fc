"""One fold's trained model, and slide scoring for both evaluation and prediction."""

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, softmax
from torch import Tensor, nn

from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.results import Prediction
from napari_rankmix.domain.sampling import select_evenly_spaced, select_top_k
from napari_rankmix.learning.backbones import BACKBONES
from napari_rankmix.learning.backbones.base import Backbone
from napari_rankmix.learning.calibration import (
    CALIBRATION_FEATURE_COUNT,
    MIN_TOP_TILE_COUNT,
    TOP_FRACTIONS,
    compute_calibration_features,
    compute_class_logits,
    compute_top_k_means,
)
from napari_rankmix.learning.dataset import SlideBag
from napari_rankmix.learning.scaling import Scaler
from napari_rankmix.learning.scorers import LinearTileScorer, TileScorer, score_tiles, select_scorer_type
from napari_rankmix.learning.size_matching import MIN_SUBSET_COUNT, draw_subsets, equalize_variance
from napari_rankmix.learning.spatial_context import (
    LONE_TILE_QUANTILE,
    compute_map_logits,
    fit_slide_offset,
    remove_slide_offset,
    smooth_with_equal_variance,
)

NULL_SCORE_COUNT = 2048
SCORE_DECIMALS = 6
SLIDE_CONTEXT_FRACTION = 0.5
"""Of the map's context strength, for slide scores: the smallest lesions, with few lesion neighbours, decide those."""
MIN_AVERAGING_STRENGTH = 0.5
"""From this context strength on, a smoothed score is already a mean of several tiles."""
_seed_lock = threading.Lock()


def create_backbone(
    recipe: TrainRecipe,
    feature_count: int,
    output_count: int,
    seed: int = 0,
    scorer_type: type[TileScorer] = LinearTileScorer,
) -> Backbone:
    """Return the backbone of `recipe`, with random weights that depend only on `seed`. Thread-safe."""
    with _seed_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return BACKBONES[recipe.model](feature_count, output_count, scorer_type(feature_count, output_count))


def select_pooled_rows(ranks: np.ndarray, max_count: int | None) -> np.ndarray | slice:
    """Return the ascending indices of the rows to pool, given (m, outputs) `ranks`.

    These are `max_count` evenly spaced rows and the top-ranked rows of each output, or all rows if `max_count` is None
    or at least m.
    """
    if max_count is None or len(ranks) <= max_count:
        return slice(None)
    top_rows = [select_top_k(column, max_count // 32 + 1) for column in ranks.T]
    return np.unique(np.concatenate([select_evenly_spaced(len(ranks), max_count), *top_rows]))


class FoldReplica(nn.Module):
    """A backbone and a mean-pooling classifier, trained on one inner split of a fold's training patients."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        self.mean_pool = nn.utils.skip_init(LinearTileScorer, backbone.score.in_features, backbone.score.out_features)


class MapModel(nn.Module):
    """The tile scorer and spatial context of the model map, fitted on all of a fold's training patients.

    No slide is held out from `scorer`, so it has no part in slide scores, which could not be calibrated for it.
    """

    context: Tensor
    null_logits: Tensor
    """Both (2, outputs). See `compute_map_logits`."""
    slide_offset: Tensor
    """(3, outputs). See `remove_slide_offset`."""

    def __init__(self, scorer: TileScorer) -> None:
        super().__init__()
        self.scorer = scorer
        self.register_buffer("context", torch.zeros(2, scorer.out_features))
        self.register_buffer("null_logits", torch.zeros(2, scorer.out_features))
        self.register_buffer("slide_offset", torch.zeros(3, scorer.out_features))

    def calibrate_output(self, output: int, logit_samples: Sequence[np.ndarray], is_null: np.ndarray) -> None:
        """Fit the buffers of `output` to held-out slides' (n,) `logit_samples`; `is_null` slides lack its class."""
        medians = np.array([np.median(logits) for logits in logit_samples])
        parameters = fit_slide_offset(medians[is_null], medians[~is_null])
        null_logits = np.concatenate(
            [remove_slide_offset(logit_samples[i], medians[i], parameters) for i in np.flatnonzero(is_null).tolist()]
        )
        self.slide_offset[:, output] = torch.from_numpy(parameters)
        self.null_logits[:, output] = torch.tensor([null_logits.mean(), np.quantile(null_logits, LONE_TILE_QUANTILE)])

    def compute_logits(self, slide: SlideBag, scaler: Scaler) -> np.ndarray:
        """Return the (m, outputs) logits of the model map of `slide`."""
        logits = score_tiles([self.scorer], slide, slide.read_features(), scaler)[0]
        logits = remove_slide_offset(logits, np.median(logits, axis=0), self.slide_offset.numpy())
        return compute_map_logits(logits, slide.context_neighbors, self.context.numpy(), self.null_logits.numpy())


class SlideScores(NamedTuple):
    """The tile probabilities and the slide-level prediction of one slide."""

    tile_scores: np.ndarray
    """(m, outputs) probabilities."""
    prediction: Prediction


class FoldModel(nn.Module):
    """One fold's feature scaler, replicas, calibration and decision thresholds."""

    null_profile: Tensor
    """(fractions, outputs) expected profile of slides without the class. See `fit_null_profile`."""
    null_scores: Tensor
    """(`NULL_SCORE_COUNT`, outputs) sorted logits of held-out tiles from slides without the class."""
    weights: Tensor
    biases: Tensor
    class_thresholds: Tensor
    """(classes,), summing to 1. See `fit_class_thresholds`."""
    subset_size: Tensor
    """The tile count at which larger slides are scored; 0 to score them whole. See `size_matching`."""

    def __init__(
        self,
        recipe: TrainRecipe,
        classes: Classes,
        scaler: Scaler,
        replicas: Sequence[FoldReplica],
        map_model: MapModel | None = None,
    ) -> None:
        """Without `map_model`, as in format 1 and without a warm start, the map is the replicas' mean logit."""
        super().__init__()
        self.map_model = map_model
        self.recipe, self.classes, self.scaler = recipe, classes, scaler
        self.replicas = list(replicas)
        self.stored_members = nn.ModuleList(replicas)
        output_count = len(classes.scored)
        shapes = {
            "null_profile": (len(TOP_FRACTIONS), output_count),
            "null_scores": (NULL_SCORE_COUNT, output_count),
            "weights": (CALIBRATION_FEATURE_COUNT,),
            "biases": (len(classes.names),),
            "class_thresholds": (len(classes.names),),
            "subset_size": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    @classmethod
    def from_arrays(cls, recipe: TrainRecipe, classes: Classes, arrays: Mapping[str, np.ndarray]) -> FoldModel:
        """Invert `to_arrays`. Arrays stored in format 1 are accepted too."""
        arrays = _upgrade_format_1(arrays, classes) if "threshold" in arrays else arrays
        feature_count = len(arrays["scaler.mean"])
        replica_count = sum(name.endswith("mean_pool.bias") for name in arrays)
        scorer_type = select_scorer_type(any(".morphologies." in name for name in arrays))
        backbones = [
            create_backbone(recipe, feature_count, len(classes.scored), scorer_type=scorer_type)
            for _ in range(replica_count)
        ]
        map_model = MapModel(copy.deepcopy(backbones[0].score)) if "map_model.context" in arrays else None
        model = cls(recipe, classes, Scaler(feature_count), list(map(FoldReplica, backbones)), map_model)
        model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        return model

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the `state_dict` as NumPy arrays, for a safetensors file."""
        return {name: tensor.numpy() for name, tensor in self.state_dict().items()}

    @torch.no_grad()
    def compute_logits(
        self, slide: SlideBag, replicas: Sequence[FoldReplica] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (m, outputs) tile logits and (fractions + 2, outputs) slide logits, averaged over `replicas`.

        The slide logits are the profile, then the bag logits and the mean-pooling logits. By default all replicas are
        used.
        """
        replicas, features = replicas or self.replicas, slide.read_features()
        scorers = [replica.backbone.score for replica in replicas] + [replica.mean_pool for replica in replicas]
        logits_by_scorer = score_tiles(scorers, slide, features, self.scaler)
        tile_logits = sum(logits_by_scorer[1 : len(replicas)], logits_by_scorer[0]) / len(replicas)
        mean_pool_logits = np.mean(
            [column.mean(axis=0, dtype=float) for column in logits_by_scorer[len(replicas) :]], axis=0
        )
        smoothed, subset_size = self.smooth_logits(slide, tile_logits), int(self.subset_size)
        if subset_size and self.map_model is None:
            smoothed = equalize_variance(smoothed, slide.neighbors)
        is_subsampled = 0 < subset_size < len(tile_logits)
        subsets = draw_subsets(len(tile_logits), subset_size) if is_subsampled else np.arange(len(tile_logits))[None]
        bag_logits = []
        for subset in subsets[:MIN_SUBSET_COUNT]:
            rows = subset[select_pooled_rows(tile_logits[subset], self.recipe.max_tiles)]
            bag = self.scaler(features[rows])
            context = replicas[0].backbone.score.compute_context(slide, features, self.scaler, rows)
            bag_logits += [replica.backbone(bag, context=context)[0] for replica in replicas]
        subset_scores = smoothed[subsets.T].reshape(subsets.shape[1], -1)
        profiles = compute_top_k_means(subset_scores, self.get_min_top_count()).reshape(
            len(TOP_FRACTIONS), len(subsets), -1
        )
        return tile_logits, np.vstack(
            [profiles.mean(axis=1), torch.stack(bag_logits).mean(dim=0).numpy(), mean_pool_logits]
        )

    def smooth_logits(self, slide: SlideBag, tile_logits: np.ndarray) -> np.ndarray:
        """Average the (m, outputs) `tile_logits` of `slide` with their neighbours', as for its slide score."""
        if self.map_model is None:
            return slide.smooth_scores(tile_logits)
        strengths = SLIDE_CONTEXT_FRACTION * self.map_model.context[0].numpy()
        return smooth_with_equal_variance(tile_logits, slide.context_neighbors, strengths)

    def get_min_top_count(self) -> int:
        """Return the fewest tiles in a top-k mean of a slide's profile."""
        is_averaged = self.map_model is not None and self.map_model.context[0].min() >= MIN_AVERAGING_STRENGTH
        return 1 if is_averaged else MIN_TOP_TILE_COUNT

    def get_scored_tile_count(self, tile_count: int) -> int:
        """Return the number of tiles in a profile of `compute_logits`, for a slide of `tile_count` tiles."""
        return min(tile_count, int(self.subset_size) or tile_count)

    def compute_calibration_inputs(self, slide_logits: np.ndarray, tile_count: int) -> np.ndarray:
        """Return (`CALIBRATION_FEATURE_COUNT`, outputs) features, from the `slide_logits` of `compute_logits`."""
        return compute_calibration_features(
            slide_logits, self.get_scored_tile_count(tile_count), self.null_profile.numpy(), self.get_min_top_count()
        )

    def compute_probabilities(self, slide_logits: np.ndarray, tile_count: int) -> np.ndarray:
        """Return calibrated (classes,) probabilities, from the `slide_logits` of `compute_logits`."""
        calibration_inputs = self.compute_calibration_inputs(slide_logits, tile_count)
        return softmax(compute_class_logits(calibration_inputs[None], self.weights.numpy(), self.biases.numpy())[0])


def _upgrade_format_1(arrays: Mapping[str, np.ndarray], classes: Classes) -> dict[str, np.ndarray]:
    """Format 1 scored slides whole, applied `threshold` to a single output, and otherwise took the highest score."""
    upgraded, class_count = dict(arrays), len(classes.names)
    threshold = float(upgraded.pop("threshold"))
    thresholds = [1 - threshold, threshold] if len(classes.scored) == 1 else [1 / class_count] * class_count
    return upgraded | {"class_thresholds": np.array(thresholds, np.float32), "subset_size": np.zeros((), np.float32)}


def make_prediction(classes: Classes, probabilities: np.ndarray, class_thresholds: np.ndarray) -> Prediction:
    """Predict the class with the highest ratio of probability to threshold; both arguments are (classes,).

    The decision uses the rounded values that are reported, so that it can be repeated from a table row.
    """
    scores = [round(float(value), SCORE_DECIMALS) for value in probabilities]
    thresholds = [max(round(float(value), SCORE_DECIMALS), 10**-SCORE_DECIMALS) for value in class_thresholds]
    is_binary = len(classes.scored) == 1
    index = int(scores[1] >= thresholds[1]) if is_binary else int(np.argmax(np.divide(scores, thresholds)))
    return Prediction(
        predicted=classes.names[index],
        scores=dict(zip(classes.names, scores, strict=True)),
        threshold=thresholds[1 if is_binary else index],
        thresholds=dict(zip(classes.names, thresholds, strict=True)),
    )


def score_slide(models: Sequence[FoldModel], slide: SlideBag) -> SlideScores:
    """Return the mean probabilities of `models` for `slide`, and the prediction at their mean thresholds."""
    tile_probabilities, slide_probabilities = [], []
    for model in models:
        tile_logits, slide_logits = model.compute_logits(slide)
        if model.map_model is not None:
            tile_logits = model.map_model.compute_logits(slide, model.scaler)
        tile_probabilities.append(expit(tile_logits))
        slide_probabilities.append(model.compute_probabilities(slide_logits, slide.tile_count))
    thresholds = np.mean([model.class_thresholds.numpy() for model in models], axis=0, dtype=float)
    prediction = make_prediction(models[0].classes, np.mean(slide_probabilities, axis=0), thresholds)
    return SlideScores(np.mean(tile_probabilities, axis=0), prediction)
