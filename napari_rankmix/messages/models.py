"""Messages about imported models and predictions."""

from typing import TYPE_CHECKING

from napari_rankmix.domain.formatting import format_count, format_truncated_list
from napari_rankmix.domain.warnings import RunWarning
from napari_rankmix.messages.embedding import format_embedding_result
from napari_rankmix.messages.warnings import format_warning
from napari_rankmix.project.runs import Run

if TYPE_CHECKING:
    from napari_rankmix.pipeline.imports.model import ModelImportResult
    from napari_rankmix.pipeline.models.predict import PredictionResult


def format_model_import(result: ModelImportResult) -> list[str]:
    """Return messages on what an import scored, and on the slides that do not count as a test or have no call."""
    run, match = result.run, result.match
    messages = format_embedding_result(result.embedding) if result.embedding else []
    if match.fold_by_slide:
        messages.append(
            f"{format_count(len(match.fold_by_slide), 'slide')} matched the model's training cohort by file, features "
            f"or id, so they are scored out of fold and not as a test: {format_truncated_list(match.fold_by_slide)}."
        )
    if match.coincident_patient_ids:
        patient_ids = format_truncated_list(match.coincident_patient_ids)
        messages.append(
            f"The model's training cohort has the same serial numbers as patients {patient_ids}, but none of their "
            "slides, so they count as other people. If they are the same, add one training slide under its original "
            "id and import the model again."
        )
    messages += format_no_call_slides(run.result.list_no_call_slides())
    slides = format_count(len(run.snapshot.cases), "slide")
    return [*messages, f"Scored {slides} with the imported model, as run {run.id}."]


def format_no_call_slides(slide_ids: list[str]) -> list[str]:
    """Return a message that names the out-of-distribution `slide_ids`, or no message if there are none."""
    if not slide_ids:
        return []
    return [
        f"No call on {format_count(len(slide_ids), 'slide')} unlike the training slides: "
        f"{format_truncated_list(slide_ids)}. The metrics still include their scores."
    ]


def format_imported_model_kept(imported_run: Run, local_run: Run) -> str:
    """Return the message for work that used `local_run` while `imported_run` stayed current."""
    return (
        f"This uses run {local_run.id}, which was trained on this cohort. The imported model (run {imported_run.id}) "
        "stays current until you train."
    )


def format_predictions(results: list[PredictionResult]) -> list[str]:
    """Return a message for each call among `results`, with its warnings, and then the run's warnings once."""
    messages = []
    run_warnings: tuple[RunWarning, ...] = ()
    for result in results:
        if call := result.call:
            scores = ", ".join(f"{name} {score:.4f}" for name, score in call.scores.items())
            reasons = "".join(f" {format_warning(warning)}" for warning in call.slide_warnings)
            messages.append(f"{result.slide_id}: {call.predicted} ({scores}){reasons}")
            run_warnings = call.run_warnings
    return [*messages, *map(format_warning, run_warnings)]
