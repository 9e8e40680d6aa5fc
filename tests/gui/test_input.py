"""Only a deliberate key or click, on an item that has been drawn, records a review."""

import getpass

from factories import append_reviews
from qtpy.QtCore import QEvent, Qt
from qtpy.QtGui import QKeyEvent
from qtpy.QtWidgets import QAbstractSpinBox, QApplication, QComboBox, QInputDialog

from napari_rankmix.analysis.worklist import REASON_CONTRADICTED, WorklistItem
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.workspace.item_cursor import ItemCursor


def open_first_tile(window, project, reviewer="reader"):
    window.open_project(project.directory, reviewer).activate_window()
    window.press("K")
    return window.session.selection[0]


def test_keys_in_an_open_menu_operate_the_menu(window, trained):
    open_first_tile(window, trained)
    menu_bar = window.canvas.window().menuBar()
    file_action = menu_bar.actions()[0]
    window.click_widget(menu_bar, menu_bar.actionGeometry(file_action).center())
    assert QApplication.activePopupWidget() is file_action.menu()
    window.type_keys("u", "2", Qt.Key.Key_Escape, Qt.Key.Key_Escape)
    assert QApplication.activePopupWidget() is None and window.read_events() == []


def test_keys_in_the_console_are_typed_until_a_panel_is_clicked(window, trained):
    tile = open_first_tile(window, trained)
    window.press("Ctrl+Shift+C")
    qt_viewer = window.viewer.window._qt_viewer
    window.qtbot.waitUntil(qt_viewer.dockConsole.isVisible, timeout=60_000)
    console = qt_viewer.console
    window.qtbot.waitUntil(lambda: "In [" in console._control.toPlainText(), timeout=60_000)
    window.click_widget(console._control.viewport())
    console._control.setFocus()
    window.type_keys(*"sum([1,2])")
    assert console.input_buffer == "sum([1,2])" and window.read_events() == []
    window.click_widget(window.project_view.answer_panel.question_label)
    window.type_keys("2")
    assert window.read_saved_reviews() == {tile: "tumor"}


def test_selected_shapes_layer_receives_keys_and_clicks(window, trained):
    tile = open_first_tile(window, trained)
    shapes = window.viewer.add_shapes(units=("um", "um"))
    window.canvas.setFocus()
    window.drag((tile.box.x + 300, tile.box.y + 100))
    window.type_keys("p")
    assert shapes.mode == "add_polygon" and window.session.selection == (tile,) and window.read_events() == []
    window.click_widget(window.project_view.answer_panel.question_label)
    window.type_keys("p")
    assert window.read_saved_reviews() == {ReviewKey("s0", "quality"): "3"}


def test_typing_a_name_and_enter_records_nothing(window, trained):
    open_first_tile(window, trained)
    reviewers_panel = window.project_view.reviewers_panel
    window.project_view.tabs.setCurrentWidget(reviewers_panel)
    reviewers_panel.name_edit.setFocus()
    reviewers_panel.name_edit.selectAll()
    window.type_keys(*"gus2", Qt.Key.Key_Return)
    assert window.session.reviewer.name == "gus2" and window.read_events() == []
    window.wait_until_idle().type_keys("2")
    assert [event.reviewer for event in window.read_events()] == ["gus2"]


def test_auto_repeat_records_one_review(window, trained):
    """X11 repeats a key as a release and a press with one timestamp, and Qt does not flag every pair."""
    tile = open_first_tile(window, trained)

    def send_event(event_type, is_flagged):
        event = QKeyEvent(event_type, Qt.Key.Key_2, Qt.KeyboardModifier.NoModifier, "2", is_flagged)
        QApplication.sendEvent(window.canvas, event)

    send_event(QEvent.Type.KeyPress, False)
    for is_flagged in (True, False, False, True, False):
        window.wait_until_idle()
        send_event(QEvent.Type.KeyRelease, is_flagged)
        send_event(QEvent.Type.KeyPress, is_flagged)
    send_event(QEvent.Type.KeyRelease, False)
    assert window.wait_until_idle().read_saved_reviews() == {tile: "tumor"}
    window.press("2")
    assert len(window.read_saved_reviews()) == 2


def test_an_item_is_not_answered_before_it_is_drawn(window, trained):
    tile = open_first_tile(window, trained)
    for key in "12xu":
        window.qtbot.keyClick(window.canvas, key)
    assert (
        window.wait_until_idle().read_saved_reviews() == {tile: "normal"}
        and "ignored" in window.project_view.status_bar.message_label.text()
    )


def test_mouse_wheel_changes_no_control_value(window, trained):
    project_view = window.open_project(trained.directory).project_view
    controls = [*project_view.findChildren((QComboBox, QAbstractSpinBox)), project_view.target_bar.target_selector]

    def read_values():
        return [control.currentIndex() if isinstance(control, QComboBox) else control.value() for control in controls]

    expected = read_values()
    assert {
        project_view.answer_panel.slide_label_selector,
        project_view.slides_panel.rule_selector,
        project_view.runs_panel.form["after"].native,
    } < set(controls)
    for notch_count in (1, -1):
        for control in controls:
            window.turn_wheel(control, notch_count)
        assert read_values() == expected
    assert window.wait_until_idle().read_events() == []


def test_only_slide_keys_answer_a_slide_item(window, trained):
    slide, tile = ReviewKey("s1", "slide"), ReviewKey("s2", "tile", Box(224, 224, 224))
    session = window.open_project(trained.directory).session
    session.go_to_item(
        ItemCursor([WorklistItem(slide, REASON_CONTRADICTED), WorklistItem(tile, REASON_CONTRADICTED)]), 0
    )
    window.wait_until_idle().press("2", "1", "Return", "A", "X", "C")
    window.click_widget(window.project_view.answer_panel.label_buttons["tumor"])
    assert window.read_events() == [] and "whole slide" in window.project_view.status_bar.message_label.text()
    window.press("Ctrl+2")
    assert window.read_saved_reviews() == {slide: "tumor"} and session.selection == (tile,)


def test_a_name_is_asked_for_before_the_first_answer(window, trained):
    tile = open_first_tile(window, trained, reviewer=None)
    window.type_keys("2")
    dialog = window.project_view.findChild(QInputDialog)
    assert dialog.isVisible() and getpass.getuser() not in dialog.textValue()
    window.qtbot.keyClicks(dialog.focusWidget(), "gus")
    window.qtbot.keyClick(dialog.focusWidget(), Qt.Key.Key_Return)
    assert window.wait_until_idle().read_events() == []
    window.press("2")
    assert [(event.reviewer, *event.reviews) for event in window.read_events()] == [("gus", (tile, "tumor"))]


def test_a_name_in_another_case_is_the_existing_reviewer(window, trained):
    append_reviews(trained, [(ReviewKey("s1", "quality"), "1")], "Ana")
    open_first_tile(window, trained, reviewer=" ana")
    window.press("2")
    assert [event.reviewer for event in window.read_events()] == ["Ana", "Ana"]
