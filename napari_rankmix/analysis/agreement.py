"""Inter-reviewer agreement."""

from collections import defaultdict
from itertools import combinations
from typing import NamedTuple

import numpy as np

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.reviews import GRADES


class PairAgreement(NamedTuple):
    """Cohen's kappa of two reviewers, over the `item_count` items of one review kind that both answered."""

    first_reviewer: str
    second_reviewer: str
    kind: str
    item_count: int
    kappa: float | None


def compute_kappa(pairs: list[tuple[str, str]], ordered_labels: list[str] | None = None) -> float | None:
    """Return Cohen's kappa, quadratically weighted if `ordered_labels` is given; None if all labels are equal."""
    labels = ordered_labels or sorted({label for pair in pairs for label in pair})
    observed = np.zeros((len(labels), len(labels)))
    for first, second in pairs:
        observed[labels.index(first), labels.index(second)] += 1
    distances = np.subtract.outer(np.arange(len(labels)), np.arange(len(labels)))
    weights = distances**2 if ordered_labels else distances != 0
    expected_disagreement = (weights * np.outer(observed.sum(axis=1), observed.sum(axis=0))).sum() / len(pairs)
    return float(1 - (weights * observed).sum() / expected_disagreement) if expected_disagreement else None


def compute_reviewer_agreement(review_index: ReviewIndex) -> list[PairAgreement]:
    """Return the agreement of each pair of reviewers for each review kind, ignoring adjudications."""
    label_pairs: dict[tuple[str, str, str], list[tuple[str, str]]] = defaultdict(list)
    for key in review_index.list_keys():
        if key.kind != "signoff" and len(review_index.get_history(key)) > 1:
            answers = sorted(review_index.get_answers(key, independent=True).items())
            for (first_reviewer, first_label), (second_reviewer, second_label) in combinations(answers, 2):
                if key.kind != "quality" or (first_label in GRADES and second_label in GRADES):
                    label_pairs[first_reviewer, second_reviewer, key.kind].append((first_label, second_label))
    return [
        PairAgreement(*group, len(pairs), compute_kappa(pairs, list(GRADES) if group[2] == "quality" else None))
        for group, pairs in sorted(label_pairs.items())
    ]
