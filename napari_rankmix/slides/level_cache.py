"""A disk cache of the pyramid levels that large single-level or stripped images lack."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import platformdirs
import tifffile

from napari_rankmix.domain.atomic import atomic_output_path
from napari_rankmix.domain.geometry import Pixels, Rect
from napari_rankmix.domain.progress import Progress
from napari_rankmix.slides.files import compute_fingerprint
from napari_rankmix.slides.pyramid import Pyramid
from napari_rankmix.slides.source import SlideSource, downsample_pixels
from napari_rankmix.slides.tiff_backend import open_tiff

MAX_COARSEST_LEVEL_PIXELS = 8192**2
"""A level with at most this many pixels decodes quickly enough to need no coarser level."""
LEVEL_DOWNSAMPLE = 4
BLOCK_PX = 256
MAX_BLOCK_WIDTH_PX = 8192
MAX_CACHE_BYTES = 20 << 30


def get_cache_directory() -> Path:
    """Return the per-user directory of cached levels, which may not exist yet."""
    return platformdirs.user_cache_path("napari-rankmix") / "levels"


def add_cached_levels(path: Path, source: SlideSource, progress: Progress) -> SlideSource:
    """Return `source` with cached levels added, building any that are missing.

    Very wide strips are replaced by a tiled copy. Coarser levels are added until one has at most
    `MAX_COARSEST_LEVEL_PIXELS`.
    """
    if (
        math.prod(source.levels[1].size) > MAX_COARSEST_LEVEL_PIXELS
        and source.levels[1].block_size[0] > MAX_BLOCK_WIDTH_PX
    ):
        source = _add_level(path, replace(source, levels={1: source.levels[1]}), 1, progress)
    while math.prod(source.levels[max(source.levels)].size) > MAX_COARSEST_LEVEL_PIXELS:
        source = _add_level(path, source, LEVEL_DOWNSAMPLE, progress)
    return source


def _add_level(path: Path, source: SlideSource, reduction: int, progress: Progress) -> SlideSource:
    base_downsample = max(source.levels)
    cache_path = get_cache_directory() / f"{compute_fingerprint(path)}-{base_downsample * reduction}.tif"
    if not cache_path.exists():
        _evict_cache_files()
        width, height = (-(-side // reduction) for side in source.levels[base_downsample].size)
        with atomic_output_path(cache_path) as temporary_path:
            tifffile.imwrite(
                temporary_path,
                _iterate_blocks(Pyramid(path, source), base_downsample, reduction, Rect(0, 0, width, height), progress),
                shape=(height, width, 3),
                dtype="uint8",
                tile=(BLOCK_PX, BLOCK_PX),
                photometric="rgb",
                # The full-resolution copy must be lossless, since features are computed from it.
                compression="zstd" if reduction == 1 else "jpeg",
                compressionargs={"level": 1 if reduction == 1 else 92},
                bigtiff=True,
                buffersize=16 << 20,
            )
    cache_path.touch()
    return replace(source, levels={**source.levels, base_downsample * reduction: open_tiff(cache_path).levels[1]})


def _iterate_blocks(
    pyramid: Pyramid, base_downsample: int, reduction: int, bounds: Rect, progress: Progress
) -> Iterator[Pixels]:
    level = min((base_downsample * reduction).bit_length() - 1, pyramid.level_count - 1)
    residual_factor = base_downsample * reduction >> level
    for top in range(0, bounds.height, BLOCK_PX):
        progress(f"Building the overview of {pyramid.path.name}", top / bounds.height)
        rect = Rect(0, top * residual_factor, bounds.width * residual_factor, (top + BLOCK_PX) * residual_factor)
        band = downsample_pixels(pyramid.read_region(level, rect).pixels, residual_factor)
        yield from (band[:, left : left + BLOCK_PX] for left in range(0, bounds.width, BLOCK_PX))


def _evict_cache_files() -> None:
    """Delete the least recently opened levels until the cache holds at most `MAX_CACHE_BYTES`."""
    total_bytes = 0
    for file in sorted(get_cache_directory().glob("*.tif"), key=lambda file: -file.stat().st_mtime):
        total_bytes += file.stat().st_size
        if total_bytes > MAX_CACHE_BYTES:
            file.unlink(missing_ok=True)
