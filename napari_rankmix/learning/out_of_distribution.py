"""Out-of-distribution detection: how far a slide's features lie from those of the training slides.

A tile's residual is what the training tiles do not explain: its standardised features outside their leading principal
axes, and along those axes only the excess over their range. So a slide made of any one of the training tissues, such
as tumour alone, has small residuals. Two statistics of the residuals are each compared with a limit:

- shift, the squared norm of their mean. Another organ or stain moves all tiles in one direction.
- scatter, their median squared norm. Features of another encoder can have the same mean.

The limits come from training patients that were held out of the fit, so they follow the encoder and the cohort.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch

from napari_rankmix.domain.sampling import select_evenly_spaced

MAX_AXIS_COUNT = 64
EXTRA_AXIS_COUNT = 24
"""Searched and then dropped, so that the weak axis of a rare tissue converges in a few iterations."""
MAX_FIT_ROW_COUNT = 2048
MAX_SLIDE_ROW_COUNT = 512
SPLIT_COUNT = 3
AXIS_RANGE_QUANTILES = (0.005, 0.995)
LIMIT_QUANTILE = 0.98
MIN_LIMITS = (0.35, 3.0)
"""Of shift and scatter, in units of a typical held-out tile's squared residual."""
UNCALIBRATED_LIMITS = (1.0, 4.0)
"""Of shift and scatter, in units of the features' variance, where no held-out slides are available."""
SAMPLING_ALLOWANCES = (2.5, 3.0)
"""Added to the limits, divided by the slide's tile count: both statistics are noisy on a few tiles."""


@dataclass(frozen=True, eq=False)
class DistributionReference:
    """Summary statistics of training tiles with d features. It holds no tile's features and no identifier."""

    root: np.ndarray
    """(): whether features are square-rooted first, as suits those that are never negative."""
    mean: np.ndarray
    """(d,)."""
    deviation: np.ndarray
    """(d,)."""
    axes: np.ndarray
    """(d, k) orthonormal principal axes of the standardised features."""
    axis_ranges: np.ndarray
    """(2, k): the lower and upper bound of the training tiles along each axis."""
    unit: np.ndarray
    """(): a typical held-out tile's squared residual."""
    limits: np.ndarray
    """(2,): of shift and scatter, in multiples of `unit`."""

    @classmethod
    def from_moments(cls, mean: np.ndarray, deviation: np.ndarray, *, root: bool) -> DistributionReference:
        """Return a coarse reference for a model that stores only its features' (d,) means and deviations."""
        return cls(
            root=np.array(root),
            mean=mean,
            deviation=deviation,
            axes=np.zeros((len(mean), 0), np.float32),
            axis_ranges=np.zeros((2, 0), np.float32),
            unit=np.array(float(len(mean))),
            limits=np.array(UNCALIBRATED_LIMITS),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> DistributionReference:
        """Invert `to_arrays`. Raise `KeyError` or `ValueError` if `arrays` is not a valid reference."""
        reference = cls(**{field.name: arrays[field.name] for field in fields(cls)})
        feature_count, axis_count = reference.axes.shape
        expected_shapes = [(), (feature_count,), (feature_count,), reference.axes.shape, (2, axis_count), (), (2,)]
        values = reference.to_arrays().values()
        if [array.shape for array in values] != expected_shapes or not all(np.isfinite(a).all() for a in values):
            raise ValueError(
                f"Invalid reference arrays: expected finite values of shapes {expected_shapes}, "
                f"got shapes {[array.shape for array in values]}."
            )
        if (min_scale := min(reference.deviation.min(), reference.unit.item(), reference.limits.min())) <= 0:
            raise ValueError(f"Invalid reference arrays: deviation, unit and limits must be positive, got {min_scale}.")
        return reference

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the fields by name, for a safetensors file."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def compute_residuals(self, features: np.ndarray) -> np.ndarray:
        """Return the (m, d) residuals of (m, d) `features`."""
        rows = torch.from_numpy((_reduce_skew(features, bool(self.root)) - self.mean) / self.deviation).float()
        axes, (lower, upper) = torch.tensor(self.axes).float(), torch.tensor(self.axis_ranges).float()
        return rows.sub_((rows @ axes).clamp_(lower, upper) @ axes.T).numpy()

    def compute_distance_ratio(self, features: np.ndarray) -> float:
        """Return the larger statistic-to-limit ratio of a slide's (m, d) `features`; above 1 is an outlier."""
        residuals = self.compute_residuals(features).astype(float)
        statistics = np.square(residuals.mean(axis=0)).sum(), np.median(np.square(residuals).sum(axis=1))
        limits = self.limits + np.array(SAMPLING_ALLOWANCES) / len(residuals)
        return float(np.max(statistics / (limits * self.unit)))


def compute_distance_ratio(references: Sequence[DistributionReference], features: np.ndarray) -> float:
    """Return the median over `references` of the distance ratio of a slide's (m, d) `features`, which may be mapped."""
    sample = features[select_evenly_spaced(len(features), MAX_SLIDE_ROW_COUNT)]
    ratios = [reference.compute_distance_ratio(sample) for reference in references]
    return round(float(np.nan_to_num(np.median(ratios), nan=1e9, posinf=1e9)), 3)


def fit_reference(samples: Sequence[np.ndarray], patient_ids: Sequence[str]) -> DistributionReference:
    """Fit a reference to the (m, d) tile `samples` of training slides, given the patient of each slide."""
    root = all(sample.min() >= 0 for sample in samples)
    reference = _fit_axes(samples, root)
    split_by_patient = {patient_id: index % SPLIT_COUNT for index, patient_id in enumerate(sorted(set(patient_ids)))}
    if len(split_by_patient) < 2:
        return replace(reference, limits=np.full(2, np.finfo(np.float32).max))
    splits = [split_by_patient[patient_id] for patient_id in patient_ids]
    statistics = []
    for held_out in sorted(set(splits)):
        split_reference = _fit_axes([s for s, split in zip(samples, splits, strict=True) if split != held_out], root)
        statistics += [
            _estimate_statistics(split_reference.compute_residuals(sample))
            for sample, split in zip(samples, splits, strict=True)
            if split == held_out
        ]
    unit = max(float(np.median(np.array(statistics)[:, 1])), 1e-6)
    # The fewer the patients, the further the next one may lie beyond them.
    margin = 1.25 + 8 / len(split_by_patient)
    limits = margin * np.quantile(statistics, LIMIT_QUANTILE, axis=0, method="lower") / unit
    return replace(reference, unit=np.array(unit), limits=np.maximum(limits, MIN_LIMITS))


def _estimate_statistics(residuals: np.ndarray) -> tuple[float, float]:
    """Return shift, without the part that sampling few tiles adds to it, and scatter."""
    row_count, squared_norms = len(residuals), np.square(residuals, dtype=float).sum(axis=1)
    cross_products = np.square(residuals.sum(axis=0, dtype=float)).sum() - squared_norms.sum()
    return cross_products / max(1, row_count * (row_count - 1)), float(np.median(squared_norms))


def _fit_axes(samples: Sequence[np.ndarray], root: bool) -> DistributionReference:
    pooled = np.concatenate(samples)
    rows = _reduce_skew(pooled[select_evenly_spaced(len(pooled), MAX_FIT_ROW_COUNT)], root)
    mean, deviation = rows.mean(axis=0), rows.std(axis=0)
    # A feature that is almost constant in training must not dominate on a new slide.
    deviation = deviation.clip(max(1e-12, 0.05 * float(np.median(deviation)), 1e-3 * float(deviation.mean())))
    # Products go through torch, whose thread count the caller limits; NumPy's BLAS would use every core per fold.
    standardized = torch.from_numpy((rows - mean) / deviation)
    # Randomised subspace iteration: a full decomposition takes seconds at 2,560 features.
    axis_count = min(MAX_AXIS_COUNT, len(rows) // 8, max(1, len(mean) // 8))
    search_count = min(axis_count + EXTRA_AXIS_COUNT, len(mean))
    axes = torch.from_numpy(np.random.default_rng(0).standard_normal((len(mean), search_count), np.float32))
    for _ in range(3):
        axes = torch.linalg.qr(standardized.T @ (standardized @ axes)).Q
    projected = standardized @ axes
    rotation = torch.linalg.eigh(projected.T @ projected).eigenvectors[:, search_count - axis_count :]
    axis_ranges = np.quantile((projected @ rotation).numpy(), AXIS_RANGE_QUANTILES, axis=0).astype(np.float32)
    reference = DistributionReference.from_moments(mean, deviation, root=root)
    return replace(reference, axes=(axes @ rotation).numpy(), axis_ranges=axis_ranges)


def _reduce_skew(features: np.ndarray, root: bool) -> np.ndarray:
    values = features.astype(np.float32)
    return np.copysign(np.sqrt(np.abs(values)), values) if root else values
