"""Read splits and folds: from a column of words, numbers or booleans, and from CLAM's split files."""

import re
from pathlib import Path

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.identifiers import get_identifier_key, strip_zero_decimals
from napari_rankmix.domain.tables import TEST_SPLIT, TRAIN_SPLIT, VALIDATION_SPLIT, is_missing
from napari_rankmix.formats.sheets import Rows
from napari_rankmix.formats.tables import MISSING_VALUE_TOKENS, Table, normalize_column_name

SPLIT_PATTERNS = {
    TRAIN_SPLIT: re.compile(
        r"(internal)?(train(ing)?(val|valid|validation)?|development|discovery|derivation|cv|crossvalidation)"
    ),
    VALIDATION_SPLIT: re.compile(r"(internal)?(val|valid|validate|validation|tune|tuning|dev)"),
    TEST_SPLIT: re.compile(
        r"(internal)?(test(ing)?|(hold|held)out(test)?)|(external|ext|independent)(test(ing)?|val|validation)?"
    ),
}
SPLIT_AFFIX_PATTERN = re.compile(r"^(is|in)(?=test|train|val|hold|held|ext)|(set|split|cohort|data(set)?)?\d*$")
FLAG_NAME_PATTERN = re.compile(r"^i[sn](?!dependent|ternal)|set|split|hold|held", re.IGNORECASE)
FOLD_PATTERN = re.compile(r"(?:(?:fold|cv|split|f|k)[-_ ]?)?(\d{1,4})")
BOOLEANS = dict.fromkeys(("true", "1", "yes", "y", "t", "x", "wahr", "vrai"), True) | dict.fromkeys(
    ("false", "0", "no", "n", "f", "falsch", "faux"), False
)
BLANK_VALUES = (*MISSING_VALUE_TOKENS, "<na>", "null", "-", "--")
"""What programs write for an empty cell. A word such as "unknown" is excluded, since it must not mean "train"."""


def parse_split_word(text: str) -> str | None:
    """Return the split that `text` names, as "External test" names `TEST_SPLIT`; None if it names none."""
    word = SPLIT_AFFIX_PATTERN.sub("", normalize_column_name(text))
    return next((split for split, pattern in SPLIT_PATTERNS.items() if pattern.fullmatch(word)), None)


def parse_split_column(
    table_name: str, column_name: str, cells: list[str], line_numbers: list[int]
) -> tuple[list[str], list[str]]:
    """Return the split and the fold of each of `cells`, "" where it has none.

    A column that is named after a split, such as `test`, can hold booleans. Any other holds split words and fold
    numbers. Raise `RankmixError` for a cell that is not understood.
    """
    keys = {cell: get_identifier_key(cell) for cell in dict.fromkeys(cells)}
    present_keys = set(keys.values()).difference(BLANK_VALUES)
    flagged_split = parse_split_word(column_name)
    if flagged_split and present_keys & BOOLEANS.keys():
        other_split = TEST_SPLIT if flagged_split == TRAIN_SPLIT else TRAIN_SPLIT
        parsed = {key: (flagged_split if flag else other_split, "") for key, flag in BOOLEANS.items()}
        expected = "true or false"
    elif present_keys and present_keys <= BOOLEANS.keys() and "fold" not in column_name.casefold():
        raise RankmixError(
            f"{table_name}: column {column_name!r} holds {' and '.join(sorted(present_keys))}, which does not say "
            "which slides are the test split. Write train or test, or rename the column to is_test, is_train or fold."
        )
    else:
        parsed = {key: value for key in present_keys if (value := _parse_split_or_fold(key))}
        expected = "train, val, test or a fold number"
    for cell, key in keys.items():
        if key in present_keys and key not in parsed:
            raise RankmixError(
                f"{table_name}, line {line_numbers[cells.index(cell)]}: {cell!r} in column {column_name!r} is not a "
                f"split. Write {expected}, or give --split-column 0 if the column is not a split."
            )
    values = [parsed.get(keys[cell], ("", "")) for cell in cells]
    return [split for split, _ in values], [fold for _, fold in values]


def list_flag_columns(table: Table) -> dict[int, str]:
    """Return the split by column index, for the boolean columns without a role that are named after a split."""
    return {
        index: split
        for index, name in enumerate(table.header)
        if index not in table.columns.values() and (split := parse_split_word(name)) and _is_boolean(table, index)
    }


def find_test_flag_column(table: Table) -> int | None:
    """Return the index of the boolean column that marks the test split, as `is_test` does; None if there is none.

    A column named only `test` or `external` may hold a laboratory result or a referral, so it counts only beside a
    boolean `train`.
    """
    split_by_index = list_flag_columns(table)
    has_train_flag = TRAIN_SPLIT in split_by_index.values()
    indices = [
        index
        for index, split in split_by_index.items()
        if split == TEST_SPLIT and (has_train_flag or FLAG_NAME_PATTERN.search(table.header[index]))
    ] or [
        index
        for index, split in split_by_index.items()
        if split == TRAIN_SPLIT and FLAG_NAME_PATTERN.search(table.header[index])
    ]
    return indices[0] if len(indices) == 1 else None


def convert_split_file(path: Path, rows: Rows) -> Table | None:
    """Return the columns `slide_id` and `split` if `rows` are one of CLAM's split files, and otherwise None.

    Both kinds have the columns train, val and test, after an unnamed index. In `splits_0.csv` their cells are slide
    ids; in `splits_0_bool.csv` they are booleans, and the index holds the ids.
    """
    header = rows[0][1]
    has_index = normalize_column_name(header[0]) in ("", "unnamed0")
    splits = [parse_split_word(name) or "" for name in header[has_index:]]
    if not all(splits) or len(set(splits)) < 2:
        return None
    if any(any(cells[len(header) :]) for _, cells in rows):
        return None
    entries = [
        (line_number, cells[0], split, cell)
        for line_number, cells in rows[1:]
        for split, cell in zip(splits, cells[has_index:], strict=False)
        if not is_missing(cell)
    ]
    if has_index and all(cell.casefold() in BOOLEANS for *_, cell in entries):
        split_rows = [(line, [name, split]) for line, name, split, cell in entries if BOOLEANS[cell.casefold()]]
    elif (has_index and not all(index.isdecimal() for _, index, _, _ in entries)) or path.stem.endswith("_descriptor"):
        raise RankmixError(
            f"{path.name} has the columns of a CLAM split file, but neither slide ids nor booleans in them. "
            "Give splits_0.csv or splits_0_bool.csv, not splits_0_descriptor.csv."
        )
    else:
        # pandas pads the shorter columns with NaN, which turns integer ids into floats.
        split_rows = [(line, [strip_zero_decimals(cell), split]) for line, _, split, cell in entries]
    split_by_name: dict[str, str] = {}
    for line_number, (name, split) in split_rows:
        if {split, split_by_name.setdefault(name, split)} == {TRAIN_SPLIT, TEST_SPLIT}:
            raise RankmixError(f"{path.name}, line {line_number}: {name} is in both train and test. Remove one entry.")
        if split == TEST_SPLIT:  # A study without a validation set often repeats its test slides under val.
            split_by_name[name] = split
    line_by_name = {name: line_number for line_number, (name, _) in split_rows}
    unique_rows = [(line_by_name[name], [name, split]) for name, split in split_by_name.items()]
    return Table(path.name, ["slide_id", "split"], {"id": 0, "split": 1}, unique_rows)


def _is_boolean(table: Table, index: int) -> bool:
    cells = {cells[index] for _, cells in table.rows if index < len(cells)}
    keys = set(map(get_identifier_key, cells)).difference(BLANK_VALUES)
    return bool(keys) and keys <= BOOLEANS.keys()


def _parse_split_or_fold(key: str) -> tuple[str, str] | None:
    if match := FOLD_PATTERN.fullmatch(key):
        return TRAIN_SPLIT, str(int(match[1]))
    return (split, "") if (split := parse_split_word(key)) else None
