"""Reader for Aperio, OME and generic TIFF. tiffslide parses the header; this module decodes the blocks."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import simplejpeg
from openslide import OpenSlide
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffPage, TiffPageSeries, xml2dict
from tiffslide import TiffSlide

from napari_rankmix.domain.geometry import Pixels
from napari_rankmix.slides.openslide_backend import open_with_openslide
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

# An APP14 segment with transform 0. Aperio's RGB blocks carry no such marker, and would be taken for YCbCr.
ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
OME_UNITS_UM = {"nm": 1e-3, "µm": 1.0, "mm": 1e3}
RAW_STRIP_ROWS = 64


class TiffLevel:
    """A `StoredLevel` over TIFF tiles or strips. Each read opens the file, so no handle state is shared."""

    def __init__(self, path: Path, series: TiffPageSeries) -> None:
        page = series.keyframe
        pages = [plane_page for plane_page in series.pages if plane_page is not None]
        self._path = path
        self._decode_segment = page.decode
        self._jpeg_tables = page.jpegtables
        self.size = (page.imagewidth, page.imagelength)
        self.block_size = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        check_size(self.size)
        check_samples(page.dtype, len(pages) * page.samplesperpixel)
        self._plane_count = len(pages) * (page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1)
        self._jpeg_header = _build_jpeg_header(page) if self._plane_count == 1 else None
        self._offsets = np.fromiter(chain.from_iterable(plane_page.dataoffsets for plane_page in pages), np.int64)
        self._byte_counts = np.fromiter(
            chain.from_iterable(plane_page.databytecounts for plane_page in pages), np.int64
        )
        file_size, expected_size = path.stat().st_size, (self._offsets + self._byte_counts).max()
        if expected_size > file_size:
            raise ValueError(f"truncated TIFF: size is {file_size} bytes, expected at least {expected_size}")
        self._raw_row_format: tuple[np.dtype, tuple[int, int]] | None = None
        if self._plane_count == 1 and not page.is_tiled and page.is_final:
            self._split_raw_strips(page)
        check_size(self.size, self.block_size)
        self._column_count = -(-self.size[0] // self.block_size[0])
        self._blocks_per_plane = self._column_count * -(-self.size[1] // self.block_size[1])
        if len(self._offsets) < self._blocks_per_plane * self._plane_count:
            raise ValueError(
                f"{len(self._offsets)} blocks are too few for the image size {self.size[0]} x {self.size[1]}"
            )

    def _split_raw_strips(self, page: TiffPage) -> None:
        """Split contiguous uncompressed data, often a single large strip, into strips of `RAW_STRIP_ROWS` rows."""
        dtype = np.dtype(page.dtype)
        strip_bytes = RAW_STRIP_ROWS * page.imagewidth * page.samplesperpixel * dtype.itemsize
        starts = np.arange(0, self._byte_counts.sum(), strip_bytes)
        self._offsets = self._offsets[0] + starts
        self._byte_counts = np.minimum(strip_bytes, self._byte_counts.sum() - starts)
        self.block_size = (page.imagewidth, RAW_STRIP_ROWS)
        self._raw_row_format = dtype, (page.imagewidth, page.samplesperpixel)

    def read_blocks(self, cells: Sequence[tuple[int, int]], reduction: int) -> Iterator[Pixels | None]:
        """See `StoredLevel.read_blocks`."""
        with self._path.open("rb", buffering=0) as file:
            for column, row in cells:
                block_index = row * self._column_count + column
                planes = []
                for segment_index in range(
                    block_index, self._blocks_per_plane * self._plane_count, self._blocks_per_plane
                ):
                    file.seek(self._offsets.item(segment_index))
                    planes.append(file.read(self._byte_counts.item(segment_index)))
                try:
                    yield self._decode_block(planes, block_index, reduction)
                except ValueError, RuntimeError:
                    yield None

    def _decode_block(self, planes: list[bytes], block_index: int, reduction: int) -> Pixels:
        width, height = (-(-side // reduction) for side in self.block_size)
        if not all(planes):
            return np.full((height, width, 3), BACKGROUND_VALUE, np.uint8)
        if self._jpeg_header is not None:
            stream = self._jpeg_header + planes[0][2:]
            pixels = simplejpeg.decode_jpeg(stream, min_width=width, min_factor=reduction)
            # simplejpeg derives its scale from the encoded width, which is smaller in a cropped edge block.
            return pixels if pixels.shape[1] == width else downsample_pixels(simplejpeg.decode_jpeg(stream), reduction)
        if self._raw_row_format is not None:
            dtype, shape = self._raw_row_format
            return downsample_pixels(convert_to_rgb(np.frombuffer(planes[0], dtype).reshape(-1, *shape)), reduction)
        decoded_planes = [
            np.asarray(self._decode_segment(data, block_index, jpegtables=self._jpeg_tables)[0])[0] for data in planes
        ]
        return downsample_pixels(convert_to_rgb(np.concatenate(decoded_planes, axis=2)), reduction)


def _build_jpeg_header(page: TiffPage) -> bytes | None:
    """Return the bytes that replace a block's SOI marker to form a full JPEG; None unless it is 8-bit colour JPEG."""
    if page.compression != COMPRESSION.JPEG or page.samplesperpixel != 3 or page.bitspersample != 8:
        return None
    # libjpeg correctly gives a JFIF marker in the block precedence over this marker.
    color_marker = ADOBE_RGB_MARKER if page.photometric == PHOTOMETRIC.RGB else b""
    return b"\xff\xd8" + color_marker + (page.jpegtables or b"")[2:-2]


def open_tiff(path: Path) -> SlideSource:
    """Open the first series of a TIFF file, delegating vendor-specific layouts to OpenSlide."""
    with path.open("rb") as file, TiffSlide(file) as slide:
        tiff = slide.ts_tifffile
        first_page = tiff.pages.first
        is_standard_tiff = tiff.is_svs or tiff.is_ome or OpenSlide.detect_format(path) in (None, "generic-tiff")
        if not is_standard_tiff or first_page.compression == COMPRESSION.APERIO_JP2000_YCBC:
            return open_with_openslide(path)  # The file needs vendor-specific stitching or colour conversion.
        check_size((first_page.imagewidth, first_page.imagelength))
        if first_page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED):
            raise ValueError(f"photometric interpretation is {PHOTOMETRIC(first_page.photometric).name}, expected RGB")
        properties = slide.properties
        mpp = _parse_ome_mpp(tiff.ome_metadata) if tiff.ome_metadata else None
        return SlideSource(
            index_by_downsample([TiffLevel(path, level) for level in tiff.series[0].levels]),
            mpp or get_plausible_mpp(properties["tiffslide.mpp-x"], properties["tiffslide.mpp-y"]),
            properties["tiffslide.objective-power"],
            first_page.iccprofile,
        )


def _parse_ome_mpp(xml: str) -> float | None:
    images = xml2dict(xml)["OME"]["Image"]
    attributes = (images[0] if isinstance(images, list) else images)["Pixels"]
    mpp_x, mpp_y = (
        attributes.get(f"PhysicalSize{axis}", 0) * OME_UNITS_UM.get(attributes.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    return get_plausible_mpp(mpp_x, mpp_y)
