"""The toolbar above the canvas."""

from qtpy.QtWidgets import QWidget

from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.gui.canvas_controller import CanvasController
from napari_rankmix.gui.shortcuts import ShortcutFilter
from napari_rankmix.gui.widgets import create_label, create_row
from napari_rankmix.workspace.session import Session


class ToolBar(QWidget):
    """Displays the slide name, the mouse tools, the magnification and details of the tile under the pointer."""

    def __init__(self, session: Session, canvas_controller: CanvasController, shortcuts: ShortcutFilter) -> None:
        super().__init__()
        self._session, self._canvas_controller = session, canvas_controller
        self.name_label = create_label(bold=True, wrap=False)
        self.magnification_label = create_label(bold=True, wrap=False)
        self.hover_label = create_label()
        self.magnification_label.setMinimumWidth(50)
        self._tool_buttons = {
            tool: shortcuts.create_button(f"tool {tool}", tool.title()) for tool in ("click", "brush", "lasso")
        }
        for button in self._tool_buttons.values():
            button.setCheckable(True)
        magnification_buttons = [
            shortcuts.create_button(f"magnify {magnification}", f"{magnification}x")
            for magnification in (5, 10, 20, 40)
        ]
        self.setLayout(
            create_row(
                self.name_label,
                *self._tool_buttons.values(),
                shortcuts.create_button("fit", "Fit"),
                *magnification_buttons,
                self.magnification_label,
                self.hover_label,
                shortcuts.create_button("help", "Keys"),
            )
        )
        self.layout().setContentsMargins(8, 2, 8, 2)
        self.name_label.setFixedWidth(330)
        self.layout().setStretchFactor(self.hover_label, 1)
        self.setFixedHeight(36)
        canvas_controller.hovered.connect(self._show_hover)
        for signal in (
            canvas_controller.moved,
            canvas_controller.tool_changed,
            session.slide_changed,
            session.context_changed,
        ):
            signal.connect(self._refresh)

    def _show_hover(self, text: str) -> None:
        self.hover_label.setText(text)

    def _refresh(self) -> None:
        session, magnification = self._session, self._canvas_controller.magnification
        self.name_label.setText(
            session.view.disclose_slide(session.loaded_slide.slide.slide_id)
            + " (synthetic)" * session.project.settings.synthetic
            + f" · {session.project.target.name}" * (session.project.target.name != LABEL_TARGET)
            if session.loaded_slide
            else ""
        )
        self.magnification_label.setText(
            f" {magnification:.2g}x"
            if magnification and magnification < 10
            else f" {magnification:.0f}x"
            if magnification
            else " uncalibrated"
        )
        for tool, button in self._tool_buttons.items():
            button.setChecked(tool == self._canvas_controller.tool)
