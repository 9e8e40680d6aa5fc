"""Dual-stream multiple instance learning (DSMIL)."""

import math

import torch
from torch import Tensor, nn

from napari_rankmix.learning.backbones.base import Backbone
from napari_rankmix.learning.scorers import TileScorer

ATTENTION_SIZE = 128


class DSMIL(Backbone):
    """Attention by similarity to each class's critical row.

    Parameters
    ----------
    features : int
        d, the number of features of a tile.
    outputs : int
        The number of logits: one for each class but the negative one, whose target is all zeros.
    scorer : TileScorer, optional
        The score function, from d features to `outputs` logits. By default a linear layer.
    """

    def __init__(self, features: int, outputs: int, scorer: TileScorer | None = None) -> None:
        super().__init__(features, outputs, scorer)
        self.query = nn.Sequential(
            nn.Linear(features, ATTENTION_SIZE),
            nn.ReLU(inplace=True),
            nn.Linear(ATTENTION_SIZE, ATTENTION_SIZE),
            nn.Tanh(),
        )
        self.classify = nn.Linear(outputs * features, outputs)

    def pool(self, bag: Tensor, critical: Tensor, best: Tensor) -> Tensor:
        """Return (outputs,) slide logits of one attention-weighted mean for each `critical` row."""
        queries = self.query(bag)
        attention = (queries[critical] @ queries.T / math.sqrt(ATTENTION_SIZE)).softmax(dim=1)
        return self.classify((attention @ bag).flatten())

    def warm_start_pooling(self) -> None:
        """Initialise `classify` to apply the linear approximation of `score` to each output's pooled features."""
        weight, bias = self.score.get_linear_approximation()
        self.classify.load_state_dict({"weight": torch.block_diag(*weight), "bias": bias})
