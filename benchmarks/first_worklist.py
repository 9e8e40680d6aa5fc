"""The time from `rankmix run` to the first map and worklist.

Usage: first_worklist.py [COHORT] [--slides N] [--tiles N] [--rate N]

COHORT is a directory with labels.csv and slides/. Without one, the encoder is simulated: it returns random features
with a planted lesion, and adds their time at `--rate` tiles a second to the clock. All else is computed and timed.
"""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tifffile

from napari_rankmix import api
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.quality import MEASURES, SlideQuality
from napari_rankmix.domain.recipes import FeatureRecipe, TrainRecipe
from napari_rankmix.formats.csv_output import write_table
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.project import Project

FEATURE_COUNT = 896
"""Of the default encoder."""


def create_stop_callback(project_directory):
    """Return a progress callback that cancels the job once the current run has an ensemble."""
    runs = Project(project_directory).runs

    def stop_when_ready(activity, fraction):
        if (run := runs.get_current_run()) and run.get_current_ensemble():
            raise api.Cancelled

    return stop_when_ready


def run_cohort(cohort_directory, project_directory):
    """Return the seconds until a run with an ensemble is current."""
    api.init(project_directory, cohort_directory / "labels.csv", cohort_directory / "slides")
    start = time.perf_counter()
    with suppress(api.Cancelled):
        api.run_pipeline(project_directory, progress=create_stop_callback(project_directory))
    return time.perf_counter() - start


def run_simulation(project_directory, slide_count, tile_count, tiles_per_second):
    """Return the seconds until a run with an ensemble is current, the encoder's simulated time included."""
    rng, directory, encoder_seconds = np.random.default_rng(0), project_directory.parent, 0
    (directory / "slides").mkdir()
    for index in range(slide_count):
        tifffile.imwrite(
            directory / "slides" / f"s{index}.tif", rng.integers(0, 256, (256, 256, 3), np.uint8), tile=(256, 256)
        )
    rows = [(f"s{i}", f"p{i}", "normal" if i % 3 else "tumor", 0.5) for i in range(slide_count)]
    write_table(directory / "labels.csv", ["slide_id", "patient_id", "label", "mpp"], rows)
    api.init(project_directory, directory / "labels.csv", directory / "slides")
    start = time.perf_counter()
    # Imported here, since a job's time includes loading torch.
    from napari_rankmix.pipeline.extraction.slide_encoding import EncodedSlide
    from napari_rankmix.pipeline.models.provisional import embed_with_provisional_run

    def encode_slides(requests, recipe, progress):
        nonlocal encoder_seconds
        tiles = Tiles(np.stack(np.divmod(np.arange(tile_count), int(tile_count**0.5))[::-1], axis=1) * 224, 224)
        quality = SlideQuality(tiles, np.ones((tile_count, len(MEASURES)), np.float32), Tiles(tiles.xy[:0], 224))
        for _, slide in requests:
            progress("Embedding", 0)
            features = np.abs(rng.standard_normal((tile_count, FEATURE_COUNT), np.float32)).astype(np.float16)
            features[: tile_count // 50 * (slide.label == "tumor"), :64] += 1
            encoder_seconds += tile_count / tiles_per_second
            yield EncodedSlide(quality, features, np.stack([features[:4], features[:4] * 0.9]), 0)

    project = Project(project_directory)
    store = BagStore.create(project_directory / "bags", FeatureRecipe())
    with patch("napari_rankmix.pipeline.extraction.embed.encode_slides", encode_slides), suppress(api.Cancelled):
        stop_when_ready = create_stop_callback(project_directory)
        embed_with_provisional_run(
            project, store, TrainRecipe(), stop_when_ready, lambda: time.perf_counter() + encoder_seconds
        )
    print(f"Simulated encoding: {encoder_seconds:.0f} s")
    return time.perf_counter() - start + encoder_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", nargs="?", type=Path)
    parser.add_argument("--slides", type=int, default=300)
    parser.add_argument("--tiles", type=int, default=10_000)
    parser.add_argument("--rate", type=float, default=300)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        project_directory = Path(temporary_directory, "project")
        if arguments.cohort:
            run_seconds = run_cohort(arguments.cohort, project_directory)
        else:
            run_seconds = run_simulation(project_directory, arguments.slides, arguments.tiles, arguments.rate)
        start, worklist_path = time.perf_counter(), Path(temporary_directory, "worklist.csv")
        api.export("worklist", project_directory, worklist_path)
        total_seconds = run_seconds + time.perf_counter() - start
        snapshot = RunOutputs.load(Project(project_directory)).require_run().snapshot
        item_count = len(worklist_path.read_text("utf-8").splitlines()) - 1
    kind = "provisional" if snapshot.is_provisional else "complete"
    print(f"A {kind} run on {len(snapshot.cases)} slides after {run_seconds:.0f} s")
    print(f"A worklist of {item_count} items after {total_seconds:.0f} s")


if __name__ == "__main__":
    main()
