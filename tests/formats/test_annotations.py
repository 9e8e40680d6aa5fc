"""Parsing of QuPath, ASAP and ImageScope annotation files."""

import json
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_rankmix.domain.errors import SlideError
from napari_rankmix.formats.annotations import read_annotations, resolve_overlaps


def make_ring(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side], [left, top]]


def make_feature(coordinates, kind="Polygon", **properties):
    return {"type": "Feature", "geometry": {"type": kind, "coordinates": coordinates}, "properties": properties}


def read_areas(path, content, **options):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    shapes = read_annotations(path, **options)
    return {
        name: area.area for name, area in resolve_overlaps(shapes, {shape.name: shape.name for shape in shapes}).items()
    }


def test_qupath_geojson_handles_holes_multipolygons_and_self_intersections(tmp_path):
    features = [
        make_feature([make_ring(0, 0, 10), make_ring(2, 2, 2)], classification={"name": "hole", "colorRGB": -3670016}),
        make_feature(
            [[make_ring(20, 0, 2)], [make_ring(30, 0, 3)]], "MultiPolygon", classification={"names": ["parts", "two"]}
        ),
        make_feature([[[40, 0], [50, 10], [50, 0], [40, 10], [40, 0]]], objectType="annotation", name="bow"),
        make_feature([make_ring(60, 0, 1)]),
        make_feature([make_ring(70, 0, 5)], objectType="cell", classification={"name": "cell"}),
        make_feature([1, 1], "Point", name="point"),
    ]
    expected = {"hole": 96, "parts: two": 13, "bow": 50, "unclassified": 1}
    assert read_areas(tmp_path / "a.json", features) == expected
    assert read_areas(tmp_path / "a.geojson", {"type": "FeatureCollection", "features": features}) == expected
    assert read_areas(tmp_path / "b.geojson", features[0]) == {"hole": 96}


def test_asap_nested_annotation_is_subtracted_from_enclosing_one(tmp_path):
    def format_annotation(group, points):
        corners = "".join(f'<Coordinate Order="{i}" X="{x},0" Y="{y}"/>' for i, (x, y) in enumerate(points[:-1]))
        return f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>{corners}</Coordinates></Annotation>'

    annotations = format_annotation("normal", make_ring(2, 2, 3)) + format_annotation("metastases", make_ring(0, 0, 10))
    assert read_areas(
        tmp_path / "a.xml", f"<ASAP_Annotations><Annotations>{annotations}</Annotations></ASAP_Annotations>"
    ) == {
        "normal": 9,
        "metastases": 91,
    }


def test_imagescope_negative_regions_and_ellipses(tmp_path):
    def format_region(points, kind=0, negative=0):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        return f'<Region Type="{kind}" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'

    regions = (
        format_region(make_ring(0, 0, 10))
        + format_region(make_ring(2, 2, 4), negative=1)
        + format_region(make_ring(3, 3, 1))
        + format_region([[0, 0], [9, 9]], 4)
    )
    layers = f'<Annotation Name="cut"><Regions>{regions}</Regions></Annotation>'
    layers += f'<Annotation Id="2"><Regions>{format_region([[20, 0], [40, 10]], 2)}</Regions></Annotation>'
    assert read_areas(tmp_path / "a.xml", f"<Annotations>{layers}</Annotations>") == {
        "cut": 85,
        "layer 2": pytest.approx(157, abs=0.2),
    }


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xml", '<!DOCTYPE x [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><Annotations>&b;</Annotations>', "entities"),
        ("a.xml", "<Annotations><Annotation>", "no element"),
        ("a.xml", "<svg/>", "neither"),
        ("a.geojson", "[" * 100_000, "more than 64 levels"),
        ("a.geojson", '{"a\\"]":' * 65, "more than 64 levels"),
        ("a.xml", "<Annotations>" + "<Annotation>" * 100_000, "more than 64 levels"),
        ("a.geojson", [make_feature([make_ring(0, 0, 1e300)])], "far outside"),
    ],
    ids=range(7),
)
def test_invalid_file_error_names_file_and_cause(tmp_path, name, content, cause):
    with pytest.raises(SlideError, match=f"{name}.*{cause}"):
        read_areas(tmp_path / name, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_depth_check_accepts_max_depth_and_ignores_brackets_in_strings(tmp_path, encoding):
    name = '\\"' + "[{" * 100 + "\\"
    document = make_feature([make_ring(0, 0, 2)], name=name, metadata=json.loads("[" * 62 + "]" * 62))
    (tmp_path / "a.geojson").write_text(json.dumps(document), encoding)
    assert [shape.name for shape in read_annotations(tmp_path / "a.geojson")] == [name]


json_keys = st.sampled_from(
    ["features", "geometry", "type", "coordinates", "properties", "classification", "name", "names"]
)
json_leaves = (
    st.none() | st.integers(-9, 9) | st.sampled_from(["Polygon", "MultiPolygon", "Feature", [make_ring(0, 0, 4)]])
)


@given(
    st.recursive(
        json_leaves, lambda children: st.lists(children, max_size=4) | st.dictionaries(json_keys, children, max_size=4)
    )
)
def test_arbitrary_json_returns_shapes_or_raises_slide_error(tmp_path_factory, document):
    try:
        assert all(
            area > 0 for area in read_areas(tmp_path_factory.getbasetemp() / "fuzz.json", json.dumps(document)).values()
        )
    except SlideError as error:
        assert "fuzz.json" in str(error)


XML_TAGS = ["Annotations", "Annotation", "Regions", "Region", "Vertices", "Vertex", "Coordinates", "Coordinate"]
xml_attributes = st.dictionaries(
    st.sampled_from(["X", "Y", "Type", "Order", "Name", "PartOfGroup", "NegativeROA"]),
    st.sampled_from(["", "0", "1", "2", "-7", "3,5", "nan", "1e999", "Polygon", "Rectangle", "Spline"]),
)
CORNERS = "".join(f'<CORNER Order="{i}" X="{x}" Y="{y}"/>' for i, (x, y) in enumerate(make_ring(0, 0, 4)))
VALID_XML_BY_ROOT = {
    "Annotations": '<Annotation Name="a"><Regions><Region Type="0"><Vertices>'
    + CORNERS.replace("CORNER", "Vertex")
    + "</Vertices></Region></Regions></Annotation>",
    "ASAP_Annotations": '<Annotations><Annotation Type="Polygon"><Coordinates>'
    + CORNERS.replace("CORNER", "Coordinate")
    + "</Coordinates></Annotation></Annotations>",
}


@given(
    st.sampled_from(list(VALID_XML_BY_ROOT)),
    st.lists(st.tuples(st.integers(1, 8), st.none() | st.sampled_from(XML_TAGS), xml_attributes), max_size=4),
)
def test_mutated_xml_returns_shapes_or_raises_slide_error(tmp_path_factory, root, changes):
    document = ElementTree.fromstring(f"<{root}>{VALID_XML_BY_ROOT[root]}</{root}>")
    for index, name, new_attributes in changes:
        element = list(document.iter())[index]
        element.tag = name or element.tag
        element.attrib = (element.attrib if index % 2 else {}) | new_attributes
    try:
        areas = read_areas(tmp_path_factory.getbasetemp() / "fuzz.xml", ElementTree.tostring(document, "unicode"))
        assert all(0 < area < 1e4 for area in areas.values())
    except SlideError as error:
        assert "fuzz.xml" in str(error)
