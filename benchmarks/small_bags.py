"""MUSK1, and subtyping with a bag for each case in a directory of labelled tiles.

Usage: small_bags.py MUSK1.csv TILES
"""

import csv
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from mosaics import create_bag_project, print_table
from peers import compute_mean_pooling_auc
from PIL import Image

from napari_rankmix import api
from napari_rankmix.learning.device import create_worker_pool
from napari_rankmix.learning.encoder import Encoder
from napari_rankmix.pipeline.extraction.encoders import find_checkpoint


def evaluate_bags(title, bags, negative, **options):
    """Print out-of-fold metrics for `bags`, keyed by (case, label). Thresholds come from each fold's training cases."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = [(f"{case}-{label}", case, label) for case, label in bags]
        project, results = (
            create_bag_project(Path(temporary_directory), rows, map(np.array, bags.values()), negative),
            [],
        )
        for seed in range(3):
            api.train(project.directory, seed=seed, **options)
            metrics = project.runs.get_current_run().result.metrics["out of fold"]
            results.append((metrics["auc"][0], metrics["accuracy"][0], compute_mean_pooling_auc(project)))
        print_table(f"{title}, {len(bags)} bags: AUC, accuracy, mean pooling's AUC", results)


molecules = defaultdict(list)
for label, name, *values in np.loadtxt(sys.argv[1], delimiter=","):
    molecules[f"m{name:g}", f"{label:g}"].append(np.array(values, np.float32))
for model in ("dsmil", "abmil", "frmil"):
    evaluate_bags(f"MUSK1, {model}", molecules, "0", model=model)

with (Path(sys.argv[2]) / "manifest.csv").open() as file:
    tiles = [row for row in csv.DictReader(file) if row["case_id"]]
checkpoint = find_checkpoint("resnet18")
encoder, bags_by_case = Encoder(checkpoint.create_model(), checkpoint.build_recipe()), defaultdict(list)
with create_worker_pool() as pool:
    batches = (
        [np.asarray(Image.open(Path(sys.argv[2]) / tile["path"]).convert("RGB")) for tile in tiles[offset : offset + 8]]
        for offset in range(0, len(tiles), 8)
    )
    for tile, features in zip(tiles, np.concatenate(list(pool.map(encoder, map(np.stack, batches)))), strict=True):
        bags_by_case[tile["case_id"], tile["label"]].append(features)
evaluate_bags("Every subtype", bags_by_case, "none")
evaluate_bags(
    "Polyp against low grade",
    {key: bag for key, bag in bags_by_case.items() if key[1] in ("polyp", "low_grade_in")},
    "none",
)
