"""Parsing of slide tables, patient tables and split files."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.tables import AmbiguousPatientsError, ParsedTable, require_unambiguous_patients
from napari_rankmix.formats.csv_output import write_table
from napari_rankmix.formats.study_table import parse_table, parse_tables

NODE_NAMES = [f"patient_00{patient}_node_{node}" for patient in range(2) for node in range(2)]


@pytest.fixture
def parse_text(tmp_path):
    def parse(text, patient_pattern=None, **column_overrides):
        (tmp_path / "t.csv").write_text(text, "utf-8")
        return parse_table(tmp_path / "t.csv", column_overrides, patient_pattern=patient_pattern)

    return parse


@pytest.fixture
def parse_texts(tmp_path):
    def parse(*texts, **column_overrides):
        paths = [tmp_path / f"t{index}.csv" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, "utf-8")
        return parse_tables(paths, column_overrides)

    return parse


def get_splits(table):
    return dict(zip(table.get_role_values("id"), table.get_role_values("split"), strict=True))


def list_note_items(table):
    return [item for note in table.notes for item in note.items]


def test_only_feature_file_extensions_are_stripped_from_ids(parse_text):
    table = parse_text("slide_id\n007\n1.10\n12E3\na.b.h5\nc.PT\nd.svs.h5\ne.pt1\n")
    assert table.get_role_values("id") == ["007", "1.10", "12E3", "a.b", "c", "d.svs", "e.pt1"]


def test_missing_patient_and_site_are_blank_and_counted(parse_text):
    table = parse_text("slide_id,patient_id,site\na,NA,'--\nb,NA,Oslo\nc,None,?\nd,p1,\n")
    assert table.get_role_values("patient") == ["", "", "", "p1"]
    assert table.get_role_values("site") == ["", "Oslo", "", ""]
    assert list_note_items(table) == ["NA (2)", "None (1)", "-- (1)", "? (1)"]


def test_every_column_is_kept_under_unique_name(parse_text):
    table = parse_text(",slide_id,note,Note,CD8+,CD8-,\n0,a,x,y,1,2,\n1,b,NA\n")
    assert {name: table.get_column(name) for name in table.column_names} == {
        "column_1": ["0", "1"],
        "slide_id": ["a", "b"],
        "note": ["x", "NA"],
        "Note (2)": ["y", ""],
        "CD8+": ["1", ""],
        "CD8-": ["2", ""],
    }


@given(st.lists(st.text('=-",;|\na1é ').map(str.strip), min_size=1, max_size=4))
def test_cells_survive_parsing_and_json(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    write_table(path, ["slide_id", "site", "note"], [[f"s{index}", "x", cell] for index, cell in enumerate(cells)])
    table = msgspec.json.decode(msgspec.json.encode(parse_table(path)), type=ParsedTable)
    assert table.get_column("note") == cells


def test_gdc_rows_merge_by_barcode_and_lose_only_conflicting_cells(parse_text):
    table = parse_text(
        "case_id\tcase_submitter_id\tstage\tgrade\ttreatment_type\n"
        "uuid-1\tTCGA-AA-0001\tStage I\t'--\tRadiation\nuuid-1\tTCGA-AA-0001\tStage I\tG2\tPharmaceutical\n"
        "uuid-2\tTCGA-AA-0002\tStage II\t'--\tRadiation\nuuid-2\tTCGA-AA-0002\tStage II\t'--\tRadiation\n"
    )
    assert (table.row_kind, table.get_role_values("patient")) == ("patient", ["TCGA-AA-0001", "TCGA-AA-0002"])
    assert [table.get_column(name) for name in ("stage", "grade", "treatment_type")] == [
        ["Stage I", "Stage II"],
        ["G2", "--"],
        ["", "Radiation"],
    ]
    assert list_note_items(table) == ["treatment_type (1)"]


def test_patient_with_any_test_row_is_in_test_split(parse_text):
    assert parse_text("patient,split\n7,train\n7.0,test\n8,train\n").get_role_values("split") == ["test", "train"]


@pytest.mark.parametrize("display_names", ["#Other Patient ID\tPatient Identifier\tSubtype", "#ID\tPatient\tSubtype"])
def test_cbioportal_header_is_below_comment_rows(parse_text, display_names):
    table = parse_text(
        f"{display_names}\n#Legacy\tIdentifier\tText\n#STRING\tSTRING\tSTRING\n#1\t1\t1\n"
        "OTHER_PATIENT_ID\tPATIENT_ID\tHISTOLOGY\nuuid-1\tTCGA-AA-0001\tx\n"
    )
    assert (table.row_kind, table.get_role_values("patient")) == ("patient", ["TCGA-AA-0001"])


def test_data_cell_named_like_slide_column_is_not_header(parse_text):
    table = parse_text("patient_id,modality,label\np1,CT,x\np2,WSI,y\np3,CT,x\n")
    assert (table.row_kind, table.row_count) == ("patient", 3)


def test_title_naming_a_patient_is_not_header(parse_text):
    assert parse_text("Patient\nslide_id,age\na,1\n").get_role_values("id") == ["a"]


def test_generic_id_column_named_as_patient_gives_patient_table(parse_text):
    assert parse_text("ID,age\np1,50\n", patient="ID").row_kind == "patient"


@pytest.mark.parametrize(
    ("header", "row", "overrides"),
    [
        ("patient,stage", "{0}.tif,x", {}),
        ("patient,stage", "{0},x", {}),
        ("patient,stage", "{0}.tif,x", {"id": "patient", "label": "stage"}),
        ("patient,stage", "{0}.tif,x", {"id": "1", "label": "2"}),
        ("patient,stage", "{0}.tif,x", {"id": "patient", "patient": "patient"}),
        ("case_id,slide_id", "{0},{0}.tif", {}),
        ("slide_id,label", "{0},x", {}),
    ],
)
def test_shared_stem_is_ambiguous_and_suggested_pattern_resolves_it(parse_text, header, row, overrides):
    text = "\n".join([header, *map(row.format, NODE_NAMES)])
    table = parse_text(text, **overrides)
    assert table.get_role_values("patient") is None
    with pytest.raises(AmbiguousPatientsError, match="patient_000") as error:
        require_unambiguous_patients(table, table.get_role_values("id"))
    resolved_table = parse_text(text, error.value.pattern, **overrides)
    assert resolved_table.get_role_values("patient") == ["patient_000"] * 2 + ["patient_001"] * 2


def test_patient_column_with_slide_names_is_resolved_by_suggested_pattern(parse_text):
    names = ["A1_l", "A1_r", "B2_l", "B2_r"]
    text = "\n".join(["patient", *names])
    with pytest.raises(AmbiguousPatientsError) as error:
        require_unambiguous_patients(parse_text(text), names)
    assert parse_text(text, error.value.pattern).get_role_values("patient") == ["A1", "A1", "B2", "B2"]


def test_disabled_patient_role_accepts_shared_stems(parse_text):
    table = parse_text("\n".join(["patient", *NODE_NAMES]), patient="0")
    require_unambiguous_patients(table, NODE_NAMES)
    assert (table.get_role_values("id"), table.get_role_values("patient")) == (NODE_NAMES, None)


def test_patient_archive_rows_are_not_slides(parse_text):
    table = parse_text("patient,stage\npatient_000.zip,pN0\npatient_000_node_0.tif,negative\n")
    assert (table.get_column("stage"), list_note_items(table)) == (["negative"], ["patient_000.zip"])


def test_patient_pattern_group_fills_only_missing_patients(parse_text):
    table = parse_text("slide_id,patient_id\nHE-7,\nHE-8,p\nother,\n", r"he-(\d+)")
    assert (table.get_role_values("patient"), list_note_items(table)) == (["7", "p", ""], ["other"])


@pytest.mark.parametrize(("pattern", "cause"), [("(", "regular expression"), ("zzz", "matches no slide")])
def test_invalid_patient_pattern_is_rejected(parse_text, pattern, cause):
    with pytest.raises(RankmixError, match=cause):
        parse_text("slide_id\na\n", pattern)


@pytest.mark.parametrize(
    ("expected", "words"),
    [
        ("test", ["TEST", "testing", "test set", "External test", "hold out", "held-out", "external", "test_2"]),
        ("validation", ["val", "Validation set", "valid", "tuning"]),
        ("train", ["train", "Training cohort", "trainval", "discovery"]),
        ("", ["", "NA", "#N/A"]),
    ],
)
def test_split_words_are_understood(parse_text, expected, words):
    table = parse_text("slide_id,split\n" + "".join(f"s{index},{word}\n" for index, word in enumerate(words)))
    assert table.get_role_values("split") == [expected] * len(words)


@pytest.mark.parametrize("word", ["tset", "exclude", "unknown", "not test", "train/test", "-1", "1.5"])
@pytest.mark.parametrize("column", ["split", "fold"])
def test_unknown_split_word_is_rejected_with_line(parse_text, column, word):
    text = f"slide_id,{column}\na,train\nb,{word}\n"
    with pytest.raises(RankmixError, match=f"line 3: '{word}' in column '{column}'.*--split-column 0"):
        parse_text(text)
    assert parse_text(text, split="0").get_role_values("split") is None


def test_fold_column_gives_numbers_and_test_split(parse_text):
    table = parse_text("slide_id,fold\na,0\nb,1.0\nc,Fold 2\nd,test\ne,\n")
    assert table.get_role_values("fold") == ["0", "1", "2", "", ""]
    assert table.get_role_values("split") == ["train", "train", "train", "test", ""]


def test_split_column_takes_test_rows_out_of_fold_column(parse_text):
    table = parse_text("slide_id,fold,split\na,0,train\nb,1,train\nc,0,test\n")
    assert (table.get_role_values("fold"), table.get_role_values("split")[2]) == (["0", "1", ""], "test")


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("slide_id,test\na,True\nb,False\n", {"split": "test"}),
        ("slide_id,test\na,1.0\nb,0.0\n", {"split": "2"}),
        ("slide_id,train\na,no\nb,yes\n", {"split": "train"}),
        ("slide_id,is_test\na,1\nb,0\n", {}),
        ("slide_id,is_train\na,FALSE\nb,TRUE\n", {}),
        ("slide_id,label,train,test\na,x,0,1\nb,x,1,0\n", {}),
    ],
)
def test_boolean_column_marks_test_split(parse_text, text, overrides):
    assert get_splits(parse_text(text, **overrides)) == {"a": "test", "b": "train"}


def test_unnamed_boolean_test_column_is_reported(parse_text):
    table = parse_text("slide_id,test\na,True\nb,False\n")
    assert (table.get_role_values("split"), list_note_items(table)) == (None, ["test"])


def test_booleans_in_column_named_split_are_ambiguous(parse_text):
    with pytest.raises(RankmixError, match="holds 0 and 1"):
        parse_text("slide_id,split\na,0\nb,1\n")


def test_label_column_named_set_is_not_a_split(parse_text):
    assert parse_text("slide_id,set\na,tumor\n", label="set").get_role_values("label") == ["tumor"]


@pytest.mark.parametrize(
    "text",
    [
        ",train,val,test\n0,1,3.0,4.0\n1,2,,\n",
        "train,val,test\n1,3,4\n2,,\n",
        ",train,val,test\n1,True,False,False\n2,True,False,False\n3,False,True,False\n4,False,False,True\n",
    ],
    ids=["columns", "columns without index", "booleans"],
)
def test_clam_split_file_is_read(parse_text, text):
    assert get_splits(parse_text(text)) == {"1": "train", "2": "train", "3": "validation", "4": "test"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [(",train,val,test\nnormal,30,5,5\ntumor,31,4,6\n", "descriptor"), (",train,val,test\n0,a,b,a\n", "a is in both")],
)
def test_invalid_clam_split_file_is_rejected(parse_text, text, cause):
    with pytest.raises(RankmixError, match=cause):
        parse_text(text)


def test_named_column_applies_to_table_that_has_it(parse_texts):
    tables = parse_texts(
        "scan,PATIENT,label\ns1,p1,x\n", "mrn,isMSIH\np1,MSS\n", ",train,test\n0,s1,s2\n",
        id="scan", patient="mrn", label="isMSIH",
    )  # fmt: skip
    assert [table.column_by_role for table in tables] == [
        {"id": "scan", "patient": "PATIENT"},
        {"patient": "mrn", "label": "isMSIH"},
        {"id": "slide_id", "split": "split"},
    ]


def test_column_that_no_table_has_is_rejected(parse_texts):
    with pytest.raises(RankmixError, match="no column msi"):
        parse_texts("slide_id,patient_id\ns1,p1\n", "patient_id,age\np1,50\n", label="msi")


def test_column_numbers_apply_to_table_without_header(parse_texts):
    tables = parse_texts("patient_id,slide_id\np1,s1\n", "s1,Tumor\n", id="1", label="2")
    assert [(table.get_role_values("id"), table.get_role_values("label")) for table in tables] == [
        (["s1"], None),
        (["s1"], ["Tumor"]),
    ]


def test_column_number_beyond_table_is_rejected(parse_text):
    with pytest.raises(RankmixError, match="--label-column 9"):
        parse_text("slide_id,x\na,1\n", label="9")


def test_missing_column_error_lists_near_match_first(parse_text):
    header = ",".join(["patient_id", *(f"c{index}" for index in range(30)), "vital_status"])
    with pytest.raises(RankmixError, match="Choose from vital_status"):
        parse_text(f"{header}\np1\n", label="vital_state")
