"""The worklist panel and its filters."""

from typing import Any

from qtpy.QtCore import QAbstractListModel, QModelIndex, Qt
from qtpy.QtWidgets import QListView, QWidget

from napari_rankmix.analysis.worklist import REASON_CONTRADICTED, REASON_DISAGREEMENT, REASONS
from napari_rankmix.domain.reviews import GRADES
from napari_rankmix.gui.shortcuts import ShortcutFilter
from napari_rankmix.gui.widgets import (
    create_button,
    create_column,
    create_combo_box,
    create_label,
    create_panel,
    create_row,
    set_combo_items,
)
from napari_rankmix.messages.exports import CONVERGED_MESSAGE
from napari_rankmix.pipeline.worklist import WorklistFilter
from napari_rankmix.workspace.session import Session


class WorklistModel(QAbstractListModel):
    """A list model of the session's worklist, with the reviewer's own answers."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self._session.worklist.items)

    def data(self, index: QModelIndex, role: int = 0) -> Any:
        if role != Qt.ItemDataRole.DisplayRole or index.row() >= self.rowCount():
            return None
        item, view = self._session.worklist.items[index.row()], self._session.view
        answer = view.review_index.get_answers(item.key).get(
            view.review_index.get_reviewer_name(self._session.reviewer.name)
        )
        is_upcoming = index.row() not in self._session.worklist.shown_items
        if is_upcoming and item.reason in (REASON_CONTRADICTED, REASON_DISAGREEMENT):
            answer = None  # The earlier answer is the one in question, so the item is not done.
        reason = f"slide {item.reason}" if item.key.kind == "slide" else item.reason
        return " · ".join(filter(None, (answer and f"✓ {answer}", reason, view.disclose_slide(item.key.slide_id))))


class WorklistPanel(QWidget):
    """Displays and filters the worklist. Clicking an item navigates to it."""

    def __init__(self, session: Session, shortcuts: ShortcutFilter) -> None:
        super().__init__()
        self._session, self._model = session, WorklistModel(session)
        self.reason_selector, self.slide_selector, self.site_selector, self.grade_selector = (
            create_combo_box(self.apply_filter) for _ in range(4)
        )
        self.list_view = QListView()
        self.list_view.setModel(self._model)
        self.list_view.setUniformItemSizes(True)
        self.list_view.setMinimumHeight(24)
        self.list_view.setStyleSheet("QListView::item { height: 20px }")
        self.list_view.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.list_view.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list_view.clicked.connect(lambda index: session.go_to_item(session.worklist, index.row()))
        self._filter_panel = create_panel(
            create_column(
                create_row(self.reason_selector, self.slide_selector),
                create_row(self.site_selector, self.grade_selector),
            )
        )
        button_row = create_row(
            shortcuts.create_button("back", "Back"),
            shortcuts.create_button("next", "Next"),
            create_button("Refresh", self.apply_filter),
        )
        self.converged_label = create_label()
        self.converged_label.setText(CONVERGED_MESSAGE)
        self.setLayout(create_column(self._filter_panel, self.list_view, self.converged_label, button_row))
        self.converged_label.hide()
        session.worklist_changed.connect(self._reset_model)
        session.selection_changed.connect(self._select_current_item)
        session.context_changed.connect(self._populate_filters)
        self._populate_filters()

    def apply_filter(self) -> None:
        """Rebuild the worklist with the selected filters."""
        session = self._session
        slide_id = (
            session.loaded_slide.slide.slide_id if session.loaded_slide and self.slide_selector.currentData() else None
        )
        session.active_cursor = None
        session.refresh_worklist(
            WorklistFilter(
                self.reason_selector.currentData(),
                slide_id,
                self.site_selector.currentData(),
                self.grade_selector.currentData(),
            )
        )

    def _populate_filters(self) -> None:
        sites = sorted({slide.site for slide in self._session.project.slides.values()} - {""})
        set_combo_items(self.reason_selector, {"Every reason": None} | {reason: reason for reason in REASONS})
        set_combo_items(self.slide_selector, {"Every slide": None, "This slide": "this"})
        set_combo_items(self.site_selector, {"Every site": None} | {f"Site {site}": site for site in sites})
        set_combo_items(self.grade_selector, {"Every grade": None} | {name: grade for grade, name in GRADES.items()})
        self._filter_panel.setVisible("filters" not in self._session.view.hidden_panels)

    def _reset_model(self) -> None:
        self._model.beginResetModel()
        self._model.endResetModel()
        self.reason_selector.setCurrentIndex(
            max(0, self.reason_selector.findData(self._session.worklist_filter.reason))
        )
        self.converged_label.setVisible(self._session.is_converged)
        self._select_current_item()

    def _select_current_item(self) -> None:
        cursor = self._session.worklist
        self.list_view.setCurrentIndex(
            self._model.index(
                cursor.index if self._session.active_cursor is cursor and cursor.index is not None else -1
            )
        )
        self.list_view.viewport().update()
