"""Review latencies in the real window, excluding drawing. Usage: window.py DIRECTORY BIG_SLIDE

The project has 1,000 slides, the first with 120,000 tiles, and 200,000 reviews. It is made once, in DIRECTORY.
"""

import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from qtpy.QtCore import Qt
from synthetic_projects import add_reviews, link_slides, write_inputs
from timing import time_command
from window_driver import REVIEW_SECONDS, WindowDriver, run_event_loop

from napari_rankmix import api
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.pipeline.worklist import WorklistFilter
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.project import Project


def create_large_project(directory, slide_path):
    write_inputs(directory, [120_000] + [1000] * 999, 512, slide_path)
    api.init(project_directory := directory / "project", directory / "labels.csv")
    api.import_features(project_directory, directory / "features")
    shutil.rmtree(directory / "features")
    link_slides(project_directory, directory / "slides")
    add_reviews(Project(project_directory), 200_000)
    for command in ("train", "ensemble"):  # In this process, their memory would count as the window's.
        time_command(command, project_directory)


def time_labeling(title, worklist_filter):
    driver.print_latencies(
        f"{title}, making the worklist", [driver.time_until_idle(lambda: session.refresh_worklist(worklist_filter))]
    )
    session.worklist.items[:] = [item for item in session.worklist.items if item.key.box]
    driver.time_key_press(Qt.Key.Key_J)
    driver.print_latencies(f"{title}, label key to next tile", [driver.time_key_press(Qt.Key.Key_1) for _ in range(60)])


directory = Path(sys.argv[1])
if not directory.exists():
    create_large_project(directory, sys.argv[2])
shutil.rmtree(directory / "project" / "reviews" / make_file_stem("timed"), ignore_errors=True)
driver = WindowDriver(directory / "project")
session, job_monitor = driver.session, driver.controllers.job_monitor
for title in ("Idle", "While training"):
    time_labeling(f"{title}, across the cohort", WorklistFilter())
    time_labeling(f"{title}, on the big slide", WorklistFilter(slide_id="s0"))
    map_times = []
    for _ in range(10):
        map_times.append(
            driver.time_key_press(Qt.Key.Key_2, lambda: session.task_runner.is_channel_idle("reviewed map"))
        )
        assert driver.project_view.layers.overlay_image.title.startswith("Reviewed map")
    driver.print_latencies(f"{title}, reviewed map on the big slide", map_times)
    switch_times = []
    for slide_id in [f"s{index}" for index in np.random.default_rng(len(title)).integers(1, 1000, 18)] + ["s0"]:
        switch_times.append(
            driver.time_action(
                partial(session.navigate_to, ReviewKey(slide_id, "slide")), lambda: not session.is_loading
            )
        )
        run_event_loop(REVIEW_SECONDS)
    driver.print_latencies(f"{title}, switching slides (to the big one {switch_times[-1]:.0f} ms)", switch_times)
    if title == "Idle":
        job_monitor.retrain(session.run_outputs.run.recipe.with_updates(epochs=1000, max_steps=10**6))
        driver.time_action(
            lambda: None,
            lambda: job_monitor.overview.active_job and job_monitor.overview.active_job.activity == "Training",
        )
        driver.reset_heartbeats()
print(f"Memory after some 150 slides: {psutil.Process().memory_info().rss / 1e9:.2f} GB")
job_monitor.cancel_job(job_monitor.overview.active_job.id)
driver.close()
