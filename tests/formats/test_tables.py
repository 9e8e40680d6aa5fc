"""Reading and writing of CSV files and workbooks."""

import csv
import zipfile
from collections import namedtuple

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.formats.csv_output import write_table
from napari_rankmix.formats.review_table import open_review_table
from napari_rankmix.formats.sheets import read_sheets
from napari_rankmix.formats.study_table import parse_table
from napari_rankmix.formats.tables import read_table

REFERENCE_CSV = "slide_id,label,mpp\n007,None,0.25\n1.10,NA,\n12E3,Zürich,\n"
LabelRow = namedtuple("LabelRow", "id label patient mpp", defaults=("", ""))
EXPECTED_ROWS = [LabelRow("007", "None", mpp="0.25"), LabelRow("1.10", "NA"), LabelRow("12E3", "Zürich")]


def read_label_rows(path, **column_overrides):
    table = parse_table(path, column_overrides)
    columns = [table.get_role_values(role) or [""] * table.row_count for role in LabelRow._fields]
    return list(map(LabelRow, *columns, strict=True))


@pytest.mark.parametrize(
    "content",
    [
        REFERENCE_CSV.encode(),
        REFERENCE_CSV.encode("utf-8-sig"),
        REFERENCE_CSV.encode("cp1252"),
        REFERENCE_CSV.replace("None", "None\0").encode(),
        REFERENCE_CSV.replace(",", "\t").encode("utf-16"),
        REFERENCE_CSV.replace(",", ";").replace("0.25", "0,25").replace("\n", "\r\n").encode(),
        ("Study 12, colon\n\n" + REFERENCE_CSV.replace("\n1", "\n,,\n\n1")).encode(),
        REFERENCE_CSV.replace("slide_id,label", " Slide ID , DIAGNOSIS ").encode(),
        REFERENCE_CSV.replace("007", '="007"').encode(),
    ],
)
def test_csv_encodings_and_dialects_give_identical_rows(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content)
    assert read_label_rows(tmp_path / "t.csv") == EXPECTED_ROWS


def test_workbook_sheet_without_header_is_skipped(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this study"])
    sheet = workbook.create_sheet()
    for row in [["Labels"], [], ["FILENAME", "PATIENT", "target"], ["007", 12, 1.0]]:
        sheet.append(row)
    workbook.save(tmp_path / "t.xlsx")
    assert read_label_rows(tmp_path / "t.xlsx") == [LabelRow("007", "1", "12")]


def test_merged_patient_cell_applies_to_each_row(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["patient", "slide", "label"], ["P1", "a", "x"], [None, "b", "y"], [None, "c", "y"]]:
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A3")
    workbook.save(tmp_path / "t.xlsx")
    assert [row.patient for row in read_label_rows(tmp_path / "t.xlsx")] == ["P1", "P1", ""]


def test_missing_header_error_names_column_options(tmp_path):
    (tmp_path / "t.csv").write_text("test_001,Tumor,IDC\ntest_002,Normal,None\n")
    with pytest.raises(RankmixError, match="--id-column 1 --label-column 2"):
        read_label_rows(tmp_path / "t.csv")
    assert [row.label for row in read_label_rows(tmp_path / "t.csv", id="1", label="2")] == ["Tumor", "Normal"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("slide_id,label\n", "holds no slides"),
        ("slide_id,label,label\na,x,y\n", "two columns"),
        ("slide_id,label\na,x,y\nb,x\n", "line 2"),
        ('slide_id,label\na,"x\nb,y\n', "quotation"),
        ("slide_id,label,mpp\na,x,fine\n", "'fine'"),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(RankmixError, match=cause):
        read_label_rows(tmp_path / "t.csv")


@pytest.mark.parametrize("column", ["3", "mrn"])
def test_unknown_column_role_is_rejected(tmp_path, column):
    (tmp_path / "t.csv").write_text("slide_id,label,mrn\na,x,1\n")
    with pytest.raises(RankmixError, match="'patient_id' in columns: expected one of id, label, patient"):
        read_label_rows(tmp_path / "t.csv", patient_id=column)


def test_workbook_above_uncompressed_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("napari_rankmix.formats.sheets.MAX_BYTES", 1 << 20)
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(2 << 20))
    with pytest.raises(RankmixError, match="limit"):
        read_label_rows(tmp_path / "t.xlsx")


@given(st.lists(st.text("=+-@'\",;a1é ", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=5))
def test_formula_escaping_round_trips(tmp_path_factory, names):
    path = tmp_path_factory.getbasetemp() / "round.csv"
    write_table(path, ["slide_id", "label"], [[name, "x"] for name in names])
    assert not any(cell[0] in "=+-@" for row in csv.reader(path.read_text("utf-8").splitlines()) for cell in row)
    assert [cells[0] for _, cells in read_sheets(path)[""][1:]] == names


@given(
    st.binary(max_size=200)
    | st.text('slide_id,label;\t\n"\0x1', max_size=80).map(lambda text: f"slide_id,label\n{text}".encode())
)
def test_arbitrary_bytes_return_rows_or_raise_rankmix_error(tmp_path_factory, content):
    (path := tmp_path_factory.getbasetemp() / "fuzz.csv").write_bytes(content)
    try:
        assert all(row.id for row in read_label_rows(path))
    except RankmixError as error:
        assert "fuzz.csv" in str(error)


def test_missing_values_summary_row_and_non_ascii_ids_are_handled(tmp_path):
    (path := tmp_path / "t.csv").write_text("slide_id,label,mpp\n−3.5,NA,NA\nb,1,0.5\nTotal,,0.5\n", "utf-8")
    assert read_label_rows(path) == [LabelRow("−3.5", "NA"), LabelRow("b", "1", mpp="0.5")]
    assert not parse_table(path).notes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["€5", "ÄÖÜ", "é", "São Paulo", "µm", "œdème", "a–b"])
def test_non_ascii_text_decodes_in_each_encoding(tmp_path, encoding, text):
    (tmp_path / "t.csv").write_text(f"{text},x\n1,{text}\n", encoding)
    assert read_sheets(tmp_path / "t.csv") == {"": [(1, [text, "x"]), (2, ["1", text])]}


@pytest.mark.parametrize(
    ("read_file", "limit"),
    [(read_label_rows, "100,000 rows"), (open_review_table, "2,000,000 rows")],
    ids=["labels", "reviews"],
)
@pytest.mark.parametrize("newline", [b"\n", b"\r"])
def test_row_limit_is_checked_before_decoding(tmp_path, monkeypatch, read_file, limit, newline):
    monkeypatch.delattr("napari_rankmix.formats.sheets.from_bytes")
    (tmp_path / "t.csv").write_bytes(b"slide_id,label" + (newline + b"a,x") * 2_100_000)
    with pytest.raises(RankmixError, match=limit):
        read_file(tmp_path / "t.csv")


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_row_limit_counts_non_empty_rows_below_header(tmp_path, suffix):
    path = tmp_path / f"t{suffix}"
    rows = [["Title"], ["id"], [None], *([number] for number in range(300))]
    if suffix == ".csv":
        write_table(path, rows[0], rows[1:])
    else:
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(path)
    assert len(read_table(path, {"id": ["id"]}, max_rows=300).rows) == 300
    for max_rows in (5, 299):
        with pytest.raises(RankmixError, match=f"more than {max_rows} rows"):
            read_table(path, {"id": ["id"]}, max_rows=max_rows)


def test_workbook_above_cell_limit_is_rejected(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["BZ1000000"] = "x"
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(RankmixError, match="50,000,000 cells"):
        read_label_rows(tmp_path / "t.xlsx")
