"""Compare a run's snapshot with the cohort. The review log is not read: new reviews do not make a run stale."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from napari_rankmix.domain.cohort import TEST_FOLD, Slide
from napari_rankmix.domain.results import SlideRecord, Snapshot
from napari_rankmix.domain.targets import Target
from napari_rankmix.domain.warnings import StaleReason
from napari_rankmix.pipeline.cohort_bags import compute_patient_folds
from napari_rankmix.pipeline.training_labels import get_table_labels
from napari_rankmix.project.bags import BagMetadata
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Run


@dataclass(frozen=True)
class Staleness:
    """How the cohort differs from a run's snapshot."""

    changes: dict[StaleReason, tuple[str, ...]] = field(default_factory=dict)
    """For each reason that applies, the slide ids; for `StaleReason.CLASSES`, the class names."""
    leaked_patient_ids: tuple[str, ...] = ()
    """The patients who turned out to have slides in several of the run's folds, the test split included."""


def compute_staleness(project: Project, run: Run, bags: Mapping[str, BagMetadata] | None) -> Staleness:
    """Return the differences between the finished `run` and `project`, which is opened for the run's target.

    `bags` is the result of `read_current_bags` for the run's features, or None if these were deleted.
    """
    snapshot, slides, is_imported = run.snapshot, project.slides, run.result.imported
    pairs = [(record, slides[record.slide_id]) for record in snapshot.cases if record.slide_id in slides]
    changed_bag_pairs = [] if bags is None else [pair for pair in pairs if not has_same_bag(pair[0], bags)]
    changes = {
        StaleReason.LABELS: [
            slide.slide_id for record, slide in pairs if _has_new_label(record, slide, project.target, run)
        ],
        StaleReason.PATIENTS: [slide.slide_id for record, slide in pairs if record.patient_id != slide.patient_id],
        # An imported run's folds are those of the cohort that trained it.
        StaleReason.FOLDS: [] if is_imported else _list_moved_slides(project, pairs, bags or {}),
        StaleReason.CLASSES: _list_changed_classes(project, snapshot, is_imported),
        StaleReason.ADDED: _list_added_slides(project, snapshot, bags or {}),
        StaleReason.WITHDRAWN: [record.slide_id for record in snapshot.cases if record.slide_id not in slides],
        StaleReason.RESCANNED: [slide.slide_id for _, slide in changed_bag_pairs if slide.previous_fingerprints],
        StaleReason.FEATURES: [slide.slide_id for _, slide in changed_bag_pairs if not slide.previous_fingerprints],
    }
    return Staleness(
        {reason: tuple(names) for reason, names in changes.items() if names}, list_leaked_patients(project, snapshot)
    )


def has_same_bag(record: SlideRecord, bags: Mapping[str, BagMetadata]) -> bool:
    """Return whether `bags` has the bag that the run of `record` scored."""
    return record.slide_id in bags and bags[record.slide_id].compute_digest() == record.bag


def list_leaked_patients(project: Project, snapshot: Snapshot) -> tuple[str, ...]:
    """Return the cohort's patients that `snapshot` treats as several patients, in different folds."""
    patient_by_slide = project.cohort.patient_by_slide  # Withdrawn slides count, since the models trained on them.
    records_by_patient = defaultdict(list)
    for record in snapshot.cases:
        records_by_patient[patient_by_slide.get(record.slide_id, record.patient_id)].append(record)
    return tuple(
        patient_id
        for patient_id, records in records_by_patient.items()
        if len(records) > 1
        and len({record.fold for record in records}) > 1
        and len({record.patient_id for record in records}) > 1
    )


def _has_new_label(record: SlideRecord, slide: Slide, target: Target, run: Run) -> bool:
    table_label, original_label = get_table_labels(slide, target, run.recipe, run.snapshot.classes)
    # A table from `export labels` that repeats the reviewed label changes nothing that the run trained on.
    return original_label != record.original_label or table_label not in (record.get_table_label(), record.label)


def _list_moved_slides(
    project: Project, pairs: list[tuple[SlideRecord, Slide]], bags: Mapping[str, BagMetadata]
) -> list[str]:
    def is_moved(record: SlideRecord, fold: int) -> bool:
        if project.target.is_quality:  # Folds follow the reviewers' grades; the test split is fixed.
            return (record.fold == TEST_FOLD) != (fold == TEST_FOLD)
        return record.fold != fold

    folds = compute_patient_folds(project, bags)
    return [slide.slide_id for record, slide in pairs if is_moved(record, folds[slide.patient_id])]


def _list_changed_classes(project: Project, snapshot: Snapshot, is_imported: bool) -> list[str]:
    classes, run_names = project.classes, {*snapshot.classes.names, *snapshot.omitted_classes}
    if is_imported:
        return sorted(set(classes.names) - run_names)
    negative = classes.negative if classes.negative in snapshot.classes.names else None
    negative_names = {name for name in {negative} ^ {snapshot.classes.negative} if name}
    return sorted(run_names.symmetric_difference(classes.names) | negative_names)


def _list_added_slides(project: Project, snapshot: Snapshot, bags: Mapping[str, BagMetadata]) -> list[str]:
    """A provisional run is expected to lack the slides that were embedded after it."""
    scored_ids = {record.slide_id for record in snapshot.cases}
    return [
        slide_id
        for slide_id in project.slides
        if slide_id not in scored_ids
        and (slide_id not in snapshot.unscored or (slide_id in bags and not snapshot.is_provisional))
    ]
