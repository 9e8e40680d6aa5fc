"""napari reader and sample data contributions. Imports are lazy, because napari queries every reader for every file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from napari_rankmix.slides.files import is_slide

LayerData = tuple[Any, ...]


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """Return the reader of a slide file or a project, or None for any other `path`."""
    if not isinstance(path, str):
        return None
    if Path(path).name == "project.toml" or (Path(path) / "project.toml").is_file():
        return _read_project
    return read_slide if is_slide(Path(path)) else None


def read_slide(path: str) -> list[LayerData]:
    """Return the slide at `path` as one lazy RGB image layer, scaled in microns if it is calibrated."""
    from napari.utils import progress

    from napari_rankmix.gui.coordinates import UNITS
    from napari_rankmix.slides.opening import open_slide
    from napari_rankmix.slides.zarr_levels import create_zarr_levels

    progress_bars: list[Any] = []

    def report_progress(activity: str, fraction: float) -> None:
        progress_bars[:] = progress_bars or [progress(total=100, desc="Building the slide's overview")]
        progress_bars[0].update(int(100 * fraction) - progress_bars[0].n)

    try:
        pyramid = open_slide(Path(path), display=True, progress=report_progress)
    finally:
        for bar in progress_bars:
            bar.close()
    levels, mpp = create_zarr_levels(pyramid), pyramid.source.mpp
    layer_options = {
        "name": Path(path).name + " (uncalibrated)" * (not mpp),
        "rgb": True,
        "multiscale": len(levels) > 1,
    }
    layer_options |= {"contrast_limits": (0, 255), "interpolation2d": "linear"} | (
        {"scale": (mpp, mpp), "units": UNITS} if mpp else {}
    )
    return [(levels if len(levels) > 1 else levels[0], layer_options, "image")]


def create_sample_slide() -> list[LayerData]:
    """Return a synthetic slide as one RGB image layer."""
    import numpy as np

    from napari_rankmix.gui.coordinates import UNITS
    from napari_rankmix.slides.synthetic import MPP, draw_slide

    pixels = draw_slide(np.random.default_rng(0), 10, 8, has_lesion=True)[0]
    return [(pixels, {"name": "synthetic slide", "rgb": True, "scale": (MPP, MPP), "units": UNITS}, "image")]


def _read_project(path: str) -> list[LayerData]:
    import napari

    from napari_rankmix.gui.window import get_review_widget
    from napari_rankmix.project.project import Project

    get_review_widget(napari.current_viewer()).open_project(Project(path).directory)
    return [(None,)]
