"""The runs panel: training settings, jobs, learning curves and run comparison."""

from collections import Counter, defaultdict
from functools import partial
from statistics import fmean
from typing import get_args

from magicgui.widgets import CheckBox, ComboBox, Container, FloatSpinBox, SpinBox
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QAbstractSpinBox, QComboBox, QLabel, QListWidget, QPlainTextEdit, QSizePolicy, QWidget

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.recipes import BackboneName, EnsembleRecipe, MixName, StudyName, TrainRecipe
from napari_rankmix.gui.line_chart import ChartSeries, LineChart
from napari_rankmix.gui.widgets import (
    WheelBlocker,
    create_button,
    create_column,
    create_combo_box,
    create_label,
    create_panel,
    create_row,
    create_scroll_area,
    set_combo_items,
)
from napari_rankmix.jobs.launch import build_analysis_request
from napari_rankmix.jobs.records import JobStatus
from napari_rankmix.workspace.controllers import Controllers
from napari_rankmix.workspace.display_text import format_job_log, format_run_comparison
from napari_rankmix.workspace.job_monitor import RunComparison, compare_runs

AUTO_RETRAIN_CHOICES = {"never": 0} | {f"after {count} reviews": count for count in (5, 10, 25, 50, 100, 250, 500)}


class RunsPanel(QWidget):
    """Starts and monitors jobs, and loads or compares finished runs."""

    def __init__(self, controllers: Controllers) -> None:
        super().__init__()
        self._session, self._job_monitor, self._overlay = (
            controllers.session,
            controllers.job_monitor,
            controllers.overlay,
        )
        last_recipe, default_ensemble = self._session.project.runs.get_last_recipe(), EnsembleRecipe()
        self.form = Container(
            widgets=[
                ComboBox(name="model", label="Backbone", choices=get_args(BackboneName), value=last_recipe.model),
                ComboBox(name="mix", label="Mixing", choices=get_args(MixName), value=last_recipe.mix),
                SpinBox(name="seed", label="Seed", value=last_recipe.seed, max=2**31 - 1),
                ComboBox(
                    name="members", label="Ensemble", choices=[("heads (seconds)", "heads"), ("cnn (hours)", "cnn")]
                ),
                FloatSpinBox(name="noise", label="Label noise", value=default_ensemble.noise, max=0.45, step=0.05),
                FloatSpinBox(
                    name="accuracy",
                    label="Target accuracy",
                    value=default_ensemble.target_accuracy,
                    min=0.5,
                    max=1,
                    step=0.01,
                ),
                ComboBox(
                    name="after",
                    label="Retrain by itself",
                    choices=list(AUTO_RETRAIN_CHOICES.items()),
                    value=self._session.bookmark.retrain_after,
                ),
                CheckBox(name="slurm", text="On the Slurm cluster"),
            ]
        )
        self.form.margins = (0, 0, 0, 0)
        self.form.native.layout().setSpacing(1)
        for label in self.form.native.findChildren(QLabel):
            label.setFixedWidth(8 * self.fontMetrics().height())
        for control in self.form.native.findChildren((QComboBox, QAbstractSpinBox)):
            WheelBlocker(control)
        self.form["after"].changed.connect(lambda count: self._session.update_bookmark(retrain_after=count))
        self.task_selector = create_combo_box(lambda: None)
        tasks = {
            "Train with these settings": "train",
            "Write the report": "report",
            "Check tissue quality": "qc",
            "Compare mixing methods": "compare",
        }
        set_combo_items(
            self.task_selector,
            {
                **tasks,
                "Pretrain an encoder": "pretrain",
                **{f"Study: {name}": f"study {name}" for name in get_args(StudyName)},
            },
        )
        self.job_list = QListWidget()
        self.log_edit = QPlainTextEdit(readOnly=True, placeholderText="The selected job's log")
        self.job_list.setFixedHeight(68)
        self.job_list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.job_list.currentRowChanged.connect(self._refresh_selected_job)
        self.log_edit.setMinimumHeight(40)
        self.log_edit.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
        self.cancel_button = create_button("Cancel", lambda: self._job_monitor.cancel_job(self._get_selected_job().id))
        self.resume_button = create_button("Resume", lambda: self._job_monitor.resume_job(self._get_selected_job().id))
        self._loss_chart = LineChart(96, "epoch, over both stages", ".2f")
        self.earlier_run_selector = create_combo_box(lambda: None)
        self.later_run_selector = create_combo_box(lambda: None)
        self.comparison_label = create_label()
        self._compared_slides: dict[str, Slide] = {}
        run_rows = [
            create_row(selector, create_button("Show", partial(self._load_run, selector)))
            for selector in (self.earlier_run_selector, self.later_run_selector)
        ]
        self.compare_button = create_button("Did my review help?", self.compare_runs)
        start_row = create_row(self.task_selector, create_button("Start", self.start_job))
        start_row.setStretch(0, 1)
        job_row = create_row(self.job_list, create_column(self.cancel_button, self.resume_button, None))
        content = create_panel(
            create_column(
                self.form.native,
                start_row,
                job_row,
                self.log_edit,
                self._loss_chart,
                create_row(*run_rows),
                self.compare_button,
                self.comparison_label,
            )
        )
        content.layout().setStretchFactor(self.log_edit, 1)
        self.setLayout(create_column(create_scroll_area(content)))
        self._job_monitor.changed.connect(self._refresh)
        self._session.context_changed.connect(self._clear_outdated_comparison)
        self._session.context_changed.connect(self._refresh_selected_job)
        self._refresh()

    def start_job(self) -> None:
        """Start the selected task with the settings of the form."""
        values, task = self.form.asdict(), self.task_selector.currentData()
        recipe = TrainRecipe.from_options(
            target=self._session.project.target.name, model=values["model"], mix=values["mix"], seed=values["seed"]
        )
        ensemble = EnsembleRecipe.from_options(
            members=values["members"], noise=values["noise"], target_accuracy=values["accuracy"], seed=values["seed"]
        )
        if task == "train":
            self._job_monitor.retrain(recipe, ensemble, values["slurm"])
        else:
            self._job_monitor.start_job(
                build_analysis_request(task, recipe, ensemble).with_updates(slurm=values["slurm"])
            )

    def compare_runs(self) -> None:
        """Compare the two selected runs in the background, then load the later one with a difference map."""
        earlier_run_id, later_run_id = self.earlier_run_selector.currentData(), self.later_run_selector.currentData()

        def on_compared(comparison: RunComparison) -> None:
            self.comparison_label.setText(format_run_comparison(comparison))
            self._compared_slides = comparison.earlier_outputs.project.slides
            self._session.load_run(later_run_id)
            self._overlay.compare_with(comparison.earlier_outputs)

        self._session.task_runner.submit(
            "comparison", lambda: compare_runs(self._session.open_project(), earlier_run_id, later_run_id), on_compared
        )

    def _clear_outdated_comparison(self) -> None:
        """A change of the cohort may withdraw the figures."""
        if self._session.project.slides != self._compared_slides:
            self.comparison_label.clear()

    def _load_run(self, selector: QComboBox) -> None:
        self._session.load_run(selector.currentData())

    def _get_selected_job(self) -> JobStatus:
        return self._job_monitor.overview.jobs[self.job_list.currentRow()]

    def _refresh(self) -> None:
        overview = self._job_monitor.overview
        selected_row = max(0, self.job_list.currentRow()) if self.job_list.count() == len(overview.jobs) else 0
        self.job_list.clear()
        self.job_list.addItems(
            [f"{job.title}: {job.state}" + f", {job.share:.0%}" * job.active for job in overview.jobs]
        )
        self.job_list.setCurrentRow(selected_row)
        self._refresh_selected_job()
        if self.later_run_selector.count() != len(overview.run_ids):
            run_ids_by_title = {
                f"Run {int(run_id.split('-')[0])}" + ", provisional" * (run_id in overview.provisional_run_ids): run_id
                for run_id in overview.run_ids
            }
            for selector, offset_from_end in ((self.earlier_run_selector, 2), (self.later_run_selector, 1)):
                set_combo_items(selector, run_ids_by_title)
                selector.setCurrentIndex(max(0, selector.count() - offset_from_end))
        self.compare_button.setEnabled(len(overview.run_ids) > 1)
        points_by_epoch, epoch_counts = defaultdict(list), Counter[tuple[float, float]]()
        for point in overview.curves:
            epoch_counts[point["fold"], point["member"]] += 1
            points_by_epoch[epoch_counts[point["fold"], point["member"]]].append(point)
        colors = {"training": "#3d9be9", "validation": "#e07b00"}
        self._loss_chart.plot_series(
            [
                ChartSeries(
                    f"{split} loss",
                    color,
                    [(epoch, fmean(point[split] for point in points)) for epoch, points in points_by_epoch.items()],
                )
                for split, color in colors.items()
            ]
        )

    def _refresh_selected_job(self) -> None:
        job = self._get_selected_job() if self.job_list.currentRow() >= 0 else None
        self.cancel_button.setEnabled(bool(job and job.active))
        self.resume_button.setEnabled(bool(job and not job.active and job.state != "finished"))
        if job:
            log = format_job_log(self._session, self._job_monitor.read_log(job.id) or "\n".join(job.lines))
            if log != self.log_edit.toPlainText():
                self.log_edit.setPlainText(log)
