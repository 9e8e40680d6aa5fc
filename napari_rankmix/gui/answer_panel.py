"""The panel with the current item's question and the review buttons."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QGridLayout, QWidget

from napari_rankmix.analysis import worklist
from napari_rankmix.domain.colormaps import OTHER_COLOR, get_label_color
from napari_rankmix.domain.reviews import GRADES, ReviewKey
from napari_rankmix.gui.shortcuts import ShortcutFilter
from napari_rankmix.gui.widgets import (
    create_column,
    create_combo_box,
    create_label,
    create_row,
    escape_tooltip,
    set_combo_items,
)
from napari_rankmix.workspace.controllers import Controllers
from napari_rankmix.workspace.display_text import NO_CLASSES_MESSAGE, format_tile_details, list_call_details
from napari_rankmix.workspace.targets import list_tile_classes

QUESTIONS = {
    worklist.REASON_TOP_TILE: "One of this slide's top tiles. What is it?",
    worklist.REASON_BORDER: "It is next to a confirmed tile. What is it?",
    worklist.REASON_HIGH_ON_NEGATIVE: "It scores high on a negative slide. What is it?",
    worklist.REASON_ENSEMBLE_SPLIT: "The models are split on this tile. What is it?",
    worklist.REASON_CONTRADICTED: "Its label is in doubt. Look again: what is it?",
    worklist.REASON_OUT_OF_DISTRIBUTION: "The models have seen little like it. What is it?",
    worklist.REASON_DISAGREEMENT: "Readers disagree. Your answer settles it.",
    worklist.REASON_RANDOM_CONTROL: "A tile drawn at random. What is it?",
    worklist.REASON_UNGRADED: "This slide may be poor. Grade it.",
}


class AnswerPanel(QWidget):
    """Displays the question and details of the current item, and buttons for tile and slide reviews."""

    def __init__(self, controllers: Controllers, shortcuts: ShortcutFilter) -> None:
        super().__init__()
        self._session, self._reviews, self._shortcuts = controllers.session, controllers.reviews, shortcuts
        names = self._session.project.classes.names
        self.question_label, self.tile_details = create_label(bold=True), create_label()
        self.tile_details.setMinimumHeight(2 * self.fontMetrics().height())
        tile_classes = list_tile_classes(self._session.project)
        choices = [
            (f"label {number}", name, get_label_color(name, tile_classes))
            for number, name in enumerate(tile_classes, 1)
        ]
        choices += [("cannot tell", "Cannot tell", OTHER_COLOR), ("artefact", "Artefact", OTHER_COLOR)]
        grid, self.label_buttons = QGridLayout(), {}
        for index, (action, text, color) in enumerate(choices):
            button = self.label_buttons[text] = shortcuts.create_button(
                action, self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, 120)
            )
            button.setStyleSheet(f"border-left: 6px solid {color}; min-height: 22px")
            grid.addWidget(button, index // 2, index % 2)
        self.accept_button, self._explain_button = (
            shortcuts.create_button("accept", "Accept"),
            shortcuts.create_button("why", "Why?"),
        )
        self.slide_label_selector = create_combo_box(self._on_slide_label_selected)
        self.slide_details = create_label()
        self.slide_details.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.slide_details.setFixedHeight(4 * self.fontMetrics().lineSpacing())  # The buttons above must not move.
        set_combo_items(self.slide_label_selector, {name: name for name in names})
        self.slide_label_selector.setEnabled(bool(names) and not self._session.project.target.is_quality)
        self._grade_buttons = {
            grade: shortcuts.create_button(f"grade {grade}", name.title()) for grade, name in GRADES.items()
        }
        self._sign_off_button = shortcuts.create_button("sign off", "Sign off")
        for button in (*self._grade_buttons.values(), self._sign_off_button):
            button.setCheckable(True)
        slide_row = create_row(
            create_label("Slide", bold=True, wrap=False),
            self.slide_label_selector,
            self._sign_off_button,
            shortcuts.create_button("next slide", "Next"),
        )
        slide_row.setStretch(1, 1)
        history_row = create_row(shortcuts.create_button("undo", "Undo"), shortcuts.create_button("redo", "Redo"))
        self.setLayout(
            create_column(
                self.question_label,
                self.tile_details,
                grid,
                create_row(self.accept_button, self._explain_button),
                history_row,
                slide_row,
                create_row(*self._grade_buttons.values()),
                self.slide_details,
            )
        )
        self.layout().insertSpacing(5, 8)
        for signal in (
            self._session.selection_changed,
            self._session.reviewer.changed,
            self._session.context_changed,
            self._session.message_posted,
        ):
            signal.connect(self._refresh)
        self._session.slide_changed.connect(self._close_label_popup)

    def _on_slide_label_selected(self) -> None:
        self._reviews.label_slide(self.slide_label_selector.currentData())

    def _close_label_popup(self) -> None:
        """Close the popup on a slide change, so that a choice made for one slide cannot label the next."""
        self.slide_label_selector.hidePopup()

    def format_slide_keys(self) -> str:
        """Return the keys that label a slide, as in "Ctrl+1 for normal, Ctrl+2 for tumor"."""
        names = self._session.project.classes.names
        keys_by_class = {
            name: self._shortcuts.format_key(f"slide label {number}") for number, name in enumerate(names, 1)
        }
        return ", ".join(f"{key} for {name}" for name, key in keys_by_class.items() if key)

    def _refresh(self) -> None:
        session, loaded_slide, review_index = self._session, self._session.loaded_slide, self._session.view.review_index
        if loaded_slide is None:
            return
        item = session.active_cursor.current if session.active_cursor else None
        question, phrases = QUESTIONS.get(item.reason if item else "", "What is this tile?"), []
        if not session.project.classes.names:
            question = NO_CLASSES_MESSAGE
        elif session.is_loading:
            question = "Opening the slide…"
        elif len(session.selection) > 1:
            question = f"{len(session.selection)} tiles are selected. What are they?"
        elif session.selection and (box := session.selection[0].box):
            phrases = format_tile_details(session, box)
        elif item and item.reason == worklist.REASON_CONTRADICTED:
            question = "The slide's label is in doubt. What is the slide?"
            phrases = [f"labelled {review_index.get_slide_label(loaded_slide.slide)}", self.format_slide_keys()]
        elif item:
            phrases = [
                f"{name} says {GRADES.get(answer, answer) if item.key.kind == 'quality' else answer}"
                for name, answer in review_index.get_answers(item.key).items()
            ]
        else:
            question = "Click a tile, or go to the next item."
        if loaded_slide.quality and not session.selection:
            phrases.append(f"quality looks {GRADES[loaded_slide.quality.suggest_grade()]}")
        self.question_label.setText(question)
        self.tile_details.setText(" · ".join(phrases))
        slide_id = loaded_slide.slide.slide_id
        details = [session.view.get_blinding_notice(slide_id), *list_call_details(session, slide_id)]
        self.slide_details.setText(" ".join(filter(None, details)))
        self.slide_details.setToolTip(escape_tooltip(self.slide_details.text()))
        for label_button in self.label_buttons.values():
            label_button.setEnabled(not item or item.key.box is not None)
        suggestion = self._reviews.get_suggestion()
        self._shortcuts.set_caption(self.accept_button, "accept", f"Accept {(suggestion or '')[:14]}".strip())
        self.accept_button.setEnabled(suggestion is not None)
        self._explain_button.setEnabled(len(session.selection) == 1 and bool(session.run_outputs.ensemble))
        self.slide_label_selector.setCurrentIndex(
            self.slide_label_selector.findData(review_index.get_slide_label(loaded_slide.slide))
        )
        self._sign_off_button.setChecked(
            bool(review_index.get_consensus(ReviewKey(loaded_slide.slide.slide_id, "signoff")))
        )
        for grade, button in self._grade_buttons.items():
            button.setChecked(grade == review_index.get_grade(loaded_slide.slide))
