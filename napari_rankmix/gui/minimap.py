"""The minimap: a slide thumbnail with the viewport and the visited areas."""

from collections import defaultdict

import numpy as np
from qtpy.QtCore import QRectF
from qtpy.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QPixmap
from qtpy.QtWidgets import QWidget

from napari_rankmix.gui.canvas_controller import CanvasController
from napari_rankmix.gui.slide_layers import SlideLayers
from napari_rankmix.gui.widgets import create_pixmap
from napari_rankmix.workspace.session import Session

VISITED_GRID_SIZE = 128
MIN_VISITED_MAGNIFICATION = 5


class Minimap(QWidget):
    """The whole slide with its map. Unvisited areas are dimmed, and a click centres the camera."""

    def __init__(self, session: Session, canvas_controller: CanvasController, layers: SlideLayers) -> None:
        super().__init__()
        self._session, self._canvas_controller, self._layers = session, canvas_controller, layers
        self._thumbnail = QPixmap()
        self.visited_masks: dict[str, np.ndarray] = defaultdict(
            lambda: np.zeros((VISITED_GRID_SIZE, VISITED_GRID_SIZE), bool)
        )
        self.setFixedHeight(200)
        self.setToolTip(f"Dimmed areas have not been seen at {MIN_VISITED_MAGNIFICATION}x or more. Click to go there.")
        session.slide_changed.connect(self._on_slide_changed)
        canvas_controller.moved.connect(self._redraw)
        layers.drawn.connect(self._redraw)

    def paintEvent(self, event: QPaintEvent) -> None:
        loaded_slide = self._session.loaded_slide
        if loaded_slide is None or loaded_slide.pyramid is None:
            return
        # Update the mask at paint time, so that intermediate camera states between two frames are not counted.
        view_bounds, size = (
            self._canvas_controller.get_view_bounds(),
            (loaded_slide.pyramid.width, loaded_slide.pyramid.height),
        )
        visited_mask = self.visited_masks[loaded_slide.slide.slide_id]
        if (self._canvas_controller.magnification or 0) >= MIN_VISITED_MAGNIFICATION:
            left, top, right, bottom = np.round(np.divide(view_bounds, size * 2).clip(0, 1) * VISITED_GRID_SIZE).astype(
                int
            )
            visited_mask[top : max(bottom, top + 1), left : max(right, left + 1)] = True
        slide_rect, painter = self._to_widget_rect(0, 0, *size), QPainter(self)
        painter.setClipRect(slide_rect)
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        _draw_pixmap(painter, slide_rect, self._thumbnail)
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform, False)
        if (image := self._layers.overlay_image) and self._layers.is_map_displayed:
            left, right, bottom, top = image.grid.extent
            painter.setOpacity(0.7)
            _draw_pixmap(painter, self._to_widget_rect(left, top, right, bottom), create_pixmap(image.pixels))
        painter.setOpacity(0.25)
        _draw_pixmap(
            painter, slide_rect, create_pixmap(np.multiply.outer(~visited_mask, np.array([0, 0, 0, 255], np.uint8)))
        )
        painter.setOpacity(1)
        painter.setPen(QPen(QColor("#d00000"), 2))
        painter.drawRect(self._to_widget_rect(*view_bounds))
        painter.end()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if self._session.loaded_slide and self._session.loaded_slide.pyramid:
            pixel_rect = self._to_widget_rect(0, 0, 1, 1)
            self._canvas_controller.center_on(
                (event.pos().x() - pixel_rect.x()) / pixel_rect.width(),
                (event.pos().y() - pixel_rect.y()) / pixel_rect.width(),
            )

    mouseMoveEvent = mousePressEvent

    def _on_slide_changed(self) -> None:
        if self._session.loaded_slide and self._session.loaded_slide.thumbnail is not None:
            self._thumbnail = create_pixmap(self._session.loaded_slide.thumbnail)

    def _redraw(self) -> None:
        self.update()

    def _to_widget_rect(self, left: float, top: float, right: float, bottom: float) -> QRectF:
        """Convert bounds in level-0 pixels to widget coordinates."""
        assert self._session.loaded_slide and self._session.loaded_slide.pyramid
        width, height = self._session.loaded_slide.pyramid.width, self._session.loaded_slide.pyramid.height
        scale = min(self.width() / width, self.height() / height)
        x, y = (self.width() - scale * width) / 2, (self.height() - scale * height) / 2
        return QRectF(x + scale * left, y + scale * top, scale * (right - left), scale * (bottom - top))


def _draw_pixmap(painter: QPainter, target: QRectF, image: QPixmap) -> None:
    painter.drawPixmap(target, image, QRectF(image.rect()))
