"""Helpers for cohorts with tile-level ground truth: directories with slides/, labels.csv and truth.csv."""

import csv
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from napari_rankmix import api
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project


@contextmanager
def create_project(cohort, project_name="project"):
    """Yield a temporary project without runs or reviews. Features are made once, in `cohort`/`project_name`."""
    cached_directory = Path(cohort).resolve() / project_name
    if not (cached_directory / "bags" / "current").exists():
        api.init(cached_directory, cached_directory.parent / "labels.csv", cached_directory.parent / "slides")
        api.embed(cached_directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        ignore_outputs = shutil.ignore_patterns("runs", "reviews", "jobs", "studies")
        yield Project(shutil.copytree(cached_directory, Path(temporary_directory) / "project", ignore=ignore_outputs))


def read_truth(cohort):
    """Return the labels of truth.csv by (slide_id, x, y)."""
    with (Path(cohort) / "truth.csv").open() as file:
        return {(row["slide_id"], int(row["x"]), int(row["y"])): row["label"] for row in csv.DictReader(file)}


def get_tile_truth(project, slide_id, truth):
    """Return a label for each tile in bag order: 1 for tumor, 0 for normal, and -1 if `truth` lacks it."""
    tiles = project.get_bag_store().read_tiles(slide_id)
    return np.array([{"tumor": 1, "normal": 0}.get(truth.get((slide_id, x, y)), -1) for x, y in tiles.xy.tolist()])


def compute_metrics(project, truth):
    """Return the slide AUC, tile AUC and tile average precision of the current run."""
    run_outputs = RunOutputs.load(project)
    tile_labels = np.concatenate([get_tile_truth(project, slide_id, truth) for slide_id in project.slides])
    tile_scores = np.concatenate([run_outputs.read_slide_outputs(slide_id).scores[:, 0] for slide_id in project.slides])
    tile_labels, tile_scores = tile_labels[tile_labels >= 0], tile_scores[tile_labels >= 0]
    slide_labels = [slide.label == "tumor" for slide in project.slides.values()]
    slide_scores = [run_outputs.predictions[slide_id].scores["tumor"] for slide_id in project.slides]
    return (
        roc_auc_score(slide_labels, slide_scores),
        roc_auc_score(tile_labels, tile_scores),
        average_precision_score(tile_labels, tile_scores),
    )


def create_bag_project(directory, rows, bags, negative=None):
    """Create a project without slide files, from (slide_id, patient_id, label) `rows` and an (n, d) array for each."""
    (directory / "features").mkdir(parents=True)
    with (directory / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("slide_id", "patient_id", "label"), *rows])
    for (slide_id, _, _), bag in zip(rows, bags, strict=True):
        np.save(directory / "features" / f"{slide_id}.npy", bag)
    api.init(directory / "project", directory / "labels.csv", negative=negative)
    api.import_features(directory / "project", directory / "features")
    shutil.rmtree(directory / "features")
    return Project(directory / "project")


def print_table(title, rows):
    """Print each column's mean over `rows`, and the first value of each row."""
    rows = np.array(rows, float).reshape(len(rows), -1)
    print(f"{title}: {np.nanmean(rows, axis=0).round(3).tolist()}; each {rows[:, 0].round(3).tolist()}", flush=True)
