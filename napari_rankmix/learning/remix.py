"""ReMix: bags reduced to prototypes, and mixed with those of another bag of their class."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.cluster.vq import kmeans, vq
from torch import Tensor

MAX_PROTOTYPE_COUNT = 8
REMIX_MODES = ("append", "replace", "interpolate", "covary")
MAX_COVARIANCE_ROWS = 32


@dataclass(frozen=True)
class Prototypes:
    """The k-means clusters of one bag."""

    centres: Tensor
    """(k, d) cluster means."""
    spreads: list[Tensor]
    """For each cluster a matrix S with covariance SᵀS, estimated from at most `MAX_COVARIANCE_ROWS` of its rows."""


def prototypes(bag: Tensor, rng: np.random.Generator) -> Prototypes:
    """Reduce a bag to k-means prototypes, for `remix`.

    Parameters
    ----------
    bag : Tensor
        (m, d) float32 features, without a gradient.
    rng : numpy.random.Generator
        For the initial centres, and the rows that estimate each cluster's covariance.

    Returns
    -------
    Prototypes
        `centres` is (k, d), with k at most min(8, m). `spreads` holds each cluster's covariance factor.
    """
    rows = bag.cpu().numpy()
    cluster_indices = vq(rows, kmeans(rows, min(MAX_PROTOTYPE_COUNT, len(bag)), iter=1, rng=rng)[0])[0]
    rows_by_cluster = [
        rng.permutation(np.flatnonzero(cluster_indices == cluster)).tolist() for cluster in np.unique(cluster_indices)
    ]
    centers = torch.stack([bag[rows].mean(dim=0) for rows in rows_by_cluster])
    offsets = [bag[rows[:MAX_COVARIANCE_ROWS]] - center for rows, center in zip(rows_by_cluster, centers, strict=True)]
    return Prototypes(centers, [offset / max(1, len(offset) - 1) ** 0.5 for offset in offsets])


def remix(own: Prototypes, other: Prototypes, mode: str, rng: np.random.Generator) -> Tensor:
    """Mix each prototype of `own`, with probability 0.5, with its nearest in `other`. The label stays that of `own`.

    Parameters
    ----------
    own, other : Prototypes
        The results of `prototypes` for two bags of the same class, with k and k' centres of d features.
    mode : {"append", "replace", "interpolate", "covary"}
        "append" adds the nearest prototype and "replace" substitutes it. "interpolate" adds a point between the two.
        "covary" adds the prototype displaced by a draw from the nearest cluster's covariance.
    rng : numpy.random.Generator
        For the choice of prototypes, the uniform mixing weight and the draws of "covary".

    Returns
    -------
    Tensor
        (m, d) features. m is k for "replace", and otherwise from k to 2k.

    Raises
    ------
    ValueError
        If `mode` is unknown.
    """
    if mode not in REMIX_MODES:
        raise ValueError(f"Invalid ReMix mode={mode!r}: expected one of {', '.join(REMIX_MODES)}.")
    rows, weight = list(own.centres), rng.random()
    for index, nearest in enumerate(torch.cdist(own.centres, other.centres).argmin(dim=1).tolist()):
        if rng.random() < 0.5:
            continue
        center = own.centres[index]
        neighbor = other.centres[nearest]
        covariance_factor = other.spreads[nearest]
        if mode == "replace":
            rows[index] = neighbor
        elif mode == "append":
            rows.append(neighbor)
        elif mode == "interpolate":
            rows.append(torch.lerp(center, neighbor, weight))
        else:
            noise = torch.as_tensor(rng.standard_normal(len(covariance_factor), np.float32)).to(covariance_factor)
            rows.append(center + weight * noise @ covariance_factor)
    return torch.stack(rows)
