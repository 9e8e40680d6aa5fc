"""Tissue and pen ink segmentation on a low-resolution image.

Thresholds are relative to the slide's background colour. A histogram threshold would split an all-tissue slide in two
and detect tissue on an empty one.
"""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from napari_rankmix.domain.cohort import TissueRule
from napari_rankmix.domain.geometry import Mask, Pixels

DEFAULT_BACKGROUND_COLOR = (240, 240, 240)
DARKNESS_THRESHOLD = 10
CHROMA_THRESHOLD = 7
GRADIENT_THRESHOLD = 5
THRESHOLD_SCALE_BY_RULE = {"faint": 0.4, "auto": 1.0, "strict": 3.0}
FAT_CELL_UM = 100
MIN_COMPONENT_AREA_UM2 = 2000
PEN_WIDTH_UM = 50
PEN_MARGIN_UM = 25
BAND_ROWS = 32


def compute_pen_mask(pixels: Pixels, mpp: float) -> Mask:
    """Return the (height, width) mask of pen strokes, dilated by `PEN_MARGIN_UM`. `pixels` is at `mpp` um/px."""
    has_ink_color = _compute_mask_in_bands(pixels, lambda band: compute_ink_color_mask(pixels[band]))
    return _dilate(_erode(has_ink_color, PEN_WIDTH_UM / 2 / mpp), (PEN_WIDTH_UM / 2 + PEN_MARGIN_UM) / mpp)


def compute_tissue_mask(pixels: Pixels, mpp: float, pen_mask: Mask, rule: TissueRule = "auto") -> Mask:
    """Return the (height, width) tissue mask of `pixels`, which is at `mpp` um/px.

    Small components are removed, gaps up to the size of a fat cell are closed, and `pen_mask` is excluded. The rule
    "all" selects every pixel.
    """
    if rule == "all":
        return np.ones(pen_mask.shape, bool)
    threshold_scale, green = THRESHOLD_SCALE_BY_RULE[rule], pixels[..., 1].copy()
    is_textured = np.zeros(green.shape, bool)
    is_textured[1:] = _compute_absolute_difference(green[1:], green[:-1]) > GRADIENT_THRESHOLD
    is_textured[:, 1:] |= _compute_absolute_difference(green[:, 1:], green[:, :-1]) > GRADIENT_THRESHOLD
    background_color = _estimate_background_color(_split_channels(pixels[::2, ::2]), is_textured[::2, ::2])

    def compute_stain_mask(band: slice) -> Mask:
        darkness = background_color[:, None, None] - _split_channels(pixels[band])
        max_darkness = darkness.max(axis=0)
        # Shadows and coverslip edges are darker than the background too, but grey and smooth.
        return (max_darkness > DARKNESS_THRESHOLD * threshold_scale) & (
            (max_darkness - darkness.min(axis=0) > CHROMA_THRESHOLD * threshold_scale) | is_textured[band]
        )

    is_stained = _compute_mask_in_bands(pixels, compute_stain_mask) & ~pen_mask
    component_labels = ndimage.label(is_stained, np.ones((3, 3)))[0][is_stained]
    is_stained[is_stained.copy()] = (np.bincount(component_labels) * mpp**2 >= MIN_COMPONENT_AREA_UM2)[component_labels]
    radius = max(1, round(FAT_CELL_UM / 2 / mpp))
    return _erode(_dilate(np.pad(is_stained, radius), radius), radius)[radius:-radius, radius:-radius] & ~pen_mask


def compute_ink_color_mask(pixels: Pixels) -> Mask:
    """Return the mask of colours that haematoxylin, eosin and DAB do not produce. Single nuclei may match."""
    red, green, blue = _split_channels(pixels)
    channel_max = np.maximum(np.maximum(red, green), blue)
    chroma = channel_max - np.minimum(np.minimum(red, green), blue)
    is_black = (channel_max < 40) | ((channel_max < 100) & (chroma < 16))
    is_green = (green - red > 25) & (green >= blue - 10)
    # Over eosin blue ink turns navy, with red only slightly below green.
    is_blue = (blue - red > 50) & (((green - red > 8) & (red < 110)) | ((green > red) & (red < 70)))
    is_red = (red - green > 130) & (red - blue > 130)
    return is_black | is_green | is_blue | is_red


def _split_channels(pixels: Pixels) -> np.ndarray:
    return np.moveaxis(pixels, 2, 0).astype(np.int16, order="C")


def _compute_absolute_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.maximum(first, second) - np.minimum(first, second)


def _compute_mask_in_bands(pixels: Pixels, compute_band_mask: Callable[[slice], Mask]) -> Mask:
    """Concatenate `compute_band_mask` over bands of `BAND_ROWS` rows, which fit in the CPU cache."""
    return np.concatenate([compute_band_mask(slice(top, top + BAND_ROWS)) for top in range(0, len(pixels), BAND_ROWS)])


def _estimate_background_color(sample: np.ndarray, is_textured: Mask) -> np.ndarray:
    """Return the median RGB of bright, grey, smooth pixels, excluding the pure white that fills unscanned areas."""
    channel_min = sample.min(axis=0)
    is_background = (channel_min > 170) & (channel_min < 254) & (sample.max(axis=0) - channel_min < 22) & ~is_textured
    if is_background.mean() < 0.02:
        return np.array(
            (255,) * 3 if (channel_min >= 254).mean() > 0.02 and not is_background.any() else DEFAULT_BACKGROUND_COLOR,
            np.int16,
        )
    # Very faint tissue also satisfies `is_background`, and may cover most of the slide.
    is_brightest = is_background & (
        channel_min >= np.percentile(channel_min[is_background], 95) - DARKNESS_THRESHOLD / 2
    )
    return np.array([np.median(channel[is_brightest]) for channel in sample], np.int16)


def _dilate(mask: Mask, radius_px: float) -> Mask:
    """Dilate by a square. On booleans, shifts of doubling length are much faster than SciPy's filters."""
    dilated, radius = mask.copy(), round(radius_px)
    for view in (dilated, dilated.T):
        current_radius = 0
        while step := min(current_radius + 1, radius - current_radius):
            view[step:] |= view[:-step]
            view[:-step] |= view[step:]
            current_radius += step
    return dilated


def _erode(mask: Mask, radius_px: float) -> Mask:
    return ~_dilate(~mask, radius_px)
