"""The handler of each job step.

A handler has two phases. `prepare` stores the step's inputs and returns the id of its output. `execute` computes that
output, or one shard of it, skips what already exists, and returns messages for the user. Rarely used modules that are
slow to import are imported by their handlers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from napari_rankmix.domain.progress import UNSHARDED, Progress, Shard
from napari_rankmix.domain.recipes import EnsembleRecipe, PretrainRecipe, TrainRecipe
from napari_rankmix.domain.warnings import RunWarning
from napari_rankmix.jobs.launch import ENSURE_TRAINED_STEP, PROVISIONAL_EMBED_STEP_NAME
from napari_rankmix.jobs.records import Step
from napari_rankmix.messages.embedding import format_embedding_result, format_pretraining_result
from napari_rankmix.messages.exports import format_file_export
from napari_rankmix.messages.models import format_imported_model_kept, format_model_import
from napari_rankmix.messages.quality import format_quality_result
from napari_rankmix.messages.studies import format_comparison, format_study
from napari_rankmix.messages.tile_accuracy import format_ensemble_summary
from napari_rankmix.messages.training import (
    format_comparison_shard,
    format_ensemble_training,
    format_provisional_run,
    format_training_result,
    format_training_shard,
)
from napari_rankmix.messages.warnings import format_warning
from napari_rankmix.pipeline.exports.report import write_report
from napari_rankmix.pipeline.extraction.embed import embed_slides, prepare_embedding
from napari_rankmix.pipeline.extraction.qc import assess_quality
from napari_rankmix.pipeline.imports.model import import_model
from napari_rankmix.pipeline.ingest.cohort_updates import record_rescans
from napari_rankmix.pipeline.models.compare import prepare_comparison, run_comparison
from napari_rankmix.pipeline.models.ensemble import get_or_prepare_base_run, prepare_ensemble, train_ensemble
from napari_rankmix.pipeline.models.ensemble_evaluation import evaluate_tile_accuracy
from napari_rankmix.pipeline.models.provisional import embed_with_provisional_run
from napari_rankmix.pipeline.models.train import prepare_run, train_run
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.staleness import list_leaked_patients
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Ensemble, Run
from napari_rankmix.project.studies import write_study

type StepOptions = dict[str, Any]


class PreparedStep(NamedTuple):
    """The result of a handler's `prepare` phase."""

    output_id: str = ""
    unit_count: int = 1
    """The number of independent work units, which is the maximum useful shard count; 0 if the output is complete."""


class StepHandler(NamedTuple):
    """The two phases of a step."""

    execute: Callable[[Project, Step, Shard, Progress], list[str]]
    prepare: Callable[[Project, StepOptions], PreparedStep] = lambda project, options: PreparedStep()
    weight: float = 1
    """The typical duration relative to other steps, which sets the step's fraction of the job's progress."""


def _prepare_embedding(project: Project, options: StepOptions) -> PreparedStep:
    record_rescans(project)
    return PreparedStep(prepare_embedding(project, options).key, len(project.slides))


def _execute_embedding(project: Project, step: Step, shard: Shard, progress: Progress) -> list[str]:
    with _open_embedding_store(project, step) as store:
        return format_embedding_result(embed_slides(project, store, shard, progress))


def _prepare_provisional_embedding(project: Project, options: StepOptions) -> PreparedStep:
    return _prepare_embedding(project, options["embed"])


def _execute_provisional_embedding(project: Project, step: Step, shard: Shard, progress: Progress) -> list[str]:
    with _open_embedding_store(project, step) as store:
        result = embed_with_provisional_run(project, store, TrainRecipe(**step.options["train"]), progress)
    return [*format_provisional_run(result), *format_embedding_result(result.embedding)]


@contextmanager
def _open_embedding_store(project: Project, step: Step) -> Iterator[BagStore]:
    store = project.require_bag_store(step.output_id)
    try:
        yield store
    finally:
        # Also after a cancellation, so that `embed` without options resumes with this recipe.
        if any(store.directory.glob("*.safetensors")):
            project.set_current_bag_store(store)


def _build_train_recipe(project: Project, options: StepOptions) -> TrainRecipe:
    """A format-1 request names its target only in `options`. The project gives the name its stored spelling."""
    target = project.with_target(options.get("target") or project.target.name).target
    return TrainRecipe.model_validate({**options, "target": target.name})


def _create_prepared_step(run: Run) -> PreparedStep:
    return PreparedStep(run.id, 0 if run.is_finished else len(run.snapshot.list_folds()))


def _get_prepared_run(project: Project, step: Step) -> Run:
    return Run(project.runs.directory / str(step.output_id))


def _prepare_training(project: Project, options: StepOptions) -> PreparedStep:
    return _create_prepared_step(prepare_run(project, _build_train_recipe(project, options)))


def _execute_training(
    project: Project, step: Step, shard: Shard, progress: Progress, *, make_current: bool = True
) -> list[str]:
    run = _get_prepared_run(project, step)
    result = train_run(project, run, shard, progress)
    if not run.is_finished:
        return format_training_shard(result)
    if make_current:
        project.runs.set_current_run(run)
    # The cohort is read again: it may have been corrected during training.
    return format_training_result(result, RunOutputs(Project(project.directory, run.recipe.target), run))


def _prepare_base_run(project: Project, options: StepOptions) -> PreparedStep:
    return _create_prepared_step(get_or_prepare_base_run(project))


def _execute_base_run(project: Project, step: Step, shard: Shard, progress: Progress) -> list[str]:
    """Train the run that an ensemble or a study needs. It never replaces an imported model as the current run."""
    run, current_run = _get_prepared_run(project, step), project.runs.get_current_run()
    imported_run = current_run if current_run and current_run.result.imported else None
    was_finished = run.is_finished
    messages = _execute_training(project, step, shard, progress, make_current=imported_run is None)
    notices = [format_imported_model_kept(imported_run, run)] if imported_run and shard == UNSHARDED else []
    return notices if was_finished else [*messages, *notices]


def _prepare_ensemble(project: Project, options: StepOptions) -> PreparedStep:
    ensemble = prepare_ensemble(project, get_or_prepare_base_run(project), EnsembleRecipe(**options))
    units_per_fold = ensemble.recipe.size if ensemble.recipe.members == "cnn" else 1
    unit_count = 0 if ensemble.is_finished else len(ensemble.snapshot.list_folds()) * units_per_fold
    return PreparedStep(ensemble.directory.relative_to(project.runs.directory).as_posix(), unit_count)


def _execute_ensemble(project: Project, step: Step, shard: Shard, progress: Progress) -> list[str]:
    ensemble = Ensemble(project.runs.directory / str(step.output_id))
    messages = format_ensemble_training(ensemble.recipe, train_ensemble(project, ensemble, shard, progress))
    if shard == UNSHARDED:
        ensemble.run.set_current_ensemble(ensemble)
        project = Project(project.directory, ensemble.run.recipe.target)  # It may have been corrected meanwhile.
        if list_leaked_patients(project, ensemble.snapshot):
            return [*messages, format_warning(RunWarning.METRICS_WITHDRAWN)]
        messages += format_ensemble_summary(ensemble, evaluate_tile_accuracy(project, ensemble))
    return messages


def _prepare_comparison(project: Project, options: StepOptions) -> PreparedStep:
    runs = prepare_comparison(
        project, _build_train_recipe(project, options["recipe"]), options["models"], options["mixes"], options["seeds"]
    )
    return PreparedStep(" ".join(run.id for run in runs), len(runs))


def _execute_comparison(project: Project, step: Step, shard: Shard, progress: Progress) -> list[str]:
    runs = [Run(project.study_runs.directory / run_id) for run_id in str(step.output_id).split()]
    if (comparison := run_comparison(project, runs, shard, progress)) is None:
        return format_comparison_shard(len(shard.select_units(runs)))
    study = format_comparison(comparison)
    write_study(project.with_target(runs[0].recipe.target), "compare", study)
    return study.format_lines()


def _execute_study(project: Project, step: Step, shard: Shard, progress: Progress) -> list[str]:
    from napari_rankmix.pipeline.models.studies import run_study

    name, recipe = step.options["name"], EnsembleRecipe(**step.options["recipe"])
    result = run_study(project, get_or_prepare_base_run(project), name, recipe, progress)
    study = format_study(name, result, recipe.train_site)
    write_study(project, name, study)
    return study.format_lines()


def _execute_pretraining(project: Project, step: Step, shard: Shard, progress: Progress) -> list[str]:
    from napari_rankmix.pipeline.extraction.pretrain import pretrain_encoder

    return format_pretraining_result(pretrain_encoder(project, PretrainRecipe(**step.options), progress))


def _execute_quality_control(project: Project, step: Step, shard: Shard, progress: Progress) -> list[str]:
    return format_quality_result(assess_quality(project, progress))


def _execute_report(project: Project, step: Step, shard: Shard, progress: Progress) -> list[str]:
    return format_file_export(write_report(project, progress=progress))


def _execute_model_import(project: Project, step: Step, shard: Shard, progress: Progress) -> list[str]:
    return format_model_import(import_model(project, Path(step.options["path"]), progress))


STEP_HANDLERS = {
    "embed": StepHandler(_execute_embedding, _prepare_embedding, weight=6),
    PROVISIONAL_EMBED_STEP_NAME: StepHandler(_execute_provisional_embedding, _prepare_provisional_embedding, weight=6),
    "train": StepHandler(_execute_training, _prepare_training, weight=2),
    ENSURE_TRAINED_STEP.name: StepHandler(_execute_base_run, _prepare_base_run, weight=0.3),
    "ensemble": StepHandler(_execute_ensemble, _prepare_ensemble),
    "compare": StepHandler(_execute_comparison, _prepare_comparison),
    "study": StepHandler(_execute_study, weight=4),
    "pretrain": StepHandler(_execute_pretraining),
    "qc": StepHandler(_execute_quality_control),
    "report": StepHandler(_execute_report),
    "import model": StepHandler(_execute_model_import),
}
"""By `Step.name`. The keys are stored in job requests."""
