"""A column with a generic name is read as slides only where the cohort agrees."""

import openpyxl
import pytest
from factories import make_tissue, read_files, write_csv, write_svs

from napari_rankmix import api
from napari_rankmix.project.project import Project

SLIDE_ROWS = [(f"s{index}", f"p{index // 2}") for index in range(8)]
NAMES = ["Ada Quixby", "Bo Zanther", "Cy Moll", "Di Orrin"]
CLINICAL_ROWS = [(f"p{index}", ["MSS", "MSI"][index % 2], name) for index, name in enumerate(NAMES)]
EXPECTED_LABELS = {f"s{index}": ["MSS", "MSI"][index // 2 % 2] for index in range(8)}


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def slide_table(tmp_path):
    return write_csv(tmp_path / "slides.csv", "slide_id patient", SLIDE_ROWS)


def get_labels(directory):
    return {slide_id: slide.label for slide_id, slide in Project(directory, "MSI").slides.items()}


@pytest.mark.parametrize("column", ["name", "id", "sample", "image"])
@pytest.mark.parametrize("order", ["slides first", "patients first", "later"])
def test_generic_column_of_patient_table_adds_no_slide(directory, slide_table, tmp_path, column, order):
    paths = [slide_table, write_csv(tmp_path / "clinical.csv", f"Patient_ID MSI {column}", CLINICAL_ROWS)]
    for batch in {"slides first": [paths], "patients first": [paths[::-1]], "later": paths}[order]:
        api.init(directory, batch)
    assert get_labels(directory) == EXPECTED_LABELS


@pytest.mark.parametrize("cells", [["", "", "", ""], ["yes", "yes", "no", "yes"], [1, 2, 3, 4]])
def test_column_that_was_named_for_slides_earlier_adds_no_slide(directory, tmp_path, cells):
    api.init(
        directory,
        write_csv(tmp_path / "slides.csv", "image patient", SLIDE_ROWS),
        columns={"id": "image"} if cells[0] else {},
    )
    rows = [(*row[:2], cell) for row, cell in zip(CLINICAL_ROWS, cells, strict=True)]
    api.init(directory, write_csv(tmp_path / "clinical.csv", "patient MSI image", rows))
    assert get_labels(directory) == EXPECTED_LABELS


def test_generic_column_with_patient_ids_is_the_patient_column(directory, slide_table, tmp_path):
    api.init(directory, [slide_table, write_csv(tmp_path / "clinical.csv", "ID MSI name", CLINICAL_ROWS)])
    assert get_labels(directory) == EXPECTED_LABELS


def test_second_generic_column_with_slide_ids_is_the_slide_column(directory, slide_table, tmp_path):
    rows = [(slide_id, label, NAMES[0]) for slide_id, label in EXPECTED_LABELS.items()]
    api.init(directory, [slide_table, write_csv(tmp_path / "clinical.csv", "ID MSI name", rows)])
    assert get_labels(directory) == EXPECTED_LABELS


def test_patient_table_with_names_joins_tcga_files(directory, tmp_path):
    for index in range(2):
        write_svs(tmp_path / "scans" / f"TCGA-AA-000{index}-01Z.svs", make_tissue(256, 256, index))
    rows = [(f"TCGA-AA-000{index}", *row[1:]) for index, row in enumerate(CLINICAL_ROWS)]
    api.init(directory, write_csv(tmp_path / "clinical.csv", "patient MSI name", rows), tmp_path / "scans")
    assert get_labels(directory) == {"TCGA-AA-0000-01Z": "MSS", "TCGA-AA-0001-01Z": "MSI"}


def test_batches_of_slides_under_a_generic_name_need_no_files(directory, tmp_path):
    for rows in (SLIDE_ROWS[::2], SLIDE_ROWS[1::2]):
        api.init(directory, write_csv(tmp_path / "slides.csv", "name patient label", [(*row, "tumor") for row in rows]))
    assert Project(directory).cohort.patient_by_slide == dict(SLIDE_ROWS)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([("p0", "a"), ("p0", "b")], "several values"),
        ([("p0", "a"), ("q1", "b"), ("q2", "c")], "only 1 of the 3"),
        ([("q0", "a"), ("q1", "b")], "no known patient"),
    ],
)
def test_undecidable_table_is_refused_until_its_column_is_named(directory, slide_table, tmp_path, rows, cause):
    api.init(directory, slide_table)
    expected_files, path = read_files(directory), write_csv(tmp_path / "other.csv", "patient name", rows)
    with pytest.raises(api.RankmixError, match=f"other.csv are ambiguous.*{cause}"):
        api.init(directory, path)
    assert read_files(directory) == expected_files
    api.init(directory, path, columns={"id": "name"})
    assert {"a", "b"} < Project(directory).slides.keys()


def test_person_names_tell_two_generic_tables_apart(directory, tmp_path):
    paths = [
        write_csv(tmp_path / "clinical.csv", "patient MSI name", CLINICAL_ROWS),
        write_csv(tmp_path / "slides.csv", "image patient", SLIDE_ROWS),
    ]
    api.init(directory, paths)
    assert get_labels(directory) == EXPECTED_LABELS


def test_row_numbers_that_match_numbered_slides_are_refused(directory, tmp_path):
    api.init(
        directory,
        write_csv(tmp_path / "slides.csv", "slide patient", [(index, f"p{index // 2}") for index in range(8)]),
    )
    with pytest.raises(api.RankmixError, match="may only number the rows"):
        api.init(
            directory, write_csv(tmp_path / "clinical.csv", "id patient", [(index, f"p{index}") for index in range(4)])
        )


def test_generic_table_that_shares_nothing_with_the_slide_table_is_refused(directory, slide_table, tmp_path):
    with pytest.raises(api.RankmixError, match="no known patient"):
        api.init(directory, [slide_table, write_csv(tmp_path / "clinical.csv", "MRN name", [("m1", "Quixby")])])


def test_first_table_with_person_names_is_refused(directory, tmp_path):
    with pytest.raises(api.RankmixError, match="people's names"):
        api.init(directory, write_csv(tmp_path / "clinical.csv", "patient MSI name", CLINICAL_ROWS))


def test_sheet_of_reviews_that_was_read_is_named(directory, tmp_path, run):
    api.init(directory, write_csv(tmp_path / "slides.csv", "slide_id label", [("s0", "tumor"), ("s1", "normal")]))
    workbook = openpyxl.Workbook()
    for title in ("Ana", "Ben"):
        sheet = workbook.create_sheet(title)
        sheet.append(["slide_id", "kind", "label"])
        sheet.append(["s0", "slide", "normal"])
    workbook.save(tmp_path / "reviews.xlsx")
    assert (
        "Only the sheet Ana was read, and not: Ben."
        in run("import", "reviews", directory, tmp_path / "reviews.xlsx")[1]
    )


def test_sheet_that_was_read_is_named(directory, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["A study"])
    for title, rows in {"Oslo": SLIDE_ROWS[:4], "Bergen": SLIDE_ROWS[4:]}.items():
        sheet = workbook.create_sheet(title)
        for row in [("slide_id", "patient"), *rows]:
            sheet.append(row)
    workbook.save(tmp_path / "study.xlsx")
    line = api.init(directory, tmp_path / "study.xlsx").problems[0].line()
    assert line.startswith("Only the sheet Oslo of study.xlsx was read") and "Bergen" in line
