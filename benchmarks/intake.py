"""Time to ingest 1,000 slides, and an annotation of 100,000 vertices. Usage: intake.py BIG_SLIDE"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from synthetic_projects import write_inputs
from timing import time_command

from napari_rankmix import api
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.pipeline.imports import annotations
from napari_rankmix.pipeline.models import snapshot
from napari_rankmix.project.project import Project

with tempfile.TemporaryDirectory(dir=Path(sys.argv[1]).parent) as temporary_directory:
    directory = Path(temporary_directory)
    write_inputs(directory, [120_000] + [1] * 999, 8, sys.argv[1])
    time_command("init", directory / "project", "--labels", directory / "labels.csv", "--slides", directory / "slides")
    api.import_features(directory / "project", directory / "features")

    angles = np.linspace(0, 2 * np.pi, 100_001)
    ring = 37_000 + (25_000 + 8000 * np.sin(40 * angles) + 300 * np.sin(3000 * angles)) * [
        np.cos(angles),
        np.sin(angles),
    ]
    geometry = {"type": "Polygon", "coordinates": [ring.T.round(2).tolist()]}
    (directory / "s0.geojson").write_text(json.dumps({"geometry": geometry, "properties": {"name": "tumor"}}))
    project, start = Project(directory / "project"), time.perf_counter()
    annotations.import_annotations(project, directory / "s0.geojson")
    labels = snapshot.take_snapshot(project, project.get_bag_store(), TrainRecipe()).tile_labels["s0"]
    print(f"100,000 vertices to {len(labels):,} labels among 120,000 tiles: {time.perf_counter() - start:.2f} s")
