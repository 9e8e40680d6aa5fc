"""The reviewers panel: name, blinding, inter-reviewer agreement and review history."""

from functools import partial

from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QCheckBox, QInputDialog, QLineEdit, QPlainTextEdit, QWidget

from napari_rankmix.analysis.agreement import PairAgreement, compute_reviewer_agreement
from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.analysis.worklist import REASON_DISAGREEMENT
from napari_rankmix.domain.formatting import format_count
from napari_rankmix.gui.widgets import create_button, create_column, create_label, create_panel, create_row
from napari_rankmix.pipeline.worklist import WorklistFilter
from napari_rankmix.workspace.display_text import format_pair_agreement, format_review_history
from napari_rankmix.workspace.session import Session

MAX_NAME_LENGTH = 80


class ReviewersPanel(QWidget):
    """Edits the reviewer's name and blinding, and displays Cohen's kappa and the current item's history."""

    adjudication_requested = Signal()
    editing_finished = Signal()

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.name_edit = QLineEdit(session.reviewer.name, maxLength=MAX_NAME_LENGTH)
        self.blinded_checkbox = QCheckBox("Blinded reading")
        self.name_edit.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.blinded_checkbox.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.blinded_checkbox.setChecked(session.is_blinded)
        self.name_edit.editingFinished.connect(self._apply_reviewer)
        self.name_edit.returnPressed.connect(self.editing_finished)
        self.blinded_checkbox.toggled.connect(self._apply_reviewer)
        self.agreement_label = QPlainTextEdit(readOnly=True)
        self.history_edit = QPlainTextEdit(readOnly=True, placeholderText="Nothing yet.")
        self.adjudicate_button = create_button("Adjudicate", self._start_adjudication)
        titles = (
            create_label("Agreement (Cohen's kappa)", bold=True),
            create_label("History of this tile and slide", bold=True),
        )
        self._agreement_panel = create_panel(
            create_column(titles[0], self.agreement_label, self.adjudicate_button, titles[1], self.history_edit)
        )
        hint = create_label(
            "Hides the model, earlier labels, colleagues' answers and file names, and shuffles the order."
        )
        self.setLayout(
            create_column(
                create_row(create_label("Your name", wrap=False), self.name_edit),
                self.blinded_checkbox,
                hint,
                self._agreement_panel,
                None,
            )
        )
        self.layout().setStretch(3, 1)
        session.name_requested.connect(self._ask_for_name)
        session.selection_changed.connect(self._show_history)
        session.reviewer.changed.connect(self._refresh)
        session.context_changed.connect(self._refresh)

    def showEvent(self, event: QShowEvent) -> None:
        self._refresh()

    def _ask_for_name(self) -> None:
        dialog = QInputDialog(self, windowTitle="Your name")
        dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        dialog.setLabelText("Each answer is saved under its reader's name. What is yours?")
        dialog.textValueSelected.connect(self._set_name)
        dialog.open()

    def _set_name(self, name: str) -> None:
        self.name_edit.setText(name)
        self._apply_reviewer()
        if self._session.reviewer.name:
            self._session.message_posted.emit(f"You are {self._session.reviewer.name}. Now give your answer.", False)

    def _apply_reviewer(self) -> None:
        session, is_blinded = self._session, self.blinded_checkbox.isChecked()
        name = self.name_edit.text().strip() or session.reviewer.name
        if (name, is_blinded) != (session.reviewer.name, session.is_blinded):
            session.set_reviewer(name, is_blinded)
            if is_blinded and not name:
                self._ask_for_name()
        self.name_edit.setText(session.reviewer.name)

    def _start_adjudication(self) -> None:
        self._session.select_boxes([])
        self._session.refresh_worklist(WorklistFilter(REASON_DISAGREEMENT))
        self.adjudication_requested.emit()

    def _refresh(self) -> None:
        self._agreement_panel.setVisible("agreement" not in self._session.view.hidden_panels)
        if self.isVisible():
            self._show_history()
            self._session.task_runner.submit(
                "agreement", partial(_compute_agreement, self._session.view.review_index), self._show_agreement
            )

    def _show_history(self) -> None:
        if self.isVisible():
            self.history_edit.setPlainText("\n".join(format_review_history(self._session)))

    def _show_agreement(self, result: tuple[list[PairAgreement], int]) -> None:
        pairs, disagreement_count = result
        text = "\n".join(map(format_pair_agreement, pairs))
        self.agreement_label.setPlainText(text or "No two readers have answered the same item yet.")
        self.adjudicate_button.setText(f"Adjudicate {format_count(disagreement_count, 'disagreement')}")
        self.adjudicate_button.setEnabled(bool(disagreement_count))


def _compute_agreement(review_index: ReviewIndex) -> tuple[list[PairAgreement], int]:
    """Return the agreement of each pair of reviewers, and the number of unresolved disagreements."""
    return compute_reviewer_agreement(review_index), len(review_index.list_disagreements())
