"""Simulated slide scores whose true metrics are known."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from sklearn import metrics as reference

from napari_rankmix.analysis.metrics import METRICS, ClassificationResults, estimate_metric


class Scenario(NamedTuple):
    """The parameters of a simulated cohort."""

    patient_counts: tuple[int, ...]
    """The patient count of each class."""
    auc: float
    """The AUC of the binormal scores, before `missed_fraction` is applied."""
    slides_per_patient: int = 1
    patient_correlation: float = 0.6
    missed_fraction: float = 0
    """The fraction of patients who are scored like class 0, as when the model misses a lesion."""


def simulate_outcomes(scenario, rng, aucs=None, model_correlation=0.7):
    """Return one `ClassificationResults` for each of `aucs`, on the same slides, with correlated errors."""
    class_count = len(scenario.patient_counts)
    labels = np.repeat(np.arange(class_count), scenario.patient_counts)
    patient_ids = np.repeat(np.arange(len(labels)), scenario.slides_per_patient)
    is_visible = (rng.random(len(labels)) >= scenario.missed_fraction)[patient_ids]
    true_labels = labels[patient_ids]

    def draw_noise():
        patient_noise = rng.normal(size=(len(labels), class_count - 1))[patient_ids]
        correlation = scenario.patient_correlation
        return correlation**0.5 * patient_noise + (1 - correlation) ** 0.5 * rng.normal(size=patient_noise.shape)

    common_noise, models = draw_noise(), []
    for auc in aucs or [scenario.auc]:
        shift = 2**0.5 * ndtri(auc)
        signal = shift * (is_visible[:, None] * (true_labels[:, None] == np.arange(1, class_count)) - 0.5)
        logits = signal + model_correlation**0.5 * common_noise + (1 - model_correlation) ** 0.5 * draw_noise()
        scores = np.c_[np.zeros(len(true_labels)), logits]
        models.append(
            ClassificationResults(patient_ids, true_labels, scores.argmax(axis=1), scores, range(1, class_count))
        )
    return models


def compute_true_metrics(scenario):
    """Return scikit-learn's metrics on 200,000 independent slides."""
    factor = 200_000 // sum(scenario.patient_counts)
    population = scenario._replace(
        patient_counts=tuple(factor * count for count in scenario.patient_counts), slides_per_patient=1
    )
    (model,) = simulate_outcomes(population, np.random.default_rng(1))
    true_labels, predicted_labels = model.true_labels, model.predicted_labels
    recalls = [(predicted_labels[true_labels == label] == label).mean() for label in np.unique(true_labels)]
    return {
        "auc": np.mean(
            [reference.roc_auc_score(true_labels == label, model.scores[:, label]) for label in model.scored_classes]
        ),
        "average_precision": np.mean(
            [
                reference.average_precision_score(true_labels == label, model.scores[:, label])
                for label in model.scored_classes
            ]
        ),
        "accuracy": (predicted_labels == true_labels).mean(),
        "balanced_accuracy": np.mean(recalls),
        "sensitivity": np.mean(recalls[1:]),
        "specificity": np.mean(
            [(predicted_labels[true_labels != label] != label).mean() for label in model.scored_classes]
        ),
    }


def measure_coverage(scenario, trial_count, seed_count=1):
    """Return, for each metric, the fraction of trials whose interval holds the true value."""
    rng, true_metrics = np.random.default_rng(0), compute_true_metrics(scenario)
    hit_counts = dict.fromkeys(METRICS, 0)
    for _ in range(trial_count):
        results_by_seed = simulate_outcomes(scenario, rng, [scenario.auc] * seed_count)
        for metric in METRICS:
            _, low, high = estimate_metric(results_by_seed, metric)
            hit_counts[metric] += bool(low <= true_metrics[metric] <= high)
    return {metric: count / trial_count for metric, count in hit_counts.items()}
