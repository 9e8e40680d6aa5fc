"""Tile scorers: from a tile's features and neighbours to its logits, whose sigmoid is the heatmap."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_rankmix.learning.dataset import SlideBag
from napari_rankmix.learning.logistic import MAX_ITERATIONS, balance_weights, fit_logistic
from napari_rankmix.learning.scaling import CHUNK_ROWS, Scaler
from napari_rankmix.learning.tile_context import TileContext

RIDGE_COEFFICIENT = 2.0
"""The linear warm start's ridge penalty, times the patient count, relative to the features' mean variance."""
MAX_MORPHOLOGY_COUNT = 4
UNUSED_MORPHOLOGY_BIAS = -30.0


class TileScorer(nn.Module, ABC):
    """The score function of a backbone. Training and prediction use it only through these methods.

    A subclass is constructed as `cls(in_features, out_features)`. A row's logits may depend only on that row of the
    features and of the context, since bags are sampled, mixed and split into chunks.

    Attributes
    ----------
    in_features : int
        d, the number of features of a tile.
    out_features : int
        The number of outputs: one for each class but the negative one.
    """

    in_features: int
    out_features: int

    @abstractmethod
    def forward(self, features: Tensor, context: TileContext | None = None) -> Tensor:
        """Return (m, outputs) logits of scaled (m, d) `features`.

        `context` is None for rows that are not a slide's tiles, such as ReMix's prototypes.
        """

    @abstractmethod
    def fit(
        self,
        features: Tensor,
        context: TileContext,
        targets: Tensor,
        weights: Tensor,
        patient_count: int,
        directions: Tensor,
    ) -> None:
        """Warm-start the parameters on (n, d) tiles from `patient_count` patients.

        `targets` and `weights` are (n, outputs); a weight of 0 means that the label is unknown. `directions` is
        (outputs, morphologies, d), from `PseudoLabeler`: each gives scores of unit variance, or is zero if unused.
        """

    @abstractmethod
    def get_linear_approximation(self) -> tuple[Tensor, Tensor]:
        """Return an (outputs, d) weight and an (outputs,) bias from which a bag classifier can start."""

    @classmethod
    def summarize_neighbors(cls, slide: SlideBag, features: np.ndarray, scaler: Scaler, rows: np.ndarray) -> Tensor:
        """Return (len(rows), c) `TileContext.values`, from all of the slide's unscaled (m, d) `features`.

        It has no learned parameters, so training computes it once. `slide.neighbors` may be None.
        """
        return torch.zeros(len(rows), 0)

    @classmethod
    def compute_context(
        cls, slide: SlideBag, features: np.ndarray, scaler: Scaler, rows: np.ndarray | slice
    ) -> TileContext:
        """Return the context of `rows` of `slide`, whose unscaled (m, d) features are `features`."""
        rows = np.arange(*rows.indices(len(features))) if isinstance(rows, slice) else rows
        coordinates = (
            np.full((len(rows), 2), np.nan) if slide.tiles is None else slide.tiles.xy[rows] / slide.tiles.size
        )
        return TileContext(
            torch.as_tensor(coordinates, dtype=torch.float32), cls.summarize_neighbors(slide, features, scaler, rows)
        )

    def score_critical_rows(self, features: Tensor, context: TileContext | None = None) -> Tensor:
        """Return (outputs,) logits: output k of row k of the (outputs, d) `features`."""
        return self(features, context).diagonal()


class LinearTileScorer(TileScorer, nn.Linear):
    """The papers' score function: one linear layer on a tile's own features. It ignores the context."""

    def forward(self, features: Tensor, context: TileContext | None = None) -> Tensor:
        """Return (m, outputs) logits of scaled (m, d) `features`."""
        return nn.Linear.forward(self, features)

    def fit(
        self,
        features: Tensor,
        context: TileContext,
        targets: Tensor,
        weights: Tensor,
        patient_count: int,
        directions: Tensor,
    ) -> None:
        """Fit a class-balanced logistic regression, with a ridge penalty towards each output's first direction."""
        ridge_penalty = _compute_ridge_penalty(features, patient_count)
        weight, bias = fit_logistic(
            features, targets, balance_weights(targets, weights), ridge_penalty, directions[:, 0]
        )
        self.load_state_dict({"weight": weight, "bias": bias})

    def get_linear_approximation(self) -> tuple[Tensor, Tensor]:
        """Return the layer's weight and bias, for which the approximation is exact."""
        return self.weight.detach(), self.bias.detach()

    def score_critical_rows(self, features: Tensor, context: TileContext | None = None) -> Tensor:
        """Return (outputs,) logits without computing the off-diagonal products."""
        return (features * self.weight).sum(dim=1) + self.bias


class MixtureTileScorer(TileScorer):
    """A soft maximum over `MAX_MORPHOLOGY_COUNT` linear layers per output, one per morphology of its class."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.morphologies = nn.Linear(in_features, out_features * MAX_MORPHOLOGY_COUNT)

    def forward(self, features: Tensor, context: TileContext | None = None) -> Tensor:
        """Return (m, outputs) logits of scaled (m, d) `features`."""
        logits: Tensor = self.morphologies(features)
        return logits.unflatten(1, (self.out_features, MAX_MORPHOLOGY_COUNT)).logsumexp(dim=2)

    def fit(
        self,
        features: Tensor,
        context: TileContext,
        targets: Tensor,
        weights: Tensor,
        patient_count: int,
        directions: Tensor,
    ) -> None:
        """Minimise the class-balanced ridge cross-entropy, with a penalty towards `directions`, one for each layer."""
        prior_weight = directions.flatten(0, 1)
        bias = torch.where(prior_weight.any(dim=1), -2.0, UNUSED_MORPHOLOGY_BIAS)
        self.morphologies.load_state_dict({"weight": prior_weight, "bias": bias})
        ridge_penalty, weights = _compute_ridge_penalty(features, patient_count), balance_weights(targets, weights)
        optimizer = torch.optim.LBFGS(
            self.parameters(), max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(self(features), targets, weights, reduction="sum")
            loss = loss + ridge_penalty / 2 * (self.morphologies.weight - prior_weight).square().sum()
            loss.backward()
            return loss.detach()

        optimizer.step(compute_loss)
        optimizer.zero_grad()

    def get_linear_approximation(self) -> tuple[Tensor, Tensor]:
        """Return the layer of each output's first morphology, which is its commonest."""
        weight, bias = self.morphologies.weight.detach(), self.morphologies.bias.detach()
        return weight[::MAX_MORPHOLOGY_COUNT], bias[::MAX_MORPHOLOGY_COUNT]


def _compute_ridge_penalty(features: Tensor, patient_count: int) -> float:
    return RIDGE_COEFFICIENT / patient_count * float(features.var(dim=0).mean())


def select_scorer_type(has_morphologies: bool) -> type[TileScorer]:
    """Return the scorer of a fold, given whether `find_morphologies` found several in one of its classes."""
    return MixtureTileScorer if has_morphologies else LinearTileScorer


@torch.no_grad()
def score_tiles(
    scorers: Sequence[TileScorer], slide: SlideBag, features: np.ndarray, scaler: Scaler
) -> list[np.ndarray]:
    """Return each scorer's (m, outputs) logits, in one pass over the slide's unscaled (m, d) `features`."""
    if all(type(scorer) is LinearTileScorer for scorer in scorers):
        # Linear layers absorb the scaling and share one matrix product.
        weights, biases = zip(*(scorer.get_linear_approximation() for scorer in scorers), strict=True)
        logits = scaler.project(features, torch.cat(weights))
        logits += torch.cat(biases).numpy()
        return np.split(logits, len(scorers), axis=1)
    chunks, scorer_types = [], {type(scorer) for scorer in scorers}
    for start in range(0, len(features), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        scaled = scaler(features[rows])
        contexts = {cls: cls.compute_context(slide, features, scaler, rows) for cls in scorer_types}
        chunks.append(torch.stack([scorer(scaled, contexts[type(scorer)]) for scorer in scorers]))
    return list(torch.cat(chunks, dim=1).numpy())
