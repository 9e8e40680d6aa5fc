"""Read feature files from CLAM, TRIDENT and STAMP, and plain `.pt`, `.npy` and `.csv` arrays."""

import csv
import pickle
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import h5py
import numpy as np

from napari_rankmix.domain.errors import SlideError

SUFFIXES = (".h5", ".hdf5", ".pt", ".npy", ".csv")
"""In order of preference when a slide has several files: the formats with coordinates come first."""
MAX_VALUE_COUNT = 1 << 30
MAX_FEATURE_COUNT = 16_384
MAX_CSV_BYTES = 256 << 20
MAX_CSV_LINE_CHARACTERS = 256 * MAX_FEATURE_COUNT
CSV_NUMBER_PATTERN = re.compile(r"[+-]?(\.?\d[\d.,e+-]*|nan|inf)", re.IGNORECASE)


class BagLimitError(ValueError):
    """A bag exceeds a limit. The message completes the sentence "The file has ..."."""


class FeatureSignature(NamedTuple):
    """A file's metadata on how its features were extracted. Bags with different signatures must not be mixed."""

    feature_count: int
    encoder: str = ""
    tiling: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, (f"{self.feature_count} features", self.encoder, self.tiling)))


@dataclass(frozen=True)
class ExternalFeatureFile:
    """A feature file whose header has been validated and whose arrays are read on demand."""

    signature: FeatureSignature
    read_arrays: Callable[[], tuple[np.ndarray, np.ndarray | None]]
    """Return features (tile_count, feature_count), and top-left (x, y) corners (tile_count, 2) or None."""
    tile_size: float | None = None
    is_in_microns: bool = False
    """Whether the corners and `tile_size` are in microns instead of level-0 pixels."""


def open_feature_file(path: Path) -> ExternalFeatureFile | None:
    """Read the header of `path`. Return None if it holds only coordinates; raise `SlideError` if it is invalid."""
    openers = {".pt": _open_torch_file, ".npy": _open_numpy_file, ".csv": _open_csv_file}
    opener = openers.get(path.suffix.lower(), _open_hdf5_file)
    try:
        return opener(path)
    except pickle.UnpicklingError:
        raise SlideError(
            f"{path.name} holds more than tensors, and loading it could run code. Save a plain tensor."
        ) from None
    except BagLimitError as error:
        raise SlideError(f"{path.name} has {error}. Give a smaller bag.") from None
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, EOFError, csv.Error) as error:
        raise create_unreadable_error(path, error) from error


def create_unreadable_error(path: Path, error: Exception) -> SlideError:
    """Return the one-line error for a feature file whose reader raised `error`."""
    is_csv = path.suffix.lower() == ".csv"
    hint = (
        "Save one row per tile, with decimal points and at most one header row"
        if is_csv
        else "Extract the features again"
    )
    cause = str(error).partition("\n")[0][:120]
    return SlideError(f"{path.name} cannot be read as features ({cause}). {hint}.")


def _validate_shape(shape: tuple[int, ...]) -> int:
    """Return the feature count of a bag of `shape`. Raise `ValueError` if it is not 2-D, empty or above a limit."""
    if not shape or 0 in shape:
        raise ValueError("it is empty")
    if len(shape) != 2:
        raise ValueError(f"shape is {tuple(shape)}, expected (tile_count, feature_count)")
    if shape[1] > MAX_FEATURE_COUNT:
        raise BagLimitError(f"{shape[1]:,} features, above the limit of {MAX_FEATURE_COUNT:,} features")
    if shape[0] * shape[1] > MAX_VALUE_COUNT:
        raise BagLimitError(f"{shape[0]:,} x {shape[1]:,} values, above the limit of {MAX_VALUE_COUNT:,} values")
    return shape[1]


def _open_numpy_file(path: Path) -> ExternalFeatureFile:
    return ExternalFeatureFile(
        FeatureSignature(_validate_shape(np.load(path, mmap_mode="r").shape)),
        lambda: (np.asarray(np.load(path, mmap_mode="c")), None),
    )


def _open_torch_file(path: Path) -> ExternalFeatureFile:
    import torch

    def load_tensor(mmap: bool) -> Any:
        tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"content is a {type(tensor).__name__}, expected one tensor")
        return tensor.detach()

    return ExternalFeatureFile(
        FeatureSignature(_validate_shape(load_tensor(zipfile.is_zipfile(path)).shape)),
        lambda: (load_tensor(False).float().numpy(), None),
    )


def _open_csv_file(path: Path) -> ExternalFeatureFile:
    """Open one of the documented layouts. Only its first line is decoded until the bag is read."""
    if path.stat().st_size > MAX_CSV_BYTES:
        raise BagLimitError(f"more than {MAX_CSV_BYTES >> 20} MB, the limit for a CSV bag")
    with _open_text(path) as file:
        first_line = file.readline(MAX_CSV_LINE_CHARACTERS)
    if not first_line:
        raise ValueError("it is empty")
    separator = next((separator for separator in "\t;" if separator in first_line), ",")
    padding = f"{separator} \n"
    first_line = first_line.rstrip(padding)
    cells = [cell.strip() for cell in next(csv.reader([first_line], delimiter=separator), [])]
    if "\0" in first_line or len(cells) < 2:
        raise ValueError("the first line is not UTF-8 with a value or a name for each feature")
    index_column_count = int(cells[0] == "")  # pandas and R write their index under an empty name.
    names = cells[index_column_count:]
    feature_count = _validate_shape((1, len(names)))
    numbered_headers = [[str(start + offset) for offset in range(feature_count)] for start in (0, 1)]
    has_header = names in numbered_headers or not any(CSV_NUMBER_PATTERN.fullmatch(name) for name in names)
    if index_column_count and not has_header:
        raise ValueError("the first value is missing")

    def read_arrays() -> tuple[np.ndarray, None]:
        with _open_text(path) as file:
            skipped_lines = ("", first_line) if has_header else ("",)  # Concatenated files repeat their header.
            lines = (text for line in file if (text := line.rstrip(padding)) not in skipped_lines)
            if (first_row := next(lines, None)) is None:
                raise ValueError("it is empty")
            values = np.loadtxt(
                chain([first_row], lines),
                np.float32,
                comments=None,
                delimiter=separator,
                converters={0: lambda _: 0} if index_column_count else None,
                quotechar='"',
                ndmin=2,
            )
        if values.shape[1] != len(cells):
            raise ValueError(f"the first line has {len(cells)} cells, but the rows have {values.shape[1]}")
        return np.ascontiguousarray(values[:, index_column_count:]), None

    return ExternalFeatureFile(FeatureSignature(feature_count), read_arrays)


def _open_text(path: Path) -> TextIO:
    # Numbers are ASCII, so a byte that is not UTF-8 is either in a column name, which is unused, or fails to parse.
    return path.open(encoding="utf-8-sig", errors="replace")


def _open_hdf5_file(path: Path) -> ExternalFeatureFile | None:
    with h5py.File(path, "r") as file:
        features_name = next((name for name in ("features", "feats") if name in file), None)
        if features_name is None:
            if "coords" in file:
                return None
            raise ValueError("no dataset named features or feats")
        for dataset_name in {features_name, "coords"} & set(file):
            if (
                not isinstance(file.get(dataset_name, getlink=True), h5py.HardLink)
                or file[dataset_name].external
                or file[dataset_name].is_virtual
            ):
                raise ValueError(f"dataset {dataset_name} is stored in another file")
        feature_count = _validate_shape(file[features_name].shape)
        if "coords" in file and file["coords"].shape != (len(file[features_name]), 2):
            raise ValueError(f"coords do not match features: expected shape ({len(file[features_name])}, 2)")
        attributes = (
            _read_attributes(file)
            | _read_attributes(file[features_name])
            | (_read_attributes(file["coords"]) if "coords" in file else {})
        )

    def read_arrays() -> tuple[np.ndarray, np.ndarray | None]:
        with h5py.File(path, "r") as file:
            return _read_dataset(path, file[features_name]), file["coords"][()] if "coords" in file else None

    encoder = str(attributes.get("encoder") or attributes.get("extractor") or "")
    if features_name == "feats":
        tile_size = attributes.get("tile_size_um") or (
            attributes.get("tile_size") if attributes.get("unit") == "um" else None
        )
        if tile_size is None:
            raise ValueError("STAMP file without tile_size_um or unit='um': its coordinates may not be microns")
        return ExternalFeatureFile(
            FeatureSignature(feature_count, encoder, f"{float(tile_size):g} um"),
            read_arrays,
            float(tile_size),
            is_in_microns=True,
        )
    if "patch_size_level0" in attributes:
        templates = {"patch_size": "{} px", "target_magnification": "at {}x"}
        tiling = " ".join(template.format(attributes[key]) for key, template in templates.items() if key in attributes)
        return ExternalFeatureFile(
            FeatureSignature(feature_count, encoder, tiling), read_arrays, float(attributes["patch_size_level0"])
        )
    attributes = _read_clam_patch_attributes(path) | attributes
    tile_size = (
        float(attributes["patch_size"]) * float(np.ravel(attributes.get("downsample", 1))[0])
        if "patch_size" in attributes
        else None
    )
    return ExternalFeatureFile(FeatureSignature(feature_count, encoder), read_arrays, tile_size)


def _read_dataset(path: Path, dataset: Any) -> np.ndarray:
    """Memory-map a contiguous float dataset, since h5py serializes reads across threads. Read any other."""
    if (offset := dataset.id.get_offset()) is None or dataset.dtype.kind != "f":
        return dataset[()]
    return np.asarray(np.memmap(path, dataset.dtype, "c", offset, dataset.shape))


def _read_attributes(node: Any) -> dict[str, Any]:
    """Return the attributes of `node`, without those equal to "None", which is TRIDENT's missing value."""
    values = {key: value.decode() if isinstance(value, bytes) else value for key, value in node.attrs.items()}
    return {key: value for key, value in values.items() if not (isinstance(value, str) and value == "None")}


def _read_clam_patch_attributes(path: Path) -> dict[str, Any]:
    """Return the attributes of CLAM's patch file for `path`, the only record of the tile size; empty if none.

    The `patches` directory is a sibling of the features directory or of its parent.
    """
    for directory in path.resolve().parents[1:3]:
        if (patches_path := directory / "patches" / path.name).exists():
            with h5py.File(patches_path, "r") as file:
                return _read_attributes(file["coords"])
    return {}
