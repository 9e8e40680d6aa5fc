"""Missing values, identifier keys, shared stems and the negative class."""

import pytest

from napari_rankmix.domain.identifiers import (
    find_negative_class,
    find_numbered_stems,
    find_patient_stems,
    get_identifier_key,
    get_tcga_patient,
)
from napari_rankmix.domain.tables import get_column_key, get_held_out_split, is_missing, resolve_column


@pytest.mark.parametrize(
    "text",
    ["", "NA", "n/a", "#N/A", "nan", "<NA>", "NULL", "Unknown", "?", "-", "'--", ".", "[Not Available]", "not_reported",
     "#REF!", "NaT"],
)  # fmt: skip
def test_missing_spelling_is_recognized(text):
    assert is_missing(text)


@pytest.mark.parametrize("text", ["None", "0", "-1", "+", "Na+", "NAT", "ND", "no", "unknown primary", "ref", "N0"])
def test_value_is_not_missing(text):
    assert not is_missing(text)


def test_value_map_recovers_missing_spelling():
    assert resolve_column(["NA", "unknown", "1.0", "a  b"], {"na": "North America"}) == {
        "NA": "North America",
        "unknown": "",
        "1.0": "1",
        "a  b": "a b",
    }


def test_value_map_accepts_gdc_spelling_with_apostrophe():
    assert resolve_column(["--"], {"'--": "untested"}) == {"--": "untested"}


def test_minus_is_a_class_only_beside_plus():
    assert resolve_column(["-", "++", "NA"]) == {"-": "-", "++": "++", "NA": ""}
    assert resolve_column(["-", "tumor"])["-"] == ""


@pytest.mark.parametrize(
    ("first", "second"),
    [("7", "7.0"), ("7", "7,00"), ("P 1", "p  1 "), ("é", "e\u0301"), ("MSS", "MSS."), ("p7", "\uff30\uff17\u200b")],
)
def test_spellings_of_one_identifier_share_key(first, second):
    assert get_identifier_key(first) == get_identifier_key(second)


def test_distinct_numeric_identifiers_keep_distinct_keys():
    identifiers = ["7", "007", "70", "1.1", "1.10", "12E3", "12000"]
    assert len(set(map(get_identifier_key, identifiers))) == len(identifiers)


def test_column_key_ignores_separators_and_keeps_signs():
    assert get_column_key("Vital Status") == get_column_key("vital_status") == get_column_key("vital-status")
    assert len(set(map(get_column_key, ["CD8", "CD8+", "CD8-", "CD8 %"]))) == 4


@pytest.mark.parametrize(
    ("slide_id", "expected"),
    [("TCGA-18-3409-01Z-00-DX1.AB", "TCGA-18-3409"), ("uuid/TCGA-18-3409-01A.svs", "TCGA-18-3409"), ("s1", None)],
)
def test_tcga_barcode_gives_patient(slide_id, expected):
    assert get_tcga_patient(slide_id) == expected


@pytest.mark.parametrize(
    "class_names",
    [
        ["normal_tissue", "tumor_tissue"],
        ["non-tumor", "tumor"],
        ["Non Tumour", "LUAD", "LUSC"],
        ["WT", "MUT"],
        ["wild-type", "V600E"],
        ["KRAS wildtype", "KRAS G12C", "KRAS G12D"],
        ["IDHwt", "IDHmut"],
        ["MSS", "MSI-H"],
        ["nonMSIH", "MSIH"],
        ["pMMR", "dMMR"],
        ["Solid Tissue Normal", "Primary Tumor"],
        ["normal colon", "adenoma"],
        ["HPV-", "HPV+"],
        ["ER negative", "ER positive"],
        ["non-responder", "responder"],
        ["0:LIVING", "1:DECEASED"],
        ["-", "+", "++"],
        ["N", "Y"],
        ["None", "Micro", "Macro"],
        ["normal", "benign", "None", "invasive"],
    ],
    ids=lambda names: names[0],
)
def test_negative_class_is_found_in_any_order(class_names):
    assert find_negative_class(class_names) == find_negative_class(class_names[::-1]) == class_names[0]


@pytest.mark.parametrize(
    "class_names",
    [
        ["LUAD", "LUSC"],
        ["Normal-like", "Basal", "LumA"],
        ["triple negative", "HER2 positive"],
        ["non-small cell", "small cell", "carcinoid"],
        ["normal colon", "normal lung"],
        ["-1", "1"],
        [],
    ],
    ids=str,
)
def test_subtypes_have_no_negative_class(class_names):
    assert find_negative_class(class_names) is None


def test_patient_stem_groups_only_distinct_slides_with_one_number():
    names = ["patient_1_a.tif", "Patient_1_b.tif", "patient_10_a", "patient_2.svs", "patient_2", "script1a", "script1b"]
    assert find_patient_stems(names) == {"patient_1": names[:2]}


def test_numbered_stem_requires_recurring_remainder():
    assert find_numbered_stems(["A1_l", "A1_r", "B2_l", "B2_r"]).keys() == {"a1", "b2"}
    assert not find_numbered_stems(["S19-1234", "S19-1235", "S20-0007"])


@pytest.mark.parametrize(
    ("splits", "expected"),
    [(["train", "validation", "test"], "test"), (["train", "validation", ""], "validation"), (["train"], "test")],
)
def test_validation_is_held_out_only_without_test_split(splits, expected):
    assert get_held_out_split(splits) == expected
