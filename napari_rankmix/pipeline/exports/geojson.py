"""Export of reviews and model output as GeoJSON for QuPath."""

import uuid
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
import shapely
from PIL import ImageColor
from shapely.geometry.base import BaseGeometry

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.colormaps import get_label_color
from napari_rankmix.domain.geometry import FloatArray, IntArray, Mask
from napari_rankmix.domain.sampling import select_top_k
from napari_rankmix.pipeline.exports.run_marks import get_run_mark
from napari_rankmix.pipeline.reviewed_map import compute_reviewed_map
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.slides.opening import open_source

DEFAULT_TOP_COUNT = 10
DEFAULT_THRESHOLD = 0.5
BELOW_THRESHOLD = "below threshold"
"""The class of a top tile whose score is under the threshold. Every slide has top tiles, even a negative one."""
BELOW_THRESHOLD_RGB = (160, 160, 160)
ID_NAMESPACE = uuid.UUID("0b7f6f0e-5f0c-4c55-9d0a-3c1c7e6a52d4")
"""Changing it, or a `Feature.key`, changes the ids by which QuPath recognises objects that it already has."""


class Feature(NamedTuple):
    """One QuPath object, in OpenSlide's level-0 pixels."""

    geometry: BaseGeometry
    key: str
    """Unique within the slide, and stable across exports."""
    object_type: str
    name: str
    label: str
    measurements: dict[str, float]


class _ScoredTiles(NamedTuple):
    boxes: IntArray
    """(m, 3): x, y and size."""
    scores: FloatArray
    """(m,): the model map of one class."""
    reviewed_scores: FloatArray
    is_selected: Mask
    """(m,): True for the tiles of that class in the reviewed map."""
    votes: dict[str, IntArray]
    """(m,) for every class; empty without an ensemble."""


def render_geojson(
    run_outputs: RunOutputs, review_index: ReviewIndex, slide: Slide, *, top_count: int, threshold: float
) -> bytes | None:
    """Return the slide's feature collection in QuPath's coordinates, or None if it would be empty.

    Reviews are annotations. Model output is detections, which `import annotations` ignores: for each scored class,
    the `top_count` highest tiles of the reviewed map, and its connected regions from `threshold` on. A labelled tile
    belongs to its own class and to no other, whatever `threshold` is.
    The name of a detection ends with the run's mark if the run is outdated.
    """
    reviewed_map = compute_reviewed_map(run_outputs, review_index, slide.slide_id)
    outputs, consensus_labels = reviewed_map.inputs.outputs, review_index.get_tile_labels(slide.slide_id)
    labels = {box: label for box, label in consensus_labels.items() if label}
    squares = _create_squares(np.array(list(labels)).reshape(-1, 3))
    features = [
        Feature(square, f"review {box.x} {box.y} {box.size}", "annotation", "Review", label, {})
        for square, (box, label) in zip(squares, labels.items(), strict=True)
    ]
    if outputs.tiles and outputs.scores is not None:
        name_suffix = f" ({mark})" if (mark := get_run_mark(run_outputs)) else ""
        boxes, votes = outputs.tiles.get_boxes(), {}
        if outputs.votes is not None:
            votes = dict(zip(run_outputs.classes.names, outputs.votes.counts.T.astype(int), strict=True))
        for column, class_name in enumerate(run_outputs.classes.scored):
            scores, class_map = outputs.scores[:, column], reviewed_map.class_maps[column]
            rows = np.flatnonzero(class_map.signs >= 0)
            tiles = _ScoredTiles(
                boxes[rows],
                scores[rows],
                class_map.scores[rows],
                class_map.select_tiles(threshold)[rows],
                {name: counts[rows] for name, counts in votes.items()},
            )
            is_rejected = class_map.signs < 0
            is_rejected[reviewed_map.tile_labels.rows] &= reviewed_map.tile_labels.is_reviewed
            detections = chain(
                _list_top_tiles(tiles, class_name, top_count),
                _list_regions(tiles, boxes[is_rejected], class_name, threshold),
            )
            features += (feature._replace(name=feature.name + name_suffix) for feature in detections)
    if not features:
        return None
    project = run_outputs.project
    origin = open_source(project.get_slide_path(slide)).origin if slide.path else (0, 0)
    # In the window's order, which gives each class its color there.
    class_names = dict.fromkeys((*project.classes.names, *project.target.tile_classes, *run_outputs.classes.names))
    return _encode_collection(features, slide.slide_id, origin, tuple(class_names))


def _create_squares(boxes: IntArray) -> np.ndarray:
    return shapely.box(*boxes[:, :2].T, *(boxes[:, :2] + boxes[:, 2:]).T)


def _list_top_tiles(tiles: _ScoredTiles, class_name: str, top_count: int) -> Iterator[Feature]:
    for rank, row in enumerate(select_top_k(tiles.reviewed_scores, top_count), 1):
        measurements = {"Score": round(float(tiles.scores[row]), 4), "Rank": rank}
        measurements["Reviewed score"] = round(float(tiles.reviewed_scores[row]), 4)
        measurements |= {f"Votes for {name}": int(counts[row]) for name, counts in tiles.votes.items()}
        if tiles.is_selected[row]:
            name, label = f"Top {rank}", class_name
        else:
            name, label = f"Top {rank} for {class_name}", BELOW_THRESHOLD
        key = f"top {tiles.boxes[row].tolist()} {class_name}"
        yield Feature(_create_squares(tiles.boxes[[row]])[0], key, "detection", name, label, measurements)


def _list_regions(
    tiles: _ScoredTiles, rejected_boxes: IntArray, class_name: str, threshold: float
) -> Iterator[Feature]:
    rows = np.flatnonzero(tiles.is_selected)
    boxes = tiles.boxes[rows]
    squares, rejected_squares = _create_squares(boxes), _create_squares(rejected_boxes)
    # Where tiles overlap, the neighbours of a rejected tile would otherwise cover it.
    _, covered_indices = shapely.STRtree(rejected_squares).query(squares, "overlaps")
    area = shapely.disjoint_subset_union_all(squares)
    if len(covered_indices):
        area = area.difference(shapely.union_all(rejected_squares[np.unique(covered_indices)]))
    regions = shapely.get_parts(area)
    centers = shapely.points(boxes[:, :2] + boxes[:, 2:] / 2)
    tile_indices, region_indices = shapely.STRtree(regions).query(centers, "intersects")
    occupied_indices, region_indices = np.unique(region_indices, return_inverse=True)
    regions = regions[occupied_indices]
    tile_counts = np.bincount(region_indices, minlength=len(regions))
    columns: dict[str, np.ndarray] = {"Mean score": tiles.scores, "Mean reviewed score": tiles.reviewed_scores}
    columns |= {f"Mean votes for {name}": counts for name, counts in tiles.votes.items()}
    means = {
        title: (np.bincount(region_indices, values[rows[tile_indices]], len(regions)) / tile_counts).round(4).tolist()
        for title, values in columns.items()
    }
    regions = shapely.simplify(regions, 0)
    for index, wkt in enumerate(shapely.to_wkt(shapely.normalize(regions))):
        measurements = {title: values[index] for title, values in means.items()} | {"Tiles": int(tile_counts[index])}
        name = f"Reviewed map, {threshold:g} or more"
        yield Feature(regions[index], f"region {wkt} {class_name}", "detection", name, class_name, measurements)


def _encode_collection(
    features: list[Feature], slide_id: str, origin: tuple[int, int], class_names: tuple[str, ...]
) -> bytes:
    geometries = shapely.transform(np.array([feature.geometry for feature in features]), lambda xy: xy - origin)
    labels = {feature.label for feature in features}
    colors = {label: ImageColor.getrgb(get_label_color(label, class_names)) for label in labels}
    colors[BELOW_THRESHOLD] = BELOW_THRESHOLD_RGB
    slide_namespace = uuid.uuid5(ID_NAMESPACE, slide_id)
    records = [
        {
            "type": "Feature",
            "id": uuid.uuid5(slide_namespace, feature.key),  # QuPath reads a UUID here, and not in "properties".
            "geometry": msgspec.Raw(geometry),
            "properties": {
                "objectType": feature.object_type,
                "name": feature.name,
                "classification": {"name": feature.label, "color": colors[feature.label]},
                "measurements": feature.measurements,
            },
        }
        for feature, geometry in zip(features, shapely.to_geojson(geometries), strict=True)
    ]
    return msgspec.json.encode({"type": "FeatureCollection", "features": records})
