"""Renames are inferred from the slides' labels. Each character is the label of one slide."""

import pytest

from napari_rankmix.domain.class_renames import find_class_renames


@pytest.mark.parametrize(
    ("old_labels", "new_labels", "expected"),
    [
        pytest.param("aaabbb", "aaaccc", {"b": "c"}, id="rename"),
        pytest.param("aaabbb", "aaacca", {"b": "c"}, id="rename with a correction"),
        pytest.param("aaabbb", "aabbba", {}, id="corrections"),
        pytest.param("aaabbb", "aaaccb", {}, id="rename of some rows"),
        pytest.param("aaab", "aaac", {}, id="corrected single slide"),
        pytest.param("aaabbb", "aaaaaa", {}, id="merge"),
        pytest.param("aabbbb", "aacccd", {}, id="split"),
        pytest.param("000111", "111222", {"0": "1", "1": "2"}, id="shifted names"),
        pytest.param("001111", "112223", {"0": "1", "1": None}, id="split class whose name is reused"),
        pytest.param("aaabbb", "bbbaaa", {"a": None, "b": None}, id="exchanged names"),
    ],
)
def test_renames_are_told_from_other_changes(old_labels, new_labels, expected):
    labels_by_slide = ({f"s{i}": label for i, label in enumerate(labels)} for labels in (old_labels, new_labels))
    assert find_class_renames(*labels_by_slide) == expected
