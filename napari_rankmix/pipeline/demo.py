"""The demo project: synthetic slides with planted lesions, label errors and blur."""

from pathlib import Path

import numpy as np

from napari_rankmix.domain.atomic import atomic_output_path
from napari_rankmix.domain.cohort_changes import CohortChange
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.formats.csv_output import write_table
from napari_rankmix.pipeline.exports.figures import create_slide_figure
from napari_rankmix.pipeline.ingest.initialization import initialize_project
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.cohort_log import CohortLog
from napari_rankmix.project.project import Project
from napari_rankmix.project.settings import SETTINGS_FILE_NAME
from napari_rankmix.slides.synthetic import draw_slide, write_slide

SLIDE_COUNT = 24
MISLABELED_INDICES = (3, 11)
"""A slide with a lesion that is labelled normal, and one without that is labelled tumor."""
BLUR_PX_BY_INDEX = {5: 0.8, 12: 0.8, 16: 2.2, 20: 2.2}
MARKER_FILE_NAME = "SYNTHETIC.txt"


def create_demo(directory: Path, progress: Progress = ignore_progress) -> Project:
    """Render the slides and create their project in `directory`. An existing demo is reopened unchanged."""
    is_demo = (directory / MARKER_FILE_NAME).exists()
    if directory.is_file() or (directory.exists() and any(directory.iterdir()) and not is_demo):
        raise RankmixError(f"Invalid folder={str(directory)!r}: it holds other files. Use a new or empty directory.")
    if (directory / SETTINGS_FILE_NAME).exists():
        return Project(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / MARKER_FILE_NAME).write_text(
        "These slides are drawn by a program, and their labels are simulated.\n", "utf-8"
    )
    rows = []
    for index in range(SLIDE_COUNT):
        progress("Drawing synthetic slides", index / SLIDE_COUNT)
        slide_id, has_lesion = f"synthetic-{index + 1:02d}", index % 5 in (0, 3)
        write_slide(
            directory / "slides" / f"{slide_id}.tif",
            draw_slide(np.random.default_rng(index), 8, 7, has_lesion, BLUR_PX_BY_INDEX.get(index, 0))[0],
        )
        label = "tumor" if has_lesion != (index in MISLABELED_INDICES) else "normal"
        rows.append([slide_id, f"P{index + 1:02d}", label, "B" if index in BLUR_PX_BY_INDEX else "A"])
    write_table(directory / "labels.csv", ["slide_id", "patient_id", "label", "site"], rows)
    initialize_project(directory, [directory / "labels.csv"], directory / "slides")
    CohortLog(directory).append_change(CohortChange(is_synthetic=True))
    return Project(directory)


def write_demo_figure(project: Project) -> None:
    """Write the figure of the first slide, for the current run, to `demo.png` in the project."""
    with atomic_output_path(project.directory / "demo.png") as temporary_path:
        create_slide_figure(RunOutputs.load(project), next(iter(project.slides))).savefig(temporary_path, format="png")
