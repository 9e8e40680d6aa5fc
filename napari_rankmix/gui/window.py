"""Creation of a napari window with the review widget."""

import sys
from pathlib import Path
from typing import Any

import napari
from napari.settings import get_settings

from napari_rankmix.gui.docks import LayerDockHider
from napari_rankmix.gui.review_widget import ReviewWidget

WINDOW_SIZE_PX = (1440, 900)
SWITCH_INTERVAL_SECONDS = 0.0005
"""How long the UI thread waits for the GIL of a busy worker thread, at each of its many calls into Qt."""


def get_review_widget(viewer: Any) -> ReviewWidget:
    """Return the review widget of `viewer`, adding its dock if necessary."""
    return viewer.window.add_plugin_dock_widget("napari-rankmix", "Review")[1]


def open_window(
    project_directory: Path | None, reviewer: str | None = None, blinded: bool = False, target: str | None = None
) -> tuple[Any, ReviewWidget]:
    """Show a new viewer, opening the project if one is given. Return the viewer and its review widget."""
    viewer = napari.Viewer(title="RankMix", show=False)
    widget = get_review_widget(viewer)
    viewer.show()
    LayerDockHider(widget.window(), widget)
    screen_size = widget.screen().availableSize()
    widget.window().statusBar().hide()
    viewer.window.resize(min(WINDOW_SIZE_PX[0], screen_size.width()), min(WINDOW_SIZE_PX[1], screen_size.height()))
    if screen_size.width() <= WINDOW_SIZE_PX[0] or screen_size.height() <= WINDOW_SIZE_PX[1]:
        widget.window().showMaximized()
    if project_directory:
        widget.open_project(project_directory, reviewer, blinded, target)
    return viewer, widget


def run_window(project_directory: Path | None, reviewer: str | None, blinded: bool, target: str | None = None) -> None:
    """Call `open_window`, and run the Qt event loop until the window is closed."""
    application = get_settings().application
    # napari saves the window layout on closing; restore the user's own afterwards.
    saved_window_settings = {
        name: getattr(application, name) for name in type(application).model_fields if name.startswith("window_")
    }
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    try:
        open_window(project_directory, reviewer, blinded, target)
        napari.run()
    finally:
        sys.setswitchinterval(switch_interval)
        application.update(saved_window_settings)
