"""A log of the slides that each reviewer has been shown unblinded."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from napari_rankmix.analysis.review_index import normalize_reviewer
from napari_rankmix.project.filenames import make_file_stem


class ExposureLog:
    """Append-only sets of slide ids, one for each reviewer, stored as one JSON string a line.

    Each instance appends to files of its own, so no lock is needed and copies of a project merge by copying files.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._filename = f"{uuid.uuid4().hex}.ids"

    def read_slide_ids(self, reviewer: str) -> set[str]:
        """Return the slide ids that any instance appended for `reviewer`. Truncated lines are skipped."""
        slide_ids = set()
        for path in self._get_reviewer_directory(reviewer).glob("*.ids"):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):
                    slide_ids.add(msgspec.json.decode(line, type=str))
        return slide_ids

    def append_slide_ids(self, reviewer: str, slide_ids: Iterable[str]) -> None:
        """Add `slide_ids` to the set of `reviewer`, or raise `OSError`."""
        directory = self._get_reviewer_directory(reviewer)
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / self._filename).open("ab") as file:
            # The leading newline terminates a line that an earlier failed write truncated.
            file.write(b"".join(b"\n" + msgspec.json.encode(slide_id) for slide_id in slide_ids))

    def clear_slide_ids(self, reviewer: str) -> None:
        """Delete the set of `reviewer`, or raise `OSError`."""
        for path in self._get_reviewer_directory(reviewer).glob("*.ids"):
            path.unlink(missing_ok=True)

    def _get_reviewer_directory(self, reviewer: str) -> Path:
        return self._directory / make_file_stem(normalize_reviewer(reviewer))
