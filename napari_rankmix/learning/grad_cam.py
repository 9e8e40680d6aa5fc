"""Grad-CAM for ensemble members.

With average pooling the gradient is equal at every position of the feature map, so the encoder needs no backward pass.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def compute_member_maps(feature_map: Tensor, compute_logits: Callable[[Tensor], Tensor], class_index: int) -> Tensor:
    """Return (members, rows, columns) Grad-CAM maps for `class_index`, each divided by its maximum.

    `feature_map` is (d, rows, columns). `compute_logits` maps its (1, d) spatial mean to (members, classes).
    """
    pooled = feature_map.mean(dim=(1, 2))[None].requires_grad_()
    # Softmax ignores a constant added to all logits, so differentiate the class's margin over their mean.
    logits = compute_logits(pooled)
    margins = logits[:, class_index] - logits.mean(dim=1)
    gradients = torch.cat([torch.autograd.grad(margin, pooled, retain_graph=True)[0] for margin in margins])
    # An all-zero channel contributes nothing, but the scaler's square root has a non-finite gradient at 0.
    maps = torch.einsum("md,dyx->myx", gradients.nan_to_num(0, 0, 0), feature_map).relu()
    return maps / maps.amax(dim=(1, 2), keepdim=True).clamp_min(1e-12)
