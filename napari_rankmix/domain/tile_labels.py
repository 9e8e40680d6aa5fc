"""The labelled tiles of one slide."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from napari_rankmix.domain.geometry import Mask
from napari_rankmix.domain.reviews import MAX_TILE_CLASS_CODE


@dataclass(frozen=True, eq=False)
class TileLabels:
    """Parallel arrays of shape (n,), with one entry for each labelled tile."""

    rows: NDArray[np.int32]
    """Row indices into the slide's bag."""
    codes: NDArray[np.int32]
    """An index into the class names, `UNSURE_CODE`, `ARTEFACT_CODE` or a tile-only class; see `encode_tile_label`."""
    is_reviewed: Mask
    """True where the label comes from a review, and False where it comes from an imported annotation."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_class(self) -> Mask:
        """True where the label is a slide class, and not a tile-only class, "cannot tell" or "artefact"."""
        return self.codes >= 0

    @property
    def has_tile_class(self) -> Mask:
        """True where the label is a tile-only class."""
        return self.codes <= MAX_TILE_CLASS_CODE

    def select_entries(self, indices: np.ndarray) -> TileLabels:
        """Return the entries at `indices`, an integer array or a boolean mask."""
        return TileLabels(self.rows[indices], self.codes[indices], self.is_reviewed[indices])

    def to_array(self) -> NDArray[np.int32]:
        """Return the stored form: `rows`, `codes` and `is_reviewed` stacked to shape (3, n)."""
        return np.stack([self.rows, self.codes, self.is_reviewed]).astype(np.int32)

    @classmethod
    def from_array(cls, array: NDArray[np.int32]) -> Self:
        """Invert `to_array`."""
        rows, codes, is_reviewed = array
        return cls(rows, codes, is_reviewed.astype(bool))


NO_TILE_LABELS = TileLabels.from_array(np.zeros((3, 0), np.int32))
