"""A pyramid as lazy zarr arrays, one for each level."""

import asyncio
import json
from typing import Any, cast

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import StorePath

from napari_rankmix.domain.geometry import Rect
from napari_rankmix.slides.prefetch import prefetcher
from napari_rankmix.slides.pyramid import Pyramid
from napari_rankmix.slides.source import BACKGROUND_VALUE


class LevelStore(Store):
    """One level as a read-only Zarr 3 array of uncompressed chunks."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, pyramid: Pyramid, level: int) -> None:
        super().__init__(read_only=True)
        self.pyramid, self.level = pyramid, level
        bounds, (width, height) = pyramid.get_bounds(level), pyramid.get_chunk_size(level)
        self.metadata: dict[str, Any] = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [bounds.height, bounds.width, 3],
            "data_type": "uint8",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [height, width, 3]}},
            "chunk_key_encoding": {"name": "default"},
            "fill_value": BACKGROUND_VALUE,
            "codecs": [{"name": "bytes"}],
        }

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        """Return the array metadata or a complete chunk, or None for an unknown `key`. `byte_range` is ignored."""

        if not await self.exists(key):
            return None
        if key == "zarr.json":
            return prototype.buffer.from_bytes(json.dumps(self.metadata).encode())
        row, column = map(int, key.split("/")[1:3])
        region = await asyncio.to_thread(self.pyramid.read_chunk, self.level, column, row)
        return prototype.buffer.from_bytes(region.pixels.tobytes())

    async def exists(self, key: str) -> bool:
        """Return whether `key` names the array metadata or a chunk."""

        return key == "zarr.json" or key.startswith("c/")

    def _raise_unsupported(self, *_: Any) -> Any:
        raise NotImplementedError("LevelStore is read-only and supports only reads of complete chunks.")

    get_partial_values = set = delete = list = list_dir = list_prefix = _raise_unsupported  # type: ignore[assignment]


class LevelArray(zarr.Array):  # type: ignore[type-arg]
    """A zarr array that reads unit-step slices directly from the pyramid, avoiding about 1 ms per chunk in zarr."""

    def __getitem__(self, selection: Any) -> Any:
        index = selection if isinstance(selection, tuple) else (selection,)
        if not all(isinstance(part, slice) and part.step in (None, 1) for part in index):
            return super().__getitem__(selection)
        rows, columns, channels = [*index, slice(None), slice(None), slice(None)][:3]
        (top, bottom, _) = rows.indices(self.shape[0])
        (left, right, _) = columns.indices(self.shape[1])
        store = cast("LevelStore", self.store)
        rect = Rect(left, top, max(left, right), max(top, bottom))
        try:
            pixels = store.pyramid.read_region(store.level, rect).pixels
        except OSError:  # The volume is unavailable. Return grey, since an exception would recur on every redraw.
            return np.full((rect.height, rect.width, 3), 128, np.uint8)[..., channels]
        if rect.width and rect.height and rect != store.pyramid.get_bounds(store.level):
            prefetcher.prefetch_around(store.pyramid, store.level, rect)
        return pixels[..., channels]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self[:], dtype)


def create_zarr_levels(pyramid: Pyramid) -> list[LevelArray]:
    """Return a lazy (height, width, 3) uint8 array for each level of `pyramid`, finest first."""
    stores = [LevelStore(pyramid, level) for level in range(pyramid.level_count)]
    return [LevelArray(zarr.AsyncArray(store.metadata, StorePath(store))) for store in stores]  # type: ignore[call-overload]
