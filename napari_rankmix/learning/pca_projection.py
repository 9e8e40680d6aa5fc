"""The PCA projection that gives `heads` members their inputs, and tile-level out-of-distribution detection."""

import numpy as np
import torch
from torch import Tensor, nn

from napari_rankmix.learning.scaling import Scaler

DISTANCE_AXIS_COUNT = 96
LIMIT_QUANTILE = 0.99
LIMIT_MARGIN = 1.15
"""Training tiles have slightly smaller distances than the tiles of held-out patients."""
DAMPING = 10.0
INPUT_RMS = 0.5
PROJECTION_CHUNK_ROWS = 2048


class PcaProjection(nn.Module):
    """A scaler and principal components of d features, fitted to a sample of training tiles."""

    inputs: Tensor
    """(d, components) projection onto the members' inputs."""
    axes: Tensor
    """(d, k) principal axes for the distance."""
    variances: Tensor
    """The variance along each of `axes`, followed by the mean variance of the remaining directions."""
    limit: Tensor
    """The squared distance above which a tile is out of distribution."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.scaler = Scaler(feature_count)
        self.register_buffer(
            "inputs", torch.zeros(feature_count, min(feature_count, max(16 * class_count, feature_count // 16)))
        )
        self.register_buffer("axes", torch.zeros(feature_count, min(feature_count, DISTANCE_AXIS_COUNT)))
        self.register_buffer("variances", torch.ones(min(feature_count, DISTANCE_AXIS_COUNT) + 1))
        self.register_buffer("limit", torch.zeros(()))

    def fit(self, sample: Tensor, augmented_pairs: Tensor) -> None:
        """Fit to an unscaled (n, d) `sample`.

        `augmented_pairs` (2, p, d) holds the features of p tiles before and after augmentation; p may be 0. The inputs
        are the leading principal components after damping the directions in which the pairs differ.
        """
        self.scaler.fit(sample)
        rows = self.scaler(sample)
        covariance = rows.T @ rows / len(rows)
        variances, axes = _compute_principal_axes(covariance)
        axis_count = self.axes.shape[1]
        self.axes.copy_(axes[:, :axis_count])
        self.variances.copy_(
            torch.cat([variances[:axis_count], variances[axis_count:].mean().nan_to_num()[None]]) + 0.01
        )
        self.limit.copy_(self(sample)[1].quantile(LIMIT_QUANTILE) * LIMIT_MARGIN)
        if augmented_pairs.shape[1]:
            differences = self.scaler(augmented_pairs[1]) - self.scaler(augmented_pairs[0])
            difference_variances, directions = _compute_principal_axes(differences.T @ differences / len(differences))
            damping_matrix = directions * (1 + DAMPING * difference_variances).rsqrt() @ directions.T
            variances, axes = _compute_principal_axes(damping_matrix @ covariance @ damping_matrix)
            axes = damping_matrix @ axes
        input_count = self.inputs.shape[1]
        self.inputs.copy_(axes[:, :input_count] * INPUT_RMS / variances[:input_count].mean().sqrt().clamp_min(1e-6))

    def forward(self, features: np.ndarray | Tensor) -> tuple[Tensor, Tensor]:
        """Return (m, components) inputs and (m,) squared Mahalanobis distances of unscaled (m, d) `features`."""
        rows = self.scaler(features)
        squares = (rows @ self.axes).square()
        residual_squares = torch.linalg.vector_norm(rows, dim=1).square() - squares.sum(dim=1)
        return rows @ self.inputs, squares @ (1 / self.variances[:-1]) + residual_squares / self.variances[-1]

    def project_slide(self, features: np.ndarray | Tensor) -> tuple[Tensor, np.ndarray]:
        """Return (m, components) inputs and an (m,) out-of-distribution mask, computed in chunks to bound memory."""
        inputs, distances = zip(*map(self, torch.as_tensor(features).split(PROJECTION_CHUNK_ROWS)), strict=True)
        return torch.cat(inputs), (torch.cat(distances) > self.limit).numpy()


def _compute_principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    variances, axes = torch.linalg.eigh(covariance)
    return variances.flip(0).clamp_min(0), axes.flip(1)
