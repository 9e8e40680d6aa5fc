"""Tissue detection, artefact measures and stain normalisation."""

import numpy as np
import pytest
from factories import make_background, make_tissue, write_svs
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import SlideError
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.pipeline.extraction.tile_source import TileSource
from napari_rankmix.slides.quality import measure_tile
from napari_rankmix.slides.stain import fit_stain_normalizer
from napari_rankmix.slides.synthetic import draw_slide
from napari_rankmix.slides.tissue import _dilate, _erode

PATCH_CELLS = {(column, row) for column in (1, 2) for row in (1, 2)}


def create_tile_source(tmp_path, pixels, mpp=0.5, **slide_fields):
    return TileSource(
        write_svs(tmp_path / f"{mpp}.svs", pixels, mpp), Slide("a", "a", 0, **slide_fields), FeatureRecipe()
    )


def get_grid_cells(tiles):
    return set(map(tuple, (tiles.xy // tiles.size).tolist()))


def place_on_background(patch):
    pixels = make_background(1344, 1120)
    pixels[224:672, 224:672] = patch
    return pixels


def measure_artefacts(tmp_path, pixels):
    tile_source = create_tile_source(tmp_path, pixels)
    rows, tiles = tile_source.read_tiles(range(len(tile_source.tiles)))
    quality = tile_source.create_quality(rows, np.array([measure_tile(tile) for tile in tiles]))
    return {name: mask.mean() for name, mask in quality.compute_artefact_masks().items()}, quality


@pytest.mark.parametrize("mpp", [0.25, 0.263, 0.8])
def test_tiles_cover_the_same_region_at_any_mpp(tmp_path, mpp):
    pixels = place_on_background(make_tissue(448, 448))
    scanned = np.asarray(Image.fromarray(pixels).resize((round(672 / mpp), round(560 / mpp))))
    tile_source = create_tile_source(tmp_path, scanned, mpp)
    assert (tile_source.tiles.size, get_grid_cells(tile_source.tiles)) == (round(112 / mpp), PATCH_CELLS)
    assert np.abs(tile_source.read_tiles([3])[1][0].astype(int) - pixels[448:672, 448:672]).mean() < 4


def test_faint_stain_fat_and_small_biopsy_are_detected(tmp_path):
    faint = (243 - (243 - make_tissue(448, 448).astype(float)) * 0.15).astype(np.uint8)
    fat = make_background(448, 448)
    for offset in (0, 110, 220, 330, 440):
        fat[offset : offset + 8] = fat[:, offset : offset + 8] = 220, 140, 180
    tiny = make_background(448, 448)
    tiny[30:190, 30:190] = make_tissue(160, 160)
    for index, (patch, expected) in enumerate([(faint, PATCH_CELLS), (fat, PATCH_CELLS), (tiny, {(1, 1)})]):
        assert get_grid_cells(create_tile_source(tmp_path / str(index), place_on_background(patch)).tiles) == expected


def test_full_tissue_and_empty_slides(tmp_path):
    assert len(create_tile_source(tmp_path / "full", make_tissue(896, 672)).tiles) == 12
    with pytest.raises(SlideError, match="No tissue"):
        _ = create_tile_source(tmp_path / "empty", make_background(896, 672)).tiles
    assert len(create_tile_source(tmp_path / "fixed", make_background(896, 672), tissue="all").tiles) == 12


@pytest.mark.parametrize("ink_color", [(20, 20, 25), (30, 130, 70), (30, 70, 190), (36, 42, 106), (225, 30, 40)])
def test_pen_is_excluded_from_tissue_and_recorded(tmp_path, ink_color):
    image = Image.fromarray(place_on_background(make_tissue(448, 448)))
    ImageDraw.Draw(image).line([(1000, 0), (1000, 1120)], ink_color, 200)
    _, quality = measure_artefacts(tmp_path, np.asarray(image))
    assert get_grid_cells(quality.tiles) == PATCH_CELLS
    assert {(4, row) for row in range(5)} <= get_grid_cells(quality.pen)


def test_each_artefact_is_detected_and_clean_slide_has_none(tmp_path):
    sharp = draw_slide(np.random.default_rng(0), 4, 3, False)[0]
    clean_fractions, quality = measure_artefacts(tmp_path / "clean", sharp)
    assert not any(clean_fractions.values()) and quality.suggest_grade() == "1"
    folded, bubble_image = sharp.copy(), Image.fromarray(sharp)
    folded[224:448, 224:448] = 90, 20, 110
    ImageDraw.Draw(bubble_image).ellipse([460, 240, 660, 440], outline=(120, 120, 120), width=14)
    pixels_by_artefact = {
        "blur": np.asarray(Image.fromarray(sharp).filter(ImageFilter.GaussianBlur(2))),
        "faint": (243 - (243 - sharp.astype(float)) * 0.2).astype(np.uint8),
        "fold": folded,
        "bubble": np.asarray(bubble_image),
    }
    for name, pixels in pixels_by_artefact.items():
        assert measure_artefacts(tmp_path / name, pixels)[0][name] > (0.8 if name in ("blur", "faint") else 0), name


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_normalization_reduces_difference_between_stains(method):
    concentrations = np.random.default_rng(0).uniform(0.1, 1, (64, 64, 2))
    stains = ([[0.65, 0.70, 0.29], [0.25, 0.90, 0.35]], [[0.80, 1.10, 0.70], [0.20, 0.75, 0.45]])
    first, second = (
        (240 * np.exp(-concentrations @ np.array(stain_matrix))).astype(np.uint8) for stain_matrix in stains
    )
    normalized = [fit_stain_normalizer(method, pixels)(pixels).astype(int) for pixels in (first, second)]
    assert np.abs(normalized[0] - normalized[1]).mean() < np.abs(first.astype(int) - second).mean() / 2
    assert normalized[0].std(axis=(0, 1)).min() > 10


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 12), st.sampled_from([0.01, 0.5, 0.98]))
def test_dilation_and_erosion_match_scipy(row_count, column_count, radius, fraction):
    mask = np.random.default_rng(row_count).random((row_count, column_count)) < fraction
    assert np.array_equal(_dilate(mask, radius), ndimage.maximum_filter(mask, 2 * radius + 1))
    assert np.array_equal(_erode(mask, radius), ndimage.minimum_filter(mask, 2 * radius + 1))
