"""Resolve the rows of tables, and slide files without a table, to the slides of a project."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import RankmixError, SlideError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.identifiers import get_identifier_key, get_tcga_patient
from napari_rankmix.domain.progress import Progress
from napari_rankmix.domain.tables import ParsedTable, is_missing
from napari_rankmix.pipeline.ingest.matching import (
    NameIndex,
    add_suggestions,
    are_sibling_directories,
    get_short_name,
    have_same_directory,
    list_directories,
)
from napari_rankmix.pipeline.ingest.scans import ScanMatcher, SlideFile, SlideRow, get_row_names, pin_slides
from napari_rankmix.pipeline.ingest.validation import Problem, SlideHeader, list_problem
from napari_rankmix.project.project import Project
from napari_rankmix.project.slide_files import locate_slide
from napari_rankmix.slides.files import compute_fingerprint
from napari_rankmix.slides.opening import open_source


class SlideLinker:
    """The slides of one `init`: those of `project`, which is seen for `label`, and those that its rows add.

    `files` are the slide files by relative path, and `project` must have their roots. Nothing is written.
    """

    def __init__(self, project: Project, files: dict[str, SlideFile], *, is_new_directory: bool) -> None:
        self._project, self._files, self._is_new_directory = project, files, is_new_directory
        self._name_index, self._row_names = NameIndex(files), get_row_names(project)
        self.slides: dict[str, Slide] = {}
        """All slides by id, with the links made so far."""
        self.listed_ids: dict[str, None] = {}
        """The slides that the rows name."""
        self._referenced_paths: set[str] = set()
        self._rescanned_ids: dict[str, None] = {}
        self._conflicting_ids: dict[str, None] = {}
        self._unmatched_names: dict[str, None] = {}
        self._ambiguous_names: dict[str, None] = {}
        self._relocated_names: dict[str, None] = {}

    def add_existing_slides(self, project: Project) -> dict[str, Slide]:
        """Add and return the pinned slides of `project`, which must not have the new roots yet."""
        pinned_slides, cells = pin_slides(project), project.target_labels.cells
        for slide_id, slide in pinned_slides.items():
            cell = cells.get(slide_id, "")
            self.slides[slide_id] = replace(slide, label="" if is_missing(cell) else cell)
        return pinned_slides

    def link_table(self, table: ParsedTable) -> tuple[str, ...]:
        """Return the slide id of each row of a table of slides. Raise `RankmixError` if a slide would be replaced."""
        names, empty_cells = table.get_role_values("id") or [], [""] * table.row_count
        # Format 1 kept the extension of a feature file in the id.
        written_names = table.get_column(table.column_by_role["id"]) if "id" in table.column_by_role else names
        labels, patients = (table.get_role_values(role) or empty_cells for role in ("label", "patient"))
        rows = [
            SlideRow(written_name if written_name in self.slides else name, "" if is_missing(label) else label, patient)
            for name, written_name, label, patient in zip(names, written_names, labels, patients, strict=True)
        ]
        return self._link_rows(rows)

    def link_files(self, patient_keys: Collection[str] | None = None) -> None:
        """Link the existing slides again, and add each other file as a slide.

        With `patient_keys`, only files whose name is a TCGA barcode or the id of one of those patients are added.
        """
        rows, linked_paths = [], set()
        for slide_id, slide in self.slides.items():
            name = slide_id if slide.path else self._row_names.get(slide_id, slide_id)
            linked_paths.update(self._name_index.find_matches(slide.path or name))
            rows.append(SlideRow(name))
        for path in self._files:
            patient = get_tcga_patient(path) or get_short_name(path)
            if path not in linked_paths and (patient_keys is None or get_identifier_key(patient) in patient_keys):
                rows.append(SlideRow(path))
        self._link_rows(rows)

    def read_headers(self, progress: Progress) -> tuple[dict[str, SlideHeader], list[Problem]]:
        """Fingerprint the listed slides' files. Return their headers by slide id, and the unreadable files' errors."""
        headers, problems = {}, []
        for index, slide_id in enumerate(self.listed_ids):
            progress("Reading slide headers", index / len(self.listed_ids))
            slide = self.slides[slide_id]
            try:
                path = locate_slide(self._project.directory, self._project.settings.slide_roots, slide)
            except SlideError:
                continue
            try:
                source = open_source(path)
            except SlideError as error:
                problems.append(Problem(what=str(error)))
                continue
            headers[slide_id] = SlideHeader(path, source.mpp, source.objective)
            self.slides[slide_id] = replace(slide, fingerprint=compute_fingerprint(path))
        return headers, problems

    def list_mismatches(self) -> list[Problem]:
        """Return the one report of rescans, conflicting rows, rows without a file and files without a row."""
        problems = [
            *list_problem("Files overwritten by another scan", self._rescanned_ids, "Embed again."),
            *list_problem("Rows that give one slide two labels", self._conflicting_ids, "Keep one each."),
        ]
        if not self._project.settings.slide_roots:
            return problems
        referenced_paths = self._referenced_paths | {slide.path for slide in self.slides.values()}
        unmatched_files = [path for path in self._files if path not in referenced_paths]
        unmatched_names = add_suggestions(list(self._unmatched_names), unmatched_files)
        return [
            *problems,
            *list_problem("Rows without a slide", unmatched_names, "Add or rename them."),
            *list_problem("Rows that fit several files", self._ambiguous_names, "Give the file's name in full."),
            *list_problem("Rows matched by file name alone, in a directory with another name", self._relocated_names),
            *list_problem("Slides without a row, left out", unmatched_files, "Add rows to use them."),
        ]

    def _link_rows(self, rows: Sequence[SlideRow]) -> tuple[str, ...]:
        matcher = ScanMatcher(
            self._project.directory,
            self._project.settings.slide_roots,
            dict(self.slides),
            self._files,
            self._row_names,
            is_new_directory=self._is_new_directory,
        )
        paths_by_name = self._match_names({row.name: None for row in rows})
        default_ids = self._get_default_ids(paths_by_name)
        matched_paths = {paths[0] for paths in paths_by_name.values() if len(paths) == 1}
        slide_ids = []
        row_by_slide: dict[str, SlideRow] = {}
        for row in rows:
            paths = paths_by_name[row.name]
            path = paths[0] if len(paths) == 1 else ""
            slide_id = matcher.get_slide_id(row.name, path, default_ids[row.name])
            slide = self.slides.get(slide_id) or Slide(slide_id, slide_id, 0)
            if path := matcher.check_row(slide_id, row, path, matched_paths):
                slide = replace(slide, path=path, roots=self._files[path].roots)
            row_by_slide[slide_id] = self._merge_rows(slide_id, row_by_slide.get(slide_id, row), row)
            self.slides[slide_id] = slide
            slide_ids.append(slide_id)
            if list_directories(row.name):
                self._row_names[slide_id] = row.name
            if len(paths) > 1:
                self._ambiguous_names[f"{row.name} ({format_truncated_list(paths)})"] = None
            elif not slide.path:
                self._unmatched_names[row.name] = None
        matcher.raise_on_collision()
        self._rescanned_ids |= matcher.rescanned_ids
        self._referenced_paths.update(*paths_by_name.values())
        self.listed_ids |= dict.fromkeys(slide_ids)
        return tuple(slide_ids)

    def _merge_rows(self, slide_id: str, first: SlideRow, second: SlideRow) -> SlideRow:
        """Return the union of two rows of one slide. Record different labels, and refuse different patients."""
        if first is second:
            return first
        if len({get_identifier_key(row.patient) for row in (first, second) if row.patient}) > 1:
            raise RankmixError(f"{slide_id} is listed for {first.patient} and for {second.patient}. Remove one row.")
        if len({get_identifier_key(row.label) for row in (first, second) if row.label}) > 1:
            self._conflicting_ids[slide_id] = None
        return SlideRow(first.name, first.label or second.label, first.patient or second.patient)

    def _match_names(self, names: Collection[str]) -> dict[str, list[str]]:
        """Return the files of each of `names`. Its full path decides between a file's names in two directories."""
        paths_by_name = {name: self._name_index.find_matches(name) for name in names}
        names_by_path = defaultdict(list)
        for name, paths in paths_by_name.items():
            if len(paths) == 1 and list_directories(name):
                names_by_path[paths[0]].append(name)
        for slide_id, name in self._row_names.items():
            path = self.slides[slide_id].path
            if path in names_by_path and have_same_directory(name, self._files[path].path.as_posix()):
                names_by_path[path].append(name)
        for path, rival_names in names_by_path.items():
            if not all(have_same_directory(name, rival_names[0]) for name in rival_names):
                full_path = self._files[path].path.as_posix()
                paths_by_name |= {name: [] for name in rival_names if not have_same_directory(name, full_path)}
        self._drop_foreign_files(paths_by_name)
        return paths_by_name

    def _drop_foreign_files(self, paths_by_name: dict[str, list[str]]) -> None:
        """Unmatch each name whose directory, above the slide root, denotes another one than that of its file.

        A directory may also have been renamed or flattened since the table was written, so without evidence of a
        second directory the match is kept, and reported.
        """
        stated_directories = {
            directories[-1]
            for name in (*paths_by_name, *self._row_names.values())
            if (directories := list_directories(name))
        }
        linked_paths = {name: self.slides[slide_id].path for slide_id, name in self._row_names.items()}
        for name, paths in paths_by_name.items():
            if len(paths) != 1 or linked_paths.get(name) == paths[0]:
                continue
            path = self._files[paths[0]].path
            if have_same_directory(name, path.as_posix()):
                continue
            directory_name, stated_name = path.parent.name.casefold(), list_directories(name)[-1]
            stated_path = path.parent.parent.joinpath(*PureWindowsPath(name).parts[-2:])
            if (
                (directory_name != stated_name and directory_name in stated_directories)
                or are_sibling_directories(name, path.as_posix())
                or (stated_path.is_file() and compute_fingerprint(stated_path) != compute_fingerprint(path))
            ):
                paths_by_name[name] = []
            elif directory_name != stated_name:
                self._relocated_names[f"{name} ({path.parent.name}/{path.name})"] = None

    def _get_default_ids(self, paths_by_name: dict[str, list[str]]) -> dict[str, str]:
        """Return each name's stem, or the whole name if that stem also denotes another slide."""
        identities_by_stem: dict[str, set[tuple[str, ...]]] = defaultdict(set)
        for name, paths in paths_by_name.items():
            identities_by_stem[get_short_name(name)].add(tuple(paths or list_directories(name)))
        return {
            name: stem if len(identities_by_stem[stem := get_short_name(name)]) == 1 else name for name in paths_by_name
        }
