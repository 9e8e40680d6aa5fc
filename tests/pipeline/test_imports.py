"""Import of features, reviews and annotations through the API."""

import json
import shutil

import h5py
import numpy as np
import pytest
import shapely
import torch
from factories import append_reviews, export_rows, write_csv

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.pipeline.models.snapshot import take_snapshot
from napari_rankmix.project.project import Project

FEATURES = np.arange(12, dtype=np.float32).reshape(3, 4)
CORNERS = np.array([[519, 263], [7, 7], [7, 263]])


@pytest.fixture
def empty_project(tmp_path):
    api.init(
        tmp_path / "p", write_csv(tmp_path / "t.csv", "slide_id label mpp", [(name, "tumor", 0.25) for name in "abcde"])
    )
    (tmp_path / "in").mkdir()
    return Project(tmp_path / "p")


def write_h5(path, datasets, file_attributes=None, coords_attributes=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs.update(file_attributes or {})
        if coords_attributes:
            file["coords"].attrs.update(coords_attributes)


def get_tile_labels(project):
    return {
        name: [labels.rows.tolist(), labels.codes.tolist()]
        for name, labels in take_snapshot(project, project.get_bag_store(), TrainRecipe()).tile_labels.items()
        if len(labels)
    }


@pytest.mark.parametrize("tool", ["clam", "trident", "stamp", "old stamp"])
def test_imported_coordinates_are_converted_to_level_0_pixels(empty_project, tmp_path, tool):
    input_directory = tmp_path / "in"
    if tool == "clam":
        write_h5(input_directory / "h5_files/a.h5", {"features": FEATURES, "coords": CORNERS})
        write_h5(
            input_directory / "patches/a.h5",
            {"coords": CORNERS},
            coords_attributes={"patch_size": 256, "downsample": [2.0, 2.0]},
        )
        torch.save(torch.zeros(3, 4), input_directory / "a.pt")
    elif tool == "trident":
        write_h5(
            input_directory / "a.h5",
            {"features": FEATURES, "coords": CORNERS},
            coords_attributes={"patch_size_level0": 512, "overlap": "None"},
        )
    else:
        size_attributes = {"tile_size_um": 128.0} if tool == "stamp" else {"tile_size": 128, "unit": "um"}
        write_h5(input_directory / "a.h5", {"feats": FEATURES.astype("f2"), "coords": CORNERS * 0.25}, size_attributes)
    api.import_features(empty_project.directory, input_directory)
    tiles = empty_project.get_bag_store().read_tiles("a")
    assert (tiles.size, tiles.xy.tolist(), empty_project.get_bag_store().map_features("a").tolist()) == (
        512,
        CORNERS[[1, 2, 0]].tolist(),
        FEATURES[[1, 2, 0]].tolist(),
    )


def test_plain_arrays_are_imported_and_invalid_files_reported(empty_project, tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    input_directory = tmp_path / "in"
    np.save(input_directory / "a.npy", FEATURES * 1e6)
    torch.save(torch.from_numpy(FEATURES), input_directory / "b.pt")
    write_csv(input_directory / "c.csv", "0 1 2 3", FEATURES)
    np.save(input_directory / "d.npy", FEATURES * np.nan)
    np.save(input_directory / "e.npy", FEATURES[:, :3])
    report = "\n".join(api.import_features(empty_project.directory, input_directory))
    assert "d.npy holds values that are not finite" in report and "e.npy has 3 features, and the others 4" in report
    store = empty_project.get_bag_store()
    assert (
        (store.map_features("a") / 1e6).tolist()
        == store.map_features("b").tolist()
        == store.map_features("c").tolist()
        == FEATURES.tolist()
    )
    np.save(input_directory / "d.npy", FEATURES[:0])
    torch.save(PicklePayload(), input_directory / "e.pt")
    report = "\n".join(api.import_features(empty_project.directory, input_directory))
    assert "d.npy cannot be read as features (it is empty)" in report and "e.pt holds more than tensors" in report
    assert not (tmp_path / "executed").exists() and store.read_metadata("d") is store.read_metadata("e") is None


def test_files_with_minority_signature_are_skipped(empty_project, tmp_path):
    for name, encoder, size in [("a", "uni", 256), ("b", "uni", 256), ("c", "conch", 256), ("d", "uni", 128)]:
        write_h5(
            tmp_path / "in" / f"{name}.h5",
            {"feats": FEATURES, "coords": CORNERS},
            {"extractor": encoder, "tile_size_um": size},
        )
    api.import_features(empty_project.directory, tmp_path / "in")
    assert [name for name in "abcd" if empty_project.get_bag_store().read_metadata(name)] == ["a", "b"]


def test_reviews_round_trip_and_invalid_row_aborts_import(trained, tmp_path):
    other_project = Project(shutil.copytree(trained.directory, tmp_path / "other"))
    append_reviews(
        trained,
        [(ReviewKey("s0", "tile", Box(224, 0, 224)), "artefact"), (ReviewKey("s1", "slide"), "tumor")],
        "=cmd()",
    )
    append_reviews(trained, [(ReviewKey("s2", "quality"), "unusable")], "b")
    rows = export_rows("reviews", trained)
    shutil.copy(tmp_path / "exported-reviews.csv", tmp_path / "reviews.csv")
    with pytest.raises(api.RankmixError, match="line 3: 'maybe'"):
        api.import_reviews(
            other_project.directory,
            write_csv(
                tmp_path / "bad.csv", "slide_id x y size label", [("s0", 0, 0, 9, "tumor"), ("s0", 9, 0, 9, "maybe")]
            ),
        )
    assert api.import_reviews(other_project.directory, tmp_path / "reviews.csv") == ["Imported 3 reviews."]
    assert api.import_reviews(other_project.directory, tmp_path / "reviews.csv") == [
        "Imported 0 reviews; 3 were there already."
    ]
    assert export_rows("reviews", other_project) == rows and rows[0]["reviewer"] == "'=cmd()"
    assert [(row["label"], row["original_label"]) for row in export_rows("labels", other_project)][1] == (
        "tumor",
        "normal",
    )
    retracted_event = append_reviews(trained, [(ReviewKey("s3", "slide"), "tumor")])
    append_reviews(trained, [], retracts=retracted_event.id)
    assert [(row["kind"], row["retracted"]) for row in export_rows("audit", trained)][-2:] == [
        ("slide", "True"),
        ("retraction", "False"),
    ]


def test_annotations_require_class_and_reviews_take_precedence(bags, tmp_path):
    annotation = {
        "type": "Feature",
        "geometry": shapely.geometry.mapping(shapely.box(0, 0, 220, 100)),
        "properties": {"name": "CaP"},
    }
    (path := tmp_path / "s0.geojson").write_text(json.dumps(annotation))
    with pytest.raises(api.RankmixError, match="CaP match no class"):
        api.import_annotations(bags.directory, path)
    assert not (bags.directory / "annotations").exists()
    api.import_annotations(bags.directory, path, mapping={"cap": "Tumor"})
    append_reviews(bags, [(ReviewKey("s0", "tile", Box(100, 0, 100)), "cannot tell")])
    assert get_tile_labels(bags) == {"s0": [[0, 1], [1, -2]]}
    api.import_annotations(bags.directory, path, mapping={"CaP": "tumor"}, outside="negative")
    assert get_tile_labels(bags) == {"s0": [[0, 1, *range(3, 60)], [1, -2] + [0] * 57]}
