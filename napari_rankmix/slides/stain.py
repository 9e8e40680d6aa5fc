"""Macenko and Reinhard stain normalisation, fitted per slide on tissue pixels."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from napari_rankmix.domain.geometry import Pixels

WHITE_LEVEL = 240
OPTICAL_DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / WHITE_LEVEL)
MIN_OPTICAL_DENSITY = 0.15
MIN_TISSUE_PIXEL_COUNT = 100
# The usual reference for Macenko's method: haematoxylin and eosin as columns, and their 99th percentiles.
REFERENCE_STAINS = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
REFERENCE_CONCENTRATIONS = np.array([1.9705, 1.0308])
RGB_TO_LMS = np.array([[0.3811, 0.5783, 0.0402], [0.1967, 0.7244, 0.0782], [0.0241, 0.1288, 0.8444]], np.float32)
LMS_TO_LAB = np.array([[1, 1, 1], [1, 1, -2], [1, -1, 0]]) / np.sqrt([[3], [6], [2]])
LMS_TO_RGB = np.linalg.inv(RGB_TO_LMS)


@dataclass(frozen=True, eq=False)
class StainNormalizer:
    """A fitted stain normalisation of (..., RGB) bytes. It holds only data, so that a device can apply it too."""

    method: Literal["none", "macenko", "reinhard"] = "none"
    mapping: np.ndarray = field(default_factory=lambda: np.eye(3, dtype=np.float32))
    """(3, 3), applied on the right of optical densities (Macenko) or of log LMS values (Reinhard)."""
    shift: np.ndarray = field(default_factory=lambda: np.zeros(3, np.float32))
    """Added to the log LMS values (Reinhard)."""

    def __call__(self, pixels: Pixels) -> Pixels:
        """Return the normalised (..., 3) uint8 `pixels`."""
        if self.method == "none":
            return pixels
        if self.method == "macenko":
            return _round_to_uint8(WHITE_LEVEL * np.exp(OPTICAL_DENSITY[pixels] @ self.mapping) - 1)
        return _round_to_uint8(np.exp(_convert_to_log_lms(pixels) @ self.mapping + self.shift) @ LMS_TO_RGB.T - 1)


def fit_stain_normalizer(method: str, sample: Pixels) -> StainNormalizer:
    """Fit the mapping from the stain of `sample`, (..., 3) uint8, to the reference stain.

    Return the identity if `method` is "none" or `sample` has fewer than `MIN_TISSUE_PIXEL_COUNT` tissue pixels.
    """
    pixels = sample.reshape(-1, 3)
    tissue_pixels = pixels[OPTICAL_DENSITY[pixels].min(axis=1) > MIN_OPTICAL_DENSITY]
    if method == "none" or len(tissue_pixels) < MIN_TISSUE_PIXEL_COUNT:
        return StainNormalizer()
    return _fit_macenko(tissue_pixels) if method == "macenko" else _fit_reinhard(tissue_pixels)


def _fit_macenko(tissue_pixels: Pixels) -> StainNormalizer:
    density = OPTICAL_DENSITY[tissue_pixels]
    plane = np.linalg.eigh(density.T.astype(float) @ density)[1][:, [2, 1]]
    plane[:, 0] *= np.sign(plane[:, 0].sum())
    first_component, second_component = (density @ plane).T
    angles = np.percentile(np.arctan2(second_component, first_component), [1, 99])
    stains = plane @ np.array([np.cos(angles), np.sin(angles)])
    unmixing_matrix = np.linalg.pinv(stains[:, np.argsort(-stains[0])])
    max_concentrations = np.percentile(density @ unmixing_matrix.T, 99, axis=0).clip(0.05)
    mapping = -(REFERENCE_STAINS * (REFERENCE_CONCENTRATIONS / max_concentrations) @ unmixing_matrix).T.astype(
        np.float32
    )
    return StainNormalizer("macenko", mapping)


def _fit_reinhard(tissue_pixels: Pixels) -> StainNormalizer:
    # The target statistics are synthesised from Macenko's reference stains, so that both methods share a target.
    concentrations = np.stack(np.meshgrid(np.linspace(0.1, 0.7, 16), np.linspace(0.2, 0.8, 16)), -1).reshape(-1, 2)
    target_lab = (
        _convert_to_log_lms(WHITE_LEVEL * np.exp(-(concentrations * REFERENCE_CONCENTRATIONS) @ REFERENCE_STAINS.T))
        @ LMS_TO_LAB.T
    )
    source_lab = _convert_to_log_lms(tissue_pixels) @ LMS_TO_LAB.T
    gain = target_lab.std(axis=0) / source_lab.std(axis=0).clip(1e-3)
    mapping = (LMS_TO_LAB.T * gain @ LMS_TO_LAB).astype(np.float32)
    shift = ((target_lab.mean(axis=0) - gain * source_lab.mean(axis=0)) @ LMS_TO_LAB).astype(np.float32)
    return StainNormalizer("reinhard", mapping, shift)


def _convert_to_log_lms(pixels: np.ndarray) -> np.ndarray:
    return np.log((pixels + np.float32(1)) @ RGB_TO_LMS.T)


def _round_to_uint8(values: np.ndarray) -> Pixels:
    return (values + 0.5).clip(0, 255).astype(np.uint8)
