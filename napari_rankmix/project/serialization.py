"""Reading and atomic writing of JSON records and safetensors arrays."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from napari_rankmix.domain.atomic import atomic_output_path, write_atomically
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.recipes import Record

Arrays = dict[str, np.ndarray]
SPARSE_READ_RATIO = 64
"""If fewer than one row in this many is requested, reading each row is faster than mapping the file."""


class CorruptFileError(RankmixError):
    """A file of the project cannot be parsed."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is damaged. Restore it from a backup, or delete it and repeat the command that made it."
        )


@contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Re-raise parsing and validation errors as `CorruptFileError` for `path`."""
    try:
        yield
    except ValueError, KeyError, TypeError, SafetensorError:
        raise CorruptFileError(path) from None


def write_record(path: Path, record: Record) -> None:
    """Write `record` to `path` as JSON, atomically."""
    write_atomically(path, record.model_dump_json())


def read_record[RecordT: Record](path: Path, record_type: type[RecordT]) -> RecordT:
    """Parse `path` as a `record_type`, or raise `CorruptFileError`."""
    with translate_parse_errors(path):
        return record_type.model_validate_json(path.read_bytes())


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any] | None = None) -> None:
    """Write `arrays` and JSON-compatible `metadata` to a safetensors file, atomically."""
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with atomic_output_path(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        try:
            save_file(contiguous_arrays, temporary_path, {"facts": json.dumps(metadata or {})})
        except SafetensorError as error:
            raise RankmixError(f"{path} could not be written ({error}). Check the free disk space.") from None
        temporary_path.chmod(mode)  # safetensors creates owner-only files, but projects are shared.


def read_array(path: Path, name: str) -> np.ndarray:
    """Load array `name` from a safetensors file."""
    with translate_parse_errors(path), safe_open(path, "np") as file:
        return file.get_tensor(name)


def read_arrays(path: Path) -> Arrays:
    """Load every array of a safetensors file."""
    with translate_parse_errors(path), safe_open(path, "np") as file:
        return file.get_tensors()


def map_array(path: Path, name: str) -> np.ndarray:
    """Memory-map float array `name`, copy-on-write. safetensors itself cannot index scattered rows."""
    with _open_file(path) as file:
        dtype, offset, shape = _read_layout(file, name)
        return np.asarray(np.memmap(file, dtype, "c", offset, shape))


def read_rows(path: Path, name: str, rows: Sequence[int] | np.ndarray) -> np.ndarray:
    """Load `rows` of float array `name`. Sparse rows are read directly, which avoids a memory map's read-ahead."""
    with _open_file(path) as file:
        dtype, offset, shape = _read_layout(file, name)
        if len(rows) * SPARSE_READ_RATIO >= shape[0]:
            return np.asarray(np.memmap(file, dtype, "r", offset, shape)[rows])
        values = np.empty((len(rows), *shape[1:]), dtype)
        for row, buffer in zip(rows, values, strict=True):
            file.seek(offset + int(row) * buffer.nbytes)
            file.readinto(buffer)
        return values


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the `metadata` given to `write_arrays`, reading only the header."""
    with _open_file(path) as file:
        return msgspec.json.decode(_read_header(file)[0]["__metadata__"]["facts"], type=dict)


@contextmanager
def _open_file(path: Path) -> Iterator[FileIO]:
    with translate_parse_errors(path), FileIO(path) as file:
        yield file


def _read_layout(file: FileIO, name: str) -> tuple[str, int, tuple[int, ...]]:
    """Return the dtype, byte offset and shape of array `name`."""
    header, data_offset = _read_header(file)
    entry = header[name]
    dtype = {"F16": "<f2", "F32": "<f4"}[entry["dtype"]]
    return dtype, data_offset + entry["data_offsets"][0], tuple(entry["shape"])


def _read_header(file: FileIO) -> tuple[dict[str, Any], int]:
    """Return the header and the byte offset of the data, without mapping the file as safetensors would."""
    file_size, data_offset = os.fstat(file.fileno()).st_size, 8 + int.from_bytes(file.read(8), "little")
    header = msgspec.json.decode(file.read(min(data_offset, file_size) - 8 if file_size > 8 else 0), type=dict)
    end_offsets = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    expected_size = data_offset + max(end_offsets, default=0)
    if file_size != expected_size:
        raise ValueError(f"Truncated safetensors file: size is {file_size} bytes, expected {expected_size}.")
    return header, data_offset
