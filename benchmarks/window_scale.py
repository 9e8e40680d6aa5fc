"""Latency of every window action, on a project from scale.py. Usage: window_scale.py PROJECT"""

import resource
import shutil
import sys
from functools import partial
from pathlib import Path

from qtpy.QtCore import Qt
from synthetic_projects import evict_page_cache
from window_driver import WindowDriver, run_event_loop

from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.project.filenames import make_file_stem

Key, CONTROL = Qt.Key, Qt.KeyboardModifier.ControlModifier
project_directory = Path(sys.argv[1])
shutil.rmtree(project_directory / "reviews" / make_file_stem("timed"), ignore_errors=True)
driver = WindowDriver(project_directory)
project_view, session, gallery = driver.project_view, driver.session, driver.project_view.gallery_panel


def time_key_presses(title, key, count=8, **options):
    driver.print_latencies(title, [driver.time_key_press(key, **options) for _ in range(count)])


def time_uncached_action(title, action):
    evict_page_cache(project_directory)
    driver.reset_heartbeats()
    milliseconds = driver.time_until_idle(action)
    run_event_loop(0.05)
    driver.print_latencies(title, [milliseconds])


def show_cohort_gallery():
    gallery.scope.setCurrentIndex(1)
    gallery.refresh()


def select_half_slide():
    tiles = session.loaded_slide.outputs.tiles
    session.select_boxes(
        project_view.canvas_controller.find_tiles_under(
            [tiles.xy[0], *[tiles.xy.max(axis=0) * (1, y_factor) for y_factor in (0, 1)]], "lasso"
        )
    )


time_uncached_action("Worklist", session.refresh_worklist)
session.worklist.items[:] = [item for item in session.worklist.items if item.key.box]
driver.time_key_press(Key.Key_J)
time_key_presses("Label to next tile", Key.Key_1, 20)
time_key_presses("Undo", Key.Key_Z, 4, modifier=CONTROL)
time_key_presses(
    "Reviewed map",
    Key.Key_2,
    4,
    is_done=lambda: not session.is_loading and session.task_runner.is_channel_idle("reviewed map"),
)
time_key_presses("Grade", Key.Key_G, 3)
time_key_presses("Next slide", Key.Key_Down)
time_key_presses("Zoom", Key.Key_Plus, 4)
time_key_presses("Hide the map", Key.Key_H, 4)
time_uncached_action("Agreement map with its curve", driver.controllers.overlay.select_next_overlay)
driver.time_key_press(Key.Key_J)
time_key_presses("Label under that map", Key.Key_1)
driver.controllers.overlay.select_next_overlay()
time_uncached_action("Gallery of the slide", project_view.show_gallery)
time_uncached_action("Gallery of the cohort", show_cohort_gallery)
time_uncached_action("More like this", gallery.show_similar)
driver.time_until_idle(partial(session.navigate_to, ReviewKey("s1", "slide")))
time_uncached_action("Lasso around half a slide", select_half_slide)
time_key_presses("Label all of that", Key.Key_1, 1)
time_key_presses("Undo all of that", Key.Key_Z, 1, modifier=CONTROL)
panels = {"Runs": project_view.runs_panel, "Slides": project_view.slides_panel, "Readers": project_view.reviewers_panel}
for name, panel in panels.items():
    time_uncached_action(f"{name} tab", partial(project_view.tabs.setCurrentWidget, panel))
time_uncached_action("Did my review help?", project_view.runs_panel.compare_runs)
time_uncached_action("Blinded reading", partial(project_view.reviewers_panel.blinded_checkbox.setChecked, True))
print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")
driver.close()
