"""Evaluation of a run's predictions against slide and patient labels."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from napari_rankmix.analysis.metrics import METRICS, ClassificationResults, compute_paired_difference, summarize_metrics
from napari_rankmix.analysis.patient_pooling import pool_predictions, pool_table_labels
from napari_rankmix.domain.cohort import TEST_FOLD, Classes
from napari_rankmix.domain.results import Prediction, SlideRecord, Snapshot

PATIENT_VIEW_SUFFIX = ", per patient"


class SlideLabels(NamedTuple):
    """A slide's label after reviews, and its original label."""

    label: str
    original_label: str


class _View(NamedTuple):
    name: str
    records: list[SlideRecord]
    all_records: list[SlideRecord]
    """The records of the same split, including the excluded ones."""
    original: bool
    """Whether the labels before review are used."""


def build_classification_results(
    records: Iterable[SlideRecord], predictions: Mapping[str, Prediction], classes: Classes, *, original: bool = False
) -> ClassificationResults:
    """Collect the `records` that have a label and a prediction. If `original` is true, use the labels before review."""
    rows = [
        (record.patient_id, label, predictions[record.slide_id])
        for record in records
        if record.slide_id in predictions and (label := _get_label(record, original)) in classes.names
    ]
    return _collect_results(rows, classes)


def list_cross_validated_records(snapshot: Snapshot) -> list[SlideRecord]:
    """Return the records that are neither in the test split nor excluded."""
    return [record for record in snapshot.cases if record.fold != TEST_FOLD and not record.excluded]


def compute_run_metrics(snapshot: Snapshot, predictions: Mapping[str, Prediction]) -> dict[str, Any]:
    """Return metric summaries by view name, such as "out of fold", followed by those of `compute_patient_metrics`.

    Views that reviews did not change are omitted.
    """
    views: dict[str, Any] = {}
    for view in _generate_views(snapshot):
        results = build_classification_results(view.records, predictions, snapshot.classes, original=view.original)
        if len(results.true_labels):
            views[view.name] = summarize_metrics(results)
    return views | compute_patient_metrics(snapshot, predictions)


def compute_patient_metrics(
    snapshot: Snapshot,
    predictions: Mapping[str, Prediction],
    unrecorded_labels: Mapping[str, Sequence[SlideLabels]] | None = None,
) -> dict[str, Any]:
    """Return each view of `compute_run_metrics` with one row per patient, under its name plus `PATIENT_VIEW_SUFFIX`.

    "patients" is the row count, and "slides" the number of their slides. A view in which every patient has one slide
    would repeat the slide metrics, and is omitted. `unrecorded_labels` are, by patient id, the labels that `snapshot`
    lacks: those of slides without features, and of rare classes. They count towards the patient's label.
    """
    views: dict[str, Any] = {}
    for view in _generate_views(snapshot):
        records_by_patient = _group_by_patient(record for record in view.records if record.slide_id in predictions)
        all_records_by_patient, rows, slide_count = _group_by_patient(view.all_records), [], 0
        if all(len(records) == 1 for records in all_records_by_patient.values()):
            continue
        for patient_id, records in records_by_patient.items():
            sources: list[SlideRecord | SlideLabels] = [
                *all_records_by_patient[patient_id],
                *(unrecorded_labels or {}).get(patient_id, ()),
            ]
            label = pool_table_labels([_get_label(source, view.original) for source in sources], snapshot.classes)
            # If every slide with the patient's label is excluded or unscored, the other slides cannot show it.
            if label in snapshot.classes.names and any(
                _get_label(record, view.original) == label for record in records
            ):
                slide_predictions = [predictions[record.slide_id] for record in records]
                rows.append((patient_id, label, pool_predictions(slide_predictions, snapshot.classes)))
                slide_count += len(records)
        if rows:
            summary = summarize_metrics(_collect_results(rows, snapshot.classes))
            views[view.name + PATIENT_VIEW_SUFFIX] = summary | {"slides": slide_count, "patients": len(rows)}
    return views


def repair_zero_width_intervals(
    metrics: dict[str, Any], predictions: Mapping[str, Prediction], load_snapshot: Callable[[], Snapshot]
) -> dict[str, Any]:
    """Return stored `metrics` with new bounds in each view that has a zero-width bootstrap interval.

    Point estimates stay as stored. `load_snapshot` is called only if there is such a view.
    """
    degenerate_names = [
        name
        for name, view in metrics.items()
        if any(view.get(metric) and view[metric][1] == view[metric][2] for metric in METRICS)
    ]
    if not degenerate_names:
        return metrics
    recomputed, repaired = compute_run_metrics(load_snapshot(), predictions), dict(metrics)
    for name in recomputed.keys() & degenerate_names:
        repaired[name] = metrics[name] | {
            metric: [metrics[name][metric][0], *recomputed[name][metric][1:]]
            for metric in METRICS
            if metrics[name].get(metric) and recomputed[name][metric]
        }
    return repaired


def compute_run_differences(
    snapshot: Snapshot, before: Mapping[str, Prediction], after: Mapping[str, Prediction]
) -> dict[str, list[float] | None]:
    """Return the paired AUC difference, `after` minus `before`, on the slides that both scored, by label version."""
    records = [
        record
        for record in list_cross_validated_records(snapshot)
        if record.slide_id in before and record.slide_id in after
    ]
    label_versions = {"current labels": False}
    if any(record.label != record.original_label for record in records):
        label_versions["original labels"] = True
    return {
        name: compute_paired_difference(
            [build_classification_results(records, before, snapshot.classes, original=original)],
            [build_classification_results(records, after, snapshot.classes, original=original)],
        )
        for name, original in label_versions.items()
    }


def _generate_views(snapshot: Snapshot) -> Iterator[_View]:
    for name, is_test in (("out of fold", False), ("test split", True)):
        all_records = [record for record in snapshot.cases if (record.fold == TEST_FOLD) == is_test]
        included_records = [record for record in all_records if not record.excluded]
        has_revised_labels = any(record.label != record.original_label for record in all_records)
        groups = {"": included_records} | (
            {", before exclusions": all_records} if len(included_records) < len(all_records) else {}
        )
        for suffix, records in groups.items():
            for original in sorted({False, has_revised_labels}):
                yield _View(f"{name}{', original labels' * original}{suffix}", records, all_records, original)


def _get_label(record: SlideRecord | SlideLabels, original: bool) -> str:
    return record.original_label if original else record.label


def _group_by_patient(records: Iterable[SlideRecord]) -> dict[str, list[SlideRecord]]:
    records_by_patient = defaultdict(list)
    for record in records:
        records_by_patient[record.patient_id].append(record)
    return records_by_patient


def _collect_results(rows: Sequence[tuple[str, str, Prediction]], classes: Classes) -> ClassificationResults:
    """Convert (patient id, label, prediction) `rows` to arrays."""
    names = classes.names
    return ClassificationResults(
        [patient_id for patient_id, _, _ in rows],
        np.array([names.index(label) for _, label, _ in rows], int),
        np.array([names.index(prediction.predicted) for _, _, prediction in rows], int),
        np.array([[prediction.scores[name] for name in names] for _, _, prediction in rows]).reshape(-1, len(names)),
        [names.index(name) for name in classes.scored],
    )
