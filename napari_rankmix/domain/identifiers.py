"""Comparison and normalization of the slide ids, patient ids and class names that tables contain."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

from napari_rankmix.domain.cohort import normalize_name

TCGA_PATIENT_PATTERN = re.compile(r"TCGA-\w\w-\w{4}", re.IGNORECASE)
FEATURE_SUFFIX_PATTERN = re.compile(r"(?<=.)\.(h5|hdf5|pt|pth|npy|npz)$", re.IGNORECASE)
FILE_SUFFIX_PATTERN = re.compile(
    r"(?<=.)\.((ome\.)?(tiff?|zarr|btf|tf8)|svs|ndpi|mrxs|scn|bif|dcm|czi|vms|vmu|svslide|avs|qptiff|png|jpe?g)$",
    re.IGNORECASE,
)
CHARACTER_REPLACEMENTS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | dict.fromkeys((0x200B, 0xFEFF))
"""For `str.translate`: full-width characters become ASCII, and zero-width spaces are removed."""
FINAL_PERIOD_PATTERN = re.compile(r"(?<=[^\W\d_])\.$")
ZERO_DECIMALS_PATTERN = re.compile(r"^(-?\d+)[.,]0+$")
PATIENT_STEM_PATTERN = re.compile(
    r"(?<![^\W\d_])(patient|pat|pt|case|subject|subj|participant|donor)[-_ ]?\d+(?!\d)", re.IGNORECASE
)
NUMBERED_STEM_PATTERN = re.compile(r"^\D*\d+")

NEGATIVE_NAMES = (
    "normal", "negative", "benign", "0", "healthy", "control", "neg", "no", "false", "no tumor", "no tumour",
    "normal tissue", "solid tissue normal", "adjacent normal", "normal adjacent", "normal mucosa", "benign tissue",
    "healthy tissue", "tumor free", "tumour free", "cancer free", "wt", "wild type", "mss", "pmmr", "mmrp",
    "mmr proficient", "proficient", "microsatellite stable", "absent", "not detected", "ctrl", "n0", "pn0",
    "mss/msi-l", "msi-l/mss", "nilm",
)  # fmt: skip
"""Names of the negative class, in order of preference. They are compared without case, spaces and punctuation."""
NEGATED_FINDING_PATTERN = re.compile(
    r"(no|non|not|un|without|negativefor)(tumou?r(al|ous)?|cancer(ous)?|carcinoma|malignan(t|cy)|neoplas(tic|ia|m)"
    r"|metasta(tic|s[ie]s)|lesion(al)?|dysplas(ia|tic)|disease[d]?|mutated|mutant|mutation|amplified|methylated|msih?)"
    r"(tissue)?"
)
NEGATIVE_PHRASE_PATTERN = re.compile(r"normal[-_ ](?!like).+|.+([-_ ]wt|wild[-_ ]?type)|0:.+", re.IGNORECASE)
NEGATIVE_MARKER_PATTERN = re.compile(r"(.*?)[-_ ]*(?:negative|neg|wt|[-−])")
POSITIVE_MARKER_PATTERN = re.compile(r"(.*?)[-_ ]*(?:positive|pos|mut|mutant|mutated|\+)")


def strip_feature_suffix(name: str) -> str:
    """Return `name` without the extension of a feature file, such as `.h5` or `.pt`. Other suffixes are kept."""
    return FEATURE_SUFFIX_PATTERN.sub("", name)


def is_file_name(name: str) -> bool:
    """Return whether `name` ends with the extension of a slide or of a feature file."""
    return bool(FILE_SUFFIX_PATTERN.search(name) or FEATURE_SUFFIX_PATTERN.search(name))


def strip_zero_decimals(text: str) -> str:
    """Return "1" for "1.0" or "1,00", as a spreadsheet may write an integer. Return other `text` unchanged."""
    return ZERO_DECIMALS_PATTERN.sub(r"\1", text) if text.endswith("0") else text


def get_identifier_key(text: str) -> str:
    """Return a key that is equal for spellings of one patient, site or class: "Oslo" and "oslo.", "7" and "7.0".

    Leading zeros and other decimals are significant: "007", "7", "1.1" and "1.10" have four keys.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(CHARACTER_REPLACEMENTS)
    key = normalize_name(text)
    return FINAL_PERIOD_PATTERN.sub("", key) if key.endswith(".") else strip_zero_decimals(key)


def get_tcga_patient(slide_id: str) -> str | None:
    """Return the patient barcode with which `slide_id`, or its last path component, starts; None if it has none."""
    match = TCGA_PATIENT_PATTERN.match(slide_id) or TCGA_PATIENT_PATTERN.match(_get_base_name(slide_id))
    return match[0] if match else None


def strip_file_suffix(name: str) -> str:
    """Return `name` without the extensions that `is_file_name` recognizes."""
    return FILE_SUFFIX_PATTERN.sub("", strip_feature_suffix(name))


def find_patient_stems(slide_names: Iterable[str]) -> dict[str, list[str]]:
    """Return the names by lowercase stem, for each stem such as "patient_004" or "Case 7" that several slides share."""
    return _group_by_stem(slide_names, PATIENT_STEM_PATTERN)


def find_numbered_stems(slide_names: Iterable[str]) -> dict[str, list[str]]:
    """Return the names by shared lowercase stem, where a stem ends with a name's first number, as "A12" in "A12_left".

    The result is empty unless a remainder such as "_left" recurs, which the serial number in "S19-1234" does not.
    """
    names_by_stem = _group_by_stem(slide_names, NUMBERED_STEM_PATTERN)
    remainder_counts = Counter(
        strip_file_suffix(name)[len(stem) :] for stem, names in names_by_stem.items() for name in names
    )
    return names_by_stem if max(remainder_counts.values(), default=0) > 1 else {}


def find_negative_class(class_names: Iterable[str]) -> str | None:
    """Return the one of `class_names` that denotes the absence of a finding; None if there is none.

    Besides `NEGATIVE_NAMES`, that is a negated finding ("non-tumor"), the only phrase such as "normal colon" or
    "KRAS wild-type", the negative one of a pair ("HPV-" and "HPV+", "non-responder" and "responder"), "-" or "None".
    """
    names = list(class_names)
    # A sign is significant: "-0" is not a class "0", nor is "N+" a class "N".
    name_by_key = {_get_class_key(name): name for name in reversed(names) if not re.search(r"^[-+<>]|\+", name)}
    candidates = [name_by_key[key] for key in map(_get_class_key, NEGATIVE_NAMES) if key in name_by_key]
    candidates += [name for key, name in sorted(name_by_key.items()) if NEGATED_FINDING_PATTERN.fullmatch(key)]
    if len(phrases := list(filter(NEGATIVE_PHRASE_PATTERN.fullmatch, names))) == 1:
        candidates += phrases
    if len(names) == 2:
        candidates += [name for name, other_name in (names, names[::-1]) if _is_negation(name, other_name)]
    return next(iter(candidates), "-" if "-" in names else name_by_key.get("none"))


def _group_by_stem(slide_names: Iterable[str], stem_pattern: re.Pattern[str]) -> dict[str, list[str]]:
    """Return the groups of two or more slides with one match of `stem_pattern`. TCGA barcodes state their patient."""
    name_by_id = {strip_file_suffix(name): name for name in slide_names if not get_tcga_patient(name)}
    names_by_stem: dict[str, list[str]] = defaultdict(list)
    for slide_id, name in name_by_id.items():
        if match := stem_pattern.search(slide_id):
            names_by_stem[match[0].lower()].append(name)
    return {stem: names for stem, names in names_by_stem.items() if len(names) > 1}


def _is_negation(name: str, other_name: str) -> bool:
    """Return whether `name` is `other_name` with a negating prefix, or the negative state of the same marker."""
    key, other_key = _get_class_key(name), _get_class_key(other_name)
    if key in (f"no{other_key}", f"non{other_key}", f"not{other_key}") or (key, other_key) == ("n", "y"):
        return True
    negative_match = NEGATIVE_MARKER_PATTERN.fullmatch(name.casefold())
    positive_match = POSITIVE_MARKER_PATTERN.fullmatch(other_name.casefold())
    return bool(negative_match and positive_match and negative_match[1] == positive_match[1])


def _get_class_key(name: str) -> str:
    return re.sub(r"[\W_]", "", get_identifier_key(name))


def _get_base_name(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]
