"""Cohort quality control: measures tiles and writes `quality.csv`. It excludes no slides or tiles."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import RankmixError, SlideError, format_error
from napari_rankmix.domain.progress import Progress, ignore_progress, scale_progress
from napari_rankmix.domain.quality import ARTEFACT_TYPES, MEASURES
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.formats.csv_output import write_table
from napari_rankmix.pipeline.exports.output import write_output_file
from napari_rankmix.pipeline.extraction.tile_source import TileSource, compute_source_key
from napari_rankmix.pipeline.imports.current_scans import refresh_scans
from napari_rankmix.pipeline.imports.histoqc import read_histoqc
from napari_rankmix.project.project import Project
from napari_rankmix.project.quality_store import read_quality, write_quality
from napari_rankmix.slides.quality import measure_tile

BATCH_SIZE = 256
WORKER_COUNT = 4
TABLE_NAME = "quality.csv"
LEGACY_HEADER_PATTERN = re.compile(rb"slide_id,site,grade,suggested_grade,usable_share,")


class QualityRow(NamedTuple):
    """A slide's quality summary: one row of `quality.csv`."""

    slide: Slide
    grade: str
    suggested_grade: str
    usable_fraction: float
    artefact_fractions: dict[str, float]
    """The fraction of tiles with each of `ARTEFACT_TYPES`."""
    medians: list[float]
    """The median over tiles of each of `MEASURES`."""


class QualityResult(NamedTuple):
    """The path of the table that `assess_quality` wrote, and its rows that have measures."""

    path: Path
    rows: list[QualityRow]
    errors: dict[str, SlideError | OSError]
    """The error of each slide that could not be measured, by slide id."""


def assess_quality(project: Project, progress: Progress = ignore_progress) -> QualityResult:
    """Measure the slides without up-to-date measures, and write `quality.csv` in the project directory.

    A slide that cannot be measured, such as one with no detected tissue, has an entry in `errors`. Unless its stored
    measures are up to date, its line has blank measures and the reason. Raise `RankmixError` if no slide has measures.
    """
    project = refresh_scans(project)
    store = project.get_bag_store()
    errors: dict[str, SlideError | OSError] = {}
    recipe = store.recipe if store and not store.recipe.imported_width else FeatureRecipe()
    for index, slide in enumerate(project.slides.values()):
        try:
            path = project.get_slide_path(slide)
            source_key = compute_source_key(path, slide)
            if read_quality(project, slide.slide_id, source_key) is None:
                slide_progress = scale_progress(progress, index, len(project.slides))
                _measure_slide(project, slide, TileSource(path, slide, recipe), source_key, slide_progress)
        except (SlideError, OSError) as error:
            errors[slide.slide_id] = error
    review_index, _ = project.open_review_log().replay_non_tile_events()
    if not (rows := list_quality_rows(project, review_index)):
        raise RankmixError(f"No slide could be measured. {format_error(next(iter(errors.values())))}")
    write_content = partial(_write_quality_table, project=project, review_index=review_index, rows=rows, errors=errors)
    path = write_output_file(
        project, project.directory / TABLE_NAME, write_content, legacy_pattern=LEGACY_HEADER_PATTERN
    )
    return QualityResult(path, rows, errors)


def _write_quality_table(
    path: Path,
    project: Project,
    review_index: ReviewIndex,
    rows: list[QualityRow],
    errors: Mapping[str, SlideError | OSError],
) -> None:
    histoqc_measures, rows_by_id = read_histoqc(project), {row.slide.slide_id: row for row in rows}
    histoqc_names = sorted({name for measures in histoqc_measures.values() for name in measures})
    measure_names = ["suggested_grade", "usable_share", *ARTEFACT_TYPES, *MEASURES]

    def get_cells(slide: Slide) -> list[object]:
        measure_cells: list[object] = [None] * len(measure_names)
        if row := rows_by_id.get(slide.slide_id):
            values = (row.usable_fraction, *row.artefact_fractions.values(), *row.medians)
            measure_cells = [row.suggested_grade, *(round(value, 4) for value in values)]
        histoqc_cells = [histoqc_measures.get(slide.slide_id, {}).get(name) for name in histoqc_names]
        reason = format_error(errors[slide.slide_id]) if row is None and slide.slide_id in errors else ""
        return [slide.slide_id, slide.site, review_index.get_grade(slide), *measure_cells, *histoqc_cells, reason]

    header = ["slide_id", "site", "grade", *measure_names, *(f"histoqc_{name}" for name in histoqc_names), "problem"]
    write_table(path, header, map(get_cells, project.slides.values()))


def list_quality_rows(project: Project, review_index: ReviewIndex) -> list[QualityRow]:
    """Return a row for each slide with measures of its current scan, pixel size and tissue rule, in cohort order."""
    return [
        QualityRow(
            slide,
            review_index.get_grade(slide),
            quality.suggest_grade(),
            float(quality.compute_usable_mask().mean()),
            {artefact_type: float(mask.mean()) for artefact_type, mask in quality.compute_artefact_masks().items()},
            np.median(quality.measures, axis=0).tolist(),
        )
        for slide in project.slides.values()
        if (quality := read_quality(project, slide.slide_id))
    ]


def project_quality_measures(rows: list[QualityRow]) -> np.ndarray:
    """Return the (n, 2) projection of `rows` on the first two principal components of their standardised measures."""
    values = np.array([[*row.medians[:3], *row.artefact_fractions.values()] for row in rows])
    # The lower bound on the standard deviation keeps a rare artefact from weighing as much as the stain.
    standardized = (values - values.mean(axis=0)) / values.std(axis=0).clip([1e-3] * 3 + [0.1] * len(ARTEFACT_TYPES))
    return standardized @ np.linalg.eigh(standardized.T @ standardized)[1][:, [-1, -2]]


def _measure_slide(
    project: Project, slide: Slide, tile_source: TileSource, source_key: str, progress: Progress
) -> None:
    def measure_row(row: int) -> np.ndarray | None:
        return (
            None if (pixels := tile_source.read_tile(tile_source.tiles.get_box(row))) is None else measure_tile(pixels)
        )

    tile_count = len(tile_source.tiles)
    measures_by_row: dict[int, np.ndarray] = {}
    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        for start in range(0, tile_count, BATCH_SIZE):
            progress(f"Measuring {slide.slide_id}", start / tile_count)
            rows = range(start, min(tile_count, start + BATCH_SIZE))
            for row, measures in zip(rows, pool.map(measure_row, rows), strict=True):
                if measures is not None:
                    measures_by_row[row] = measures
    quality = tile_source.create_quality(list(measures_by_row), np.array(list(measures_by_row.values())))
    write_quality(project, slide.slide_id, quality, source_key)
