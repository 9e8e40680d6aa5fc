"""Pretrain an encoder with SimCLR on the cohort's tiles."""

import hashlib
import json
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.cohort import TEST_FOLD, Slide
from napari_rankmix.domain.errors import RankmixError, SlideError, format_error
from napari_rankmix.domain.geometry import Box, Tiles
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.recipes import DEFAULT_TILE_UM, FeatureRecipe, PretrainRecipe
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.learning.device import create_worker_pool
from napari_rankmix.learning.simclr import MEAN, STD, SimCLR
from napari_rankmix.pipeline.extraction.encoders import SIMCLR_TAG, WEIGHT_FILES
from napari_rankmix.pipeline.extraction.tile_source import TileSource, compute_source_key
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.project import Project
from napari_rankmix.project.serialization import read_arrays, read_metadata, write_arrays

CHECKPOINT_SECONDS = 60
"""The minimum interval between two checkpoints."""
MAX_OPEN_SLIDES = 512
"""The tile index of a large slide takes a few megabytes of memory, and 10 ms to reload."""
CONFIG_FILE_NAME = "config.json"
"""Written last, so it marks an encoder directory as complete."""

type TileSample = tuple[str, Box]
"""A slide id, and a tile's box in level-0 pixels."""


@dataclass(frozen=True)
class PretrainingResult:
    """The result of `pretrain_encoder`. `error_messages` has one entry for each slide that could not be read."""

    encoder_directory: Path
    tile_count: int
    error_messages: tuple[str, ...]


def pretrain_encoder(
    project: Project, recipe: PretrainRecipe, progress: Progress = ignore_progress
) -> PretrainingResult:
    """Train a ResNet18 on tiles of every slide outside the test split, and store it in timm's format.

    The directory is named by a hash of the inputs, so a repeated call reuses the encoder or resumes from its
    checkpoint. The encoder is trained on every fold, so runs that use it are marked as transductive.
    """
    store = project.get_bag_store()
    tiling = FeatureRecipe(tile_px=recipe.tile_px, tile_um=store.recipe.tile_um if store else DEFAULT_TILE_UM)
    samples: list[TileSample] = []
    error_messages = []
    input_hash = hashlib.sha256(f"{recipe.compute_digest()} {tiling.compute_digest()}".encode())
    slides = [slide for slide in project.slides.values() if slide.fold != TEST_FOLD]
    for index, slide in enumerate(slides):
        progress(f"Finding tiles on {slide.slide_id}", index / len(slides))
        try:
            path = project.get_slide_path(slide)
            source_key = compute_source_key(path, slide)
            tiles = _read_stored_tiles(store, slide, source_key, tiling) or TileSource(path, slide, tiling).tiles
        except (SlideError, OSError) as error:
            error_messages.append(format_error(error))
            continue
        input_hash.update(source_key.encode())
        rows = select_evenly_spaced(len(tiles), recipe.tiles_per_slide)
        samples += [(slide.slide_id, tiles.get_box(row)) for row in rows]
    if len(samples) < 2:
        raise RankmixError(
            f"There are no tiles to pretrain on: found {len(samples)}, expected at least 2. "
            "Add slides with rankmix init --slides."
        )
    directory = project.directory / "encoders" / f"simclr-{input_hash.hexdigest()[:10]}"
    if not (directory / CONFIG_FILE_NAME).exists():
        checkpoint_path = directory / "checkpoint.safetensors"
        model = _train_simclr(project, recipe, tiling, samples, checkpoint_path, progress)
        _write_encoder(directory, model, recipe.tile_px)
        checkpoint_path.unlink(missing_ok=True)
    return PretrainingResult(directory, len(samples), tuple(error_messages))


def _read_stored_tiles(store: BagStore | None, slide: Slide, source_key: str, tiling: FeatureRecipe) -> Tiles | None:
    """Return the tiles of the slide's bag if tissue detection with `tiling` would give the same ones, else None."""
    metadata = store.read_metadata(slide.slide_id) if store else None
    if store is None or metadata is None or metadata.skipped_count or metadata.source != source_key:
        return None
    has_same_tiling = (store.recipe.min_tissue, store.recipe.icc) == (tiling.min_tissue, tiling.icc)
    return store.read_tiles(slide.slide_id) if has_same_tiling else None


def _train_simclr(
    project: Project,
    recipe: PretrainRecipe,
    tiling: FeatureRecipe,
    samples: list[TileSample],
    checkpoint_path: Path,
    progress: Progress,
) -> SimCLR:
    """Train on `samples`, resuming from `checkpoint_path` if it exists.

    Shuffling is seeded per epoch and augmentation per step, so a resumed call equals an uninterrupted one.
    """

    @lru_cache(MAX_OPEN_SLIDES)
    def open_tile_source(slide_id: str) -> TileSource:
        slide = project.slides[slide_id]
        return TileSource(project.get_slide_path(slide), slide, tiling)

    @lru_cache(1)
    def shuffle_indices(epoch: int) -> np.ndarray:
        return np.random.default_rng([recipe.seed, epoch]).permutation(len(samples))

    def read_sample(index: int) -> np.ndarray | None:
        slide_id, box = samples[index]
        return open_tile_source(slide_id).read_tile(box)

    model = SimCLR(recipe, recipe.tile_px)
    batch_size = min(recipe.batch, len(samples))
    steps_per_epoch = len(samples) // batch_size
    step_count = recipe.epochs * steps_per_epoch
    first_step = 0
    last_checkpoint_time = time.monotonic()
    if checkpoint_path.exists():
        model.load_checkpoint(read_arrays(checkpoint_path))
        first_step = read_metadata(checkpoint_path)["steps"]
    for step in range(first_step, step_count):
        epoch, batch_index = divmod(step, steps_per_epoch)
        progress(f"Pretraining, epoch {epoch + 1} of {recipe.epochs}", step / step_count)
        indices = np.sort(shuffle_indices(epoch)[batch_index * batch_size :][:batch_size])
        with create_worker_pool() as pool:
            images = list(pool.map(read_sample, indices))
        torch.manual_seed(recipe.seed * 1_000_003 + step)
        model.train_step(np.stack([image for image in images if image is not None]))
        if time.monotonic() - last_checkpoint_time >= CHECKPOINT_SECONDS:
            write_arrays(checkpoint_path, model.get_checkpoint(), {"steps": step + 1})
            last_checkpoint_time = time.monotonic()
    return model


def _write_encoder(directory: Path, model: SimCLR, tile_px: int) -> None:
    """Write the model's trunk, without its projection head, as a timm model directory."""
    weights = {name: tensor.cpu().numpy() for name, tensor in model.trunk.state_dict().items()}
    write_arrays(directory / WEIGHT_FILES[0], weights)
    pretrained_config = {
        "tag": SIMCLR_TAG,
        "mean": MEAN,
        "std": STD,
        "license": "yours",
        "num_classes": 0,
        "input_size": (3, tile_px, tile_px),
        "first_conv": "conv1",
        "classifier": "fc",
    }
    config = {"architecture": "resnet18", "num_classes": 0, "pretrained_cfg": pretrained_config}
    write_atomically(directory / CONFIG_FILE_NAME, json.dumps(config))
