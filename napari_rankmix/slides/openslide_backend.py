"""Reader for the vendor formats that require OpenSlide: NDPI, MRXS, SCN, Philips, Ventana and DICOM."""

import math
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from openslide import OpenSlide, OpenSlideError

from napari_rankmix.domain.geometry import Pixels
from napari_rankmix.slides.source import (
    SlideSource,
    StoredLevel,
    check_size,
    convert_to_rgb,
    downsample_pixels,
    get_plausible_mpp,
    index_by_downsample,
)

BLOCK_PX = 256


class OpenSlideHandle:
    """A shared OpenSlide handle that is reopened after a read error, and closed on garbage collection."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self.slide = OpenSlide(path)

    def read_region(self, origin: tuple[int, int], level: int, size: tuple[int, int]) -> Pixels | None:
        """Return `size` (width, height) pixels of `level` from the level-0 `origin` (x, y), or None if corrupt."""
        try:
            return convert_to_rgb(np.asarray(self.slide.read_region(origin, level, size)))
        except OpenSlideError:
            pass
        # An error invalidates the handle for all threads: retry on a private handle to test this region alone.
        with self._lock:
            self._path.stat()
            self.slide = OpenSlide(self._path)
            try:
                with OpenSlide(self._path) as private_slide:
                    return convert_to_rgb(np.asarray(private_slide.read_region(origin, level, size)))
            except OpenSlideError:
                return None


class OpenSlideLevel:
    """A `StoredLevel` over one OpenSlide level."""

    def __init__(self, handle: OpenSlideHandle, level: int) -> None:
        self._handle = handle
        self._level = level
        self.downsample: float = handle.slide.level_downsamples[level]
        self.size = handle.slide.level_dimensions[level]
        width, height = (
            int(handle.slide.properties.get(f"openslide.level[{level}].tile-{dimension}", 0))
            for dimension in ("width", "height")
        )
        self.block_size = (width, height) if 128 <= width == height <= 1024 else (BLOCK_PX, BLOCK_PX)

    def read_blocks(self, cells: Sequence[tuple[int, int]], reduction: int) -> Iterator[Pixels | None]:
        """See `StoredLevel.read_blocks`."""
        for column, row in cells:
            origin = (
                round(column * self.block_size[0] * self.downsample),
                round(row * self.block_size[1] * self.downsample),
            )
            pixels = self._handle.read_region(origin, self._level, self.block_size)
            yield None if pixels is None else downsample_pixels(pixels, reduction)


def open_with_openslide(path: Path) -> SlideSource:
    """Open `path` with OpenSlide and read its levels, pixel size, ICC profile and bounds."""
    handle = OpenSlideHandle(path)
    check_size(handle.slide.dimensions)
    properties = handle.slide.properties
    levels = [OpenSlideLevel(handle, level) for level in range(handle.slide.level_count)]
    # OpenSlide derives a downsample from level sizes unless the format declares it. Exact powers of two are trusted.
    declared_levels: dict[int, StoredLevel] = {
        int(level.downsample): level for level in levels if math.log2(level.downsample).is_integer()
    }
    objective = properties.get("openslide.objective-power")
    width, height = properties.get("openslide.bounds-width"), properties.get("openslide.bounds-height")
    profile = handle.slide.color_profile
    return SlideSource(
        declared_levels if len(declared_levels) == len(levels) else index_by_downsample(levels),
        get_plausible_mpp(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")),
        float(objective) if objective else None,
        profile.tobytes() if profile else None,
        (int(properties.get("openslide.bounds-x", 0)), int(properties.get("openslide.bounds-y", 0))),
        (int(width), int(height)) if width and height else None,
    )
