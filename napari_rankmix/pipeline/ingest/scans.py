"""Link slides to files, such that a different scan with the same name never replaces a slide's file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.cohort_changes import Scan
from napari_rankmix.domain.errors import RankmixError, SlideError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.identifiers import get_identifier_key
from napari_rankmix.pipeline.ingest.matching import get_short_name, have_same_directory, list_directories
from napari_rankmix.project.project import Project
from napari_rankmix.project.slide_files import is_same_scan, iter_fingerprints, locate_slide
from napari_rankmix.slides.files import compute_fingerprint, find_slides


class SlideRow(NamedTuple):
    """The cells of a table's row that identify a slide. A missing cell is empty."""

    name: str
    """As written in the table, possibly with a directory or an extension."""
    label: str = ""
    patient: str = ""


class SlideFile(NamedTuple):
    """A slide file's absolute path, and the roots under which it was listed."""

    path: Path
    roots: tuple[str, ...]
    """The entries of `Settings.slide_roots` that name the directory in which the file was found."""


def list_slide_files(
    project_directory: Path, slide_roots: Iterable[str], slide_directory: Path | None = None
) -> dict[str, SlideFile]:
    """Return the slide files by relative path: those in `slide_directory`, or else in all `slide_roots`.

    `slide_directory` must be among `slide_roots`. Where two roots hold one relative path, the earlier takes precedence.
    """
    roots_by_directory: dict[Path, list[str]] = defaultdict(list)
    for root in slide_roots:
        roots_by_directory[(project_directory / root).resolve()].append(root)
    return {
        path.relative_to(directory).as_posix(): SlideFile(path, tuple(roots_by_directory[directory]))
        for directory in ([slide_directory.resolve()] if slide_directory else reversed(roots_by_directory))
        if directory.is_dir()
        for path in find_slides(directory)
    }


def pin_slides(project: Project) -> dict[str, Slide]:
    """Return all slides, withdrawn ones too, with the `roots` and `fingerprint` that format 1 may lack filled in."""
    return {
        slide_id: _pin_slide(project, slide) if slide.path and not slide.roots else slide
        for slide_id, slide in project.cohort.all_slides.items()
    }


def list_changed_scans(before: Mapping[str, Slide], after: Mapping[str, Slide]) -> tuple[Scan, ...]:
    """Return the link of each slide of `before` that differs in `after`."""
    scans = (get_scan(after[slide_id]) for slide_id in before if slide_id in after)
    return tuple(scan for scan in scans if scan != get_scan(before[scan.slide_id]))


def get_scan(slide: Slide) -> Scan:
    """Return the link between `slide` and its file."""
    return Scan(slide.slide_id, slide.path, slide.roots, slide.fingerprint)


def get_row_names(project: Project) -> dict[str, str]:
    """Return the latest name with a directory under which a table listed each slide that has one, by slide id."""
    return {
        slide_id: name
        for table in project.cohort.tables.tables
        if "/" in (names := table.parsed.packed_roles.get("id", "")) or "\\" in names
        for slide_id, name in zip(table.slide_ids, table.parsed.get_role_values("id") or (), strict=True)
        if list_directories(name)
    }


def _pin_slide(project: Project, slide: Slide) -> Slide:
    roots, stored_fingerprint = project.settings.slide_roots, next(iter_fingerprints(project.directory, slide), "")
    with suppress(SlideError, OSError):
        path = project.get_slide_path(slide)
        roots = tuple(root for root in roots if (project.directory / root / slide.path).resolve() == path)
        stored_fingerprint = stored_fingerprint or compute_fingerprint(path)
    return replace(slide, roots=roots, fingerprint=stored_fingerprint)


class ScanMatcher:
    """Match one intake's rows and files to a project's existing slides, and collect the name collisions.

    `is_new_directory` says that the user gave the directory of `files`. Otherwise they are from the project's roots,
    which may hold scans that `relink` rejected. `row_names` is the result of `get_row_names`.
    """

    def __init__(
        self,
        project_directory: Path,
        slide_roots: tuple[str, ...],
        known_slides: Mapping[str, Slide],
        files: Mapping[str, SlideFile],
        row_names: Mapping[str, str],
        *,
        is_new_directory: bool,
    ) -> None:
        self.known_slides, self.files, self._row_names = known_slides, files, row_names
        self._id_by_row_name = {name: slide_id for slide_id, name in row_names.items()}
        self.rescanned_ids: dict[str, None] = {}
        """Slides whose file was overwritten by another scan, with no change of patient or label."""
        self._project_directory, self._slide_roots = project_directory, slide_roots
        self._is_new_directory = is_new_directory
        self._collisions: dict[str, None] = {}
        self._ambiguities: dict[str, None] = {}
        self._id_by_path = {slide.path: slide.slide_id for slide in known_slides.values() if slide.path}
        self._slides_by_stem: dict[str, list[Slide]] = defaultdict(list)
        for path, slide_id in self._id_by_path.items():
            self._slides_by_stem[get_short_name(path)].append(known_slides[slide_id])
        self._paths_by_name = group_by_file_name(files)

    def get_slide_id(self, row_name: str, path: str, default_id: str) -> str:
        """Return the id of the slide that a row describes. `path` is the row's file; empty if it has none."""
        if row_name in self.known_slides and (self.known_slides[row_name].path or list_directories(row_name)):
            return row_name
        existing_slide = self.known_slides.get(default_id)
        existing_names = (existing_slide.path, self._row_names.get(default_id, "")) if existing_slide else ()
        is_other_directory = not all(have_same_directory(row_name, name) for name in existing_names)
        if not path:
            return self._id_by_row_name.get(row_name) or (row_name if is_other_directory else default_id)
        if path in self._id_by_path:
            return self._id_by_path[path]
        for slide in self._slides_by_stem[get_short_name(path)]:
            if self._is_same_scan(slide, path):
                return slide.slide_id
        if not existing_slide or not list_directories(row_name):
            return default_id
        is_other_scan = self._is_same_scan(existing_slide, path) is False
        return row_name if is_other_scan or (is_other_directory and not existing_slide.path) else default_id

    def check_row(self, slide_id: str, row: SlideRow, path: str, matched_paths: set[str]) -> str:
        """Record a collision if `row` may describe another scan than the slide's. Return the path to link, if any.

        `matched_paths` are the files that some row of this intake names unambiguously.
        """
        slide = self.known_slides.get(slide_id)
        if slide is None:
            return path
        changes_patient = slide.patient_id != slide_id and _values_differ(row.patient, slide.patient_id)
        changes_row = changes_patient or _values_differ(row.label, slide.label)
        if changes_row and any(
            other_path not in matched_paths
            and other_path not in self._id_by_path
            and self._is_candidate(slide, other_path)
            and self._is_same_scan(slide, other_path) is False
            for other_path in self._paths_by_name.get(PurePosixPath(slide.path).name, ())
        ):
            self._ambiguities[slide_id] = None
        if not path or (same_scan := self._is_same_scan(slide, path)):
            return path
        if not self._is_candidate(slide, path):
            return ""
        is_in_place = self.locate_file(slide) == self.files[path].path.resolve()
        if same_scan is None:
            if not is_in_place and (changes_row if slide.path else changes_patient):
                self._collisions[slide_id] = None
        elif is_in_place and not changes_row:
            self.rescanned_ids[slide_id] = None
        else:
            self._collisions[slide_id] = None
        return path

    def raise_on_collision(self) -> None:
        """Raise `RankmixError` if any checked row would replace a slide."""
        if self._collisions:
            raise RankmixError(
                f"The project already has slides named {format_truncated_list(self._collisions)}, and the files found "
                "now are not known to be the same scans, so nothing was changed. For other slides, rename the files "
                "and their rows. For a rescan, overwrite the slide's old file. For a corrected label or patient, run "
                "init with only --slides first."
            )
        if self._ambiguities:
            raise RankmixError(
                f"The table changes the patient or label of {format_truncated_list(self._ambiguities)}, but another "
                "scan has the same file name, so nothing was changed. Give each of those files a row with its "
                "directory, such as batch2/0001.svs, or rename the new one."
            )

    def locate_file(self, slide: Slide) -> Path | None:
        """Return the resolved path of `slide`'s file; None if it is unavailable."""
        try:
            return locate_slide(self._project_directory, self._slide_roots, slide)
        except SlideError:
            return None

    def _is_same_scan(self, slide: Slide, path: str) -> bool | None:
        return is_same_scan(self._project_directory, slide, self.files[path].path)

    def _is_candidate(self, slide: Slide, path: str) -> bool:
        return self._is_new_directory or not slide.path or not set(slide.roots).isdisjoint(self.files[path].roots)


def group_by_file_name(paths: Iterable[str]) -> dict[str, list[str]]:
    """Return the relative `paths` by their last component."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(PurePosixPath(path).name, []).append(path)
    return groups


def _values_differ(new_value: str, old_value: str) -> bool:
    return bool(new_value and old_value) and get_identifier_key(new_value) != get_identifier_key(old_value)
