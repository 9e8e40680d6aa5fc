"""Rectangles and tile sets. Unless stated otherwise, (x, y) is a top-left corner in level-0 pixels."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""An image as (rows, columns, RGB)."""
IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float32]
Mask = NDArray[np.bool_]


class Box(NamedTuple):
    """A square by its top-left corner and side, in level-0 pixels."""

    x: int
    y: int
    size: int


class Rect(NamedTuple):
    """Half-open pixel ranges, at a pyramid level that the caller defines."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    def clip_to(self, other: Rect) -> Rect:
        """Return the intersection with `other`; its width or height is not positive if they are disjoint."""
        return Rect(max(self[0], other[0]), max(self[1], other[1]), min(self[2], other[2]), min(self[3], other[3]))

    def overlaps(self, other: Rect) -> bool:
        """Return whether the intersection with `other` has a positive area."""
        intersection = self.clip_to(other)
        return intersection.width > 0 and intersection.height > 0

    def get_slices_in(self, outer: Rect) -> tuple[slice, slice]:
        """Return the (row, column) slices of this rectangle in an array that covers `outer`."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        columns = slice(self.left - outer.left, self.right - outer.left)
        return rows, columns

    def list_cells(self, width: int, height: int) -> list[tuple[int, int]]:
        """Return (column, row) of each overlapped cell, in a grid of `width` x `height` cells from the origin."""
        if self.width <= 0 or self.height <= 0:
            return []
        columns = range(self.left // width, (self.right - 1) // width + 1)
        rows = range(self.top // height, (self.bottom - 1) // height + 1)
        return [(column, row) for row in rows for column in columns]

    @classmethod
    def from_cell(cls, column: int, row: int, width: int, height: int) -> Rect:
        """Return the bounds of one cell in a grid of `width` x `height` cells from the origin."""
        return cls(column * width, row * height, (column + 1) * width, (row + 1) * height)


@dataclass(frozen=True, eq=False)
class Tiles:
    """One slide's tiles: `xy` is (tile_count, 2), sorted by (y, x); `size` is their side in level-0 pixels."""

    xy: IntArray
    size: int

    def __len__(self) -> int:
        return len(self.xy)

    def get_box(self, row: int) -> Box:
        """Return the box of the tile at index `row`."""
        return Box(int(self.xy[row, 0]), int(self.xy[row, 1]), self.size)

    def get_boxes(self) -> IntArray:
        """Return (tile_count, 3) values of x, y and size."""
        return np.insert(self.xy, 2, self.size, axis=1)

    def find_row_at(self, x: float, y: float) -> int | None:
        """Return the row of the first tile that contains the level-0 point (x, y); None if there is none."""
        rows = self._find_rows_in_y_range(y - self.size, y)
        matches = rows[(self.xy[rows, 0] <= x) & (x < self.xy[rows, 0] + self.size)]
        return int(matches[0]) if len(matches) else None

    def find_overlapping_rows(self, box: Box) -> IntArray:
        """Return the rows that a review of `box` applies to.

        That is the tile equal to `box` if there is one, and otherwise each tile whose intersection with `box` is at
        least half of the smaller square.
        """
        if (exact_rows := self.find_exact_rows(np.array([box])))[0] >= 0:
            return exact_rows
        rows = self._find_rows_in_y_range(box.y - self.size, box.y + box.size)
        corner = np.array([box.x, box.y])
        overlap_sizes = np.minimum(self.xy[rows] + self.size, corner + box.size) - np.maximum(self.xy[rows], corner)
        return rows[2 * overlap_sizes.clip(0).prod(axis=1) >= min(self.size, box.size) ** 2]

    def find_neighbors(self) -> NDArray[np.int32]:
        """Return (4, tile_count) rows of the right, left, lower and upper neighbors; -1 where there is none."""
        key_offsets = np.array([1, -1, 1 << 32, -1 << 32])[:, None] * self.size
        return self._find_rows_by_key(self._keys + key_offsets).astype(np.int32)

    def find_exact_rows(self, boxes: IntArray) -> IntArray:
        """Return the row of the tile equal to each of (n, 3) `boxes`; -1 where there is none."""
        return np.where(boxes[:, 2] == self.size, self._find_rows_by_key(boxes[:, 0] + (boxes[:, 1] << 32)), -1)

    @cached_property
    def _keys(self) -> IntArray:
        """Each corner packed into one integer, in ascending order for binary search."""
        return self.xy[:, 0] + (self.xy[:, 1] << 32)

    def _find_rows_by_key(self, query_keys: IntArray) -> IntArray:
        if not len(self):
            return np.full_like(query_keys, -1)
        indices = np.minimum(np.searchsorted(self._keys, query_keys), len(self) - 1)
        return np.where(self._keys[indices] == query_keys, indices, -1)

    def _find_rows_in_y_range(self, y_exclusive: float, y_inclusive: float) -> IntArray:
        bound_keys = [(math.floor(y) << 32) + (1 << 31) for y in (y_exclusive, y_inclusive)]
        return np.arange(*np.searchsorted(self._keys, bound_keys))
