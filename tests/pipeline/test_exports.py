"""Exported tables, GeoJSON, heatmaps, figures and images, through `api.export`."""

import json
import shutil
import uuid

import numpy as np
import pytest
import shapely
import tifffile
from factories import append_reviews, export_rows, make_tissue, read_csv, write_csv
from PIL import Image
from sklearn.metrics import cohen_kappa_score
from vendor_formats import write_scn

from napari_rankmix import api
from napari_rankmix.analysis.agreement import compute_reviewer_agreement
from napari_rankmix.api.exports import SUPPORTED_OPTIONS
from napari_rankmix.domain.geometry import Box, Tiles
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.pipeline.exports.figures import create_slide_figure
from napari_rankmix.pipeline.models.snapshot import take_snapshot
from napari_rankmix.pipeline.run_outputs import RunOutputs, SlideOutputs
from napari_rankmix.project.annotation_store import read_stored_annotations
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Votes

TILE_KEY = ReviewKey("s0", "tile", Box(224, 224, 224))
TABLE_EXPORTS = ["slides", "tiles", "worklist", "reviews", "labels", "audit"]
SLIDE_FILE_EXPORTS = {"geojson": "s0.geojson", "heatmaps": "s0.ome.tif", "figures": "s0.png", "images": "tiles.csv"}


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def export_features(project, output_directory, **options):
    api.export("geojson", project.directory, output_directory, slide="s0", **options)
    return json.loads((output_directory / "s0.geojson").read_text())["features"]


def patch_slide_outputs(monkeypatch, corners, scores, votes=None):
    """Give every slide these 224-pixel tiles, their tumor scores and their (normal, tumor) votes."""
    outputs = SlideOutputs(
        Tiles(np.array(corners), 224),
        np.array(scores, np.float32)[:, None],
        votes and Votes(np.array(votes, np.uint8), np.zeros(len(votes), bool)),
    )
    monkeypatch.setattr(RunOutputs, "read_slide_outputs", lambda self, slide_id: outputs)


def update_prediction(project, slide_id, **fields):
    path = project.runs.get_current_run().directory / "result.json"
    result = json.loads(path.read_text())
    result["predictions"][slide_id] |= fields
    path.write_text(json.dumps(result))


def read_tile_labels(project):
    return {
        name: [labels.rows.tolist(), labels.codes.tolist()]
        for name, labels in take_snapshot(project, project.get_bag_store(), TrainRecipe()).tile_labels.items()
        if len(labels)
    }


def test_geojson_is_valid_and_round_trips_tile_labels(trained, tmp_path):
    project_copy = Project(shutil.copytree(trained.directory, tmp_path / "copy"))
    tiles = trained.get_bag_store().read_tiles("s0")
    append_reviews(
        trained,
        [
            (ReviewKey("s0", "tile", tiles.get_box(row)), label)
            for row, label in enumerate(["tumor", "normal", "artefact", "cannot tell"], 4)
        ],
    )
    api.export("geojson", trained.directory, tmp_path / "out", top=3, threshold=0.3)
    features = json.loads((tmp_path / "out" / "s0.geojson").read_text())["features"]
    assert all(
        shapely.geometry.shape(feature["geometry"]).is_valid
        and len(feature["properties"]["classification"]["color"]) == 3
        for feature in features
    )
    scores = np.delete([float(row["reviewed_tumor"]) for row in export_rows("tiles", trained, slide="s0")], [5, 6])
    assert [feature["properties"]["measurements"]["Reviewed score"] for feature in features[4:7]] == pytest.approx(
        sorted(scores)[:-4:-1], abs=1e-4
    )
    assert (
        sum(shapely.geometry.shape(feature["geometry"]).area for feature in features[7:])
        == (scores >= 0.3).sum() * 224**2
    )
    api.import_annotations(project_copy.directory, tmp_path / "out")
    assert read_tile_labels(project_copy) == read_tile_labels(trained) == {"s0": [[4, 5, 6, 7], [1, 0, -3, -2]]}


def test_geojson_origin_is_the_bounds_corner(tmp_path):
    (tmp_path / "slides").mkdir()
    write_scn(tmp_path / "slides", make_tissue(512, 512))
    api.init(
        project_directory := tmp_path / "p",
        write_csv(tmp_path / "t.csv", "slide_id label", [("a", "tumor")]),
        tmp_path / "slides",
    )
    append_reviews(Project(project_directory), [(ReviewKey("a", "tile", Box(672, 448, 224)), "tumor")])
    api.export("geojson", project_directory, tmp_path / "out")
    assert shapely.from_geojson((tmp_path / "out" / "a.geojson").read_text()).bounds[:2] == (672 - 512, 448 - 256)
    api.import_annotations(project_directory, tmp_path / "out")
    assert read_stored_annotations(Project(project_directory), "a").areas["tumor"].bounds[:2] == (672, 448)


def test_heatmap_pixels_hold_scores_at_tile_coordinates(trained, tmp_path):
    outputs = RunOutputs.load(trained).read_slide_outputs("s0")
    api.export("heatmaps", trained.directory, tmp_path / "maps")
    with tifffile.TiffFile(tmp_path / "maps" / "s0.ome.tif") as tiff:
        image = tiff.series[0].asarray()[0]
        assert len(tiff.series[0].levels) > 1 and 'PhysicalSizeX="16.0"' in tiff.ome_metadata
    for inset in (0, 223):
        x, y = ((outputs.tiles.xy + inset) // 32).T
        assert np.allclose((image[y, x] - 1) / 254, outputs.scores[:, 0], atol=0.003)


def test_exported_image_equals_slide_pixels(trained, tmp_path):
    append_reviews(trained, [(ReviewKey("s0", "tile", Box(448, 224, 224)), "tumor")])
    api.export("images", trained.directory, tmp_path / "images")
    (row,) = read_csv(tmp_path / "images" / "tiles.csv")
    expected = tifffile.imread(trained.get_slide_path(trained.slides["s0"]))[224:448, 448:672]
    assert row["path"].startswith("tumor/") and np.array_equal(Image.open(tmp_path / "images" / row["path"]), expected)


def test_export_refuses_project_files(trained):
    with pytest.raises(api.RankmixError, match="part of the project"):
        api.export("slides", trained.directory, trained.directory / "cohort.csv")


@pytest.mark.parametrize("kind", [*TABLE_EXPORTS, "report"])
def test_file_export_refuses_the_label_table(trained, tmp_path, kind):
    (path := tmp_path / "labels.csv").write_text("slide_id,label\ns0,tumor\n")
    with pytest.raises(api.RankmixError, match=r"Cannot replace .*labels\.csv"):
        api.report(trained.directory, path) if kind == "report" else api.export(kind, trained.directory, path)
    assert path.read_text() == "slide_id,label\ns0,tumor\n"


@pytest.mark.parametrize(("kind", "name"), SLIDE_FILE_EXPORTS.items())
def test_directory_export_refuses_user_files_and_adds_nothing(trained, tmp_path, kind, name):
    append_reviews(trained, [(TILE_KEY, "tumor")])
    (directory := tmp_path / "user").mkdir()
    (user_file := directory / name.replace("s0", "s1")).write_text("user data")
    with pytest.raises(api.RankmixError, match="Cannot replace"):
        api.export(kind, trained.directory, directory)
    assert list(directory.iterdir()) == [user_file] and user_file.read_text() == "user data"


def test_geojson_of_a_slide_without_content_is_removed(bags, tmp_path):
    event = append_reviews(bags, [(TILE_KEY, "tumor")])
    assert len(export_features(bags, tmp_path / "out")) == 1
    append_reviews(bags, [], retracts=event.id)
    api.export("geojson", bags.directory, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("is_slide_readable", [True, False])
def test_relabeled_tile_is_removed_from_previous_class_directory(trained, tmp_path, monkeypatch, is_slide_readable):
    append_reviews(trained, [(TILE_KEY, "tumor")])
    api.export("images", trained.directory, directory := tmp_path / "out")
    append_reviews(trained, [(TILE_KEY, "normal")])
    if not is_slide_readable:
        monkeypatch.setattr(Project, "get_slide_path", lambda self, slide: tmp_path / "absent.tif")
    api.export("images", trained.directory, directory)
    expected = ["normal/s0_224_224_224.png"] * is_slide_readable
    assert sorted(read_files(directory)) == [*expected, "tiles.csv"] and not (directory / "tumor").exists()
    assert [row["path"] for row in read_csv(directory / "tiles.csv")] == expected


def test_image_export_of_one_slide_keeps_other_slides_and_user_images(trained, tmp_path):
    append_reviews(trained, [(TILE_KEY, "tumor"), (TILE_KEY._replace(slide_id="s2"), "tumor")])
    api.export("images", trained.directory, directory := tmp_path / "out")
    (directory / "tumor" / "user.png").write_text("user data")
    expected = read_files(directory)
    api.export("images", trained.directory, directory, slide="s0")
    assert read_files(directory) == expected


def test_edited_image_is_not_deleted_after_a_correction(trained, tmp_path):
    append_reviews(trained, [(TILE_KEY, "tumor")])
    api.export("images", trained.directory, directory := tmp_path / "out")
    (directory / "tumor" / "s0_224_224_224.png").write_text("edited")
    expected = read_files(directory)
    append_reviews(trained, [(TILE_KEY, "normal")])
    with pytest.raises(api.RankmixError, match="edited"):
        api.export("images", trained.directory, directory)
    assert read_files(directory) == expected


@pytest.mark.parametrize("kind", [*TABLE_EXPORTS, *SLIDE_FILE_EXPORTS])
@pytest.mark.parametrize(
    ("options", "expected"), [({"slide": "s2"}, {"s2"}), ({"site": "B", "grade": "poor"}, {"s4"})], ids=str
)
def test_slide_filters_restrict_every_export(trained, tmp_path, kind, options, expected):
    append_reviews(trained, [(TILE_KEY._replace(slide_id=slide_id), "tumor") for slide_id in trained.slides])
    append_reviews(trained, [(ReviewKey(slide_id, "quality"), "3") for slide_id in ("s0", "s4")])
    append_reviews(trained, [], retracts=append_reviews(trained, [(TILE_KEY, "normal")]).id)
    api.export(kind, trained.directory, output_path := tmp_path / "out", **options)
    if kind in TABLE_EXPORTS:
        assert {row["slide_id"] for row in read_csv(output_path)} == expected
    else:
        assert {path.name[:2] for path in output_path.rglob("s*")} == expected


def test_options_that_do_not_apply_are_refused(bags, tmp_path):
    values = {"run": 1, "top": 10, "threshold": 0.5, "reason": "uncertain", "slide": "s0", "site": "A", "grade": "1"}
    for kind, supported in SUPPORTED_OPTIONS.items():
        for name in values.keys() - supported:
            with pytest.raises(api.RankmixError, match=f"Invalid {name}=.*export {kind} has no such option"):
                api.export(kind, bags.directory, tmp_path / "out", **{name: values[name]})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options", [{"slide": "s9"}, {"site": "C"}, {"grade": "4"}, {"top": -1}, {"threshold": 50}], ids=str
)
def test_invalid_option_value_is_named(trained, tmp_path, options):
    with pytest.raises(api.RankmixError, match=f"Invalid {next(iter(options))}="):
        api.export("geojson", trained.directory, tmp_path / "out", **options)


@pytest.fixture
def adjudicated_project(bags):
    """Ana and Ben disagree on six of nine tiles. Ana adjudicates those, and Ben then answers the first again."""
    keys = [ReviewKey("s0", "tile", Box(100 * index, 0, 100)) for index in range(9)]
    append_reviews(bags, zip(keys, ["tumor"] * 5 + ["normal"] * 4, strict=True), "Ana")
    append_reviews(bags, zip(keys, ["normal"] * 3 + ["tumor"] * 5 + ["normal"], strict=True), "Ben")
    append_reviews(
        bags,
        [(key, "normal") for key in bags.load_review_index().list_disagreements()],
        "Ana",
        adjudicates=True,
    )
    append_reviews(bags, [(keys[0], "tumor")], "Ben")
    return bags


def test_reviews_after_adjudication_give_the_reviewers_kappa(adjudicated_project):
    rows = export_rows("reviews", adjudicated_project)
    independent_answers = [
        [row["label"] for row in rows if (row["reviewer"], row["adjudicates"]) == (reviewer, "False")]
        for reviewer in ("Ana", "Ben")
    ]
    assert len(rows) == 9 + 9 + 6 and independent_answers[0] == ["tumor"] * 5 + ["normal"] * 4
    assert cohen_kappa_score(*independent_answers) == pytest.approx(
        compute_reviewer_agreement(adjudicated_project.load_review_index())[0].kappa
    )


def test_reviews_round_trip_keeps_consensus_and_kappa(adjudicated_project, tmp_path):
    copy = Project(
        shutil.copytree(adjudicated_project.directory, tmp_path / "copy", ignore=shutil.ignore_patterns("reviews"))
    )
    api.export("reviews", adjudicated_project.directory, tmp_path / "reviews.csv")
    api.import_reviews(copy.directory, tmp_path / "reviews.csv")
    assert copy.load_review_index().get_tile_labels("s0") == adjudicated_project.load_review_index().get_tile_labels(
        "s0"
    )
    assert compute_reviewer_agreement(copy.load_review_index()) == compute_reviewer_agreement(
        adjudicated_project.load_review_index()
    )


def test_detections_give_votes_for_each_class(trained, tmp_path, monkeypatch):
    patch_slide_outputs(monkeypatch, [(0, 0), (224, 0), (896, 0)], [0.9, 0.7, 0.1], [(15, 0), (12, 3), (15, 0)])
    top_tile, region = (feature["properties"]["measurements"] for feature in export_features(trained, tmp_path, top=1))
    assert top_tile == {"Score": 0.9, "Reviewed score": 0.9, "Rank": 1, "Votes for normal": 15, "Votes for tumor": 0}
    assert region == {
        "Mean score": 0.8,
        "Mean reviewed score": 0.8,
        "Mean votes for normal": 13.5,
        "Mean votes for tumor": 1.5,
        "Tiles": 2,
    }


def test_region_of_overlapping_tiles_omits_a_rejected_one(trained, tmp_path, monkeypatch):
    patch_slide_outputs(monkeypatch, [(x, 0) for x in range(0, 560, 112)], [0.999] * 5)
    append_reviews(trained, [(ReviewKey("s0", "tile", Box(224, 0, 224)), "normal")])
    regions = export_features(trained, tmp_path, top=0)[1:]
    bounds = sorted(shapely.geometry.shape(region["geometry"]).bounds for region in regions)
    assert bounds == [(0, 0, 224, 224), (448, 0, 672, 224)]


def test_top_tile_under_the_threshold_is_not_positive(trained, tmp_path, monkeypatch):
    patch_slide_outputs(monkeypatch, [(0, 0), (896, 0)], [0.9, 0.6])
    properties = [feature["properties"] for feature in export_features(trained, tmp_path, threshold=0.7)]
    assert [(entry["name"], entry["classification"]["name"]) for entry in properties] == [
        ("Top 1", "tumor"),
        ("Top 2 for tumor", "below threshold"),
        ("Reviewed map, 0.7 or more", "tumor"),
    ]


def test_feature_ids_are_distinct_uuids_stable_across_exports(trained, tmp_path):
    append_reviews(trained, [(TILE_KEY, "tumor")])
    first = {
        uuid.UUID(feature["id"]): feature["geometry"]
        for feature in export_features(trained, tmp_path, top=2, threshold=0)
    }
    append_reviews(trained, [(TILE_KEY, "tumor"), (TILE_KEY._replace(box=Box(0, 0, 224)), "normal")])
    features = export_features(
        Project(shutil.move(trained.directory, tmp_path / "moved")), tmp_path, top=5, threshold=0
    )
    second = {uuid.UUID(feature["id"]): feature["geometry"] for feature in features}
    assert len(second) == len(features) == len(first) + 4 and first.items() <= second.items()


def test_heatmap_of_a_bounded_slide_has_the_geojson_origin(trained, tmp_path, monkeypatch):
    slide_path = write_scn(tmp_path, make_tissue(768, 512))
    monkeypatch.setattr(Project, "get_slide_path", lambda self, slide: slide_path)
    patch_slide_outputs(monkeypatch, [(896, 448)], [1.0])
    api.export("heatmaps", trained.directory, tmp_path / "out", slide="s0")
    rows, columns = np.nonzero(heatmap := tifffile.imread(tmp_path / "out" / "s0.ome.tif")[1])
    assert heatmap.shape == (512 // 32, 768 // 32)
    bounds = 32 * columns.min(), 32 * rows.min(), 32 * (columns.max() + 1), 32 * (rows.max() + 1)
    outline = shapely.geometry.shape(export_features(trained, tmp_path / "out")[0]["geometry"])
    assert bounds == outline.bounds == (384, 192, 608, 416)


def test_slide_table_has_run_exclusion_and_threshold_of_each_call(trained):
    append_reviews(trained, [(ReviewKey("s1", "quality"), "unusable")])
    rows = export_rows("slides", trained)
    assert {row["run"] for row in rows} == {trained.runs.get_current_run().id}
    assert [row["excluded"] for row in rows] == ["", "unusable", *[""] * 6]
    for row in (row for row in rows if row["predicted"] != "no call"):
        assert (row["predicted"] == "tumor") == (float(row["score_tumor"]) >= float(row["threshold"]))


def test_out_of_distribution_slide_is_no_call_in_table_figure_and_report(trained):
    update_prediction(trained, "s0", distance_ratio=3)
    row = export_rows("slides", trained)[0]
    assert row["predicted"] == "no call" and "out of distribution" in row["warnings"] and row["score_tumor"]
    title = create_slide_figure(RunOutputs.load(trained), "s0").get_suptitle()
    assert title.startswith("s0: no call\nout of distribution")
    assert 's0 <span class="quiet">no call' in api.report(trained.directory).read_text("utf-8")


def test_heatmap_export_is_reproducible(trained, tmp_path):
    for name in ("first", "second"):
        api.export("heatmaps", trained.directory, tmp_path / name, slide="s0")
    assert read_files(tmp_path / "first") == read_files(tmp_path / "second") != {}
