"""Fit and load the references against which a run's slides are checked for being out of distribution."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.results import SlideRecord
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.learning.out_of_distribution import DistributionReference, fit_reference
from napari_rankmix.pipeline.parallel import run_in_threads
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.runs import Run
from napari_rankmix.project.serialization import read_array, read_arrays, translate_parse_errors, write_arrays

MAX_SLIDE_COUNT = 200
ROWS_PER_SLIDE = 40
MIN_SAMPLE_ROW_COUNT = 2048
"""A small cohort contributes more than `ROWS_PER_SLIDE` rows of each slide, up to this total."""

type References = dict[int, DistributionReference]
"""By fold. A fold is missing if its reference can be neither read nor fitted."""


def read_reference(path: Path) -> DistributionReference:
    """Read the reference file at `path`, or raise `CorruptFileError`."""
    with translate_parse_errors(path):
        return DistributionReference.from_arrays(read_arrays(path))


def load_references(run: Run, store: BagStore, progress: Progress = ignore_progress) -> References:
    """Return the reference of each trained fold of `run`, whose bags are in `store`. Nothing is written.

    Where none is stored, as in training version 1, it is fitted to the fold's training slides. If those are not in
    `store`, as for an imported model, a coarse one is made from the fold's feature scaler.
    """
    references: References = {}
    is_imported = run.is_finished and run.result.imported

    def load_fold(fold: int, report_progress: Callable[[float], None]) -> None:
        report_progress(0)
        if run.get_reference_path(fold).exists():
            references[fold] = read_reference(run.get_reference_path(fold))
        elif not is_imported and (records := _select_training_records(run, store, fold)):
            references[fold] = _fit_to_records(records, store)
        elif run.recipe.standardise:
            references[fold] = read_scaler_reference(run.get_weights_path(fold))

    run_in_threads(run.list_trained_folds(), load_fold, "Summarising the training slides", progress)
    return dict(sorted(references.items()))


def store_references(run: Run, references: References) -> None:
    """Write those of `references` that `run` does not have yet."""
    for fold, reference in references.items():
        if not run.get_reference_path(fold).exists():
            write_arrays(run.get_reference_path(fold), reference.to_arrays())


def read_scaler_reference(weights_path: Path) -> DistributionReference:
    """Return the coarse reference that the feature scaler in a fold's weights file gives."""
    mean, deviation, root = (read_array(weights_path, f"scaler.{name}") for name in ("mean", "deviation", "root"))
    return DistributionReference.from_moments(mean, deviation, root=bool(root))


def _select_training_records(run: Run, store: BagStore, fold: int) -> list[SlideRecord]:
    """Return a bounded sample of the slides that `fold` trained on and whose bags are unchanged."""
    records = [
        record
        for record in run.snapshot.list_training_records(fold)
        if record.label or record.slide_id in run.tile_labels
    ]
    # Sorted so that the evenly spaced sample keeps the proportions of classes and sites.
    records.sort(key=lambda record: (record.label, record.site, record.slide_id))
    sample = (records[index] for index in select_evenly_spaced(len(records), MAX_SLIDE_COUNT))
    return [
        record
        for record in sample
        if (metadata := store.read_metadata(record.slide_id)) and metadata.compute_digest() == record.bag
    ]


def _fit_to_records(records: list[SlideRecord], store: BagStore) -> DistributionReference:
    row_count = max(ROWS_PER_SLIDE, MIN_SAMPLE_ROW_COUNT // len(records))
    samples: list[np.ndarray] = [
        store.read_feature_rows(slide_id, select_evenly_spaced(metadata.tile_count, row_count))
        for slide_id, metadata in store.read_all_metadata(record.slide_id for record in records).items()
    ]
    return fit_reference(samples, [record.patient_id for record in records])
