"""The dialog that creates a project from a slide directory and tables, or adds those to an open project."""

from functools import partial
from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDialog, QFileDialog, QFormLayout, QLineEdit, QPlainTextEdit, QTabWidget, QWidget

from napari_rankmix.domain.errors import format_error
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.tables import AmbiguousPatientsError
from napari_rankmix.gui.table_page import TablePage, create_path_row, get_path
from napari_rankmix.gui.widgets import (
    QtDispatcher,
    create_button,
    create_column,
    create_combo_box,
    create_label,
    create_panel,
    create_row,
    set_combo_items,
)
from napari_rankmix.pipeline.ingest.initialization import initialize_project
from napari_rankmix.pipeline.ingest.validation import Intake
from napari_rankmix.workspace.display_text import format_intake
from napari_rankmix.workspace.task_runner import TaskRunner
from napari_rankmix.workspace.window_messages import replace_command_hints

MAX_LISTED_CLASSES = 64
MAX_REPORT_ITEMS = 50


class NewProjectDialog(QDialog):
    """Collects the paths and column roles, writes the project, and displays its intake report.

    With `existing_directory`, it adds to that project, and the report lists what changed.
    """

    def __init__(self, parent: QWidget, existing_directory: Path | None = None) -> None:
        super().__init__(parent, windowTitle="Add a table or slides" if existing_directory else "New project")
        self._is_existing = existing_directory is not None
        self.task_runner = TaskRunner()
        self._dispatcher = QtDispatcher(self.task_runner, self)
        self._ambiguous_pattern = ""
        self.slide_directory_edit = QLineEdit(placeholderText="Only to add new slides" * self._is_existing)
        self.project_directory_edit = QLineEdit(str(existing_directory or ""))
        path_form, choose_directory = QFormLayout(), partial(QFileDialog.getExistingDirectory, self)
        path_form.addRow("Slide folder", create_path_row(self.slide_directory_edit, choose_directory))
        if not self._is_existing:
            path_form.addRow("Project folder", create_path_row(self.project_directory_edit, choose_directory))
            self.slide_directory_edit.textChanged.connect(self._suggest_project_directory)
        self.table_pages: list[TablePage] = []
        self._table_tabs = QTabWidget()
        self.add_table_button = create_button("Add another table", self._add_table_page)
        self._table_tabs.setCornerWidget(self.add_table_button)
        self.negative_selector = create_combo_box(lambda: None)
        self.negative_selector.setMinimumContentsLength(16)
        self.report_edit = QPlainTextEdit(
            readOnly=True,
            placeholderText="Where tables differ, the later one holds. What changed will be listed here."
            if self._is_existing
            else "Tables are optional: you can also define classes and label the slides in the window.",
        )
        self.stem_button = create_button(
            "Yes, that is the patient", lambda: self._write_project(self._ambiguous_pattern)
        )
        self.no_stem_button = create_button(
            "No, each slide is another patient", partial(self._write_project, is_one_per_slide=True)
        )
        self._ambiguity_panel = create_panel(create_row(self.stem_button, self.no_stem_button, None))
        self._ambiguity_panel.hide()
        self.create_button = create_button(
            "Add to the project" if self._is_existing else "Make the project", self._write_project
        )
        self.cancel_button = create_button("Cancel", self.reject)
        self.open_button = create_button("Done" if self._is_existing else "Open it", self.accept)
        self.open_button.setEnabled(False)
        self.setLayout(
            create_column(
                path_form,
                self._table_tabs,
                create_row(create_label("Negative class of the diagnosis", wrap=False), self.negative_selector, None),
                self.report_edit,
                self._ambiguity_panel,
                create_row(None, self.cancel_button, self.create_button, self.open_button),
            )
        )
        self.layout().setContentsMargins(12, 12, 12, 12)
        self.layout().setStretchFactor(self.report_edit, 1)
        self._add_table_page()
        self.resize(760, 640)
        (self.table_pages[0].path_edit if self._is_existing else self.slide_directory_edit).setFocus()

    def reject(self) -> None:
        """Close, unless a write is pending: it can no longer be cancelled."""
        if self.isEnabled():
            super().reject()

    def _add_table_page(self) -> None:
        page = TablePage(self.task_runner)
        page.changed.connect(self._on_tables_changed)
        self.table_pages.append(page)
        self._table_tabs.setCurrentIndex(self._table_tabs.addTab(page, ""))
        page.path_edit.setFocus()
        self._on_tables_changed()

    def _suggest_project_directory(self) -> None:
        if (slide_directory := get_path(self.slide_directory_edit)) and not self.project_directory_edit.isModified():
            self.project_directory_edit.setText(str(slide_directory.parent / "rankmix-project"))

    def _on_tables_changed(self) -> None:
        for index, page in enumerate(self.table_pages):
            title = path.name if (path := get_path(page.path_edit)) else f"Table {index + 1}"
            title = self.fontMetrics().elidedText(title, Qt.TextElideMode.ElideMiddle, 160)
            self._table_tabs.setTabText(index, title.replace("&", "&&"))
        labels = sorted({label for page in self.table_pages for label in page.list_labels()})[:MAX_LISTED_CLASSES]
        default_title = "As it is" if self._is_existing else "Recognise it"
        set_combo_items(
            self.negative_selector,
            {default_title: None, "None: subtyping": "none"} | {label: label for label in labels},
        )
        self._ambiguity_panel.hide()

    def _write_project(self, patient_pattern: str | None = None, is_one_per_slide: bool = False) -> None:
        """Run the intake. The parameters are the user's answer to an `AmbiguousPatientsError`."""
        if (project_directory := get_path(self.project_directory_edit)) is None:
            self.report_edit.setPlainText("Choose a slide folder and a project folder.")
            return
        tables = [(path, page) for page in self.table_pages if (path := get_path(page.path_edit))]
        write_project = partial(
            initialize_project,
            project_directory,
            [path for path, _ in tables],
            get_path(self.slide_directory_edit),
            negative=self.negative_selector.currentData(),
            columns=[page.get_column_overrides(is_one_per_slide) for _, page in tables],
            patient_pattern=patient_pattern,
        )
        self.report_edit.setPlainText("Reading the tables and the slides' headers…")
        self._ambiguity_panel.hide()
        self.setEnabled(False)
        self.task_runner.queue_write(write_project, self._on_project_written, self._on_write_failed)

    def _on_project_written(self, intake: Intake) -> None:
        self.setEnabled(True)
        self.report_edit.setPlainText(format_intake(intake, MAX_REPORT_ITEMS))
        self.open_button.setEnabled(True)
        self.cancel_button.hide()

    def _on_write_failed(self, error: Exception) -> None:
        self.setEnabled(True)
        if isinstance(error, AmbiguousPatientsError):
            self._ambiguous_pattern = error.pattern
            self._ambiguity_panel.show()
            self.report_edit.setPlainText(
                f"No table names the patient of {format_truncated_list(error.slide_names, 3)}. "
                f"Is {error.stem} their patient?"
            )
        else:
            self.report_edit.setPlainText(replace_command_hints(format_error(error)))
