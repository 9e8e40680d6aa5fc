"""A minimal QPainter line chart. matplotlib would take a second to import and draw."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF
from qtpy.QtWidgets import QWidget


class ChartSeries(NamedTuple):
    """A named line of (x, y) `points`."""

    name: str
    color: str
    points: Sequence[tuple[float, float]]


class LineChart(QWidget):
    """A chart of `height` pixels, whose y labels use the format specification `y_format`."""

    def __init__(self, height: int, x_label: str, y_format: str) -> None:
        super().__init__()
        self._x_label, self._y_format = x_label, y_format
        self._series_list: list[ChartSeries] = []
        self._marker_x: float | None = None
        self.setFixedHeight(height)

    def plot_series(self, series_list: Sequence[ChartSeries], marker_x: float | None = None) -> None:
        """Replace the lines, with a dashed vertical line at `marker_x`. Hide the chart if there are no points."""
        self._series_list, self._marker_x = [series for series in series_list if series.points], marker_x
        self.setVisible(bool(self._series_list))
        self.update()

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self._series_list:
            return
        all_points = np.concatenate([series.points for series in self._series_list])
        minimum, span = all_points.min(axis=0), np.ptp(all_points, axis=0).clip(1e-9)
        plot_rect = QRectF(40, 24, self.width() - 48, self.height() - 44)
        text_color = self.palette().windowText().color()
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)

        def to_widget_point(x: float, y: float) -> QPointF:
            return QPointF(
                plot_rect.left() + plot_rect.width() * (x - minimum[0]) / span[0],
                plot_rect.bottom() - plot_rect.height() * (y - minimum[1]) / span[1],
            )

        painter.setPen(text_color)
        for value, y in ((minimum[1] + span[1], plot_rect.top()), (minimum[1], plot_rect.bottom())):
            painter.drawText(QRectF(0, y - 8, 36, 16), Qt.AlignmentFlag.AlignRight, format(value, self._y_format))
        x_axis_rect = QRectF(plot_rect.left(), plot_rect.bottom() + 3, plot_rect.width(), 16)
        for text, alignment in (
            (f"{minimum[0]:g}", "Left"),
            (self._x_label, "HCenter"),
            (f"{all_points[:, 0].max():g}", "Right"),
        ):
            painter.drawText(x_axis_rect, getattr(Qt.AlignmentFlag, f"Align{alignment}"), text)
        if self._marker_x is not None:
            painter.setPen(QPen(text_color, 1, Qt.PenStyle.DashLine))
            painter.drawLine(
                to_widget_point(self._marker_x, minimum[1]), to_widget_point(self._marker_x, minimum[1] + span[1])
            )
        legend_x = 0
        for series in self._series_list:
            painter.setPen(QPen(QColor(series.color), 2))
            painter.drawPolyline(QPolygonF([to_widget_point(*point) for point in series.points]))
            painter.drawText(legend_x, 13, series.name)
            legend_x += painter.fontMetrics().horizontalAdvance(series.name) + 10
        painter.end()
