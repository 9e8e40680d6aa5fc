"""The dialogs that set a pixel size and that withdraw a slide or a patient."""

import math
from functools import partial

from qtpy.QtWidgets import QLineEdit, QRadioButton, QWidget

from napari_rankmix.domain.errors import SlideError
from napari_rankmix.domain.formatting import format_count, format_truncated_list
from napari_rankmix.gui.change_dialog import ChangeDialog
from napari_rankmix.gui.widgets import create_button, create_combo_box, create_label, create_row, set_combo_items
from napari_rankmix.messages.cohort import format_withdrawal_result
from napari_rankmix.pipeline.ingest.cohort_updates import set_slide_mpp
from napari_rankmix.pipeline.ingest.withdrawal import (
    PATIENT_PREFIX,
    SLIDE_PREFIX,
    WithdrawalResult,
    reinstate_slides,
    withdraw_slides,
)
from napari_rankmix.project.project import Project
from napari_rankmix.slides.opening import open_source
from napari_rankmix.workspace.loaded_slide import LoadedSlide
from napari_rankmix.workspace.session import Session

UNCALIBRATED_CHANNEL = "uncalibrated slides"


class PixelSizeDialog(ChangeDialog):
    """Sets the microns per pixel of `loaded_slide`, or of every slide that has no pixel size."""

    def __init__(self, session: Session, loaded_slide: LoadedSlide, parent: QWidget) -> None:
        super().__init__(session, parent, "Pixel size", "Save")
        self._slide_id = loaded_slide.slide.slide_id
        self._uncalibrated_ids: list[str] = []
        self.mpp_edit = QLineEdit(placeholderText="about 0.25 at 40x, 0.5 at 20x")
        self.slide_option = QRadioButton("For this slide", checked=True)
        self.uncalibrated_option = QRadioButton("For every slide that has none (counting…)", enabled=False)
        current_size = f"{loaded_slide.mpp:g} µm per pixel" if loaded_slide.mpp else "no pixel size"
        self.set_content(
            create_label(f"{self._slide_id} has {current_size}.", bold=True),
            create_row(create_label("µm per pixel", wrap=False), self.mpp_edit),
            self.slide_option,
            self.uncalibrated_option,
            create_label("Use the scanner's own figure. Slides that it changes are tiled again at the next training."),
        )
        self.confirm_button.setDefault(True)
        self.finished.connect(lambda *_: session.task_runner.invalidate(UNCALIBRATED_CHANNEL))
        session.task_runner.submit(
            UNCALIBRATED_CHANNEL, partial(_list_uncalibrated_slides, session.project), self._on_slides_listed
        )

    def confirm_change(self) -> None:
        text = self.mpp_edit.text().strip()
        try:
            mpp = float(text.replace(",", "."))
        except ValueError:
            mpp = math.nan
        if not 0 < mpp < math.inf:
            self.show_error(f"{text!r} is not a pixel size. Enter a number of microns, such as 0.25.")
            return
        slide_ids = [self._slide_id] if self.slide_option.isChecked() else self._uncalibrated_ids
        session, message = self._session, f"Saved {mpp:g} µm per pixel for {format_truncated_list(slide_ids, 3)}."
        self.write_change(
            lambda project: set_slide_mpp(project, slide_ids, mpp), lambda _: session.report_change([message])
        )

    def _on_slides_listed(self, slide_ids: list[str]) -> None:
        self._uncalibrated_ids = slide_ids
        self.uncalibrated_option.setText(f"For every slide that has none ({format_count(len(slide_ids), 'slide')})")
        self.uncalibrated_option.setEnabled(bool(slide_ids))


class WithdrawDialog(ChangeDialog):
    """Asks for confirmation, then withdraws slide `slide_id` or all slides of its patient. Enter confirms nothing."""

    def __init__(self, session: Session, slide_id: str, parent: QWidget) -> None:
        super().__init__(session, parent, "Withdraw", "Withdraw")
        slides = session.project.slides
        self._slide_id, self._patient_id = slide_id, slides[slide_id].patient_id
        patient_slide_ids = [slide.slide_id for slide in slides.values() if slide.patient_id == self._patient_id]
        self.slide_option = QRadioButton("This slide", checked=True)
        self.patient_option = QRadioButton(f"The patient, with {format_count(len(patient_slide_ids), 'slide')}")
        self.withdrawn_selector = create_combo_box(lambda: None)
        set_combo_items(self.withdrawn_selector, _list_withdrawals(session.project))
        self.reinstate_button = create_button("Put back", self._reinstate)
        withdrawn_row = create_row(
            create_label("Withdrawn earlier", wrap=False), self.withdrawn_selector, self.reinstate_button
        )
        withdrawn_row.setStretch(1, 1)
        self.set_content(
            create_label(f"Withdraw slide {slide_id}?", bold=True),
            create_label(f"Slides of patient {self._patient_id}: {format_truncated_list(patient_slide_ids)}."),
            self.slide_option,
            self.patient_option,
            create_label(
                "Withdrawn slides leave the lists, training and exports, for every target. Their reviews are kept "
                "but not used, and no file is deleted. Retrain to take them out of the model."
            ),
            *([withdrawn_row] if self.withdrawn_selector.count() else []),
        )

    def confirm_change(self) -> None:
        is_patient = self.patient_option.isChecked()
        identifier = PATIENT_PREFIX + self._patient_id if is_patient else SLIDE_PREFIX + self._slide_id
        self.write_change(lambda project: withdraw_slides(project, [identifier]), self._report_result)

    def _reinstate(self) -> None:
        identifier = self.withdrawn_selector.currentData()
        self.write_change(lambda project: reinstate_slides(project, [identifier]), self._report_result)

    def _report_result(self, result: WithdrawalResult) -> None:
        self._session.report_change(format_withdrawal_result(result)[:2])


def _list_withdrawals(project: Project) -> dict[str, str]:
    """Return the prefixed id of each withdrawn patient and of each other withdrawn slide, by its display text."""
    cohort = project.cohort
    patient_slide_ids = {slide_id for slide_ids in cohort.withdrawn_patients.values() for slide_id in slide_ids}
    patient_ids = sorted({cohort.patient_by_slide[slide_id] for slide_id in patient_slide_ids})
    return {f"Patient {patient_id}": PATIENT_PREFIX + patient_id for patient_id in patient_ids} | {
        f"Slide {slide_id}": SLIDE_PREFIX + slide_id for slide_id in sorted(cohort.withdrawn_ids - patient_slide_ids)
    }


def _list_uncalibrated_slides(project: Project) -> list[str]:
    """Return the ids of the readable slides for which neither the file nor the user gives a pixel size."""
    slide_ids = []
    for slide in project.slides.values():
        try:
            if slide.mpp is None and open_source(project.get_slide_path(slide)).mpp is None:
                slide_ids.append(slide.slide_id)
        except SlideError, OSError:
            continue
    return slide_ids
