"""Bags of 1,000 to 40,000 tiles resampled from a slide, with lesions of 0.1% to 100%. Usage: big_bags.py COHORT..."""

import argparse
from collections import defaultdict
from functools import partial

import numpy as np
from mosaics import create_bag_project, create_project, get_tile_truth, print_table, read_truth
from peers import compute_mean_pooling_auc, compute_torchmil_auc
from scipy.stats import spearmanr

from napari_rankmix import api
from napari_rankmix.learning.dataset import SlideBag
from napari_rankmix.learning.fold_model import score_slide
from napari_rankmix.pipeline.models.train import load_folds


def compute_score_increase(model, features):
    """Return the tumor score of the bag `features` minus that of its first 1,000 tiles."""
    small_score, full_score = (
        score_slide([model], SlideBag("", None, len(subset), subset.copy)).prediction.scores["tumor"]
        for subset in (features[:1000], features)
    )
    return full_score - small_score


def sample_bag(project, truth, rng, slide, tile_count):
    """Return (tile_count, d) features resampled from `slide`, with a log-uniform lesion fraction if it is tumor."""
    features = project.get_bag_store().map_features(slide.slide_id)
    tile_labels = get_tile_truth(project, slide.slide_id, truth)
    lesion_count = max(1, round(tile_count * 10 ** rng.uniform(-3, 0))) * (slide.label == "tumor")
    rows = [
        rng.choice(np.flatnonzero(tile_labels == label), count)
        for label, count in ((1, lesion_count), (0, tile_count - lesion_count))
        if count
    ]
    bag = features[rng.permutation(np.concatenate(rows))]
    # Multiplicative noise gives a larger bag more extreme tiles, as on real slides.
    return (bag * (1 + 0.15 * rng.standard_normal(bag.shape, np.float32)).clip(0)).astype("f2")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cohorts", nargs="+")
parser.add_argument("--peer-epochs", type=int, default=15, help="0 leaves torchmil out")
arguments = parser.parse_args()
results = defaultdict(list)
for seed, cohort in enumerate(arguments.cohorts):
    rng, truth = np.random.default_rng(seed), read_truth(cohort)
    with create_project(cohort) as source_project:
        slides = list({slide.patient_id: slide for slide in source_project.slides.values()}.values())
        tile_counts = np.exp(rng.uniform(np.log(1000), np.log(40_000), len(slides))).astype(int)
        sample = partial(sample_bag, source_project, truth, rng)
        rows = [(slide.slide_id, slide.patient_id, slide.label) for slide in slides]
        project = create_bag_project(
            source_project.directory / "big", rows, map(sample, slides, tile_counts, strict=False)
        )
        api.train(project.directory)
        result = project.runs.get_current_run().result
        results["ours"].append(result.metrics["out of fold"]["auc"][0])
        negative_scores = [
            (tile_count, result.predictions[slide.slide_id].scores["tumor"])
            for slide, tile_count in zip(slides, tile_counts, strict=True)
            if slide.label == "normal"
        ]
        results["Spearman of negative slides' scores with size, p"].append(spearmanr(negative_scores)[:2])
        models = load_folds(project.runs.get_current_run())
        increases = [
            compute_score_increase(models[project.slides[slide.slide_id].fold], sample(slide, 30_000))
            for slide in slides
            if slide.label == "normal"
        ]
        results["rise in a negative slide's score from 1,000 to 30,000 tiles"].append(np.mean(increases))
        results["mean pooling"].append(compute_mean_pooling_auc(project))
        for model_name in ("abmil", "dsmil") if arguments.peer_epochs else ():
            results[f"torchmil {model_name}"].append(compute_torchmil_auc(project, model_name, arguments.peer_epochs))
for title, values in results.items():
    print_table(title, values)
