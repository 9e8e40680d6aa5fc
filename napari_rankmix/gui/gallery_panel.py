"""The gallery panel: tile thumbnails that can be opened, or selected and labelled together."""

from functools import partial

import numpy as np
from PIL import ImageColor
from qtpy.QtCore import Qt
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QAbstractItemView, QListWidgetItem, QSpinBox, QWidget

from napari_rankmix.analysis.worklist import WorklistItem
from napari_rankmix.domain.colormaps import get_label_color
from napari_rankmix.domain.geometry import Pixels
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.gui.shortcuts import ShortcutFilter
from napari_rankmix.gui.widgets import (
    WheelBlocker,
    create_button,
    create_column,
    create_combo_box,
    create_icon,
    create_patch_list,
    create_row,
    escape_tooltip,
    set_combo_items,
)
from napari_rankmix.workspace.gallery import GalleryQuery, query_patches
from napari_rankmix.workspace.item_cursor import ItemCursor
from napari_rankmix.workspace.session import Session
from napari_rankmix.workspace.targets import list_tile_classes
from napari_rankmix.workspace.thumbnails import read_patch_thumbnails

THUMBNAIL_SIZE_PX = 96
THUMBNAIL_BATCH_SIZE = 24


class GalleryPanel(QWidget):
    """Displays the result of a `GalleryQuery`, and loads its thumbnails in batches."""

    def __init__(self, session: Session, shortcuts: ShortcutFilter) -> None:
        super().__init__()
        self._session, self.item_cursor = session, ItemCursor()
        self._thumbnails: list[Pixels | None] = []
        self._last_request: object = None
        self._is_navigation_pending = False
        self.kind_selector, self.scope = create_combo_box(self._on_kind_selected), create_combo_box(self.refresh)
        self.count_spin_box = QSpinBox(minimum=1, maximum=200, value=12, prefix="k ", keyboardTracking=False)
        self.count_spin_box.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        WheelBlocker(self.count_spin_box)
        self.count_spin_box.valueChanged.connect(self._on_count_changed)
        self.thumbnail_list = create_patch_list(THUMBNAIL_SIZE_PX, 20)
        self.thumbnail_list.setMinimumHeight(48)
        self.thumbnail_list.setSelectionMode(QAbstractItemView.SelectionMode.ExtendedSelection)
        self.thumbnail_list.itemClicked.connect(self._on_item_clicked)
        button_row = create_row(
            shortcuts.create_button("top patch", "First"),
            create_button("Select all", self._select_all),
            create_button("More like this", self.show_similar),
        )
        self.setLayout(
            create_column(
                create_row(self.kind_selector, self.scope, self.count_spin_box), self.thumbnail_list, button_row
            )
        )
        self.layout().itemAt(0).setStretch(0, 1)
        set_combo_items(self.scope, {"Slide": "this", "Cohort": None})
        self.scope.setFixedWidth(84)
        self.count_spin_box.setFixedWidth(92)
        self._reference_key: ReviewKey | None = None
        session.context_changed.connect(self._populate_kinds)
        session.slide_changed.connect(self.refresh)
        session.selection_changed.connect(self._sync_selection)
        session.reviewer.changed.connect(self._update_items)
        self._populate_kinds()

    def showEvent(self, event: QShowEvent) -> None:
        self.refresh()

    def go_to_first(self) -> None:
        """Navigate to the first tile, as soon as the query has finished."""
        self.refresh()
        self._is_navigation_pending = not self._session.task_runner.is_channel_idle("gallery")
        if not self._is_navigation_pending:
            self._session.go_to_item(self.item_cursor, 0)

    def show_similar(self) -> None:
        """Query the cohort for tiles that are similar to the selected one."""
        self.kind_selector.setCurrentIndex(self.kind_selector.count() - 1)
        self._on_kind_selected()

    def refresh(self) -> None:
        """Run the query of the controls, if the panel is visible and the query or the view has changed."""
        session = self._session
        if not self.isVisible() or session.loaded_slide is None:
            return
        kind, column = self.kind_selector.currentData().split()
        slide_id = session.loaded_slide.slide.slide_id if self.scope.currentData() else None
        query = GalleryQuery(
            kind, int(column), self.count_spin_box.value(), slide_id, self._reference_key if kind == "similar" else None
        )
        if self._last_request != (query, session.view):
            self._last_request = query, session.view
            self._set_items([])
            session.task_runner.submit(
                "gallery",
                partial(query_patches, session.run_outputs, session.view.review_index, query),
                self._set_items,
            )

    def _on_kind_selected(self) -> None:
        if self.kind_selector.currentData().startswith("similar"):
            self._reference_key = next(iter(self._session.selection), None)
            self.scope.setCurrentIndex(1)
            if self._reference_key is None:
                self._session.message_posted.emit("Select a tile first, to find more like it.", False)
        self.refresh()

    def _on_count_changed(self) -> None:
        self.count_spin_box.clearFocus()
        self.refresh()

    def _populate_kinds(self) -> None:
        names = list(enumerate(self._session.run_outputs.classes.scored))
        score_queries = {
            f"{direction.title()} {name}": f"{direction} {index}"
            for direction in ("top", "bottom")
            for index, name in names
        }
        set_combo_items(
            self.kind_selector, {**score_queries, "Least agreement": "split 0", "More like this": "similar 0"}
        )
        if not self.isVisible():
            self._last_request = None
            self._session.task_runner.invalidate("gallery")
            self._set_items([])
        self.refresh()

    def _set_items(self, items: list[WorklistItem]) -> None:
        if self._session.active_cursor is self.item_cursor:
            self._session.active_cursor = None
        self.item_cursor, self._thumbnails = ItemCursor(items), []
        self.thumbnail_list.clear()
        for item in items:
            QListWidgetItem(self.thumbnail_list).setToolTip(
                escape_tooltip(self._session.view.disclose_slide(item.key.slide_id))
            )
        self._append_thumbnails([])
        if items and self._is_navigation_pending:
            self._is_navigation_pending = False
            self._session.go_to_item(self.item_cursor, 0)

    def _append_thumbnails(self, thumbnails: list[Pixels | None]) -> None:
        self._thumbnails += thumbnails
        self._update_items()
        self._session.task_runner.invalidate("gallery thumbnails")
        if keys := [item.key for item in self.item_cursor.items[len(self._thumbnails) :][:THUMBNAIL_BATCH_SIZE]]:
            self._session.task_runner.submit(
                "gallery thumbnails",
                partial(read_patch_thumbnails, self._session.project, keys, THUMBNAIL_SIZE_PX),
                self._append_thumbnails,
            )

    def _update_items(self) -> None:
        for index, item in enumerate(self.item_cursor.items):
            label, list_item = self._session.view.review_index.get_consensus(item.key), self.thumbnail_list.item(index)
            thumbnail = self._thumbnails[index] if index < len(self._thumbnails) else None
            if list_item.data(Qt.ItemDataRole.UserRole) != (state := f"{label} {thumbnail is None}"):
                list_item.setData(Qt.ItemDataRole.UserRole, state)
                icon_pixels = (
                    np.full((THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX, 3), 128, np.uint8)
                    if thumbnail is None
                    else thumbnail.copy()
                )
                if label:
                    color = ImageColor.getrgb(get_label_color(label, list_tile_classes(self._session.project)))
                    icon_pixels[:5] = icon_pixels[-5:] = icon_pixels[:, :5] = icon_pixels[:, -5:] = color
                list_item.setIcon(create_icon(icon_pixels))
                list_item.setText(f"{item.reason} {label or ''}".strip())

    def _on_item_clicked(self) -> None:
        rows = sorted(index.row() for index in self.thumbnail_list.selectedIndexes())
        if len(rows) == 1:
            self._session.go_to_item(self.item_cursor, rows[0])
        elif rows:  # A tile without a thumbnail has not been displayed, so it must not be labelled.
            drawn_rows = [
                index for index in rows if index < len(self._thumbnails) and self._thumbnails[index] is not None
            ]
            self._session.active_cursor = None
            self._session.set_selection([self.item_cursor.items[index].key for index in drawn_rows])

    def _select_all(self) -> None:
        self.thumbnail_list.selectAll()
        self._on_item_clicked()

    def _sync_selection(self) -> None:
        selected_keys = set(self._session.selection)
        for index, item in enumerate(self.item_cursor.items):
            self.thumbnail_list.item(index).setSelected(item.key in selected_keys)
        if self._session.active_cursor is self.item_cursor and self.item_cursor.index is not None:
            self.thumbnail_list.scrollToItem(self.thumbnail_list.item(self.item_cursor.index))
