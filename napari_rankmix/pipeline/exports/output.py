"""Staged writing of all user-facing files. Only unmodified earlier outputs are ever replaced or deleted."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.pipeline.exports.output_digests import (
    DIGEST_DIRECTORY,
    compute_file_digest,
    compute_name_digest,
    compute_table_digest,
    open_project_digests,
    open_user_digests,
)
from napari_rankmix.project.project import Project

type FileContent = bytes | str | Callable[[Path], object]
"""Bytes, text to encode as UTF-8, or a function that creates the file at the temporary path that it is given."""

PROJECT_ENTRIES = (
    *("project.toml", "cohort.csv", "cohort", "intake.json", DIGEST_DIRECTORY),
    *("annotations", "bags", "encoders", "jobs", "quality", "reviews", "runs", "studies"),
)
LEGACY_PREFIX_BYTES = 4096
MAX_HEADER_BYTES = 65536


class _StagedFile(NamedTuple):
    temporary_path: Path
    digest: str


class OutputBatch:
    """The files of one export, staged until all are complete. Names are POSIX paths relative to its directory."""

    def __init__(self, project: Project, directory: Path) -> None:
        self.directory = directory
        self._project_paths = [Path(os.path.realpath(project.directory / name)) for name in PROJECT_ENTRIES]
        self._project_digests, self._user_digests = open_project_digests(project.directory), open_user_digests()
        self._staging_directories: dict[Path, Path] = {}
        self._staged_files: dict[Path, _StagedFile] = {}
        self._obsolete_paths: set[Path] = set()
        self._backup_paths: dict[Path, Path] = {}
        self._legacy_names: set[str] = set()
        self._verified_states: dict[Path, tuple[int, int, int]] = {}

    def check_file(self, name: str) -> None:
        """Raise `RankmixError` unless `name` is absent or an unedited output. Call it before slow work."""
        self._require_replaceable(target := self._resolve_target(name))
        self._refuse_input_table(target)

    def write_file(self, name: str, content: FileContent, *, legacy_pattern: re.Pattern[bytes] | None = None) -> None:
        """Stage `content` as `name`, or raise `RankmixError` if that would replace anything but an unedited output.

        A file that already has exactly this content is accepted, since nothing of it can be lost. An output that
        was since given to `init` is replaced only by a table with the same header.

        `legacy_pattern` is for files with a fixed name in the project, which release 0.1.0 wrote without a digest.
        If the project has no record of `name`, and the file there starts with that pattern, it is renamed to
        `<stem>.earlier<suffix>`, because whether it was edited cannot be known.
        """
        target = self._resolve_target(name)
        temporary_path = self._create_temporary_path(target)
        if callable(content):
            content(temporary_path)
        else:
            temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        digest = compute_file_digest(temporary_path, target.name)
        if not self._is_replaceable(target, digest) and not self._plan_backup(target, legacy_pattern):
            raise _create_overwrite_error(target)
        self._refuse_input_table(target, temporary_path)
        self._staged_files[target] = _StagedFile(temporary_path, digest)
        if legacy_pattern:
            self._legacy_names.add(target.name)

    def remove_file(self, name: str) -> None:
        """Stage the deletion of the obsolete output `name`, if present. Any other file there is a `RankmixError`."""
        target = self._resolve_target(name)
        self._require_replaceable(target)
        self._obsolete_paths.add(target)

    def _commit(self) -> None:
        for target in (self._staged_files.keys() | self._obsolete_paths) - self._backup_paths.keys():
            self._require_replaceable(target)  # The user may have saved it while the export ran.
        # Recorded first, so that an export that is killed between two renames can be repeated.
        digests = [staged.digest for staged in self._staged_files.values()]
        self._user_digests.add_digests(digests)
        self._project_digests.add_digests([*digests, *map(compute_name_digest, self._legacy_names)])
        self.directory.mkdir(parents=True, exist_ok=True)
        for target, backup_path in self._backup_paths.items():
            target.rename(backup_path)
        for target in self._obsolete_paths - self._staged_files.keys():
            target.unlink(missing_ok=True)
        for target, staged in self._staged_files.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            staged.temporary_path.replace(target)
        # Loaders of image data sets reject a class directory without images.
        for directory in {path.parent for path in self._obsolete_paths} - {self.directory.resolve()}:
            with suppress(OSError):
                directory.rmdir()

    def _remove_staging_directories(self) -> None:
        for directory in self._staging_directories.values():
            shutil.rmtree(directory, ignore_errors=True)

    def _resolve_target(self, name: str) -> Path:
        """Return the absent or regular file that `name` resolves to, following symbolic links."""
        path = self.directory / name
        target = Path(os.path.realpath(path))
        if any(target.is_relative_to(project_path) for project_path in self._project_paths):
            raise RankmixError(f"Cannot write {path}: it is part of the project itself. Choose another output path.")
        if path.is_dir():
            raise RankmixError(f"Cannot write {path}: it is a directory. Give the name of a file to write.")
        if os.path.lexists(path) and not path.is_file():
            raise RankmixError(
                f"Cannot write {path}: it is a pipe, device, socket or broken link, not a regular file. "
                "Choose another output path."
            )
        if not (ancestor := _find_existing_ancestor(target)).is_dir():
            raise RankmixError(
                f"Cannot write {path}: {ancestor} is a file, not a directory. Choose another output path."
            )
        return target

    def _create_temporary_path(self, target: Path) -> Path:
        """Return an unused path on the file system of `target`, without creating the directories of `target`."""
        ancestor = _find_existing_ancestor(target)
        if ancestor not in self._staging_directories:
            try:
                self._staging_directories[ancestor] = Path(tempfile.mkdtemp(".partial", ".", ancestor))
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(target)) from None
        return self._staging_directories[ancestor] / f"{len(self._staged_files)}{target.suffix}"

    def _require_replaceable(self, target: Path) -> None:
        if not self._is_replaceable(target):
            raise _create_overwrite_error(target)

    def _refuse_input_table(self, target: Path, new_path: Path | None = None) -> None:
        if not target.is_file() or (new_path and _read_header(new_path) == _read_header(target)):
            return
        if (digest := compute_table_digest(target)) in self._project_digests or digest in self._user_digests:
            raise RankmixError(
                f"Cannot replace {target}: it was given to init as a table, and this output has other columns. "
                "Nothing was written. Choose another output path."
            )

    def _is_replaceable(self, target: Path, new_digest: str | None = None) -> bool:
        if not target.is_file():
            return not os.path.lexists(target)
        stat_result = target.stat()
        state = stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns
        if self._verified_states.get(target) != state:
            digest = compute_file_digest(target, target.name)
            if digest != new_digest and digest not in self._project_digests and digest not in self._user_digests:
                return False
            self._verified_states[target] = state
        return True

    def _plan_backup(self, target: Path, legacy_pattern: re.Pattern[bytes] | None) -> bool:
        backup_path = target.with_suffix(f".earlier{target.suffix}")
        if legacy_pattern is None or target.parent != self.directory.resolve() or os.path.lexists(backup_path):
            return False
        with target.open("rb") as file:
            prefix = file.read(LEGACY_PREFIX_BYTES)
        if compute_name_digest(target.name) in self._project_digests or not legacy_pattern.match(prefix):
            return False
        self._backup_paths[target] = backup_path
        return True


@contextmanager
def write_outputs(project: Project, output_directory: str | Path) -> Iterator[OutputBatch]:
    """Yield a batch of files for `output_directory`, and apply it when the block ends without an exception.

    A refusal, an error or a cancellation in the block leaves every file as it was, and creates no directory.
    """
    directory = Path(output_directory).expanduser()
    if os.path.lexists(directory) and not directory.is_dir():
        raise RankmixError(f"Cannot write into {directory}: it is a file, not a directory. Choose another output path.")
    batch = OutputBatch(project, directory)
    try:
        yield batch
        batch._commit()
    finally:
        batch._remove_staging_directories()


def write_output_file(
    project: Project, output_path: str | Path, content: FileContent, *, legacy_pattern: re.Pattern[bytes] | None = None
) -> Path:
    """Write a batch of one file, as `OutputBatch.write_file` describes, and return its path with `~` expanded."""
    path = Path(output_path).expanduser()
    with write_outputs(project, path.parent) as batch:
        batch.write_file(path.name, content, legacy_pattern=legacy_pattern)
    return path


def check_output_file(project: Project, output_path: str | Path) -> None:
    """Raise `RankmixError` unless `output_path` is absent or an unedited output. Call it before slow work."""
    path = Path(output_path).expanduser()
    OutputBatch(project, path.parent).check_file(path.name)


def _read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(MAX_HEADER_BYTES)


def _find_existing_ancestor(path: Path) -> Path:
    return next((parent for parent in path.parents if parent.exists()), path.parent)


def _create_overwrite_error(path: Path) -> RankmixError:
    return RankmixError(
        f"Cannot replace {path}: napari-rankmix has no record of writing it, or it has been edited since. "
        "Nothing was written. Choose another output path, or move or delete that file first."
    )
