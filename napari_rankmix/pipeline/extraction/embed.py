"""Encode a project's slides and store their bags."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import RankmixError, SlideError, format_error
from napari_rankmix.domain.progress import UNSHARDED, Progress, Shard, ignore_progress
from napari_rankmix.domain.recipes import DEFAULT_ENCODER, FeatureRecipe
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.learning.device import get_device_advice
from napari_rankmix.learning.encoder import normalize_pixels
from napari_rankmix.learning.folded_resnet import is_plain_resnet
from napari_rankmix.learning.int8_resnet import has_vnni, measure_activation_ranges
from napari_rankmix.pipeline.extraction.encoders import find_checkpoint, load_model
from napari_rankmix.pipeline.extraction.slide_encoding import SlideFailure, encode_slides
from napari_rankmix.pipeline.extraction.tile_source import SlideRequest, TileSource, compute_source_key
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.project import Project
from napari_rankmix.project.quality_store import write_quality

CALIBRATION_SLIDE_COUNT = 16
CALIBRATION_TILES_PER_SLIDE = 4


class SkippedTiles(NamedTuple):
    """A slide that was embedded without `tile_count` corrupt tiles."""

    file_name: str
    tile_count: int


@dataclass(frozen=True)
class EmbeddingResult:
    """The result of `embed_slides`."""

    slide_errors: tuple[str | SkippedTiles, ...]
    """In processing order: the error message of each slide that failed, and each slide with corrupt tiles."""
    embedded_count: int
    """The number of slides that this call embedded. The next three counts cover the whole project."""
    slide_count: int
    bag_count: int
    tile_count: int
    is_int8_without_vnni: bool
    """Whether slides were encoded in int8 on a processor where that is slower than floating point."""
    device_advice: str | None
    pending_count: int = 0
    """The number of slides that were left because `should_stop` returned true."""


def prepare_embedding(project: Project, settings: Mapping[str, Any]) -> BagStore:
    """Return the bag store for the project's last feature recipe, updated with the `settings` that are not None.

    `settings` holds `encoder`, `int8` and fields of `FeatureRecipe`. An encoder that is not cached is downloaded.
    """
    updates = {name: value for name, value in settings.items() if value is not None}
    current_store = project.get_bag_store()
    if current_store and not updates:
        return current_store
    if not any(slide.path for slide in project.slides.values()):
        raise RankmixError("No row has a slide file. Run rankmix init with --slides, or rankmix import features.")
    base_recipe = current_store.recipe if current_store and not current_store.recipe.imported_width else None
    encoder, int8 = updates.pop("encoder", None), updates.pop("int8", None)
    if base_recipe is None or encoder is not None:
        tiling_options = base_recipe.get_tiling_options() if base_recipe else {}
        base_recipe = find_checkpoint(encoder or DEFAULT_ENCODER).build_recipe().with_updates(**tiling_options)
    recipe = base_recipe.with_updates(**updates)
    if int8 is not None and int8 != bool(recipe.int8_ranges):
        recipe = recipe.with_updates(int8_ranges=_calibrate_int8_ranges(project, recipe) if int8 else ())
    return BagStore.create(project.directory / "bags", recipe)


def embed_slides(
    project: Project,
    store: BagStore,
    shard: Shard = UNSHARDED,
    progress: Progress = ignore_progress,
    *,
    slides: Sequence[Slide] | None = None,
    should_stop: Callable[[int, int], bool] = lambda finished_count, pending_count: False,
) -> EmbeddingResult | None:
    """Embed the slides of `shard` that have no up-to-date bag in `store`. Return None if its features are imported.

    A slide's failure is returned, and does not stop the others. An unsharded call raises `RankmixError` if no slide
    has a bag afterwards. `slides` gives the order, by default the cohort's. `should_stop` is called after each
    stored bag, with the numbers of slides that this call has processed and has left.
    """
    if store.recipe.imported_width:
        return None
    slide_errors: list[str | SkippedTiles] = []
    requests, source_keys = [], []
    for slide in shard.select_units(slides or list(project.slides.values())):
        progress(f"Checking {slide.slide_id}", 0)
        metadata = store.read_metadata(slide.slide_id)
        try:
            path = project.get_slide_path(slide)
            source_key = compute_source_key(path, slide)
        except (SlideError, OSError) as error:  # The volume may be temporarily unmounted: keep the existing bag.
            if not metadata:
                slide_errors.append(format_error(error))
            continue
        if not metadata or metadata.source != source_key:
            requests.append(SlideRequest(path, slide))
            source_keys.append(source_key)
    embedded_count, pending_count = 0, len(requests)
    with closing(encode_slides(requests, store.recipe, progress)) as results:
        for (path, slide), source_key, result in zip(requests, source_keys, results, strict=True):
            pending_count -= 1
            if isinstance(result, SlideFailure):
                if path.exists():  # Otherwise the volume was unmounted after the check above.
                    store.record_failure(slide.slide_id, result.message)
                slide_errors.append(result.message)
                continue
            skipped_count = result.skipped_count
            write_quality(project, slide.slide_id, result.quality, source_key)
            store.write_bag(
                slide.slide_id, result.features, result.quality.tiles, source_key, skipped_count, result.augmented_pairs
            )
            if skipped_count:
                slide_errors.append(SkippedTiles(path.name, skipped_count))
            embedded_count += 1
            if should_stop(len(requests) - pending_count, pending_count):
                break
    bag_metadata = store.read_all_metadata(project.slides).values()
    if not bag_metadata and shard == UNSHARDED:
        raise RankmixError(f"No slide could be embedded. {slide_errors[0]}")
    is_int8 = bool(store.recipe.int8_ranges)
    return EmbeddingResult(
        slide_errors=tuple(slide_errors),
        embedded_count=embedded_count,
        slide_count=len(project.slides),
        bag_count=len(bag_metadata),
        tile_count=sum(metadata.tile_count for metadata in bag_metadata),
        is_int8_without_vnni=embedded_count > 0 and is_int8 and not has_vnni(),
        device_advice=get_device_advice() if embedded_count and not is_int8 else None,
        pending_count=pending_count,
    )


def _calibrate_int8_ranges(project: Project, recipe: FeatureRecipe) -> tuple[float, ...]:
    """Measure the encoder's activation ranges on evenly spaced tiles of evenly spaced slides."""
    model = load_model(recipe).eval()
    if not is_plain_resnet(model):
        raise RankmixError(f"Invalid int8=True: encoder {recipe.encoder} is not a plain ResNet. Omit --int8.")
    slides = [slide for slide in project.slides.values() if slide.path]
    batches = []
    for index in select_evenly_spaced(len(slides), CALIBRATION_SLIDE_COUNT):
        try:
            source = TileSource(project.get_slide_path(slides[index]), slides[index], recipe)
            rows = select_evenly_spaced(len(source.tiles), CALIBRATION_TILES_PER_SLIDE)
            batches.append(source.normalize_stain(source.read_tiles(rows)[1]))
        except SlideError:
            continue
    if not batches:
        raise RankmixError("No slide could be read to calibrate the int8 ranges. See the errors in rankmix status.")
    return measure_activation_ranges(model, normalize_pixels(np.concatenate(batches), recipe, torch.device("cpu")))
