"""A columnar summary of the review log, cached so that counting its reviews does not decode every line again.

The cache is in the user's cache directory, so a project is never written to by reading it, and needs no write access.
It does not depend on the target or the cohort. Each log file has an entry that is valid while the file's size and
timestamps are unchanged. The cache is replaced by one rename, and rebuilt if it fails its checksum.
"""

import os
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np
import platformdirs
from numpy.typing import NDArray

from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.review_codec import MAX_ID_LENGTH, LogRecord, TileLogRecord, decode_records

CACHE_VERSION = 1
MIN_CACHED_LOG_BYTES = 1 << 20
"""A smaller log is decoded in a few milliseconds."""
MAX_CACHE_FILE_COUNT = 16

EventContext = tuple[str, str, str, tuple[tuple[str, str], ...]]
"""An event's `reviewer`, `target`, `labels_digest` and `scans`."""
EVENT_DTYPE = np.dtype([("id_hash", "<u8"), ("order", "<i8"), ("context_index", "<i4"), ("review_count", "<i4")])
_ID_MULTIPLIERS = np.cumprod(np.full(MAX_ID_LENGTH, 0x9E3779B97F4A7C15, np.uint64))


@dataclass(frozen=True)
class LogSummary:
    """All complete lines of a log, including duplicate and retracted events."""

    records: list[LogRecord]
    """The events that have anything but tile reviews, without their tile reviews."""
    tile_events: NDArray[np.void]
    """An `EVENT_DTYPE` row for each event with tile reviews. `review_count` counts those only."""
    answer_indices: NDArray[np.int32]
    """An index into `answers` for each tile review, in the order of `tile_events`."""
    contexts: list[EventContext]
    answers: list[tuple[str, str]]
    """The distinct pairs of slide id and label."""
    corrupt_lines: list[tuple[Path, int]]
    """The file and 1-based number of each line that failed to decode."""


class _FileEntry(msgspec.Struct, array_like=True):
    signature: tuple[int, int, int]
    records_json: bytes
    tile_events: bytes
    answer_indices: bytes
    corrupt_indices: list[int]


class _Cache(msgspec.Struct, array_like=True):
    entries: dict[bytes, _FileEntry] = {}
    contexts: list[EventContext] = []
    answers: list[tuple[str, str]] = []


def hash_event_ids(event_ids: Sequence[str]) -> NDArray[np.uint64]:
    """Return a 64-bit polynomial hash of each id, which has at most `MAX_ID_LENGTH` characters."""
    id_array = np.array(event_ids, np.str_)
    code_points = id_array.view(np.uint32).reshape(len(event_ids), id_array.itemsize // 4)
    return np.asarray(code_points @ _ID_MULTIPLIERS[: code_points.shape[1]], np.uint64)


def summarize_log(directory: Path, paths: Sequence[Path]) -> LogSummary:
    """Return the summary of `paths`, the log files in `directory`. Only those that have changed are decoded."""
    cache_directory = platformdirs.user_cache_path("napari-rankmix") / "reviews"
    cache_path = cache_directory / f"{make_file_stem(ascii(str(directory)))}.v{CACHE_VERSION}"
    cache = _read_cache(cache_path)
    context_table, answer_table = _create_intern_table(cache.contexts), _create_intern_table(cache.answers)
    entries = {}
    for path in paths:
        # Taken before the file is read, so that a concurrent append invalidates the entry.
        stat, key = path.stat(), os.fsencode(path)
        signature, entry = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns), cache.entries.get(key)
        if entry is None or entry.signature != signature:
            entry = _summarize_file(path, signature, context_table, answer_table)
        entries[key] = entry
    contexts, answers = list(context_table), list(answer_table)
    if entries != cache.entries and sum(entry.signature[0] for entry in entries.values()) >= MIN_CACHED_LOG_BYTES:
        with suppress(OSError):  # The summary is correct without a cache.
            _write_cache(cache_path, _Cache(entries, contexts, answers))
    decode_json = msgspec.json.Decoder(list[LogRecord]).decode
    return LogSummary(
        records=[record for entry in entries.values() for record in decode_json(entry.records_json)],
        tile_events=np.frombuffer(b"".join(entry.tile_events for entry in entries.values()), EVENT_DTYPE),
        answer_indices=np.frombuffer(b"".join(entry.answer_indices for entry in entries.values()), "<i4"),
        contexts=contexts,
        answers=answers,
        corrupt_lines=[
            (path, index + 1)
            for path, entry in zip(paths, entries.values(), strict=True)
            for index in entry.corrupt_indices
        ],
    )


def _create_intern_table[KeyT: Hashable](keys: Iterable[KeyT]) -> dict[KeyT, int]:
    """Return the index of each of `keys`, in a mapping that assigns the next index to any other key."""
    counter = count()
    return defaultdict(counter.__next__, zip(keys, counter, strict=False))


def _summarize_file(
    path: Path,
    signature: tuple[int, int, int],
    context_table: dict[EventContext, int],
    answer_table: dict[tuple[str, str], int],
) -> _FileEntry:
    records, corrupt_indices = decode_records(path.read_bytes().split(b"\n")[:-1])
    other_records = []
    for record in (record for record in records if type(record) is not TileLogRecord):
        other_reviews = tuple(review for review in record.reviews if review.kind != "tile")
        other_records.append(msgspec.structs.replace(record, reviews=other_reviews))
        record.reviews = tuple(review for review in record.reviews if review.kind == "tile")
    records = [record for record in records if record.reviews]
    # `map` and `attrgetter` keep these loops out of the interpreter.
    reviews, get_context = (
        list(map(attrgetter("reviews"), records)),
        attrgetter("reviewer", "target", "labels_digest", "scans"),
    )
    tile_events = np.empty(len(records), EVENT_DTYPE)
    tile_events["id_hash"] = hash_event_ids(list(map(attrgetter("id"), records)))
    tile_events["order"] = list(map(attrgetter("order"), records))
    tile_events["context_index"] = list(map(context_table.__getitem__, map(get_context, records)))
    tile_events["review_count"] = list(map(len, reviews))
    answers = map(attrgetter("slide_id", "label"), chain.from_iterable(reviews))
    answer_indices = np.fromiter(map(answer_table.__getitem__, answers), "<i4")
    return _FileEntry(
        signature, msgspec.json.encode(other_records), tile_events.tobytes(), answer_indices.tobytes(), corrupt_indices
    )


def _read_cache(path: Path) -> _Cache:
    with suppress(OSError, ValueError):
        content = memoryview(path.read_bytes())
        if content[:4] == zlib.crc32(content[4:]).to_bytes(4):
            return msgspec.msgpack.decode(content[4:], type=_Cache)
    return _Cache()


def _write_cache(path: Path, cache: _Cache) -> None:
    content = msgspec.msgpack.encode(cache)
    write_atomically(path, zlib.crc32(content).to_bytes(4) + content)
    for old_path in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_CACHE_FILE_COUNT]:
        old_path.unlink()
