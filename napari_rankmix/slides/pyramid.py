"""A format-independent image pyramid with levels exactly 2x apart, decoded on demand into an LRU cache."""

import io
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image, ImageCms

from napari_rankmix.domain.geometry import Pixels, Rect
from napari_rankmix.slides.source import BACKGROUND_VALUE, SlideSource, downsample_pixels

CACHE_BYTES = 384 << 20
CHUNK_PX = 512
MAX_COARSEST_SIDE_PX = 512
"""The coarsest level is the first whose longer side is at most this."""
MAX_REDUCTION = 8
"""JPEG decodes at a half, a quarter or an eighth of its size."""


class Region(NamedTuple):
    """Decoded (height, width, 3) uint8 pixels of one level."""

    pixels: Pixels
    corrupt_rects: list[Rect]
    """Undecodable areas, filled with `BACKGROUND_VALUE`, in the level's pixels."""


type ChunkKey = tuple[object, int, int, int]
_chunk_cache: LRUCache[ChunkKey, Region] = LRUCache(CACHE_BYTES, getsizeof=lambda region: region.pixels.nbytes)


def trim_chunk_cache(max_bytes: int) -> None:
    """Evict the least recently used chunks until at most `max_bytes` remain. No other thread may be reading."""
    while _chunk_cache.currsize > max_bytes:
        _chunk_cache.popitem()


@cache
def _get_decoder_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the thread pool for `process_id`, since a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(min(8, os.cpu_count() or 1), "rankmix-decode")


class Pyramid:
    """A thread-safe, multi-resolution view of a slide.

    Pixel (i, j) of level k is the mean of the 2^k square of level-0 pixels that starts at 2^k (i, j). A chunk is an
    integer number of the file's blocks, so that each block is decoded once.
    """

    def __init__(self, path: Path, source: SlideSource, *, display: bool = False, chunk_px: int = CHUNK_PX) -> None:
        self.path = path
        self._chunk_px = chunk_px
        self.source = source
        self.width, self.height = source.levels[1].size
        self.level_count = 1 + max(0, math.ceil(math.log2(max(self.width, self.height) / MAX_COARSEST_SIDE_PX)))
        self._display_transform = (
            _create_display_transform(source.icc_profile) if display and source.icc_profile else None
        )
        file_stat = path.stat()
        self._cache_key = (
            str(path.resolve()),
            file_stat.st_mtime_ns,
            file_stat.st_size,
            self._display_transform is not None,
            chunk_px,
        )

    def get_bounds(self, level: int) -> Rect:
        """Return the extent of `level` in its own pixels."""
        return Rect(0, 0, max(1, round(self.width / 2**level)), max(1, round(self.height / 2**level)))

    def get_chunk_size(self, level: int) -> tuple[int, int]:
        """Return the (width, height) of a chunk of `level`, in its own pixels."""
        stored_downsample = self._select_stored_downsample(level)
        if stored_downsample is None:
            return CHUNK_PX, CHUNK_PX
        width, height = (side * stored_downsample >> level for side in self.source.levels[stored_downsample].block_size)
        return width * max(1, self._chunk_px // width), height * max(1, self._chunk_px // height)

    def select_level(self, downsample: float) -> int:
        """Return the coarsest level whose downsample is at most `downsample`, or level 0 if there is none."""
        return min(max(0, math.floor(math.log2(downsample))), self.level_count - 1)

    def list_cells(self, level: int, rect: Rect) -> list[tuple[int, int]]:
        """Return the (column, row) of each chunk that overlaps `rect`, which is in the pixels of `level`."""
        return rect.clip_to(self.get_bounds(level)).list_cells(*self.get_chunk_size(level))

    def is_cached(self, level: int, column: int, row: int) -> bool:
        """Return whether the chunk is in the cache."""
        return (self._cache_key, level, column, row) in _chunk_cache

    def read_region(self, level: int, rect: Rect, *, parallel: bool = True) -> Region:
        """Read `rect`, which is in the pixels of `level`. Pixels outside the slide are `BACKGROUND_VALUE`."""
        pixels = np.empty((rect.height, rect.width, 3), np.uint8)
        clipped_rect = rect.clip_to(self.get_bounds(level))
        if clipped_rect != rect:
            pixels[:] = BACKGROUND_VALUE
        chunk_size = self.get_chunk_size(level)

        def copy_chunk(cell: tuple[int, int]) -> list[Rect]:
            chunk, chunk_rect = self.read_chunk(level, *cell), Rect.from_cell(*cell, *chunk_size)
            overlap = chunk_rect.clip_to(clipped_rect)
            pixels[overlap.get_slices_in(rect)] = chunk.pixels[overlap.get_slices_in(chunk_rect)]
            return [corrupt_rect for corrupt_rect in chunk.corrupt_rects if corrupt_rect.overlaps(rect)]

        cells = clipped_rect.list_cells(*chunk_size)
        rects_by_chunk = (
            _get_decoder_pool(os.getpid()).map(copy_chunk, cells)
            if parallel and len(cells) > 1
            else map(copy_chunk, cells)
        )
        return Region(pixels, [corrupt_rect for rects in rects_by_chunk for corrupt_rect in rects])

    @cached(_chunk_cache, key=lambda self, *cell: (self._cache_key, *cell), condition=threading.Condition())
    def read_chunk(self, level: int, column: int, row: int) -> Region:
        """Return a cached chunk, padded with `BACKGROUND_VALUE` at the slide's edge. Callers must not modify it."""
        chunk_rect = Rect.from_cell(column, row, *self.get_chunk_size(level))
        stored_downsample = self._select_stored_downsample(level)
        if stored_downsample is None:
            finer_region = self.read_region(level - 1, Rect(*(2 * edge for edge in chunk_rect)), parallel=False)
            corrupt_rects = [
                Rect(rect.left // 2, rect.top // 2, -(-rect.right // 2), -(-rect.bottom // 2))
                for rect in finer_region.corrupt_rects
            ]
            return Region(downsample_pixels(finer_region.pixels, 2), corrupt_rects)
        region = self._decode_chunk(stored_downsample, 2**level // stored_downsample, chunk_rect)
        if self._display_transform is None:
            return region
        return Region(np.asarray(self._display_transform.apply(Image.fromarray(region.pixels))), region.corrupt_rects)

    def _select_stored_downsample(self, level: int) -> int | None:
        """Return the key of the stored level that decodes directly to `level`, or None to halve `level - 1`."""
        stored_downsample = max(downsample for downsample in self.source.levels if downsample <= 2**level)
        reduction = 2**level // stored_downsample
        is_divisible = all(side % reduction == 0 for side in self.source.levels[stored_downsample].block_size)
        return stored_downsample if is_divisible and reduction <= MAX_REDUCTION else None

    def _decode_chunk(self, stored_downsample: int, reduction: int, chunk_rect: Rect) -> Region:
        stored_level = self.source.levels[stored_downsample]
        width, height = (side // reduction for side in stored_level.block_size)
        clipped_rect = chunk_rect.clip_to(Rect(0, 0, *(-(-side // reduction) for side in stored_level.size)))
        cells = clipped_rect.list_cells(width, height)
        region = Region(np.full((chunk_rect.height, chunk_rect.width, 3), BACKGROUND_VALUE, np.uint8), [])
        for cell, block in zip(cells, stored_level.read_blocks(cells, reduction), strict=True):
            block_rect = Rect.from_cell(*cell, width, height).clip_to(clipped_rect)
            if block is None:
                region.corrupt_rects.append(block_rect)
            else:
                target = region.pixels[block_rect.get_slices_in(chunk_rect)][: block.shape[0], : block.shape[1]]
                target[:] = block[: block_rect.height, : block_rect.width]
        return region


def _create_display_transform(icc_profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `icc_profile` to sRGB, or None if the profile is sRGB or invalid."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if ImageCms.getProfileDescription(profile).startswith("sRGB"):
            return None
        # Without its one-pixel cache a transform can be shared between threads.
        return ImageCms.buildTransform(
            profile, ImageCms.createProfile("sRGB"), "RGB", "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except OSError, ImageCms.PyCMSError:
        return None
