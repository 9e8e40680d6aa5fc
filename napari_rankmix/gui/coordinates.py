"""Conversion between (x, y) in level-0 pixels and napari's world (row, column) in microns.

In napari an integer index is a pixel's centre, not its corner.
"""

from typing import Any

import numpy as np

UNITS = ("um", "um")


def to_world(xy: Any, mpp: float) -> np.ndarray:
    """Convert (..., 2) level-0 (x, y) to world (row, column)."""
    return (np.asarray(xy, float)[..., ::-1] - 0.5) * mpp


def from_world(position: Any, mpp: float) -> np.ndarray:
    """Convert the last two coordinates of a world `position` to level-0 (x, y)."""
    return np.asarray(position, float)[..., :-3:-1] / mpp + 0.5


def compute_layer_transform(corner: tuple[float, float], cell_size: float, mpp: float) -> dict[str, Any]:
    """Return `scale` and `translate` of an image with top-left `corner` and pixels of `cell_size`, both in level 0."""
    return {"scale": (cell_size * mpp,) * 2, "translate": tuple(to_world(np.add(corner, cell_size / 2), mpp))}
