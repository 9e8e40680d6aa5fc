"""Content digests that name stored directories. Released values must never change."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json, to_jsonable_python

DIGEST_LENGTH = 12


def compute_digest(record: BaseModel) -> str:
    """Return the first `DIGEST_LENGTH` hex digits of the SHA-256 of `record`'s canonical JSON.

    The JSON holds the keys in the record's `DIGEST_KEYS`, in that order. Any other field follows, sorted by key, and
    only when it differs from its default. So adding a defaulted field, or reordering fields, changes no digest.
    """
    return hashlib.sha256(to_json(_to_canonical(record))).hexdigest()[:DIGEST_LENGTH]


def _to_canonical(record: BaseModel) -> Mapping[str, Any]:
    pinned_keys: Collection[str] = getattr(record, "DIGEST_KEYS", ())
    values = {}
    for name, field in type(record).model_fields.items():
        key, value = field.serialization_alias or name, getattr(record, name)
        if key in pinned_keys or value != field.get_default(call_default_factory=True):
            values[key] = _convert_value(value)
    return {key: values[key] for key in (*pinned_keys, *sorted(values.keys() - set(pinned_keys)))}


def _convert_value(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return _to_canonical(value)
    if isinstance(value, tuple):
        return [_convert_value(item) for item in value]
    return to_jsonable_python(value)
