"""The row that switches between targets and opens the dialog that defines them."""

from qtpy.QtWidgets import QDialog, QWidget

from napari_rankmix.gui.target_dialog import TargetDialog
from napari_rankmix.gui.widgets import create_button, create_combo_box, create_label, create_row, set_combo_items
from napari_rankmix.workspace.session import Session


class TargetBar(QWidget):
    """Displays the session's target. Choosing another replaces the session."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.target_selector = create_combo_box(self._on_target_selected)
        self.target_selector.setToolTip("What the model predicts. Each target has its own answers, maps and runs.")
        self.classes_button = create_button("Classes…", lambda: self._open_dialog(is_new=False))
        self.new_button = create_button("New…", lambda: self._open_dialog(is_new=True))
        self.setLayout(
            create_row(
                create_label("Target", bold=True, wrap=False),
                self.target_selector,
                self.classes_button,
                self.new_button,
            )
        )
        self.layout().setStretch(1, 1)
        session.context_changed.connect(self._refresh)
        session.replacing_changed.connect(self._on_replacing_changed)
        self._refresh()

    def _refresh(self) -> None:
        view = self._session.view
        is_editable = "target settings" not in view.hidden_panels
        self.classes_button.setVisible(is_editable)
        self.classes_button.setEnabled(not self._session.project.target.is_quality)
        self.new_button.setVisible(is_editable)
        for dialog in () if is_editable else self.findChildren(QDialog):
            dialog.close()
        self._set_target_names([])  # The previous view may have listed more.
        self._session.task_runner.submit("targets", view.list_target_names, self._set_target_names)

    def _set_target_names(self, names: list[str]) -> None:
        current_name = self._session.project.target.name
        set_combo_items(
            self.target_selector, {name: name for name in (names if current_name in names else [current_name, *names])}
        )
        self.target_selector.setCurrentIndex(self.target_selector.findData(current_name))

    def _on_target_selected(self) -> None:
        if (name := self.target_selector.currentData()) != self._session.project.target.name:
            self._session.switch_target(name)

    def _on_replacing_changed(self, is_being_replaced: bool) -> None:
        if not is_being_replaced:  # The switch failed, so answers still go to the session's target.
            self._refresh()

    def _open_dialog(self, is_new: bool) -> None:
        TargetDialog(self._session, None if is_new else self._session.project.target, self).open()
