"""Features from the channel means and standard deviations of a ResNet's stages."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

POOLED_STAGE_COUNT = 3


def pool_statistics(outputs: Sequence[Tensor]) -> Tensor:
    """Map each stage's (n, channels, rows, columns) output to (n, 2 * total channels) float32.

    The order is the first stage's means, its population standard deviations, the second stage's means, and so on.
    """
    statistics = []
    for output in outputs:
        # `torch.std_mean` is not vectorised on the CPU.
        values = output.permute(0, 2, 3, 1).flatten(1, 2).to(torch.float32, copy=True)
        mean = values.mean(dim=1, keepdim=True)
        statistics += [mean[:, 0], values.sub_(mean).square_().mean(dim=1).sqrt_()]
    return torch.cat(statistics, dim=1)


def compute_statistics_map(outputs: Sequence[Tensor]) -> Tensor:
    """Return each position's contribution to `pool_statistics`, as (n, features, rows, columns) on the last grid.

    A position contributes its value to a mean, and its squared deviation over the standard deviation to a standard
    deviation. So the spatial mean of the map is the feature vector, as Grad-CAM requires.
    """
    contributions = []
    for output in outputs:
        values = output.float()
        squares = (values - values.mean(dim=(2, 3), keepdim=True)).square()
        contributions += [values, squares / squares.mean(dim=(2, 3), keepdim=True).sqrt().clamp_min(1e-12)]
    return torch.cat([F.adaptive_avg_pool2d(part, outputs[-1].shape[-1]) for part in contributions], dim=1)
