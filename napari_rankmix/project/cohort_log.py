"""The append-only log of a cohort: one write-once file for each change, and the tables as given."""

import hashlib
import re
from pathlib import Path

import msgspec

from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.cohort_changes import CohortChange
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.format_1 import read_format_1_change
from napari_rankmix.project.serialization import CorruptFileError
from napari_rankmix.project.settings import SETTINGS_FILE_NAME, Settings, write_current_format

COHORT_DIRECTORY_NAME = "cohort"
CHANGE_NAME_PATTERN = re.compile(r"(\d{6,})-[0-9a-f]{16}\.json")
"""A counter, then a digest of the content, which orders concurrent writers and keeps their names apart."""


class CohortLog:
    """The cohort log of the project in `project_directory`, which need not exist yet. Writers need no lock."""

    def __init__(self, project_directory: Path) -> None:
        self._project_directory = project_directory
        self.directory = project_directory / COHORT_DIRECTORY_NAME

    def read_changes(self, settings: Settings) -> list[CohortChange]:
        """Return all changes, oldest first, after format 1's cohort if the project's `settings` say that it has one."""
        changes = [read_format_1_change(self._project_directory, settings)] if settings.has_format_1_cohort else []
        for _, path in self._list_files():
            try:
                changes.append(msgspec.json.decode(path.read_bytes(), type=CohortChange))
            except msgspec.DecodeError, UnicodeDecodeError:
                raise CorruptFileError(path) from None
        return changes

    def append_change(self, change: CohortChange) -> None:
        """Publish `change` by one rename, unless it is empty. This creates the project, or migrates it, if need be."""
        if change == CohortChange():
            if self._list_files():  # This completes an `init` that was killed before its last rename.
                write_current_format(self._project_directory)
            return
        content = msgspec.json.encode(change)
        # An existing project is marked first, so that a format-1 release never opens one whose log it would ignore.
        # A new project is marked last, so that it never exists without slides.
        if (self._project_directory / SETTINGS_FILE_NAME).exists():
            write_current_format(self._project_directory)
        counter = 1 + max((counter for counter, _ in self._list_files()), default=0)
        write_atomically(self.directory / f"{counter:06d}-{hashlib.sha256(content).hexdigest()[:16]}.json", content)
        write_current_format(self._project_directory)

    def store_table(self, name: str, content: bytes) -> None:
        """Keep the `content` of the table file `name`, unless it is stored already."""
        stem, suffix = make_file_stem(Path(name).stem), re.sub(r"[^.\w]", "", Path(name).suffix)[:10]
        path = self.directory / "tables" / f"{hashlib.sha256(content).hexdigest()[:16]}-{stem}{suffix}"
        if not path.exists():
            write_atomically(path, content)

    def get_revision(self) -> tuple[str, ...]:
        """Return a value that differs after each appended change. This only lists the directory."""
        return tuple(path.name for _, path in self._list_files())

    def _list_files(self) -> list[tuple[int, Path]]:
        matches = ((CHANGE_NAME_PATTERN.fullmatch(path.name), path) for path in self.directory.glob("*.json"))
        return sorted((int(match[1]), path) for match, path in matches if match)
