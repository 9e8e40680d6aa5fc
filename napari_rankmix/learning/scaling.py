"""Feature standardisation."""

import numpy as np
import torch
from torch import Tensor, nn

CHUNK_ROWS = 512


class Scaler(nn.Module):
    """Standardise d features. Non-negative features, as after a ReLU, are skewed and are square-rooted first."""

    root: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("root", torch.tensor(False))
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("deviation", torch.ones(feature_count))

    def fit(self, sample: Tensor) -> None:
        """Set `root`, `mean` and `deviation` from an (n, d) `sample`."""
        self.root.fill_(bool(sample.min() >= 0))
        values = self._reduce_skew(sample)
        self.mean.copy_(values.mean(dim=0))
        deviation = values.sub_(self.mean).square_().mean(dim=0).sqrt_()
        # Bound the deviation below, so that a nearly constant feature cannot dominate on a new slide.
        self.deviation.copy_(
            deviation.clamp_min(max(1e-12, 0.05 * float(deviation.median()), 1e-3 * float(deviation.mean())))
        )

    def forward(self, features: np.ndarray | Tensor) -> Tensor:
        """Return a standardised float32 copy of (m, d) `features`."""
        return (self._reduce_skew(features) - self.mean).div_(self.deviation)

    def project(self, features: np.ndarray, weights: Tensor) -> np.ndarray:
        """Return the (m, k) `self(features) @ weights.T`, computed in chunks that fit the CPU cache."""
        scaled_weights = weights / self.deviation
        # For a small k, the (k, m) product is four times faster than its transpose.
        products = [
            scaled_weights @ self._reduce_skew(chunk).T for chunk in torch.from_numpy(features).split(CHUNK_ROWS)
        ]
        return torch.cat(products, dim=1).T.contiguous().sub_(scaled_weights @ self.mean).numpy()

    def _reduce_skew(self, features: np.ndarray | Tensor) -> Tensor:
        values = torch.as_tensor(features).to(torch.float32, copy=True)
        return values.clamp_min_(0).sqrt_() if self.root else values
