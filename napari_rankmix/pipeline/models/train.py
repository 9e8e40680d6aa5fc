"""Cross-validated training of slide models."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from napari_rankmix.analysis.evaluation import compute_run_metrics
from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.progress import UNSHARDED, Progress, Shard, ignore_progress, scale_progress
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.results import TRAINING_VERSION, Prediction, RunResult, SlideRecord
from napari_rankmix.domain.reviews import get_timestamp
from napari_rankmix.domain.targets import LABEL_TARGET, QUALITY_TARGET
from napari_rankmix.learning.fold_model import FoldModel
from napari_rankmix.learning.fold_training import TrainingSet
from napari_rankmix.pipeline.models.bag_dataset import BagDataset
from napari_rankmix.pipeline.models.references import References, load_references, store_references
from napari_rankmix.pipeline.models.scoring import SlideScorer
from napari_rankmix.pipeline.models.snapshot import TrainingInputs, check_trainable, take_snapshot
from napari_rankmix.pipeline.parallel import run_in_threads
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Run, RunStore
from napari_rankmix.project.serialization import read_arrays, read_metadata, write_arrays

FOLD_PREPARATION_WEIGHT = 0.5
"""The time to build a fold's `TrainingSet`, relative to the time to train one model on it."""
CURVE_WRITE_INTERVAL_SECONDS = 1


class TrainingOutcome(Enum):
    """What a call to train a run or an ensemble did."""

    UP_TO_DATE = auto()
    """It was already finished, and nothing was trained."""
    SHARD_FINISHED = auto()
    """One shard was trained. An unsharded call must finalize it."""
    FINISHED = auto()
    """It was trained and finalized."""


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """The result of `train_run`."""

    run: Run
    outcome: TrainingOutcome
    trained_fold_count: int
    moved_slide_ids: tuple[str, ...] = ()
    """Slides whose fold in the run differs from the cohort's, because two patients have copies of one file."""


def prepare_run(
    project: Project,
    recipe: TrainRecipe,
    store: BagStore | None = None,
    runs: RunStore | None = None,
    *,
    is_provisional: bool = False,
) -> Run:
    """Snapshot the project, and return the run for that snapshot and `recipe`, with its inputs stored.

    The run may be finished, partly trained or new. `store` and `runs` default to the project's current ones.
    """
    inputs = prepare_training_inputs(project, store or project.require_bag_store(), recipe)
    inputs = inputs._replace(snapshot=inputs.snapshot.model_copy(update={"is_provisional": is_provisional}))
    run = (runs or project.runs).resolve_run(recipe, inputs.snapshot)
    run.write_inputs(recipe, *inputs)
    return run


def prepare_training_inputs(project: Project, store: BagStore, recipe: TrainRecipe) -> TrainingInputs:
    """Return `take_snapshot`, and store the target's folds. Raise `RankmixError` if nothing can be trained."""
    project = project.with_target(recipe.target).store_reviewed_folds()
    inputs = take_snapshot(project, store, recipe)
    check_trainable(inputs.snapshot, project.target)
    if recipe.target not in (LABEL_TARGET, QUALITY_TARGET):
        project.migrate()
    project.store_folds()
    return inputs


def train_run(
    project: Project, run: Run, shard: Shard = UNSHARDED, progress: Progress = ignore_progress
) -> TrainingResult:
    """Train the folds of `shard` that have no weights. An unsharded call also scores the slides and finalizes `run`."""
    if run.is_finished:
        return TrainingResult(run, TrainingOutcome.UP_TO_DATE, 0, _list_moved_slides(project, run))
    store = project.require_bag_store(run.snapshot.features)
    dataset = BagDataset(store, run.snapshot, run.tile_labels)
    folds = [fold for fold in shard.select_units(run.snapshot.list_folds()) if not run.get_weights_path(fold).exists()]
    train_folds([run], dataset, folds, scale_progress(progress, 0, 10, 9))
    if shard != UNSHARDED:
        return TrainingResult(run, TrainingOutcome.SHARD_FINISHED, len(folds))
    references = load_references(run, store, scale_progress(progress, 18, 20))
    store_references(run, references)
    finalize_run(run, dataset, scale_progress(progress, 19, 20), references=references)
    return TrainingResult(run, TrainingOutcome.FINISHED, len(folds), _list_moved_slides(project, run))


def load_folds(run: Run) -> dict[int, FoldModel]:
    """Load the model of each trained fold of `run`, by fold index."""
    return {
        fold: FoldModel.from_arrays(run.recipe, run.snapshot.classes, read_arrays(run.get_weights_path(fold)))
        for fold in run.list_trained_folds()
    }


def train_folds(runs: Sequence[Run], dataset: BagDataset, folds: Sequence[int], progress: Progress) -> None:
    """Train and store the missing weights of `runs` for `folds`, which are processed in parallel.

    All `runs` must have the same snapshot, and recipes that can share one `TrainingSet`.
    """
    snapshot = runs[0].snapshot

    def train_fold(fold: int, report_fraction: Callable[[float], None]) -> None:
        pending_runs = [run for run in runs if not run.get_weights_path(fold).exists()]
        if not pending_runs:
            return

        def report_run_fraction(run_index: int, fraction: float) -> None:
            total_weight = FOLD_PREPARATION_WEIGHT + len(pending_runs)
            report_fraction((FOLD_PREPARATION_WEIGHT + run_index + fraction) / total_weight)

        bags = dataset.get_labelled_bags(snapshot.list_training_records(fold))
        training_set = TrainingSet(bags, snapshot.classes, pending_runs[0].recipe, lambda: report_fraction(0))
        for run_index, run in enumerate(pending_runs):
            _train_fold_model(run, training_set, fold, partial(report_run_fraction, run_index))

    run_in_threads(folds, train_fold, "Training", progress, uses_device=runs[0].recipe.max_tiles is None)


def finalize_run(
    run: Run,
    dataset: BagDataset,
    progress: Progress,
    *,
    references: References | None = None,
    imported: bool = False,
    training_version: int = TRAINING_VERSION,
) -> None:
    """Score each slide and write the run's result, which marks `run` as finished.

    A slide is scored by the model of the fold that held it out, or by all folds' models if it is in no fold. Without
    `references`, as for the runs of a comparison, slides are not checked for being out of distribution.
    """
    scorer, records = SlideScorer(load_folds(run), references or {}), run.snapshot.cases

    def score_slide(record: SlideRecord, report_fraction: Callable[[float], None]) -> None:
        report_fraction(0)
        if not (path := run.get_tile_path(record.slide_id)).exists():
            scores = scorer.score_bag(dataset.get_bag(record), record.fold)
            write_arrays(path, {"scores": scores.tile_scores}, scores.prediction.model_dump())

    run_in_threads(records, score_slide, "Scoring slides", progress)
    predictions = {
        record.slide_id: Prediction(**read_metadata(run.get_tile_path(record.slide_id))) for record in records
    }
    metrics = compute_run_metrics(run.snapshot, predictions)
    run.write_result(
        RunResult(
            recipe=run.recipe,
            finished=get_timestamp(),
            predictions=predictions,
            metrics=metrics,
            imported=imported,
            training_version=training_version,
        )
    )


def _list_moved_slides(project: Project, run: Run) -> tuple[str, ...]:
    if run.recipe.target == QUALITY_TARGET:  # Its folds follow the reviewers' grades, and not the cohort's.
        return ()
    slides = project.with_target(run.recipe.target).slides
    records = (record for record in run.snapshot.cases if record.slide_id in slides)
    return tuple(record.slide_id for record in records if record.fold != slides[record.slide_id].fold)


def _train_fold_model(run: Run, training_set: TrainingSet, fold: int, report_fraction: Callable[[float], None]) -> None:
    """Train one fold and store its weights. The training curve is written periodically, for the window to plot."""
    curve: list[dict[str, float]] = []
    last_write_time = time.monotonic()

    def record_step(fraction: float, curve_point: dict[str, float] | None) -> None:
        nonlocal last_write_time
        report_fraction(fraction)
        if not curve_point:
            return
        curve.append(curve_point)
        if time.monotonic() > last_write_time + CURVE_WRITE_INTERVAL_SECONDS:
            write_atomically(run.get_curve_path(fold), json.dumps(curve))
            last_write_time = time.monotonic()

    model = training_set.train(run.recipe, fold, record_step)
    write_atomically(run.get_curve_path(fold), json.dumps(curve))
    write_arrays(run.get_weights_path(fold), model.to_arrays())
