"""The single code path from a slide's features to its prediction, for evaluation, imported models and `predict`."""

from collections.abc import Mapping
from dataclasses import dataclass

from napari_rankmix.domain.cohort import TEST_FOLD
from napari_rankmix.learning.dataset import SlideBag
from napari_rankmix.learning.fold_model import FoldModel, SlideScores, score_slide
from napari_rankmix.learning.out_of_distribution import DistributionReference, compute_distance_ratio


@dataclass(frozen=True, eq=False)
class SlideScorer:
    """A run's models and out-of-distribution references, by fold."""

    models: Mapping[int, FoldModel]
    references: Mapping[int, DistributionReference]

    def score_bag(self, bag: SlideBag, fold: int) -> SlideScores:
        """Score and check `bag` with the models of `fold`, or with all folds' for `TEST_FOLD`."""
        folds = list(self.models) if fold == TEST_FOLD else [fold]
        slide_scores = score_slide([self.models[index] for index in folds], bag)
        references = [self.references[index] for index in folds if index in self.references]
        distance_ratio = compute_distance_ratio(references, bag.read_features()) if references else None
        return slide_scores._replace(
            prediction=slide_scores.prediction.model_copy(update={"distance_ratio": distance_ratio})
        )
