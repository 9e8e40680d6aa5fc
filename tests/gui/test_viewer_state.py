"""Deleted layers and closed docks can be restored, and closing the review restores napari's state."""

import gc

import numpy as np
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QApplication, QDockWidget

from napari_rankmix.gui.window import get_review_widget


def test_toggle_key_restores_a_deleted_map_layer(window, trained):
    layers = window.open_project(trained.directory).project_view.layers
    expected = window.take_screenshot()
    window.viewer.layers.remove(layers.map_layer)
    assert not np.array_equal(window.take_screenshot(), expected)
    window.press("H")
    assert np.array_equal(window.take_screenshot(), expected)


def test_deleted_slide_layer_is_restored_before_any_answer(window, trained):
    window.open_project(trained.directory).press("K")
    window.viewer.layers.clear()
    window.press("2")
    assert window.project_view.layers.is_slide_displayed and window.read_events() == []
    window.press("2")
    assert len(window.read_saved_reviews()) == 1


def test_button_restores_a_closed_cohort_dock(window, trained):
    project_view = window.open_project(trained.directory).project_view
    project_view.cohort_table.parent().parent().destroyOnClose()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    window.press("Down")
    assert project_view.show_cohort_button.isVisible() and not project_view.cohort_table.isVisible()
    window.click_widget(project_view.show_cohort_button)
    assert project_view.cohort_table.isVisible() and not project_view.show_cohort_button.isVisible()


def test_a_closed_review_can_be_opened_again(window, trained):
    window.open_project(trained.directory).widget.parent().destroyOnClose()
    window.widget = get_review_widget(window.viewer)
    gc.collect()
    window.open_project(trained.directory).press("G")
    assert len(window.read_events()) == 1


def test_closing_the_review_restores_the_viewer(window, trained):
    viewer, main_window, review_dock = window.viewer, window.canvas.window(), window.widget.parent()
    shapes = viewer.add_shapes(units=("um", "um"))

    def read_state():
        docks = [dock for dock in main_window.findChildren(QDockWidget) if dock is not review_dock]
        camera, scale_bar = viewer.scene.camera, viewer.canvas.overlays.scale_bar
        return (
            {dock.objectName() for dock in docks if dock.isVisible()},
            (list(viewer.layers), set(viewer.layers.selection)),
            (camera.zoom, camera.center, camera.mouse_pan, scale_bar.visible, scale_bar.box),
            (list(viewer.mouse_drag_callbacks), list(viewer.mouse_move_callbacks)),
            (gc.isenabled(), gc.get_freeze_count()),
        )

    expected = read_state()
    window.open_project(trained.directory).press("K", "B")
    review_dock.destroyOnClose()
    assert read_state() == expected
    window.qtbot.keyClick(window.canvas, "p")
    assert shapes.mode == "add_polygon" and trained.load_review_index().list_events() == []
