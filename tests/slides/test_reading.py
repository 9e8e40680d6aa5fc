"""Slide readers, the pyramid, the level cache and fingerprints."""

import hashlib
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openslide
import psutil
import pytest
import tifffile
import zarr
from factories import make_background, make_tissue, write_svs
from PIL import Image, ImageCms
from vendor_formats import write_dicom, write_mrxs, write_philips, write_scn, write_ventana

from napari_rankmix.domain.errors import SlideError
from napari_rankmix.domain.geometry import Box, Rect
from napari_rankmix.slides import level_cache
from napari_rankmix.slides.files import compute_fingerprint, find_slides, has_fingerprint
from napari_rankmix.slides.opening import open_slide
from napari_rankmix.slides.tiling import read_tile
from napari_rankmix.slides.zarr_levels import create_zarr_levels

PIXELS = make_tissue(1280, 1024)
PIXELS[:200, :200] = 243


def read_level(pyramid, level=0):
    return pyramid.read_region(level, pyramid.get_bounds(level)).pixels


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressionargs": {"level": 90, "outcolorspace": "rgb"}, "subsampling": (1, 1)},
        {"compression": "APERIO_JP2000_RGB", "compressionargs": {"codecformat": "j2k"}},
        {"compression": "lzw", "compressionargs": None},
    ],
    ids=["jpeg ycbcr", "jpeg rgb", "jpeg 2000", "lzw"],
)
def test_pixels_match_openslide(tmp_path, options):
    path = write_svs(tmp_path / "a.svs", PIXELS, **options)
    pyramid = open_slide(path)
    assert np.array_equal(
        read_level(pyramid), np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, (1280, 1024)))[..., :3]
    )
    assert read_level(pyramid)[:100, :100].min() > 235
    assert compute_mean_error(read_level(pyramid, 1), np.asarray(Image.fromarray(PIXELS).reduce(2))) < 3


def test_jpeg_2000_stored_as_ycbcr(tmp_path):
    stored = np.asarray(Image.fromarray(PIXELS).convert("YCbCr"))
    options = {"compression": "APERIO_JP2000_YCBC", "compressionargs": {"codecformat": "j2k", "mct": False}}
    assert compute_mean_error(read_level(open_slide(write_svs(tmp_path / "a.svs", stored, **options))), PIXELS) < 2


def test_shared_jpeg_tables(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.tif", compression="jpeg", quality=95)
    assert tifffile.TiffFile(tmp_path / "a.tif").pages.first.jpegtables
    assert compute_mean_error(read_level(open_slide(tmp_path / "a.tif")), PIXELS) < 2


def write_ome_tiff(directory):
    with tifffile.TiffWriter(path := directory / "a.ome.tif") as tiff:
        tiff.write(PIXELS, tile=(256, 256), subifds=1, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
        tiff.write(np.asarray(Image.fromarray(PIXELS).reduce(2)), tile=(256, 256), subfiletype=1)
    return path


def write_ome_zarr(directory):
    group = zarr.open_group(path := directory / "a.ome.zarr", mode="w")
    for level in range(2):
        pixels = np.moveaxis(np.asarray(Image.fromarray(PIXELS).reduce(2**level)), 2, 0)
        group.create_array(str(level), data=pixels, chunks=(1, 256, 256))
    axes = [{"name": "c"}, {"name": "y", "unit": "micrometer"}, {"name": "x", "unit": "micrometer"}]
    datasets = [
        {"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": [1, 2**level / 2, 2**level / 2]}]}
        for level in range(2)
    ]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    return path


def write_stripped_tiff(directory):
    tifffile.imwrite(path := directory / "a.tiff", PIXELS, resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
    return path


def write_png(directory):
    Image.fromarray(PIXELS).save(path := directory / "a.PNG", dpi=(50800, 50800))
    return path


@pytest.mark.parametrize("write_file", [write_ome_tiff, write_ome_zarr, write_stripped_tiff, write_png])
def test_open_format_is_discovered_and_read_losslessly(tmp_path, write_file):
    path = write_file(tmp_path)
    pyramid = open_slide(path)
    assert list(find_slides(tmp_path)) == [path]
    assert pyramid.source.mpp == pytest.approx(0.5)
    assert np.array_equal(read_level(pyramid), PIXELS)
    assert compute_mean_error(read_level(pyramid, 2), np.asarray(Image.fromarray(PIXELS).reduce(4))) < 1


@pytest.mark.parametrize(
    ("write_file", "vendor", "origin"),
    [
        (write_scn, "leica", (512, 256)),
        (write_mrxs, "mirax", (256, 256)),
        (write_philips, "philips", (0, 0)),
        (write_ventana, "ventana", (0, 0)),
        (write_dicom, "dicom", (0, 0)),
    ],
)
def test_vendor_format_is_discovered_and_read_at_its_origin(tmp_path, write_file, vendor, origin):
    path = write_file(tmp_path, PIXELS)
    assert openslide.OpenSlide.detect_format(next(path.iterdir()) if path.is_dir() else path) == vendor
    assert list(find_slides(tmp_path)) == [path]
    pyramid, (x, y) = open_slide(path), origin
    assert (pyramid.source.origin, pyramid.source.mpp) == (origin, pytest.approx(0.5))
    assert compute_mean_error(read_level(pyramid)[y : y + 1024, x : x + 1280], PIXELS) < 3
    assert read_level(pyramid)[:y].min(initial=255) > 235, "the unscanned area must be background"


@pytest.mark.parametrize("is_padded", [False, True])
def test_far_corner_landmark_position_is_equal_at_every_level(tmp_path, is_padded):
    pixels = make_background(4099, 2053)
    pixels[1920:1984, 3968:4032] = 0
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for factor in (1, 4):
            level = np.asarray(Image.fromarray(pixels).reduce(factor))
            padding = [(0, -side % 256 * (is_padded and factor > 1)) for side in level.shape[:2]]
            tiff.write(
                np.pad(level, [*padding, (0, 0)], constant_values=243),
                tile=(256, 256),
                subfiletype=int(factor > 1),
                metadata=None,
            )
    pyramid = open_slide(tmp_path / "a.tif")
    for level, array in enumerate(create_zarr_levels(pyramid)):
        dark_positions = np.argwhere(array[:][..., 0] < 120)
        assert ((dark_positions.mean(axis=0) + 0.5) * 2**level).tolist() == [1952, 4000]


@pytest.mark.parametrize("resolution", [((72, 72), "INCH"), ((10, 10), "CENTIMETER"), (None, None)])
def test_default_resolution_tag_gives_no_mpp(tmp_path, resolution):
    tifffile.imwrite(
        tmp_path / "a.tif", PIXELS, tile=(256, 256), resolution=resolution[0], resolutionunit=resolution[1]
    )
    assert open_slide(tmp_path / "a.tif").source.mpp is None


def test_missing_and_transparent_blocks_read_as_background(tmp_path):
    blocks = iter([PIXELS[256:512, 256:512], None, None, None])
    tifffile.imwrite(tmp_path / "a.tif", blocks, shape=(512, 512, 3), dtype="u1", tile=(256, 256))
    Image.new("RGBA", (64, 64), (0, 0, 0, 0)).save(tmp_path / "b.png")
    assert (
        read_level(open_slide(tmp_path / "a.tif"))[256:].min()
        == read_level(open_slide(tmp_path / "b.png")).min()
        == 255
    )


def test_icc_profile_is_applied_for_display_only(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    swapped_profile = swapped_profile.replace("sRGB".encode("utf-16-be"), "scan".encode("utf-16-be"))
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, tile=(256, 256), iccprofile=swapped_profile)
    assert np.array_equal(read_level(open_slide(tmp_path / "a.tif")), PIXELS)
    assert compute_mean_error(read_level(open_slide(tmp_path / "a.tif", display=True)), PIXELS[..., ::-1]) < 1


@pytest.mark.parametrize(
    "write_file", [lambda directory, pixels: write_svs(directory / "a.svs", pixels), write_philips]
)
def test_corrupt_block_affects_only_overlapping_tiles(tmp_path, write_file):
    path = write_file(tmp_path, PIXELS)
    with path.open("r+b") as file:
        file.seek(tifffile.TiffFile(path).pages.first.dataoffsets[0])
        file.write(bytes(700))
    pyramid = open_slide(path)
    assert read_tile(pyramid, Box(0, 0, 224), 224) is None
    assert compute_mean_error(read_tile(pyramid, Box(672, 672, 224), 224), PIXELS[672:896, 672:896]) < 3


@pytest.mark.parametrize("options", [{"tile": (256, 256)}, {"rowsperstrip": 16, "compression": "zlib"}])
def test_large_single_level_tiff_builds_cached_levels_once(tmp_path, monkeypatch, options):
    monkeypatch.setattr(level_cache, "MAX_COARSEST_LEVEL_PIXELS", 400**2)
    monkeypatch.setattr(level_cache, "MAX_BLOCK_WIDTH_PX", 1000)
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    first_progress, second_progress = [], []
    open_slide(tmp_path / "a.tif", progress=lambda _, fraction: first_progress.append(fraction))
    pyramid = open_slide(tmp_path / "a.tif", progress=lambda _, fraction: second_progress.append(fraction))
    assert first_progress and not second_progress and 4 in pyramid.source.levels
    assert np.array_equal(read_level(pyramid), PIXELS)
    assert compute_mean_error(read_level(pyramid, 2), np.asarray(Image.fromarray(PIXELS).reduce(4))) < 5


def test_invalid_file_raises_error_with_file_name(tmp_path):
    content = write_svs(tmp_path / "valid.svs", PIXELS).read_bytes()
    (tmp_path / "truncated.svs").write_bytes(content[: len(content) // 3])
    (tmp_path / "text.ndpi").write_text("not a slide")
    tifffile.imwrite(tmp_path / "oversized.tif", PIXELS, tile=(256, 256), bigtiff=True, metadata=None)
    tags = tifffile.TiffFile(tmp_path / "oversized.tif").pages.first.tags
    with (tmp_path / "oversized.tif").open("r+b") as file:
        for code in (256, 257):
            file.seek(tags[code].offset)
            file.write(struct.pack("<HHQQ", code, 16, 1, 10**12))
    for name in ("truncated.svs", "text.ndpi", "oversized.tif", "missing.svs"):
        with pytest.raises(SlideError, match=name):
            open_slide(tmp_path / name)


def test_ome_zarr_with_pickle_codec_is_rejected(tmp_path):
    attributes = zarr.open_group(write_ome_zarr(tmp_path)).attrs["ome"]
    group = zarr.open_group(tmp_path / "b.ome.zarr", mode="w", zarr_format=2, attributes=attributes)
    for level in "01":
        group.create_array(level, shape=(3, 64, 64), dtype="u1", compressors={"id": "pickle"})
    with pytest.raises(SlideError, match="pickle"):
        open_slide(tmp_path / "b.ome.zarr")


@pytest.mark.parametrize(
    "write_file",
    [lambda directory: write_svs(directory / "a.svs", PIXELS[:600, :600]), write_ome_tiff, write_stripped_tiff],
)
def test_fuzzed_tiff_tags_give_pixels_or_slide_error(tmp_path, write_file):
    path, rng, success_count = write_file(tmp_path), np.random.default_rng(0), 0
    with tifffile.TiffFile(path) as tiff:
        tag_offsets = [tag.offset + i for page in tiff.pages for tag in page.tags for i in range(12)]
    content = np.fromfile(path, np.uint8)
    for attempt in range(int(os.environ.get("RANKMIX_FUZZ", "20"))):
        mutated_content = content.copy()
        mutated_content[rng.choice(tag_offsets, 2)] = rng.choice([0, 1, 2, 3, 7, 16, 127, 255], 2)
        mutated_content.tofile(path)
        try:
            pyramid = open_slide(path)
            tiles = [read_tile(pyramid, Box(0, 0, side), 64) for side in (64, 512)]
        except SlideError as error:
            assert path.name in str(error), attempt
        else:
            assert all(tile is None or tile.shape == (64, 64, 3) for tile in tiles), attempt
            success_count += 1
    assert success_count


def test_concurrent_reads_match_openslide_and_leak_no_file_handle(tmp_path):
    path = write_svs(tmp_path / "a.svs", PIXELS)
    expected = np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, (1280, 1024)))[..., :3]
    pyramid, corners = open_slide(path), np.random.default_rng(0).integers(0, 700, (40, 2)).tolist()
    with ThreadPoolExecutor(8) as pool:
        regions = list(
            pool.map(
                lambda corner: pyramid.read_region(0, Rect(*corner, corner[0] + 300, corner[1] + 300)).pixels, corners
            )
        )
    assert all(
        np.array_equal(region, expected[y : y + 300, x : x + 300])
        for region, (x, y) in zip(regions, corners, strict=True)
    )
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_level_array_slicing_matches_zarr(tmp_path):
    array = create_zarr_levels(open_slide(write_svs(tmp_path / "a.svs", PIXELS)))[1]
    assert np.array_equal(array[30:500, 7:-3], zarr.open_array(array.store, mode="r")[30:500, 7:-3])
    assert np.array_equal(array[::2, 5], array[:][::2, 5])


@pytest.mark.skipif("RANKMIX_SLIDES" not in os.environ, reason="set RANKMIX_SLIDES to a directory of real slides")
def test_real_slides_match_openslide():
    for path in find_slides(Path(os.environ["RANKMIX_SLIDES"])):
        pyramid, file = open_slide(path), max(path.iterdir()) if path.is_dir() else path
        if openslide.OpenSlide.detect_format(file) not in (None, "generic-tiff"):
            reference, (x, y) = openslide.OpenSlide(file), (pyramid.width // 3, pyramid.height // 3)
            assert reference.dimensions == (pyramid.width, pyramid.height)
            assert (
                compute_mean_error(
                    pyramid.read_region(0, Rect(x, y, x + 500, y + 500)).pixels,
                    np.asarray(reference.read_region((x, y), 0, (500, 500)))[..., :3],
                )
                < 0.5
            )


def test_uncompressed_zarr_fingerprint_depends_on_content_and_accepts_layout_only_prefix(tmp_path):
    for name, seed in (("a", 0), ("b", 1), ("copy", 0)):
        zarr.create_array(tmp_path / name, data=make_tissue(256, 256, seed), chunks=(64, 64, 3), compressors=None)
    assert (
        compute_fingerprint(tmp_path / "a")
        == compute_fingerprint(tmp_path / "copy")
        != compute_fingerprint(tmp_path / "b")
    )
    assert not has_fingerprint(tmp_path / "b", compute_fingerprint(tmp_path / "a"))
    files = sorted(path for path in (tmp_path / "a").rglob("*") if path.is_file())
    layout = str([(path.relative_to(tmp_path / "a").as_posix(), path.stat().st_size) for path in files])
    assert has_fingerprint(tmp_path / "a", hashlib.sha256(layout.encode()).hexdigest()[:16])
