"""The status bar of the review dock: the latest message, retraining and its progress."""

from datetime import timedelta

from qtpy.QtWidgets import QProgressBar, QWidget

from napari_rankmix.domain.formatting import format_count
from napari_rankmix.domain.warnings import join_warnings
from napari_rankmix.gui.shortcuts import ShortcutFilter
from napari_rankmix.gui.widgets import (
    ERROR_STYLE,
    WARNING_STYLE,
    create_button,
    create_column,
    create_label,
    create_panel,
    create_row,
    escape_tooltip,
)
from napari_rankmix.messages.warnings import format_run_warnings
from napari_rankmix.pipeline.calls import list_run_warnings
from napari_rankmix.workspace.controllers import Controllers
from napari_rankmix.workspace.display_text import format_run_qualifier
from napari_rankmix.workspace.window_messages import replace_command_hints


class RetrainBar(QWidget):
    """Displays messages, the active job and the run's warnings, with buttons to retrain and to load a new run."""

    def __init__(self, controllers: Controllers, shortcuts: ShortcutFilter) -> None:
        super().__init__()
        self._session, self._job_monitor, self._shortcuts = controllers.session, controllers.job_monitor, shortcuts
        self.message_label, self.status_label, self.run_warnings = create_label(), create_label(), create_label()
        self.message_label.setMinimumHeight(2 * self.fontMetrics().height())
        self.retrain_button = shortcuts.create_button("retrain", "Retrain")
        self.load_run_button = shortcuts.create_button("load run", "Load the new run")
        self.load_run_button.setStyleSheet("background: #00795a; color: white; font-weight: bold")
        self.progress_bar, self.cancel_button = (
            QProgressBar(maximum=100),
            create_button("Cancel", self._cancel_active_job),
        )
        self._progress_panel = create_panel(create_row(self.progress_bar, self.cancel_button))
        self.setLayout(
            create_column(
                self.message_label,
                self.load_run_button,
                self._progress_panel,
                create_row(self.status_label, self.retrain_button),
                self.run_warnings,
            )
        )
        self.layout().itemAt(3).setStretch(0, 1)
        self._session.message_posted.connect(self._show_message)
        self._job_monitor.changed.connect(self._refresh)
        self._cohort_monitor = controllers.cohort_monitor
        self._cohort_monitor.changed.connect(self._refresh)
        self._session.context_changed.connect(self._refresh)
        self._refresh()

    def _show_message(self, text: str, is_error: bool) -> None:
        self.message_label.setText(replace_command_hints(text))
        if is_error != bool(self.message_label.styleSheet()):
            self.message_label.setStyleSheet(ERROR_STYLE if is_error else "")

    def _cancel_active_job(self) -> None:
        if job := self._job_monitor.overview.active_job:
            self._job_monitor.cancel_job(job.id)

    def _refresh(self) -> None:
        overview, run = self._job_monitor.overview, self._session.loaded_run
        job = overview.active_job
        warnings = list_run_warnings(self._session.run_outputs)
        qualifier, note = format_run_qualifier(self._session), join_warnings(warnings)
        self.run_warnings.setText(f"{note[:1].upper()}{note[1:]}." if qualifier else f"Note on this run: {note}.")
        self.run_warnings.setToolTip(escape_tooltip(" ".join(format_run_warnings(self._session.run_outputs))))
        self.run_warnings.setStyleSheet(WARNING_STYLE if qualifier else "")
        self.run_warnings.setVisible(bool(warnings))
        offer = "Load the new run" if overview.offered_run_id else "Load the changed classes"
        if overview.offered_run_id in overview.provisional_run_ids:
            offer = "Load the provisional model"
        self._shortcuts.set_caption(self.load_run_button, "load run", offer)
        self.load_run_button.setVisible(bool(overview.offered_run_id) or self._cohort_monitor.is_change_offered)
        self._progress_panel.setVisible(bool(job))
        self._shortcuts.set_caption(self.retrain_button, "retrain", "Retrain" if run else "Embed and train")
        if job:
            self.progress_bar.setValue(round(100 * job.share))
            time_left_text = (
                "" if job.seconds_left is None else f", about {timedelta(seconds=round(job.seconds_left))} left"
            )
            self.status_label.setText(self._session.view.redact_message(job.activity) + time_left_text)
        else:
            self.status_label.setText(
                f"Run {run.number}{qualifier}: {format_count(overview.unseen_review_count, 'new review')}"
                if run
                else "No run yet."
            )
