"""The slides panel: intake report, tissue mask thumbnails, tissue rules and cohort figures."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from qtpy.QtCore import QPoint, Qt
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QDialog, QFileDialog, QLabel, QListWidgetItem, QPlainTextEdit, QWidget

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.geometry import Pixels
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.gui.annotation_dialog import AnnotationDialog
from napari_rankmix.gui.new_project_dialog import NewProjectDialog
from napari_rankmix.gui.slide_dialogs import PixelSizeDialog, WithdrawDialog
from napari_rankmix.gui.widgets import (
    create_button,
    create_column,
    create_combo_box,
    create_icon,
    create_label,
    create_patch_list,
    create_pixmap,
    create_row,
    escape_tooltip,
    set_combo_items,
)
from napari_rankmix.messages.cohort import format_relink_result, format_tissue_rule_change
from napari_rankmix.pipeline.ingest.cohort_updates import relink_slides, set_tissue_rule
from napari_rankmix.workspace.display_text import format_current_intake, format_tissue_summary
from napari_rankmix.workspace.session import Session
from napari_rankmix.workspace.thumbnails import (
    TissueThumbnail,
    render_quality_chart,
    render_stain_comparison,
    render_tissue_thumbnail,
)

THUMBNAIL_SIZE_PX = 148
TISSUE_RULES = {
    "Usual": "auto",
    "Faint tissue was missed": "faint",
    "Glass was taken for tissue": "strict",
    "The whole slide is tissue": "all",
}


class SlidesPanel(QWidget):
    """Displays each slide's tissue mask, and changes the cohort's tables, slides and annotations."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._rendered_rules: dict[int, str] = {}
        self.intake_edit = QPlainTextEdit(readOnly=True)
        self.thumbnail_list = create_patch_list(THUMBNAIL_SIZE_PX, 32)
        self.rule_selector = create_combo_box(self._on_rule_selected)
        self.intake_edit.setFixedHeight(90)
        set_combo_items(self.rule_selector, dict(TISSUE_RULES))
        self.thumbnail_list.itemClicked.connect(
            lambda item: session.navigate_to(ReviewKey(session.slide_order[self.thumbnail_list.row(item)], "slide"))
        )
        self.thumbnail_list.verticalScrollBar().valueChanged.connect(self._request_next_thumbnail)
        rule_row = create_row(create_label("Tissue on this slide", wrap=False), self.rule_selector)
        rule_row.setStretch(1, 1)
        figure_row = create_row(
            create_button("Stain before and after", self.show_stain),
            create_button("Quality by site", self.show_quality),
        )
        file_row = create_row(
            create_button("Import outlines…", self._import_annotations),
            create_button("Find moved slides…", self._relink_slides),
        )
        self.add_table_button = create_button("Add a table…", self._add_table)
        self.pixel_size_button = create_button("Pixel size…", self._enter_pixel_size)
        self.withdraw_button = create_button("Withdraw…", self._withdraw_slide)
        cohort_row = create_row(self.add_table_button, self.pixel_size_button, self.withdraw_button)
        self.setLayout(create_column(self.intake_edit, self.thumbnail_list, rule_row, cohort_row, file_row, figure_row))
        session.context_changed.connect(self._refresh)
        session.slide_changed.connect(self._select_loaded_slide)

    def showEvent(self, event: QShowEvent) -> None:
        self._refresh()

    def show_stain(self) -> None:
        """Open a dialog that compares stain normalization methods on the loaded slide."""
        if loaded_slide := self._session.loaded_slide:
            self._show_figure(
                "From the top: as scanned, Macenko, Reinhard",
                partial(render_stain_comparison, self._session.project, loaded_slide.slide),
            )

    def show_quality(self) -> None:
        """Open a dialog with the cohort's quality figure."""
        self._show_figure(
            "Slides of alike quality lie together",
            partial(render_quality_chart, self._session.project, self._session.view.review_index),
        )

    def _refresh(self) -> None:
        if not self.isVisible() or "slides" in self._session.view.hidden_panels:
            return
        self.intake_edit.setPlainText(format_current_intake(self._session.project))
        if self.thumbnail_list.count() != len(self._session.slide_order):
            self.thumbnail_list.clear()
            self._rendered_rules.clear()
            blank_icon = create_icon(np.zeros((THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX, 4), np.uint8))
            for slide_id in self._session.slide_order:
                QListWidgetItem(blank_icon, f"{slide_id}\n ", self.thumbnail_list)
        self._select_loaded_slide()
        self._request_next_thumbnail()

    def _select_loaded_slide(self) -> None:
        if (loaded_slide := self._session.loaded_slide) and self.isVisible():
            self.thumbnail_list.setCurrentRow(self._session.slide_order.index(loaded_slide.slide.slide_id))
            self.rule_selector.setCurrentIndex(self.rule_selector.findData(loaded_slide.slide.tissue))

    def _request_next_thumbnail(self) -> None:
        """Render the first missing or stale thumbnail in or just below the viewport."""
        session, grid_size = self._session, self.thumbnail_list.gridSize()
        first_index = max(
            0, self.thumbnail_list.indexAt(QPoint(grid_size.width() // 2, grid_size.height() // 2)).row() - 2
        )
        slides = [
            (index, session.project.slides[session.slide_order[index]])
            for index in range(first_index, min(first_index + 14, self.thumbnail_list.count()))
        ]
        pending_slides = [(index, slide) for index, slide in slides if self._rendered_rules.get(index) != slide.tissue]
        if self.isVisible() and pending_slides:
            index, slide = pending_slides[0]
            session.task_runner.submit(
                "tissue thumbnails",
                partial(render_tissue_thumbnail, session.project, slide, THUMBNAIL_SIZE_PX),
                partial(self._on_thumbnail_loaded, index, slide),
            )

    def _on_thumbnail_loaded(self, index: int, slide: Slide, thumbnail: TissueThumbnail) -> None:
        pixels, text, item = thumbnail.pixels, format_tissue_summary(thumbnail), self.thumbnail_list.item(index)
        self._rendered_rules[index] = slide.tissue
        item.setText(f"{slide.slide_id}\n{text if pixels is not None else 'cannot be tiled'}")
        item.setToolTip(escape_tooltip(text))
        if pixels is not None:
            item.setIcon(create_icon(pixels))
        self._request_next_thumbnail()

    def _on_rule_selected(self) -> None:
        session, rule = self._session, self.rule_selector.currentData()
        if session.loaded_slide and not session.is_loading:
            slide_id = session.loaded_slide.slide.slide_id
            session.change_project(
                lambda: format_tissue_rule_change(set_tissue_rule(session.open_project(), slide_id, rule))
            )

    def _add_table(self) -> None:
        session = self._session
        dialog = NewProjectDialog(self, session.project.directory)
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        dialog.finished.connect(lambda *_: session.reload_project())
        dialog.open()

    def _enter_pixel_size(self) -> None:
        if (loaded_slide := self._session.loaded_slide) and not self._session.is_loading:
            PixelSizeDialog(self._session, loaded_slide, self).open()

    def _withdraw_slide(self) -> None:
        if (loaded_slide := self._session.loaded_slide) and not self._session.is_loading:
            WithdrawDialog(self._session, loaded_slide.slide.slide_id, self).open()

    def _relink_slides(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "The folder that now holds the slides"):
            self._session.change_project(
                lambda: format_relink_result(relink_slides(self._session.open_project(), Path(directory)))
            )

    def _import_annotations(self) -> None:
        if directory := QFileDialog.getExistingDirectory(
            self, "A folder of QuPath, ASAP or ImageScope files, named after their slides"
        ):
            AnnotationDialog(self._session, Path(directory), self).show()

    def _show_figure(self, title: str, render_figure: Callable[[], Pixels]) -> None:
        def show_dialog(pixels: Pixels) -> None:
            dialog, image = QDialog(self, windowTitle=title), QLabel()
            dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            image.setPixmap(create_pixmap(pixels))
            dialog.setLayout(create_column(create_label(title), image))
            dialog.show()

        self._session.task_runner.submit("figure", render_figure, show_dialog)
