"""Tile selection and reading for one slide, shared by embedding, quality control and training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import SlideError
from napari_rankmix.domain.geometry import Box, FloatArray, Pixels, Tiles
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.quality import SlideQuality
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.pipeline.ingest.validation import resolve_mpp
from napari_rankmix.slides.files import compute_fingerprint
from napari_rankmix.slides.opening import open_slide
from napari_rankmix.slides.pyramid import CHUNK_PX, Pyramid
from napari_rankmix.slides.quality import measure_tile
from napari_rankmix.slides.stain import StainNormalizer, fit_stain_normalizer
from napari_rankmix.slides.tiling import TissueMasks, detect_tissue, read_tile

STAIN_SAMPLE_COUNT = 48
SHARPNESS_SAMPLE_COUNT = 8
MIN_PEN_FRACTION = 0.1
MAX_TILE_COUNT = 2_000_000


def compute_source_key(path: Path, slide: Slide) -> str:
    """Return a key of the slide's content, pixel size and tissue rule, which invalidates stored features."""
    return f"{compute_fingerprint(path)} {slide.mpp} {slide.tissue}"


class SlideRequest(NamedTuple):
    """A slide file, and the record that gives its pixel size and tissue rule."""

    path: Path
    slide: Slide


@dataclass(frozen=True, eq=False)
class SlideLayout:
    """A slide's tiles and calibration. It holds no pixels or handles, so it can be sent between processes."""

    file_name: str
    tiles: Tiles
    pen_tiles: Tiles
    normalize_stain: StainNormalizer
    sharpness_scale: float
    """Converts sharpness at the recipe's resolution to the resolution that the blur thresholds assume."""

    def create_quality(self, rows: Sequence[int] | np.ndarray, measures: FloatArray) -> SlideQuality:
        """Combine the intact `rows` of `tiles` with their (rows, measures) values from `measure_tile`."""
        if not len(rows):
            raise SlideError(f"Every tile of {self.file_name} is corrupt. Copy or export it again.")
        measures = measures.copy()
        measures[:, 0] *= self.sharpness_scale
        return SlideQuality(Tiles(self.tiles.xy[rows], self.tiles.size), measures, self.pen_tiles)


class TileSource:
    """An open slide, tiled according to a feature recipe. Construction raises `SlideError` for an unusable slide."""

    def __init__(
        self,
        path: Path,
        slide: Slide,
        recipe: FeatureRecipe,
        progress: Progress = ignore_progress,
        chunk_px: int = CHUNK_PX,
    ) -> None:
        self.pyramid = open_slide(path, display=recipe.icc, progress=progress, chunk_px=chunk_px)
        self.mpp = resolve_mpp(path, self.pyramid.source, slide.mpp)
        self._recipe = recipe
        self._slide = slide

    @cached_property
    def tissue_masks(self) -> TissueMasks:
        """The tissue and ink masks under the slide's tissue rule."""
        return detect_tissue(self.pyramid, self.mpp, self._slide.tissue)

    @cached_property
    def tiles(self) -> Tiles:
        """The tissue tiles in level-0 pixels. Raises `SlideError` if there are none, or above `MAX_TILE_COUNT`."""
        tile_size = max(1, round(self._recipe.tile_um / self.mpp))
        tiles = self.tissue_masks.select_tiles(self.tissue_masks.tissue, tile_size, self._recipe.min_tissue)
        name = self.pyramid.path.name
        if not len(tiles):
            raise SlideError(
                f"No tissue was found on {name} with tissue rule {self._slide.tissue!r}. "
                "If it has some, choose another rule with rankmix tissue."
            )
        if len(tiles) > MAX_TILE_COUNT:
            raise SlideError(
                f"{name} has {len(tiles):,} tiles at mpp={self.mpp:g} and tile_um={self._recipe.tile_um:g}, "
                f"above the limit of {MAX_TILE_COUNT:,}. Check its mpp, or use larger tiles."
            )
        return tiles

    @cached_property
    def normalize_stain(self) -> StainNormalizer:
        """The recipe's stain normalisation, fitted on a sample of `tiles`."""
        if self._recipe.stain == "none":
            return StainNormalizer()
        _, pixels = self.read_tiles(select_evenly_spaced(len(self.tiles), STAIN_SAMPLE_COUNT))
        return fit_stain_normalizer(self._recipe.stain, pixels[:, ::4, ::4])

    def read_tile(self, box: Box) -> Pixels | None:
        """Read the level-0 `box` as (tile_px, tile_px, 3) uint8 without stain normalisation, or None if corrupt."""
        return read_tile(self.pyramid, box, self._recipe.tile_px)

    def read_tiles(self, rows: Sequence[int] | np.ndarray, tiles: Tiles | None = None) -> tuple[list[int], Pixels]:
        """Return the intact `rows` and their (n, tile_px, tile_px, 3) uint8 pixels, without stain normalisation.

        `rows` index `tiles`, which defaults to `self.tiles`.
        """
        tiles, tile_px = tiles or self.tiles, self._recipe.tile_px
        pixels_by_row = {int(row): pixels for row in rows if (pixels := self.read_tile(tiles.get_box(row))) is not None}
        return list(pixels_by_row), np.array(list(pixels_by_row.values()), np.uint8).reshape(-1, tile_px, tile_px, 3)

    def create_quality(self, rows: Sequence[int], measures: FloatArray) -> SlideQuality:
        """See `SlideLayout.create_quality`."""
        return self.compute_layout().create_quality(rows, measures)

    def compute_layout(self) -> SlideLayout:
        """Find the tiles and the ink, fit the stain normalisation and calibrate the sharpness."""
        pen_tiles = self.tissue_masks.select_tiles(self.tissue_masks.ink, self.tiles.size, MIN_PEN_FRACTION)
        return SlideLayout(
            self.pyramid.path.name, self.tiles, pen_tiles, self.normalize_stain, self._measure_sharpness_scale()
        )

    def _measure_sharpness_scale(self) -> float:
        """Compare a sample of tiles with the same at twice the resolution, where slight blur is measurable."""
        if self._recipe.pooling != "stages":
            return 1.0
        # With chunks of one block, scattered tiles decode no more than they cover.
        pyramid = Pyramid(self.pyramid.path, self.pyramid.source, display=self._recipe.icc, chunk_px=1)
        coarse_sum = fine_sum = 0.0
        row_offset = len(self.tiles) // (2 * SHARPNESS_SAMPLE_COUNT)
        for row in select_evenly_spaced(len(self.tiles), SHARPNESS_SAMPLE_COUNT) + row_offset:
            box = self.tiles.get_box(row)
            coarse, fine = self.read_tile(box), read_tile(pyramid, box, 2 * self._recipe.tile_px)
            if coarse is not None and fine is not None:
                coarse_sum += float(measure_tile(coarse)[0])
                fine_sum += float(measure_tile(fine)[0])
        return fine_sum / coarse_sum if coarse_sum else 1.0
