"""Feature re-calibration multiple instance learning (FRMIL)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_rankmix.learning.backbones.base import Backbone
from napari_rankmix.learning.scorers import TileScorer


class FRMIL(Backbone):
    """Subtraction of the critical row, a depthwise convolution over the rows as an image, and single-query attention.

    The result depends on the order of the rows, which should be sorted by (y, x).

    Parameters
    ----------
    features : int
        d, the number of features of a tile.
    outputs : int
        The number of logits: one for each class but the negative one, whose target is all zeros.
    scorer : TileScorer, optional
        The score function, from d features to `outputs` logits. By default a linear layer.
    """

    loss_weight = 1 / 3
    mixing_beta = (0.1, 0.1)
    trains_on_class_pairs = True
    HEAD_COUNT = 8

    def __init__(self, features: int, outputs: int, scorer: TileScorer | None = None) -> None:
        super().__init__(features, outputs, scorer)
        channel_count = -(-features // self.HEAD_COUNT) * self.HEAD_COUNT
        self.position = nn.Conv2d(channel_count, channel_count, 3, padding=1, groups=channel_count)
        self.token = nn.Parameter(torch.randn(channel_count) * 0.02)
        self.query, self.key, self.value, self.output = (nn.Linear(channel_count, channel_count) for _ in range(4))
        self.classify = nn.Linear(channel_count, outputs)

    def pool(self, bag: Tensor, critical: Tensor, best: Tensor) -> Tensor:
        """Return (outputs,) slide logits. The query is the `critical` row with the highest logit in `best`."""
        channel_count, side = len(self.token), math.isqrt(len(bag) - 1) + 1
        bag = F.pad(bag, (0, channel_count - bag.shape[1])) if channel_count > bag.shape[1] else bag
        critical_features = bag[critical[best.argmax()]]
        residual = torch.cat([bag, bag[: side * side - len(bag)]]).sub_(critical_features).relu_()
        query = self.query(critical_features)
        # Keys and values are linear, so the key matrix goes into the query and the value matrix follows the pooling.
        # A key's bias shifts all of a head's logits alike, which softmax ignores.
        folded_queries = torch.einsum(
            "hk,hkd->hd", query.view(self.HEAD_COUNT, -1), self.key.weight.view(self.HEAD_COUNT, -1, channel_count)
        )
        pooled = self._compute_attention(residual, side, folded_queries / math.sqrt(channel_count))
        values = torch.einsum("hd,hkd->hk", pooled, self.value.weight.view(self.HEAD_COUNT, -1, channel_count))
        attended = query + values.flatten() + self.value.bias
        return self.classify(attended + self.output(attended).relu())

    def _compute_attention(self, residual: Tensor, side: int, folded_queries: Tensor) -> Tensor:
        """Return each head's (heads, channels) attention-weighted mean of the token and the convolved `residual`.

        The convolved rows are never materialised. The convolution is a sum of nine shifts, each scaled by channel. The
        scales fold into `folded_queries`, and the shifts act on the logits and the attention, which have 8 channels
        instead of d.
        """
        kernel_weights = self.position.weight.flatten(1).T + F.one_hot(torch.tensor(4), 9).to(residual)[:, None]
        assert self.position.bias is not None
        logits_by_offset = (folded_queries[:, None] * kernel_weights).flatten(0, 1) @ residual.T
        logits = F.fold(logits_by_offset.view(self.HEAD_COUNT, 9, -1).flip(1), (side, side), 3, padding=1).flatten(1)
        all_logits = torch.cat([(folded_queries @ (self.token - self.position.bias))[:, None], logits], dim=1)
        token_attention, row_attention = all_logits.softmax(dim=1).split([1, side * side], dim=1)
        shifted = F.unfold(row_attention.reshape(self.HEAD_COUNT, 1, side, side), 3, padding=1).flip(1)
        pooled = ((shifted.flatten(0, 1) @ residual).view(self.HEAD_COUNT, 9, -1) * kernel_weights).sum(dim=1)
        return pooled + token_attention * self.token + (1 - token_attention) * self.position.bias
