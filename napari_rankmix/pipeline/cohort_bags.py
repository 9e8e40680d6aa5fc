"""The bags that belong to a cohort's current scans, and the folds that copies among them impose."""

from collections import defaultdict
from collections.abc import Mapping

from napari_rankmix.analysis.folds import join_linked_folds
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import SlideError
from napari_rankmix.project.bags import BagMetadata, BagStore
from napari_rankmix.project.project import Project
from napari_rankmix.project.review_scope import is_same_fingerprint
from napari_rankmix.slides.files import has_fingerprint


def read_current_bags(project: Project, store: BagStore) -> dict[str, BagMetadata]:
    """Return the metadata by slide id of the cohort's bags in `store`, without those of superseded scans."""
    return {
        slide_id: metadata
        for slide_id, metadata in store.read_all_metadata(project.slides).items()
        if is_bag_current(project, store, project.slides[slide_id], metadata)
    }


def is_bag_current(project: Project, store: BagStore, slide: Slide, metadata: BagMetadata) -> bool:
    """Return whether the bag with `metadata` was made from the scan that the cohort lists for `slide`."""
    if store.recipe.imported_width:
        return is_same_fingerprint(metadata.scan or slide.first_fingerprint, slide.fingerprint)
    if is_same_fingerprint(metadata.fingerprint, slide.fingerprint):
        return True
    # In format 1, `embed` could encode a rescan without updating the cohort's fingerprint.
    return _has_bag_scan(project, slide, metadata) is True


def is_scan_replaced(project: Project, store: BagStore, slide: Slide, metadata: BagMetadata) -> bool:
    """Return whether the bag is not current, or its file was overwritten after the cohort last saw it."""
    if not is_bag_current(project, store, slide, metadata):
        return True
    return not store.recipe.imported_width and _has_bag_scan(project, slide, metadata) is False


def _has_bag_scan(project: Project, slide: Slide, metadata: BagMetadata) -> bool | None:
    """Return whether the slide's file is the one that was embedded as `metadata`; None if it cannot be read."""
    try:
        return has_fingerprint(project.get_slide_path(slide), metadata.fingerprint)
    except SlideError, OSError:
        return None


def list_linked_patients(project: Project, bags: Mapping[str, BagMetadata]) -> list[list[str]]:
    """Return the ids of each group of patients whose `bags` were made from copies of one file.

    `init` cannot detect every copy, since it never sees imported feature files.
    """
    patients_by_fingerprint = defaultdict(list)
    for slide_id, metadata in bags.items():
        patients_by_fingerprint[metadata.fingerprint].append(project.slides[slide_id].patient_id)
    return [patient_ids for patient_ids in patients_by_fingerprint.values() if len(set(patient_ids)) > 1]


def compute_patient_folds(project: Project, bags: Mapping[str, BagMetadata]) -> dict[str, int]:
    """Return the cohort's fold of each patient, with the patients of `list_linked_patients` in one fold."""
    fold_by_patient = {slide.patient_id: slide.fold for slide in project.slides.values()}
    return join_linked_folds(fold_by_patient, list_linked_patients(project, bags))
