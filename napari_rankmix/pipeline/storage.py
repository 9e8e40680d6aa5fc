"""List and remove the derived data that occupies a project's disk space."""

import os
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.project.filesystem_time import get_filesystem_time
from napari_rankmix.project.project import Project

STALE_FILES_ENTRY_NAME = "leftovers"
DERIVED_DIRECTORY_NAMES = ("bags", "runs", "studies", "encoders", "quality")
DELETION_PREFIX = ".removing-"
TEMPORARY_PREFIXES = (".tmp", DELETION_PREFIX)
"""Of safetensors' temporary files and of partly deleted directories. Atomic writes use the suffix .partial."""
STALE_AGE_SECONDS = 3600


class StorageEntry(NamedTuple):
    """A removable run or bag store, or the set of stale temporary files."""

    name: str
    """The directory relative to the project, or `STALE_FILES_ENTRY_NAME`."""
    what: str
    """A description for the user."""
    size: int
    """In bytes."""
    in_use: bool


class StorageRemoval(NamedTuple):
    """The result of `remove_storage_entry`."""

    name: str
    byte_count: int


def list_storage_entries(project: Project) -> list[StorageEntry]:
    """Return the entries that can be removed and recomputed, largest first. Reviews and annotations never are."""
    entries = [
        entry._replace(size=_measure_size(project.directory / entry.name)) for entry in _iter_directory_entries(project)
    ]
    if stale_paths := _find_stale_temporary_files(project):
        size = sum(map(_measure_size, stale_paths))
        entries.append(StorageEntry(STALE_FILES_ENTRY_NAME, "half-written files of killed commands", size, False))
    return sorted(entries, key=lambda entry: -entry.size)


def remove_storage_entry(project: Project, name: str) -> StorageRemoval:
    """Delete the entry `name`, whose parent directory may be omitted. Raise if it is unknown or in use."""
    if name == STALE_FILES_ENTRY_NAME:
        paths = _find_stale_temporary_files(project)
    else:
        paths = [_rename_for_deletion(project, name)]
    byte_count = sum(map(_measure_size, paths))
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    return StorageRemoval(name, byte_count)


def _iter_directory_entries(project: Project) -> Iterator[StorageEntry]:
    """Yield an entry with `size=0` for each run, the study runs, and each bag store."""
    runs, current_store = project.runs.list_all_runs(), project.get_bag_store()
    current_runs = (project.runs.with_target(name).get_current_run() for name in project.runs.list_targets())
    current_ids = {run.id for run in current_runs if run}
    for run in runs:
        target_clause = "" if run.recipe.target == LABEL_TARGET else f", for {run.recipe.target}"
        description = f"{run.recipe.model} with {run.recipe.mix}{target_clause}"
        yield StorageEntry(f"runs/{run.id}", description, 0, run.id in current_ids)
    if project.study_runs.directory.exists():
        yield StorageEntry("studies/runs", "runs made for studies", 0, False)
    get_referenced_keys = cache(lambda: {run.snapshot.features for run in runs if run.is_finished})
    stores = (project.get_bag_store(directory.name) for directory in project.directory.glob("bags/*/"))
    for store in filter(None, stores):
        in_use = (current_store is not None and store.key == current_store.key) or store.key in get_referenced_keys()
        yield StorageEntry(f"bags/{store.key}", f"features from {store.recipe.encoder}", 0, in_use)


def _rename_for_deletion(project: Project, name: str) -> Path:
    """Rename the entry's directory, so that an interrupted deletion leaves nothing that appears valid."""
    entries = _iter_directory_entries(project)
    entry = next((entry for entry in entries if name in (entry.name, entry.name.split("/")[1])), None)
    if entry is None:
        raise RankmixError(
            f"Invalid name={name!r}: only a run or a set of features can be removed. See rankmix storage."
        )
    if entry.in_use:
        raise RankmixError(f"{entry.name} is in use. Create or select another first, and remove the runs that need it.")
    directory = project.directory / entry.name
    return directory.rename(directory.with_name(DELETION_PREFIX + directory.name))


def _find_stale_temporary_files(project: Project) -> list[Path]:
    """Return the temporary files and directories that were last modified over `STALE_AGE_SECONDS` ago."""
    paths = []
    for root_name in DERIVED_DIRECTORY_NAMES:
        for directory, directory_names, file_names in os.walk(project.directory / root_name):
            paths += [
                Path(directory, name)
                for name in directory_names + file_names
                if name.startswith(TEMPORARY_PREFIXES) or name.endswith(".partial")
            ]
            directory_names[:] = (name for name in directory_names if not name.startswith(TEMPORARY_PREFIXES))
    cutoff_time = get_filesystem_time(project.directory) - STALE_AGE_SECONDS if paths else 0
    return [path for path in paths if _is_modified_before(path, cutoff_time)]


def _is_modified_before(path: Path, cutoff_time: float) -> bool:
    try:
        return path.stat().st_mtime < cutoff_time
    except FileNotFoundError:  # The writer renamed it after the directory was listed.
        return False


def _measure_size(path: Path) -> int:
    """Return the size in bytes of a file, or of a directory tree without its hidden files."""
    if not path.is_dir():
        return path.stat().st_size
    with os.scandir(path) as entries:
        visible_entries = [entry for entry in entries if not entry.name.startswith(".")]
    return sum(
        _measure_size(Path(entry)) if entry.is_dir(follow_symlinks=False) else entry.stat().st_size
        for entry in visible_entries
    )
