"""The base class of the dialogs that write one change to the open project."""

from collections.abc import Callable

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QLayout, QWidget

from napari_rankmix.domain.errors import format_error
from napari_rankmix.gui.widgets import ERROR_STYLE, create_button, create_column, create_label, create_row
from napari_rankmix.project.project import Project
from napari_rankmix.workspace.session import Session
from napari_rankmix.workspace.window_messages import replace_command_hints

DIALOG_WIDTH_PX = 460


class ChangeDialog(QDialog):
    """A modal dialog that closes once its change is written, and stays open with the error message otherwise."""

    def __init__(self, session: Session, parent: QWidget, title: str, confirm_text: str) -> None:
        super().__init__(parent, windowTitle=title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._session = session
        self.error_label = create_label()
        self.error_label.setStyleSheet(ERROR_STYLE)
        self.error_label.hide()
        self.confirm_button = create_button(confirm_text, self.confirm_change)
        self.cancel_button = create_button("Cancel", self.reject)
        for button in (self.confirm_button, self.cancel_button):
            button.setAutoDefault(False)

    def confirm_change(self) -> None:
        """Validate the fields, and call `write_change` or `show_error`."""
        raise NotImplementedError

    def set_content(self, *children: QWidget | QLayout) -> None:
        """Lay out `children` above the error message and the buttons."""
        self.setLayout(
            create_column(*children, self.error_label, create_row(None, self.cancel_button, self.confirm_button))
        )
        self.layout().setContentsMargins(12, 12, 12, 12)
        self.layout().setSpacing(8)
        self.setMinimumWidth(DIALOG_WIDTH_PX)
        self.fit_height()

    def fit_height(self) -> None:
        """Resize to the content's height at the current width. Qt's size hint assumes narrower wrapped labels."""
        width = max(DIALOG_WIDTH_PX, self.width() if self.isVisible() else 0)
        self.layout().activate()
        self.resize(width, self.heightForWidth(width))

    def show_error(self, message: str) -> None:
        """Display `message` above the buttons."""
        self.error_label.setText(replace_command_hints(message))
        self.error_label.show()
        self.fit_height()

    def write_change[ResultT](
        self, change: Callable[[Project], ResultT], on_written: Callable[[ResultT], object]
    ) -> None:
        """Queue `change` on the project as it is on disk. On success, close and pass its result to `on_written`."""
        session = self._session

        def on_result(result: ResultT) -> None:
            self.accept()
            on_written(result)

        def on_error(error: Exception) -> None:
            self.setEnabled(True)
            self.show_error(format_error(error))

        self.setEnabled(False)
        session.task_runner.queue_write(lambda: change(session.open_project()), on_result, on_error)

    def reject(self) -> None:
        """Close, unless a write is pending: it can no longer be cancelled."""
        if self.isEnabled():
            super().reject()
