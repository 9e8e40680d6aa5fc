"""Rendering of thumbnails: tiles, tissue masks, stain normalization, annotations and the quality chart."""

import io
from typing import NamedTuple

import numpy as np
import shapely
from PIL import Image, ImageDraw
from scipy import ndimage

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.annotations import Annotations
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.colormaps import get_label_color
from napari_rankmix.domain.errors import RankmixError, SlideError
from napari_rankmix.domain.geometry import Pixels
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.pipeline.extraction.qc import list_quality_rows
from napari_rankmix.pipeline.extraction.tile_source import TileSource
from napari_rankmix.project.project import Project
from napari_rankmix.slides.opening import open_slide
from napari_rankmix.slides.tiling import read_tile
from napari_rankmix.workspace.targets import list_tile_classes


class TissueThumbnail(NamedTuple):
    """RGB `pixels` of a slide, or an `error_message`. `tile_count` is None if the slide has no tiles."""

    pixels: Pixels | None
    tile_count: int | None = None
    error_message: str | None = None


def read_patch_thumbnails(project: Project, keys: list[ReviewKey], side_px: int) -> list[Pixels | None]:
    """Return a (side_px, side_px, 3) RGB image per tile of `keys`; None where its slide is unreadable."""
    thumbnails: dict[ReviewKey, Pixels | None] = {}
    for slide_id in {key.slide_id for key in keys}:
        try:
            pyramid = open_slide(project.get_slide_path(project.slides[slide_id]), display=True)
            thumbnails |= {
                key: read_tile(pyramid, key.box, side_px) for key in keys if key.slide_id == slide_id and key.box
            }
        except SlideError, OSError:
            continue
    return [thumbnails.get(key) for key in keys]


def render_tissue_thumbnail(project: Project, slide: Slide, side_px: int) -> TissueThumbnail:
    """Render `slide` with its tissue mask outlined, `side_px` pixels on its longer side."""
    store = project.get_bag_store()
    try:
        source = TileSource(project.get_slide_path(slide), slide, store.recipe if store else FeatureRecipe())
    except SlideError as error:
        return TissueThumbnail(None, error_message=str(error))
    image = Image.fromarray(source.tissue_masks.pixels)
    size = tuple(max(1, side * side_px // max(image.size)) for side in image.size)
    pixels = np.array(image.resize((size[0], size[1]), reducing_gap=2))
    mask = np.asarray(Image.fromarray(source.tissue_masks.tissue).resize((size[0], size[1])))
    pixels[mask & ~ndimage.binary_erosion(mask, iterations=2)] = 0, 158, 115
    try:
        return TissueThumbnail(pixels, len(source.tiles))
    except SlideError:
        return TissueThumbnail(pixels)


def render_stain_comparison(project: Project, slide: Slide) -> Pixels:
    """Render three RGB rows of the same tiles: unnormalized, Macenko-normalized and Reinhard-normalized."""
    rows = []
    for method in ("none", "macenko", "reinhard"):
        source = TileSource(project.get_slide_path(slide), slide, FeatureRecipe(stain=method, min_tissue=0.5))
        rows.append(
            np.hstack(list(source.normalize_stain(source.read_tiles(select_evenly_spaced(len(source.tiles), 4))[1])))
        )
    return np.vstack(rows)


def render_annotation_thumbnail(project: Project, slide: Slide, annotations: Annotations) -> Pixels:
    """Render the coarsest level of `slide` as RGB, with the boundaries of `annotations` in their labels' colors."""
    pyramid = open_slide(project.get_slide_path(slide), display=True)
    level = pyramid.level_count - 1
    image = Image.fromarray(pyramid.read_region(level, pyramid.get_bounds(level)).pixels)
    for label, boundary in annotations.get_boundaries().items():
        for ring in shapely.get_parts(boundary):
            points = shapely.get_coordinates(ring) / 2**level
            ImageDraw.Draw(image).line(points.ravel().tolist(), get_label_color(label, list_tile_classes(project)), 3)
    return np.asarray(image)


def render_quality_chart(project: Project, review_index: ReviewIndex) -> Pixels:
    """Render the cohort's quality figure as RGB. Raise `RankmixError` with fewer than three measured slides."""
    # Imported lazily: matplotlib would slow the window's start.
    from napari_rankmix.pipeline.exports.charts import create_quality_figure

    if len(rows := list_quality_rows(project, review_index)) < 3:
        raise RankmixError(
            "Fewer than three slides have been measured. Embed them, or check tissue quality under Runs."
        )
    create_quality_figure(rows).savefig(buffer := io.BytesIO(), format="png")
    return np.asarray(Image.open(buffer).convert("RGB"))
