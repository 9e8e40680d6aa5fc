"""Tables, classes, pixel sizes and withdrawals are entered in the window, which then marks outdated runs."""

import json
import shutil

import numpy as np
import pytest
from factories import FAST_TRAINING_OPTIONS, append_reviews, make_tissue, write_csv, write_svs
from qtpy.QtCore import QPoint, Qt
from qtpy.QtWidgets import QApplication

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.jobs.launch import build_retrain_request
from napari_rankmix.jobs.records import Job
from napari_rankmix.jobs.worker import execute_job
from napari_rankmix.project.project import Project
from napari_rankmix.slides.synthetic import draw_slide, write_slide
from napari_rankmix.workspace import job_monitor
from napari_rankmix.workspace.window_messages import replace_command_hints

RADIO_POSITION = QPoint(8, 8)


def open_slides_dialog(window, button_name):
    panel = window.project_view.slides_panel
    window.project_view.tabs.setCurrentWidget(panel)
    return window.open_dialog(getattr(panel, button_name))


def click_and_wait(window, dialog, button):
    window.qtbot.waitUntil(lambda: dialog.task_runner.is_idle)
    window.qtbot.mouseClick(button, Qt.MouseButton.LeftButton)
    window.qtbot.waitUntil(lambda: dialog.task_runner.is_idle, timeout=60_000)


def run_job_in_process(project, request):
    job = Job.create(project, request)
    job.register_worker()
    execute_job(project, job)
    return job


def add_table(window, path):
    """Add the table at `path` in the Slides tab, and return the report."""
    dialog = open_slides_dialog(window, "add_table_button")
    window.enter_text(dialog.table_pages[0].path_edit, path)
    click_and_wait(window, dialog, dialog.create_button)
    report = dialog.report_edit.toPlainText()
    window.click_widget(dialog.open_button)
    return report


def test_new_project_joins_a_slide_table_and_a_patient_table(window, cohort, tmp_path):
    slide_table = write_csv(tmp_path / "slides.csv", "slide patient", [(f"s{i}", f"p{i // 2}") for i in range(8)])
    patient_table = write_csv(tmp_path / "clinical.csv", "patient msi", [(f"p{i}", "ab"[i % 2]) for i in range(4)])
    dialog = window.widget.show_new_project_dialog()
    window.enter_text(dialog.slide_directory_edit, cohort / "slides")
    window.enter_text(dialog.project_directory_edit, tmp_path / "p")
    window.enter_text(dialog.table_pages[0].path_edit, slide_table)
    click_and_wait(window, dialog, dialog.add_table_button)
    window.enter_text(dialog.table_pages[1].path_edit, patient_table)
    window.qtbot.waitUntil(lambda: "table of patients" in dialog.table_pages[1].summary_label.text())
    window.choose_item(dialog.table_pages[1].column_selectors["label"], "2: msi")
    click_and_wait(window, dialog, dialog.create_button)
    assert "8 slides of 4 patients" in dialog.report_edit.toPlainText() and "--" not in dialog.report_edit.toPlainText()
    click_and_wait(window, dialog, dialog.open_button)
    assert "".join(slide.label for slide in window.wait_until_open().session.project.slides.values()) == "aabbaabb"


@pytest.mark.parametrize(("button_name", "patient_count"), [("stem_button", 4), ("no_stem_button", 8)])
def test_new_project_asks_about_ambiguous_patients(window, tmp_path, button_name, patient_count):
    rows = [(f"patient_00{index // 2}_node_{index % 2}.tif", "ab"[index // 4]) for index in range(8)]
    dialog = window.widget.show_new_project_dialog()
    window.enter_text(dialog.project_directory_edit, tmp_path / "p")
    window.enter_text(dialog.table_pages[0].path_edit, write_csv(tmp_path / "t.csv", "slide label", rows))
    click_and_wait(window, dialog, dialog.create_button)
    assert "Is patient_000 their patient?" in dialog.report_edit.toPlainText()
    click_and_wait(window, dialog, getattr(dialog, button_name))
    assert len({slide.patient_id for slide in Project(tmp_path / "p").slides.values()}) == patient_count


def test_added_table_lists_its_changes_and_marks_the_run_stale(window, trained, tmp_path):
    window.open_project(trained.directory)
    report = add_table(window, write_csv(tmp_path / "fix.csv", "slide_id label", [("s0", "normal")]))
    view = window.project_view
    assert any("s0" in line and "tumor" in line and "normal" in line for line in report.splitlines())
    assert view.cohort_table.model().index(0, 1).data() == "normal"
    for label in (view.status_bar.run_warnings, view.answer_panel.slide_details, view.map_panel.title_label):
        assert "stale" in label.text().lower()


def test_change_by_another_process_marks_the_run_stale(window, trained, tmp_path):
    window.open_project(trained.directory)
    api.withdraw_slides(trained.directory, ["s3"])
    window.wait_until_idle(lambda: "s3" not in window.session.slide_order)
    assert "Stale" in window.project_view.status_bar.run_warnings.text()


def test_change_of_keys_by_another_process_is_offered_not_applied(window, trained):
    window.open_project(trained.directory).press("K")
    tile = window.session.selection[0]
    api.set_target(trained.directory, "label", negative="tumor")
    window.wait_until_idle(window.project_view.status_bar.load_run_button.isVisible).press("2", "Ctrl+L")
    assert window.read_saved_reviews() == {tile: "tumor"}
    assert window.project_view.answer_panel.label_buttons["tumor"].text() == "tumor [1]"


def test_run_comparison_shows_no_withdrawn_metric(window, trained, tmp_path):
    api.train(trained.directory, **FAST_TRAINING_OPTIONS, seed=1)
    window.open_project(trained.directory)
    add_table(
        window, write_csv(tmp_path / "ids.csv", "slide_id patient_id", [(f"s{i}", f"q{i % 4}") for i in range(8)])
    )
    assert "withdrawn" in window.project_view.status_bar.run_warnings.text()
    panel = window.project_view.runs_panel
    window.project_view.tabs.setCurrentWidget(panel)
    window.wait_until_idle(panel.compare_button.isEnabled).click_widget(panel.compare_button)
    assert "withdrawn" in panel.comparison_label.text() and "AUC" not in panel.comparison_label.text()
    assert "withdrawn" in panel.log_edit.toPlainText() and "AUC" not in panel.log_edit.toPlainText()


def test_provisional_run_is_offered_while_its_job_continues(window, trained, tmp_path):
    run_directory = trained.runs.get_current_run().directory
    snapshot = json.loads((run_directory / "snapshot.json").read_text())
    (run_directory / "snapshot.json").write_text(json.dumps(snapshot | {"is_provisional": True}))
    (trained.directory / "runs").rename(tmp_path / "runs")
    job = Job.create(trained, build_retrain_request(trained))
    job.register_worker()
    job.report_progress("Embedding", 0.2, None)
    status_bar = window.open_project(trained.directory).project_view.status_bar
    (tmp_path / "runs").rename(trained.directory / "runs")
    window.wait_until_idle(status_bar.load_run_button.isVisible)
    assert "provisional" in status_bar.load_run_button.text() and window.session.loaded_run is None
    window.click_widget(status_bar.load_run_button)
    assert status_bar.progress_bar.isVisible() and "Provisional" in status_bar.run_warnings.text()
    assert window.project_view.answer_panel.slide_details.text().startswith("Model (provisional)")


def test_project_without_a_table_is_labelled_and_trained(window, cohort, encoder, tmp_path, monkeypatch):
    api.init(directory := tmp_path / "p", slides=cohort / "slides")
    window.open_project(directory)
    assert "no classes" in window.project_view.answer_panel.question_label.text()
    dialog = window.open_dialog(window.project_view.target_bar.classes_button)
    window.enter_text(dialog.classes_edit, "tumor, normal")
    window.click_widget(dialog.confirm_button)
    window.press(*["Ctrl+2", "Down", "Ctrl+1", "Down"] * 4)
    api.embed(directory, encoder=encoder, shard="1/8")  # Selects the test's encoder for the project.
    monkeypatch.setattr(job_monitor, "start_job", run_job_in_process)
    window.press("Ctrl+R")
    window.wait_until_idle(lambda: window.controllers.job_monitor.overview.offered_run_id).press("Ctrl+L")
    assert [record.label for record in window.session.run_outputs.run.snapshot.cases] == ["tumor", "normal"] * 4
    assert window.project_view.layers.is_map_displayed


@pytest.mark.parametrize(("is_for_all", "expected_ids"), [(False, {"a"}), (True, {"a", "b"})])
def test_pixel_size_is_set_for_one_slide_or_all_that_lack_one(window, tmp_path, is_for_all, expected_ids):
    for name, mpp in (("a", None), ("b", None), ("c", 0.5)):
        write_svs(tmp_path / "slides" / f"{name}.svs", make_tissue(600, 500, ord(name)), mpp)
    api.init(tmp_path / "p", slides=tmp_path / "slides")
    dialog = open_slides_dialog(window.open_project(tmp_path / "p"), "pixel_size_button")
    window.enter_text(dialog.mpp_edit, "40x")
    window.click_widget(dialog.confirm_button)
    assert "not a pixel size" in dialog.error_label.text()
    window.enter_text(dialog.mpp_edit, "0,25")
    if is_for_all:
        window.click_widget(dialog.uncalibrated_option, RADIO_POSITION)
    window.click_widget(dialog.confirm_button)
    slides = Project(tmp_path / "p").slides.values()
    assert {slide.slide_id: slide.mpp for slide in slides if slide.mpp} == dict.fromkeys(expected_ids, 0.25)
    assert tuple(window.project_view.layers.slide_layer.scale) == (0.25, 0.25)
    assert "a.svs has no pixel size" not in window.project_view.slides_panel.intake_edit.toPlainText()


@pytest.mark.parametrize(("is_patient", "expected_ids"), [(False, {"s0"}), (True, {"s0", "s2"})])
def test_withdrawal_needs_a_click_on_its_button(window, trained, tmp_path, is_patient, expected_ids):
    api.init(trained.directory, write_csv(tmp_path / "ids.csv", "slide_id patient_id", [("s2", "p0")]))
    dialog = open_slides_dialog(window.open_project(trained.directory), "withdraw_button")
    window.type_keys(Qt.Key.Key_Return, "u")
    assert QApplication.activeModalWidget() is dialog and not Project(trained.directory).cohort.withdrawn_ids
    if is_patient:
        window.click_widget(dialog.patient_option, RADIO_POSITION)
    window.click_widget(dialog.confirm_button)
    assert set(trained.slides) - set(window.session.slide_order) == expected_ids and window.read_events() == []
    assert not expected_ids & {item.key.slide_id for item in window.session.worklist.items}


def test_withdrawn_patient_is_put_back(window, trained):
    api.withdraw_slides(trained.directory, "p3")
    dialog = open_slides_dialog(window.open_project(trained.directory), "withdraw_button")
    window.click_widget(dialog.reinstate_button)
    assert window.session.slide_order == list(trained.slides)
    assert not window.project_view.status_bar.run_warnings.isVisible()


@pytest.mark.parametrize("is_read_only", [False, True])
def test_rescan_shows_no_old_review_or_map(window, cohort, encoder, tmp_path, read_only, is_read_only):
    shutil.copytree(cohort / "slides", tmp_path / "slides")
    api.init(directory := tmp_path / "p", cohort / "labels.csv", tmp_path / "slides")
    api.embed(directory, encoder=encoder)
    api.train(directory, **FAST_TRAINING_OPTIONS)
    append_reviews(Project(directory), [(ReviewKey("s0", "tile", Box(224, 448, 224)), "tumor")])
    write_slide(tmp_path / "slides" / "s0.tif", draw_slide(np.random.default_rng(99), 5, 4, False)[0])
    read_only += [directory] * is_read_only
    window.open_project(directory).press("F")
    assert window.get_color_at(224 + 0.04 * 224, 560) != "#d55e00" and not window.project_view.layers.is_map_displayed
    window.press("G")
    assert window.read_saved_reviews().get(ReviewKey("s0", "quality")) == (None if is_read_only else "1")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "a.svs has no pixel size. Give its microns per pixel in an mpp column or with --mpp.",
            "a.svs has no pixel size. Enter it with Pixel size, in the Slides tab.",
        ),
        ("The negative class is normal (--negative changes that).", "The negative class is normal."),
        ("Tiles overlap. Give --tile-size.", "Tiles overlap."),
        ("Missing: '--, a--b and /data/rankmix run 1.", "Missing: '--, a--b and /data/rankmix run 1."),
    ],
)
def test_messages_name_no_command_or_option(message, expected):
    assert replace_command_hints(message) == expected
