"""Pooling of a patient's slide labels and slide predictions into one label and one prediction."""

from collections.abc import Iterable, Sequence

import numpy as np

from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.results import Prediction

SCORE_DECIMAL_COUNT = 6
MIN_SCORE = 0.5 * 10**-SCORE_DECIMAL_COUNT
"""Replaces a score that was rounded to 0, whose log odds would be infinite."""


def pool_labels(labels: Iterable[str], negative: str | None) -> str:
    """Return the label of a patient whose slides have `labels`, where "" is an unlabelled slide.

    Any other class overrides `negative`. Return "" if no slide has a label, or two such other classes occur.
    """
    distinct_labels = set(labels) - {""}
    candidates = distinct_labels - {negative} or distinct_labels
    return candidates.pop() if len(candidates) == 1 else ""


def pool_table_labels(labels: Sequence[str], classes: Classes) -> str:
    """Like `pool_labels`, but a value outside `classes`, such as a typo, does not cancel a positive class."""
    label = pool_labels((label for label in labels if label in classes.names), classes.negative)
    return label if label in classes.scored else pool_labels(labels, classes.negative)


def pool_predictions(predictions: Sequence[Prediction], classes: Classes) -> Prediction:
    """Return a patient's prediction from those of one or more slides. It depends on no label.

    With a negative class, each class's log odds against it are pooled by `_pool_log_odds`. Without one, all of a
    patient's slides show the same class, and their scores are averaged.

    Out-of-distribution slides are used only if there are no others.
    """
    predictions = [prediction for prediction in predictions if not prediction.is_out_of_distribution] or predictions
    if len(predictions) == 1:
        return predictions[0]
    slide_scores = np.array([[prediction.scores[name] for name in classes.names] for prediction in predictions])
    if classes.negative:
        log_scores = np.log(slide_scores.clip(MIN_SCORE))
        odds = np.exp(_pool_log_odds(log_scores - log_scores[:, [classes.names.index(classes.negative)]]))
        scores = (odds / odds.sum()).round(SCORE_DECIMAL_COUNT)
    else:
        scores = slide_scores.mean(axis=0).round(SCORE_DECIMAL_COUNT)
    slide_thresholds = [_get_class_thresholds(prediction, classes) for prediction in predictions]
    thresholds = np.mean(slide_thresholds, axis=0).round(SCORE_DECIMAL_COUNT)
    is_binary = len(classes.scored) == 1
    index = int(scores[1] >= thresholds[1]) if is_binary else int((scores / thresholds).argmax())
    return Prediction(
        predicted=classes.names[index],
        scores=dict(zip(classes.names, scores.tolist(), strict=True)),
        threshold=float(thresholds[1 if is_binary else index]) if is_binary or predictions[0].thresholds else None,
        thresholds=dict(zip(classes.names, thresholds.tolist(), strict=True)) if predictions[0].thresholds else {},
    )


def _pool_log_odds(log_odds: np.ndarray) -> np.ndarray:
    """Reduce (n, class_count) slide log odds to the maximum over k of the mean of the top k, minus log(n / k).

    Slides that differ only by noise give their mean, where the plain maximum would grow with n. One clearly positive
    slide among negative ones gives its own odds divided by n, where the plain mean would hide it.
    """
    top_counts = np.arange(1, len(log_odds) + 1)[:, None]
    top_means = np.sort(log_odds, axis=0)[::-1].cumsum(axis=0) / top_counts
    return (top_means - np.log(len(log_odds) / top_counts)).max(axis=0)


def _get_class_thresholds(prediction: Prediction, classes: Classes) -> list[float]:
    """Training version 1 has one threshold for one scored class, and otherwise predicts the highest score."""
    if prediction.thresholds:
        return [prediction.thresholds[name] for name in classes.names]
    if prediction.threshold is not None:
        return [1 - prediction.threshold, prediction.threshold]
    return [1 / len(classes.names)] * len(classes.names)
