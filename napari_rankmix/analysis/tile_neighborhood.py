"""Weighted means over the tiles near each tile."""

import numpy as np

from napari_rankmix.domain.geometry import FloatArray, Mask, Tiles

KERNEL = np.exp(-0.5 * np.arange(-2, 3) ** 2).astype(np.float32)
"""A Gaussian with a standard deviation of one tile side, along one axis."""
FULL_WEIGHT = float(KERNEL.sum() ** 2 - 1)
"""The total weight of the neighbours of a tile that is surrounded by tissue."""
MAX_GAP = len(KERNEL)
"""Longer runs of empty rows or columns are shortened to this, which changes no result."""


class TileNeighborhood:
    """A slide's tiles, binned into cells of one tile side. Tiles that overlap share a cell, and its weight."""

    def __init__(self, tiles: Tiles) -> None:
        cells = np.floor((tiles.xy - tiles.xy.min(axis=0)) / tiles.size + 0.5).astype(np.int64)
        columns, rows = map(_shorten_gaps, cells.T)
        self._shape = int(rows.max()) + 1, int(columns.max()) + 1
        self._cell_indices = rows * self._shape[1] + columns
        self._tile_weights = (1 / np.bincount(self._cell_indices)[self._cell_indices]).astype(np.float32)
        # Between a sum and a mean: the few neighbours at the edge of the tissue count more each, and less in total.
        self._normalizers = np.sqrt(FULL_WEIGHT * self._sum_neighbors(np.ones(len(tiles), np.float32)).clip(0.5))

    def average_neighbors(self, values: np.ndarray) -> FloatArray:
        """Return the weighted mean of (tile_count,) `values` within two tile sides of each tile, without its own."""
        return (self._sum_neighbors(values) / self._normalizers).astype(np.float32)

    def find_adjacent(self, mask: Mask) -> Mask:
        """Return (tile_count,) flags of the tiles that touch or are a tile of `mask`, diagonally included."""
        return np.asarray(_convolve(self._rasterize(mask), np.ones(3, np.float32)).ravel()[self._cell_indices] > 0)

    def compute_autocorrelation(self, values: np.ndarray) -> float:
        """Return the correlation of (tile_count,) `values` with their neighbours' mean; 0 if either is constant."""
        centered = values - values.mean()
        neighbor_means = self.average_neighbors(centered)
        norm = float(np.linalg.norm(centered) * np.linalg.norm(neighbor_means))
        return float(centered @ neighbor_means) / norm if norm > 1e-6 else 0.0

    def _rasterize(self, values: np.ndarray) -> FloatArray:
        sums = np.bincount(self._cell_indices, values * self._tile_weights, self._shape[0] * self._shape[1])
        return sums.astype(np.float32).reshape(self._shape)

    def _sum_neighbors(self, values: np.ndarray) -> FloatArray:
        image = _convolve(self._rasterize(values), KERNEL)
        return np.asarray(image.ravel()[self._cell_indices] - values * self._tile_weights, np.float32)


def _convolve(image: FloatArray, kernel: FloatArray) -> FloatArray:
    """Apply the symmetric `kernel` along both axes, with zeros outside. SciPy's filters are too slow to import."""
    radius = len(kernel) // 2
    for axis in (0, 1):
        result = kernel[radius] * image
        source, target = image.swapaxes(0, axis), result.swapaxes(0, axis)
        for offset in range(1, radius + 1):
            weighted = kernel[radius + offset] * source
            target[offset:] += weighted[:-offset]
            target[:-offset] += weighted[offset:]
        image = result
    return image


def _shorten_gaps(positions: np.ndarray) -> np.ndarray:
    unique_positions, indices = np.unique(positions, return_inverse=True)
    return np.asarray(np.diff(unique_positions, prepend=unique_positions[0]).clip(max=MAX_GAP).cumsum()[indices])
