"""Tile quality measures, and artefact detection by thresholding them."""

from dataclasses import dataclass

import numpy as np

from napari_rankmix.domain.geometry import FloatArray, Mask, Tiles

MEASURES = ("sharpness", "stain", "contrast", "dark", "grey")
ARTEFACT_TYPES = ("blur", "faint", "fold", "bubble", "pen")
BLUR_SHARPNESS_THRESHOLD, SOFT_SHARPNESS_THRESHOLD = 0.18, 0.25
FAINT_STAIN_THRESHOLD, LOW_CONTRAST_THRESHOLD = 0.17, 0.025
FOLD_FRACTION_THRESHOLD, BUBBLE_FRACTION_THRESHOLD = 0.4, 0.08


@dataclass(frozen=True, eq=False)
class SlideQuality:
    """The quality measures of one slide's tissue tiles."""

    tiles: Tiles
    measures: FloatArray
    """Shape (tile_count, len(MEASURES))."""
    pen: Tiles
    """Tiles of the same grid that contain ink, with or without tissue."""

    def compute_artefact_masks(self) -> dict[str, Mask]:
        """Return a (tile_count,) mask for each of `ARTEFACT_TYPES`."""
        sharpness, stain, contrast, dark, gray = self.measures.T
        has_pen = self.pen.find_exact_rows(self.tiles.get_boxes()) >= 0
        is_faint = (stain < FAINT_STAIN_THRESHOLD) | (contrast < LOW_CONTRAST_THRESHOLD)
        masks = (
            sharpness < BLUR_SHARPNESS_THRESHOLD,
            is_faint,
            dark > FOLD_FRACTION_THRESHOLD,
            gray > BUBBLE_FRACTION_THRESHOLD,
            has_pen,
        )
        return dict(zip(ARTEFACT_TYPES, masks, strict=True))

    def compute_usable_mask(self) -> Mask:
        """Return the (tile_count,) mask of the tiles without any artefact."""
        return ~np.any(list(self.compute_artefact_masks().values()), axis=0)

    def compute_pass_mask(self, tiles: Tiles) -> Mask:
        """Return a mask over `tiles`, of any grid: True where every overlapping measured tile is usable."""
        is_usable, exact_rows = self.compute_usable_mask(), self.tiles.find_exact_rows(tiles.get_boxes())
        pass_mask = is_usable[exact_rows]
        for row in np.flatnonzero(exact_rows < 0).tolist():
            pass_mask[row] = is_usable[self.tiles.find_overlapping_rows(tiles.get_box(row))].all()
        return pass_mask

    def suggest_grade(self) -> str:
        """Return grade "1", "2" or "3" from the usable fraction and the median sharpness."""
        usable_fraction = self.compute_usable_mask().mean()
        if usable_fraction < 0.5:
            return "3"
        return "2" if usable_fraction < 0.8 or np.median(self.measures[:, 0]) < SOFT_SHARPNESS_THRESHOLD else "1"
