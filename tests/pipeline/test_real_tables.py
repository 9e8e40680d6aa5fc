"""Tables as studies have them, from the file to the project's slides, classes and folds."""

from collections import Counter

import pytest
from factories import make_tissue, write_csv, write_svs

from napari_rankmix import api
from napari_rankmix.domain.cohort import TEST_FOLD
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.project.project import Project

HEADER = "slide_id patient_id label"
ROWS = [(f"s{index}", f"p{index}", ["normal", "tumor"][index % 2]) for index in range(20)]
MISSING_SPELLINGS = ["NA", "#N/A", "nan", "unknown", "?", "-", "'--", "[Not Available]", "not reported"]
BARCODES = [f"TCGA-AA-{index:04d}" for index in range(4)]
NODE_ROWS = [
    row
    for patient in range(10)
    for row in [
        (f"patient_{patient:03d}.zip", "pN1"),
        *((f"patient_{patient:03d}_node_{node}.tif", ["negative", "macro"][node % 2]) for node in range(3)),
    ]
]


class Study:
    """A project in a temporary directory, with the report of its latest `init`."""

    def __init__(self, directory):
        self.directory, self.project_directory, self.report = directory, directory / "project", ""

    def write_table(self, header, rows):
        return write_csv(self.directory / f"table{len(list(self.directory.glob('table*')))}.csv", header, rows)

    def write_slides(self, names, directory_name="slides", first_seed=0):
        for seed, name in enumerate(names, first_seed):
            write_svs(self.directory / directory_name / name, make_tissue(256, 256, seed))
        return self.directory / directory_name

    def init_paths(self, paths, target=None, **options):
        intake = api.init(self.project_directory, paths, **options)
        self.report = "\n".join([*intake.summary, *(problem.line(100) for problem in intake.problems)])
        return Project(self.project_directory, target)

    def init_rows(self, header, rows, **options):
        return self.init_paths(self.write_table(header, rows), **options)


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


def get_field(project, name):
    return {slide_id: getattr(slide, name) for slide_id, slide in project.slides.items()}


def list_test_ids(project):
    return {slide_id for slide_id, slide in project.slides.items() if slide.fold == TEST_FOLD}


def group_by_fold(project):
    folds = get_field(project, "fold")
    return {frozenset(name for name in folds if folds[name] == fold) for fold in folds.values()}


def add_column(values):
    return [(*row, value) for row, value in zip(ROWS, values, strict=True)]


def test_ids_are_text_and_lose_only_known_extensions(study):
    slide_ids = ["007", "1.10", "12E3", "a.b", "c", "d.v2"]
    slides = study.write_slides([f"{slide_id}.svs" for slide_id in slide_ids])
    rows = [[name] for name in ("007", "1.10", "12E3", "a.b.h5", "c.pt", "d.v2.svs")]
    project = study.init_rows("slide_id", rows, slides=slides)
    assert get_field(project, "path") == {slide_id: f"{slide_id}.svs" for slide_id in slide_ids}


def test_missing_spellings_are_not_a_class_patient_or_site(study):
    rows = add_column(["Oslo"] * 20) + [(f"t{index}", *[word] * 3) for index, word in enumerate(MISSING_SPELLINGS)]
    project = study.init_rows(f"{HEADER} site", rows)
    assert project.classes.names == ("normal", "tumor") and not project.rare_classes
    assert Counter(get_field(project, "label").values())[""] == len(MISSING_SPELLINGS)
    assert len(set(get_field(project, "patient_id").values())) == len(rows)
    assert set(get_field(project, "site").values()) == {"Oslo", ""}


def test_missing_labels_are_counted(study):
    study.init_rows(HEADER, ROWS + [(f"t{index}", f"q{index}", "not reported") for index in range(7)])
    assert any("not reported" in line and "7" in line for line in study.report.splitlines())


def test_map_makes_missing_spelling_a_class(study):
    study.init_rows(HEADER, ROWS + [(f"t{index}", f"q{index}", "NA") for index in range(10)])
    api.set_target(study.project_directory, "label", value_map={"NA": "atypia"})
    assert Counter(get_field(Project(study.project_directory), "label").values())["atypia"] == 10


def test_none_is_a_class_and_is_reported(study):
    project = study.init_rows(HEADER, [(*row[:2], ["None", "Macro"][index % 2]) for index, row in enumerate(ROWS)])
    assert project.classes.names == ("None", "Macro")
    assert any("None" in line and "--map" in line for line in study.report.splitlines())


def test_minus_beside_plus_is_negative_class(study):
    project = study.init_rows(HEADER, [(*row[:2], "+-"[index % 2]) for index, row in enumerate(ROWS)])
    assert (project.classes.names, project.classes.negative) == (("-", "+"), "-")


def test_integer_and_float_patient_ids_are_one_patient(study):
    study.init_rows(HEADER, [(f"a{index}", index, ROWS[index][2]) for index in range(20)])
    project = study.init_rows(HEADER, [(f"b{index}", f"{index}.0", ROWS[index][2]) for index in range(20)][::-1])
    for field in ("patient_id", "fold"):
        values = get_field(project, field)
        assert [values[f"a{index}"] for index in range(20)] == [values[f"b{index}"] for index in range(20)]


def test_typo_and_rare_class_are_named_and_leave_five_folds(study):
    project = study.init_rows(HEADER, [*ROWS, ("t0", "q0", "tumro"), ("t1", "q1", "other"), ("t2", "q2", "other")])
    assert project.classes.names == ("normal", "tumor")
    assert set(get_field(project, "fold").values()) == set(range(5))
    assert "tumro" in study.report and "other" in study.report


@pytest.mark.parametrize(
    ("negative", "positive"), [("normal_tissue", "carcinoma"), ("non-tumor", "LUAD"), ("WT", "MUT"), ("MSS", "MSI-H")]
)
def test_negative_class_is_recognized(study, negative, positive):
    rows = [(*row[:2], [positive, negative][index % 2]) for index, row in enumerate(ROWS)]
    assert study.init_rows(HEADER, rows).classes.negative == negative


def test_class_spellings_merge(study):
    rows = [(*row[:2], ["Tumor", "tumor ", "TUMOR", "Tumor."][index % 4]) for index, row in enumerate(ROWS)]
    assert len(set(get_field(study.init_rows(HEADER, rows), "label").values())) == 1


@pytest.mark.parametrize("step", [1, -1], ids=["slides first", "patients first"])
def test_slide_table_joins_patient_table(study, step):
    paths = [
        study.write_table("PATIENT FILENAME", [(f"p{index // 2}", f"s{index}.h5") for index in range(40)]),
        study.write_table("PATIENT age isMSIH", [(f"p{i}", 50 + i, ["MSS", "MSI-H"][i % 2]) for i in range(20)]),
    ]
    project = study.init_paths(paths[::step], target="isMSIH")
    assert get_field(project, "label") == {f"s{index}": ["MSS", "MSI-H"][index // 2 % 2] for index in range(40)}
    assert project.classes.negative == "MSS" and project.cohort.get_values("s3")["age"] == "51"


def test_label_column_may_be_in_either_table(study):
    paths = [
        study.write_table("slide_id patient_id", [row[:2] for row in ROWS]),
        study.write_table("patient_id finding", [row[1:] for row in ROWS]),
    ]
    project = study.init_paths(paths, columns={"label": "finding"})
    assert get_field(project, "label") == {slide_id: label for slide_id, _, label in ROWS}


def write_gdc_table(study):
    rows = [
        (f"uuid-{index}", barcode, ["Alive", "Dead"][index % 2], treatment)
        for index, barcode in enumerate(BARCODES)
        for treatment in ("Radiation", "Pharmaceutical")
    ]
    return study.write_table("case_id case_submitter_id vital_status treatment_type", rows)


def write_cbioportal_table(study):
    lines = ["#Other Patient ID\tPatient Identifier\tStatus", "#Legacy\tIdentifier\tText", "#STRING\tSTRING\tSTRING"]
    lines += ["#1\t1\t1", "OTHER_PATIENT_ID\tPATIENT_ID\tVITAL_STATUS"]
    lines += [f"uuid-{index}\t{barcode}\t{['Alive', 'Dead'][index % 2]}" for index, barcode in enumerate(BARCODES)]
    (study.directory / "patients.txt").write_text("\n".join(lines))
    return study.directory / "patients.txt"


@pytest.mark.parametrize(
    ("write_table", "columns"),
    [
        (write_gdc_table, {}),
        (write_gdc_table, {"id": "case_submitter_id"}),
        (write_cbioportal_table, {}),
        (write_cbioportal_table, {"id": "PATIENT_ID"}),
    ],
)
def test_patient_table_labels_tcga_slides(study, write_table, columns):
    slide_ids = [f"{barcode}-01Z-00-DX{number}.AB12" for barcode in BARCODES for number in (1, 2)]
    slides = study.write_slides([f"{slide_id}.svs" for slide_id in slide_ids])
    project = study.init_paths(write_table(study), slides=slides, columns=columns | {"label": "vital_status"})
    assert {slide_id: (slide.patient_id, slide.label) for slide_id, slide in project.slides.items()} == {
        slide_id: (BARCODES[index // 2], ["Alive", "Dead"][index // 2 % 2]) for index, slide_id in enumerate(slide_ids)
    }


def test_disagreeing_gdc_rows_give_no_label_and_are_reported(study):
    slide_table = study.write_table("slide_id", [[f"{barcode}-01Z-00-DX1"] for barcode in BARCODES])
    project = study.init_paths([slide_table, write_gdc_table(study)], target="treatment_type")
    assert set(get_field(project, "label").values()) == {""} and "treatment_type" in study.report


@pytest.mark.parametrize("columns", [{}, {"id": "patient", "label": "stage"}])
def test_one_column_for_slide_and_patient_stops_init(study, columns):
    with pytest.raises(RankmixError, match=r"patient_000.*--patient-pattern"):
        study.init_rows("patient stage", NODE_ROWS, columns=columns)
    assert not study.project_directory.exists()


def test_patient_table_with_slide_names_stops_init(study):
    names = ["A1_left", "A1_right", "B2_left", "B2_right"]
    slides = study.write_slides([f"{name}.svs" for name in names])
    with pytest.raises(RankmixError, match="--patient-pattern"):
        study.init_rows("patient label", zip(names, "xxyy", strict=True), slides=slides)


def test_patient_pattern_keeps_each_patient_in_one_fold(study):
    project = study.init_rows("patient stage", NODE_ROWS, columns={"label": "stage"}, patient_pattern=r"patient_\d+")
    assert get_field(project, "patient_id") == {name[:-4]: name[:11] for name, _ in NODE_ROWS if "node" in name}
    assert len({(slide.patient_id, slide.fold) for slide in project.slides.values()}) == 10


def test_second_table_resolves_shared_stems(study):
    patient_rows = [(name, name[8:11]) for name, _ in NODE_ROWS if "node" in name]
    paths = [study.write_table("patient stage", NODE_ROWS), study.write_table("slide_id patient_id", patient_rows)]
    assert len(set(get_field(study.init_paths(paths), "patient_id").values())) == 10


def test_disabled_patient_column_counts_each_slide_as_a_patient(study):
    project = study.init_rows("patient stage", NODE_ROWS, columns={"label": "stage", "patient": "0"})
    assert len(set(get_field(project, "patient_id").values())) == 30


@pytest.mark.parametrize("options", [{"columns": {"patient": "0"}}, {"patient_pattern": r"patient_\d+"}])
def test_correction_does_not_repeat_answered_patient_question(study, options):
    study.init_rows("patient label", NODE_ROWS, **options)
    project = study.init_rows("slide_id label", [("patient_000_node_0", "macro"), ("patient_000_node_2", "macro")])
    assert project.slides["patient_000_node_0"].label == "macro"


@pytest.mark.parametrize("first_fold", [0, 1])
def test_fold_column_is_honoured(study, first_fold):
    project = study.init_rows(f"{HEADER} fold", add_column(first_fold + index // 5 for index in range(20)))
    assert group_by_fold(project) == {frozenset(row[0] for row in ROWS[start : start + 5]) for start in (0, 5, 10, 15)}


def test_fold_column_never_splits_a_patient(study):
    rows = [*add_column(index // 5 for index in range(20)), ("extra", "p0", "normal", 3)]
    folds = get_field(study.init_rows(f"{HEADER} fold", rows), "fold")
    assert folds["extra"] == folds["s0"] and "Moved from the table's fold" in study.report


@pytest.mark.parametrize(
    ("column", "values", "columns"),
    [
        ("split", ["test set", "External test", "hold out", "TEST"] + ["train"] * 12 + ["val"] * 4, {}),
        ("split", ["val"] * 4 + ["train"] * 16, {}),
        ("fold", ["test"] * 4 + [0, 0, 1, 1] * 4, {}),
        ("test", [True] * 4 + [False] * 16, {"split": "test"}),
    ],
)
def test_held_out_slides_get_test_fold(study, column, values, columns):
    project = study.init_rows(f"{HEADER} {column}", add_column(values), columns=columns)
    assert list_test_ids(project) == {"s0", "s1", "s2", "s3"}


def test_unknown_split_word_stops_init_and_changes_nothing(study):
    expected_slides = study.init_rows(HEADER, ROWS).slides
    with pytest.raises(RankmixError, match="'tset'"):
        study.init_rows(f"{HEADER} split", add_column(["test", "tset"] + ["train"] * 18))
    assert Project(study.project_directory).slides == expected_slides


@pytest.mark.parametrize("is_boolean", [False, True])
def test_clam_split_file_sets_test_split_and_keeps_labels(study, is_boolean):
    slide_ids = [row[0] for row in ROWS]
    if is_boolean:
        rows = [(name, index >= 4, 2 <= index < 4, index < 2) for index, name in enumerate(slide_ids)]
    else:
        rows = [
            (index, name, *(slide_ids[2 + index :: -2] if index < 2 else ("", "")))
            for index, name in enumerate(slide_ids[4:])
        ]
    path = study.directory / "splits_0.csv"
    path.write_text("\n".join([",train,val,test", *(",".join(map(str, row)) for row in rows)]))
    project = study.init_paths([study.write_table("case_id slide_id label", [(p, s, y) for s, p, y in ROWS]), path])
    assert list_test_ids(project) == {"s0", "s1"}
    assert get_field(project, "label") == {slide_id: label for slide_id, _, label in ROWS}


def test_row_does_not_match_file_in_another_directory(study):
    slides = study.write_slides(["siteA/4.svs", "siteA/5.svs"])
    project = study.init_rows("slide_id label", [("siteB/4.svs", "x"), ("siteA/5.svs", "y")], slides=slides)
    assert [slide.path for slide in project.slides.values() if slide.label == "x"] == [""]
    assert any("without a slide" in line and "siteB/4.svs" in line for line in study.report.splitlines())


def test_second_batch_with_same_file_names_replaces_nothing(study):
    names = ["s0.svs", "s1.svs"]
    expected_slides = study.init_rows(HEADER, ROWS[:2], slides=study.write_slides(names, "batch1")).slides
    second_batch = study.write_slides(names, "batch2", first_seed=2)
    with pytest.raises(RankmixError, match="s0"):
        study.init_rows(HEADER, [("s0", "q0", "tumor"), ("s1", "q1", "normal")], slides=second_batch)
    assert Project(study.project_directory).slides == expected_slides


def test_mismatches_are_reported_together_and_near_match_is_not_applied(study):
    slides = study.write_slides(["a.svs", "a.tiff", "Case-007.svs", "b.svs"])
    project = study.init_rows("slide_id label", [("a", "x"), ("case_7", "y"), ("b", "x")], slides=slides)
    assert get_field(project, "path") == {"a": "", "case_7": "", "b": "b.svs"}
    assert "a (a.svs, a.tiff)" in study.report and "case_7 (is it Case-007.svs?)" in study.report
