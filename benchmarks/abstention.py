"""Abstention of an ensemble trained on site A's tile labels, on the degraded site B.

Usage: abstention.py COHORT...
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from mosaics import create_project, get_tile_truth, print_table, read_truth
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from napari_rankmix import api
from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.formats.csv_output import write_table
from napari_rankmix.pipeline.extraction.qc import list_quality_rows
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project


def compute_balanced_error(predicted_labels, true_labels, is_retained):
    """Return the mean of the two classes' error rates over the retained tiles."""
    is_wrong = predicted_labels != true_labels
    return np.mean([is_wrong[is_retained & (true_labels == label)].mean() for label in (0, 1)])


def compute_regression_logits(project, labels_by_slide, test_slides):
    """Return out-of-fold tile logits of `test_slides`, from a logistic regression on site A's tile labels."""
    logits, store = {}, project.get_bag_store()
    for fold in {slide.fold for slide in test_slides}:
        train_ids = [slide.slide_id for slide in project.slides.values() if slide.site == "A" and slide.fold != fold]
        features = np.concatenate([store.map_features(slide_id) for slide_id in train_ids], dtype=float)
        labels = np.concatenate([labels_by_slide[slide_id] for slide_id in train_ids])
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, class_weight="balanced", max_iter=300))
        model.fit(features[labels >= 0], labels[labels >= 0])
        for slide in test_slides:
            if slide.fold == fold:
                logits[slide.slide_id] = model.decision_function(store.map_features(slide.slide_id).astype(float))
    return np.concatenate([logits[slide.slide_id] for slide in test_slides])


def select_retained_tiles(agreement, labels, member_count):
    """Return the mask of the highest agreement threshold that retains 60% of the tiles and 40% of each class."""
    masks = (agreement >= threshold for threshold in range(member_count, -1, -1))
    return next(
        mask for mask in masks if mask.mean() >= 0.6 and min(mask[labels == 0].mean(), mask[labels == 1].mean()) >= 0.4
    )


def evaluate_site(project, labels_by_slide, site, noise, member_count):
    """Yield (title, values) for the current ensemble on `site`, and for the regression baseline on site B."""
    run_outputs = RunOutputs.load(project)
    slides = [slide for slide in project.slides.values() if slide.site == site]
    labels = np.concatenate([labels_by_slide[slide.slide_id] for slide in slides])
    vote_counts = np.concatenate([run_outputs.read_slide_outputs(slide.slide_id).votes.counts for slide in slides])
    is_labeled = labels >= 0
    labels, vote_counts = labels[is_labeled], vote_counts[is_labeled]
    all_tiles = np.ones(len(labels), bool)
    is_retained = select_retained_tiles(vote_counts.max(axis=1), labels, member_count)
    errors = [compute_balanced_error(vote_counts.argmax(axis=1), labels, mask) for mask in (all_tiles, is_retained)]
    title = f"noise {noise}, site {site}: error on all, on those kept, share kept, of tumour"
    yield title, [*errors, is_retained.mean(), is_retained[labels == 1].mean()]
    if noise and site == "B":
        logits = compute_regression_logits(project, labels_by_slide, slides)[is_labeled]
        is_confident = np.abs(logits) >= np.quantile(np.abs(logits), 1 - is_retained.mean())
        errors = [compute_balanced_error(logits > 0, labels, mask) for mask in (all_tiles, is_confident)]
        yield "regression, site B: error on all, at that coverage", errors


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cohorts", nargs="+")
parser.add_argument("--members", default="heads")
parser.add_argument("--reduced", action="store_true", help="two folds, five members, two epochs and tiles of 96 px")
arguments, results = parser.parse_args(), defaultdict(list)
options = {"size": 5, "epochs": 2, "tile_px": 96} if arguments.reduced else {"size": 15}
for cohort in arguments.cohorts:
    with create_project(cohort) as project:
        if arguments.reduced:
            rows = [(slide.slide_id, slide.fold % 2) for slide in project.slides.values()]
            write_table(table_path := project.directory / "folds.csv", ["slide_id", "fold"], rows)
            api.init(project.directory, table_path)
            project = Project(project.directory)
        grade_pairs = [(int(row.grade), int(row.suggested_grade)) for row in list_quality_rows(project, ReviewIndex())]
        results["Spearman of suggested and planted grades"].append(spearmanr(grade_pairs)[0])
        api.import_reviews(project.directory, Path(cohort) / "truth.csv")
        truth = read_truth(cohort)
        labels_by_slide = {slide_id: get_tile_truth(project, slide_id, truth) for slide_id in project.slides}
        for noise in (0.15, 0):
            api.ensemble(project.directory, train_site="A", noise=noise, members=arguments.members, **options)
            for site in "AB":
                for title, values in evaluate_site(project, labels_by_slide, site, noise, options["size"]):
                    results[title].append(values)
for title, rows in results.items():
    print_table(title, rows)
