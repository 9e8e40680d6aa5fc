"""Management of the review's dock widgets and of napari's layer docks."""

from typing import Any

from qtpy.QtCore import QEvent, QObject, Signal
from qtpy.QtWidgets import QDockWidget, QWidget

LAYER_DOCK_NAMES = ("layer list", "layer controls")


class ReopenableDock(QObject):
    """A dock that can be shown again after it was hidden, or closed, which in napari destroys it."""

    visibility_changed = Signal(bool)

    def __init__(self, viewer: Any, content: QWidget, name: str, area: str, parent: QObject) -> None:
        super().__init__(parent)
        self._viewer, self._content, self._name, self._area = viewer, content, name, area
        self.show_dock()
        content.installEventFilter(self)

    def show_dock(self) -> None:
        """Show the content, in a new dock if the last one was closed."""
        if self._content.parent() is None:
            self._viewer.window.add_dock_widget(
                self._content, name=self._name, area=self._area, add_vertical_stretch=False
            )
        self._content.parent().show()

    def remove_dock(self) -> None:
        """Remove the dock and delete its content."""
        self._content.removeEventFilter(self)
        if (dock := self._content.parent()) is not None:
            self._viewer.window.remove_dock_widget(dock)
        self._content.deleteLater()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() in (QEvent.Type.Show, QEvent.Type.Hide) and not event.spontaneous():
            self.visibility_changed.emit(event.type() == QEvent.Type.Show)
        return False


class LayerDockHider(QObject):
    """Hides napari's layer list and controls, to free space for the cohort dock, until `parent` is removed."""

    def __init__(self, main_window: QWidget, parent: QObject) -> None:
        super().__init__(parent)
        self._hidden_docks = [
            dock
            for dock in main_window.findChildren(QDockWidget)
            if dock.objectName() in LAYER_DOCK_NAMES and not dock.isHidden()
        ]
        for dock in self._hidden_docks:
            dock.hide()
        main_window.installEventFilter(self)
        parent.installEventFilter(self)

    def restore_docks(self) -> None:
        """Show the docks that were hidden."""
        while self._hidden_docks:
            self._hidden_docks.pop().show()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        is_dock_closed = event.type() == QEvent.Type.ParentChange and watched.parent() is None
        if is_dock_closed or event.type() == QEvent.Type.Close:  # On Close, napari stores the layout in its settings.
            self.restore_docks()
        return False
