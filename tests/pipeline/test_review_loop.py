"""Tests of the reviewed map in exports, and of the worklist's response to reviews, on planted model maps."""

import json
import shutil

import numpy as np
import pytest
import shapely
import tifffile
from factories import FAST_TRAINING_OPTIONS, append_reviews, create_bag_project, export_rows, write_csv

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import SIGNED_OFF, ReviewEvent, ReviewKey
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.worklist import WorklistBuilder, build_worklist
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Run


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    project = create_bag_project(tmp_path_factory.mktemp("bags"), ["tumor", "normal"] * 6, tiles=100)
    api.train(project.directory, **FAST_TRAINING_OPTIONS)
    return project.directory


@pytest.fixture
def maps(monkeypatch):
    """Replace the model maps by these 10 x 10 arrays. Positive slides have a lesion in rows and columns 2 to 4."""
    maps = {f"s{index}": np.full((10, 10), 0.002, np.float32) for index in range(12)}
    for scores in list(maps.values())[::2]:
        scores[2:5, 2:5] = 0.99
    monkeypatch.setattr(Run, "read_scores", lambda _, slide_id: maps[slide_id].reshape(-1, 1).copy())
    return maps


@pytest.fixture
def project(trained_directory, maps, tmp_path):
    return Project(shutil.copytree(trained_directory, tmp_path / "project"))


def get_key(slide_id, row, column):
    return ReviewKey(slide_id, "tile", Box(100 * column, 100 * row, 100))


def read_column(project, slide_id, column="reviewed_tumor"):
    return np.array([float(row[column]) for row in export_rows("tiles", project, slide=slide_id)]).reshape(10, 10)


def list_keys(project, reason):
    items = build_worklist(RunOutputs.load(project), project.load_review_index())
    return [item.key for item in items if item.reason == reason]


def import_rows(project, answers, **options):
    rows = [(key.slide_id, *key.box, label) for key, label in answers]
    path = write_csv(project.directory.parent / "answers.csv", "slide_id x y size label", rows)
    return api.import_reviews(project.directory, path, **options)


def test_tile_table_has_the_review_and_leaves_the_model_map(project, maps):
    append_reviews(project, [(get_key("s0", 3, 3), "normal"), (get_key("s0", 2, 2), "cannot tell")])
    rows = export_rows("tiles", project, slide="s0")
    labels = {index: row["review_label"] for index, row in enumerate(rows) if row["review_label"]}
    assert labels == {33: "normal", 22: "cannot tell"}
    assert float(rows[33]["reviewed_tumor"]) <= 0.05 and float(rows[22]["reviewed_tumor"]) > 0.9
    assert read_column(project, "s0", "score_tumor") == pytest.approx(maps["s0"], abs=1e-6)


def test_undone_review_leaves_no_trace_in_the_map(project):
    expected = read_column(project, "s0")
    event = append_reviews(project, [(get_key("s0", 3, 3), "normal")])
    project.open_review_log().append_event(ReviewEvent.create(event.order + 1, "simulated", retracts=event.id))
    assert np.array_equal(read_column(project, "s0"), expected)


@pytest.mark.parametrize("threshold", [0, 0.5, 1])
def test_geojson_follows_reviews_at_any_threshold(project, tmp_path, threshold):
    append_reviews(project, [(get_key("s0", 3, 3), "normal"), (get_key("s0", 8, 8), "tumor")])
    api.export("geojson", project.directory, tmp_path / "out", slide="s0", threshold=threshold)
    area = shapely.union_all(
        [
            shapely.geometry.shape(feature["geometry"])
            for feature in json.loads((tmp_path / "out" / "s0.geojson").read_text())["features"]
            if feature["properties"]["objectType"] == "detection"
            and feature["properties"]["classification"]["name"] == "tumor"
        ]
    )
    assert shapely.contains_xy(area, [350, 850], [350, 850]).tolist() == [False, True]


def test_heatmap_has_the_correction_in_its_reviewed_channel_only(project, tmp_path):
    append_reviews(project, [(get_key("s0", row, column), "normal") for row in (2, 3, 4) for column in (2, 3)])
    api.export("heatmaps", project.directory, tmp_path / "out", slide="s0")
    with tifffile.TiffFile(tmp_path / "out" / "s0.ome.tif") as tiff:
        model_value, reviewed_value = tiff.asarray()[:, 350 // 32, 250 // 32]
        assert 0 < tiff.ome_metadata.index("score_tumor") < tiff.ome_metadata.index("reviewed_tumor")
    assert model_value > 250 and 1 <= reviewed_value < 15


def test_undisputed_negative_label_fades_a_false_alarm(project, maps):
    maps["s1"][5, 5] = 0.7
    assert read_column(project, "s1").max() < 0.05


def test_confident_tile_disputes_a_negative_label_until_sign_off(project, maps):
    maps["s1"][5, 5] = 0.99
    assert read_column(project, "s1") == pytest.approx(maps["s1"], abs=1e-6)
    append_reviews(project, [(ReviewKey("s1", "signoff"), SIGNED_OFF)])
    assert read_column(project, "s1").max() < 0.5


def test_negative_label_against_the_call_leaves_the_model_map(project, maps):
    maps["s0"][2:5, 2:5] = 0.7
    append_reviews(project, [(ReviewKey("s0", "slide"), "normal")])
    assert read_column(project, "s0") == pytest.approx(maps["s0"], abs=1e-6)


def test_worklist_follows_a_confirmed_lesion_and_then_leaves_its_slide(project, maps):
    maps["s0"][2:5, 2:5], maps["s0"][3, 3] = 0.3, 0.8
    lesion_keys = {get_key("s0", row, column) for row in (2, 3, 4) for column in (2, 3, 4)}
    asked_reasons = []
    while rows := [row for row in export_rows("worklist", project, slide="s0") if row["reason"] != "random control"]:
        key = get_key("s0", int(rows[0]["y"]) // 100, int(rows[0]["x"]) // 100)
        append_reviews(project, [(key, "tumor" if key in lesion_keys else "normal")])
        asked_reasons.append(rows[0]["reason"])
    assert asked_reasons[:2] == ["confirm top tile", "lesion border"] and len(asked_reasons) < 25
    assert np.array_equal(read_column(project, "s0") > 0.5, maps["s0"] > 0.1)


def test_reviews_do_not_reorder_the_random_controls(project):
    controls = list_keys(project, "random control")
    reviewed_keys = [get_key(f"s{index}", 3, 3) for index in range(0, 12, 2)]
    append_reviews(project, [(key, "tumor") for key in reviewed_keys])
    expected = [key for key in controls if key not in reviewed_keys]
    assert list_keys(project, "random control")[:100] == expected[:100]


@pytest.mark.parametrize("reviewer", [None, "Ana"])
@pytest.mark.parametrize(("label", "expected_score"), [("normal", 0), ("tumor", 1)])
def test_imported_second_answer_stands(project, reviewer, label, expected_score):
    key = get_key("s0", 3, 3)
    import_rows(project, [(key, "normal"), (get_key("s0", 8, 8), "normal")], reviewer=reviewer)
    assert list_keys(project, "label contradicted") == [key]
    import_rows(project, [(key, label), (get_key("s2", 8, 8), "normal")], reviewer=reviewer)
    assert list_keys(project, "label contradicted") == [] and read_column(project, "s0")[3, 3] == expected_score


def test_table_imported_twice_is_not_a_second_answer(project):
    answers = [(get_key("s0", 3, 3), "normal"), (get_key("s0", 8, 8), "normal")]
    import_rows(project, answers)
    assert import_rows(project, answers)[-1] == "Imported 0 reviews; 2 were there already."
    assert list_keys(project, "label contradicted") == [answers[0][0]]


def test_lassoed_correction_is_not_asked_again(project):
    append_reviews(project, [(get_key("s0", row, column), "normal") for row in (2, 3, 4) for column in (2, 3, 4)])
    assert list_keys(project, "label contradicted") == []


def test_positive_tile_on_a_negative_slide_is_asked_before_the_slide(project):
    append_reviews(project, [(get_key("s1", 5, 5), "tumor")])
    assert list_keys(project, "label contradicted") == [get_key("s1", 5, 5), ReviewKey("s1", "slide")]


def test_export_reports_convergence_only_after_reviews_and_without_doubtful_tiles(project, maps, tmp_path):
    def is_converged():
        return any("unlikely" in line for line in api.export("worklist", project.directory, tmp_path / "list.csv"))

    assert not is_converged()
    append_reviews(
        project, [(get_key(f"s{index}", 3, column), "tumor") for index in range(0, 12, 2) for column in (2, 3)]
    )
    assert is_converged()
    for scores in list(maps.values())[::2]:
        scores[7:9, 7:9] = 0.5
    assert not is_converged()


def test_update_reads_only_the_reviewed_slide_and_equals_a_new_list(project, monkeypatch):
    run_outputs, review_index = RunOutputs.load(project), project.load_review_index()
    builder, read_ids, read_outputs = WorklistBuilder(run_outputs, review_index), [], run_outputs.read_slide_outputs
    builder.build_items()
    review_index.add_events([append_reviews(project, [(get_key("s0", 3, 3), "normal")])])
    monkeypatch.setattr(run_outputs, "read_slide_outputs", lambda name: read_ids.append(name) or read_outputs(name))
    items = builder.build_items().items
    assert set(read_ids) <= {"s0"} and items == build_worklist(run_outputs, review_index)
