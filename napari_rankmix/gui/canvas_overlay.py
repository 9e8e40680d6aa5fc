"""Vector graphics over the slide: annotations, reviewed tiles, the selection and the current stroke.

They are painted on a transparent widget over the canvas, because updating a napari line layer takes tens of
milliseconds.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import shapely
from qtpy.QtCore import QPointF, QRectF, Qt, Signal
from qtpy.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

from napari_rankmix.domain.colormaps import get_label_color
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.gui.canvas_controller import CanvasController
from napari_rankmix.gui.widgets import create_column
from napari_rankmix.workspace.session import Session
from napari_rankmix.workspace.targets import list_tile_classes

LINE_WIDTH_PX = 3
MAX_SQUARE_COUNT = 4000
"""Per color. More are visible only when each is a few pixels wide."""


class CanvasOverlay(QWidget):
    """A mouse-transparent widget that covers `canvas` and paints in level-0 coordinates."""

    painted = Signal()

    def __init__(self, canvas: QWidget, session: Session, canvas_controller: CanvasController) -> None:
        super().__init__(canvas)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        if canvas.layout() is None:
            canvas.setLayout(create_column())
        canvas.layout().addWidget(self)
        self._session, self._canvas_controller = session, canvas_controller
        self._boxes_by_label: dict[str | None, np.ndarray] | None = None
        for signal in (session.slide_changed, session.context_changed, session.reviewer.changed):
            signal.connect(self._invalidate_boxes)
        for signal in (session.selection_changed, canvas_controller.moved, canvas_controller.stroke_changed):
            signal.connect(self._redraw)

    def paintEvent(self, event: QPaintEvent) -> None:
        session, loaded_slide = self._session, self._session.loaded_slide
        self.painted.emit()
        if loaded_slide is None or loaded_slide.pyramid is None or loaded_slide.is_unrecorded_rescan:
            return
        view_bounds = self._canvas_controller.get_view_bounds()
        names = list_tile_classes(session.project)
        painter = QPainter(self)
        scale = self.width() / (view_bounds[2] - view_bounds[0])
        painter.scale(scale, scale)
        painter.translate(-view_bounds[0], -view_bounds[1])
        for label, boundary in loaded_slide.boundaries.items():
            lines = shapely.clip_by_rect(boundary, *view_bounds).simplify(0.5 / scale, preserve_topology=False)
            _draw_paths(painter, [line.coords for line in shapely.get_parts(lines)], get_label_color(label, names))
        if self._boxes_by_label is None:
            self._boxes_by_label = _group_boxes_by_label(
                session.view.review_index.get_tile_labels(loaded_slide.slide.slide_id)
            )
        for tile_label, boxes in self._boxes_by_label.items():
            _draw_squares(painter, boxes, view_bounds, 0.04, get_label_color(tile_label or "", names))
        selected_boxes = [
            key.box for key in session.selection if key.box and key.slide_id == loaded_slide.slide.slide_id
        ]
        _draw_squares(painter, np.array(selected_boxes).reshape(-1, 3), view_bounds, 0, "black")
        _draw_paths(painter, [self._canvas_controller.stroke], "black")
        painter.end()

    def _invalidate_boxes(self) -> None:
        self._boxes_by_label = None
        self.update()

    def _redraw(self) -> None:
        self.update()


def _group_boxes_by_label(labels: dict[Box, str | None]) -> dict[str | None, np.ndarray]:
    coordinates: dict[str | None, list[int]] = defaultdict(list)
    for box, label in labels.items():
        coordinates[label] += box
    return {label: np.array(values).reshape(-1, 3) for label, values in coordinates.items()}


def _set_pen(painter: QPainter, color: str, width_px: float) -> None:
    pen = QPen(QColor(color), width_px)
    pen.setCosmetic(True)
    painter.setPen(pen)


def _draw_paths(painter: QPainter, paths: Sequence[Sequence[Sequence[float]]], color: str) -> None:
    _set_pen(painter, color, LINE_WIDTH_PX - 1)
    for path in paths:
        painter.drawPolyline(QPolygonF([QPointF(*point) for point in path]))


def _draw_squares(painter: QPainter, boxes: np.ndarray, view_bounds: Sequence[float], inset: float, color: str) -> None:
    """Draw the visible rows of (n, 3) `boxes` of (x, y, size), each inset by the fraction `inset` of its size."""
    visible_boxes = boxes[
        ((boxes[:, :2] + boxes[:, 2:] > view_bounds[:2]) & (boxes[:, :2] < view_bounds[2:])).all(axis=1)
    ]
    if len(visible_boxes):
        _set_pen(
            painter, color, LINE_WIDTH_PX if visible_boxes[0, 2] * painter.transform().m11() > 8 * LINE_WIDTH_PX else 1
        )
        for x, y, size in visible_boxes[select_evenly_spaced(len(visible_boxes), MAX_SQUARE_COUNT)].tolist():
            painter.drawRect(QRectF(x + inset * size, y + inset * size, *[(1 - 2 * inset) * size] * 2))
