"""Export a run's models as one directory, for `import model` in another project."""

import hashlib
from functools import partial
from pathlib import Path

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_count
from napari_rankmix.pipeline.exports.output import write_outputs
from napari_rankmix.pipeline.exports.run_marks import list_outdated_warnings
from napari_rankmix.pipeline.models.references import load_references
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.training_cohort import compute_cohort_digests, list_non_test_records
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.model_card import CARD_FILE_NAME, ModelCard, read_imported_card
from napari_rankmix.project.runs import Run
from napari_rankmix.project.serialization import write_arrays

FILE_KINDS = ("fold", "reference", "ensemble")
FOLD_INDICES = range(10)
WARNINGS_FILE_NAME = "WARNINGS.txt"


def get_file_name(kind: str, fold: int) -> str:
    """Return the bundle's file name for `kind`, one of `FILE_KINDS`, and `fold`."""
    return f"{kind}{fold}.safetensors"


def export_model(run_outputs: RunOutputs, output_directory: Path) -> None:
    """Write the run's weights, references, `heads` ensemble, licence and card as one atomic batch.

    Raise `RankmixError` if the run was trained on a slide that has since been withdrawn, or its metrics are.
    """
    run = run_outputs.require_run()
    _check_exportable(run_outputs)
    store = run_outputs.project.require_bag_store(run.snapshot.features)
    ensemble = run_outputs.ensemble if run_outputs.ensemble and run_outputs.ensemble.recipe.members == "heads" else None
    with write_outputs(run_outputs.project, output_directory) as batch:
        # Files of an earlier export with more folds, or with an ensemble, must not remain.
        for name in (get_file_name(kind, fold) for kind in FILE_KINDS for fold in FOLD_INDICES):
            batch.remove_file(name)
        for fold in run.list_trained_folds():
            batch.write_file(get_file_name("fold", fold), run.get_weights_path(fold).read_bytes())
            if ensemble:
                batch.write_file(get_file_name("ensemble", fold), ensemble.get_weights_path(fold).read_bytes())
        for fold, reference in load_references(run, store).items():
            batch.write_file(get_file_name("reference", fold), partial(write_arrays, arrays=reference.to_arrays()))
        batch.write_file(
            "LICENCE.txt",
            f"These models were trained on features from {store.recipe.encoder}, whose licence is: "
            f"{store.recipe.licence}.\nSome encoders' licences extend to models trained on their features. "
            "For research use; not for diagnosis.\n",
        )
        if warnings := list_outdated_warnings(run_outputs):
            batch.write_file(WARNINGS_FILE_NAME, "".join(f"{warning}\n" for warning in warnings))
        else:
            batch.remove_file(WARNINGS_FILE_NAME)
        # An imported run keeps its card, which identifies the training cohort and not the scored one.
        card = read_imported_card(run) or _build_card(run, store)
        batch.write_file(
            CARD_FILE_NAME,
            card.model_copy(update={"ensemble": ensemble.recipe if ensemble else None}).model_dump_json(),
        )


def _check_exportable(run_outputs: RunOutputs) -> None:
    run, project = run_outputs.require_run(), run_outputs.project
    if run_outputs.are_metrics_withdrawn and not run.result.imported:
        raise RankmixError(
            f"Cannot export the model of run {run.id}: a patient spans its folds, so no fold has left that patient "
            "out. Run rankmix train, then export the new run."
        )
    # Weights, references and the card's digests all derive from the training slides, and none can be taken out.
    records = [] if run.result.imported else list_non_test_records(run.snapshot.cases)
    if withdrawn_count := sum(record.slide_id not in project.slides for record in records):
        raise RankmixError(
            f"Cannot export the model of run {run.id}: it was trained on "
            f"{format_count(withdrawn_count, 'withdrawn slide')}. Run rankmix train, then export the new run."
        )


def _build_card(run: Run, store: BagStore) -> ModelCard:
    records, folds = list_non_test_records(run.snapshot.cases), run.list_trained_folds()
    salt = hashlib.sha256(run.get_weights_path(folds[0]).read_bytes()).hexdigest()[:32]
    fingerprints = (
        (metadata.fingerprint, record.fold) for record in records if (metadata := store.read_metadata(record.slide_id))
    )
    return ModelCard(
        classes=run.snapshot.classes,
        features=store.recipe,
        recipe=run.recipe,
        ensemble=None,
        folds=tuple(folds),
        held_out=dict(sorted(fingerprints)),
        cohort=compute_cohort_digests(records, store, salt),
        training_version=run.result.training_version,
        is_provisional=run.snapshot.is_provisional,
    )
