"""Prepare and train a run's NoisyEnsemble."""

from napari_rankmix.domain.cohort import normalize_name
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.progress import UNSHARDED, Progress, Shard, ignore_progress, scale_progress
from napari_rankmix.domain.recipes import EnsembleRecipe
from napari_rankmix.domain.results import Snapshot
from napari_rankmix.pipeline.models.members import train_members
from napari_rankmix.pipeline.models.snapshot import take_snapshot
from napari_rankmix.pipeline.models.train import TrainingOutcome, prepare_run
from napari_rankmix.pipeline.models.voting import finalize_ensemble
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Ensemble, Run


def get_or_prepare_base_run(project: Project) -> Run:
    """Return the run that an ensemble takes its pseudo labels from, which may be unfinished.

    It is the target's current run, or the newest local one if that is imported; or a new one if that is stale, has
    other features, or is provisional and more slides have been embedded.
    """
    run, store = project.runs.get_current_run(), project.require_bag_store()
    if run and run.result.imported:
        run = next((other for other in reversed(project.runs.list_finished_runs()) if not other.result.imported), None)
    if run and run.snapshot.features == store.key:
        run_outputs = RunOutputs(project, run)
        if not run_outputs.staleness.changes and run_outputs.bags.keys() == run_outputs.records.keys():
            return run
    return prepare_run(project, project.runs.get_last_recipe())


def prepare_ensemble(project: Project, run: Run, recipe: EnsembleRecipe) -> Ensemble:
    """Snapshot the project, and return the ensemble of the finished `run` for that snapshot and `recipe`.

    The ensemble may be finished, partly trained or new. Its inputs are stored.
    """
    if not run.is_finished:
        raise RankmixError(f"Run {run.id} is not finished. Run rankmix train first.")
    store = project.require_bag_store(run.snapshot.features)
    inputs = take_snapshot(project, store, run.recipe, run.snapshot.classes)
    inputs = inputs._replace(snapshot=_apply_run_folds(inputs.snapshot, run))
    if recipe.train_site is not None:
        recipe = recipe.with_updates(train_site=_resolve_train_site(inputs.snapshot, recipe.train_site))
    ensemble = run.resolve_ensemble(recipe, inputs.snapshot)
    ensemble.write_inputs(recipe, *inputs)
    return ensemble


def train_ensemble(
    project: Project, ensemble: Ensemble, shard: Shard = UNSHARDED, progress: Progress = ignore_progress
) -> TrainingOutcome:
    """Train the untrained members of `shard`. An unsharded call also computes the votes and finalizes `ensemble`."""
    if ensemble.is_finished:
        return TrainingOutcome.UP_TO_DATE
    train_members(project, ensemble, shard, scale_progress(progress, 0, 10, 7))
    if shard != UNSHARDED:
        return TrainingOutcome.SHARD_FINISHED
    finalize_ensemble(project, ensemble, scale_progress(progress, 7, 10, 3))
    return TrainingOutcome.FINISHED


def _apply_run_folds(snapshot: Snapshot, run: Run) -> Snapshot:
    """Return `snapshot` with the slides and folds of `run`, whose models give each fold's pseudo labels."""
    fold_by_slide = {record.slide_id: record.fold for record in run.snapshot.cases}
    records = tuple(
        record.model_copy(update={"fold": fold_by_slide[record.slide_id]})
        for record in snapshot.cases
        if record.slide_id in fold_by_slide
    )
    return snapshot.model_copy(update={"cases": records})


def _resolve_train_site(snapshot: Snapshot, train_site: str) -> str:
    """Return the snapshot's spelling of `train_site`, or raise `RankmixError` if no slide has that site."""
    sites = {normalize_name(record.site): record.site for record in snapshot.cases if record.site}
    if site := sites.get(normalize_name(train_site)):
        return site
    hint = f"Choose from {format_truncated_list(sites.values())}" if sites else "Add a site column to the label table"
    raise RankmixError(f"Invalid train_site={train_site!r}: no slide comes from this site. {hint}.")
