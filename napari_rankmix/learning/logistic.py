"""Ridge logistic regression, for several outputs at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_ITERATIONS = 30


def balance_weights(targets: Tensor, weights: Tensor) -> Tensor:
    """Scale (n, outputs) `weights` so that each output's positive and negative `targets` each have a total of 0.5."""
    positive, negative = weights * targets, weights * (1 - targets)
    return (positive / positive.sum(dim=0).clamp_min(1e-12) + negative / negative.sum(dim=0).clamp_min(1e-12)) / 2


def fit_logistic(
    features: Tensor, targets: Tensor, weights: Tensor, ridge_penalty: float, prior_weight: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the (outputs, d) weight and (outputs,) bias of a logistic regression on (n, d) `features`.

    `targets` and `weights` are (n, outputs). The loss is the weighted binary cross-entropy plus `ridge_penalty` / 2
    times the squared distance of the weight from `prior_weight`, which is zero by default.
    """
    prior = torch.zeros(targets.shape[1], features.shape[1]) if prior_weight is None else prior_weight
    weight, bias = prior.clone(), torch.zeros(targets.shape[1])
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        logits = torch.addmm(bias, features, weight.T)
        error = (logits.sigmoid() - targets) * weights
        weight.grad, bias.grad = error.T @ features + ridge_penalty * (weight - prior), error.sum(dim=0)
        return (
            F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
            + ridge_penalty / 2 * (weight - prior).square().sum()
        )

    optimizer.step(compute_loss)
    weight.grad = bias.grad = None
    return weight, bias
