"""Time and peak memory of every command, at the base size or at ten times that along one axis.

Usage: scale.py DIRECTORY BIG_SLIDE [slides|tiles|reviews|runs]. It leaves DIRECTORY/project for window_scale.py.
"""

import json
import shutil
import sys
from pathlib import Path

import shapely
from synthetic_projects import add_quality, add_reviews, add_runs, evict_page_cache, link_slides, write_inputs
from timing import estimate_api_call, time_command

from napari_rankmix import api
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.jobs.launch import ENSURE_TRAINED_STEP
from napari_rankmix.jobs.steps import STEP_HANDLERS
from napari_rankmix.pipeline.extraction.embed import prepare_embedding
from napari_rankmix.pipeline.extraction.tile_source import TileSource
from napari_rankmix.project.project import Project

BASE_SIZES = {"slides": 300, "tiles": 10_000, "reviews": 20_000, "runs": 10}
MAX_DISTINCT_TILES = 3_000_000
"""Further feature files are hard links, to limit disk usage."""
NOISE_LEVEL_COUNT = 7
directory, slide_path, scaled_axes = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
sizes = {axis: count * (10 if axis in scaled_axes else 1) for axis, count in BASE_SIZES.items()}
project_directory, output_directory = directory / "project", directory / "out"
import_project_directory = directory / "other"


def time_training():
    write_inputs(
        directory,
        [sizes["tiles"]] * sizes["slides"],
        512,
        slide_path,
        max_distinct_count=MAX_DISTINCT_TILES // sizes["tiles"],
    )
    api.init(project_directory, directory / "labels.csv")
    time_command("import", "features", project_directory, directory / "features")
    link_slides(project_directory, directory / "slides")
    add_reviews(Project(project_directory), sizes["reviews"])
    time_command("train", project_directory)
    time_command("ensemble", project_directory)
    add_runs(Project(project_directory), sizes["runs"])
    print("With nothing changed, ", end="")
    time_command("train", project_directory)
    add_quality(Project(project_directory))


def time_studies():
    """Time every study but `stain`, which cannot use imported features."""
    for name in ("grades", "qc", "one-class", "transfer"):
        time_command("study", name, project_directory)
    # Sample at least until the first noise level is complete.
    train_weight, study_weight = (STEP_HANDLERS[name].weight for name in (ENSURE_TRAINED_STEP, "study"))
    min_fraction = (train_weight + study_weight / NOISE_LEVEL_COUNT) / (train_weight + study_weight)
    estimate_api_call("study", project_directory, "noise", min_fraction=min_fraction)
    time_command("compare", project_directory, "--model", "dsmil", "--mix", "rankmix", "--seeds", "1")


def time_queries():
    time_command("--help", repeats=5)
    time_command("status", project_directory, repeats=5)
    for command in (["jobs"], ["storage"], ["slurm"], ["tissue", "s0", "auto"], ["predict", "s0"], ["report"]):
        time_command(command[0], project_directory, *command[1:])
    time_command("storage", project_directory, "--remove", Project(project_directory).runs.list_runs()[-1].id)


def time_exports():
    for kind in ("slides", "tiles", "worklist", "reviews", "labels", "audit", "model"):
        evict_page_cache(project_directory)
        time_command("export", kind, project_directory, "--out", output_directory / kind)
    for kind in ("geojson", "heatmaps", "figures", "images"):
        estimate_api_call("export", kind, project_directory, output_directory / kind)


def time_imports():
    """Time imports into a second project, which links to the first one's features."""
    time_command(
        "init", import_project_directory, "--labels", directory / "labels.csv", "--slides", directory / "slides"
    )
    (import_project_directory / "bags").symlink_to((project_directory / "bags").resolve())
    time_command("import", "model", import_project_directory, output_directory / "model")
    (import_project_directory / "bags").unlink()
    time_command("import", "reviews", import_project_directory, output_directory / "reviews")
    slide_ids = list(Project(import_project_directory).slides)
    (output_directory / "results.tsv").write_text(
        "filename\tdark\n" + "".join(f"{name}.svs\t0.1\n" for name in slide_ids)
    )
    time_command("import", "histoqc", import_project_directory, output_directory / "results.tsv")
    lesion = shapely.Point(9000, 9000).buffer(5000, quad_segs=250)
    (output_directory / "outlines").mkdir()
    for name in slide_ids[::3]:
        feature = {"geometry": shapely.geometry.mapping(lesion), "properties": {"name": "tumor"}}
        (output_directory / "outlines" / f"{name}.geojson").write_text(json.dumps(feature))
    time_command("import", "annotations", import_project_directory, output_directory / "outlines")


def time_pixel_commands():
    """Time the commands that read slides, with `tile_um` chosen to give the requested tile count."""
    default_recipe = FeatureRecipe()
    count = len(TileSource(slide_path, Project(import_project_directory).slides["s0"], default_recipe).tiles)
    embed_options = {"tile_um": default_recipe.tile_um * (count / sizes["tiles"]) ** 0.5}
    estimate_api_call("embed", import_project_directory, **embed_options)
    Project(import_project_directory).set_current_bag_store(
        prepare_embedding(Project(import_project_directory), embed_options)
    )
    estimate_api_call("qc", import_project_directory)
    estimate_api_call("pretrain", import_project_directory, activity_prefix="Finding")
    estimate_api_call("pretrain", import_project_directory, activity_prefix="Pretraining", epochs=1, batch=32)


if __name__ == "__main__":
    for time_section in (time_training, time_queries, time_exports, time_imports, time_pixel_commands, time_studies):
        time_section()
    for path in (import_project_directory, output_directory, directory / "features"):
        shutil.rmtree(path)
