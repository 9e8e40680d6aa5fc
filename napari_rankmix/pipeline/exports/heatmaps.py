"""Export of a slide's model map and reviewed map as a pyramidal OME-TIFF."""

import hashlib
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.tile_grid import TileGrid
from napari_rankmix.pipeline.exports.output import FileContent
from napari_rankmix.pipeline.exports.run_marks import get_run_mark
from napari_rankmix.pipeline.reviewed_map import compute_reviewed_map
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.slides.opening import open_source

HEATMAP_DOWNSAMPLE = 32


def render_heatmap(run_outputs: RunOutputs, review_index: ReviewIndex, slide: Slide) -> FileContent | None:
    """Return the slide's heatmap file, or None if the slide has no map.

    It has a `score_` channel for each scored class and then a `reviewed_` one, where 0 is no tissue and 1 to 255 a
    score of 0 to 1. It covers the scanned area, whose corner is also the origin of the GeoJSON export.
    """
    reviewed_map = compute_reviewed_map(run_outputs, review_index, slide.slide_id)
    outputs, reviewed_scores = reviewed_map.inputs.outputs, reviewed_map.scores
    if outputs.tiles is None or outputs.scores is None or reviewed_scores is None:
        return None
    source = open_source(run_outputs.project.get_slide_path(slide)) if slide.path else None
    grid, mpp = TileGrid.from_tiles(outputs.tiles), slide.mpp or (source.mpp if source else None)
    origin = source.origin if source else (0, 0)
    tile_extent = outputs.tiles.xy.max(axis=0) + outputs.tiles.size
    size = (source.scanned_size or source.levels[1].size) if source else tile_extent
    cell_indices = []
    for start, length, grid_start, cell_count in zip(origin, size, grid.origin, grid.rows.shape[::-1], strict=True):
        centers = start + (np.arange(-(-length // HEATMAP_DOWNSAMPLE)) + 0.5) * HEATMAP_DOWNSAMPLE
        # Indices into the grid padded with one empty cell, to which out-of-range positions are clipped.
        cell_indices.append(((centers - grid_start) // grid.cell_size + 1).astype(int).clip(0, cell_count + 1))
    scores = np.hstack([outputs.scores, reviewed_scores])
    cells = np.pad(grid.rasterize((1.5 + 254 * scores).astype(np.uint8)), ((1, 1), (1, 1), (0, 0)))
    metadata: dict[str, Any] = {
        "axes": "CYX",
        "Channel": {
            "Name": [f"{kind}_{name}" for kind in ("score", "reviewed") for name in run_outputs.classes.scored]
        },
    }
    metadata |= {f"PhysicalSize{axis}": mpp * HEATMAP_DOWNSAMPLE for axis in "XY"} if mpp else {}
    if mark := get_run_mark(run_outputs):
        metadata |= {"Name": mark, "Description": mark}
    image = np.moveaxis(cells[cell_indices[1]][:, cell_indices[0]], 2, 0)
    # tifffile's default UUID holds the time and this machine's network address, so no two exports would be equal.
    content_digest = hashlib.sha256(image.tobytes()).hexdigest()
    metadata["UUID"] = uuid.uuid5(uuid.NAMESPACE_OID, f"{slide.slide_id} {content_digest}").urn
    return partial(_write_pyramid, image=image, metadata=metadata)


def _write_pyramid(path: Path, image: np.ndarray, metadata: dict[str, Any]) -> None:
    level_count = max(1, int(np.log2(max(image.shape[1:]) / 256)))
    options: dict[str, Any] = {"tile": (256, 256), "compression": "zlib", "photometric": "minisblack"}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(image, subifds=level_count, metadata=metadata, **options)
        for level in range(1, level_count + 1):
            tiff.write(image[:, :: 2**level, :: 2**level], subfiletype=1, **options)
