"""Each target has its own keys, answers and run, and no answer reaches another target."""

import threading

import pytest
from factories import write_csv
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.project.project import Project
from napari_rankmix.workspace import job_monitor

TILE = ReviewKey("s0", "tile", Box(448, 224, 224))


@pytest.fixture
def project(trained, tmp_path):
    """Return `trained` with a table of patients whose column `msi` is not yet a target."""
    rows = [(f"p{index}", "MSS" if index < 4 else "MSI-H", f"secret {index}") for index in range(8)]
    api.init(trained.directory, write_csv(tmp_path / "clinical.csv", "patient_id msi note", rows))
    return Project(trained.directory)


def click_tile(window):
    window.press("F")
    window.drag((500, 300))


def read_answers(project, target):
    review_index = Project(project.directory, target).load_review_index()
    return {key: label for key in review_index.list_keys() if (label := review_index.get_consensus(key))}


def test_keys_cohort_list_and_map_follow_the_target(window, project):
    window.open_project(project.directory).switch_target("msi")
    view = window.project_view
    assert [view.cohort_table.model().index(0, column).data() for column in range(3)] == ["s0", "MSS", ""]
    assert not view.layers.is_map_displayed and view.answer_panel.label_buttons["MSI-H"].text() == "MSI-H [2]"
    click_tile(window)
    window.press("2", "Ctrl+2")
    assert read_answers(project, "msi") == {TILE: "MSI-H", ReviewKey("s0", "slide"): "MSI-H"}
    assert read_answers(project, "label") == {}
    assert window.switch_target("label").project_view.layers.map_layer.name == "Reviewed map: tumor"


def test_retrain_is_for_the_displayed_target(window, project, monkeypatch):
    requests = []
    monkeypatch.setattr(job_monitor, "start_job", lambda _, request: requests.append(request))
    window.open_project(project.directory).switch_target("msi").press("Ctrl+R")
    assert [request.target for request in requests] == ["msi"]


def test_keys_during_a_switch_change_no_review(window, project):
    click_tile(window.open_project(project.directory))
    window.press("2")
    write_gate = threading.Event()
    window.session.task_runner.queue_write(lambda: write_gate.wait(100), lambda _: None)
    window.choose_item(window.project_view.target_bar.target_selector, "msi")
    for key in "1zg":
        window.qtbot.keyClick(window.canvas, key)
    write_gate.set()
    window.wait_until_idle(lambda: window.session.project.target.name == "msi")
    assert len(window.read_events()) == 1 and read_answers(project, "label") == {TILE: "tumor"}


def test_undo_and_redo_stay_within_the_target(window, project):
    click_tile(window.open_project(project.directory))
    window.press("2", "Ctrl+1", "Ctrl+Z")
    window.switch_target("msi").press("Ctrl+Shift+Z", "Ctrl+Z")
    assert (read_answers(project, "label"), read_answers(project, "msi")) == ({TILE: "tumor"}, {})


def test_target_is_remembered_unless_another_is_requested(window, project):
    window.open_project(project.directory).switch_target("msi").widget.close_project()
    assert window.open_project(project.directory).session.project.target.name == "msi"
    window.widget.close_project()
    window.widget.open_project(project.directory, "reader", target="label")
    assert window.wait_until_open().session.project.target.name == "label"


def test_blinded_reviewer_sees_no_columns_and_stays_blinded_after_a_switch(window, project):
    api.set_target(project.directory, "status", column="msi")
    selector = window.open_project(project.directory, "second", True).project_view.target_bar.target_selector
    assert {selector.itemText(index) for index in range(selector.count())} == {"label", "status", "quality"}
    view = window.switch_target("status").project_view
    assert not view.target_bar.classes_button.isVisible() and not view.target_bar.new_button.isVisible()
    assert [view.cohort_table.model().index(0, column).data() for column in range(3)] == ["Slide 1", "", ""]
    window.press("Ctrl+2")
    assert [(event.target, event.blinded) for event in window.read_events()] == [("status", True)]


def test_new_target_with_a_renamed_value_and_a_tile_only_class(window, project):
    dialog = window.open_dialog(window.open_project(project.directory).project_view.target_bar.new_button)
    window.enter_text(dialog.name_edit, "mmr")
    window.enter_text(dialog.tile_classes_edit, "necrosis")
    window.choose_item(dialog.column_selector, "msi")
    dialog.activateWindow()
    window.wait_until_idle(dialog.isActiveWindow)
    (row,) = {item.row() for item in dialog.value_table.findItems("MSS", Qt.MatchFlag.MatchExactly)}
    cell = dialog.value_table.visualItemRect(dialog.value_table.item(row, 2))
    window.click_widget(dialog.value_table.viewport(), cell.center())
    window.enter_text(dialog.value_table.focusWidget(), "proficient")
    window.click_widget(dialog.confirm_button)
    target = window.session.project.target
    assert (target.name, target.classes, target.negative) == ("mmr", ("proficient", "MSI-H"), "proficient")
    assert window.project_view.answer_panel.label_buttons["necrosis"].text() == "necrosis [3]"
    click_tile(window)
    window.press("3", "Ctrl+3")
    assert read_answers(project, "mmr") == {TILE: "necrosis"}


def test_refused_target_keeps_the_dialog_open_and_typing_records_nothing(window, project):
    click_tile(window.open_project(project.directory))
    dialog = window.open_dialog(window.project_view.target_bar.new_button)
    window.enter_text(dialog.name_edit, "Label")
    window.enter_text(dialog.classes_edit, "1, 2")
    window.turn_wheel(dialog.column_selector, -1)
    window.click_widget(dialog.confirm_button)
    assert "already a target" in dialog.error_label.text() and dialog.column_selector.currentIndex() == 0
    window.click_widget(dialog.cancel_button)
    assert QApplication.activeModalWidget() is None and window.read_events() == []


def test_class_that_sorts_first_leaves_stored_scores_and_votes_with_their_classes(window, trained):
    window.open_project(trained.directory).press("K")
    tile, expected_details = window.session.selection[0], window.project_view.answer_panel.tile_details.text()
    expected_suggestion = window.controllers.reviews.get_suggestion()
    dialog = window.open_dialog(window.project_view.target_bar.classes_button)
    window.enter_text(dialog.classes_edit, "adenoma")
    window.click_widget(dialog.confirm_button)
    view = window.project_view
    assert view.answer_panel.label_buttons["adenoma"].text() == "adenoma [2]"
    assert view.answer_panel.tile_details.text() == expected_details and "tumor score" in expected_details
    assert view.layers.map_layer.name == "Reviewed map: tumor"
    window.press("Return")
    assert window.read_saved_reviews() == {tile: expected_suggestion}
