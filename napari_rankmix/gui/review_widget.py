"""The plugin's dock widget: a start page, which a `ProjectView` replaces once a project is open."""

from pathlib import Path

import napari
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QFileDialog, QMainWindow, QWidget

from napari_rankmix.gui.new_project_dialog import NewProjectDialog
from napari_rankmix.gui.project_view import ProjectView
from napari_rankmix.gui.table_page import get_path
from napari_rankmix.gui.widgets import QtDispatcher, create_button, create_column, create_label, create_panel
from napari_rankmix.workspace.session import Session
from napari_rankmix.workspace.targets import open_initial_target
from napari_rankmix.workspace.task_runner import TaskRunner
from napari_rankmix.workspace.window_messages import replace_command_hints


class ReviewWidget(QWidget):
    """Creates, opens and closes projects in `napari_viewer`, one at a time."""

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__()
        self._viewer = napari_viewer
        self.project_view: ProjectView | None = None
        self.task_runner = TaskRunner()
        self._dispatcher = QtDispatcher(self.task_runner, self)
        self.message_label = create_label(
            "Review slides with a model's heatmaps, and retrain it on your answers. A research tool, not for diagnosis."
        )
        self.task_runner.failed.connect(self._show_message)
        self._start_page = create_panel(
            create_column(
                self.message_label,
                create_button("New project…", self.show_new_project_dialog),
                create_button("Open a project…", self._choose_project),
                None,
            )
        )
        self.setLayout(create_column(self._start_page))
        self.layout().setContentsMargins(2, 0, 6, 4)
        self.setMinimumWidth(360)

    def open_project(
        self, directory: str | Path, reviewer: str | None = None, blinded: bool = False, target: str | None = None
    ) -> None:
        """Load the project in `directory` in the background, then display it.

        `reviewer` and `target` default to those last used.
        """
        self._show_message("Opening the project…")
        self.task_runner.submit(
            "open", lambda: Session(open_initial_target(directory, target), reviewer, blinded), self._on_session_loaded
        )

    def show_new_project_dialog(self) -> NewProjectDialog:
        """Open and return a `NewProjectDialog`. Accepting it opens the new project."""
        dialog = NewProjectDialog(self)
        dialog.accepted.connect(lambda: self.open_project(get_path(dialog.project_directory_edit) or ""))
        dialog.open()
        return dialog

    def close_project(self) -> None:
        """Close the open project, if any, and show the start page."""
        project_view, self.project_view = self.project_view, None
        if project_view:
            project_view.close_project()
            project_view.hide()
            project_view.deleteLater()
        self._start_page.show()

    def event(self, event: QEvent) -> bool:
        # napari closes a dock by reparenting its widget, which would leave the shortcuts and layers installed.
        if event.type() == QEvent.Type.ParentChange and self.parent() is None:
            self.close_project()
        return super().event(event)

    def _show_message(self, text: str) -> None:
        self.message_label.setText(replace_command_hints(text))

    def _choose_project(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "A RankMix project"):
            self.open_project(directory)

    def _on_session_loaded(self, session: Session) -> None:
        if self.parent() is None:  # The dock was closed while the project was opening.
            return
        self.close_project()
        self._start_page.hide()
        self.project_view = ProjectView(self._viewer, session, self._find_main_window())
        self.layout().addWidget(self.project_view, 1)
        self.project_view.start_review()
        session.replaced.connect(self._on_session_replaced)

    def _on_session_replaced(self, session: Session) -> None:
        assert self.project_view is not None
        main_window, view_state = self._find_main_window(), self.project_view.save_state()
        main_window.setUpdatesEnabled(False)
        try:
            self._on_session_loaded(session)
            self.project_view.restore_state(view_state)
        finally:
            main_window.setUpdatesEnabled(True)

    def _find_main_window(self) -> QMainWindow:
        """Return napari's window, which `window()` is not while this widget's dock is floating."""
        widget = self.parentWidget()
        while not isinstance(widget, QMainWindow):
            widget = widget.parentWidget()
        return widget
