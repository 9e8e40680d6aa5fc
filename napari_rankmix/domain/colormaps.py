"""Colormaps, label colors, and the vote statistics that they display."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from napari_rankmix.domain.geometry import Pixels

LABEL_COLORS = ("#009e73", "#d55e00", "#0072b2", "#cc79a7", "#e69f00", "#56b4e9", "#f0e442")
"""The Okabe-Ito palette, in class order."""
OTHER_COLOR = "#707070"


@dataclass(frozen=True)
class Colormap:
    """RGBA stops spaced evenly over [0, 1]. The range is fixed, so that slides are comparable."""

    stops: Sequence[tuple[int, int, int, int]]

    def __call__(self, values: np.ndarray) -> Pixels:
        """Return uint8 RGBA of shape (*values.shape, 4). Values are clipped to [0, 1], and NaN maps to 0."""
        stop_positions = np.linspace(0, 255, len(self.stops))
        lookup_table = np.stack(
            [np.interp(np.arange(256), stop_positions, channel) for channel in zip(*self.stops, strict=True)], 1
        )
        return (
            lookup_table.round()
            .astype(np.uint8)
            .take((np.nan_to_num(values).clip(0, 1) * 255).astype(np.uint8), axis=0)
        )


SCORE_COLORMAP = Colormap(
    [(49, 54, 149, 40), (44, 110, 170, 110), (33, 165, 160, 190), (130, 210, 80, 255), (253, 231, 37, 255)]
)
"""Blue to yellow: absent from H&E and safe for color blindness. Low scores are nearly transparent."""
AGREEMENT_COLORMAP = Colormap([(255, 140, 0, 255), (250, 215, 130, 230), (120, 170, 215, 170), (20, 80, 160, 130)])
DIFFERENCE_COLORMAP = Colormap([(20, 80, 200, 255), (200, 200, 200, 0), (255, 140, 0, 255)])
ABSTAINED_COLOR = (90, 90, 90, 255)


def get_label_color(label: str, class_names: Sequence[str]) -> str:
    """Return the hex color of `label`; `OTHER_COLOR` if it is not in `class_names`."""
    return LABEL_COLORS[class_names.index(label) % len(LABEL_COLORS)] if label in class_names else OTHER_COLOR


def compute_max_votes(counts: np.ndarray) -> np.ndarray:
    """Return the row maxima of (tile_count, class_count) `counts`, faster than `max` over so short an axis."""
    return reduce(np.maximum, counts.T)


def normalize_agreement(agreement: np.ndarray, member_count: int, class_count: int) -> np.ndarray:
    """Scale vote counts so that the smallest possible plurality is 0 and unanimity is 1."""
    min_majority = -(-member_count // class_count)
    return (agreement.astype(np.float32) - min_majority) / max(1, member_count - min_majority)
