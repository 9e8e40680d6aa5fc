"""Reviews, outlines and quality measures belong to a target and to a scan, and follow their classes."""

import json
import shutil

import numpy as np
import pytest
import shapely
from factories import append_reviews, create_bag_project, export_rows, read_csv, write_csv

from napari_rankmix import api
from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.reviews import ReviewKey, decode_tile_label, encode_targets, encode_tile_label
from napari_rankmix.messages.status import format_project_status
from napari_rankmix.pipeline.extraction.qc import list_quality_rows
from napari_rankmix.pipeline.models.snapshot import take_snapshot
from napari_rankmix.project.annotation_store import read_stored_annotations
from napari_rankmix.project.project import Project
from napari_rankmix.slides.synthetic import draw_slide, write_slide
from napari_rankmix.workspace.exposure import ExposureTracker
from napari_rankmix.workspace.reviewer import ReviewerState

TILE_KEY, SLIDE_KEY = ReviewKey("s0", "tile", Box(0, 0, 100)), ReviewKey("s0", "slide")
GRADE_KEY, SIGNOFF_KEY = ReviewKey("s0", "quality"), ReviewKey("s0", "signoff")
FORMAT_1_LINE = '{"id":"e1","order":1,"time":"2026","reviewer":"Ana","reviews":[["s0","tile","tumor",0,0,100]]}\n'


@pytest.fixture
def directory(tmp_path):
    """Return a project whose column `stage` has the same class names as `label`."""
    labels = ["tumor", "normal"] * 4
    return create_bag_project(tmp_path, labels, tiles=20, extra={"stage": ["tumor"] * 4 + ["normal"] * 4}).directory


@pytest.fixture
def scanned(tmp_path, cohort):
    """Return a project with slide files, and a function that installs the "old" or "new" scan of s0."""
    slide_directory, directory = shutil.copytree(cohort / "slides", tmp_path / "slides"), tmp_path / "project"
    api.init(directory, cohort / "labels.csv", slide_directory)

    def install_scan(version, *, initialize=True):
        if version == "old":
            shutil.copy(cohort / "slides" / "s0.tif", slide_directory)
        else:
            write_slide(slide_directory / "s0.tif", draw_slide(np.random.default_rng(99), 5, 4, True, 2.2)[0])
        if initialize:
            api.init(directory, cohort / "labels.csv", slide_directory)

    return directory, install_scan


def get_consensus(directory, key, target=None):
    return Project(directory, target).load_review_index().get_consensus(key)


def import_rows(directory, rows, header="slide_id x y size label kind", **options):
    return api.import_reviews(directory, write_csv(directory.parent / "reviews.csv", header, rows), **options)


def import_outline(directory, name, side=100, **options):
    feature = {"geometry": shapely.geometry.mapping(shapely.box(0, 0, side, side)), "properties": {"name": name}}
    (path := directory.parent / "s0.geojson").write_text(json.dumps([feature]))
    return api.import_annotations(directory, path, **options)


def get_areas(directory, target=None):
    annotations = read_stored_annotations(Project(directory, target), "s0")
    return annotations and {label: area.area for label, area in annotations.areas.items()}


def get_training_labels(directory, target="label"):
    project = Project(directory, target)
    tile_labels = take_snapshot(project, project.get_bag_store(), TrainRecipe(target=target)).tile_labels
    codes = tile_labels["s0"].codes if "s0" in tile_labels else ()
    return [decode_tile_label(code, project.classes, project.target.tile_classes) for code in codes]


def relabel(directory, positive, negative):
    rows = [(f"s{index}", f"p{index}", (positive, negative)[index % 2]) for index in range(8)]
    api.init(directory, write_csv(directory.parent / "later.csv", "slide_id patient_id label", rows))


@pytest.mark.parametrize(
    ("key", "label"), [(TILE_KEY, "tumor"), (TILE_KEY, "artefact"), (SLIDE_KEY, "normal"), (SIGNOFF_KEY, "signed off")]
)
def test_review_shows_under_its_own_target_only(directory, key, label):
    append_reviews(Project(directory, "stage"), [(key, label)])
    assert [get_consensus(directory, key, target) for target in ("stage", "label", "quality")] == [label, None, None]


def test_grade_applies_to_every_target(directory):
    append_reviews(Project(directory, "stage"), [(GRADE_KEY, "unusable")])
    assert {get_consensus(directory, GRADE_KEY, target) for target in ("stage", "label", "quality")} == {"unusable"}


def test_event_order_is_shared_by_targets(directory):
    append_reviews(Project(directory, "stage"), [(TILE_KEY, "tumor")])
    assert Project(directory).load_review_index().next_order == 2


def test_imported_review_trains_its_own_target_only(directory):
    import_rows(directory, [("s0", 0, 0, 100, "tumor", "tile")], target="stage")
    assert [get_training_labels(directory, target) for target in ("stage", "label")] == [["tumor"], []]


def test_imported_outline_trains_its_own_target_only(directory):
    import_outline(directory, "tumor", target="stage")
    assert [get_training_labels(directory, target) for target in ("stage", "label")] == [["tumor"], []]


def test_review_table_of_another_target_is_refused(directory):
    with pytest.raises(api.RankmixError, match="line 2 is a review for target 'stage', not 'label'"):
        import_rows(directory, [("s0", "tumor", "slide", "stage")], "slide_id label kind target")


def test_column_called_target_is_the_label_column_if_there_is_no_other(directory):
    import_rows(directory, [("s0", "normal", "slide")], "slide_id target kind")
    assert get_consensus(directory, SLIDE_KEY) == "normal"


def test_format_1_line_that_is_copied_in_belongs_to_label(directory):
    append_reviews(Project(directory, "stage"), [(SLIDE_KEY, "normal")])
    (directory / "reviews" / "copied.jsonl").write_text(FORMAT_1_LINE)
    assert [get_consensus(directory, TILE_KEY, target) for target in ("label", "stage")] == ["tumor", None]


def test_reviews_of_a_withdrawn_slide_stay_in_the_log_unused(directory):
    append_reviews(Project(directory), [(TILE_KEY, "tumor"), (ReviewKey("s1", "slide"), "tumor")])
    (path,) = (directory / "reviews").rglob("*.jsonl")
    expected_log = path.read_bytes()
    api.withdraw_slides(directory, ["s0"])
    status = api.status(directory)
    assert [row["slide_id"] for row in export_rows("reviews", directory)] == ["s1"]
    assert (status["reviews"], status["withdrawn"], path.read_bytes()) == (1, ["s0"], expected_log)


def test_reviews_apply_to_their_own_scan_only(scanned):
    directory, install_scan = scanned
    append_reviews(Project(directory), [(TILE_KEY, "tumor"), (GRADE_KEY, "unusable")])
    install_scan("new")
    assert (export_rows("reviews", directory), api.status(directory)["rescanned_reviews"]) == ([], {"s0": 2})
    append_reviews(Project(directory), [(TILE_KEY, "normal")])
    assert [row["label"] for row in export_rows("reviews", directory)] == ["normal"]
    install_scan("old")
    assert sorted(row["label"] for row in export_rows("reviews", directory)) == ["tumor", "unusable"]


def test_format_1_line_that_is_copied_in_belongs_to_the_first_scan(scanned):
    directory, install_scan = scanned
    install_scan("new")
    (directory / "reviews").mkdir(exist_ok=True)
    (directory / "reviews" / "copied.jsonl").write_text(FORMAT_1_LINE)
    assert get_consensus(directory, TILE_KEY) is None
    install_scan("old")
    assert get_consensus(directory, TILE_KEY) == "tumor"


@pytest.mark.parametrize("initialize", [True, False])
def test_outlines_apply_to_their_own_scan_only(scanned, initialize):
    directory, install_scan = scanned
    import_outline(directory, "tumor")
    install_scan("new", initialize=initialize)
    import_outline(directory, "artefact", 10)
    assert get_areas(directory) == {"artefact": 100}
    install_scan("old")
    assert get_areas(directory) == {"tumor": 10_000}


def test_quality_measures_apply_to_their_own_scan_only(scanned):
    def get_suggested_grade():
        rows = list_quality_rows(project := Project(directory), project.load_review_index())
        return next((row.suggested_grade for row in rows if row.slide.slide_id == "s0"), None)

    directory, install_scan = scanned
    api.qc(directory)
    install_scan("new")
    assert get_suggested_grade() is None
    api.qc(directory)
    assert get_suggested_grade() == "3"
    install_scan("old")
    assert get_suggested_grade() == "1"


def test_qc_drops_the_grade_and_histoqc_measures_of_an_overwritten_scan(scanned, tmp_path):
    directory, install_scan = scanned
    append_reviews(Project(directory), [(GRADE_KEY, "1")])
    api.import_histoqc(directory, write_csv(tmp_path / "results.csv", "filename dark", [("s0", 0.5), ("s1", 0.5)]))
    install_scan("new", initialize=False)
    api.qc(directory)
    row = read_csv(directory / "quality.csv")[0]
    assert (row["grade"], row["suggested_grade"], row["histoqc_dark"]) == ("", "3", "")


def test_features_of_an_earlier_scan_are_not_imported_again(scanned, tmp_path):
    directory, install_scan = scanned
    (tmp_path / "features").mkdir()
    for index in range(2):
        np.save(tmp_path / "features" / f"s{index}.npy", np.full((4, 8), index + 1, np.float32))
    api.import_features(directory, tmp_path / "features")
    install_scan("new")
    assert "another scan of s0" in api.import_features(directory, tmp_path / "features")[0]
    assert api.status(directory)["embedded"] == 1
    np.save(tmp_path / "features" / "s0.npy", np.full((4, 8), 3, np.float32))
    api.import_features(directory, tmp_path / "features")
    assert api.status(directory)["embedded"] == 2


@pytest.mark.parametrize("source", ["table", "map"])
def test_reviews_and_outlines_follow_a_renamed_class(directory, source):
    append_reviews(Project(directory), [(TILE_KEY, "tumor")])
    import_outline(directory, "tumor")
    if source == "table":
        relabel(directory, "cancer", "normal")
    else:
        api.set_target(directory, "label", value_map={"tumor": "cancer"})
    assert (get_consensus(directory, TILE_KEY), get_areas(directory)) == ("cancer", {"cancer": 10_000})


def test_review_follows_its_class_when_another_takes_the_name(directory):
    relabel(directory, "1", "0")
    append_reviews(Project(directory), [(TILE_KEY, "1")])
    relabel(directory, "2", "1")
    append_reviews(Project(directory), [(SLIDE_KEY, "1")])
    assert [get_consensus(directory, key) for key in (TILE_KEY, SLIDE_KEY)] == ["2", "1"]


def test_labels_of_exchanged_classes_are_reported_until_mapped(directory):
    append_reviews(Project(directory), [(TILE_KEY, "tumor")])
    import_outline(directory, "tumor", 200)
    relabel(directory, "normal", "tumor")
    text = " ".join(format_project_status(api.status(directory)))
    assert "'tumor (former)' (1 review)" in text and "'tumor (former)' (outlines)" in text
    assert get_training_labels(directory) == []
    api.set_target(directory, "label", value_map={"tumor (former)": "tumor"})
    assert get_training_labels(directory) == ["tumor"] * 4


def test_tile_only_class_is_imported_as_a_review_and_as_an_outline(directory):
    api.set_target(directory, "label", tile_classes=["necrosis", "stroma"])
    import_outline(directory, "Stroma")
    import_rows(directory, [("s0", 100, 0, 100, "NECROSIS", "tile")])
    assert get_training_labels(directory) == ["stroma", "necrosis"]


def test_tile_only_class_is_refused_as_a_slide_label(directory):
    api.set_target(directory, "label", tile_classes=["necrosis"])
    with pytest.raises(api.RankmixError, match="'necrosis' is not a slide label"):
        import_rows(directory, [("s0", "", "", "", "necrosis", "slide")])


def test_tile_only_code_keeps_its_meaning_when_classes_are_added():
    code = encode_tile_label("stroma", Classes(("a", "b")), ("stroma",))
    assert decode_tile_label(code, Classes(("0", "a", "b")), ("necrosis", "stroma")) == "stroma"


def test_tile_only_class_is_a_negative_for_every_slide_class():
    classes = Classes(("a", "b"))
    assert encode_targets([encode_tile_label("stroma", classes, ("stroma",))], classes).tolist() == [[0, 0]]


def test_undo_leaves_the_events_of_other_targets(directory):
    append_reviews(Project(directory), [(TILE_KEY, "tumor")], "Ana")
    append_reviews(Project(directory, "stage"), [(TILE_KEY, "normal"), (GRADE_KEY, "2")], "Ana")
    reviewer = ReviewerState(Project(directory), "Ana")
    reviewer.undo(reviewer.review_index)
    assert [get_consensus(directory, TILE_KEY, target) for target in ("label", "stage")] == [None, "normal"]


def test_slide_shown_for_one_target_is_exposed_for_all(directory):
    def create_tracker(target):
        return ExposureTracker(project := Project(directory, target), ReviewerState(project, "Ana"))

    create_tracker("stage").record_exposure("s0")
    assert [create_tracker("label").is_exposed(slide_id) for slide_id in ("s0", "s1")] == [True, False]
