"""Tile selection from tissue masks, and tile reading with resampling."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from napari_rankmix.domain.cohort import TissueRule
from napari_rankmix.domain.geometry import Box, Mask, Pixels, Rect, Tiles
from napari_rankmix.slides.pyramid import Pyramid
from napari_rankmix.slides.tissue import compute_pen_mask, compute_tissue_mask

MASK_MPP = 8.0
MAX_MASK_SIDE_PX = 8192
MAX_UPSAMPLING = 1.03
"""A level may be upsampled by this factor, so that a 0.2527 um/px scan is decoded at half size."""


@dataclass(frozen=True, eq=False)
class TissueMasks:
    """A low-resolution image of a slide and its masks. One pixel spans `downsample` level-0 pixels."""

    pixels: Pixels
    downsample: int
    tissue: Mask
    ink: Mask

    def select_tiles(self, mask: Mask, tile_size: int, min_fraction: float) -> Tiles:
        """Return the grid tiles of which `mask` covers at least `min_fraction`.

        The grid starts at (0, 0), and `tile_size` is in level-0 pixels.
        """
        mask_tile_size = tile_size / self.downsample
        pixel_counts: np.ndarray = mask
        for axis in (0, 1):
            starts = np.round(np.arange(0, mask.shape[axis] - 0.5, mask_tile_size)).astype(int)
            pixel_counts = np.add.reduceat(pixel_counts, starts, axis=axis, dtype=np.int32)
        rows, columns = np.nonzero(pixel_counts >= min_fraction * mask_tile_size**2)
        return Tiles(np.stack([columns, rows], axis=1).astype(np.int64) * tile_size, tile_size)


def detect_tissue(pyramid: Pyramid, mpp: float, rule: TissueRule = "auto") -> TissueMasks:
    """Compute the tissue and ink masks at about `MASK_MPP` um/px. `mpp` is the level-0 pixel size."""
    min_downsample = 2 * max(pyramid.width, pyramid.height) / MAX_MASK_SIDE_PX
    level = pyramid.select_level(max(MASK_MPP / mpp * 1.1, min_downsample))
    pixels = pyramid.read_region(level, pyramid.get_bounds(level)).pixels
    ink = compute_pen_mask(pixels, mpp * 2**level)
    return TissueMasks(pixels, 2**level, compute_tissue_mask(pixels, mpp * 2**level, ink, rule), ink)


def read_tile(pyramid: Pyramid, box: Box, side_px: int) -> Pixels | None:
    """Read the level-0 `box` as (side_px, side_px, 3) uint8, or return None if any part is corrupt.

    It is resampled from the next finer level. Pixels outside the slide are `BACKGROUND_VALUE`.
    """
    level = pyramid.select_level(box.size / side_px * MAX_UPSAMPLING)
    left, top, span = (value / 2**level for value in box)
    rect = Rect(math.floor(left), math.floor(top), math.ceil(left + span), math.ceil(top + span))
    region = pyramid.read_region(level, rect, parallel=False)
    if region.corrupt_rects:
        return None
    if rect.width == rect.height == span == side_px:
        return region.pixels
    x, y = left - rect.left, top - rect.top
    image = Image.fromarray(region.pixels)
    return np.asarray(image.resize((side_px, side_px), Image.Resampling.BICUBIC, (x, y, x + span, y + span)))
