"""`SlideBag`, one slide's features and labels for training, and cohort-wide tile sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.reviews import UNSURE_CODE, encode_targets
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.domain.tile_labels import NO_TILE_LABELS, TileLabels
from napari_rankmix.learning.spatial_context import find_nearest_neighbors

COHORT_SAMPLE_ROW_COUNT = 24_000
MAX_SAMPLE_ROWS_PER_SLIDE = 256
MAX_ANNOTATED_TILES_PER_CLASS = 48
MAX_REVIEWED_TILES_PER_CLASS = 256


class RankOffset(IntEnum):
    """Added to a labelled tile's logit when ranking. It exceeds any logit, so that the label decides the rank."""

    CONFIRMED = 10_000
    REJECTED = -10_000


def is_rejected(ranks: np.ndarray) -> np.ndarray:
    """Return which of `ranks`, each a logit plus its offset, include `RankOffset.REJECTED`."""
    return ranks <= RankOffset.REJECTED / 2


@dataclass(frozen=True, eq=False)
class SlideBag:
    """The labels and tile positions of one slide with m tiles, and a lazy reader of its features."""

    patient_id: str
    label: int | None
    """An index into the class names; None if only the tile labels may be used for training."""
    tile_count: int
    read_features: Callable[[], np.ndarray]
    """The (m, d) features as stored. Callers must not write to them."""
    neighbors: np.ndarray | None = None
    """The result of `Tiles.find_neighbors`; None for a bag without coordinates."""
    tile_labels: TileLabels = NO_TILE_LABELS
    tiles: Tiles | None = None
    """The tiles' positions; None for a bag without coordinates."""

    @cached_property
    def context_neighbors(self) -> np.ndarray | None:
        """(neighbours, m) rows for spatial context, -1 for none: by distance if `tiles` is known, else `neighbors`."""
        return self.neighbors if self.tiles is None else find_nearest_neighbors(self.tiles)

    def select_training_labels(self) -> TileLabels:
        """Return the tile labels to train on: for each class, a bounded number of reviewed and of annotated tiles."""
        codes, is_reviewed = self.tile_labels.codes, self.tile_labels.is_reviewed
        groups = [
            (np.flatnonzero((codes == code) & (is_reviewed == from_review)), max_count)
            for code in np.unique(codes[codes != UNSURE_CODE])
            for from_review, max_count in ((True, MAX_REVIEWED_TILES_PER_CLASS), (False, MAX_ANNOTATED_TILES_PER_CLASS))
        ]
        indices = [index for group, max_count in groups for index in group[select_evenly_spaced(len(group), max_count)]]
        return self.tile_labels.select_entries(np.array(indices, int))

    def smooth_scores(self, scores: np.ndarray) -> np.ndarray:
        """Average each tile's (m, k) `scores` with the mean of its neighbours' scores.

        This fixed smoothing serves models without a fitted context: those of format 1, and those with no warm start.
        """
        if self.neighbors is None:
            return scores
        neighbor_sums = np.vstack([scores, np.zeros_like(scores[:1])]).take(self.neighbors, axis=0).sum(axis=0)
        neighbor_counts = (self.neighbors >= 0).sum(axis=0, dtype=np.float32)[:, None]
        return np.where(neighbor_counts > 0, (scores + neighbor_sums / neighbor_counts.clip(1)) / 2, scores)

    def get_rank_offsets(self, classes: Classes) -> np.ndarray:
        """Return (m, outputs) offsets to the tile logits: a `RankOffset` for labelled tiles, and 0 for the others."""
        rows, codes = self.tile_labels.rows, self.tile_labels.codes
        offsets = np.zeros((self.tile_count, len(classes.scored)), np.float32)
        offsets[rows] = np.where(encode_targets(codes, classes), RankOffset.CONFIRMED, RankOffset.REJECTED)
        return offsets


def select_sample_rows(slide: SlideBag, slide_count: int) -> np.ndarray:
    """Return the evenly spaced row indices that `slide` contributes to a sample of `slide_count` slides."""
    return select_evenly_spaced(
        slide.tile_count, min(MAX_SAMPLE_ROWS_PER_SLIDE, max(8, COHORT_SAMPLE_ROW_COUNT // slide_count))
    )


def sample_features(slides: Sequence[SlideBag]) -> list[Tensor]:
    """Return each slide's unscaled (n, d) features at `select_sample_rows`."""
    return [torch.from_numpy(slide.read_features()[select_sample_rows(slide, len(slides))]) for slide in slides]
