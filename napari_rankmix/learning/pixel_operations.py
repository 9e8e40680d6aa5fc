"""`slides.quality` and `slides.stain` for a batch on a device. No operation here synchronises the device."""

import numpy as np
import torch
from torch import Tensor

from napari_rankmix.slides.quality import (
    BACKGROUND_LEVEL,
    DARK_LEVEL,
    GRAY_LEVEL,
    LAPLACIAN_NOISE_FLOOR,
    MAX_GRAY_CHROMA,
)
from napari_rankmix.slides.stain import LMS_TO_RGB, RGB_TO_LMS, WHITE_LEVEL, StainNormalizer


def measure_batch(pixels: Tensor) -> Tensor:
    """Map (n, side, side, RGB) bytes to (n, measures) float32, as `slides.quality.measure_tile` does for one tile."""
    green, end = pixels[..., 1].float(), pixels.shape[1] - 3
    center = green[:, 3:end:2, 3:end]
    is_tissue = center < BACKGROUND_LEVEL
    tissue_count = is_tissue.sum(dim=(1, 2)).clamp_min(1)

    def sum_laplacian(offset: int) -> Tensor:
        horizontal = green[:, 3:end:2, 3 - offset : end - offset] + green[:, 3:end:2, 3 + offset : end + offset]
        vertical = green[:, 3 - offset : end - offset : 2, 3:end] + green[:, 3 + offset : end + offset : 2, 3:end]
        return horizontal.add_(vertical).sub_(center, alpha=4).abs_().mul_(is_tissue).sum(dim=(1, 2))

    sharpness = (sum_laplacian(1) - LAPLACIAN_NOISE_FLOOR * tissue_count).clamp_min(0) / sum_laplacian(3).maximum(
        tissue_count
    )
    sample = pixels[:, ::4, ::4].float().flatten(1, 2)
    brightest, darkest, absorption = sample.amax(dim=2), sample.amin(dim=2), 1 - sample[..., 1] / 255
    is_stained = sample[..., 1] < BACKGROUND_LEVEL
    stained_count = is_stained.sum(dim=1).clamp_min(1)
    stain = (absorption * is_stained).sum(dim=1) / stained_count
    contrast = (((absorption - stain[:, None]) * is_stained).square().sum(dim=1) / stained_count).sqrt()
    dark_fraction = (sample[..., 1] < DARK_LEVEL).float().mean(dim=1)
    gray_fraction = ((brightest < GRAY_LEVEL) & (brightest - darkest < MAX_GRAY_CHROMA)).float().mean(dim=1)
    return torch.stack([sharpness, stain, contrast, dark_fraction, gray_fraction], dim=1)


def normalize_stain_batch(pixels: Tensor, normalizer: StainNormalizer) -> Tensor:
    """Apply `normalizer` to (..., RGB) bytes."""
    if normalizer.method == "none":
        return pixels
    values = pixels.float().add_(1)
    if normalizer.method == "macenko":
        values = _mix_channels(values.div_(WHITE_LEVEL).log_().neg_(), normalizer.mapping).exp_().mul_(WHITE_LEVEL)
    else:
        log_lms = _mix_channels(_mix_channels(values, RGB_TO_LMS.T).log_(), normalizer.mapping)
        values = _mix_channels(log_lms.exp_(), np.exp(normalizer.shift)[:, None] * LMS_TO_RGB.T)
    return values.sub_(0.5).clamp_(0, 255).to(torch.uint8)


def _mix_channels(values: Tensor, matrix: np.ndarray) -> Tensor:
    """Compute `values @ matrix` with scalar coefficients, since copying `matrix` to the device would synchronise."""
    red, green, blue = values.unbind(dim=-1)
    return torch.stack([(red * r).add_(green, alpha=g).add_(blue, alpha=b) for r, g, b in matrix.T.tolist()], dim=-1)
