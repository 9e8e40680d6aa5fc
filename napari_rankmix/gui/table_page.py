"""The page of one table in the intake dialog: its path, a preview and the roles of its columns."""

from collections.abc import Callable
from pathlib import Path

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QFileDialog, QGridLayout, QLayout, QLineEdit, QTableWidget, QTableWidgetItem, QWidget

from napari_rankmix.domain.errors import format_error
from napari_rankmix.domain.formatting import format_count
from napari_rankmix.domain.tables import resolve_value
from napari_rankmix.formats.label_table import open_study_table
from napari_rankmix.formats.tables import MissingHeaderError, Table
from napari_rankmix.gui.widgets import (
    create_button,
    create_column,
    create_combo_box,
    create_label,
    create_row,
    set_combo_items,
)
from napari_rankmix.workspace.task_runner import TaskRunner
from napari_rankmix.workspace.window_messages import replace_command_hints

ROLE_TITLES = {
    "id": "Slide",
    "patient": "Patient",
    "label": "Diagnosis",
    "site": "Site",
    "quality": "Quality",
    "mpp": "µm per pixel",
    "split": "Split",
    "fold": "Fold",
}
HEADERLESS_COLUMNS = {"id": "1", "label": "2"}
NO_COLUMN = "0"
PREVIEW_ROW_COUNT = 4


def create_path_row(edit: QLineEdit, choose_path: Callable[[], str]) -> QLayout:
    """Return a row of `edit` and a button that fills it with the result of `choose_path`, unless that is empty."""
    return create_row(edit, create_button("Browse…", lambda: edit.setText(choose_path() or edit.text())))


def get_path(edit: QLineEdit) -> Path | None:
    """Return the path in `edit`, without the quotes that file managers copy with it; None if it is empty."""
    return Path(text).expanduser() if (text := edit.text().strip().strip('"')) else None


class TablePage(QWidget):
    """Reads the table at the entered path on `task_runner`, and lets the user correct the detected column roles."""

    changed = Signal()

    def __init__(self, task_runner: TaskRunner) -> None:
        super().__init__()
        self._task_runner, self._channel = task_runner, f"table {id(self)}"
        self._table: Table | None = None
        self.path_edit = QLineEdit(placeholderText="A table of slides or of patients: CSV, TSV or XLSX")
        self.path_edit.textChanged.connect(self._load_table)
        self.summary_label = create_label()
        self.preview_table = QTableWidget()
        self.preview_table.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.preview_table.verticalHeader().hide()
        self.preview_table.verticalHeader().setDefaultSectionSize(22)
        self.column_selectors = {role: create_combo_box(self._on_roles_changed) for role in ROLE_TITLES}
        role_grid = QGridLayout()
        for index, (role, title) in enumerate(ROLE_TITLES.items()):
            role_grid.addLayout(create_column(create_label(title), self.column_selectors[role]), index // 4, index % 4)
        path_row = create_path_row(self.path_edit, lambda: QFileDialog.getOpenFileName(self)[0])
        self.setLayout(create_column(path_row, self.preview_table, self.summary_label, role_grid))
        self.layout().setContentsMargins(6, 6, 6, 6)
        self.preview_table.setFixedHeight(22 * PREVIEW_ROW_COUNT + 48)
        self._set_table(None)

    def get_column_overrides(self, is_one_per_slide: bool = False) -> dict[str, str]:
        """Return the 1-based column number, or `NO_COLUMN`, of each role that the table's header does not give.

        A role that was not detected is omitted, since `NO_COLUMN` for "patient" states that each slide is its own
        patient. `is_one_per_slide` states that, unless the table has separate columns of slides and patients.
        """
        if self._table is None:
            return {}
        detected_columns = self._table.columns if self._table.header else {}
        slide_column, patient_column = (self.column_selectors[role].currentData() for role in ("id", "patient"))
        has_patients = patient_column not in (NO_COLUMN, slide_column)
        return {
            role: selector.currentData()
            for role, selector in self.column_selectors.items()
            if selector.currentData() != str(detected_columns.get(role, -1) + 1)
        } | ({"patient": NO_COLUMN} if is_one_per_slide and not has_patients else {})

    def list_labels(self) -> set[str]:
        """Return the class names in the column that has the role "label"."""
        index = int(self.column_selectors["label"].currentData() or NO_COLUMN) - 1
        values = {cells[index] for _, cells in self._table.rows if 0 <= index < len(cells)} if self._table else set()
        return set(map(resolve_value, values)) - {""}

    def _load_table(self) -> None:
        self._task_runner.invalidate(self._channel)
        self._set_table(None)
        if (path := get_path(self.path_edit)) and path.is_file():
            self._task_runner.submit(
                self._channel, lambda: _read_table(path), self._set_table, on_error=self._show_error
            )

    def _show_error(self, error: Exception) -> None:
        self.summary_label.setText(replace_command_hints(format_error(error)))

    def _set_table(self, table: Table | None) -> None:
        self._table, rows = table, [cells for _, cells in table.rows[:PREVIEW_ROW_COUNT]] if table else []
        header = (table.header if table else None) or [
            f"Column {index + 1}" for index in range(max(map(len, rows), default=0))
        ]
        self.preview_table.clear()
        self.preview_table.setRowCount(len(rows))
        self.preview_table.setColumnCount(len(header))
        self.preview_table.setHorizontalHeaderLabels(header)
        for row_index, cells in enumerate(rows):
            for index, cell in enumerate(cells):
                self.preview_table.setItem(row_index, index, QTableWidgetItem(cell))
        self.preview_table.resizeColumnsToContents()
        options = {"none": NO_COLUMN} | {f"{index}: {name}": str(index) for index, name in enumerate(header, 1)}
        for role, selector in self.column_selectors.items():
            set_combo_items(selector, options)
            selector.setCurrentIndex(max(0, selector.findData(str(table.columns.get(role, -1) + 1))) if table else 0)
            selector.setEnabled(table is not None)
        self._on_roles_changed()

    def _on_roles_changed(self) -> None:
        row_kind = "patients" if self.column_selectors["id"].currentData() == NO_COLUMN else "slides"
        self.summary_label.setText(
            f"A table of {row_kind}, with {format_count(len(self._table.rows), 'row')}. Check the columns below. "
            "Every other column is kept, and can be a target."
            if self._table
            else ""
        )
        self.changed.emit()


def _read_table(path: Path) -> Table:
    try:
        return open_study_table(path, {})
    except MissingHeaderError:
        return open_study_table(path, HEADERLESS_COLUMNS)
