"""Derive the state of a cohort from the sequence of its changes."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import structs

from napari_rankmix.domain.cohort import TEST_FOLD, Slide, TissueRule
from napari_rankmix.domain.cohort_changes import CohortChange, Scan, StoredFold, TargetSettings
from napari_rankmix.domain.identifiers import get_identifier_key
from napari_rankmix.domain.table_join import ORIGINAL_PREFIX, TableJoin
from napari_rankmix.domain.tables import get_column_key, get_held_out_split


@dataclass(frozen=True, eq=False)
class Cohort:
    """The state that all targets share. Mappings are by slide id, and include withdrawn slides, unless stated."""

    changes: tuple[CohortChange, ...]
    tables: TableJoin
    all_slides: dict[str, Slide]
    """In the order in which they were added. They have no label, and `fold` is 0."""
    withdrawn_slide_ids: frozenset[str]
    """The slides that were withdrawn individually."""
    withdrawn_patients: dict[str, tuple[str, ...]]
    """The current slide ids of each withdrawn patient, by the patient id under which they were withdrawn."""
    target_settings: dict[str, TargetSettings]
    """By target name."""
    stored_folds: dict[str, dict[str, StoredFold]]
    """By target name, then by slide id."""

    @cached_property
    def withdrawn_ids(self) -> frozenset[str]:
        """The ids of all withdrawn slides, those of withdrawn patients included."""
        return self.withdrawn_slide_ids.union(*self.withdrawn_patients.values())

    @cached_property
    def active_slides(self) -> list[Slide]:
        """The slides that are not withdrawn."""
        return [slide for slide_id, slide in self.all_slides.items() if slide_id not in self.withdrawn_ids]

    @property
    def withdrawn_slides(self) -> dict[str, Slide]:
        """The slides that are withdrawn."""
        return {slide_id: slide for slide_id, slide in self.all_slides.items() if slide_id in self.withdrawn_ids}

    @property
    def patient_by_slide(self) -> Mapping[str, str]:
        """Each slide's patient id."""
        return self.tables.patient_by_slide

    @property
    def columns(self) -> tuple[str, ...]:
        """The column names of all tables, each in its first spelling."""
        return tuple(self.tables.column_by_key.values())

    @cached_property
    def given_folds(self) -> dict[str, int]:
        """`TEST_FOLD` for the held-out split, and the tables' own folds, renumbered from 0, for other slides."""
        splits = self.tables.get_splits()
        held_out_split = get_held_out_split(splits.values())
        numbers = {slide_id: int(fold) for slide_id, fold in self.tables.get_role("fold").items() if fold}
        index_by_number = {number: index for index, number in enumerate(sorted(set(numbers.values())))}
        folds = {slide_id: index_by_number[number] for slide_id, number in numbers.items()}
        return folds | {slide_id: TEST_FOLD for slide_id, split in splits.items() if split == held_out_split}

    def find_column(self, name: str) -> str | None:
        """Return the one of `columns` that is a spelling of `name`; None if there is none."""
        return self.tables.column_by_key.get(get_column_key(name))

    def get_column(self, name: str) -> Mapping[str, str]:
        """Return the cells of column `name` as written. Slides that no table with that column lists are absent."""
        return self.tables.get_column(name)

    def get_values(self, slide_id: str) -> dict[str, str]:
        """Return a slide's cell in each of `columns`, or "". The first call unpacks all columns."""
        return {name: self.get_column(name).get(slide_id, "") for name in self.columns}


def derive_cohort(changes: Iterable[CohortChange]) -> Cohort:
    """Return the cohort that results from `changes`, oldest first. This function is pure and never refuses."""
    scans_by_slide: dict[str, list[Scan]] = {}
    applied_changes = tuple(_add_scans(scans_by_slide, change) for change in changes)
    tables = TableJoin([table for change in applied_changes for table in change.tables], scans_by_slide)
    tissue_rules: dict[str, TissueRule] = {}
    is_slide_withdrawn: dict[str, bool] = {}
    slides_by_withdrawn_patient: dict[str, tuple[str, ...] | None] = {}
    target_settings: dict[str, TargetSettings] = {}
    stored_folds: dict[str, dict[str, StoredFold]] = {}
    for change in applied_changes:
        tissue_rules |= change.tissue_rules
        is_slide_withdrawn |= change.withdrawn_slides
        slides_by_withdrawn_patient |= change.withdrawn_patients
        for name, settings in change.targets.items():
            updates = {field: value for field, value in structs.asdict(settings).items() if value is not None}
            target_settings[name] = structs.replace(target_settings.get(name, TargetSettings()), **updates)
        for name, folds in change.folds.items():
            stored_folds.setdefault(name, {}).update(folds)
    return Cohort(
        changes=applied_changes,
        tables=tables,
        all_slides=_build_slides(scans_by_slide, tables, tissue_rules, _merge_mpps(applied_changes, tables)),
        withdrawn_slide_ids=frozenset(slide_id for slide_id, value in is_slide_withdrawn.items() if value),
        withdrawn_patients={
            patient_id: _find_withdrawn_slides(tables, patient_id, slide_ids)
            for patient_id, slide_ids in slides_by_withdrawn_patient.items()
            if slide_ids is not None
        },
        target_settings=target_settings,
        stored_folds=stored_folds,
    )


def _add_scans(scans_by_slide: dict[str, list[Scan]], change: CohortChange) -> CohortChange:
    """Append the scans of `change` to `scans_by_slide`, and return `change` with the slide ids that they were given.

    Two concurrent writers can each add a different scan under one id. Both are kept, and the later id gets a suffix.
    """
    new_ids = {}
    for scan in change.new_slides:
        scans = scans_by_slide.setdefault(scan.slide_id, [])
        if scans and scans[-1].fingerprint and scan.fingerprint not in ("", scans[-1].fingerprint):
            new_ids[scan.slide_id] = f"{scan.slide_id}~{scan.fingerprint[:6]}"
            scans_by_slide.setdefault(new_ids[scan.slide_id], []).append(scan)
        elif not scans or (scan.path and not scans[-1].fingerprint):
            scans.append(scan)
    for scan in change.scans:
        scans_by_slide.setdefault(scan.slide_id, []).append(scan)
    if not new_ids:
        return change

    def rename_keys[Value](values: Mapping[str, Value]) -> dict[str, Value]:
        return {new_ids.get(slide_id, slide_id): value for slide_id, value in values.items()}

    tables = tuple(
        structs.replace(table, slide_ids=tuple(new_ids.get(slide_id, slide_id) for slide_id in table.slide_ids))
        for table in change.tables
    )
    folds = {name: rename_keys(target_folds) for name, target_folds in change.folds.items()}
    return structs.replace(change, tables=tables, folds=folds, mpp_defaults=rename_keys(change.mpp_defaults))


def _merge_mpps(changes: Sequence[CohortChange], tables: TableJoin) -> dict[str, float]:
    """Return each slide's latest table value or override, or else its latest default.

    A blank cell clears only a table's value. Format 1 did not store the origin of its values: they rank below defaults.
    """
    format_1_values: dict[str, float] = {}
    defaults: dict[str, float] = {}
    table_values: dict[str, float] = {}
    overrides: dict[str, float] = {}
    current_values = ChainMap(overrides, table_values, defaults, format_1_values)
    for change in changes:
        for table in change.tables:
            is_export = any(name.startswith(ORIGINAL_PREFIX) for name in table.parsed.column_names)
            for slide_id, text in tables.read_role(table, "mpp").items():
                if is_export and text and float(text) == current_values.get(slide_id):
                    continue  # An export repeats the value, whose origin still decides whether a default replaces it.
                if text:
                    (table_values if table.digest else format_1_values)[slide_id] = float(text)
                    overrides.pop(slide_id, None)
                else:
                    table_values.pop(slide_id, None)
                    format_1_values.pop(slide_id, None)
        defaults |= change.mpp_defaults
        overrides |= change.mpp_overrides
    return format_1_values | defaults | table_values | overrides


def _build_slides(
    scans_by_slide: Mapping[str, list[Scan]],
    tables: TableJoin,
    tissue_rules: Mapping[str, TissueRule],
    mpps: Mapping[str, float],
) -> dict[str, Slide]:
    sites, grades, original_grades = tables.get_role("site"), tables.get_role("quality"), tables.get_original_grades()
    spellings_by_key: dict[str, list[str]] = defaultdict(list)
    for site in dict.fromkeys(sites.values()):
        spellings_by_key[get_identifier_key(site)].append(site)
    first_spellings = {site: spellings[0] for spellings in spellings_by_key.values() for site in spellings}
    slides = {}
    for slide_id, scans in scans_by_slide.items():
        fingerprints = [scan.fingerprint for scan in scans if scan.fingerprint] or [""]
        # A stored fingerprint can be a prefix of the same scan's later one.
        previous_fingerprints = [value for value in fingerprints if not fingerprints[-1].startswith(value)]
        slides[slide_id] = Slide(
            slide_id=slide_id,
            patient_id=tables.patient_by_slide[slide_id],
            fold=0,
            site=first_spellings.get(sites.get(slide_id, ""), ""),
            quality=grades.get(slide_id, ""),
            original_quality=original_grades.get(slide_id, ""),
            path=scans[-1].path,
            mpp=mpps.get(slide_id),
            tissue=tissue_rules.get(slide_id, "auto"),
            fingerprint=fingerprints[-1],
            roots=scans[-1].roots,
            first_fingerprint=fingerprints[0],
            previous_fingerprints=tuple(dict.fromkeys(previous_fingerprints)),
        )
    return slides


def _find_withdrawn_slides(tables: TableJoin, patient_id: str, slide_ids: Sequence[str]) -> tuple[str, ...]:
    """Return `slide_ids` and the patient's current slides. If all of `slide_ids` got one new patient id, follow it."""
    current_ids = tables.list_patient_slides(patient_id)
    current_patients = {tables.patient_by_slide.get(slide_id, patient_id) for slide_id in slide_ids}
    if not current_ids and len(current_patients) == 1:
        current_ids = tables.list_patient_slides(current_patients.pop())
    return tuple(dict.fromkeys([*slide_ids, *current_ids]))
