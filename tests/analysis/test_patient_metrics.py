"""A patient's label, prediction and metrics, against plain formulas."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from napari_rankmix.analysis.evaluation import compute_run_metrics
from napari_rankmix.analysis.patient_pooling import pool_labels, pool_predictions
from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.results import Prediction, SlideRecord, Snapshot

CLASSES = Classes(("normal", "tumor"), "normal")


def create_prediction(score, threshold=0.5, **fields):
    return Prediction(
        predicted=CLASSES.names[int(score >= threshold)],
        scores={"normal": 1 - score, "tumor": score},
        threshold=threshold,
        **fields,
    )


def pool_scores(scores, threshold=0.5):
    return pool_predictions([create_prediction(score, threshold) for score in scores], CLASSES)


def compute_metrics(rows, excluded_indices=()):
    """Return the metrics of (patient id, label, score) `rows`."""
    records = tuple(
        SlideRecord(
            slide_id=str(index),
            patient_id=patient_id,
            fold=0,
            label=label,
            original_label=label,
            site="",
            grade="",
            bag="",
            excluded="unusable" * (index in excluded_indices),
        )
        for index, (patient_id, label, _) in enumerate(rows)
    )
    snapshot = Snapshot(features="", classes=CLASSES, cases=records, tile_reviews={}, annotations={}, unscored={})
    return compute_run_metrics(snapshot, {str(index): create_prediction(row[2]) for index, row in enumerate(rows)})


@pytest.mark.parametrize(
    ("labels", "negative", "expected"),
    [
        (["normal", "tumor", "normal"], "normal", "tumor"),
        (["normal", ""], "normal", "normal"),
        (["", ""], "normal", ""),
        (["normal", "adenoma", "tumor"], "normal", ""),
        (["ductal", "ductal"], None, "ductal"),
        (["ductal", "lobular"], None, ""),
    ],
)
def test_patient_label(labels, negative, expected):
    assert pool_labels(labels, negative) == expected


def test_one_clearly_positive_slide_makes_the_patient_positive():
    assert pool_scores([0.03, 0.03, 0.95, 0.03, 0.03]).predicted == "tumor"


def test_repeating_slides_does_not_change_the_score():
    assert pool_scores([0.2, 0.6] * 5).scores == pytest.approx(pool_scores([0.2, 0.6]).scores)


def test_scores_of_exactly_zero_and_one_are_pooled():
    assert pool_scores([0.0, 1.0]).scores["tumor"] == pytest.approx(1, abs=1e-5)


def test_patient_is_called_at_the_threshold_of_the_fold():
    assert [pool_scores([0.3, 0.4], threshold).predicted for threshold in (0.3, 0.5)] == ["tumor", "normal"]


def test_subtype_scores_are_averaged():
    predictions = [
        Prediction(predicted=name, scores={"a": score, "b": 1 - score}) for name, score in (("a", 0.9), ("b", 0.4))
    ]
    prediction = pool_predictions(predictions, Classes(("a", "b")))
    assert (prediction.predicted, prediction.scores) == ("a", {"a": 0.65, "b": 0.35})


def test_out_of_distribution_slide_does_not_enter_the_score():
    predictions = [create_prediction(0.1), create_prediction(0.99, distance_ratio=2)]
    assert pool_predictions(predictions, CLASSES).scores["tumor"] == 0.1


def test_slide_count_of_positive_patients_is_not_rewarded():
    rng = np.random.default_rng(0)
    labels = np.arange(1000) % 2
    slide_scores = [expit(rng.normal(0, 0.3, 5 if label else 1)) for label in labels]
    assert roc_auc_score(labels, [max(scores) for scores in slide_scores]) > 0.8
    assert roc_auc_score(labels, [pool_scores(scores).scores["tumor"] for scores in slide_scores]) < 0.55


def test_patient_auc_equals_the_plain_formula():
    rng = np.random.default_rng(1)
    slide_labels = rng.random((40, 3)) < 0.25
    scores = expit(rng.normal(slide_labels, 1))
    metrics = compute_metrics(
        [
            (f"p{row}", CLASSES.names[int(label)], scores[row, column])
            for (row, column), label in np.ndenumerate(slide_labels)
        ]
    )
    low, middle, high = np.sort(scores / (1 - scores)).T
    patient_odds = np.max([high / 3, np.sqrt(high * middle) * 2 / 3, np.cbrt(high * middle * low)], axis=0)
    expected = roc_auc_score(slide_labels.any(axis=1), patient_odds)
    view = metrics["out of fold, per patient"]
    assert list(metrics) == ["out of fold", "out of fold, per patient"]
    assert (view["patients"], view["slides"], view["auc"][0]) == (40, 120, pytest.approx(expected, abs=1e-4))


def test_patient_whose_positive_slide_is_excluded_does_not_count_as_negative():
    rows = [("a", "tumor", 0.9), ("a", "normal", 0.1), ("b", "normal", 0.2), ("c", "tumor", 0.8)]
    metrics = compute_metrics(rows, excluded_indices=[0])
    assert metrics["out of fold, per patient"]["patients"] == 2
    assert metrics["out of fold, before exclusions, per patient"]["patients"] == 3


def test_patients_with_one_slide_have_no_separate_view():
    assert list(compute_metrics([("a", "tumor", 0.9), ("b", "normal", 0.1)])) == ["out of fold"]
