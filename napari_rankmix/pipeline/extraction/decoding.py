"""Slide layout computation and tile batch decoding, in a thread or a decoder process. Must not import torch."""

import threading
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from napari_rankmix.domain.geometry import Pixels, Tiles
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.pipeline.extraction.tile_source import SlideLayout, SlideRequest, TileSource
from napari_rankmix.slides.augmentation import MAX_BLUR_PX, blur_and_fade
from napari_rankmix.slides.pyramid import CHUNK_PX
from napari_rankmix.slides.stain import StainNormalizer

MAX_OPEN_SLIDES = 8


class BatchTask(NamedTuple):
    """A batch of tiles to decode from one slide."""

    request: SlideRequest
    rows: np.ndarray
    """(n,): the indices by which the result identifies the tiles."""
    tiles: Tiles
    """The n tiles, in the order of `rows`."""
    normalizer: StainNormalizer
    augmentation_seed: int | None = None
    """If set, the tiles are blurred and faded after normalisation."""

    def get_pending_normalizer(self) -> StainNormalizer:
        """Return the normalisation that remains to be applied to the result of `Decoder.decode_batch`."""
        return self.normalizer if self.augmentation_seed is None else StainNormalizer()


def _get_cache_key(request: SlideRequest) -> tuple[object, ...]:
    return request.path, request.slide.mpp


class Decoder:
    """Reads slides for one recipe, and keeps the most recent ones open. Threads may share it."""

    def __init__(self, recipe: FeatureRecipe, chunk_px: int = CHUNK_PX) -> None:
        self._recipe, self._chunk_px = recipe, chunk_px
        cache: LRUCache[Any, TileSource] = LRUCache(MAX_OPEN_SLIDES)
        self._open_cached = cached(cache, key=_get_cache_key, condition=threading.Condition())(
            lambda request: TileSource(request.path, request.slide, recipe, chunk_px=chunk_px)
        )

    def compute_layout(self, request: SlideRequest, progress: Progress = ignore_progress) -> SlideLayout:
        """Return the slide's layout, or raise `SlideError`. `progress` reports on building missing levels."""
        # Not the cached source, which would keep the low-resolution image and masks in memory.
        return TileSource(request.path, request.slide, self._recipe, progress, self._chunk_px).compute_layout()

    def decode_batch(self, task: BatchTask) -> tuple[np.ndarray, Pixels]:
        """Return those of `task.rows` that are intact, and their (n, side, side, RGB) pixels."""
        indices, pixels = self._open_cached(task.request).read_tiles(range(len(task.rows)), task.tiles)
        if task.augmentation_seed is not None and indices:
            # Stage pooling sees half the resolution, so the same blur in microns is half as many pixels.
            max_blur_px = MAX_BLUR_PX / 2 if self._recipe.pooling == "stages" else MAX_BLUR_PX
            pixels = blur_and_fade(task.normalizer(pixels), np.random.default_rng(task.augmentation_seed), max_blur_px)
        return task.rows[indices], pixels
