"""Tile positions and neighbourhood summaries, kept aligned with the features through sampling and mixing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from napari_rankmix.learning.mixing import blend_bags, pad_rows


@dataclass(frozen=True, eq=False)
class TileContext:
    """The positions and neighbourhood summaries of the m rows of a bag.

    Attributes
    ----------
    coordinates : Tensor
        (m, 2) x and y of each tile's top-left corner, in tile sides from the slide's origin; NaN where unknown.
    values : Tensor
        (m, c) from `TileScorer.summarize_neighbors`. They are computed on the whole slide, so that a tile keeps
        its neighbours' summary when sampling drops them. c is 0 for a scorer that uses none.
    """

    coordinates: Tensor
    values: Tensor

    def __getitem__(self, rows: Tensor | slice) -> TileContext:
        return TileContext(self.coordinates[rows], self.values[rows])

    def to(self, device: torch.device) -> TileContext:
        """Return this context on `device`."""
        return TileContext(self.coordinates.to(device), self.values.to(device))

    def blend(self, other: TileContext, weight: float) -> TileContext:
        """Return the context of `blend_bags(a, b, weight)`, where `self` is that of a and `other` that of b.

        Values are blended as the features are. Positions on two slides have no mean, so the heavier bag's are kept.
        """
        values = blend_bags(self.values, other.values, weight)
        return TileContext(pad_rows((other if weight > 0.5 else self).coordinates, len(values), torch.nan), values)


def concatenate_contexts(contexts: Sequence[TileContext]) -> TileContext:
    """Return the context of the bags' concatenated rows."""
    return TileContext(
        torch.cat([context.coordinates for context in contexts]), torch.cat([context.values for context in contexts])
    )
