"""Withdraw slides and patients from a project, and reinstate them."""

from collections.abc import Iterable
from dataclasses import dataclass

from napari_rankmix.domain.cohort_changes import CohortChange
from napari_rankmix.domain.derived_cohort import Cohort
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.identifiers import get_identifier_key, strip_feature_suffix
from napari_rankmix.pipeline.ingest.matching import add_suggestions, get_short_name
from napari_rankmix.project.project import Project

SLIDE_PREFIX, PATIENT_PREFIX = "slide:", "patient:"


@dataclass(frozen=True)
class WithdrawalResult:
    """The result of `withdraw_slides` or `reinstate_slides`."""

    slide_ids: tuple[str, ...]
    """The slides whose state changed."""
    remaining_count: int
    """The number of slides that are not withdrawn."""
    is_reinstatement: bool = False
    slideless_patient_ids: tuple[str, ...] = ()
    """The patients whose state changed, and who have no slide yet."""


def withdraw_slides(project: Project, ids: Iterable[str]) -> WithdrawalResult:
    """Withdraw the slides and patients in `ids`. A patient's later slides are withdrawn too. Nothing is deleted.

    `SLIDE_PREFIX` or `PATIENT_PREFIX` states what an id denotes. Raise `RankmixError`, and change nothing, if an id is
    unknown or ambiguous, or no slide would remain.
    """
    cohort = project.cohort
    slide_ids, slides_by_patient = _resolve_ids(cohort, ids)
    change = CohortChange(
        withdrawn_slides={slide_id: True for slide_id in slide_ids if slide_id not in cohort.withdrawn_slide_ids},
        withdrawn_patients={
            patient_id: patient_slide_ids
            for patient_id, patient_slide_ids in slides_by_patient.items()
            if patient_id not in cohort.withdrawn_patients
            or not set(patient_slide_ids).issubset(cohort.withdrawn_patients[patient_id])
        },
    )
    updated_cohort = project.with_change(change).cohort
    if not updated_cohort.active_slides:
        raise RankmixError("Cannot withdraw every slide of the project. To end the study, delete its directory.")
    project.cohort_log.append_change(change)
    changed_ids = tuple(
        slide_id for slide_id in updated_cohort.withdrawn_slides if slide_id not in cohort.withdrawn_ids
    )
    patient_ids = _list_slideless_patients(cohort, change)
    return WithdrawalResult(changed_ids, len(updated_cohort.active_slides), slideless_patient_ids=patient_ids)


def reinstate_slides(project: Project, ids: Iterable[str]) -> WithdrawalResult:
    """Undo `withdraw_slides` for `ids`. Raise `RankmixError` for a single slide of a withdrawn patient."""
    cohort = project.cohort
    slide_ids, slides_by_patient = _resolve_ids(cohort, ids)
    patient_slide_ids = {slide_id for group in slides_by_patient.values() for slide_id in group}
    requested_ids = patient_slide_ids.union(slide_ids)
    change = CohortChange(
        withdrawn_slides=dict.fromkeys(sorted(requested_ids & cohort.withdrawn_slide_ids), False),
        withdrawn_patients={
            patient_id: None
            for patient_id, group in cohort.withdrawn_patients.items()
            if patient_id in slides_by_patient
            or not patient_slide_ids.isdisjoint(group)
            or (group == (patient_id,) and patient_id in slide_ids)
        },
    )
    updated_cohort = project.with_change(change).cohort
    for slide_id in sorted(requested_ids & updated_cohort.withdrawn_ids):
        raise RankmixError(
            f"Cannot reinstate {slide_id} alone: its patient {cohort.patient_by_slide[slide_id]} is withdrawn. "
            "Reinstate the patient."
        )
    project.cohort_log.append_change(change)
    changed_ids = tuple(
        slide_id for slide_id in cohort.withdrawn_slides if slide_id not in updated_cohort.withdrawn_ids
    )
    return WithdrawalResult(
        changed_ids,
        len(updated_cohort.active_slides),
        is_reinstatement=True,
        slideless_patient_ids=_list_slideless_patients(cohort, change),
    )


def _list_slideless_patients(cohort: Cohort, change: CohortChange) -> tuple[str, ...]:
    return tuple(
        patient_id
        for patient_id in change.withdrawn_patients
        if not cohort.tables.list_patient_slides(patient_id) and not cohort.withdrawn_patients.get(patient_id)
    )


def _resolve_ids(cohort: Cohort, ids: Iterable[str]) -> tuple[list[str], dict[str, tuple[str, ...]]]:
    """Return the slides that `ids` name, and the slides of each patient that they name, by patient id."""
    slide_ids, slides_by_patient, unknown_ids = [], {}, []
    for identifier in ids:
        slide_id = None if identifier.startswith(PATIENT_PREFIX) else _find_slide(cohort, identifier)
        patient_id = identifier.removeprefix(PATIENT_PREFIX)
        group = () if identifier.startswith(SLIDE_PREFIX) else tuple(cohort.tables.list_patient_slides(patient_id))
        if slide_id and group and slide_id not in group:
            raise RankmixError(
                f"Ambiguous id {identifier!r}: it names a slide of patient {cohort.patient_by_slide[slide_id]}, and "
                f"another patient. Write {SLIDE_PREFIX}{identifier} or {PATIENT_PREFIX}{identifier}."
            )
        if group and (slide_id is None or cohort.patient_by_slide[slide_id] in cohort.tables.named_patients.values()):
            slides_by_patient[cohort.patient_by_slide[group[0]]] = group
        elif slide_id:
            slide_ids.append(slide_id)
            if group:  # The slide is its own patient so far: a later table may add slides under that patient id.
                slides_by_patient[cohort.patient_by_slide[slide_id]] = ()
        elif not identifier.startswith(SLIDE_PREFIX) and (listed_id := _find_listed_patient(cohort, patient_id)):
            slides_by_patient[listed_id] = ()
        else:
            unknown_ids.append(identifier)
    if unknown_ids:
        names = add_suggestions(unknown_ids, [*cohort.all_slides, *cohort.patient_by_slide.values()])
        raise RankmixError(f"No slide or patient is named {format_truncated_list(names)}. Nothing was changed.")
    if not slide_ids and not slides_by_patient:
        raise RankmixError("Invalid ids: the list is empty. Give the id of a slide or a patient.")
    return slide_ids, slides_by_patient


def _find_listed_patient(cohort: Cohort, patient_id: str) -> str | None:
    """Return the first spelling of `patient_id` in the tables of patients, whose slides may come later."""
    key = get_identifier_key(patient_id)
    tables = (table.parsed for table in cohort.tables.tables if not table.slide_ids)
    names = (name for table in tables for name in table.get_role_values("patient") or ())
    return next((name for name in names if get_identifier_key(name) == key), None)


def _find_slide(cohort: Cohort, identifier: str) -> str | None:
    name = identifier.removeprefix(SLIDE_PREFIX)
    candidates = (identifier, name) if "/" in name else (identifier, name, get_short_name(strip_feature_suffix(name)))
    return next((candidate for candidate in candidates if candidate in cohort.all_slides), None)
