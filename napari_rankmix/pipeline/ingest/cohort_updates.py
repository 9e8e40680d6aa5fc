"""Update an existing cohort: relink moved slides, record rescans, and override a tissue rule or a pixel size."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import get_args

from napari_rankmix.domain.cohort import TissueRule
from napari_rankmix.domain.cohort_changes import CohortChange
from napari_rankmix.domain.errors import RankmixError, SlideError
from napari_rankmix.pipeline.ingest.matching import NameIndex
from napari_rankmix.pipeline.ingest.scans import (
    get_row_names,
    group_by_file_name,
    list_changed_scans,
    list_slide_files,
    pin_slides,
)
from napari_rankmix.pipeline.ingest.validation import validate_mpp
from napari_rankmix.project.project import Project, compute_slide_roots
from napari_rankmix.project.slide_files import is_same_scan
from napari_rankmix.slides.files import compute_fingerprint


@dataclass(frozen=True)
class RelinkResult:
    """The result of `relink_slides`."""

    relinked_count: int
    missing_ids: tuple[str, ...]
    """Slides for which the directory has no file, or only a different scan."""


@dataclass(frozen=True)
class TissueRuleChange:
    """The result of `set_tissue_rule`."""

    slide_id: str
    rule: TissueRule


def relink_slides(project: Project, slide_directory: Path) -> RelinkResult:
    """Link each slide to its file in `slide_directory`. A different scan of the same name is never linked."""
    if not slide_directory.is_dir():
        raise RankmixError(f"{slide_directory} is not a directory. Give the directory that now holds the slides.")
    pinned_slides, roots = pin_slides(project), compute_slide_roots(project.directory, slide_directory)
    slides, row_names = dict(pinned_slides), get_row_names(project)
    files = list_slide_files(project.directory, dict.fromkeys(roots + project.settings.slide_roots), slide_directory)
    name_index, paths_by_name = NameIndex(files), group_by_file_name(files)
    missing_ids = []
    for slide in list(slides.values()):
        named_paths = name_index.find_matches(slide.path or row_names.get(slide.slide_id, slide.slide_id))
        candidates = dict.fromkeys([*named_paths, *paths_by_name.get(PurePosixPath(slide.path).name, ())])
        matches = {path: is_same_scan(project.directory, slide, files[path].path) for path in candidates}
        path = next((path for path, is_match in matches.items() if is_match), None)
        if path is None and len(named_paths) == 1 and matches[named_paths[0]] is None:
            path = named_paths[0]
        if path is None:
            missing_ids.append(slide.slide_id)
            continue
        slides[slide.slide_id] = linked_slide = replace(slide, path=path, roots=files[path].roots)
        with suppress(OSError):
            slides[slide.slide_id] = replace(linked_slide, fingerprint=compute_fingerprint(files[path].path))
    if len(missing_ids) == len(slides):
        raise RankmixError(
            f"{slide_directory} holds none of the project's slides, or only other scans. Check the path."
        )
    scans = list_changed_scans(project.cohort.all_slides, pinned_slides) + list_changed_scans(pinned_slides, slides)
    is_first_root = project.settings.slide_roots[: len(roots)] == roots
    project.cohort_log.append_change(CohortChange(slide_roots=() if is_first_root else roots, scans=scans))
    missing_ids = [slide_id for slide_id in missing_ids if slide_id in project.slides]
    return RelinkResult(len(project.slides) - len(missing_ids), tuple(missing_ids))


def record_rescans(project: Project) -> tuple[str, ...]:
    """Store the fingerprint of each slide whose file was overwritten by another scan, and return their ids.

    Call this before new features replace the old ones, which may hold the only record of the first scan.
    """
    pinned_slides, rescanned_slides = pin_slides(project), {}
    for slide_id in project.slides:
        with suppress(SlideError, OSError):
            slide = pinned_slides[slide_id]
            fingerprint = compute_fingerprint(project.get_slide_path(slide))
            if not fingerprint.startswith(slide.fingerprint):
                rescanned_slides[slide_id] = replace(slide, fingerprint=fingerprint)
    if rescanned_slides:
        pinned_scans = list_changed_scans(project.cohort.all_slides, pinned_slides)
        scans = pinned_scans + list_changed_scans(pinned_slides, rescanned_slides)
        project.cohort_log.append_change(CohortChange(scans=scans))
    return tuple(rescanned_slides)


def set_slide_mpp(project: Project, slide_ids: Iterable[str], mpp: float) -> None:
    """Set the microns per level-0 pixel of `slide_ids`, over the files' and the tables' values so far."""
    validate_mpp(mpp)
    overrides = dict.fromkeys(slide_ids, float(mpp))
    _require_slides(project, overrides)
    project.cohort_log.append_change(CohortChange(mpp_overrides=overrides))


def set_tissue_rule(project: Project, slide_id: str, rule: TissueRule) -> TissueRuleChange:
    """Set the tissue detection rule of one slide. The next `embed` recomputes its bag."""
    _require_slides(project, [slide_id])
    if rule not in get_args(TissueRule):
        raise RankmixError(f"Invalid rule={rule!r}: expected one of {', '.join(get_args(TissueRule))}.")
    project.cohort_log.append_change(CohortChange(tissue_rules={slide_id: rule}))
    return TissueRuleChange(slide_id, rule)


def _require_slides(project: Project, slide_ids: Iterable[str]) -> None:
    for slide_id in slide_ids:
        if slide_id not in project.slides:
            raise RankmixError(f"Invalid slide={slide_id!r}: not a slide of the project. Check its id.")
