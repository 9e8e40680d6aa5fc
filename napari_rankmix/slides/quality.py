"""Per-tile quality measures. Sharpness and stain use tissue pixels only, so that background does not bias them."""

import numpy as np

from napari_rankmix.domain.geometry import FloatArray, Pixels

BACKGROUND_LEVEL = 225
LAPLACIAN_NOISE_FLOOR = 1.5
"""The mean absolute Laplacian that quantisation and JPEG compression leave in a smooth image."""
DARK_LEVEL = 38
"""HistoQC's 0.15 of white."""
GRAY_LEVEL, MAX_GRAY_CHROMA = 170, 14


def measure_tile(tile: Pixels) -> FloatArray:
    """Return the float32 values of `domain.quality.MEASURES` for a square uint8 RGB tile at about 0.5 um/px."""
    # Both stains absorb green most. Sampling alternate rows halves the cost.
    green = tile[..., 1].astype(np.int16)
    center = green[3:-3:2, 3:-3]
    is_tissue = center < BACKGROUND_LEVEL
    tissue_pixel_count = max(1, int(np.count_nonzero(is_tissue)))

    def sum_laplacian(offset: int) -> float:
        end = len(green) - 3
        horizontal_sum = green[3:end:2, 3 - offset : end - offset] + green[3:end:2, 3 + offset : end + offset]
        vertical_sum = green[3 - offset : end - offset : 2, 3:end] + green[3 + offset : end + offset : 2, 3:end]
        return float((np.abs(horizontal_sum + vertical_sum - 4 * center) * is_tissue).sum())

    sample = np.moveaxis(tile[::4, ::4], 2, 0).astype(np.int16, order="C")
    channel_max, channel_min = sample.max(axis=0), sample.min(axis=0)
    tissue_green = sample[1][sample[1] < BACKGROUND_LEVEL]
    return np.array(
        [
            # Blur attenuates fine detail more than coarse detail, independently of stain intensity.
            max(0, sum_laplacian(1) - LAPLACIAN_NOISE_FLOOR * tissue_pixel_count)
            / max(sum_laplacian(3), tissue_pixel_count),
            1 - tissue_green.mean() / 255 if len(tissue_green) else 0,
            tissue_green.std() / 255 if len(tissue_green) else 0,
            (sample[1] < DARK_LEVEL).mean(),
            # A bubble's rim attenuates all channels equally, unlike any stain.
            ((channel_max < GRAY_LEVEL) & (channel_max - channel_min < MAX_GRAY_CHROMA)).mean(),
        ],
        np.float32,
    )
