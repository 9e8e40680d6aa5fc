"""Score a cohort with a model from another project."""

import hashlib
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.cohort import TEST_FOLD
from napari_rankmix.domain.errors import Cancelled, RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.progress import Progress, ignore_progress, scale_progress
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.pipeline.extraction.embed import EmbeddingResult, embed_slides
from napari_rankmix.pipeline.imports.model_files import ExportedModel, read_exported_model
from napari_rankmix.pipeline.ingest.cohort_updates import record_rescans
from napari_rankmix.pipeline.ingest.targets import stage_target
from napari_rankmix.pipeline.models.bag_dataset import BagDataset
from napari_rankmix.pipeline.models.references import store_references
from napari_rankmix.pipeline.models.snapshot import TrainingInputs, take_snapshot
from napari_rankmix.pipeline.models.train import finalize_run
from napari_rankmix.pipeline.models.voting import finalize_ensemble
from napari_rankmix.pipeline.training_cohort import CohortMatch, match_cohort
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.model_card import CARD_FILE_NAME, ModelCard
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Run
from napari_rankmix.project.serialization import write_record


@dataclass(frozen=True, eq=False)
class ModelImportResult:
    """The result of `import_model`. `run` holds the model's weights and its predictions for this cohort."""

    run: Run
    match: CohortMatch
    embedding: EmbeddingResult | None
    """None if the model uses imported features."""


def import_model(project: Project, model_directory: Path, progress: Progress = ignore_progress) -> ModelImportResult:
    """Embed the slides as the model needs, store its predictions as a run, and make it its target's current run.

    The project's classes, current features and current run change only once the run is complete. A failure removes
    the directories that the import created; a cancellation keeps the bags, so that the import can be resumed.
    """
    model = read_exported_model(model_directory)
    if record_rescans(project):
        project = Project(project.directory)
    card, staged_project = model.card, _stage_model_target(project, model.card)
    # The model's target may be this project's label column.
    recipe = card.recipe.with_updates(target=staged_project.target.name)
    with ExitStack() as rollback:
        if card.features.imported_width:
            store, embedding = _require_imported_store(project, card), None
        else:
            store, embedding = _embed_slides(project, card, rollback, scale_progress(progress, 0, 10, 9))
        inputs = take_snapshot(staged_project, store, recipe, card.classes)
        _check_feature_count(model, store, inputs)
        match = match_cohort(card, inputs.snapshot.cases, store)
        records = tuple(
            record.model_copy(update={"fold": match.fold_by_slide.get(record.slide_id, TEST_FOLD)})
            for record in inputs.snapshot.cases
        )
        updates = {"cases": records, "is_provisional": card.is_provisional}
        inputs = inputs._replace(snapshot=inputs.snapshot.model_copy(update=updates))
        run = _create_run(staged_project, model, recipe, inputs, rollback, scale_progress(progress, 9, 10))
        rollback.pop_all()
    if staged_project.cohort is not project.cohort:
        project.cohort_log.append_change(staged_project.cohort.changes[-1])
    project.set_current_bag_store(store)
    project.runs.set_current_run(run)
    return ModelImportResult(run, match, embedding)


def _stage_model_target(project: Project, card: ModelCard) -> Project:
    """Return `project` opened for the model's target. A change that gives it the model's classes is in memory only."""
    name, classes = card.recipe.target, card.classes
    if name in (target.name for target in project.list_targets()) and project.with_target(name).classes == classes:
        return project.with_target(name)
    staged_project = stage_target(project, name, classes=classes.names, negative=classes.negative or "none")
    if unknown_names := set(staged_project.classes.names) - set(classes.names):
        raise RankmixError(
            f"The model has no class {format_truncated_list(sorted(unknown_names))}. Use its classes in the label "
            f"table, or map values to them with rankmix target --map: {format_truncated_list(classes.names)}."
        )
    return staged_project


def _require_imported_store(project: Project, card: ModelCard) -> BagStore:
    store, expected = project.get_bag_store(), card.features
    if not store or (store.recipe.encoder, store.recipe.imported_width) != (expected.encoder, expected.imported_width):
        raise RankmixError(
            f"The model needs {expected.imported_width} features from {expected.encoder}. "
            "Import them first, with rankmix import features."
        )
    return store


def _embed_slides(
    project: Project, card: ModelCard, rollback: ExitStack, progress: Progress
) -> tuple[BagStore, EmbeddingResult | None]:
    _remove_on_failure(project.directory / "quality", rollback)
    _remove_on_failure(project.directory / "bags" / card.features.compute_digest(), rollback)
    store = BagStore.create(project.directory / "bags", card.features)
    return store, embed_slides(project, store, progress=progress)


def _check_feature_count(model: ExportedModel, store: BagStore, inputs: TrainingInputs) -> None:
    feature_counts = {
        metadata.feature_count
        for metadata in store.read_all_metadata(record.slide_id for record in inputs.snapshot.cases).values()
    }
    if feature_counts != {model.feature_count}:
        raise RankmixError(
            f"The model needs {model.feature_count} features per tile, and {store.recipe.encoder} gives "
            f"{max(feature_counts, default='none')} here. Export the model again."
        )


def _create_run(
    project: Project,
    model: ExportedModel,
    recipe: TrainRecipe,
    inputs: TrainingInputs,
    rollback: ExitStack,
    progress: Progress,
) -> Run:
    """Store the model as a run, with its ensemble if it has one, and score the slides of `inputs`."""
    card, snapshot = model.card, inputs.snapshot
    content = b"".join([*model.weights.values(), *model.ensemble_weights.values(), card.model_dump_json().encode()])
    run = project.runs.resolve_run(recipe, snapshot, hashlib.sha256(content).hexdigest())
    _remove_on_failure(run.directory, rollback, keep_if_cancelled=False)
    run.write_inputs(recipe, *inputs)
    if not run.is_finished:
        write_record(run.directory / CARD_FILE_NAME, card)
        for fold, weights in model.weights.items():
            write_atomically(run.get_weights_path(fold), weights)
        store_references(run, model.references)
        finalize_run(
            run,
            BagDataset(project.require_bag_store(snapshot.features), snapshot, inputs.tile_labels),
            scale_progress(progress, 0, 2),
            references=model.references,
            imported=True,
            training_version=card.training_version,
        )
    if card.ensemble:
        ensemble = run.resolve_ensemble(card.ensemble, snapshot)
        ensemble.write_inputs(card.ensemble, *inputs)
        if not ensemble.is_finished:
            for fold, weights in model.ensemble_weights.items():
                write_atomically(ensemble.get_weights_path(fold), weights)
            finalize_ensemble(project, ensemble, scale_progress(progress, 1, 2))
        run.set_current_ensemble(ensemble)
    return run


def _remove_on_failure(directory: Path, rollback: ExitStack, *, keep_if_cancelled: bool = True) -> None:
    """If `directory` does not exist yet, register its removal with `rollback`."""

    def remove_directory(error_type: type[BaseException] | None, *_: object) -> None:
        if not (keep_if_cancelled and error_type in (Cancelled, KeyboardInterrupt)):
            shutil.rmtree(directory, ignore_errors=True)

    if not directory.exists():
        rollback.push(remove_directory)
