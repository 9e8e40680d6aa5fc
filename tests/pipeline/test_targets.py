"""Any column as a target: its classes, settings and folds."""

from collections import Counter

import pytest
from factories import append_reviews, read_files, write_csv

from napari_rankmix import api
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.project.project import Project


def create_project(tmp_path, **columns):
    """Return the directory of a project with one slide per patient, and the cells of `columns`."""
    rows = [(f"s{index}", f"p{index}", *cells) for index, cells in enumerate(zip(*columns.values(), strict=True))]
    api.init(tmp_path / "project", write_csv(tmp_path / "table.csv", " ".join(["slide_id patient_id", *columns]), rows))
    return tmp_path / "project"


def get_folds(directory, target=None):
    return {slide_id: slide.fold for slide_id, slide in Project(directory, target).slides.items()}


@pytest.fixture
def directory(tmp_path):
    stages = ["0", "1", "2", "NA"] * 10
    return create_project(tmp_path, diagnosis=["normal"] * 20 + ["tumor"] * 20, msi=["MSS", "MSI"] * 20, stage=stages)


def test_column_is_a_target_in_any_spelling_without_a_write(directory):
    expected = read_files(directory)
    project = Project(directory, "MSI")
    assert (project.target.name, project.classes.names, project.classes.negative) == ("msi", ("MSS", "MSI"), "MSS")
    assert read_files(directory) == expected


def test_name_of_the_label_column_denotes_the_label_target(directory):
    assert Project(directory, "diagnosis").target == Project(directory).target


def test_unknown_target_lists_the_choices(directory):
    with pytest.raises(api.RankmixError, match=r"Invalid target='er'.*label, quality.*msi, stage"):
        Project(directory, "er")


def test_column_of_identifiers_is_refused_as_a_target(tmp_path):
    with pytest.raises(api.RankmixError, match="70 distinct values, over the limit of 64"):
        Project(create_project(tmp_path, age=range(70)), "age")


def test_each_target_has_its_own_stratified_folds(directory):
    for target in ("label", "msi"):
        counts = Counter((slide.label, slide.fold) for slide in Project(directory, target).slides.values())
        assert len(counts) == 10 and set(counts.values()) == {4}


def test_stored_folds_survive_a_later_table(directory, tmp_path):
    Project(directory, "msi").store_folds()
    expected = get_folds(directory, "msi")
    rows = [(f"t{index}", f"q{index}", "MSS") for index in range(7)] + [("s0", "p0", "MSI")]
    api.init(directory, write_csv(tmp_path / "later.csv", "slide_id patient_id msi", rows))
    assert get_folds(directory, "msi").items() >= expected.items()


def test_only_configured_target_is_the_default_without_a_label_column(tmp_path):
    directory = create_project(tmp_path, er=["pos", "neg"] * 5, msi=["MSS", "MSI"] * 5)
    assert Project(directory).classes.names == ()
    api.set_target(directory, "msi")
    assert Project(directory).target.name == "msi"


def test_map_merges_classes_and_makes_a_missing_value_a_class(directory):
    api.set_target(directory, "advanced", column="stage", value_map={"0": "early", "1.0": "early"}, negative="early")
    target = api.set_target(directory, "advanced", value_map={"2": "", "NA": "unstaged"})
    assert (target.classes, target.negative) == (("early", "unstaged"), "early")
    labels = [slide.label for slide in Project(directory, "advanced").slides.values()]
    assert labels == ["early", "early", "", "unstaged"] * 10


def test_mapped_negative_class_stays_negative(directory):
    assert api.set_target(directory, value_map={"normal": "unremarkable"}).negative == "unremarkable"


def test_negative_none_selects_subtyping(directory):
    api.set_target(directory, "msi", negative="none")
    assert Project(directory, "msi").classes.negative is None


def test_label_column_can_be_changed_and_later_tables_follow(directory, tmp_path):
    api.set_target(directory, "label", column="msi")
    api.init(directory, write_csv(tmp_path / "later.csv", "slide_id diagnosis msi", [("s0", "tumor", "MSI")]))
    project = Project(directory)
    assert (project.classes.names, project.slides["s0"].label) == (("MSS", "MSI"), "MSI")


def test_tile_classes_accumulate_until_reset(directory):
    api.set_target(directory, tile_classes=["necrosis"])
    target = api.set_target(directory, tile_classes=["stroma", "Necrosis"])
    assert (target.tile_classes, target.classes) == (("necrosis", "stroma"), ("normal", "tumor"))
    assert api.set_target(directory, reset=True).tile_classes == ()


def test_defined_classes_exist_without_a_table_and_reviews_stratify_their_folds(tmp_path):
    directory = create_project(tmp_path, age=range(10))
    assert api.set_target(directory, classes=["tumor", "normal"]).classes == ("normal", "tumor")
    labels = {f"s{index}": "tumor" if index < 5 else "normal" for index in range(10)}
    append_reviews(Project(directory), [(ReviewKey(slide_id, "slide"), label) for slide_id, label in labels.items()])
    Project(directory).store_reviewed_folds()
    assert len({(labels[slide_id], fold) for slide_id, fold in get_folds(directory).items()}) == 10


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("er", {}, "Invalid target='er'"),
        ("er", {"column": "ER status"}, "Invalid column='ER status'"),
        ("msi", {"negative": "stable"}, "Invalid negative='stable'.*MSS, MSI"),
        ("msi", {"tile_classes": ["mss"]}, "mss is a class of slides"),
        ("msi", {"value_map": {"MSI": "Artefact"}}, "reserved review label"),
        ("quality", {"negative": "poor"}, "quality has no settings"),
    ],
)
def test_invalid_settings_change_nothing(directory, name, options, message):
    expected = read_files(directory)
    with pytest.raises(api.RankmixError, match=message):
        api.set_target(directory, name, **options)
    assert read_files(directory) == expected


def test_repeated_settings_add_nothing(directory):
    api.set_target(directory, "stage", value_map={"2": "1"}, tile_classes=["necrosis"])
    expected = read_files(directory)
    api.set_target(directory, "stage", value_map={"2": "1"}, tile_classes=["necrosis"])
    assert read_files(directory) == expected


@pytest.mark.parametrize(
    ("sizes", "expected_classes", "expected_fold_count"),
    [
        ((10, 10, 1), ("a", "b"), 5),
        ((10, 10, 2), ("a", "b"), 5),
        ((10, 10, 3), ("a", "b", "c"), 5),
        ((3, 3, 1), ("a", "b"), 3),
        ((2, 2, 2), ("a", "b", "c"), 2),
        ((10, 2, 0), ("a", "b"), 2),
    ],
)
def test_rare_class_is_left_out_and_keeps_the_fold_count(tmp_path, sizes, expected_classes, expected_fold_count):
    labels = [name for name, size in zip("abc", sizes, strict=True) for _ in range(size)]
    project = Project(create_project(tmp_path, label=labels))
    assert project.classes.names == expected_classes
    assert {*project.rare_classes, *expected_classes} == set(labels)
    assert len({slide.fold for slide in project.slides.values()}) == expected_fold_count


def test_given_folds_apply_to_every_target(tmp_path):
    folds = [1 + index // 5 for index in range(20)]
    directory = create_project(tmp_path, label=["a", "b"] * 10, er=["pos", "pos", "neg", "neg"] * 5, fold=folds)
    for target in ("label", "er"):
        assert list(get_folds(directory, target).values()) == [fold - 1 for fold in folds]


def test_patient_given_two_folds_is_moved_to_one(tmp_path):
    rows = [(f"s{index}", f"p{index // 2}", index % 3) for index in range(6)]
    intake = api.init(tmp_path / "project", write_csv(tmp_path / "table.csv", "slide_id patient_id fold", rows))
    assert list(get_folds(tmp_path / "project").values()) == [0, 0, 2, 2, 1, 1]
    assert [problem.items for problem in intake.problems] == [("s1", "s3", "s5")]


def test_command_configures_and_lists_targets(directory, run):
    arguments = ["advanced", "--column", "stage", "--map", "1=2", "--negative", "0", "--tile-class", "necrosis"]
    assert "Classes: 0 10, 2 20." in run("target", directory, *arguments)[1]
    lines = run("target", directory)[1].splitlines()
    assert [line.split(":")[0] for line in lines[:3]] == ["label", "advanced", "quality"]
    assert "msi" in lines[3]


@pytest.mark.parametrize(("option", "message"), [("--event", "survival"), ("--map", "VALUE=CLASS")])
def test_command_refuses_an_unusable_option(directory, run, option, message):
    exit_code, _, stderr = run("target", directory, "stage", option, "msi")
    assert exit_code == 1 and message in stderr


def test_init_restores_the_label_column_with_the_same_table(directory, tmp_path):
    api.set_target(directory, "label", column="msi")
    api.init(directory, tmp_path / "table.csv", columns={"label": "diagnosis"})
    assert Project(directory).classes.names == ("normal", "tumor")
