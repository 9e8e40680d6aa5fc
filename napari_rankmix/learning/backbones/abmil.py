"""Attention-based multiple instance learning (ABMIL)."""

from torch import Tensor, nn

from napari_rankmix.learning.backbones.base import Backbone
from napari_rankmix.learning.scorers import TileScorer

ATTENTION_SIZE = 128


class GatedABMIL(Backbone):
    """Gated attention pooling, with a separate score function that is trained by the max-pooling loss.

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
        self.embed = nn.Linear(features, 4 * ATTENTION_SIZE)
        self.gates = nn.Linear(4 * ATTENTION_SIZE, 2 * ATTENTION_SIZE)
        self.attend = nn.Linear(ATTENTION_SIZE, 1)
        self.classify = nn.Linear(4 * ATTENTION_SIZE, outputs)

    def pool(self, bag: Tensor, critical: Tensor, best: Tensor) -> Tensor:
        """Return (outputs,) slide logits of the attention-weighted mean embedding. Only `bag` is used."""
        embedded = self.embed(bag).relu_()
        value, gate = self.gates(embedded).chunk(2, dim=1)
        return self.classify(self.attend(value.tanh() * gate.sigmoid())[:, 0].softmax(dim=0) @ embedded)
