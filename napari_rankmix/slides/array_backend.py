"""Readers for formats that a library exposes as arrays: OME-Zarr, PNG and JPEG."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from PIL import Image

from napari_rankmix.domain.geometry import Pixels
from napari_rankmix.slides.source import (
    BACKGROUND_VALUE,
    SlideSource,
    check_samples,
    check_size,
    convert_to_rgb,
    downsample_pixels,
    get_plausible_mpp,
    index_by_downsample,
)

NGFF_UNITS_UM = {"nanometer": 1e-3, "micrometer": 1.0, "millimeter": 1e3}
FLAT_BLOCK_PX = 512


class ArrayLevel:
    """A `StoredLevel` over an array with named `axes`, such as "tczyx". Axes other than y, x, c are read at 0."""

    def __init__(self, array: Any, axes: str, block_size: tuple[int, int]) -> None:
        self._array = array
        self._axes = axes
        self.size = (array.shape[axes.index("x")], array.shape[axes.index("y")])
        self.block_size = block_size
        check_size(self.size, block_size)
        check_samples(array.dtype, array.shape[axes.index("c")] if "c" in axes else 1)

    def read_blocks(self, cells: Sequence[tuple[int, int]], reduction: int) -> Iterator[Pixels | None]:
        """See `StoredLevel.read_blocks`."""
        width, height = self.block_size
        image_axes = [axis for axis in self._axes if axis in "yxc"]
        for column, row in cells:
            x, y = column * width, row * height
            slices = {"x": slice(x, x + width), "y": slice(y, y + height), "c": slice(None)}
            try:
                samples = self._array[tuple(slices.get(axis, 0) for axis in self._axes)]
            except ValueError, RuntimeError:
                yield None
                continue
            samples = np.atleast_3d(samples.transpose([image_axes.index(axis) for axis in "yxc" if axis in image_axes]))
            if samples.any():
                pixels = convert_to_rgb(samples)
            else:  # Zarr returns zeros for an unwritten chunk, which would render as black.
                pixels = np.full((*samples.shape[:2], 3), BACKGROUND_VALUE, np.uint8)
            yield downsample_pixels(pixels, reduction)


def open_ome_zarr(path: Path) -> SlideSource:
    """Open an NGFF 0.4 or 0.5 image, or the first image of a bioformats2raw collection."""
    group = zarr.open_group(path, mode="r")
    metadata: Any = group.attrs.get("ome", group.attrs)
    if "bioformats2raw.layout" in metadata:
        return open_ome_zarr(path / "0")
    if "multiscales" not in metadata:
        raise ValueError("the Zarr group has no OME multiscales attribute")
    multiscale = metadata["multiscales"][0]
    axes = "".join(axis["name"][0].lower() for axis in multiscale["axes"])
    x_axis, y_axis = axes.index("x"), axes.index("y")
    arrays: list[Any] = [group[dataset["path"]] for dataset in multiscale["datasets"]]
    transforms = multiscale["datasets"][0]["coordinateTransformations"] + multiscale.get(
        "coordinateTransformations", []
    )
    scale = np.prod([transform["scale"] for transform in transforms if transform["type"] == "scale"], axis=0)
    return SlideSource(
        index_by_downsample(
            [ArrayLevel(array, axes, (array.chunks[x_axis], array.chunks[y_axis])) for array in arrays]
        ),
        get_plausible_mpp(
            *(
                scale[axis_index] * NGFF_UNITS_UM.get(multiscale["axes"][axis_index].get("unit"), 0)
                for axis_index in (x_axis, y_axis)
            )
        ),
    )


def open_flat_image(path: Path) -> SlideSource:
    """Decode a PNG or JPEG file into memory. Pillow rejects images above 179 million pixels."""
    with Image.open(path) as image:
        mode = image.mode if image.mode == "I;16" else "RGBA" if image.has_transparency_data else "RGB"
        pixels = np.atleast_3d(np.asarray(image.convert(mode)))
        dots_per_inch = image.info.get("dpi", (0, 0))
        return SlideSource(
            {1: ArrayLevel(pixels, "yxc", (FLAT_BLOCK_PX, FLAT_BLOCK_PX))},
            get_plausible_mpp(*(25400 / float(dpi) if dpi else None for dpi in dots_per_inch)),
            icc_profile=image.info.get("icc_profile") if image.mode.startswith("RGB") else None,
        )
