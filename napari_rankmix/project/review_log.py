"""The append-only log of review events. Each writer has its own file, so no lock is needed."""

import gc
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.reviews import ReviewEvent
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.review_codec import LogRecord, decode_records, encode_event
from napari_rankmix.project.review_scope import ReviewScope
from napari_rankmix.project.review_summary import LogSummary, summarize_log


class ReviewLog:
    """A handle that appends events durably, and reads all writers' events incrementally.

    Events are appended for `scope`'s target and scans, and are read with only the reviews that apply to it. An event
    that has none left is still returned, so that `ReviewIndex.next_order` is the same for every target.
    """

    def __init__(self, directory: Path, scope: ReviewScope) -> None:
        self.scope = scope
        self._directory = directory
        self._output_paths: dict[str, Path] = {}
        self._read_positions: dict[Path, tuple[int, int]] = {}
        """The byte offset and line count consumed from each file."""
        self.corrupt_lines: list[str] = []
        """The file and line number of each line that failed to decode. The files are left unchanged."""

    def append_event(self, event: ReviewEvent) -> ReviewEvent:
        """Bind `event` to the scope, append it, sync it to disk and return it as stored, or raise `RankmixError`."""
        # Removed until the write succeeds: after a failure the file may end in a partial line and is not reused.
        path = self._output_paths.pop(event.reviewer, None)
        path = path or self._directory / make_file_stem(event.reviewer) / f"{uuid.uuid4().hex}.jsonl"
        previous_size = None
        try:
            event = self.scope.bind_event(event)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                previous_size = file.tell()
                file.write(encode_event(event))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            if previous_size is not None:
                with suppress(OSError):  # If only fsync failed, the line is complete and would be replayed.
                    os.truncate(path, previous_size)
            raise RankmixError(
                f"The review was not saved: {error.strerror} ({path.parent}). Free some space or get write access, "
                "then give it again."
            ) from error
        self._output_paths[event.reviewer] = path
        return event

    def replay_events(self) -> ReviewIndex:
        """Return an index of the events that this handle has not read yet."""
        with gc_disabled():
            return ReviewIndex(self.read_new_events())

    def replay_non_tile_events(self) -> tuple[ReviewIndex, LogSummary]:
        """Return an index of the whole log without its tile reviews, and the summary that it was built from.

        This is much faster than `replay_events` on a large log. It sets `corrupt_lines`, and moves no read position.
        """
        summary = summarize_log(self._directory, self._list_files())
        self.corrupt_lines = [self._format_location(*location) for location in summary.corrupt_lines]
        return ReviewIndex(self.scope.filter_event(record.to_event()) for record in summary.records), summary

    def read_new_events(self, *, all_scans: bool = False) -> list[ReviewEvent]:
        """Return all writers' events since the last read. An unterminated line is deferred to a later call.

        With `all_scans` they keep the reviews of earlier scans, which `ReviewScope.is_applied` distinguishes.
        """
        return [self.scope.filter_event(record.to_event(), all_scans=all_scans) for record in self._read_new_records()]

    def _read_new_records(self) -> list[LogRecord]:
        new_records, positions, corrupt_lines = [], {}, []
        for path in self._list_files():
            offset, line_count = self._read_positions.get(path, (0, 0))
            if path.stat().st_size <= offset:
                continue
            with path.open("rb") as file:
                file.seek(offset)
                *lines, partial_line = file.read().split(b"\n")
                positions[path] = file.tell() - len(partial_line), line_count + len(lines)
            records, corrupt_indices = decode_records(lines)
            new_records += records
            corrupt_lines += [self._format_location(path, line_count + index + 1) for index in corrupt_indices]
        # Commit the positions after all files are read, so that an `OSError` loses no records.
        self._read_positions |= positions
        self.corrupt_lines += corrupt_lines
        return new_records

    def _list_files(self) -> list[Path]:
        return sorted(self._directory.rglob("*.jsonl"))

    def _format_location(self, path: Path, line_number: int) -> str:
        return f"{path.relative_to(self._directory.parent).as_posix()}, line {line_number}"


@contextmanager
def gc_disabled() -> Iterator[None]:
    """Disable the garbage collector, which would repeatedly traverse a large batch of long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
