"""JSON Lines encoding of review events. Records are validated on decoding, and are cheaper to build than events."""

from typing import Annotated, Literal

import msgspec

from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import Review, ReviewEvent, ReviewKey, ReviewKind
from napari_rankmix.domain.targets import LABEL_TARGET

MAX_ID_LENGTH = 64
EventId = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)]


class ReviewRecord(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A stored review: a JSON array in field order. Only tile reviews have a box, in level-0 pixels."""

    slide_id: str
    kind: ReviewKind
    label: str
    x: int = 0
    y: int = 0
    size: int = 0

    def __post_init__(self) -> None:
        if (self.kind == "tile") != (self.size > 0):
            raise ValueError(f"Invalid size={self.size} for kind={self.kind!r}: expected size > 0 exactly for tiles.")


class LogRecord(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A stored `ReviewEvent`: one line of the log."""

    id: EventId
    order: Annotated[int, msgspec.Meta(ge=-(1 << 62), le=1 << 62)]
    time: str
    reviews: tuple[ReviewRecord, ...]
    reviewer: str = ""
    retracts: EventId | None = None
    run: str | None = None
    blinded: bool = False
    adjudicates: bool = False
    target: str = LABEL_TARGET
    scans: tuple[tuple[str, str], ...] = ()
    labels_digest: str = ""

    def to_event(self) -> ReviewEvent:
        """Convert the record to a `ReviewEvent`."""
        reviews = [
            Review(
                ReviewKey(record.slide_id, record.kind, Box(record.x, record.y, record.size) if record.size else None),
                record.label,
            )
            for record in self.reviews
        ]
        optional_fields = self.retracts, self.run, self.blinded, self.adjudicates
        scope_fields = self.target, self.scans, self.labels_digest
        return ReviewEvent(
            self.id, self.order, self.time, self.reviewer, tuple(reviews), *optional_fields, *scope_fields
        )


class TileReviewRecord(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A `ReviewRecord` of kind "tile"."""

    slide_id: str
    kind: Literal["tile"]
    label: str
    x: int
    y: int
    size: Annotated[int, msgspec.Meta(gt=0)]


class TileLogRecord(LogRecord, gc=False):
    """The fast path for lines with tile reviews only: msgspec validates its types without calling Python."""

    reviews: Annotated[tuple[TileReviewRecord, ...], msgspec.Meta(min_length=1)]  # type: ignore[assignment]
    retracts: None = None


_decode_tile_record = msgspec.json.Decoder(TileLogRecord).decode
_decode_any_record = msgspec.json.Decoder(LogRecord).decode


def decode_records(lines: list[bytes]) -> tuple[list[LogRecord], list[int]]:
    """Return the decoded records and the indices of the corrupt `lines`. Blank lines are ignored."""
    records: list[LogRecord] = []
    corrupt_indices = []
    for index, line in enumerate(lines):
        try:
            records.append(_decode_tile_record(line))
        except ValueError:
            try:
                records.append(_decode_any_record(line))
            except ValueError:
                if line.strip():
                    corrupt_indices.append(index)
    return records, corrupt_indices


def encode_event(event: ReviewEvent) -> bytes:
    """Return `event` as one newline-terminated JSON line, omitting fields that are empty or have their default."""
    fields = {
        name: value for name, value in event._asdict().items() if value and (name, value) != ("target", LABEL_TARGET)
    }
    fields["reviews"] = [[key.slide_id, key.kind, label, *(key.box or ())] for key, label in event.reviews]
    return msgspec.json.encode(fields) + b"\n"
