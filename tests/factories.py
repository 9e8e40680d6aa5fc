"""Factories for small synthetic test inputs, and shared test helpers."""

import csv
import json
import shutil
import subprocess
import sys
import time

import h5py
import numpy as np
import tifffile
import tomli_w
from PIL import Image

from napari_rankmix import api
from napari_rankmix.domain.reviews import Review, ReviewEvent
from napari_rankmix.project.project import Project

FAST_TRAINING_OPTIONS = {"epochs": 2, "max_steps": 12}
COMMAND = [sys.executable, "-c", "from napari_rankmix.cli.app import main; main()"]


def run_command(*arguments, **options):
    """Run the CLI in a subprocess, and capture its output."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def write_csv(path, header, rows):
    """Write `rows` under a space-separated `header`, and return `path`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(), *rows])
    return path


def read_csv(path):
    """Return the rows of `path` as dictionaries."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def export_rows(export_kind, project, **options):
    """Export a table of `project`, a `Project` or a directory, and return its rows."""
    directory = getattr(project, "directory", project)
    api.export(export_kind, directory, directory.parent / f"exported-{export_kind}.csv", **options)
    return read_csv(directory.parent / f"exported-{export_kind}.csv")


def make_tissue(width, height, seed=0):
    """Return a (height, width, 3) pink and purple texture that JPEG compresses with little error."""
    noise = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1), np.uint8)
    blend_weight = np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC))[..., None] / 255
    return (np.array([235, 170, 205]) * (1 - blend_weight) + np.array([110, 60, 150]) * blend_weight).astype(np.uint8)


def make_background(width, height):
    """Return (height, width, 3) pixels of empty glass."""
    return np.full((height, width, 3), 243, np.uint8)


def write_svs(path, pixels, mpp=0.5, objective_power=20, factors=(1, 4), **options):
    """Write `pixels` as an Aperio SVS file with one level per downsample factor, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    description = f"Aperio Image Library v12\nmade|AppMag = {objective_power}|Patient = Secret Name" + (
        f"|MPP = {mpp}" if mpp else ""
    )
    options = {"compression": "jpeg", "compressionargs": {"level": 92}, "photometric": "rgb"} | options
    with tifffile.TiffWriter(path) as tiff:
        for factor in factors:
            level = np.asarray(Image.fromarray(pixels).reduce(factor))
            tiff.write(level, tile=(256, 256), description=description, metadata=None, **options)
            if factor == 1:
                tiff.write(pixels[::32, ::32], description="Aperio Image Library v12\nthumbnail", metadata=None)
    return path


def write_tiny_encoder(directory):
    """Write a minimal timm ResNet with random weights, and return `directory`."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    arguments = {"layers": [1, 1, 1, 1], "channels": [8, 16, 16, 32]}
    model = timm.create_model("resnet18", num_classes=0, zero_init_last=False, **arguments)
    directory.mkdir(parents=True)
    save_file(model.state_dict(), directory / "model.safetensors")
    pretrained_config = {
        "mean": [0.7, 0.6, 0.7],
        "std": [0.2, 0.2, 0.2],
        "input_size": [3, 64, 64],
        "num_classes": 0,
    }
    config = {
        "architecture": "resnet18",
        "num_classes": 0,
        "model_args": arguments,
        "pretrained_cfg": pretrained_config | {"license": "test"},
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def create_bag_project(directory, labels, tiles=60, feature_count=24, strength=4.0, seed=0, extra=None):
    """Return a project of TRIDENT bags on a grid ten tiles wide.

    Each class but "normal" shifts its own three features by `strength` in the first six tiles. `tiles` is the tile
    count, or a list with one for each slide.
    """
    rng, lesion_classes = np.random.default_rng(seed), sorted(set(labels) - {"normal", ""})
    (directory / "features").mkdir(parents=True)
    for index, label in enumerate(labels):
        row_count = tiles[index] if isinstance(tiles, list) else tiles
        features = rng.standard_normal((row_count, feature_count)).astype(np.float32)
        if label in lesion_classes:
            features[:6, 3 * lesion_classes.index(label) :][:, :3] += strength
        with h5py.File(directory / "features" / f"s{index}.h5", "w") as file:
            file["features"], file["coords"] = (
                features,
                np.stack(np.divmod(np.arange(row_count), 10)[::-1], axis=1) * 100,
            )
            file["coords"].attrs["patch_size_level0"] = 100
    extra = extra or {}
    rows = [(f"s{i}", f"p{i}", label, *(values[i] for values in extra.values())) for i, label in enumerate(labels)]
    api.init(
        directory / "project",
        write_csv(directory / "labels.csv", " ".join(["slide_id patient_id label", *extra]), rows),
    )
    api.import_features(directory / "project", directory / "features")
    return Project(directory / "project")


def append_reviews(project, reviews, reviewer="simulated", **fields):
    """Append and return one event with the (key, label) pairs in `reviews`."""
    log = project.open_review_log()
    order = 1 + max((event.order for event in log.read_new_events()), default=0)
    return log.append_event(ReviewEvent.create(order, reviewer, tuple(Review(*review) for review in reviews), **fields))


def wait_until(condition, timeout=120):
    """Poll `condition` until its result is truthy, and return that result; fail on timeout."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def write_project(directory, settings, slides):
    """Write a format-1 project that has exactly `slides`, in place of any cohort in `directory`, and return it."""
    directory.mkdir(parents=True, exist_ok=True)
    if (directory / "project.toml").exists() and not settings.classes:
        classes = Project(directory).classes
        settings = settings.with_updates(classes=classes.names, negative=classes.negative)
    header = "slide_id patient_id fold label site quality path mpp tissue fingerprint"
    rows = [[*(getattr(slide, name) for name in header.split()), json.dumps(slide.roots)] for slide in slides]
    write_csv(directory / "cohort.csv", f"{header} roots", rows)
    values = settings.model_dump(exclude_none=True, exclude={"migrated"}) | {"format": 1}
    (directory / "project.toml").write_text(tomli_w.dumps(values), "utf-8")
    shutil.rmtree(directory / "cohort", ignore_errors=True)
    return Project(directory)


def read_files(directory, pattern="**/*"):
    """Return the content of the files in `directory` that match `pattern`, by relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.glob(pattern) if path.is_file()}
