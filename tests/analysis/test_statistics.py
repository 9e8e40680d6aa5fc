from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from sklearn import metrics as reference
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.oneway import anova_oneway
from statsmodels.stats.weightstats import ttest_ind

from napari_rankmix.analysis.abstention import TileVoteResults, find_agreement_threshold
from napari_rankmix.analysis.agreement import compute_kappa
from napari_rankmix.analysis.folds import assign_folds, compute_fold_count, find_patient_groups
from napari_rankmix.analysis.group_comparison import compare_groups
from napari_rankmix.analysis.metrics import (
    METRICS,
    ClassificationResults,
    classify_difference,
    compute_paired_difference,
    draw_bootstrap_weights,
    summarize_metrics,
)

seeds = st.integers(0, 10_000)


def build_results(true_labels, scores):
    return ClassificationResults(
        [str(i) for i in range(len(true_labels))],
        true_labels,
        (scores > 0.5).astype(int),
        np.c_[1 - scores, scores],
        [1],
    )


@given(seeds)
def test_metrics_match_scikit_learn_with_ties(seed):
    rng = np.random.default_rng(seed)
    true_labels, scores = np.r_[0, 1, rng.integers(0, 2, 30)], rng.random(32).round(1)
    summary = summarize_metrics(build_results(true_labels, scores))
    assert {metric: summary[metric][0] for metric in METRICS} == pytest.approx(
        {
            "auc": reference.roc_auc_score(true_labels, scores),
            "average_precision": reference.average_precision_score(true_labels, scores),
            "accuracy": reference.accuracy_score(true_labels, scores > 0.5),
            "balanced_accuracy": reference.balanced_accuracy_score(true_labels, scores > 0.5),
            "sensitivity": reference.recall_score(true_labels, scores > 0.5),
            "specificity": reference.recall_score(true_labels, scores > 0.5, pos_label=0),
        },
        abs=5.1e-5,
    )


def test_bootstrap_resamples_slides_by_patient():
    weights = draw_bootstrap_weights(["a", "b", "a", "c"])
    assert (weights[:, 0] == weights[:, 2]).all() and (weights[:, [0, 1, 3]].sum(axis=1) == 3).all()


def test_paired_difference_distinguishes_gain_from_noise():
    rng, true_labels = np.random.default_rng(0), np.arange(80) % 2
    weak, equally_weak, strong = (
        build_results(true_labels, rng.random(80) + separation * true_labels) for separation in (0.1, 0.1, 0.8)
    )
    assert [
        classify_difference(compute_paired_difference([weak], [results])) for results in (equally_weak, strong)
    ] == [
        "within noise",
        "better",
    ]


@given(seeds)
def test_group_tests_match_statsmodels(seed):
    rng = np.random.default_rng(seed)
    groups = {name: rng.normal(rng.random(), 1, rng.integers(2, 9)) for name in "abc"}
    anova_p_value, pairs = compare_groups(groups)
    assert anova_p_value == pytest.approx(anova_oneway(list(groups.values()), use_var="equal").pvalue)
    p_values = [ttest_ind(groups[first], groups[second])[1] for first, second in pairs]
    assert list(pairs.values()) == pytest.approx(multipletests(p_values, method="holm")[1])


@given(seeds, st.booleans())
def test_kappa_matches_scikit_learn(seed, ordered):
    pairs = [("1", "2"), *map(tuple, np.random.default_rng(seed).choice(["1", "2", "4"], (20, 2)).tolist())]
    expected = reference.cohen_kappa_score(
        *zip(*pairs, strict=True), labels=list("1234"), weights="quadratic" if ordered else None
    )
    assert compute_kappa(pairs, list("1234") if ordered else None) == pytest.approx(expected)


@given(st.dictionaries(st.text(max_size=4), st.sampled_from("abc"), min_size=1, max_size=60))
def test_folds_are_stratified_and_existing_assignments_are_kept(strata):
    fold_count = compute_fold_count(strata)
    fold_by_patient = assign_folds(strata, fold_count)
    for stratum in set(strata.values()):
        counts = Counter(fold_by_patient[patient] for patient in strata if strata[patient] == stratum)
        assert max(counts.values()) - min(counts[fold] for fold in range(fold_count)) <= 1
    assert fold_by_patient.items() <= assign_folds(strata | {"newcomer": "a"}, fold_count, fold_by_patient).items()


def test_accuracy_is_undefined_when_a_class_has_no_coverage():
    vote_results = TileVoteResults(np.array([0, 0, 1, 1]), np.array([0, 0, 1, 0]), np.array([15, 15, 12, 9]))
    curve = {point.threshold: point for point in vote_results.compute_curve(15, ("normal", "tumor"))}
    assert [curve[votes].accuracy for votes in (8, 10, 13)] == [0.75, 1, None]
    assert curve[10].class_coverage == {"normal": 1, "tumor": 0.5}
    assert find_agreement_threshold(list(curve.values()), 0.95) == 10


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=3), max_size=8))
def test_patients_who_share_files_form_connected_groups(linked_groups):
    links = np.zeros((10, 10))
    for linked in linked_groups:
        links[linked[0], linked] = 1
    components = connected_components(links, directed=False)[1].tolist()
    groups = find_patient_groups("0123456789", [map(str, linked) for linked in linked_groups])
    assert groups == {str(patient): str(components.index(component)) for patient, component in enumerate(components)}
