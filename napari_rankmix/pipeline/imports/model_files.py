"""Read an exported model, and validate all of it before a project is modified."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.results import TRAINING_VERSION
from napari_rankmix.learning.ensemble_heads import EnsembleHeads
from napari_rankmix.learning.fold_model import FoldModel
from napari_rankmix.learning.out_of_distribution import DistributionReference
from napari_rankmix.pipeline.exports.model_bundle import FOLD_INDICES, get_file_name
from napari_rankmix.pipeline.models.references import References, read_reference, read_scaler_reference
from napari_rankmix.project.model_card import CARD_FILE_NAME, MODEL_FORMAT_VERSION, ModelCard
from napari_rankmix.project.serialization import Arrays, CorruptFileError, read_arrays, read_metadata, read_record

MAX_CARD_BYTES = 64_000_000


@dataclass(frozen=True, eq=False)
class ExportedModel:
    """The validated content of a directory that `export model` wrote. The mappings are by fold."""

    card: ModelCard
    feature_count: int
    weights: dict[int, bytes]
    ensemble_weights: dict[int, bytes]
    references: References


def read_exported_model(directory: Path) -> ExportedModel:
    """Read the model in `directory`, or raise `RankmixError` naming the file that is missing or corrupt."""
    card = _read_card(directory)
    has_references = card.training_version > 1
    kinds = ["fold", *["ensemble"] * bool(card.ensemble), *["reference"] * has_references]
    paths = {(kind, fold): directory / get_file_name(kind, fold) for kind in kinds for fold in card.folds}
    if missing_names := [path.name for path in paths.values() if not path.is_file()]:
        raise RankmixError(f"{directory} lacks {format_truncated_list(missing_names)}. Copy the whole directory again.")
    feature_counts, references = set(), {}
    for fold in card.folds:
        with _translate_errors(path := paths["fold", fold]):
            feature_counts.add(
                len(FoldModel.from_arrays(card.recipe, card.classes, _read_finite_arrays(path)).scaler.mean)
            )
        if card.ensemble:
            with _translate_errors(path := paths["ensemble", fold]):
                feature_counts.add(_validate_heads(path, card.ensemble.size, len(card.classes.names)))
        if reference := _read_fold_reference(directory, card, fold):
            references[fold] = reference
            feature_counts.add(len(reference.mean))
    feature_count = card.features.imported_width or min(feature_counts)
    if feature_counts != {feature_count}:
        raise RankmixError(
            f"The files in {directory} differ in their feature count: {sorted({feature_count, *feature_counts})}. "
            "Export the model again."
        )
    return ExportedModel(
        card=card,
        feature_count=feature_count,
        weights={fold: paths["fold", fold].read_bytes() for fold in card.folds},
        ensemble_weights={fold: paths["ensemble", fold].read_bytes() for fold in card.folds if card.ensemble},
        references=references,
    )


def _read_card(directory: Path) -> ModelCard:
    path = directory / CARD_FILE_NAME
    if not path.is_file():
        raise RankmixError(f"{directory} is not an exported model. Create one with rankmix export model.")
    if path.stat().st_size > MAX_CARD_BYTES:
        raise RankmixError(f"{path} exceeds the limit of {MAX_CARD_BYTES:,} bytes. Export the model again.")
    with _translate_errors(path):
        card = read_record(path, ModelCard)
        class_names = card.classes.names
        if not card.folds or not set(card.folds) <= set(FOLD_INDICES):
            raise ValueError(f"Invalid folds={card.folds}.")
        has_duplicates = len(set(class_names)) != len(class_names)
        if has_duplicates or len(class_names) < 2 or card.classes.negative not in (None, class_names[0]):
            raise ValueError(f"Invalid classes={card.classes}.")
    if card.format > MODEL_FORMAT_VERSION or card.training_version > TRAINING_VERSION:
        raise RankmixError(f"The model in {directory} is from a newer release. Upgrade napari-rankmix.")
    return card


def _read_fold_reference(directory: Path, card: ModelCard, fold: int) -> DistributionReference | None:
    """Read the fold's reference. For training version 1, which may lack the file, derive it from the scaler."""
    if (path := directory / get_file_name("reference", fold)).is_file():
        with _translate_errors(path):
            return read_reference(path)
    return read_scaler_reference(directory / get_file_name("fold", fold)) if card.recipe.standardise else None


def _validate_heads(path: Path, member_count: int, class_count: int) -> int:
    """Return the feature count of the ensemble weights at `path`."""
    heads = EnsembleHeads.from_arrays(_read_finite_arrays(path))
    if (len(heads.second), heads.second.shape[2]) != (member_count, class_count):
        raise ValueError(f"The weights do not match member_count={member_count} and class_count={class_count}.")
    if "threshold" not in read_metadata(path):
        raise ValueError("The metadata has no threshold.")
    return len(heads.components.axes)


def _read_finite_arrays(path: Path) -> Arrays:
    arrays = read_arrays(path)
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("The weights are not finite.")
    return arrays


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Convert an error from parsing or validating `path` into a `RankmixError` that names the file."""
    try:
        yield
    except CorruptFileError, SafetensorError, ValueError, LookupError, TypeError, RuntimeError:
        raise RankmixError(
            f"{path} is damaged, or belongs to another model or a newer release. Copy or export the model again."
        ) from None
