"""Stratified assignment of patients to cross-validation folds."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from napari_rankmix.domain.cohort import TEST_FOLD, Slide
from napari_rankmix.domain.cohort_changes import StoredFold

MAX_FOLDS = 5


def find_patient_groups(patient_ids: Iterable[str], linked_groups: Iterable[Iterable[str]]) -> dict[str, str]:
    """Map each patient to the smallest id in their connected component, where each of `linked_groups` is connected."""
    # scipy's DisjointSet takes longer to import than `status` takes to run.
    group_by_patient = {patient: patient for patient in patient_ids}
    members_by_group: dict[str, list[str]] = {}
    for linked_patients in linked_groups:
        if groups := {group_by_patient[patient] for patient in linked_patients}:
            members = [patient for group in groups for patient in members_by_group.pop(group, [group])]
            members_by_group[min(groups)] = members
            group_by_patient |= dict.fromkeys(members, min(groups))
    return group_by_patient


def join_linked_folds(fold_by_patient: Mapping[str, int], linked_groups: Iterable[Iterable[str]]) -> dict[str, int]:
    """Give linked patients one fold: `TEST_FOLD` if any of them has it, and otherwise that of the smallest id."""
    groups = find_patient_groups(fold_by_patient, linked_groups)
    test_groups = {groups[patient] for patient, fold in fold_by_patient.items() if fold == TEST_FOLD}
    return {patient: TEST_FOLD if group in test_groups else fold_by_patient[group] for patient, group in groups.items()}


def compute_strata(patient_label_pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map each patient to their rarest label in the cohort, given one (patient, label) pair per slide."""
    labels_by_patient: dict[str, set[str]] = defaultdict(set)
    for patient, label in patient_label_pairs:
        labels_by_patient[patient].add(label)
    counts = Counter(label for patient_labels in labels_by_patient.values() for label in patient_labels)
    return {
        patient: min(patient_labels, key=lambda label: (not label, counts[label], label))
        for patient, patient_labels in labels_by_patient.items()
    }


def compute_fold_count(stratum_by_patient: Mapping[str, str], max_count: int = MAX_FOLDS, min_count: int = 2) -> int:
    """Return `max_count` if two labelled strata are that large, and otherwise the smallest one's size, clipped."""
    sizes = Counter(stratum for stratum in stratum_by_patient.values() if stratum).values()
    if sum(size >= max_count for size in sizes) >= 2:
        return max_count
    return max(min_count, min([max_count, *sizes]))


def assign_folds(
    stratum_by_patient: Mapping[str, str],
    fold_count: int,
    existing_folds: Mapping[str, int] | None = None,
    salt: str = "",
) -> dict[str, int]:
    """Return a fold for each patient, balanced within each stratum. Patients in `existing_folds` keep theirs.

    The result depends on the patient ids and `salt`, not on their order.
    """
    fold_by_patient = {
        patient: fold for patient, fold in (existing_folds or {}).items() if patient in stratum_by_patient
    }
    stratum_sizes = Counter((stratum_by_patient[patient], fold) for patient, fold in fold_by_patient.items())
    fold_sizes = Counter(fold_by_patient.values())
    unassigned_patients = stratum_by_patient.keys() - fold_by_patient.keys()

    def get_sort_key(patient: str) -> tuple[bool, str, bytes]:
        stratum = stratum_by_patient[patient]
        return not stratum, stratum, hashlib.sha256(f"{salt}{patient}".encode()).digest()

    for patient in sorted(unassigned_patients, key=get_sort_key):
        stratum = stratum_by_patient[patient]
        fold = min((stratum_sizes[stratum, index], fold_sizes[index], index) for index in range(fold_count))[2]
        fold_by_patient[patient] = fold
        stratum_sizes[stratum, fold] += 1
        fold_sizes[fold] += 1
    return fold_by_patient


def assign_slide_folds(
    slides: Sequence[Slide],
    labels: Mapping[str, str],
    given_folds: Mapping[str, int],
    stored_folds: Mapping[str, StoredFold],
) -> dict[str, int]:
    """Return each slide's fold, such that a patient's slides, and patients with copies of one file, share one.

    The mappings are by slide id. `labels` has the trainable classes. `given_folds` has the tables' folds, numbered from
    0, or `TEST_FOLD`. A patient takes the test split, else a given fold, else a stored one, else a stratified one.
    """
    patient_by_slide = {slide.slide_id: slide.patient_id for slide in slides}
    linked_patients = ([patient_by_slide[slide_id] for slide_id in ids] for ids in find_duplicate_slides(slides))
    group_by_patient = find_patient_groups(patient_by_slide.values(), linked_patients)
    group_by_slide = {slide_id: group_by_patient[patient] for slide_id, patient in patient_by_slide.items()}
    given_by_group: dict[str, int] = {}
    for slide_id, group in group_by_slide.items():
        if (fold := given_folds.get(slide_id)) is not None and (group not in given_by_group or fold == TEST_FOLD):
            given_by_group[group] = fold
    training_slides = [slide for slide in slides if given_by_group.get(group_by_slide[slide.slide_id]) != TEST_FOLD]
    fold_by_group = _select_stored_folds(training_slides, group_by_slide, stored_folds)

    def compute_group_strata(batch: Iterable[Slide]) -> dict[str, str]:
        return compute_strata((group_by_slide[slide.slide_id], labels.get(slide.slide_id, "")) for slide in batch)

    if (fold_count := 1 + max(given_folds.values(), default=TEST_FOLD)) >= 2:
        fold_by_group = {group: fold for group, fold in fold_by_group.items() if fold < fold_count}
    fold_by_group |= given_by_group
    if any(group not in fold_by_group for group in group_by_slide.values()):
        strata = compute_group_strata(training_slides)
        if fold_count < 2:
            fold_count = max(compute_fold_count(strata), 1 + max(fold_by_group.values(), default=0))
        # Slides with a file are assigned first, so that rows without one cannot leave a fold without a class.
        for batch_strata in (compute_group_strata(slide for slide in training_slides if slide.path), strata):
            fold_by_group |= assign_folds(batch_strata, fold_count, fold_by_group)
    return {slide_id: fold_by_group[group] for slide_id, group in group_by_slide.items()}


def find_duplicate_slides(slides: Iterable[Slide]) -> list[list[str]]:
    """Return the groups of two or more slide ids whose files have one fingerprint."""
    ids_by_fingerprint: dict[str, list[str]] = defaultdict(list)
    for slide in slides:
        if slide.fingerprint:
            ids_by_fingerprint[slide.fingerprint].append(slide.slide_id)
    return [slide_ids for slide_ids in ids_by_fingerprint.values() if len(slide_ids) > 1]


def _select_stored_folds(
    slides: Iterable[Slide], group_by_slide: Mapping[str, str], stored_folds: Mapping[str, StoredFold]
) -> dict[str, int]:
    """Return the stored fold of each group that keeps one.

    That is the fold stored under one of its current patient ids, or else the one fold that all its slides had. A new
    patient id that joins slides of several folds has none, so that it is stratified again.
    """
    own_folds: dict[str, tuple[str, int]] = {}
    inherited_folds: dict[str, set[int]] = defaultdict(set)
    for slide in slides:
        if stored := stored_folds.get(slide.slide_id):
            group = group_by_slide[slide.slide_id]
            if stored.patient_id != slide.patient_id:
                inherited_folds[group].add(stored.fold)
            elif group not in own_folds or slide.patient_id < own_folds[group][0]:
                own_folds[group] = slide.patient_id, stored.fold
    fold_by_group = {group: min(folds) for group, folds in inherited_folds.items() if len(folds) == 1}
    return fold_by_group | {group: fold for group, (_, fold) in own_folds.items()}
