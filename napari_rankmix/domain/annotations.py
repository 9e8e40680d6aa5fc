"""Polygon annotations of a slide, and their conversion to tile labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.reviews import NO_CODE, encode_tile_label

MAX_LEAF_TILE_COUNT = 4
MAX_OUTSIDE_OVERLAP = 0.01
"""The maximum fraction of a tile that other labels may cover for it to take `Annotations.outside`."""


@dataclass(frozen=True)
class AnnotationSource:
    """The annotations that one imported file contributes to a slide."""

    path: str
    """The file's absolute path when it was imported, with forward slashes; empty if unknown."""
    shapes: tuple[tuple[str, BaseGeometry], ...]
    """Each annotation's label and valid (multi)polygon, in level-0 pixels. They may overlap."""
    outside: str | None = None
    """The label that the import assigned to unannotated tissue; None for unknown."""

    @property
    def labels(self) -> set[str]:
        """The distinct labels of `shapes`."""
        return {label for label, _ in self.shapes}


@dataclass(frozen=True)
class Annotations:
    """A slide's annotations, merged by label."""

    areas: dict[str, BaseGeometry]
    """Each label's valid (multi)polygon, in level-0 pixels. They do not overlap."""
    outside: str | None = None
    """The label of unannotated tissue; None for unknown."""

    def compute_tile_codes(self, tiles: Tiles, classes: Classes, tile_classes: Sequence[str] = ()) -> np.ndarray:
        """Return (tile_count,) label codes; see `encode_tile_label`.

        A tile takes the label that covers at least half of it, `outside` if other labels cover at most
        `MAX_OUTSIDE_OVERLAP` of it, and otherwise `NO_CODE`.
        """
        codes = np.full(len(tiles), NO_CODE, np.int32)
        other_coverage = np.zeros(len(tiles))
        # The scored classes go last, so that a tile cut exactly in half counts as the lesion.
        for label in sorted(
            self.areas, key=lambda label: (label != classes.negative, label not in tile_classes, label)
        ):
            fraction = compute_coverage(self.areas[label], tiles)
            codes[fraction >= 0.5] = encode_tile_label(label, classes, tile_classes)
            other_coverage += fraction * (label != self.outside)
        if self.outside:
            codes[other_coverage <= MAX_OUTSIDE_OVERLAP] = encode_tile_label(self.outside, classes)
        return codes

    def get_boundaries(self) -> dict[str, BaseGeometry]:
        """Return the boundary lines of each non-empty area, in level-0 pixels."""
        return {label: area.boundary for label, area in self.areas.items() if area}


def compute_coverage(area: BaseGeometry, tiles: Tiles) -> np.ndarray:
    """Return (tile_count,) fractions of each tile that lie in `area`, which is in level-0 pixels.

    The area is bisected recursively, so that each tile is clipped against nearby vertices only.
    """
    fractions = np.zeros(len(tiles))
    stack = [(area, np.arange(len(tiles)))] if len(tiles) else []
    while stack:
        clipped_area, rows = stack.pop()
        xy = tiles.xy[rows]
        low, high = xy.min(axis=0), xy.max(axis=0) + tiles.size
        clipped_area = shapely.clip_by_rect(clipped_area, *low, *high)
        fraction = clipped_area.area / np.prod(high - low)
        if len(rows) == 1 or fraction == 0 or fraction > 1 - 1e-12:
            fractions[rows] = fraction
        elif len(rows) <= MAX_LEAF_TILE_COUNT:
            fractions[rows] = [
                shapely.clip_by_rect(clipped_area, *corner, *(corner + tiles.size)).area / tiles.size**2
                for corner in xy
            ]
        else:
            order = np.argsort(xy[:, np.argmax(high - low)], kind="stable")
            stack += [(clipped_area, rows[half]) for half in np.array_split(order, 2)]
    return fractions
