"""Loading of a slide's pixels, model outputs, annotations and quality measures for display."""

from dataclasses import dataclass, field
from typing import Any

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import SlideError, format_error
from napari_rankmix.domain.geometry import Box, Pixels, Rect
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.quality import SlideQuality
from napari_rankmix.domain.tile_grid import TileGrid
from napari_rankmix.pipeline.reviewed_map import MapInputs, build_map_inputs
from napari_rankmix.pipeline.run_outputs import RunOutputs, SlideOutputs
from napari_rankmix.project.annotation_store import read_stored_annotations
from napari_rankmix.project.quality_store import read_quality
from napari_rankmix.slides.files import has_fingerprint
from napari_rankmix.slides.opening import open_slide
from napari_rankmix.slides.pyramid import Pyramid
from napari_rankmix.slides.zarr_levels import create_zarr_levels

VIEW_SIZE_IN_TILES = 3.5
"""The shorter side of the view of a tile, in tile sides."""


@dataclass(frozen=True, eq=False)
class LoadedSlide:
    """Everything that the window displays of one slide. `pyramid` is None if the file could not be opened."""

    slide: Slide
    pyramid: Pyramid | None = None
    error_message: str | None = None
    outputs: SlideOutputs = field(default_factory=SlideOutputs)
    grid: TileGrid | None = None
    levels: list[Any] = field(default_factory=list)
    thumbnail: Pixels | None = None
    boundaries: dict[str, Any] = field(default_factory=dict)
    """The boundary geometry of the imported annotations, by label, in level-0 pixels."""
    quality: SlideQuality | None = None
    map_inputs: MapInputs | None = None
    """What the reviewed map is computed from; None if the slide has no model map."""
    is_unrecorded_rescan: bool = False
    """Whether the file is another scan than `slide.fingerprint`, to which the session's reviews belong."""

    @property
    def mpp(self) -> float | None:
        """Microns per level-0 pixel, from the cohort table or else the file; None if uncalibrated."""
        return self.slide.mpp or (self.pyramid.source.mpp if self.pyramid else None)

    def find_row(self, box: Box) -> int | None:
        """Return the row of the tile that contains the centre of `box`, or None."""
        return (
            self.outputs.tiles.find_row_at(box.x + box.size / 2, box.y + box.size / 2) if self.outputs.tiles else None
        )

    def compute_view(self, box: Box | None, canvas_size: tuple[int, int]) -> tuple[tuple[float, float], float]:
        """Return the centre and zoom that fit `box`, or the slide if None, on a canvas of (width, height).

        The centre is (x, y) in level-0 pixels. The zoom is screen pixels per level-0 pixel.
        """
        if box:
            return (box.x + box.size / 2, box.y + box.size / 2), min(canvas_size) / (VIEW_SIZE_IN_TILES * box.size)
        width, height = (self.pyramid.width, self.pyramid.height) if self.pyramid else canvas_size
        return (width / 2, height / 2), 0.96 * min(canvas_size[0] / width, canvas_size[1] / height)

    def compute_visible_area(self, box: Box | None, canvas_size: tuple[int, int]) -> tuple[int, Rect]:
        """Return the pyramid level that the viewer reads for `compute_view`, and the area in that level's pixels."""
        assert self.pyramid is not None
        (x, y), zoom = self.compute_view(box, canvas_size)
        level = self.pyramid.select_level(1 / zoom)
        half_width = canvas_size[0] / zoom / 2
        half_height = canvas_size[1] / zoom / 2
        return level, Rect(
            *(int(edge) >> level for edge in (x - half_width, y - half_height, x + half_width + 4, y + half_height + 4))
        )


def load_slide(run_outputs: RunOutputs, slide: Slide, progress: Progress = ignore_progress) -> LoadedSlide:
    """Open `slide` and read its outputs. A missing, unreadable or replaced file sets `error_message`."""
    project, store = run_outputs.project, run_outputs.bag_store
    try:
        path = project.get_slide_path(slide)
        pyramid = open_slide(path, display=True, progress=progress)
        coarsest_level = pyramid.level_count - 1
        image_fields: dict[str, Any] = {
            "levels": create_zarr_levels(pyramid),
            "thumbnail": pyramid.read_region(coarsest_level, pyramid.get_bounds(coarsest_level)).pixels,
        }
        if slide.fingerprint and not has_fingerprint(path, slide.fingerprint):
            message = f"{path.name} is a new scan. The reviews, outlines and maps of the old one are not shown."
            return LoadedSlide(slide, pyramid, message, is_unrecorded_rescan=True, **image_fields)
        metadata = store.read_metadata(slide.slide_id) if store and not store.recipe.imported_width else None
        if metadata and not has_fingerprint(path, metadata.fingerprint):
            return LoadedSlide(
                slide,
                pyramid,
                f"{path.name} is not the file that was embedded, so it has no maps. Retrain.",
                **image_fields,
            )
    except (SlideError, OSError) as error:
        return LoadedSlide(slide, error_message=format_error(error))
    outputs, annotations = (
        run_outputs.read_slide_outputs(slide.slide_id),
        read_stored_annotations(project, slide.slide_id),
    )
    return LoadedSlide(
        slide,
        pyramid,
        store.read_failure(slide.slide_id) if store else None,
        outputs,
        TileGrid.from_tiles(outputs.tiles) if outputs.tiles else None,
        boundaries=annotations.get_boundaries() if annotations else {},
        quality=read_quality(project, slide.slide_id),
        map_inputs=None if outputs.scores is None else build_map_inputs(run_outputs, outputs, annotations),
        **image_fields,
    )
