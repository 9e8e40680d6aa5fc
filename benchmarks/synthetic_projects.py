"""Projects of any size, from random features with a planted lesion in every third slide."""

import csv
import os
import shutil
from unittest.mock import patch

import h5py
import numpy as np

from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.quality import SlideQuality
from napari_rankmix.domain.reviews import Review, ReviewEvent, ReviewKey
from napari_rankmix.pipeline.ingest import cohort_updates
from napari_rankmix.project.project import Project
from napari_rankmix.project.quality_store import write_quality

REVIEWS_PER_SESSION = 500


def write_inputs(directory, tile_counts, feature_count, slide_path=None, by_row=False, max_distinct_count=None):
    """Write labels.csv, a TRIDENT file for each of `tile_counts`, and a hard link to `slide_path` for each.

    `by_row` stores one HDF5 chunk for each row. Feature files after the first `max_distinct_count` are hard links.
    """
    rng, max_column_count = np.random.default_rng(0), int((1.1 * max(tile_counts)) ** 0.5)
    base_features = np.abs(rng.standard_normal((2 * max(tile_counts), feature_count), np.float32))
    (directory / "features").mkdir(parents=True)
    for index, count in enumerate(tile_counts):
        path = directory / "features" / f"s{index}.h5"
        if slide_path:
            (directory / "slides").mkdir(exist_ok=True)
            (directory / "slides" / f"s{index}.svs").hardlink_to(slide_path)
        if max_distinct_count and index >= max_distinct_count:
            path.hardlink_to(path.with_stem(f"s{index % max_distinct_count}"))
            continue
        features = base_features[rng.integers(max(tile_counts)) :][:count].copy()
        features[: count // 50 * (index % 3 == 0), :16] += 1
        column_count = max_column_count if count == max(tile_counts) else int(count**0.5)
        with h5py.File(path, "w") as file:
            file.create_dataset("features", data=features, chunks=(1, feature_count) if by_row else None)
            file["coords"] = np.stack(np.divmod(np.arange(count), column_count)[::-1], axis=1) * 224
            file["coords"].attrs["patch_size_level0"] = 224
    with (directory / "labels.csv").open("w", newline="") as file:
        rows = [(f"s{i}", f"p{i}", "normal" if i % 3 else "tumor", "AB"[i % 2]) for i in range(len(tile_counts))]
        csv.writer(file).writerows([("slide_id", "patient_id", "label", "site"), *rows])


def link_slides(project_directory, slide_directory):
    """Link the slides without fingerprints. They are hard links to one file, and copies would share one fold."""
    with patch.object(cohort_updates, "compute_fingerprint", lambda _: ""):
        cohort_updates.relink_slides(Project(project_directory), slide_directory)


def add_reviews(project, count):
    """Append about `count` tile reviews: one event each, and one log file for every `REVIEWS_PER_SESSION`."""
    rng, slide_ids, order = np.random.default_rng(1), list(project.slides), 0
    with patch.object(os, "fsync", lambda _: None):
        for index, slide_id in enumerate(slide_ids):
            tiles = project.get_bag_store().read_tiles(slide_id)
            for row in rng.choice(len(tiles), min(len(tiles), -(-count // len(slide_ids))), replace=False).tolist():
                if order % REVIEWS_PER_SESSION == 0:
                    log = project.open_review_log()
                label, order = "tumor" if index % 3 == 0 and row < len(tiles) // 50 else "normal", order + 1
                review = Review(ReviewKey(slide_id, "tile", tiles.get_box(row)), label)
                log.append_event(ReviewEvent.create(order, "simulated", (review,)))


def add_runs(project, count):
    """Copy the current run and the existing jobs until the project has `count` runs."""
    run, jobs = project.runs.get_current_run(), list(project.directory.glob("jobs/*/"))
    for number in range(run.number + 1, count + 1):
        shutil.copytree(run.directory, run.directory.with_name(f"{number:03d}-{number:010x}"), copy_function=os.link)
        for job in jobs:
            shutil.copytree(job, job.with_name(f"{job.name}-{number}"))


def add_quality(project):
    """Store random sharpness, stain and contrast for every tile, with no folds or bubbles."""
    rng = np.random.default_rng(2)
    for slide_id, slide in project.slides.items():
        tiles, source = project.get_bag_store().read_tiles(slide_id), f"{slide.fingerprint} {slide.mpp} {slide.tissue}"
        measures = rng.uniform([0.1, 0.1, 0.1, 0, 0], [0.9, 0.9, 0.9, 0, 0], (len(tiles), 5)).astype(np.float32)
        write_quality(project, slide_id, SlideQuality(tiles, measures, Tiles(tiles.xy[:1], tiles.size)), source)


def evict_page_cache(project_directory):
    """Evict features and maps from the page cache, which would favour a small project over a large one."""
    for path in (
        *project_directory.glob("bags/*/*.safetensors"),
        *Project(project_directory).runs.get_current_run().directory.rglob("*.safetensors"),
    ):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
