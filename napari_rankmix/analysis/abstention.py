"""Accuracy-coverage curves of an ensemble that abstains, on labelled tiles."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MIN_TILES_PER_CLASS = 10
"""With fewer evaluation tiles, a class enters no accuracy and no threshold is chosen."""


class CoveragePoint(NamedTuple):
    """Coverage and accuracy after abstaining on the tiles with fewer than `threshold` agreeing votes."""

    threshold: int
    coverage: float
    accuracy: float | None
    """Class-balanced; None if a class has no covered tile, since omitting a class would inflate it."""
    class_coverage: dict[str, float]


@dataclass(frozen=True, eq=False)
class TileVoteResults:
    """Parallel (tile_count,) arrays: the true class index, the voted class index, and the latter's vote count."""

    true_labels: np.ndarray
    voted_labels: np.ndarray
    agreement: np.ndarray

    @classmethod
    def concatenate(cls, parts: Iterable[TileVoteResults]) -> TileVoteResults:
        """Return the tiles of all `parts`, in order."""
        columns = [np.stack([part.true_labels, part.voted_labels, part.agreement]) for part in parts]
        return cls(*np.concatenate([np.zeros((3, 0), int), *columns], axis=1))

    def select_rows(self, rows: np.ndarray) -> TileVoteResults:
        """Return the tiles at `rows`, an integer array or a boolean mask."""
        return TileVoteResults(self.true_labels[rows], self.voted_labels[rows], self.agreement[rows])

    def drop_rare_classes(self) -> TileVoteResults:
        """Return the tiles of the classes with `MIN_TILES_PER_CLASS` or more; none if under two classes have."""
        is_frequent = np.bincount(self.true_labels) >= MIN_TILES_PER_CLASS
        return self.select_rows(is_frequent[self.true_labels] & (is_frequent.sum() >= 2))

    def compute_accuracy(self) -> float | None:
        """Return the balanced accuracy over the classes present; None if there are no tiles."""
        return compute_balanced_accuracy(self.voted_labels, self.true_labels) if len(self.true_labels) else None

    def compute_curve(self, member_count: int, class_names: tuple[str, ...]) -> list[CoveragePoint]:
        """Return a point for each threshold from the smallest possible plurality to `member_count`."""
        class_masks = {class_names[label]: self.true_labels == label for label in np.unique(self.true_labels)}
        points = []
        min_majority = -(-member_count // len(class_names))
        for threshold in range(min_majority, member_count + 1) if class_masks else ():
            is_covered = self.agreement >= threshold
            has_all_classes = all((class_mask & is_covered).any() for class_mask in class_masks.values())
            accuracy = (
                round(compute_balanced_accuracy(self.voted_labels[is_covered], self.true_labels[is_covered]), 4)
                if has_all_classes
                else None
            )
            class_coverage = {
                name: round(float(is_covered[class_mask].mean()), 4) for name, class_mask in class_masks.items()
            }
            points.append(CoveragePoint(threshold, round(float(is_covered.mean()), 4), accuracy, class_coverage))
        return points


def find_agreement_threshold(curve: list[CoveragePoint], target_accuracy: float) -> int | None:
    """Return the lowest threshold of `curve` that reaches `target_accuracy`; None if none does."""
    return next((point.threshold for point in curve if (point.accuracy or 0) >= target_accuracy), None)


def compute_balanced_accuracy(predicted_labels: np.ndarray, true_labels: np.ndarray) -> float:
    """Return the mean recall over the classes in `true_labels`; 0 if it is empty."""
    recalls = [(predicted_labels[true_labels == label] == label).mean() for label in np.unique(true_labels)]
    return float(np.mean(recalls or [0]))
