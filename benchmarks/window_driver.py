"""Drive the real window and measure latencies. Drawing is disabled, since there may be no GPU."""

import sys
import time

import numpy as np
from qtpy.QtCore import QEventLoop, Qt, QTimer
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QOpenGLWidget
from vispy.scene import SceneCanvas

from napari_rankmix.gui.window import SWITCH_INTERVAL_SECONDS, open_window

REVIEW_SECONDS = 0.4
"""A fast reviewer's time for each tile."""


def run_event_loop(seconds):
    """Process Qt events for `seconds`."""
    QTimer.singleShot(round(1000 * seconds), (loop := QEventLoop()).quit)
    loop.exec()


class WindowDriver:
    """A window on a project, with a heartbeat timer that detects blocking of the event loop."""

    def __init__(self, project_directory):
        SceneCanvas._draw_scene = lambda *_, **__: None
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        self.viewer, self.widget = open_window(None)
        self.canvas = self.widget.window().findChild(QOpenGLWidget)
        run_event_loop(2)
        self._heartbeat_times, self._heartbeat_timer = [time.perf_counter()], QTimer(interval=2)
        self._heartbeat_timer.timeout.connect(lambda: self._heartbeat_times.append(time.perf_counter()))
        self._heartbeat_timer.start()
        open_time = self.time_action(
            lambda: self.widget.open_project(project_directory, "timed"),
            lambda: self.widget.project_view and self.widget.project_view.session.loaded_slide,
        )
        self.project_view = self.widget.project_view
        self.session, self.controllers = self.project_view.session, self.project_view.controllers
        self.print_latencies("Opening the project", [open_time])
        self.time_until_idle()

    def time_action(self, action, is_done=lambda: True):
        """Return the milliseconds from `action` until `is_done()`, and until napari has sliced its layers."""
        start = time.perf_counter()
        action()
        while not is_done():
            run_event_loop(0.001)
        self.canvas.repaint()
        return 1000 * (time.perf_counter() - start)

    def time_until_idle(self, action=lambda: None):
        """Return the milliseconds from `action` until all background tasks have finished."""
        return self.time_action(action, lambda: self.session.task_runner.is_idle)

    def time_key_press(self, key, is_done=None, modifier=Qt.KeyboardModifier.NoModifier):
        """Return the milliseconds from `key` until `is_done()`, by default the redraw; then pause as a reviewer."""
        milliseconds = self.time_action(
            lambda: QTest.keyClick(self.canvas, key, modifier), is_done or (lambda: self.session.is_drawn)
        )
        run_event_loop(REVIEW_SECONDS)
        return milliseconds

    def print_latencies(self, title, times):
        """Print percentiles of `times`, in milliseconds, and the longest heartbeat gap since the last reset."""
        max_block_time = 1000 * np.diff([*self._heartbeat_times, time.perf_counter()]).max()
        median, p95 = np.percentile(times, [50, 95])
        print(f"{title}: median {median:.0f} ms, p95 {p95:.0f} ms; longest block {max_block_time:.0f} ms", flush=True)
        self.reset_heartbeats()

    def reset_heartbeats(self):
        self._heartbeat_times[:] = [time.perf_counter()]

    def close(self):
        self.widget.close_project()
        self.viewer.close()
