import numpy as np
import pytest
from scipy.stats import binomtest
from simulated_outcomes import Scenario, measure_coverage, simulate_outcomes

from napari_rankmix.analysis.evaluation import compute_run_metrics, repair_zero_width_intervals
from napari_rankmix.analysis.metrics import (
    METRICS,
    ClassificationResults,
    classify_difference,
    compute_paired_difference,
    estimate_metric,
    summarize_metrics,
)
from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.formatting import format_interval
from napari_rankmix.domain.results import Prediction, SlideRecord, Snapshot

TRIAL_COUNT = 200
MIN_COVERAGE = 0.9
"""About three standard errors of `TRIAL_COUNT` trials under 95%."""


def build_results(true_labels, scores, patient_ids=None):
    patient_ids = np.arange(len(true_labels)) if patient_ids is None else patient_ids
    return ClassificationResults(patient_ids, true_labels, (scores > 0.5).astype(int), np.c_[1 - scores, scores], [1])


@pytest.mark.parametrize("slide_count", [12, 100_000])
def test_perfect_classification_has_no_zero_width_interval(slide_count):
    true_labels = np.arange(slide_count) % 2
    summary = summarize_metrics(build_results(true_labels, true_labels * 0.8))
    for metric in METRICS:
        assert summary[metric][1] < summary[metric][0] == summary[metric][2] == 1
        assert "(1.000 to 1.000)" not in format_interval(summary[metric])


@pytest.mark.parametrize(("success_count", "slide_count"), [(6, 6), (0, 6), (5, 6), (71, 90)])
def test_sensitivity_of_independent_slides_matches_clopper_pearson(success_count, slide_count):
    scores = np.r_[np.arange(slide_count) < success_count, 0].astype(float)
    interval = estimate_metric([build_results(np.r_[np.ones(slide_count, int), 0], scores)], "sensitivity")
    assert interval[1:] == pytest.approx(list(binomtest(success_count, slide_count).proportion_ci()), abs=1e-4)


def test_copies_of_a_patients_slide_do_not_narrow_any_interval():
    rng, true_labels = np.random.default_rng(0), np.arange(30) % 2
    scores = 0.7 * rng.random(30) + 0.3 * true_labels
    single = summarize_metrics(build_results(true_labels, scores))
    repeated = summarize_metrics(
        build_results(*(np.repeat(values, 5) for values in (true_labels, scores, np.arange(30))))
    )
    for metric in METRICS:
        assert repeated[metric] == pytest.approx(single[metric], abs=2e-4)


@pytest.mark.parametrize(
    ("scenario", "seed_count"),
    [
        (Scenario((6, 6), 0.5), 1),
        (Scenario((6, 6), 0.99), 1),
        (Scenario((90, 10), 0.9), 1),
        (Scenario((150, 150), 0.99), 1),
        (Scenario((90, 10), 0.999, missed_fraction=0.2), 1),
        (Scenario((10, 10), 0.85, slides_per_patient=4), 1),
        (Scenario((90, 10, 10), 0.95), 1),
        (Scenario((6, 6), 0.9), 3),
    ],
)
def test_intervals_cover_the_true_metrics(scenario, seed_count):
    coverage = measure_coverage(scenario, TRIAL_COUNT, seed_count)
    assert min(coverage.values()) >= MIN_COVERAGE, coverage


def test_intervals_of_a_large_cohort_match_the_sampling_spread():
    """The class counts are drawn too, since average precision varies with the prevalence."""
    rng = np.random.default_rng(0)
    scenarios = [Scenario((500 - count, count), 0.85, 2) for count in rng.binomial(500, 0.3, 5 * TRIAL_COUNT)]
    summaries = [summarize_metrics(*simulate_outcomes(scenario, rng)) for scenario in scenarios]
    for metric in METRICS:
        values, lows, highs = np.array([summary[metric] for summary in summaries]).T
        assert (highs - lows).mean() == pytest.approx(2 * 1.96 * values.std(), rel=0.15), metric


@pytest.mark.parametrize(
    ("scenario", "aucs"),
    [
        (Scenario((6, 6), 0), (0.8, 0.8)),
        (Scenario((6, 6), 0), (0.7, 0.97)),
        (Scenario((150, 150), 0), (0.85, 0.9)),
        (Scenario((20, 20), 0, slides_per_patient=4), (0.8, 0.8)),
    ],
)
def test_paired_differences_cover_the_true_difference(scenario, aucs):
    rng = np.random.default_rng(0)
    pairs = (simulate_outcomes(scenario, rng, aucs) for _ in range(TRIAL_COUNT))
    _, lows, highs = np.array([compute_paired_difference([first], [second]) for first, second in pairs]).T
    assert np.mean((lows <= aucs[1] - aucs[0]) & (aucs[1] - aucs[0] <= highs)) >= MIN_COVERAGE


def test_difference_of_two_perfect_models_has_a_wide_interval():
    true_labels = np.arange(12) % 2
    model = build_results(true_labels, true_labels * 0.8)
    value, low, high = compute_paired_difference([model], [model])
    assert value == 0 and low < -0.1 and high > 0.1


def test_correcting_three_of_twelve_slides_is_within_noise():
    true_labels = np.arange(12) % 2
    before = build_results(true_labels, np.where(np.arange(12) < 3, 1 - true_labels, true_labels) * 0.8)
    after = build_results(true_labels, true_labels * 0.8)
    assert binomtest(3, 3).pvalue > 0.05, "the exact sign test agrees"
    assert {
        classify_difference(compute_paired_difference([before], [after], metric)) for metric in ("auc", "accuracy")
    } == {"within noise"}


def test_stored_zero_width_intervals_are_recomputed():
    labels = {f"s{index}": ("normal", "tumor")[index % 2] for index in range(12)}
    records = tuple(
        SlideRecord(
            slide_id=name, patient_id=name, fold=0, label=label, original_label=label, site="", grade="", bag=""
        )
        for name, label in labels.items()
    )
    classes = Classes(("normal", "tumor"), "normal")
    snapshot = Snapshot(features="", classes=classes, cases=records, tile_reviews={}, annotations={}, unscored={})
    predictions = {
        name: Prediction(predicted=label, scores={other: float(other == label) for other in classes.names})
        for name, label in labels.items()
    }
    stored = {"out of fold": {"slides": 12} | {metric: [1.0, 1.0, 1.0] for metric in METRICS}}
    repaired = repair_zero_width_intervals(stored, predictions, lambda: snapshot)
    assert repaired == compute_run_metrics(snapshot, predictions)
    assert repaired["out of fold"]["sensitivity"] == [1, 0.5407, 1]


def test_stored_intervals_with_width_load_no_snapshot():
    stored = {"out of fold": {"slides": 12, "auc": [0.9, 0.7, 1.0], "accuracy": None}}
    assert repair_zero_width_intervals(stored, {}, pytest.fail) == stored
