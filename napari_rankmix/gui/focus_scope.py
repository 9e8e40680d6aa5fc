"""The keyboard focus scope of the review shortcuts: the canvas and the review panels."""

from typing import Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QAbstractSpinBox, QApplication, QComboBox, QLineEdit, QListView, QPlainTextEdit, QWidget

from napari_rankmix.gui.slide_layers import is_foreign_layer_selected

KEY_CONSUMING_WIDGETS = (QLineEdit, QAbstractSpinBox, QPlainTextEdit, QComboBox, QListView)
"""Controls in the panels that use keys themselves while they have the focus."""


class FocusScope:
    """The canvas and the panels of one open project. `panels[0]` shows the question and the result of each answer."""

    def __init__(self, viewer: Any, canvas: QWidget, panels: list[QWidget]) -> None:
        self._viewer, self._canvas, self.panels = viewer, canvas, panels

    def has_focus(self, receiver: QWidget) -> bool:
        """Return whether a key event that is delivered to `receiver` is for the review shortcuts."""
        if QApplication.activePopupWidget() or QApplication.activeModalWidget() or not self.panels[0].isVisible():
            return False
        if is_foreign_layer_selected(self._viewer):
            return False
        return all(map(self._contains_widget, (receiver, receiver.window().focusWidget() or receiver)))

    def take_focus(self) -> None:
        """Move the keyboard focus to the canvas, deselecting any foreign layer."""
        if is_foreign_layer_selected(self._viewer):
            self._viewer.layers.selection.clear()
        self._canvas.setFocus()

    def handle_mouse_press(self, receiver: QWidget) -> None:
        """Take the focus on a click in a panel, whose buttons and lists do not accept it themselves."""
        if any(panel.isAncestorOf(receiver) for panel in self.panels) and not _accepts_keys(receiver):
            self.take_focus()

    def _contains_widget(self, widget: QWidget) -> bool:
        if widget.isAncestorOf(self._canvas):  # Qt counts a widget as its own ancestor.
            return True
        return not _accepts_keys(widget) and any(
            panel.isAncestorOf(widget) or panel.parent() is widget for panel in self.panels
        )


def _accepts_keys(widget: QWidget) -> bool:
    """Return whether `widget` is, or is part of, a focusable control that uses keys."""
    while not widget.isWindow():
        if isinstance(widget, KEY_CONSUMING_WIDGETS) and widget.focusPolicy() != Qt.FocusPolicy.NoFocus:
            return True
        widget = widget.parentWidget()
    return False
