"""Elapsed time of `rankmix status` with 200,000 reviews, one line each. Usage: status.py [SLIDE_COUNT]"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from synthetic_projects import add_reviews, write_inputs
from timing import COMMAND

from napari_rankmix import api
from napari_rankmix.project.project import Project

REVIEW_COUNT = 200_000
REPEAT_COUNT = 7


def measure_status(project_directory, cache_directory):
    """Return the elapsed seconds of one `status` command."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory)}
    command = [sys.executable, "-c", COMMAND, "status", project_directory]
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, env=environment)
    return time.perf_counter() - start


def print_times(title, seconds):
    print(f"{title}: median {statistics.median(seconds):.2f} s, best {min(seconds):.2f} s", flush=True)


with tempfile.TemporaryDirectory() as temporary_directory:
    directory, slide_count = Path(temporary_directory), int(sys.argv[1]) if sys.argv[1:] else 400
    project_directory, repeats = directory / "project", range(REPEAT_COUNT)
    write_inputs(directory, [2 * REVIEW_COUNT // slide_count] * slide_count, 16)
    api.init(project_directory, directory / "labels.csv")
    api.import_features(project_directory, directory / "features")
    print_times("No reviews", [measure_status(project_directory, directory / "cache") for _ in repeats])
    add_reviews(Project(project_directory), REVIEW_COUNT)
    print_times("First call", [measure_status(project_directory, directory / f"cache{index}") for index in repeats])
    print_times("Later calls", [measure_status(project_directory, directory / "cache0") for _ in repeats])
    seconds = []
    for _ in repeats:
        add_reviews(Project(project_directory), slide_count)
        seconds.append(measure_status(project_directory, directory / "cache0"))
    print_times(f"After {slide_count} more reviews", seconds)
