"""Tile queries for the gallery: by score, by ensemble agreement or by feature similarity."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.analysis.worklist import WorklistItem
from napari_rankmix.domain.reviews import ARTEFACT, ReviewKey
from napari_rankmix.domain.sampling import select_evenly_spaced, select_top_k
from napari_rankmix.pipeline.run_outputs import RunOutputs, SlideOutputs

MAX_COMPARED_TILES = 200_000
"""The maximum number of tiles whose features a "similar" query reads; those nearest in score are preferred."""


@dataclass(frozen=True)
class GalleryQuery:
    """A request for `count` tiles. "top" and "bottom" rank by score `column`, and "split" by lowest agreement."""

    kind: Literal["top", "bottom", "split", "similar"]
    column: int = 0
    count: int = 12
    slide_id: str | None = None
    """None for the whole cohort."""
    reference_key: ReviewKey | None = None
    """The tile that a "similar" query compares with."""


def query_patches(run_outputs: RunOutputs, review_index: ReviewIndex, query: GalleryQuery) -> list[WorklistItem]:
    """Return the matching tiles, best first, each with its caption as `reason`. Artefact tiles are excluded."""
    slide_ids = [query.slide_id] if query.slide_id else list(run_outputs.project.slides)
    scorer = (
        _SimilarityScorer(run_outputs, query.reference_key, len(slide_ids))
        if query.kind == "similar" and query.reference_key
        else None
    )
    items = [
        item for slide_id in slide_ids for item in _query_slide(run_outputs, review_index, query, slide_id, scorer)
    ]
    return sorted(items, key=lambda item: -item.priority)[: query.count]


class _SimilarityScorer:
    """Cosine similarity of standardized tile features to those of a reference tile."""

    def __init__(self, run_outputs: RunOutputs, reference_key: ReviewKey, slide_count: int) -> None:
        self._store = run_outputs.project.require_bag_store(
            run_outputs.bag_store.key if run_outputs.bag_store else None
        )
        self._max_tiles_per_slide = MAX_COMPARED_TILES // slide_count + 1
        outputs = run_outputs.read_slide_outputs(reference_key.slide_id)
        assert reference_key.box is not None and outputs.tiles is not None
        rows = outputs.tiles.find_overlapping_rows(reference_key.box)
        slide_ids = list(self._store.read_all_metadata(run_outputs.project.slides))
        sample = np.vstack(
            [self._sample_features(slide_ids[i]) for i in select_evenly_spaced(len(slide_ids), 32)]
        ).astype(np.float32)
        self._mean = sample.mean(axis=0)
        self._deviation = sample.std(axis=0) + 0.05 * sample.std() + 1e-9
        self._reference_vector = self._read_unit_vectors(reference_key.slide_id, rows).mean(axis=0)
        self._reference_scores = None if outputs.scores is None else outputs.scores[rows].mean(axis=0)

    def __call__(self, slide_id: str, outputs: SlideOutputs, tile_count: int) -> np.ndarray:
        """Return the (tile_count,) similarities of a slide's tiles; -inf for those that were not compared."""
        candidate_rows = (
            select_evenly_spaced(tile_count, self._max_tiles_per_slide)
            if outputs.scores is None or self._reference_scores is None
            else select_top_k(-np.abs(outputs.scores - self._reference_scores).sum(axis=1), self._max_tiles_per_slide)
        )
        similarities = np.full(tile_count, -np.inf)
        similarities[np.sort(candidate_rows)] = (
            self._read_unit_vectors(slide_id, np.sort(candidate_rows)) @ self._reference_vector
        )
        return similarities

    def _sample_features(self, slide_id: str) -> np.ndarray:
        metadata = self._store.read_metadata(slide_id)
        return self._store.read_feature_rows(slide_id, select_evenly_spaced(metadata.tile_count if metadata else 0, 32))

    def _read_unit_vectors(self, slide_id: str, rows: np.ndarray) -> np.ndarray:
        vectors = (self._store.read_feature_rows(slide_id, rows) - self._mean) / self._deviation
        return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)


def _query_slide(
    run_outputs: RunOutputs,
    review_index: ReviewIndex,
    query: GalleryQuery,
    slide_id: str,
    scorer: _SimilarityScorer | None,
) -> Iterator[WorklistItem]:
    outputs = run_outputs.read_slide_outputs(slide_id)
    if outputs.tiles is None:
        return
    if scorer:
        display_values = priorities = scorer(slide_id, outputs, len(outputs.tiles))
    elif query.kind == "split" and outputs.votes is not None:
        display_values = outputs.votes.agreement
        priorities = -display_values.astype(float)
    elif query.kind in ("top", "bottom") and outputs.scores is not None:
        display_values = outputs.scores[:, query.column]
        priorities = display_values * (1 if query.kind == "top" else -1)
    else:
        return
    for box in (box for box, label in review_index.get_tile_labels(slide_id).items() if label == ARTEFACT):
        priorities[outputs.tiles.find_overlapping_rows(box)] = -np.inf
    for row in select_top_k(priorities, query.count).tolist():
        if np.isfinite(priorities[row]):
            caption = (
                f"{display_values[row]} of {outputs.votes.counts[row].sum()}"
                if query.kind == "split" and outputs.votes
                else f"{display_values[row]:.2f}"
            )
            yield WorklistItem(
                ReviewKey(slide_id, "tile", outputs.tiles.get_box(row)), caption, row, float(priorities[row])
            )
