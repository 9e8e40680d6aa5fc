"""Recognise the patients of an exported model's training cohort, from digests that contain no identifier."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from napari_rankmix.domain.cohort import TEST_FOLD, normalize_name
from napari_rankmix.domain.results import SlideRecord
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.model_card import CohortDigests, ModelCard

HASH_ITERATIONS = 5000
"""Slows down guessing ids, at a few milliseconds for each id of the cohort."""
DIGEST_ROW_COUNT = 16
SERIAL_ID_PATTERN = re.compile(r"[^\W\d_]*[ _-]?\d{1,4}([._-]\w{1,2})?")
"""Such as `7`, `p012` or `case_0031.2`, which unrelated cohorts also use."""
MIN_COINCIDENT_COUNT = 5


class CohortMatch(NamedTuple):
    """Which slides of a cohort belong to patients of a model's training cohort."""

    fold_by_slide: dict[str, int]
    """The fold that held out the patient. Slides of other patients are absent."""
    coincident_patient_ids: list[str]
    """Patients taken to be new, whose serial numbers also occur in the training cohort."""


def compute_id_digest(identifier: str, salt: str) -> str:
    """Return a salted digest of `identifier` that ignores its letter case and spacing."""
    return hashlib.pbkdf2_hmac("sha256", normalize_name(identifier).encode(), salt.encode(), HASH_ITERATIONS, 8).hex()


def compute_feature_digest(features: np.ndarray) -> str:
    """Return a digest of a sample of the (m, d) `features`, which is the same whichever file they were saved in."""
    sample = np.ascontiguousarray(features[select_evenly_spaced(len(features), DIGEST_ROW_COUNT)], np.float32)
    return hashlib.sha256(sample.tobytes()).hexdigest()[:16]


def compute_cohort_digests(records: Sequence[SlideRecord], store: BagStore, salt: str) -> CohortDigests:
    """Return the digests of `records`, sorted by digest so that their order reveals nothing about the ids."""
    fold_by_patient = {record.patient_id: record.fold for record in records}
    records_with_bag = [record for record in records if store.read_metadata(record.slide_id)]
    return CohortDigests(
        salt=salt,
        patient_ids=dict(sorted((compute_id_digest(name, salt), fold) for name, fold in fold_by_patient.items())),
        slide_ids=dict(sorted((compute_id_digest(record.slide_id, salt), record.fold) for record in records)),
        features=dict(
            sorted(
                (compute_feature_digest(store.map_features(record.slide_id)), record.fold)
                for record in records_with_bag
            )
        ),
    )


def find_fold_by_content(card: ModelCard, fingerprint: str, features: np.ndarray) -> int | None:
    """Return the fold that held out the file with `fingerprint`, or a bag with these `features`; otherwise None."""
    folds = card.held_out.get(fingerprint), card.cohort.features.get(compute_feature_digest(features))
    return _get_first_fold(fold for fold in folds if fold in card.folds)


def find_fold_by_id(card: ModelCard, slide_id: str, patient_id: str, *, allow_serial: bool) -> int | None:
    """Return the fold that held out `patient_id` or `slide_id`; serial numbers count only with `allow_serial`."""
    cohort = card.cohort
    lookups = ((cohort.patient_ids, patient_id), (cohort.slide_ids, slide_id))
    folds = (
        digests.get(compute_id_digest(identifier, cohort.salt))
        for digests, identifier in lookups
        if digests and (allow_serial or not SERIAL_ID_PATTERN.fullmatch(identifier))
    )
    return _get_first_fold(fold for fold in folds if fold in card.folds)


def match_cohort(card: ModelCard, records: Sequence[SlideRecord], store: BagStore) -> CohortMatch:
    """Match `records`, whose bags are in `store`, to the model's cohort by file, features, patient id and slide id.

    One match covers all of a patient's slides. Two cohorts that are both numbered from 1 share most ids by
    coincidence: serial numbers are ignored if they match that widely and no slide matches by both content and id.
    """
    fold_by_content, fold_by_id = {}, {}
    for record in records:
        metadata = store.read_metadata(record.slide_id)
        fingerprint = metadata.fingerprint if metadata else ""
        fold_by_content[record.slide_id] = find_fold_by_content(card, fingerprint, store.map_features(record.slide_id))
        fold_by_id[record.slide_id] = find_fold_by_id(card, record.slide_id, record.patient_id, allow_serial=True)
    id_matches = [record for record in records if fold_by_id[record.slide_id] is not None]
    coincident_ids = set()
    if _is_coincidence(card, records, id_matches, fold_by_content):
        for record in id_matches:
            fold_by_id[record.slide_id] = find_fold_by_id(card, record.slide_id, record.patient_id, allow_serial=False)
            coincident_ids.add(record.patient_id)
    fold_by_patient: dict[str, int] = {}
    for folds in (fold_by_content, fold_by_id):
        for record in records:
            if (fold := folds[record.slide_id]) is not None:
                fold_by_patient.setdefault(record.patient_id, fold)
    fold_by_slide = {
        record.slide_id: fold
        for record in records
        if (fold := _get_first_fold([fold_by_content[record.slide_id], fold_by_patient.get(record.patient_id)]))
        is not None
    }
    return CohortMatch(fold_by_slide, sorted(coincident_ids - fold_by_patient.keys()))


def list_non_test_records(records: Iterable[SlideRecord]) -> list[SlideRecord]:
    """Return the `records` of patients that some fold trained on, which excludes the test split."""
    return [record for record in records if record.fold != TEST_FOLD]


def _is_coincidence(
    card: ModelCard,
    records: Sequence[SlideRecord],
    id_matches: Sequence[SlideRecord],
    fold_by_content: Mapping[str, int | None],
) -> bool:
    matched_count = len({record.patient_id for record in id_matches})
    smaller_count = min(len({record.patient_id for record in records}), len(card.cohort.patient_ids))
    is_corroborated = any(fold_by_content[record.slide_id] is not None for record in id_matches)
    return not is_corroborated and matched_count >= max(MIN_COINCIDENT_COUNT, 0.75 * smaller_count)


def _get_first_fold(folds: Iterable[int | None]) -> int | None:
    return next((fold for fold in folds if fold is not None), None)
