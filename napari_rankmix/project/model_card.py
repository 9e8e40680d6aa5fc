"""The description of an exported model, which an imported run also keeps."""

from pydantic import Field

from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.recipes import EnsembleRecipe, FeatureRecipe, Record, TrainRecipe
from napari_rankmix.project.runs import Run
from napari_rankmix.project.serialization import read_record

CARD_FILE_NAME = "model.json"
MODEL_FORMAT_VERSION = 1


class CohortDigests(Record):
    """One-way digests of a model's cohort. Each maps to the fold that held that patient out."""

    salt: str = Field(default="", max_length=64)
    patient_ids: dict[str, int] = Field(default_factory=dict)
    slide_ids: dict[str, int] = Field(default_factory=dict)
    features: dict[str, int] = Field(default_factory=dict)


class ModelCard(Record):
    """The content of `model.json`. It holds no identifier in clear text."""

    format: int = MODEL_FORMAT_VERSION
    classes: Classes
    features: FeatureRecipe
    recipe: TrainRecipe
    ensemble: EnsembleRecipe | None
    folds: tuple[int, ...]
    held_out: dict[str, int]
    """Maps the fingerprint of each training slide to the fold that held it out."""
    cohort: CohortDigests = Field(default_factory=CohortDigests)
    training_version: int = 1
    is_provisional: bool = False
    """Whether it was trained while its cohort was still being embedded."""


def read_imported_card(run: Run) -> ModelCard | None:
    """Return the card of the model that `run` was imported from; None for a local run or a format 1 import."""
    path = run.directory / CARD_FILE_NAME
    return read_record(path, ModelCard) if path.exists() else None
