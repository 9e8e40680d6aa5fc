import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st

from napari_rankmix.domain.annotations import Annotations, compute_coverage
from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.geometry import Box, Tiles
from napari_rankmix.domain.quality import SlideQuality
from napari_rankmix.domain.tile_grid import TileGrid
from napari_rankmix.gui.coordinates import compute_layer_transform, from_world, to_world

corner_lists = st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)), min_size=1, max_size=30, unique=True)


def make_tiles(xy, size):
    return Tiles(np.array(sorted(xy, key=lambda corner: corner[::-1])), size)


def make_square(x, y, size):
    return shapely.box(x, y, x + size, y + size)


@given(corner_lists, st.integers(1, 90), st.integers(-50, 300), st.integers(-50, 300), st.integers(1, 200))
def test_overlapping_rows_intersect_half_of_the_smaller_square(xy, size, x, y, side):
    tiles = make_tiles(xy, size)
    overlap_areas = [
        make_square(*tiles.get_box(row)).intersection(make_square(x, y, side)).area for row in range(len(tiles))
    ]
    expected = [row for row, area in enumerate(overlap_areas) if 2 * area >= min(size, side) ** 2]
    rows = tiles.find_overlapping_rows(Box(x, y, side))
    assert rows.tolist() == expected or tiles.get_box(rows[0]) == (x, y, side)
    assert all(tiles.find_overlapping_rows(tiles.get_box(row)).tolist() == [row] for row in range(len(tiles)))


@given(corner_lists, st.integers(1, 500), st.integers(0, 10**5), st.floats(0.1, 2))
def test_grid_cell_centers_transform_to_tile_centers(cells, size, offset, mpp):
    tiles = make_tiles([(x * size + offset, y * size + offset) for x, y in cells], size)
    grid = TileGrid.from_tiles(tiles)
    transform = compute_layer_transform(grid.origin, grid.cell_size, mpp)
    for cell in np.argwhere(grid.rows >= 0):
        center = from_world(cell * transform["scale"] + np.array(transform["translate"]), mpp)
        assert np.allclose(center, tiles.xy[grid.rows[tuple(cell)]] + size / 2)
    assert np.allclose(from_world(to_world(tiles.xy, mpp), mpp), tiles.xy)


@given(corner_lists, st.integers(16, 90))
def test_grid_positions_overlapping_and_unaligned_tiles(xy, size):
    tiles = make_tiles(xy, size)
    grid = TileGrid.from_tiles(tiles)
    for row, column in np.argwhere(grid.rows >= 0):
        center = np.array(grid.origin) + (np.array([column, row]) + 0.5) * grid.cell_size
        assert np.abs(center - tiles.xy[grid.rows[row, column]] - size / 2).max() <= size / 2 + 1e-6
    assert all(
        grid.rows[tuple(((corner + size / 2 - grid.origin) // grid.cell_size).astype(int)[::-1])] >= 0
        for corner in tiles.xy
    )


@given(corner_lists, st.integers(5, 60), st.integers(0, 1000))
def test_coverage_equals_intersection_area_fraction(xy, size, seed):
    rng, tiles = np.random.default_rng(seed), make_tiles(xy, size)
    area = shapely.make_valid(shapely.Polygon(rng.uniform(0, 350, (12, 2))), method="structure").difference(
        make_square(100, 100, 70)
    )
    expected = [area.intersection(make_square(*tiles.get_box(row))).area / size**2 for row in range(len(tiles))]
    assert np.allclose(compute_coverage(area, tiles), expected, atol=1e-6)


def test_unannotated_tiles_have_no_code_unless_outside_is_set():
    tiles, classes = make_tiles([(0, 0), (10, 0), (20, 0)], 10), Classes(("normal", "tumor"), "normal")
    areas = {"tumor": shapely.box(0, 0, 12, 10)}
    assert Annotations(areas).compute_tile_codes(tiles, classes).tolist() == [1, -1, -1]
    assert Annotations(areas, "normal").compute_tile_codes(tiles, classes).tolist() == [1, -1, 0]


def test_neighbors_share_an_edge():
    assert make_tiles([(0, 0), (10, 0), (0, 10), (20, 20)], 10).find_neighbors().T.tolist() == [
        [1, -1, 2, -1], [-1, 0, -1, -1], [-1, -1, -1, 0], [-1, -1, -1, -1],
    ]  # fmt: skip


def test_pass_mask_requires_all_overlapping_tiles_to_be_usable():
    sharp, blurred = [0.5, 0.5, 0.5, 0, 0], [0.01, 0.5, 0.5, 0, 0]
    measured_tiles = Tiles(np.array([[0, 0], [10, 0], [20, 0], [30, 0]]), 10)
    quality = SlideQuality(measured_tiles, np.array([sharp, blurred, sharp, sharp]), Tiles(np.zeros((0, 2), int), 10))
    assert quality.compute_pass_mask(measured_tiles).tolist() == [True, False, True, True]
    assert quality.compute_pass_mask(Tiles(np.array([[0, 0], [20, 0]]), 20)).tolist() == [False, True]
