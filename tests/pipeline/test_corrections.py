"""Later tables, options and concurrent writers correct a cohort, and lose nothing."""

import sys
from contextlib import ExitStack
from subprocess import PIPE, Popen

import pytest
from factories import append_reviews, export_rows, make_tissue, read_files, write_csv, write_svs

from napari_rankmix import api
from napari_rankmix.domain.cohort import TEST_FOLD
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.pipeline.ingest.cohort_updates import record_rescans, set_slide_mpp
from napari_rankmix.pipeline.ingest.validation import Problem
from napari_rankmix.project.project import Project

HEADER = "slide_id patient_id label split"


def make_rows(count=20, classes=("normal", "tumor")):
    return [[f"s{index}", f"p{index}", classes[index % 2], "train"] for index in range(count)]


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def init_table(directory, tmp_path):
    """Return a function that runs `init` with one table, and returns everything that the command would print."""

    def init_table(rows, header=HEADER, slides=None, **options):
        intake = api.init(directory, write_csv(tmp_path / "table.csv", header, rows), slides, **options)
        return "\n".join([*intake.summary, *(problem.line() for problem in intake.problems)])

    return init_table


def write_slides(directory, seed_by_name, mpp=0.5):
    for name, seed in seed_by_name.items():
        write_svs(directory / f"{name}.svs", make_tissue(256, 256, seed), mpp=mpp)
    return directory


def get_field(directory, name, target=None):
    return {slide_id: getattr(slide, name) for slide_id, slide in Project(directory, target).slides.items()}


def test_later_blank_clears_a_label(directory, init_table):
    init_table(make_rows())
    assert "Cleared label of 1 slide: s1 (was tumor)." in init_table([["s1", "p1", "", "train"]])
    assert get_field(directory, "label") == {row[0]: row[2] for row in make_rows()} | {"s1": ""}


def test_later_table_keeps_the_columns_that_it_lacks(directory, init_table):
    init_table(make_rows())
    init_table([["s1", "61"]], "slide_id age")
    expected = {"slide_id": "s1", "patient_id": "p1", "label": "tumor", "split": "train", "age": "61"}
    assert Project(directory).cohort.get_values("s1") == expected


def test_later_table_moves_the_test_split(directory, init_table):
    rows = make_rows()
    rows[2][3] = "test"
    init_table(rows)
    rows[2][3], rows[3][3] = "train", "test"
    assert "Changed split of 2 slides: s2 (test to train), s3 (train to test)." in init_table(rows)
    assert [slide_id for slide_id, fold in get_field(directory, "fold").items() if fold == -1] == ["s3"]


def test_renamed_classes_replace_the_old_ones_and_keep_folds_and_negative_class(directory, init_table):
    init_table(make_rows())
    expected_folds = get_field(directory, "fold")
    init_table(make_rows(classes=("unremarkable", "carcinoma")))
    classes = Project(directory).classes
    assert (classes.names, classes.negative) == (("unremarkable", "carcinoma"), "unremarkable")
    assert get_field(directory, "fold") == expected_folds


def test_earlier_table_can_be_restored(directory, init_table):
    for rows in (make_rows(), make_rows(classes=("tumor", "normal")), make_rows()):
        init_table(rows)
    assert get_field(directory, "label")["s0"] == "normal"


def test_corrected_table_keeps_the_columns_that_were_named(directory, init_table):
    header = "slide_id mrn grade diagnosis"
    rows = [[f"s{index}", f"m{index // 2}", "AB"[index // 2 % 2], "carcinoma"] for index in range(12)]
    init_table(rows, header, columns={"patient": "mrn", "label": "grade"})
    init_table([["s0", "m5", "B", "carcinoma"]], header)
    slide = Project(directory).slides["s0"]
    assert (slide.patient_id, slide.label) == ("m5", "B")


@pytest.mark.parametrize("key_column", ["slide_id", "patient_id"])
def test_second_outcome_under_a_label_alias_does_not_replace_the_labels(directory, init_table, key_column):
    init_table(make_rows())
    rows = [[f"{key_column[0]}{index}", "LumA" if index % 4 < 2 else "Basal"] for index in range(20)]
    assert "separate target" in init_table(rows, f"{key_column} subtype")
    assert Project(directory).classes.names == ("normal", "tumor")
    assert Project(directory, "subtype").classes.names == ("Basal", "LumA")


def test_patients_that_turn_out_to_be_one_share_stratified_folds(directory, init_table):
    labels = [("normal", "tumor")[index // 4 % 2] for index in range(80)]
    init_table([[f"s{index}", label] for index, label in enumerate(labels)], "slide_id label")
    init_table([[f"s{index}", f"p{index // 4}"] for index in range(80)], "slide_id patient_id")
    slides = Project(directory).slides.values()
    assert len({(slide.patient_id, slide.fold) for slide in slides}) == 20
    assert len({(slide.label, slide.fold) for slide in slides}) == 10


def test_patient_keeps_their_fold_when_a_slide_is_reassigned_to_them(directory, init_table):
    init_table(make_rows())
    folds = get_field(directory, "fold")
    index = next(index for index in range(1, 20) if folds[f"s{index}"] != folds["s0"])
    init_table([["s0", f"p{index}"]], "slide_id patient_id")
    assert get_field(directory, "fold") == folds | {"s0": folds[f"s{index}"]}


def test_labels_that_follow_the_slides_stratify_the_folds(directory, init_table):
    init_table([row[:2] for row in make_rows(10)], "slide_id patient_id")
    init_table(make_rows(10))
    assert len({(slide.label, slide.fold) for slide in Project(directory).slides.values()}) == 10


def test_repeated_init_changes_no_file(directory, init_table, tmp_path):
    slides = write_slides(tmp_path / "slides", {"s0": 0, "s1": 1}, mpp=None)
    init_table(make_rows(), slides=slides, mpp=0.5, negative="tumor")
    expected = read_files(directory)
    assert "No slide or cell changed." in init_table(make_rows(), slides=slides, mpp=0.5, negative="tumor")
    assert read_files(directory) == expected


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (make_rows(), {"negative": "benign"}, "Invalid negative='benign'"),
        ([["s0", "p0", "artefact", "train"]], {}, "reserved review label"),
        ([["s0", "p0", "tumor", "someday"]], {}, "someday"),
        ([["s0", "p0", "tumor", "train"], ["s0", "p1", "tumor", "train"]], {}, "listed for p0 and for p1"),
        ([[f"s{i}", f"p{i}", f"class {i}", "train"] for i in range(70)], {}, "over the limit of 64"),
        (make_rows(), {"mpp": 5000}, "Invalid mpp=5000"),
    ],
)
@pytest.mark.parametrize("exists", [False, True])
def test_refused_input_changes_nothing(directory, init_table, rows, options, message, exists):
    if exists:
        init_table(make_rows())
    expected = read_files(directory)
    with pytest.raises(api.RankmixError, match=message):
        init_table(rows, **options)
    assert read_files(directory) == expected and directory.exists() == exists


def test_table_is_stored_as_given(directory, init_table, tmp_path):
    init_table(make_rows())
    assert list(read_files(directory, "cohort/tables/*").values()) == [(tmp_path / "table.csv").read_bytes()]


def test_problem_without_a_full_stop_is_reported(init_table, tmp_path, monkeypatch):
    problem = Problem(what="s0.svs cannot be read: no such codec")
    monkeypatch.setattr("napari_rankmix.pipeline.ingest.initialization.find_header_problem", lambda *_: problem)
    assert problem.what in init_table(make_rows(2), slides=write_slides(tmp_path / "slides", {"s0": 0}))


def test_mpp_given_again_replaces_the_earlier_value_of_slides_that_state_none(directory, init_table, tmp_path):
    write_slides(tmp_path / "slides", {"calibrated": 2})
    slides = write_slides(tmp_path / "slides", {"bare": 0, "listed": 1}, mpp=None)
    init_table([["bare", ""], ["listed", "0.3"], ["calibrated", ""]], "slide_id mpp", slides, mpp=0.5)
    assert "Changed mpp of 1 slide: bare (0.5 to 0.25)." in api.init(directory, mpp=0.25).summary
    assert get_field(directory, "mpp") == {"bare": 0.25, "listed": 0.3, "calibrated": None}


def test_mpp_of_a_second_directory_leaves_the_first_alone(directory, tmp_path):
    api.init(directory, slides=write_slides(tmp_path / "first", {"a": 0}, mpp=None), mpp=0.5)
    api.init(directory, slides=write_slides(tmp_path / "second", {"b": 1}, mpp=None), mpp=0.25)
    assert get_field(directory, "mpp") == {"a": 0.5, "b": 0.25}


@pytest.mark.parametrize(("later_cell", "expected"), [("", 0.4), ("0.7", 0.7)])
def test_mpp_override_yields_only_to_a_later_value(directory, init_table, later_cell, expected):
    init_table([["a", "0.3"]], "slide_id mpp")
    set_slide_mpp(Project(directory), ["a"], 0.4)
    init_table([["a", later_cell]], "slide_id mpp")
    assert get_field(directory, "mpp") == {"a": expected}


def test_exported_labels_keep_the_original_labels(directory, init_table, tmp_path):
    init_table(make_rows())
    append_reviews(Project(directory), [(ReviewKey("s1", "slide"), "normal")])
    expected = export_rows("labels", directory)
    api.init(directory, tmp_path / "exported-labels.csv")
    slide = Project(directory).slides["s1"]
    assert (slide.label, slide.original_label) == ("normal", "tumor")
    assert export_rows("labels", directory) == expected


def test_table_after_exported_labels_corrects_the_original_label(directory, init_table):
    init_table([["s1", "normal", "tumor"]], "slide_id label original_label")
    init_table([["s1", "benign"]], "slide_id label")
    assert get_field(directory, "original_label") == {"s1": "benign"}


def run_once_during_init(action):
    """Return a progress callback that runs `action` once: after `init` has read the project, and before it writes."""
    pending_actions = [action]
    return lambda *_: pending_actions and pending_actions.pop()()


@pytest.mark.parametrize("exists", [False, True])
def test_concurrent_inits_keep_both_batches(directory, init_table, tmp_path, exists):
    rows = make_rows(24)
    if exists:
        init_table(rows[:4])
    other_table = write_csv(tmp_path / "other.csv", HEADER, [*rows[:12], ["extra", "p13", "tumor", "train"]])
    init_table(rows[12:], progress=run_once_during_init(lambda: api.init(directory, other_table)))
    folds = get_field(directory, "fold")
    assert folds.keys() == {"extra", *(row[0] for row in rows)} and folds["extra"] == folds["s13"]


def test_concurrent_inits_keep_two_scans_with_one_name(directory, init_table, tmp_path):
    first, second = (write_slides(tmp_path / name, {"s0": seed}) for seed, name in enumerate(["first", "second"]))
    other_table = write_csv(tmp_path / "other.csv", HEADER, [["s0", "A", "tumor", "train"]])
    progress = run_once_during_init(lambda: api.init(directory, other_table, first))
    init_table([["s0", "B", "normal", "train"]], slides=second, progress=progress)
    project = Project(directory)
    actual = {(slide.patient_id, slide.label, project.get_slide_path(slide)) for slide in project.slides.values()}
    assert actual == {("A", "tumor", first / "s0.svs"), ("B", "normal", second / "s0.svs")}


def test_tissue_rule_changed_during_init_is_kept(directory, init_table):
    init_table(make_rows(4))
    init_table(make_rows(8), progress=run_once_during_init(lambda: api.fix_tissue(directory, "s0", "faint")))
    assert get_field(directory, "tissue") == {f"s{index}": "auto" for index in range(8)} | {"s0": "faint"}


def test_rescan_supersedes_the_first_fingerprint(directory, init_table, tmp_path):
    init_table(make_rows(2), slides=write_slides(tmp_path / "slides", {"s0": 0, "s1": 1}))
    first_fingerprint = get_field(directory, "fingerprint")["s0"]
    write_slides(tmp_path / "slides", {"s0": 2})
    assert (record_rescans(Project(directory)), record_rescans(Project(directory))) == (("s0",), ())
    slide = Project(directory).slides["s0"]
    assert slide.first_fingerprint == first_fingerprint != slide.fingerprint


def test_row_in_another_directory_has_no_slide(directory, init_table, tmp_path):
    slides = write_slides(tmp_path / "slides", {"siteA/4": 0})
    assert "Rows without a slide: siteB/4.svs" in init_table([["siteB/4.svs", "B"]], "slide_id patient_id", slides)
    api.init(directory, slides=slides)
    assert {slide.patient_id: slide.path for slide in Project(directory).slides.values()}["B"] == ""


@pytest.mark.parametrize(
    ("row_names", "root", "expected_paths"),
    [
        (["siteB/4.svs"], "siteB", ["4.svs"]),
        (["siteB/4.svs"], "siteA", [""]),
        (["batch2/4.svs"], "batch10", [""]),
        (["bergen/4.svs"], "oslo", [""]),
        (["tromso/4.svs", "oslo/5.svs"], "oslo", ["", "5.svs"]),
        (["tumor/4.svs", "normal/5.svs"], "scans", ["4.svs", "5.svs"]),
        (["D:\\batch1\\4.svs"], "batch2", ["4.svs"]),
    ],
)
def test_row_takes_top_level_file_unless_it_states_another_directory(
    directory, init_table, tmp_path, row_names, root, expected_paths
):
    write_slides(tmp_path, {f"{root}/4": 0, f"{root}/5": 1, "bergen/4": 2})
    for _ in range(2):
        init_table([[name] for name in row_names], "slide_id", tmp_path / root)
        assert list(get_field(directory, "path").values()) == expected_paths


@pytest.mark.parametrize(("header", "row"), [("record_id label", ["p0", "tumor"]), ("barcode label", ["s0", "tumor"])])
def test_correction_needs_only_one_of_the_key_columns_that_were_named(directory, init_table, header, row):
    init_table(make_rows(), "barcode record_id label split", columns={"id": "barcode", "patient": "record_id"})
    assert "Changed label of 1 slide: s0 (normal to tumor)." in init_table([row], header)


def test_redcap_slides_take_the_values_of_their_record(directory, init_table):
    rows = [[1, "", "tumor", ""], [1, "scans", "", "a"], [1, "scans", "normal", "b"], [2, "", "normal", ""]]
    report = init_table(rows, "record_id redcap_repeat_instrument diagnosis slide_id", columns={"patient": "record_id"})
    assert get_field(directory, "label") == {"a": "tumor", "b": "normal"} and "table.csv: line 5." in report


def test_later_fold_column_keeps_the_test_split(directory, init_table):
    init_table([["s0", "p0", "normal", "test"], *make_rows()[1:]])
    init_table([[f"p{index}", index % 3] for index in range(20)], "patient_id fold")
    assert list(get_field(directory, "fold").values()) == [TEST_FOLD, *(index % 3 for index in range(1, 20))]


@pytest.mark.parametrize(("header", "name"), [("slide_id label", "0"), ("patient_id label", "10")])
def test_id_without_its_leading_zeros_gets_a_suggestion(init_table, header, name):
    init_table([["000", "0010", "normal", "train"]])
    assert f"{name} (is it 00{name}?)" in init_table([[name, "tumor"]], header)


def test_label_that_a_second_table_of_one_init_replaces_is_reported(directory, tmp_path):
    paths = [
        write_csv(tmp_path / "slides.csv", HEADER, make_rows()),
        write_csv(tmp_path / "clinical.csv", "patient_id label", [["p0", "tumor"], ["p1", "Tumor"]]),
    ]
    assert ("s0 (normal to tumor)",) in [problem.items for problem in api.init(directory, paths).problems]


def test_patient_can_be_withdrawn_before_their_slides_arrive(directory, init_table):
    init_table(make_rows())
    init_table([["Q1", "tumor"]], "patient_id label")
    assert api.withdraw_slides(directory, ["q1"]) == ["Withdrew patient Q1, who has no slide yet."]
    init_table([["late", "q1"]], "slide_id patient_id")
    assert "late" not in Project(directory).slides
    api.reinstate_slides(directory, ["q1"])
    assert get_field(directory, "label")["late"] == "tumor"


def test_mpp_can_be_given_again_after_exported_labels(directory, init_table, tmp_path):
    init_table(make_rows(1), slides=write_slides(tmp_path / "slides", {"s0": 0}, mpp=None), mpp=0.25)
    api.export("labels", directory, tmp_path / "exported.csv")
    api.init(directory, tmp_path / "exported.csv")
    api.init(directory, mpp=0.5)
    assert get_field(directory, "mpp") == {"s0": 0.5}


def test_match_in_renamed_directory_is_reported(init_table, tmp_path):
    report = init_table([["siteB/4.svs"]], "slide_id", write_slides(tmp_path / "scans", {"4": 0}))
    assert "another name: siteB/4.svs (scans/4.svs)" in report


def test_two_init_processes_keep_both_tables(directory, tmp_path):
    rows = make_rows(24)
    paths = [write_csv(tmp_path / f"{start}.csv", HEADER, rows[start : start + 12]) for start in (0, 12)]
    script = "import sys; from napari_rankmix.cli.app import main; print(flush=True); input(); main()"
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                Popen([sys.executable, "-c", script, "init", directory, "--labels", path], stdin=PIPE, stdout=PIPE)
            )
            for path in paths
        ]
        for process in processes:  # Both finish their imports before either starts.
            process.stdout.readline()
        for process in processes:
            process.stdin.write(b"\n")
            process.stdin.flush()
        assert [process.wait(120) for process in processes] == [0, 0]
    assert get_field(directory, "label") == {row[0]: row[2] for row in rows}


@pytest.mark.parametrize("root", [None, "slides", "slides/siteA"])
@pytest.mark.parametrize("table_count", [1, 2])
def test_rows_in_two_directories_are_two_slides(directory, init_table, tmp_path, root, table_count):
    write_slides(tmp_path / "slides", {"siteA/4": 0})
    rows = [["siteA/4.svs", "A"], ["siteB/4.svs", "B"]]
    for batch in [rows] if table_count == 1 else [rows[:1], rows[1:]]:
        init_table(batch, "slide_id patient_id", root and tmp_path / root)
    has_file = {slide.patient_id: bool(slide.path) for slide in Project(directory).slides.values()}
    assert has_file == {"A": root is not None, "B": False}
