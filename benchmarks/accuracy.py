"""Slide AUC, tile AUC and tile average precision from slide labels alone, beside torchmil on the same features."""

import argparse
import csv
from collections import defaultdict
from itertools import product

import numpy as np
from mosaics import compute_metrics, create_project, get_tile_truth, print_table, read_truth
from peers import compute_mean_pooling_auc, predict_with_torchmil
from sklearn.metrics import average_precision_score, roc_auc_score

from napari_rankmix import api
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project

METRIC_NAMES = "slide AUC, tile AUC, tile AP"
PARTS = ("default", "torchmil", "controls")


def measure_torchmil(project, tile_labels, epochs):
    """Yield a title and the metrics of each torchmil model, on raw and on standardised features."""
    slide_labels, is_known = [slide.label == "tumor" for slide in project.slides.values()], tile_labels >= 0
    for model_name, standardise in product(("abmil", "dsmil"), (False, True)):
        slide_scores, tile_scores = predict_with_torchmil(project, model_name, epochs, standardise)
        tile_metrics = (
            metric(tile_labels[is_known], tile_scores[is_known]) for metric in (roc_auc_score, average_precision_score)
        )
        title = f"torchmil {model_name}, {'standardised' if standardise else 'raw'}: {METRIC_NAMES}"
        yield title, (roc_auc_score(slide_labels, slide_scores), *tile_metrics)


def measure_controls(project, truth, tile_labels):
    """Yield a title and the values of each control. The last one overwrites the labels of `project`."""
    is_known = tile_labels >= 0
    yield "tiles found: recall, precision", (is_known.sum() / len(truth), is_known.mean())
    yield "mean pooling", compute_mean_pooling_auc(project)
    api.train(project.directory)
    api.ensemble(project.directory)
    run_outputs = RunOutputs.load(project)
    votes = np.concatenate([run_outputs.read_slide_outputs(slide_id).votes.counts for slide_id in project.slides])
    is_correct, is_unanimous = (
        votes[is_known].argmax(axis=1) == tile_labels[is_known],
        votes[is_known].max(axis=1) == 15,
    )
    yield (
        "votes right at 15 of 15, at fewer; fraction at 15",
        (is_correct[is_unanimous].mean(), is_correct[~is_unanimous].mean(), is_unanimous.mean()),
    )
    api.train(project.directory, mix="none")
    yield f"no mixing: {METRIC_NAMES}", compute_metrics(project, truth)
    labels_by_patient = {slide.patient_id: slide.label for slide in project.slides.values()}
    permutation = np.random.default_rng(len(truth)).permutation(list(labels_by_patient.values())).tolist()
    shuffled_labels = dict(zip(labels_by_patient, permutation, strict=True))
    rows = [(slide.slide_id, slide.patient_id, shuffled_labels[slide.patient_id]) for slide in project.slides.values()]
    with (table_path := project.directory.parent / "shuffled.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("slide_id", "patient_id", "label"), *rows])
    api.init(project.directory, table_path)
    api.train(project.directory)
    yield "shuffled labels", compute_metrics(Project(project.directory), truth)[0]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cohorts", nargs="+", metavar="COHORT")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--project-name", default="project", help="the directory in each cohort that caches its features")
parser.add_argument("--epochs", type=int, default=40, help="of torchmil's models")
arguments = parser.parse_args()
results = defaultdict(list)
for cohort in arguments.cohorts:
    truth = read_truth(cohort)
    with create_project(cohort, arguments.project_name) as project:
        tile_labels = np.concatenate([get_tile_truth(project, slide_id, truth) for slide_id in project.slides])
        measurements = []
        if "default" in arguments.parts:
            api.train(project.directory)
            measurements.append((f"default: {METRIC_NAMES}", compute_metrics(project, truth)))
        if "torchmil" in arguments.parts:
            measurements += measure_torchmil(project, tile_labels, arguments.epochs)
        if "controls" in arguments.parts:
            measurements += measure_controls(project, truth, tile_labels)
    for title, values in measurements:
        results[title].append(values)
for title, rows in results.items():
    print_table(title, rows)
if peer_means := [np.mean(rows, axis=0) for title, rows in results.items() if title.startswith("torchmil")]:
    print(f"torchmil, the best model for each of {METRIC_NAMES}: {np.max(peer_means, axis=0).round(3).tolist()}")
