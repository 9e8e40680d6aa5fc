"""Import features that were extracted by another tool."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import RankmixError, SlideError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.progress import Progress, ignore_progress, scale_progress
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.formats.feature_files import (
    SUFFIXES,
    ExternalFeatureFile,
    FeatureSignature,
    create_unreadable_error,
    open_feature_file,
)
from napari_rankmix.pipeline.cohort_bags import read_current_bags
from napari_rankmix.pipeline.imports.current_scans import refresh_scans
from napari_rankmix.pipeline.ingest.matching import group_files_by_slide
from napari_rankmix.pipeline.ingest.validation import resolve_mpp
from napari_rankmix.pipeline.parallel import run_in_threads
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.project import Project
from napari_rankmix.slides.files import compute_fingerprint
from napari_rankmix.slides.opening import open_source

FLOAT16_SAFE_RANGE = (1e-2, 6e4)
"""Features whose maximum magnitude is in this range are stored as float16, with negligible loss."""


@dataclass(frozen=True)
class FeatureImport:
    """The result of `import_features`."""

    bag_count: int
    signature: FeatureSignature
    errors: tuple[str, ...]
    """The error message of each file that was skipped."""
    inferred_size_ids: tuple[str, ...]
    """Slides whose tile size was inferred from the spacing of their tiles."""
    uncalibrated_ids: tuple[str, ...]
    """Slides without a map, because their coordinates are microns and their pixel size is unknown."""
    missing_ids: tuple[str, ...]
    """Slides of the project that still have no bag."""


def import_features(
    project: Project, path: Path, tile_size: int | None = None, progress: Progress = ignore_progress
) -> FeatureImport:
    """Import the bags at or below `path`. `tile_size` is in level-0 pixels, for files that do not state it."""
    paths_by_id, error_messages = group_files_by_slide(project.slides, path, SUFFIXES)
    files_by_id: dict[str, tuple[Path, ExternalFeatureFile]] = {}
    for index, (slide_id, file_paths) in enumerate(paths_by_id.items()):
        progress("Reading headers", 0.1 * index / len(paths_by_id))
        try:
            files_by_id |= _open_preferred_file(slide_id, file_paths)
        except RankmixError as error:
            error_messages.append(str(error))
    if not files_by_id:
        raise RankmixError(
            error_messages[-1] if error_messages else f"{path} holds only coordinates. Give the directory of features."
        )
    signature = Counter(feature_file.signature for _, feature_file in files_by_id.values()).most_common(1)[0][0]
    for slide_id, (file_path, feature_file) in list(files_by_id.items()):
        if feature_file.signature != signature:
            error_messages.append(
                f"{file_path.name} has {feature_file.signature}, and the others {signature}. "
                "Extract its features again to match."
            )
            del files_by_id[slide_id]
    source_keys = {
        slide_id: f"{compute_fingerprint(file_path)} {tile_size} {project.slides[slide_id].mpp}"
        for slide_id, (file_path, _) in files_by_id.items()
    }
    project = refresh_scans(project)
    store = _get_or_create_store(project, signature, source_keys)
    scope = project.review_scope
    inferred_size_ids, uncalibrated_ids, read_error_messages = [], [], []

    def import_bag(slide_id: str, report_progress: Callable[[float], None]) -> None:
        report_progress(0)
        file_path, feature_file = files_by_id[slide_id]
        metadata = store.read_metadata(slide_id)
        if (
            metadata
            and metadata.fingerprint == source_keys[slide_id].split()[0]
            and not scope.is_current_scan(slide_id, metadata.scan)
        ):
            read_error_messages.append(
                f"{file_path.name} was imported for another scan of {slide_id}. "
                "Extract its features from the current one."
            )
            return
        if (
            metadata
            and metadata.source == source_keys[slide_id]
            and (metadata.tile_size or not feature_file.is_in_microns)
        ):
            return
        try:
            mpp = _find_mpp(project, project.slides[slide_id]) if feature_file.is_in_microns else None
            features, tiles = read_bag(file_path, feature_file, mpp, tile_size)
        except SlideError as error:
            read_error_messages.append(str(error))
            return
        scan = "" if scope.is_current_scan(slide_id, "") else project.slides[slide_id].fingerprint
        store.write_bag(slide_id, features, tiles, source_keys[slide_id], scan=scan)
        if tiles and not (feature_file.tile_size or tile_size):
            inferred_size_ids.append(slide_id)
        if feature_file.is_in_microns and not tiles:
            uncalibrated_ids.append(slide_id)

    # The work is I/O-bound, so it uses several threads per core.
    run_in_threads(
        list(files_by_id), import_bag, "Importing features", scale_progress(progress, 1, 10, 9), threads_per_core=3
    )
    if len(read_error_messages) == len(files_by_id):
        raise RankmixError(min(read_error_messages))
    project.set_current_bag_store(store)
    current_bags = read_current_bags(project, store)
    return FeatureImport(
        bag_count=len(files_by_id) - len(read_error_messages),
        signature=signature,
        errors=(*error_messages, *sorted(read_error_messages)),
        inferred_size_ids=tuple(sorted(inferred_size_ids)),
        uncalibrated_ids=tuple(sorted(uncalibrated_ids)),
        missing_ids=tuple(slide_id for slide_id in project.slides if slide_id not in current_bags),
    )


def read_bag(
    file_path: Path, feature_file: ExternalFeatureFile, mpp: float | None, tile_size: int | None = None
) -> tuple[np.ndarray, Tiles | None]:
    """Return features (tile_count, feature_count) in their storage dtype, and their tiles in level-0 pixels.

    Rows are sorted by (y, x) if the file has coordinates. The tiles are None without coordinates, or if they are in
    microns and `mpp` is None. `tile_size` applies if the file states none. Raise `SlideError` for invalid values.
    """
    try:
        values, corners = feature_file.read_arrays()
        features = torch.as_tensor(values)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise create_unreadable_error(file_path, error) from error
    features = features if features.dtype == torch.float16 else features.float()
    max_magnitude = float(torch.stack(features.aminmax()).abs().max())
    if not np.isfinite(max_magnitude) or (corners is not None and not np.abs(corners).max() < 2**31):
        raise SlideError(f"{file_path.name} holds values that are not finite. Extract the features again.")
    features = features.half() if FLOAT16_SAFE_RANGE[0] < max_magnitude < FLOAT16_SAFE_RANGE[1] else features
    if corners is None:
        return features.numpy(), None
    order = np.lexsort(corners.T)
    sorted_features = features.numpy() if (np.diff(order) == 1).all() else features.numpy()[order]
    scale = (1 / mpp if mpp else 0) if feature_file.is_in_microns else 1
    xy = np.round(corners[order] * scale).astype(np.int64)
    size = round(feature_file.tile_size * scale) if feature_file.tile_size else tile_size or _infer_tile_spacing(xy)
    return sorted_features, Tiles(xy, size) if size > 0 else None


def _open_preferred_file(slide_id: str, file_paths: list[Path]) -> dict[str, tuple[Path, ExternalFeatureFile]]:
    """Return the slide's feature file of the earliest of `SUFFIXES`, keyed by `slide_id`; empty if it has none."""
    for suffix in SUFFIXES:
        opened_files = [
            (file_path, feature_file)
            for file_path in file_paths
            if file_path.suffix.lower() == suffix and (feature_file := open_feature_file(file_path))
        ]
        if len(opened_files) > 1:
            directory_names = format_truncated_list(file_path.parent.name for file_path, _ in opened_files)
            raise RankmixError(
                f"{slide_id} has features in several directories ({directory_names}). Import one of them."
            )
        if opened_files:
            return {slide_id: opened_files[0]}
    return {}


def _get_or_create_store(project: Project, signature: FeatureSignature, source_keys: dict[str, str]) -> BagStore:
    """Return the newest store with this signature that shares a file with `source_keys` or has none of its slides.

    Otherwise create a store, since different files for the same slides may come from another encoder.
    """
    encoder_name = f"imported {signature.encoder} {signature.tiling}".strip()
    stores = [
        BagStore(path.parent)
        for path in sorted(project.directory.glob("bags/*/recipe.json"), key=lambda path: -path.stat().st_mtime)
    ]
    compatible_stores = [
        store
        for store in stores
        if (store.recipe.encoder, store.recipe.imported_width) == (encoder_name, signature.feature_count)
    ]
    for store in compatible_stores:
        fingerprint_matches = [
            metadata.fingerprint == source_key.split()[0]
            for slide_id, source_key in source_keys.items()
            if (metadata := store.read_metadata(slide_id))
            and project.review_scope.is_current_scan(slide_id, metadata.scan)
        ]
        if any(fingerprint_matches) or not fingerprint_matches:
            return store
    recipe = FeatureRecipe(
        encoder=encoder_name,
        imported_width=signature.feature_count,
        weights_sha256=str(len(compatible_stores) or ""),
        licence="not stated",
    )
    return BagStore.create(project.directory / "bags", recipe)


def _find_mpp(project: Project, slide: Slide) -> float | None:
    try:
        return slide.mpp or resolve_mpp(path := project.get_slide_path(slide), open_source(path), None)
    except SlideError:
        return None


def _infer_tile_spacing(xy: np.ndarray) -> int:
    """Return the modal horizontal step of `xy`, sorted by (y, x); else the modal vertical step; else 0."""
    steps = np.diff(xy, axis=0)
    horizontal_steps = steps[(steps[:, 1] == 0) & (steps[:, 0] > 0), 0]
    values, counts = np.unique(
        horizontal_steps if len(horizontal_steps) else steps[steps[:, 1] > 0, 1], return_counts=True
    )
    return int(values[counts.argmax()]) if len(values) else 0
