"""Camera control and mouse tools of the napari canvas."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import shapely
from psygnal import Signal

from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.recipes import DEFAULT_TILE_UM
from napari_rankmix.gui.coordinates import from_world, to_world
from napari_rankmix.gui.slide_layers import SlideLayers, is_foreign_layer_selected
from napari_rankmix.workspace.display_text import format_tile_details
from napari_rankmix.workspace.session import Session

MAX_CLICK_DISTANCE_PX = 5
FOREIGN_LAYER_MESSAGE = "The keys and the mouse now work on the selected layer. Click in this panel to review again."
MICRONS_PER_PIXEL_AT_1X = 10
"""A screen pixel shows 0.5 um at 20x."""


class CanvasController:
    """Moves the camera, and turns clicks, brush strokes and lassos into tile selections."""

    moved = Signal()
    hovered = Signal(str)
    stroke_changed = Signal()
    tool_changed = Signal()

    def __init__(self, viewer: Any, session: Session, layers: SlideLayers) -> None:
        self._viewer = viewer
        self._camera = viewer.scene.camera
        self._session = session
        self._layers = layers
        self.tool = "click"
        self.stroke: list[Any] = []
        """The (x, y) points, in level-0 pixels, of the brush or lasso stroke in progress."""
        self._is_fitted_to_slide = False
        self._initial_camera = {name: getattr(self._camera, name) for name in ("center", "zoom", "mouse_pan")}
        session.focus_requested.connect(self.focus_on)
        for signal in (session.slide_changed, session.context_changed, session.reviewer.changed):
            signal.connect(self._clear_hover)
        viewer.mouse_drag_callbacks.append(self._on_mouse_drag)
        viewer.mouse_move_callbacks.append(self._on_mouse_move)
        for event in (self._camera.events.zoom, self._camera.events.center):
            event.connect(self._on_camera_changed)
        viewer.canvas.events.size.connect(self._on_resize)
        viewer.layers.selection.events.changed.connect(self._on_layer_selection)
        self._on_resize()

    def detach(self) -> None:
        """Disconnect from the viewer and restore its camera."""
        self._viewer.mouse_drag_callbacks.remove(self._on_mouse_drag)
        self._viewer.mouse_move_callbacks.remove(self._on_mouse_move)
        for event in (self._camera.events.zoom, self._camera.events.center):
            event.disconnect(self._on_camera_changed)
        self._viewer.canvas.events.size.disconnect(self._on_resize)
        self._viewer.layers.selection.events.changed.disconnect(self._on_layer_selection)
        self._camera.update(self._initial_camera)

    @property
    def magnification(self) -> float | None:
        """The equivalent objective magnification, or None for an uncalibrated slide."""
        return (
            MICRONS_PER_PIXEL_AT_1X * self._camera.zoom
            if self._session.loaded_slide and self._session.loaded_slide.mpp
            else None
        )

    def get_view_bounds(self) -> tuple[float, float, float, float]:
        """Return the visible (left, top, right, bottom) in level-0 pixels."""
        center = from_world(self._camera.center, self._layers.mpp)
        half_size = np.array(self._session.canvas_size) / 2 / self._camera.zoom / self._layers.mpp
        return (*(center - half_size), *(center + half_size))

    def focus_on(self, box: Box | None) -> None:
        """Fit the camera to `box` and its surroundings, or to the whole slide if None."""
        if self._session.loaded_slide:
            center, zoom = self._session.loaded_slide.compute_view(box, self._session.canvas_size)
            self._camera.zoom = zoom / self._layers.mpp
            self.center_on(*center)
            self._is_fitted_to_slide = box is None

    def center_on(self, x: float, y: float) -> None:
        """Centre the camera on (x, y) in level-0 pixels."""
        self._camera.center = (0, *to_world((x, y), self._layers.mpp))

    def zoom_by(self, factor: float) -> None:
        """Multiply the camera's zoom by `factor`."""
        self._camera.zoom *= factor

    def set_magnification(self, magnification: float) -> None:
        """Zoom to an objective magnification. Do nothing on an uncalibrated slide."""
        if self.magnification:
            self._camera.zoom = magnification / MICRONS_PER_PIXEL_AT_1X

    def set_tool(self, tool: str) -> None:
        """Select "click", "brush" or "lasso". Dragging pans only with "click"."""
        self.tool, self._camera.mouse_pan = tool, tool == "click"
        self.tool_changed.emit()

    def _on_layer_selection(self) -> None:
        if is_foreign_layer_selected(self._viewer):
            self._session.message_posted.emit(FOREIGN_LAYER_MESSAGE, False)
        else:
            self.set_tool(self.tool)  # The other layer's mode may have changed whether dragging pans.

    def _on_camera_changed(self) -> None:
        self._is_fitted_to_slide = False
        self._clear_hover()
        self.moved.emit()

    def _clear_hover(self) -> None:
        """Clear the hover text, which may no longer describe the tile under the pointer."""
        self.hovered.emit("")

    def _on_resize(self) -> None:
        height, width = self._viewer.canvas.size
        self._session.canvas_size = max(1, width), max(1, height)
        if self._is_fitted_to_slide:
            self.focus_on(None)

    def _find_box_at(self, x: float, y: float) -> Box | None:
        """Return the tile at level-0 (x, y). A slide that has not been embedded uses the default grid."""
        loaded_slide = self._session.loaded_slide
        if loaded_slide and loaded_slide.outputs.tiles:
            return (
                None
                if (row := loaded_slide.outputs.tiles.find_row_at(x, y)) is None
                else loaded_slide.outputs.tiles.get_box(row)
            )
        if (
            loaded_slide
            and loaded_slide.pyramid
            and loaded_slide.mpp
            and 0 <= x < loaded_slide.pyramid.width
            and 0 <= y < loaded_slide.pyramid.height
        ):
            size = round(DEFAULT_TILE_UM / loaded_slide.mpp)
            return Box(int(x // size * size), int(y // size * size), size)
        return None

    def _on_mouse_move(self, viewer: Any, event: Any) -> None:
        box = self._find_box_at(*from_world(event.position, self._layers.mpp))
        self.hovered.emit(" · ".join(format_tile_details(self._session, box)) if box else "")

    def _on_mouse_drag(self, viewer: Any, event: Any) -> Iterator[None]:
        if is_foreign_layer_selected(self._viewer):
            return
        session, press_position, is_additive = self._session, np.array(event.pos), "Shift" in event.modifiers
        path, loaded_slide, is_click = [from_world(event.position, self._layers.mpp)], session.loaded_slide, True
        yield
        while event.type == "mouse_move":
            is_click &= bool(np.abs(event.pos - press_position).max() < MAX_CLICK_DISTANCE_PX)
            if self.tool != "click":
                path.append(from_world(event.position, self._layers.mpp))
                self.stroke = path
                self.stroke_changed.emit()
            yield
        self.stroke = []
        self.stroke_changed.emit()
        if loaded_slide is session.loaded_slide and (is_click or self.tool != "click"):
            boxes = (
                list(filter(None, [self._find_box_at(*path[0])]))
                if is_click
                else self.find_tiles_under(path, self.tool)
            )
            previous_boxes = [key.box for key in session.selection if key.box] if is_additive else []
            session.select_boxes(list(dict.fromkeys(previous_boxes + boxes)))

    def find_tiles_under(self, stroke: list[Any], tool: str) -> list[Box]:
        """Return the tiles that a brush `stroke` of level-0 (x, y) crosses, or whose centres a lasso contains."""
        tiles = self._session.loaded_slide.outputs.tiles if self._session.loaded_slide else None
        if tiles is None or len(stroke) < 2:
            return []
        path = np.array(stroke)
        candidate_rows = np.flatnonzero(
            ((tiles.xy + tiles.size >= path.min(axis=0)) & (tiles.xy <= path.max(axis=0))).all(axis=1)
        )
        if tool == "lasso" and len(path) > 2:
            is_hit = shapely.contains_xy(
                shapely.make_valid(shapely.Polygon(path)), *(tiles.xy[candidate_rows] + tiles.size / 2).T
            )
        else:
            shapely.prepare(line := shapely.LineString(path))
            is_hit = shapely.intersects(
                line, shapely.box(*tiles.xy[candidate_rows].T, *(tiles.xy[candidate_rows] + tiles.size).T)
            )
        return [Box(x, y, tiles.size) for x, y in tiles.xy[candidate_rows[is_hit]].tolist()]
