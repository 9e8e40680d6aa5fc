"""Atomic file writes."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from napari_rankmix.domain.errors import RankmixError


@contextmanager
def atomic_output_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is synced and renamed to `path` on success, and deleted on failure."""
    if path.is_dir():
        raise RankmixError(f"{path} is a folder, not a file. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content` atomically. Text is encoded as UTF-8."""
    with atomic_output_path(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
