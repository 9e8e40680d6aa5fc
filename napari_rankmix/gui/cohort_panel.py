"""The table of the cohort's slides."""

from typing import Any

from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QAbstractItemView, QTableView

from napari_rankmix.domain.results import NO_CALL
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.gui.widgets import escape_tooltip
from napari_rankmix.workspace.display_text import COHORT_COLUMNS, format_cohort_row, list_call_details
from napari_rankmix.workspace.session import Session

MODEL_COLUMN = COHORT_COLUMNS.index("Model")
COLUMN_WIDTHS_PX = (88, 54, 80, 54, 36)
DISPUTED_COLOR = QColor("#d56a00")


class CohortModel(QAbstractTableModel):
    """A table model of `COHORT_COLUMNS` whose rows are formatted lazily and cached."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._rows: dict[str, tuple[str, ...]] = {}
        session.context_changed.connect(self._reset_model)
        session.reviewer.changed.connect(self._invalidate_rows)

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self._session.slide_order)

    def columnCount(self, parent: QModelIndex | None = None) -> int:
        return len(COHORT_COLUMNS)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = 0) -> Any:
        return (
            COHORT_COLUMNS[section]
            if role == Qt.ItemDataRole.DisplayRole and orientation == Qt.Orientation.Horizontal
            else None
        )

    def data(self, index: QModelIndex, role: int = 0) -> Any:
        if role not in (Qt.ItemDataRole.DisplayRole, Qt.ItemDataRole.ToolTipRole, Qt.ItemDataRole.ForegroundRole):
            return None
        slide_id = self._session.slide_order[index.row()]
        cells = self._rows[slide_id] = self._rows.get(slide_id) or format_cohort_row(self._session, slide_id)
        if role == Qt.ItemDataRole.ForegroundRole:
            is_disputed = cells[MODEL_COLUMN] == NO_CALL or cells[1] not in ("", cells[MODEL_COLUMN].rpartition(" ")[0])
            return DISPUTED_COLOR if index.column() == MODEL_COLUMN and is_disputed else None
        if role == Qt.ItemDataRole.ToolTipRole and index.column() == MODEL_COLUMN:
            return escape_tooltip(" ".join(list_call_details(self._session, slide_id)))
        return cells[index.column()] if role == Qt.ItemDataRole.DisplayRole else escape_tooltip(cells[index.column()])

    def _reset_model(self) -> None:
        self.beginResetModel()
        self._rows.clear()
        self.endResetModel()

    def _invalidate_rows(self, slide_ids: set[str]) -> None:
        self._rows = {slide_id: cells for slide_id, cells in self._rows.items() if slide_id not in slide_ids}
        self.dataChanged.emit(self.index(0, 0), self.index(self.rowCount() - 1, self.columnCount() - 1))


class CohortTable(QTableView):
    """A view of `CohortModel`. Clicking a row opens its slide."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._model = session, CohortModel(session)
        self.setModel(self._model)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(22)
        self.horizontalHeader().setMinimumSectionSize(20)
        self.horizontalHeader().setHighlightSections(False)
        self.horizontalHeader().setStretchLastSection(True)
        for index, width in enumerate(COLUMN_WIDTHS_PX):
            self.setColumnWidth(index, width)
        self.setMinimumWidth(sum(COLUMN_WIDTHS_PX) + 16)
        self.clicked.connect(lambda index: session.navigate_to(ReviewKey(session.slide_order[index.row()], "slide")))
        session.slide_changed.connect(self._select_loaded_slide)
        session.context_changed.connect(self._select_loaded_slide)

    def _select_loaded_slide(self) -> None:
        if (loaded_slide := self._session.loaded_slide) and loaded_slide.slide.slide_id in self._session.slide_order:
            self.selectRow(self._session.slide_order.index(loaded_slide.slide.slide_id))
