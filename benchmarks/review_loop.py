"""Accuracy after simulated reviews. Usage: review_loop.py PROJECT[:TRUTH_CSV]... [--no-retraining] [--arms A,B]

Each project is embedded and has no reviews; it is copied, and its current run is used if it has one. The truth is
../truth.csv by default. The reviewer answers `export worklist` in rounds of 20 through `import reviews`, and the
models are retrained after each 100. Every answer counts as a review: tile, slide, control or repeated.

Arms: `right`; `wrong`, with each answer flipped with probability 0.1; and `uncertainty`, which asks the tiles whose
model score is nearest 0.5, is scored on the same reviewed map, and stops at `--target-ap`, by default 0.8.
"""

import argparse
import csv
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from napari_rankmix import api
from napari_rankmix.project.project import Project

ROUND_SIZE, RETRAINING_INTERVAL, REVIEW_COUNT, MAX_REVIEW_COUNT = 20, 100, 200, 600
ERROR_RATES = {"right": 0, "wrong": 0.1, "uncertainty": 0}
OPPOSITE_LABEL = {"tumor": "normal", "normal": "tumor"}
COLUMNS = ("slide_id", "x", "y", "size", "kind", "label")


def read_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def export_rows(kind, project):
    api.export(kind, project, project.parent / f"{kind}.csv")
    return read_rows(project.parent / f"{kind}.csv")


def get_key(row):
    return row["slide_id"], row["x"], row["y"]


def compute_metrics(project, tiles, truth):
    """Return the slide AUC, and the tile AP of the model map and of the reviewed map."""
    slides, tiles = export_rows("slides", project), [row for row in tiles if get_key(row) in truth]
    is_tumor = [truth[get_key(row)] == "tumor" for row in tiles]
    return (
        roc_auc_score(
            [truth[row["slide_id"], "", ""] == "tumor" for row in slides], [float(row["score_tumor"]) for row in slides]
        ),
        *(
            average_precision_score(is_tumor, [float(row[column]) for row in tiles])
            for column in ("score_tumor", "reviewed_tumor")
        ),
    )


def import_answers(project, items, truth, error_rate, rng):
    with (project.parent / "answers.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
        writer.writeheader()
        for item in items:
            label = truth.get(get_key(item), "normal")
            writer.writerow(item | {"label": OPPOSITE_LABEL[label] if rng.random() < error_rate else label})
    api.import_reviews(project, project.parent / "answers.csv", reviewer="simulated")


def simulate_reviews(project, truth, arm, seed, retrains, target_ap):
    """Return the metrics by review count. After `REVIEW_COUNT`, only an arm that lacks `target_ap` goes on."""
    rng, metrics = np.random.default_rng(seed), {}
    for count in range(0, MAX_REVIEW_COUNT + 1, ROUND_SIZE):
        if retrains and count and count % RETRAINING_INTERVAL == 0:
            api.train(project)
        tiles = export_rows("tiles", project)
        metrics[count] = compute_metrics(project, tiles, truth)
        has_target = arm == "wrong" or count_reviews_to_target(metrics, target_ap) <= count
        if count == MAX_REVIEW_COUNT or (has_target and (arm == "uncertainty" or count >= REVIEW_COUNT)):
            break
        if arm == "uncertainty":
            items = [row | {"kind": "tile"} for row in tiles if not row["review_label"]]
            items.sort(key=lambda row: abs(float(row["score_tumor"]) - 0.5))
        else:
            items = [row for row in export_rows("worklist", project) if row["kind"] != "quality"]
        import_answers(project, items[:ROUND_SIZE], truth, ERROR_RATES[arm], rng)
    return metrics


def count_reviews_to_target(metrics, target_ap):
    return next((count for count, values in metrics.items() if values[2] >= target_ap), np.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("projects", nargs="+")
    parser.add_argument("--no-retraining", action="store_true")
    parser.add_argument("--target-ap", type=float, default=0.8)
    parser.add_argument("--arms", default=",".join(ERROR_RATES))
    arguments, results = parser.parse_args(), defaultdict(list)
    for seed, argument in enumerate(arguments.projects):
        source, _, truth_path = argument.partition(":")
        truth = {get_key(row): row["label"] for row in read_rows(Path(truth_path or Path(source).parent / "truth.csv"))}
        positive_ids = {key[0] for key, label in truth.items() if label == "tumor"}
        truth |= {(key[0], "", ""): "tumor" if key[0] in positive_ids else "normal" for key in truth}
        with tempfile.TemporaryDirectory() as directory:
            trained_project = shutil.copytree(source, Path(directory) / "project")
            if Project(trained_project).runs.get_current_run() is None:
                api.train(trained_project)
            for arm in arguments.arms.split(","):
                project = shutil.copytree(trained_project, Path(directory) / arm / "project")
                metrics = simulate_reviews(project, truth, arm, seed, not arguments.no_retraining, arguments.target_ap)
                curve = " ".join(f"{values[2]:.3f}" for values in metrics.values())
                print(f"{source}, {arm}: reviewed-map AP after each round: {curve}", flush=True)
                if arm == arguments.arms.split(",")[0]:
                    results["No reviews: slide AUC, model-map AP, reviewed-map AP"].append(metrics[0])
                if arm != "uncertainty":
                    results[f"{REVIEW_COUNT} reviews, {ERROR_RATES[arm]:.0%} wrong"].append(metrics[REVIEW_COUNT])
                if arm != "wrong":
                    title = f"Reviews to an AP of {arguments.target_ap}, {'worklist' if arm == 'right' else arm}"
                    results[title].append([count_reviews_to_target(metrics, arguments.target_ap)])
    for title, rows in results.items():
        print(f"{title}: {np.mean(rows, axis=0).round(3).tolist()}; each {np.round(rows, 3).tolist()}")


if __name__ == "__main__":
    main()
