"""Read annotations from QuPath GeoJSON, ASAP XML and ImageScope XML."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from defusedxml import DefusedXmlException, ElementTree
from shapely.geometry import shape
from shapely.geometry.base import BaseGeometry

from napari_rankmix.domain.errors import SlideError

SUFFIXES = (".geojson", ".json", ".xml")
MAX_BYTES = 128 << 20
MAX_COORDINATE = 1e8
MAX_DEPTH = 64
"""The limit for nested JSON arrays and objects, or XML elements. A QuPath multipolygon needs 8."""
DEPTH_ERROR_MESSAGE = f"nested more than {MAX_DEPTH} levels deep, the limit"
DEPTH_CHUNK_BYTES = 1 << 20
UNCLASSIFIED = "unclassified"
DETECTION_OBJECT_TYPES = ("detection", "cell", "PathDetectionObject", "PathCellObject")
IMAGESCOPE_ELLIPSE_TYPE, IMAGESCOPE_LINE_TYPES = "2", ("3", "4", "5")


class Shape(NamedTuple):
    """One annotation: its name in the file, and its geometry in level-0 pixels."""

    name: str
    geometry: BaseGeometry


def read_annotations(path: Path, origin: tuple[int, int] = (0, 0)) -> list[Shape]:
    """Return the file's polygons, made valid, in level-0 pixels. Raise `SlideError` if it cannot be read.

    `origin` is the level-0 position of QuPath's (0, 0). Points, lines and detections are skipped.
    """
    if path.stat().st_size > MAX_BYTES:
        raise SlideError(
            f"{path.name} is over {MAX_BYTES >> 20} MB, the limit for outlines. Export annotations without detections."
        )
    try:
        if path.suffix.lower() == ".xml":
            root = _parse_xml(path)
            if root.tag not in ("ASAP_Annotations", "Annotations"):
                raise ValueError(f"root element <{root.tag[:40]}> is neither ASAP's nor ImageScope's")
            shapes = list(_iter_asap_shapes(root) if root.tag == "ASAP_Annotations" else _iter_imagescope_shapes(root))
        else:
            shapes = [
                Shape(name, shapely.transform(area, lambda xy: xy + origin))
                for name, area in _iter_geojson_shapes(_parse_json(path))
            ]
    except DefusedXmlException:
        raise SlideError(f"{path.name} declares XML entities, which are refused. Export it again.") from None
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OverflowError,
        SyntaxError,
        shapely.errors.ShapelyError,
    ) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else str(error)[:120]
        raise SlideError(f"{path.name} cannot be read as outlines ({cause}). Export it again.") from error
    return [Shape(name.strip() or UNCLASSIFIED, area) for name, area in shapes if not area.is_empty]


def resolve_overlaps(shapes: list[Shape], labels: Mapping[str, str]) -> dict[str, BaseGeometry]:
    """Return disjoint geometries by label. Where shapes overlap, the smaller one takes precedence.

    `labels` maps shape names to labels. Shapes with any other name are skipped.
    """
    labeled_shapes = [Shape(labels[name], area) for name, area in shapes if name in labels]
    labeled_shapes.sort(key=lambda labeled_shape: labeled_shape.geometry.area)
    tree = shapely.STRtree([area for _, area in labeled_shapes])
    areas_by_label = defaultdict(list)
    for index, (label, area) in enumerate(labeled_shapes):
        smaller_shapes = (labeled_shapes[other_index] for other_index in tree.query(area) if other_index < index)
        excluded_areas = [other.geometry for other in smaller_shapes if other.name != label]
        areas_by_label[label].append(area.difference(shapely.union_all(excluded_areas)) if excluded_areas else area)
    return {label: shapely.union_all(areas) if len(areas) > 1 else areas[0] for label, areas in areas_by_label.items()}


def _parse_json(path: Path) -> Any:
    """Parse `path` after checking its depth, since the parser recurses until the stack is exhausted."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content))
    unescaped = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets_and_quotes = unescaped.translate(None, bytes(set(range(256)) - set(b'[]{}"')))
    brackets = re.sub(rb'"[^"]*"?', b"", brackets_and_quotes.replace(b'""', b""))
    depth_changes = np.frombuffer(brackets.translate(bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")), np.int8)
    depth = 0
    for start in range(0, len(depth_changes), DEPTH_CHUNK_BYTES):
        depths = depth + depth_changes[start : start + DEPTH_CHUNK_BYTES].cumsum()
        if depths.max() > MAX_DEPTH:
            raise ValueError(DEPTH_ERROR_MESSAGE)
        depth = int(depths[-1])
    return json.loads(text)


def _parse_xml(path: Path) -> Element:
    depth = 0
    with path.open("rb") as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_DEPTH:
                raise ValueError(DEPTH_ERROR_MESSAGE)
            if depth == 0:
                root: Element = element
    return root


def _repair_geometry(geometry: BaseGeometry) -> BaseGeometry:
    """Return the polygonal parts of `geometry` as a valid multipolygon."""
    if not np.abs(shapely.get_coordinates(geometry)).max(initial=0) < MAX_COORDINATE:
        raise ValueError(f"a coordinate is far outside any slide: the limit is {MAX_COORDINATE:,.0f} pixels")
    valid_geometry = (
        geometry if geometry.is_valid else shapely.make_valid(geometry, method="structure", keep_collapsed=False)
    )
    parts = shapely.get_parts(shapely.get_parts(valid_geometry))
    return shapely.MultiPolygon([part for part in parts if isinstance(part, shapely.Polygon)])


def _iter_geojson_shapes(document: Any) -> Iterator[Shape]:
    for feature in document if isinstance(document, list) else document.get("features", [document]):
        properties = feature.get("properties") or {}
        if properties.get("objectType", properties.get("object_type", feature.get("id"))) in DETECTION_OBJECT_TYPES:
            continue
        classification = properties.get("classification") or {}
        name = (
            classification
            if isinstance(classification, str)
            else classification.get("name") or ": ".join(classification.get("names", ()))
        )
        if geometry := feature if "coordinates" in feature else feature["geometry"]:
            yield Shape(str(name or properties.get("name") or ""), _repair_geometry(shape(geometry)))


def _parse_points(elements: list[Element]) -> np.ndarray:
    # ASAP and ImageScope write a decimal comma in some locales.
    return np.array([[float(element.attrib[axis].replace(",", ".")) for axis in "XY"] for element in elements]).reshape(
        -1, 2
    )


def _build_polygon(points: np.ndarray) -> BaseGeometry:
    return _repair_geometry(shapely.Polygon(points if len(points) > 2 else None))


def _iter_asap_shapes(root: Element) -> Iterator[Shape]:
    for annotation in root.iter("Annotation"):
        if annotation.get("Type", "Polygon") in ("Polygon", "Spline", "Rectangle"):
            vertices = sorted(annotation.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
            group = annotation.get("PartOfGroup", "None")
            yield Shape("" if group == "None" else group, _build_polygon(_parse_points(vertices)))


def _iter_imagescope_shapes(root: Element) -> Iterator[Shape]:
    """Yield each layer's regions, minus the negative regions of that layer."""
    for layer in root.findall("Annotation"):
        attribute_values = [
            attribute.get("Value") or attribute.get("Name", "") for attribute in layer.findall("Attributes/Attribute")
        ]
        name = layer.get("Name") or next(
            (text for text in attribute_values if text != "Description"), f"layer {layer.get('Id')}"
        )
        regions = [
            (region, _parse_imagescope_region(region))
            for region in layer.iter("Region")
            if region.get("Type") not in IMAGESCOPE_LINE_TYPES
        ]
        negative_areas = [area for region, area in regions if region.get("NegativeROA") == "1"]
        for region, area in regions:
            if region.get("NegativeROA") != "1":
                # A region that lies entirely inside a negative region is preserved.
                holes = [
                    negative_area
                    for negative_area in negative_areas
                    if negative_area.intersects(area) and not negative_area.covers(area)
                ]
                yield Shape(name, _repair_geometry(area.difference(shapely.union_all(holes))) if holes else area)


def _parse_imagescope_region(region: Element) -> BaseGeometry:
    points = _parse_points(list(region.iter("Vertex")))
    if region.get("Type") == IMAGESCOPE_ELLIPSE_TYPE and len(points) == 2:
        angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
        points = points.mean(axis=0) + np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.ptp(points, axis=0) / 2
    return _build_polygon(points)
