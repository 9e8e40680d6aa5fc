"""Storage of each slide's tiles and features, in one directory per feature recipe."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.serialization import (
    CorruptFileError,
    map_array,
    read_array,
    read_metadata,
    read_record,
    read_rows,
    write_arrays,
    write_record,
)

_STORED_KEYS = {"tile_count": "rows", "feature_count": "width", "tile_size": "size", "skipped_count": "skipped"}


class BagMetadata(msgspec.Struct, frozen=True, rename=_STORED_KEYS):
    """The header of a stored bag."""

    source: str
    """The bag's inputs: the slide file's fingerprint, its pixel size and its tissue rule."""
    tile_count: int
    feature_count: int
    tile_size: int
    """The tiles' side in level-0 pixels; 0 for a bag without coordinates."""
    skipped_count: int = 0
    """The number of tiles omitted because their pixel data were corrupt."""
    scan: str = ""
    """For an imported bag, the fingerprint of the scan that it was imported for; empty for the slide's first scan."""

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the source file."""
        return self.source.split()[0]

    def compute_digest(self) -> str:
        """Return the value that ties a run to this bag. The hashed text is fixed by format 1."""
        text = (
            f"BagFacts(source={self.source!r}, rows={self.tile_count}, width={self.feature_count}, "
            f"size={self.tile_size}, skipped={self.skipped_count})"
        )
        return hashlib.sha256(text.encode()).hexdigest()[:10]


class BagStore:
    """The bags of one `FeatureRecipe`, as one safetensors file per slide."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.key = directory.name

    @classmethod
    def create(cls, parent_directory: Path, recipe: FeatureRecipe) -> BagStore:
        """Return the store of `recipe` under `parent_directory`, creating it if necessary."""
        store = cls(parent_directory / recipe.compute_digest())
        if not (store.directory / "recipe.json").exists():
            write_record(store.directory / "recipe.json", recipe)
        return store

    @cached_property
    def recipe(self) -> FeatureRecipe:
        return read_record(self.directory / "recipe.json", FeatureRecipe)

    def get_path(self, slide_id: str) -> Path:
        """Return the path of a slide's bag, which may not exist."""
        return self.directory / f"{make_file_stem(slide_id)}.safetensors"

    def read_metadata(self, slide_id: str) -> BagMetadata | None:
        """Return a bag's metadata; None if the file is missing or corrupt."""
        try:
            return msgspec.convert(read_metadata(self.get_path(slide_id)), BagMetadata)
        except FileNotFoundError, CorruptFileError, msgspec.ValidationError:
            return None

    def read_all_metadata(self, slide_ids: Iterable[str]) -> dict[str, BagMetadata]:
        """Return the metadata by slide id, omitting slides without a valid bag."""
        return {slide_id: metadata for slide_id in slide_ids if (metadata := self.read_metadata(slide_id))}

    def read_tiles(self, slide_id: str) -> Tiles | None:
        """Return a bag's tiles; None if the bag is missing or has no coordinates."""
        metadata = self.read_metadata(slide_id)
        if metadata is None or not metadata.tile_size:
            return None
        return Tiles(read_array(self.get_path(slide_id), "xy").astype(np.int64), metadata.tile_size)

    def map_features(self, slide_id: str) -> np.ndarray:
        """Memory-map the (tile_count, feature_count) features, stored as float16 where the values fit."""
        return map_array(self.get_path(slide_id), "features")

    def read_feature_rows(self, slide_id: str, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return (len(rows), feature_count) features, without the read-ahead of a memory map."""
        return read_rows(self.get_path(slide_id), "features", rows)

    def read_augmented_pairs(self, slide_id: str) -> np.ndarray:
        """Return (2, n, feature_count) features of n tiles: original, then blurred and faded. n is 0 if imported."""
        return read_array(self.get_path(slide_id), "twins")

    def write_bag(
        self,
        slide_id: str,
        features: np.ndarray,
        tiles: Tiles | None,
        source: str,
        skipped_count: int = 0,
        augmented_pairs: np.ndarray | None = None,
        scan: str = "",
    ) -> None:
        """Write a slide's (tile_count, feature_count) `features` atomically, and clear any recorded failure."""
        metadata = BagMetadata(
            source, len(features), features.shape[1], tiles.size if tiles else 0, skipped_count, scan
        )
        arrays = {
            "features": features,
            "twins": np.stack([features[:0]] * 2) if augmented_pairs is None else augmented_pairs,
        }
        write_arrays(
            self.get_path(slide_id),
            arrays | ({"xy": tiles.xy.astype(np.int32)} if tiles else {}),
            {key: value for key, value in msgspec.to_builtins(metadata).items() if (key, value) != ("scan", "")},
        )
        self._get_failure_path(slide_id).unlink(missing_ok=True)

    def record_failure(self, slide_id: str, error_message: str) -> None:
        """Store `error_message` as the reason why a slide has no bag, and delete its stale bag."""
        write_atomically(self._get_failure_path(slide_id), error_message)
        self.get_path(slide_id).unlink(missing_ok=True)

    def read_failure(self, slide_id: str) -> str | None:
        """Return the message stored by `record_failure`; None if there is none."""
        path = self._get_failure_path(slide_id)
        return path.read_text("utf-8", "replace") if path.exists() else None

    def _get_failure_path(self, slide_id: str) -> Path:
        return self.directory / f"{make_file_stem(slide_id)}.problem"
