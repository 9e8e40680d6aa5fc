"""Procedurally generated slides that resemble H&E. They contain no patient data."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, ImageDraw, ImageFilter

from napari_rankmix.domain.atomic import atomic_output_path
from napari_rankmix.domain.geometry import Mask, Pixels

MPP = 0.5
TILE_PX = 224
BACKGROUND_COLOR = (243, 242, 244)
STROMA_COLOR, EPITHELIUM_COLOR, LESION_COLOR = (234, 172, 202), (214, 150, 200), (203, 142, 195)
NUCLEUS_COLOR = np.array((92, 56, 140))


def draw_slide(
    rng: np.random.Generator, column_count: int, row_count: int, has_lesion: bool, blur_px: float = 0
) -> tuple[Pixels, Mask]:
    """Return the uint8 RGB pixels and the lesion mask of a slide of `column_count` x `row_count` tiles.

    Both are at `MPP` um/px. `blur_px` is the sigma of a Gaussian blur, and also blends the image with the background by
    0.15 per pixel of sigma: from about 6 px no tissue is detectable.
    """
    width, height = column_count * TILE_PX, row_count * TILE_PX
    image_center = np.array([width, height]) / 2
    tissue_mask = _create_blob_mask(rng, image_center, image_center * 0.93, (width, height))
    lesion_center = image_center * (1 + rng.uniform(-0.35, 0.35, 2))
    lesion_blob = _create_blob_mask(
        rng, lesion_center, TILE_PX * rng.uniform(1.0, 1.4, 2) * has_lesion, (width, height)
    )
    lesion_mask = (np.asarray(lesion_blob) > 0) & (np.asarray(tissue_mask) > 0) & has_lesion

    image = Image.new("RGB", (width, height), STROMA_COLOR)
    draw = ImageDraw.Draw(image)
    for position in rng.random((width * height // 700, 2)) * (width, height):
        angle = (position[0] + 2 * position[1]) / 400 + rng.normal(0, 0.3)
        end_position = position + rng.uniform(15, 50) * np.array([np.cos(angle), np.sin(angle)])
        draw.line([*position, *end_position], _jitter_color(rng, STROMA_COLOR, 16), int(rng.integers(1, 4)))
        if rng.random() < 0.2:
            _draw_ellipse(draw, position, (6, 2), angle, _jitter_color(rng, NUCLEUS_COLOR + 25, 18))
    for row, column in np.ndindex(height // 130 + 1, width // 150 + 1):
        position = np.array([150 * (column + row % 2 / 2), 130 * row]) + rng.normal(0, 11, 2)
        if rng.random() < 0.85:
            _draw_gland(draw, rng, position)
    cell_positions = (rng.random((width * height // 230, 2)) * (width, height)).astype(int)
    cell_positions = cell_positions[lesion_mask[cell_positions[:, 1], cell_positions[:, 0]]]
    for position in cell_positions:
        _draw_ellipse(draw, position, (19, 16), 0, _jitter_color(rng, LESION_COLOR, 10))
    for position in cell_positions[: int(len(cell_positions) * rng.uniform(0.45, 0.9))]:
        _draw_ellipse(
            draw,
            position,
            rng.uniform(4, 9) * np.array([1.3, 1]),
            rng.uniform(0, np.pi),
            _jitter_color(rng, NUCLEUS_COLOR, 30),
        )

    noise = Image.fromarray(
        np.tile(rng.integers(0, 256, (TILE_PX, TILE_PX), np.uint8), (row_count, column_count))
    ).convert("RGB")
    image = Image.blend(image.filter(ImageFilter.GaussianBlur(0.6)), noise, 0.06)
    image = image.point(
        [min(255, round(255 * (value / 245) ** gamma)) for gamma in rng.normal(1, 0.05, 3) for value in range(256)]
    )
    background = Image.new("RGB", image.size, BACKGROUND_COLOR)
    image = Image.composite(image, background, tissue_mask)
    if blur_px:
        image = Image.blend(image.filter(ImageFilter.GaussianBlur(blur_px)), background, 0.15 * blur_px)
    return np.asarray(image), lesion_mask


def write_slide(path: Path, pixels: Pixels) -> None:
    """Write uint8 RGB `pixels` atomically as a pyramidal JPEG TIFF at `MPP` um/px."""
    with atomic_output_path(path) as temporary_path, tifffile.TiffWriter(temporary_path) as tiff:
        for factor in (1, 4):
            tiff.write(
                np.asarray(Image.fromarray(pixels).reduce(factor)),
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 88},
                subfiletype=int(factor > 1),
                resolution=(1e4 / MPP / factor,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )


def _create_blob_mask(
    rng: np.random.Generator, center: np.ndarray, radii: np.ndarray, size: tuple[int, int]
) -> Image.Image:
    angles = np.linspace(0, 2 * np.pi, 180)
    radius_scale = 1 + sum(
        0.13 / frequency * np.sin(frequency * angles + rng.uniform(0, 7)) for frequency in (2, 3, 5, 8)
    )
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).polygon(
        (center + radii * (radius_scale * np.array([np.cos(angles), np.sin(angles)])).T).ravel().tolist(), 255
    )
    return mask


def _draw_gland(draw: ImageDraw.ImageDraw, rng: np.random.Generator, center: np.ndarray) -> None:
    radii = rng.uniform(42, 62, 2)
    _draw_ellipse(draw, center, radii, 0, _jitter_color(rng, EPITHELIUM_COLOR, 8))
    _draw_ellipse(draw, center, radii * rng.uniform(0.25, 0.45), 0, (246, 236, 244))
    for angle in np.linspace(0, 2 * np.pi, 24, endpoint=False) + rng.normal(0, 0.04, 24):
        radial_offset = radii * np.array([np.cos(angle), np.sin(angle)])
        _draw_ellipse(draw, center + 0.85 * radial_offset, (7, 3.5), angle, _jitter_color(rng, NUCLEUS_COLOR + 10, 18))
        if rng.random() < 0.3:
            _draw_ellipse(draw, center + 0.55 * radial_offset, (9, 5), angle, (238, 220, 238))


_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(16) / 16)


def _draw_ellipse(
    draw: ImageDraw.ImageDraw,
    center: np.ndarray,
    radii: np.ndarray | tuple[float, float],
    angle: float,
    color: tuple[int, ...],
) -> None:
    points = complex(*center) + (_UNIT_CIRCLE.real * radii[0] + 1j * _UNIT_CIRCLE.imag * radii[1]) * np.exp(1j * angle)
    draw.polygon(points.view(float).tolist(), color)


def _jitter_color(
    rng: np.random.Generator, color: np.ndarray | tuple[int, ...], standard_deviation: float
) -> tuple[int, ...]:
    shift = rng.normal(0, standard_deviation)
    return tuple(
        min(255, max(0, int(channel + shift * gain))) for channel, gain in zip(color, (0.7, 1, 0.7), strict=True)
    )
