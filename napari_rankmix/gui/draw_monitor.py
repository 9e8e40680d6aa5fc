"""Detection of when the current item has been drawn and may be answered."""

from qtpy.QtCore import QObject, QTimer
from qtpy.QtWidgets import QWidget

from napari_rankmix.gui.canvas_overlay import CanvasOverlay
from napari_rankmix.gui.slide_layers import SlideLayers
from napari_rankmix.workspace.session import Session

INPUT_FLUSH_MS = 10
"""The delay after a frame within which Qt delivers the keys that were pressed while it was being rendered."""


class DrawMonitor(QObject):
    """Calls `Session.mark_drawn` after the second frame of an item.

    napari reads the pixels for a new camera position only after it has drawn a frame there, so the first frame can be
    blank.
    """

    def __init__(self, canvas: QWidget, canvas_overlay: CanvasOverlay, layers: SlideLayers, session: Session) -> None:
        super().__init__(canvas_overlay)
        self._canvas, self._canvas_overlay, self._layers, self._session = canvas, canvas_overlay, layers, session
        self._painted_revision = self._complete_revision = -1
        self._repaint_timer = QTimer(self, singleShot=True, interval=0)
        self._repaint_timer.timeout.connect(self._request_frame)
        self._flush_timer = QTimer(self, singleShot=True, interval=INPUT_FLUSH_MS)
        self._flush_timer.timeout.connect(self._report_drawn)
        canvas_overlay.painted.connect(self._count_frame)
        layers.drawn.connect(self._schedule_frame)

    def _schedule_frame(self) -> None:
        if not self._session.is_drawn:
            self._repaint_timer.start()

    def _request_frame(self) -> None:
        self._canvas.update()
        self._canvas_overlay.update()

    def _count_frame(self) -> None:
        revision = self._session.display_revision
        if revision == self._complete_revision or not self._layers.is_slide_displayed:
            return
        # With napari's asynchronous slicing, the layer is not loaded until its pixels have been read.
        if revision == self._painted_revision and self._layers.slide_layer.loaded:
            self._complete_revision = revision
            self._flush_timer.start()
        else:
            self._painted_revision = revision
            self._repaint_timer.start()

    def _report_drawn(self) -> None:
        self._session.mark_drawn(self._complete_revision)
