"""Matplotlib figures of a slide's thumbnail under its heatmaps."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from PIL import Image

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.colormaps import AGREEMENT_COLORMAP, SCORE_COLORMAP, Colormap, normalize_agreement
from napari_rankmix.domain.geometry import FloatArray
from napari_rankmix.domain.tile_grid import TileGrid
from napari_rankmix.pipeline.calls import SlideCall, get_slide_call
from napari_rankmix.pipeline.exports.fonts import select_font_families
from napari_rankmix.pipeline.exports.output import FileContent
from napari_rankmix.pipeline.reviewed_map import compute_reviewed_map
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.slides.opening import open_slide
from napari_rankmix.slides.pyramid import Pyramid

HEATMAP_OPACITY = 0.65
PANEL_WIDTH_INCHES = 4.6


class _Panel(NamedTuple):
    title: str
    colormap: Colormap
    colorbar_limits: tuple[int, int]
    values: np.ndarray
    """(n,): one for each tile, from 0 to 1."""


def create_slide_figure(
    run_outputs: RunOutputs,
    slide_id: str,
    side_px: int = 900,
    review_index: ReviewIndex | None = None,
    reviewed_scores: FloatArray | None = None,
) -> Figure:
    """Return a panel for each class's scores and one for agreement, titled with the slide's call and its warnings.

    The slide must have a map. `side_px` is a panel's width.
    With `review_index`, the title also shows an exclusion made since the run.
    With (tile_count, scored_class_count) `reviewed_scores`, a panel for each class's reviewed map comes first.
    """
    slide, outputs = run_outputs.project.slides[slide_id], run_outputs.read_slide_outputs(slide_id)
    pyramid = open_slide(run_outputs.project.get_slide_path(slide), display=True)
    assert outputs.tiles is not None and outputs.scores is not None
    grid = TileGrid.from_tiles(outputs.tiles)
    panels = [
        _Panel(f"{title} for {name}", SCORE_COLORMAP, (0, 1), scores[:, column])
        for title, scores in (("Reviewed map", reviewed_scores), ("Model map", outputs.scores))
        if scores is not None
        for column, name in enumerate(run_outputs.classes.scored)
    ]
    if outputs.votes is not None:
        member_count, class_count = int(outputs.votes.counts[0].sum()), outputs.votes.counts.shape[1]
        agreement = normalize_agreement(outputs.votes.agreement, member_count, class_count)
        vote_limits = math.ceil(member_count / class_count), member_count
        panels.append(_Panel("Members that agree", AGREEMENT_COLORMAP, vote_limits, agreement))
    aspect_ratio = np.clip(pyramid.height / pyramid.width, 0.4, 1.6)
    size_inches = PANEL_WIDTH_INCHES * len(panels), PANEL_WIDTH_INCHES * aspect_ratio + 1.1
    figure = Figure(size_inches, dpi=side_px / PANEL_WIDTH_INCHES, layout="constrained")
    thumbnail, thumbnail_extent = _read_thumbnail(pyramid, side_px)
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.imshow(thumbnail, extent=thumbnail_extent, interpolation="bilinear")
        if mpp := slide.mpp or pyramid.source.mpp:
            _draw_scale_bar(axes, pyramid, mpp)
        heatmap = grid.rasterize(panel.colormap(panel.values))
        axes.imshow(heatmap, extent=grid.extent, interpolation="nearest", alpha=HEATMAP_OPACITY)
        axes.set(xlim=(0, pyramid.width), ylim=(pyramid.height, 0), xticks=[], yticks=[])
        colorbar = figure.colorbar(_create_mappable(panel), ax=axes, location="bottom", shrink=0.7, pad=0.02)
        colorbar.set_label(panel.title, parse_math=False, family=select_font_families(panel.title))
    call = get_slide_call(run_outputs, slide_id, review_index)
    assert call is not None
    title = _format_title(slide_id, call)
    figure.suptitle(title, parse_math=False, family=select_font_families(title.replace("\n", "")), fontsize="medium")
    return figure


def _format_title(slide_id: str, call: SlideCall) -> str:
    result = call.predicted
    if not call.is_no_call:
        result = f"predicted {call.predicted} ({call.scores[call.predicted]:.2f})"
    exclusions = [f"excluded: {call.excluded}"] if call.excluded else []
    return "\n".join([f"{slide_id}: {result}", *exclusions, *call.warnings])


def _read_thumbnail(pyramid: Pyramid, side_px: int) -> tuple[Image.Image, tuple[int, int, int, int]]:
    """Return the slide within `side_px` a side, and its (left, right, bottom, top) extent in level-0 pixels."""
    level = pyramid.select_level(max(pyramid.width, pyramid.height) / side_px)
    image = Image.fromarray(pyramid.read_region(level, pyramid.get_bounds(level)).pixels)
    extent = 0, image.width << level, image.height << level, 0
    image.thumbnail((side_px, side_px))  # matplotlib would resample the whole level in floating point.
    return image, extent


def _draw_scale_bar(axes: Axes, pyramid: Pyramid, mpp: float) -> None:
    max_length_um = pyramid.width * mpp / 4
    magnitude = 10 ** math.floor(math.log10(max_length_um))
    length_um = max(factor * magnitude for factor in (1, 2, 5) if factor * magnitude <= max_length_um)
    x, y = 0.04 * pyramid.width, 0.96 * pyramid.height
    axes.plot([x, x + length_um / mpp], [y, y], color="black", linewidth=3, solid_capstyle="butt")
    text = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
    axes.annotate(text, (x, y), (0, 5), textcoords="offset points")


def _create_mappable(panel: _Panel) -> ScalarMappable:
    colors = panel.colormap(np.linspace(0, 1, 256)) / 255
    return ScalarMappable(Normalize(*panel.colorbar_limits), ListedColormap(colors))


def render_figure(run_outputs: RunOutputs, review_index: ReviewIndex, slide: Slide) -> FileContent | None:
    """Return the slide's figure as a PNG file, or None if the slide has no map."""
    reviewed_map = compute_reviewed_map(run_outputs, review_index, slide.slide_id)
    if reviewed_map.inputs.outputs.tiles is None or (scores := reviewed_map.scores) is None:
        return None
    figure = create_slide_figure(run_outputs, slide.slide_id, review_index=review_index, reviewed_scores=scores)
    return partial(figure.savefig, format="png")
