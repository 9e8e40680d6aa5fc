"""The dialog that defines a target: its column or its classes, the negative class, and tile-only classes."""

import csv
from collections import Counter
from collections.abc import Iterable
from functools import partial

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QFormLayout, QHeaderView, QLineEdit, QTableWidget, QTableWidgetItem, QWidget
from superqt.utils import signals_blocked

from napari_rankmix.domain.cohort import normalize_name
from napari_rankmix.domain.cohort_changes import TargetSettings
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.identifiers import find_negative_class
from napari_rankmix.domain.tables import get_column_key, resolve_value
from napari_rankmix.domain.targets import Target
from napari_rankmix.gui.change_dialog import ChangeDialog
from napari_rankmix.gui.widgets import create_column, create_combo_box, create_label, create_panel, set_combo_items
from napari_rankmix.pipeline.ingest.targets import set_target
from napari_rankmix.project.project import Project
from napari_rankmix.workspace.session import Session
from napari_rankmix.workspace.targets import MAX_COLUMN_VALUES, count_column_values

VALUES_CHANNEL = "column values"
NO_NEGATIVE = "none"
VALUE_COLUMNS = ("In the table", "Slides", "Class")
VALUE_TABLE_HEIGHT_PX = 150
CLASS_COLUMN = VALUE_COLUMNS.index("Class")


class TargetDialog(ChangeDialog):
    """Edits `target`, or defines a new one if it is None, and then switches the session to it."""

    def __init__(self, session: Session, target: Target | None, parent: QWidget) -> None:
        super().__init__(session, parent, "Classes" if target else "New target", "Save")
        self._target = target
        self._is_negative_chosen = bool(target and len(target.classes) > 1)
        self._negative = (target.negative if target else None) or NO_NEGATIVE
        self.name_edit = QLineEdit(target.name if target else "", enabled=target is None)
        self.column_selector = create_combo_box(self._load_column_values)
        cohort = session.project.cohort
        self._initial_column = (cohort.find_column(target.column) or target.column) if target and target.column else ""
        self._defined_classes = (
            cohort.target_settings.get(target.name, TargetSettings()).classes if target else None
        ) or ()
        first_option = {self._initial_column or "None: slides are labelled here": self._initial_column}
        set_combo_items(self.column_selector, first_option | {name: name for name in cohort.columns})
        self.value_table = QTableWidget(0, len(VALUE_COLUMNS))
        self.value_table.setHorizontalHeaderLabels(VALUE_COLUMNS)
        self.value_table.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.value_table.verticalHeader().hide()
        self.value_table.verticalHeader().setDefaultSectionSize(24)
        self.value_table.setEditTriggers(QTableWidget.EditTrigger.AllEditTriggers)
        self.value_table.itemChanged.connect(self._on_class_edited)
        self.value_table.setFixedHeight(VALUE_TABLE_HEIGHT_PX)
        self._value_panel = create_panel(
            create_column(
                self.value_table,
                create_label(
                    "Click a class to rename it. Give two values one class to merge them, "
                    "or clear it to leave those slides unlabelled."
                ),
            )
        )
        self.classes_edit = QLineEdit()
        self.classes_edit.textChanged.connect(self._populate_negative_classes)
        self._classes_label = create_label(wrap=False)
        self.negative_selector = create_combo_box(self._on_negative_selected)
        self.tile_classes_edit = QLineEdit(
            _join_names(target.tile_classes if target else ()), placeholderText="For example: necrosis, stroma"
        )
        form = QFormLayout()
        form.addRow("Name", self.name_edit)
        form.addRow("Column", self.column_selector)
        form.addRow(self._value_panel)
        form.addRow(self._classes_label, self.classes_edit)
        form.addRow("Negative class", self.negative_selector)
        form.addRow("Tile-only classes", self.tile_classes_edit)
        self.set_content(
            form,
            create_label(
                "Separate names with commas. A tile-only class gets a key and a button, and never labels a slide."
            ),
        )
        self.finished.connect(lambda *_: session.task_runner.invalidate(VALUES_CHANNEL))
        self._load_column_values()

    def confirm_change(self) -> None:
        self.setFocus()  # Commits an open cell editor: the buttons do not take the focus.
        session, column = self._session, self.column_selector.currentData()
        if not (name := " ".join(self.name_edit.text().split()) or column):
            self.show_error("Give the target a name.")
            return
        if len(self._list_classes()) < 2:
            self.show_error("A target needs at least two classes.")
            return
        is_new = self._target is None
        configure_target = partial(
            set_target,
            column=None if column == self._initial_column else column,
            negative=self.negative_selector.currentData(),
            value_map=self._get_value_map(),
            tile_classes=_split_names(self.tile_classes_edit.text()),
            # A defined class is never rare, so it stays defined while the column has it.
            classes=(
                *_split_names(self.classes_edit.text()),
                *(name for name in self._defined_classes if name in self._get_class_by_value().values()),
            ),
        )

        def write_target(project: Project) -> Target:
            if is_new and get_column_key(name) in {get_column_key(target.name) for target in project.list_targets()}:
                raise RankmixError(
                    f"There is already a target {name}. Give another name, or switch to it and press Classes."
                )
            if is_new and not column and project.cohort.find_column(name):
                raise RankmixError(f"A table has a column {name}. Choose that column, or give another name.")
            return configure_target(project, name)

        self.write_change(write_target, lambda target: session.switch_target(target.name))

    def _get_class_by_value(self) -> dict[str, str]:
        table = self.value_table
        return {
            table.item(row, 0).text(): " ".join(table.item(row, CLASS_COLUMN).text().split())
            for row in range(table.rowCount())
        }

    def _get_value_map(self) -> dict[str, str]:
        """Return the entries that differ from the default reading, and the stored ones for values that are absent."""
        class_by_value = self._get_stored_value_map() | self._get_class_by_value()
        return {value: name for value, name in class_by_value.items() if name != resolve_value(value)}

    def _get_stored_value_map(self) -> dict[str, str]:
        target = self._target
        return dict(target.value_map) if target and self._initial_column == self.column_selector.currentData() else {}

    def _list_classes(self) -> list[str]:
        names = [*self._get_class_by_value().values(), *_split_names(self.classes_edit.text())]
        return list({normalize_name(name): name for name in reversed(names) if name}.values())[::-1]

    def _load_column_values(self) -> None:
        column, session = self.column_selector.currentData(), self._session
        self.name_edit.setPlaceholderText(column or "For example: grade")
        self._classes_label.setText("Further classes" if column else "Classes")
        self.classes_edit.setPlaceholderText("Any that the table lacks" if column else "For example: normal, tumor")
        self._value_panel.setVisible(bool(column))
        self.confirm_button.setEnabled(False)
        session.task_runner.submit(
            VALUES_CHANNEL,
            partial(
                count_column_values,
                session.project,
                self._target.column if self._target and column == self._initial_column else column,
            ),
            self._show_column_values,
        )

    def _show_column_values(self, counts: Counter[str]) -> None:
        self.error_label.hide()
        self.confirm_button.setEnabled(len(counts) <= MAX_COLUMN_VALUES)
        if len(counts) > MAX_COLUMN_VALUES:
            self.show_error(f"This column has {len(counts)} different values: too many for classes. Choose another.")
            counts = Counter()
        value_map = self._get_stored_value_map()
        with signals_blocked(self.value_table):
            self.value_table.setRowCount(len(counts))
            for row, (value, count) in enumerate(counts.most_common()):
                for index, text in enumerate((value, str(count), resolve_value(value, value_map))):
                    item = QTableWidgetItem(text)
                    if index != CLASS_COLUMN:
                        item.setFlags(Qt.ItemFlag.ItemIsEnabled)
                    self.value_table.setItem(row, index, item)
        if (target := self._target) and not self.classes_edit.isModified():
            column_classes = set(map(normalize_name, self._get_class_by_value().values()))
            is_same_source = self.column_selector.currentData() == self._initial_column
            names = [name for name in target.classes if is_same_source and normalize_name(name) not in column_classes]
            self.classes_edit.setText(_join_names(names))
        self._populate_negative_classes()
        self.fit_height()

    def _on_class_edited(self, item: QTableWidgetItem) -> None:
        """Keep the negative class selected if it was renamed."""
        negative = self.negative_selector.currentData()
        if negative not in (NO_NEGATIVE, *self._list_classes()):
            self._is_negative_chosen, self._negative = True, item.text()
        self._populate_negative_classes()

    def _on_negative_selected(self) -> None:
        self._is_negative_chosen, self._negative = True, self.negative_selector.currentData()

    def _populate_negative_classes(self) -> None:
        names = self._list_classes()
        set_combo_items(self.negative_selector, {"None: subtyping": NO_NEGATIVE} | {name: name for name in names})
        chosen_names = [
            name for name in (*names, NO_NEGATIVE) if normalize_name(name) == normalize_name(self._negative)
        ]
        negative = chosen_names[0] if self._is_negative_chosen and chosen_names else find_negative_class(names)
        self.negative_selector.setCurrentIndex(max(0, self.negative_selector.findData(negative)))


def _split_names(text: str) -> tuple[str, ...]:
    """Split `text` at commas. A name that contains one is quoted, as `_join_names` writes it."""
    names = next(csv.reader([text], skipinitialspace=True), [])
    return tuple(filter(None, (" ".join(name.split()) for name in names)))


def _join_names(names: Iterable[str]) -> str:
    return ", ".join('"{}"'.format(name.replace('"', '""')) if {",", '"'} & set(name) else name for name in names)
