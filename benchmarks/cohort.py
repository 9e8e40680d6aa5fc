"""CPU time to derive a cohort of 10,000 slides and 200 columns, after 1 to 5 versions of its table. No arguments."""

import csv
import tempfile
import time
from pathlib import Path

import numpy as np

from napari_rankmix import api
from napari_rankmix.project.project import Project

SLIDE_COUNT, COLUMN_COUNT, VERSION_COUNT = 10_000, 200, 5


def write_table(path, seed):
    """Write two slides for each patient, a label, a site, a second outcome, and random numbers in the other columns."""
    values = np.random.default_rng(seed).uniform(0, 100, (SLIDE_COUNT, COLUMN_COUNT - 5)).round(2).tolist()
    header = ["slide_id", "patient_id", "label", "site", "er", *(f"value_{index}" for index in range(len(values[0])))]
    rows = (
        [f"s{i}", f"p{i // 2}", "normal" if i // 2 % 3 else "tumor", "AB"[i % 2], "+-"[i // 6 % 2], *values[i]]
        for i in range(SLIDE_COUNT)
    )
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def measure_cpu_seconds(function, *arguments):
    """Return the CPU time of one call."""
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def derive_slides(directory, target):
    """Open the project and derive every slide's label and fold, as each command does."""
    return Project(directory, target).slides


with tempfile.TemporaryDirectory() as temporary_directory:
    project_directory = Path(temporary_directory) / "project"
    for version in range(1, VERSION_COUNT + 1):
        table_path = write_table(Path(temporary_directory) / "table.csv", version)
        init_seconds = measure_cpu_seconds(api.init, project_directory, table_path)
        label_seconds, column_seconds = (
            np.median([measure_cpu_seconds(derive_slides, project_directory, target) for _ in range(3)])
            for target in (None, "er")
        )
        print(
            f"{version} versions: init {init_seconds:.1f} s; deriving {label_seconds:.2f} s, "
            f"or {column_seconds:.2f} s for a column without stored folds"
        )
