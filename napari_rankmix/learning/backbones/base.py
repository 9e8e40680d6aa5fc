"""The backbone base class: the score function, critical row selection and the loss."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_rankmix.learning.scorers import LinearTileScorer, TileScorer
from napari_rankmix.learning.tile_context import TileContext


class Backbone(nn.Module, ABC):
    """A network from a bag of m tiles to slide logits. A subclass implements `pool`.

    Parameters
    ----------
    features : int
        d, the number of features of a tile.
    outputs : int
        The number of logits: one for each class but the negative one, whose target is all zeros.
    scorer : TileScorer, optional
        The score function, from d features to `outputs` logits. By default a linear layer.

    Attributes
    ----------
    score : TileScorer
        `score(bag)` gives (m, outputs) tile logits of an (m, d) bag. Their sigmoid is the heatmap.
    loss_weight : float
        The factor on each of the two terms of `loss`.
    mixing_beta : tuple of float
        The parameters of the Beta distribution from which training draws the mixing weight.
    trains_on_class_pairs : bool
        Whether a training step draws two bags of different classes, instead of taking the bags in shuffled order.
    """

    loss_weight = 1 / 2
    mixing_beta = (0.1, 1.0)
    trains_on_class_pairs = False

    def __init__(self, features: int, outputs: int, scorer: TileScorer | None = None) -> None:
        super().__init__()
        self.score: TileScorer = LinearTileScorer(features, outputs) if scorer is None else scorer

    def forward(
        self, bag: Tensor, priority: Tensor | None = None, context: TileContext | None = None
    ) -> tuple[Tensor, Tensor]:
        """Score one bag. An output's critical row is the tile with its highest logit.

        Parameters
        ----------
        bag : Tensor
            (m, d) features, with m >= 1 and no batch dimension.
        priority : Tensor, optional
            (m, outputs) offsets that are added to the tile logits only to choose the critical rows.
        context : TileContext, optional
            The positions and neighbourhood summaries of the m rows, passed to the score function.

        Returns
        -------
        bag_logits : Tensor
            (outputs,) logits of the slide.
        critical_logits : Tensor
            (outputs,) tile logit of each output's critical row, without `priority`.
        """
        with torch.no_grad():
            ranks = self.score(bag, context) if priority is None else self.score(bag, context) + priority
            best, critical = ranks.max(dim=0)
        # The maximum has a gradient through one row only, so only that row is scored with one.
        critical_logits = self.score.score_critical_rows(bag[critical], None if context is None else context[critical])
        return self.pool(bag, critical, best), critical_logits

    def loss(
        self, bag: Tensor, target: Tensor, priority: Tensor | None = None, context: TileContext | None = None
    ) -> Tensor:
        """Compute the training loss of one bag.

        Parameters
        ----------
        bag : Tensor
            (m, d) features.
        target : Tensor
            (outputs,) floats in [0, 1]. A mixed bag has soft targets.
        priority : Tensor, optional
            (m, outputs) offsets that are added to the tile logits only to choose the critical rows.
        context : TileContext, optional
            The positions and neighbourhood summaries of the m rows, passed to the score function.

        Returns
        -------
        Tensor
            A scalar: `loss_weight` times the summed binary cross-entropies of the two results of `forward`.
        """
        bag_logits, critical_logits = self(bag, priority, context)
        bce = F.binary_cross_entropy_with_logits
        return self.loss_weight * (bce(bag_logits, target) + bce(critical_logits, target))

    @abstractmethod
    def pool(self, bag: Tensor, critical: Tensor, best: Tensor) -> Tensor:
        """Pool the tiles into slide logits.

        Parameters
        ----------
        bag : Tensor
            (m, d) features.
        critical : Tensor
            (outputs,) int64 index of each output's critical row.
        best : Tensor
            (outputs,) logits of those rows plus their `priority`, without a gradient.

        Returns
        -------
        Tensor
            (outputs,) logits of the slide.
        """

    def warm_start_pooling(self) -> None:
        """Initialise the pooling layers from the warm-started `score`. By default they stay random."""
