"""The fixture that drives a real napari window."""

import numpy as np
import pytest
from qtpy.QtCore import QPoint, QPointF, Qt
from qtpy.QtGui import QKeySequence, QWheelEvent
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QOpenGLWidget

from napari_rankmix.gui.window import get_review_widget


class WindowDriver:
    """The real window, driven by key and mouse events sent to the canvas."""

    def __init__(self, viewer, qtbot):
        self.viewer, self.qtbot, self.widget = viewer, qtbot, get_review_widget(viewer)
        self.canvas = self.widget.window().findChild(QOpenGLWidget)

    def open_project(self, directory, reviewer="reader", blinded=False):
        self.widget.open_project(directory, reviewer, blinded)
        return self.wait_until_open()

    def wait_until_open(self):
        self.qtbot.waitUntil(
            lambda: self.widget.task_runner.is_idle and self.widget.project_view is not None, timeout=30_000
        )
        return self.wait_until_idle()

    @property
    def project_view(self):
        return self.widget.project_view

    @property
    def session(self):
        return self.project_view.session

    @property
    def controllers(self):
        return self.project_view.controllers

    def wait_until_idle(self, condition=lambda: True):
        self.qtbot.waitUntil(
            lambda: self.session.task_runner.is_idle and self.session.is_drawn and bool(condition()), timeout=120_000
        )
        self.qtbot.wait(30)
        return self

    def press(self, *keys):
        for key in keys:
            combination = QKeySequence(key)[0]
            self.qtbot.keyClick(self.canvas, combination.key(), combination.keyboardModifiers())
            self.wait_until_idle()

    def activate_window(self):
        self.canvas.window().activateWindow()
        self.qtbot.waitUntil(self.canvas.window().isActiveWindow)

    def type_keys(self, *keys):
        """Send keys through the window system, so that Qt routes them by focus. Characters are given as text."""
        for key in keys:
            target = QApplication.activeModalWidget() or self.canvas.window()
            QTest.keyClick(target.windowHandle(), key)
            self.qtbot.wait(30)

    def click_widget(self, widget, position=None):
        self.qtbot.mouseClick(widget, Qt.MouseButton.LeftButton, pos=position or widget.rect().center())
        self.wait_until_idle()

    def choose_item(self, combo_box, text):
        """Open the popup of `combo_box` with the mouse, and choose `text` by key. Do not wait for effects."""
        index = combo_box.findText(text)
        assert index >= 0, text
        self.qtbot.mouseClick(combo_box, Qt.MouseButton.LeftButton)
        for key in (Qt.Key.Key_Home, *[Qt.Key.Key_Down] * index, Qt.Key.Key_Return):
            self.qtbot.keyClick(combo_box.view(), key)

    def switch_target(self, name):
        self.choose_item(self.project_view.target_bar.target_selector, name)
        return self.wait_until_idle(lambda: self.session.project.target.name == name)

    def open_dialog(self, button):
        self.click_widget(button)
        return QApplication.activeModalWidget()

    def enter_text(self, edit, text):
        """Click `edit`, and replace its content by typing `text`."""
        self.qtbot.mouseClick(edit, Qt.MouseButton.LeftButton)
        self.qtbot.keyClick(edit, Qt.Key.Key_A, Qt.KeyboardModifier.ControlModifier)
        self.qtbot.keyClicks(edit, str(text))

    def turn_wheel(self, widget, notch_count):
        center = QPointF(widget.rect().center())
        event = QWheelEvent(
            center,
            widget.mapToGlobal(center),
            QPoint(),
            QPoint(0, 120 * notch_count),
            Qt.MouseButton.NoButton,
            Qt.KeyboardModifier.NoModifier,
            Qt.ScrollPhase.NoScrollPhase,
            False,
        )
        QApplication.sendEvent(widget, event)

    def read_events(self):
        return self.session.project.load_review_index().list_events()

    def to_screen_point(self, x, y):
        left, top, right, bottom = self.project_view.canvas_controller.get_view_bounds()
        return QPoint(
            round((x - left) / (right - left) * self.canvas.width()),
            round((y - top) / (bottom - top) * self.canvas.height()),
        )

    def drag(self, *points):
        """Press, move and release the left button along `points`, given as level-0 (x, y)."""
        first_point, *other_points = (self.to_screen_point(*point) for point in points)
        self.qtbot.mousePress(self.canvas, Qt.MouseButton.LeftButton, pos=first_point)
        for point in other_points:
            self.qtbot.wait(30)
            self.qtbot.mouseMove(self.canvas, point)
        self.qtbot.wait(30)
        self.qtbot.mouseRelease(self.canvas, Qt.MouseButton.LeftButton, pos=[first_point, *other_points][-1])
        self.wait_until_idle()

    def take_screenshot(self):
        self.viewer.screenshot(flash=False)
        return np.array(self.viewer.screenshot(flash=False)[..., :3], int)

    def get_color_at(self, x, y):
        return (
            self.canvas.window()
            .grab()
            .toImage()
            .pixelColor(self.canvas.mapTo(self.canvas.window(), self.to_screen_point(x, y)))
            .name()
        )

    def read_saved_reviews(self):
        review_index = self.session.project.load_review_index()
        return {key: label for key in review_index.list_keys() if (label := review_index.get_consensus(key))}


@pytest.fixture
def window(qtbot, monkeypatch, encoder):
    """`encoder` imports torchvision first: Triton's LLVM crashes if it is loaded after that of Mesa's renderer."""
    import napari
    from napari import settings

    monkeypatch.setattr(settings, "_SETTINGS", settings.NapariSettings(config_path=None))
    viewer = napari.Viewer()
    viewer.window.resize(1440, 900)
    driver = WindowDriver(viewer, qtbot)
    yield driver
    driver.widget.close_project()
    viewer.close()
