"""Rasterization of per-tile values onto a regular grid."""

import math
from dataclasses import dataclass

import numpy as np

from napari_rankmix.domain.geometry import Tiles

MAX_CELLS_PER_TILE_SIDE = 8
"""Tiles that lie on no common grid are positioned to within their side divided by this."""
MAX_CELL_COUNT = 16_000_000


@dataclass(frozen=True, eq=False)
class TileGrid:
    """The tile displayed in each cell of a grid. Tiles on a common grid occupy one cell each."""

    rows: np.ndarray
    """(grid_height, grid_width) tile rows; -1 where there is none."""
    origin: tuple[int, int]
    """The top-left corner as (x, y), in level-0 pixels."""
    cell_size: float
    """A cell's side in level-0 pixels."""

    @classmethod
    def from_tiles(cls, tiles: Tiles) -> TileGrid:
        """Return the coarsest grid that resolves non-empty `tiles`, limited to about `MAX_CELL_COUNT` cells."""
        origin = tiles.xy.min(axis=0)
        offsets = tiles.xy - origin
        cells_per_side = min(
            MAX_CELLS_PER_TILE_SIDE, tiles.size // math.gcd(int(np.gcd.reduce(offsets.ravel())), tiles.size)
        )
        area_in_tiles = np.prod(offsets.max(axis=0) / tiles.size + 1)
        cells_per_side = max(1, min(cells_per_side, int((MAX_CELL_COUNT / area_in_tiles) ** 0.5)))
        cell_size = tiles.size / cells_per_side * max(1, (area_in_tiles / MAX_CELL_COUNT) ** 0.5)
        x, y = np.round(offsets / cell_size).astype(int).T
        rows = np.full((y.max() + cells_per_side, x.max() + cells_per_side), -1, np.int32)
        # Center cells are written last, so that where tiles overlap a cell shows the nearest.
        for dy, dx in sorted(
            np.ndindex(cells_per_side, cells_per_side),
            key=lambda offset: -math.dist(offset, [(cells_per_side - 1) / 2] * 2),
        ):
            rows[y + dy, x + dx] = np.arange(len(tiles))
        return cls(rows, (int(origin[0]), int(origin[1])), cell_size)

    def rasterize(self, values: np.ndarray, fill_value: float = 0) -> np.ndarray:
        """Return (tile_count, ...) `values` as a (grid_height, grid_width, ...) image, `fill_value` elsewhere."""
        return np.concatenate([values, np.full_like(values[:1], fill_value)]).take(self.rows, axis=0)

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """(left, right, bottom, top) in level-0 pixels."""
        (x, y), (row_count, column_count) = self.origin, self.rows.shape
        return x, x + column_count * self.cell_size, y + row_count * self.cell_size, y
