"""The RankMix paper's comparisons of backbones and mixing, on the user's cohort."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple, get_args

import torch

from napari_rankmix.analysis.evaluation import build_classification_results, list_cross_validated_records
from napari_rankmix.analysis.metrics import ClassificationResults, compute_paired_difference, estimate_metric
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.progress import UNSHARDED, Progress, Shard, ignore_progress, scale_progress
from napari_rankmix.domain.recipes import MixName, TrainRecipe
from napari_rankmix.domain.results import Prediction, SlideRecord, Snapshot
from napari_rankmix.domain.reviews import encode_targets
from napari_rankmix.learning.fold_training import fit_mean_pool
from napari_rankmix.learning.scaling import CHUNK_ROWS
from napari_rankmix.pipeline.models.bag_dataset import BagDataset
from napari_rankmix.pipeline.models.train import finalize_run, prepare_training_inputs, train_folds
from napari_rankmix.pipeline.parallel import run_in_threads
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Run

DEFAULT_BACKBONES = ("dsmil", "frmil")
DEFAULT_MIXES = tuple(mix for mix in get_args(MixName) if mix not in ("rankmix-teacher", "rankmix-distill"))


class ComparisonRow(NamedTuple):
    """One backbone and mixing method. Each metric is an out-of-fold [estimate, low, high], averaged over seeds."""

    model: str
    mix: str
    auc: list[float] | None
    accuracy: list[float] | None
    auc_minus_unmixed: list[float] | None
    auc_minus_baseline: list[float] | None


class Comparison(NamedTuple):
    """The rows, and their baseline: a logistic regression on mean-pooled features."""

    rows: list[ComparisonRow]
    baseline_auc: list[float] | None
    baseline_accuracy: list[float] | None
    seed_count: int


def prepare_comparison(
    project: Project,
    base_recipe: TrainRecipe,
    models: Sequence[str] | None,
    mixes: Sequence[str] | None,
    seed_count: int,
) -> list[Run]:
    """Return a run for each backbone, mixing method and seed, all on one snapshot. Mixing "none" is always added."""
    if seed_count < 1:
        raise RankmixError(f"Invalid seeds={seed_count}: a comparison needs at least one seed. Give --seeds 3.")
    grid = product(
        dict.fromkeys(models or DEFAULT_BACKBONES),
        dict.fromkeys(["none", *(mixes or DEFAULT_MIXES)]),
        range(seed_count),
    )
    recipes = [
        base_recipe.with_updates(model=model, mix=mix, seed=base_recipe.seed + seed) for model, mix, seed in grid
    ]
    inputs = prepare_training_inputs(project, project.require_bag_store(), base_recipe)
    runs = []
    for recipe in recipes:
        runs.append(project.study_runs.resolve_run(recipe, inputs.snapshot))
        runs[-1].write_inputs(recipe, *inputs)
    return runs


def run_comparison(
    project: Project, runs: Sequence[Run], shard: Shard = UNSHARDED, progress: Progress = ignore_progress
) -> Comparison | None:
    """Train the unfinished `runs` of `shard`. Return their comparison, or None unless `shard` is `UNSHARDED`."""
    shard_runs, snapshot = shard.select_units(runs), runs[0].snapshot
    if pending_runs := [run for run in shard_runs if not run.is_finished]:
        dataset = BagDataset(project.require_bag_store(snapshot.features), snapshot, runs[0].tile_labels)
        train_folds(pending_runs, dataset, snapshot.list_folds(), scale_progress(progress, 0, 10, 9))
        for index, run in enumerate(pending_runs):
            finalize_run(run, dataset, scale_progress(scale_progress(progress, 90, 100, 9), index, len(pending_runs)))
    if shard != UNSHARDED:
        return None
    records = list_cross_validated_records(snapshot)
    results_by_method: dict[tuple[str, str], list[ClassificationResults]] = {}
    for run in runs:
        seed_results = results_by_method.setdefault((run.recipe.model, run.recipe.mix), [])
        seed_results.append(build_classification_results(records, run.result.predictions, snapshot.classes))
    baseline_predictions = predict_with_mean_pooling(project, snapshot, scale_progress(progress, 99, 100))
    baseline = [build_classification_results(records, baseline_predictions, snapshot.classes)]
    rows = [
        ComparisonRow(
            model=model,
            mix=mix,
            auc=estimate_metric(seed_results, "auc"),
            accuracy=estimate_metric(seed_results, "accuracy"),
            auc_minus_unmixed=(
                compute_paired_difference(results_by_method[model, "none"], seed_results) if mix != "none" else None
            ),
            auc_minus_baseline=compute_paired_difference(baseline, seed_results),
        )
        for (model, mix), seed_results in results_by_method.items()
    ]
    seed_count = len(runs) // len(rows)
    return Comparison(rows, estimate_metric(baseline, "auc"), estimate_metric(baseline, "accuracy"), seed_count)


def predict_with_mean_pooling(project: Project, snapshot: Snapshot, progress: Progress) -> dict[str, Prediction]:
    """Return the out-of-fold predictions, by slide id, of a logistic regression on each slide's mean features."""
    store, classes, predictions = project.require_bag_store(snapshot.features), snapshot.classes, {}
    means = _compute_mean_features(store, snapshot.cases, progress)
    for fold in snapshot.list_folds():
        train_records = [
            record for record in snapshot.list_training_records(fold) if record.label and not record.conflict
        ]
        targets = torch.from_numpy(
            encode_targets([classes.names.index(record.label) for record in train_records], classes)
        )
        weight, bias = fit_mean_pool(torch.stack([means[record.slide_id] for record in train_records]), targets)
        for record in (record for record in snapshot.cases if record.fold == fold):
            logits = torch.cat(
                [torch.zeros(int(bool(classes.negative))), weight @ means[record.slide_id] + bias]
            ).double()
            scores = dict(zip(classes.names, logits.softmax(dim=0).tolist(), strict=True))
            predictions[record.slide_id] = Prediction(predicted=classes.names[int(logits.argmax())], scores=scores)
    return predictions


def _compute_mean_features(
    store: BagStore, records: Sequence[SlideRecord], progress: Progress
) -> dict[str, torch.Tensor]:
    """Return the (d,) mean feature vector of each of `records`, by slide id."""
    # One preallocated array: small per-slide tensors would fragment the heap between the large temporary ones.
    means = torch.zeros(len(records), store.map_features(records[0].slide_id).shape[1])

    def compute_mean(index: int, report_progress: Callable[[float], None]) -> None:
        report_progress(0)
        features = torch.from_numpy(store.map_features(records[index].slide_id))
        for chunk in features.split(CHUNK_ROWS):
            means[index] += chunk.float().sum(dim=0) / len(features)

    run_in_threads(range(len(records)), compute_mean, "Averaging features", progress)
    return {record.slide_id: mean for record, mean in zip(records, means, strict=True)}
