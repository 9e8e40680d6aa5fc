"""Digests of written output files, used to detect whether a file is an unmodified earlier output.

Nothing is stored beside an output. The digests are stored twice: in the project, so that they move with it and
serve every user of it, and in the user's configuration directory, so that a read-only project can be exported.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import platformdirs

from napari_rankmix.domain.atomic import write_atomically

DIGEST_DIRECTORY = "output-digests"


def compute_name_digest(file_name: str) -> str:
    """Return the digest that records that an output was written under `file_name`, whatever its content."""
    return _compute_digest(file_name.casefold())


def compute_file_digest(path: Path, file_name: str) -> str:
    """Return the digest of `file_name` and the content of `path`. It survives a move, but no rename or edit."""
    with path.open("rb") as file:
        return _compute_digest(f"{file_name.casefold()}/{hashlib.file_digest(file, 'sha256').hexdigest()}")


def compute_table_digest(path: Path) -> str:
    """Return the digest that records that a file with the content of `path` was given to `init`."""
    return compute_file_digest(path, "/table")  # No file has this name.


def record_input_tables(project_directory: Path, table_paths: Iterable[Path]) -> None:
    """Record the tables that `init` accepted, so that no export of another kind, from any project, replaces them."""
    digests = [compute_table_digest(path) for path in table_paths if path.is_file()]
    for store in (open_project_digests(project_directory), open_user_digests()):
        store.add_digests(digests)


class DigestStore:
    """A set of digests in a directory of write-once files, which concurrent exports can extend without a lock."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def __contains__(self, digest: str) -> bool:
        return digest in self._digests

    def add_digests(self, digests: Iterable[str]) -> None:
        """Store `digests`. `OSError` is suppressed: at worst, a later export refuses to replace a file."""
        if text := "\n".join(sorted(set(digests) - self._digests)):
            with suppress(OSError):
                write_atomically(self._directory / f"{_compute_digest(text)}.txt", text)

    @cached_property
    def _digests(self) -> set[str]:
        digests: set[str] = set()
        for path in self._directory.glob("*.txt"):
            with suppress(OSError):
                digests.update(path.read_text("ascii", "replace").split())
        return digests


def open_project_digests(project_directory: Path) -> DigestStore:
    """Return the digests of everything that was exported from the project while it was writable."""
    return DigestStore(project_directory / DIGEST_DIRECTORY)


def open_user_digests() -> DigestStore:
    """Return the digests of everything that the current user has exported."""
    return DigestStore(platformdirs.user_config_path("napari-rankmix") / DIGEST_DIRECTORY)


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
