"""Widget factories and Qt utilities. Labels and tooltips display user-supplied names as plain text."""

import html
from collections.abc import Callable, Mapping

import numpy as np
from qtpy.QtCore import QEvent, QObject, QSize, Qt, Signal
from qtpy.QtGui import QIcon, QImage, QPixmap
from qtpy.QtWidgets import (
    QBoxLayout,
    QComboBox,
    QFrame,
    QHBoxLayout,
    QLabel,
    QLayout,
    QListView,
    QListWidget,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)

from napari_rankmix.domain.geometry import Pixels
from napari_rankmix.workspace.task_runner import TaskRunner

ERROR_STYLE = "background: #a32020; color: white; padding: 4px"
WARNING_STYLE = "background: #f0c040; color: black; padding: 3px"


def create_label(text: str = "", *, bold: bool = False, wrap: bool = True) -> QLabel:
    """Return a label that never interprets `text` as rich text."""
    label = QLabel()
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setText(text)
    label.setWordWrap(wrap)
    if wrap:
        label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    if bold:
        label.setStyleSheet("font-weight: bold")
    return label


def escape_tooltip(text: str) -> str:
    """Return `text` as escaped HTML, since Qt autodetects rich text in tooltips."""
    return f"<span>{html.escape(text)}</span>"


def create_button(text: str, action: Callable[[], object]) -> QPushButton:
    """Return a button that calls `action` and never takes the keyboard focus."""
    button = QPushButton(text.replace("&", "&&"))
    button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    button.clicked.connect(lambda *_: action())
    return button


class WheelBlocker(QObject):
    """Keeps the mouse wheel from changing the value of `control`, or giving it the focus."""

    def __init__(self, control: QWidget) -> None:
        super().__init__(control)
        if control.focusPolicy() == Qt.FocusPolicy.WheelFocus:
            control.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        control.installEventFilter(self)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        return event.type() == QEvent.Type.Wheel


def create_combo_box(action: Callable[[], object]) -> QComboBox:
    """Return an unfocusable combo box that calls `action` on a user's choice, but not on programmatic changes."""
    combo_box = QComboBox()
    combo_box.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    combo_box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    combo_box.setMinimumContentsLength(5)
    WheelBlocker(combo_box)
    combo_box.activated.connect(lambda *_: action())
    return combo_box


def set_combo_items(combo_box: QComboBox, options: Mapping[str, str | None]) -> None:
    """Set the items to `options`, a mapping of text to item data, keeping the current text if it is still present."""
    if [(combo_box.itemText(i), combo_box.itemData(i)) for i in range(combo_box.count())] != list(options.items()):
        current_text = combo_box.currentText()
        combo_box.clear()
        for title, value in options.items():
            combo_box.addItem(title, value)
        combo_box.setCurrentIndex(max(0, combo_box.findText(current_text)))


def create_row(*children: QWidget | QLayout | None) -> QHBoxLayout:
    """Return a horizontal layout of `children`, where None adds a stretch."""
    return _fill_layout(QHBoxLayout(), children)


def create_column(*children: QWidget | QLayout | None) -> QVBoxLayout:
    """Return a vertical layout of `children`, where None adds a stretch."""
    return _fill_layout(QVBoxLayout(), children)


def create_panel(layout: QLayout) -> QWidget:
    """Return a plain widget with `layout`."""
    panel = QWidget()
    panel.setLayout(layout)
    return panel


def create_scroll_area(content: QWidget) -> QScrollArea:
    """Return an area that scrolls `content` vertically where it does not fit, rather than enlarging the window."""
    scroll_area = QScrollArea(widgetResizable=True, frameShape=QFrame.Shape.NoFrame)
    scroll_area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    scroll_area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    content.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    scroll_area.setWidget(content)
    return scroll_area


def create_pixmap(pixels: np.ndarray) -> QPixmap:
    """Copy (height, width, 3 or 4) uint8 RGB or RGBA `pixels` into a pixmap."""
    height, width, channels = pixels.shape
    image_format = QImage.Format.Format_RGB888 if channels == 3 else QImage.Format.Format_RGBA8888
    return QPixmap.fromImage(QImage(pixels.tobytes(), width, height, width * channels, image_format).copy())


class QtDispatcher(QObject):
    """Dispatches the results of `task_runner` on the UI thread, and closes it when `parent` is destroyed."""

    results_ready = Signal()

    def __init__(self, task_runner: TaskRunner, parent: QObject) -> None:
        super().__init__(parent)
        self._task_runner = task_runner
        self.results_ready.connect(self._dispatch_results, Qt.ConnectionType.QueuedConnection)
        task_runner.notify = self.results_ready.emit
        # Not a lambda: the garbage collector can clear one before it destroys a closed dock's widget, and crash.
        self.destroyed.connect(task_runner.close)

    def _dispatch_results(self) -> None:
        self._task_runner.dispatch_results()


def _fill_layout(layout: QBoxLayout, children: tuple[QWidget | QLayout | None, ...]) -> QBoxLayout:
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for child in children:
        if child is None:
            layout.addStretch()
        else:
            (layout.addLayout if isinstance(child, QLayout) else layout.addWidget)(child)
    return layout


def create_patch_list(side_px: int, caption_px: int) -> QListWidget:
    """Return an icon grid with square icons of `side_px` pixels above captions of `caption_px` pixels."""
    list_widget = QListWidget()
    list_widget.setViewMode(QListView.ViewMode.IconMode)
    list_widget.setMovement(QListView.Movement.Static)
    list_widget.setResizeMode(QListView.ResizeMode.Adjust)
    list_widget.setSelectionRectVisible(False)
    list_widget.setIconSize(QSize(side_px, side_px))
    list_widget.setGridSize(QSize(side_px + 8, side_px + caption_px + 6))
    list_widget.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    return list_widget


def create_icon(pixels: Pixels) -> QIcon:
    """Return an icon of `pixels` without Qt's selection tint, which would alter the stain's color."""
    icon = QIcon(image := create_pixmap(pixels))
    icon.addPixmap(image, QIcon.Mode.Selected)
    return icon
