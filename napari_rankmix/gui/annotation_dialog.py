"""The dialog that imports annotations, with a label mapping and a preview."""

from functools import partial
from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QCheckBox, QComboBox, QDialog, QFormLayout, QLabel, QWidget

from napari_rankmix.domain.annotations import Annotations
from napari_rankmix.domain.reviews import ARTEFACT
from napari_rankmix.formats.annotations import Shape, resolve_overlaps
from napari_rankmix.gui.widgets import (
    create_button,
    create_column,
    create_combo_box,
    create_label,
    create_pixmap,
    create_row,
    set_combo_items,
)
from napari_rankmix.messages.imports import format_annotation_summary
from napari_rankmix.pipeline.imports.annotations import IGNORE, build_label_map, import_annotations, read_shapes
from napari_rankmix.workspace.session import Session
from napari_rankmix.workspace.targets import list_tile_classes
from napari_rankmix.workspace.thumbnails import render_annotation_thumbnail
from napari_rankmix.workspace.window_messages import replace_command_hints


class AnnotationDialog(QDialog):
    """Maps the class names in the annotation files at `path` to labels, and previews them on a slide."""

    def __init__(self, session: Session, path: Path, parent: QWidget) -> None:
        super().__init__(parent, windowTitle="Import outlines")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._session, self._path = session, path
        self._shapes: dict[str, list[Shape]] = {}
        self.label_selectors: dict[str, QComboBox] = {}
        self._form = QFormLayout()
        self._notes_label = create_label("Reading…")
        self.slide_selector = create_combo_box(self._update_preview)
        self.preview_label = QLabel()
        self.preview_label.setMinimumSize(512, 400)
        self.outside_checkbox = QCheckBox("Tissue outside every outline is negative")
        self.outside_checkbox.setEnabled(bool(session.project.classes.negative))
        button_row = create_row(None, create_button("Cancel", self.reject), create_button("Import", self.accept))
        self.setLayout(
            create_column(
                self._notes_label,
                self._form,
                self.outside_checkbox,
                self.slide_selector,
                self.preview_label,
                button_row,
            )
        )
        self.layout().setContentsMargins(12, 12, 12, 12)
        self.finished.connect(lambda *_: session.task_runner.invalidate("annotations"))
        session.task_runner.submit("annotations", partial(read_shapes, session.project, path), self._on_shapes_loaded)

    def accept(self) -> None:
        """Queue the import and close the dialog."""
        outside = "negative" if self.outside_checkbox.isChecked() else "unknown"
        session, path, label_map = self._session, self._path, self._get_label_map()
        session.change_project(
            lambda: format_annotation_summary(import_annotations(session.open_project(), path, label_map, outside))
        )
        super().accept()

    def _get_label_map(self) -> dict[str, str]:
        return {name: selector.currentText() for name, selector in self.label_selectors.items()}

    def _on_shapes_loaded(self, result: tuple[dict[str, list[Shape]], list[str]]) -> None:
        self._shapes, notes = result
        classes = self._session.project.classes
        self._notes_label.setText(
            " ".join(["Say what each name in the files means.", *map(replace_command_hints, notes[:3])])
        )
        names = {shape.name for shapes in self._shapes.values() for shape in shapes}
        default_label_map = build_label_map(names, classes, {}, self._session.project.target.tile_classes)
        for name in sorted(names)[:20]:
            selector = self.label_selectors[name] = create_combo_box(self._update_preview)
            set_combo_items(selector, dict.fromkeys((IGNORE, *list_tile_classes(self._session.project), ARTEFACT)))
            selector.setCurrentText(default_label_map.get(name, IGNORE))
            self._form.addRow(create_label(name, wrap=False), selector)
        set_combo_items(self.slide_selector, dict.fromkeys(self._shapes))
        self._update_preview()

    def _update_preview(self) -> None:
        project, slide_id = self._session.project, self.slide_selector.currentText()
        labels = {name: label for name, label in self._get_label_map().items() if label != IGNORE}
        shapes = self._shapes[slide_id]
        self._session.view.disclose_slide(slide_id)
        self._session.task_runner.submit(
            "annotations",
            lambda: render_annotation_thumbnail(
                project, project.slides[slide_id], Annotations(resolve_overlaps(shapes, labels))
            ),
            lambda pixels: self.preview_label.setPixmap(create_pixmap(pixels)),
        )
