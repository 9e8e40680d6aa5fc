"""Project writes from the window are queued and always complete."""

import gc
import threading

from factories import FAST_TRAINING_OPTIONS, wait_until
from qtpy.QtCore import Qt

from napari_rankmix import api
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.project.project import Project
from napari_rankmix.workspace.session import Session


def test_three_queued_tissue_rules_are_all_written(window, trained):
    session, rule_selector = (
        window.open_project(trained.directory).session,
        window.project_view.slides_panel.rule_selector,
    )
    window.project_view.tabs.setCurrentWidget(window.project_view.slides_panel)
    write_gate = threading.Event()
    session.change_project(lambda: [str(write_gate.wait(100))])
    for slide_id in ("s1", "s2", "s3"):
        session.navigate_to(ReviewKey(slide_id, "slide"))
        window.qtbot.waitUntil(lambda: session.is_drawn, timeout=30_000)
        window.qtbot.mouseClick(rule_selector, Qt.MouseButton.LeftButton)
        for key in (Qt.Key.Key_End, Qt.Key.Key_Return):
            window.qtbot.keyClick(rule_selector.view(), key)
    write_gate.set()
    window.wait_until_idle()
    rules = {slide_id: slide.tissue for slide_id, slide in Project(trained.directory).slides.items()}
    assert rules == dict.fromkeys(rules, "auto") | dict.fromkeys(("s1", "s2", "s3"), "all")


def test_closing_cancels_no_queued_write(bags):
    session, write_gate, completed = Session(bags, "reader"), threading.Event(), []
    for index in range(3):
        session.change_project(lambda index=index: write_gate.wait(100) and completed.append(index))
    session.close()
    write_gate.set()
    wait_until(lambda: completed == [0, 1, 2], 10)


def test_project_write_does_not_load_a_finished_run(bags):
    session = Session(bags, "reader")
    api.train(bags.directory, **FAST_TRAINING_OPTIONS)
    session.change_project(list)
    wait_until(lambda: session.task_runner.dispatch_results() or session.task_runner.is_idle)
    assert bags.runs.get_current_run() and session.run_outputs.run is None


def test_opening_a_project_leaves_a_disabled_garbage_collector_disabled(bags):
    gc.disable()
    try:
        Session(bags, "reader")
        assert not gc.isenabled()
    finally:
        gc.enable()
