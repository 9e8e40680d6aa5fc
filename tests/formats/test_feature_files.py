"""Parsing and size limits of external feature files."""

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from napari_rankmix.domain.errors import SlideError
from napari_rankmix.formats.feature_files import open_feature_file
from napari_rankmix.pipeline.imports.features import read_bag

csv_cells = st.sampled_from(["", "0", "1", "2", "-0.5", "1,5", "1e9", "nan", "f1", '"3"', " ", "é"])


@given(st.lists(st.lists(csv_cells, max_size=4), max_size=4), st.sampled_from(",;\t"))
def test_arbitrary_csv_matches_signature_or_raises_slide_error(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_text("\n".join(map(separator.join, rows)), "utf-8")
    try:
        feature_file = open_feature_file(path)
        assert read_bag(path, feature_file, None)[0].shape[1] == feature_file.signature.feature_count
    except SlideError as error:
        assert "fuzz.csv" in str(error)


@given(st.integers(1, 4), st.integers(2, 5), st.sampled_from(",;\t"), st.sampled_from(["", "f{}", "{}"]), st.booleans())
def test_csv_values_are_independent_of_header_and_index(
    tmp_path_factory, tile_count, feature_count, separator, header, has_index
):
    features = np.random.default_rng(tile_count).standard_normal((tile_count, feature_count)).astype(np.float32)
    rows = [[header.format(i) for i in range(feature_count)]] if header else []
    rows += [list(map(str, row)) for row in features]
    if header and has_index:
        rows = [[str(number or ""), *row] for number, row in enumerate(rows)]
    path = tmp_path_factory.getbasetemp() / "bag.csv"
    path.write_text("\n".join(map(separator.join, rows)))
    assert np.array_equal(open_feature_file(path).read_arrays()[0], features)


@pytest.mark.parametrize(
    "content",
    [
        "0.5,-2\n3,4.25\n",
        "\ufeff0.5,-2\r\n\r\n3,4.25\r\n,\r\n",
        '"","V1","V2"\n"a,b",0.5,-2\n"c",3,4.25\n',
        "1;2\n0.5;-2\n3;4.25",
        "0,1,\n0.5,-2,\n0,1,\n3,4.25,\n",
        ",0,1\n0,0.5,-2\n1,3,4.25",
    ],
)
def test_documented_csv_layouts_give_the_same_bag(tmp_path, content):
    (tmp_path / "bag.csv").write_bytes(content.encode())
    feature_file = open_feature_file(tmp_path / "bag.csv")
    assert feature_file.signature.feature_count == 2 and feature_file.read_arrays()[0].tolist() == [
        [0.5, -2],
        [3, 4.25],
    ]


@pytest.mark.parametrize(
    "content", ["0,5;-2\n3;4\n", "Features\n1.5,2\n", "a,b\n", "a,b\n1,2,3\n", "1.5,NA\n1,2\n", ",1.5\n1,2\n"]
)
def test_unsupported_csv_layout_error_describes_expected_layout(tmp_path, content):
    (path := tmp_path / "bag.csv").write_text(content)
    with pytest.raises(SlideError, match=r"bag\.csv.*one row per tile"):
        read_bag(path, open_feature_file(path), None)


@pytest.mark.parametrize("suffix", [".npy", ".pt", ".h5", ".csv"])
def test_feature_count_above_limit_is_rejected(tmp_path, suffix):
    path, features = tmp_path / f"bag{suffix}", np.ones((2, 16_385), np.float32)
    if suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["features"] = features
    elif suffix == ".pt":
        torch.save(torch.from_numpy(features), path)
    elif suffix == ".npy":
        np.save(path, features)
    else:
        np.savetxt(path, features, delimiter=",")
    with pytest.raises(SlideError, match="16,385 features, above the limit of 16,384"):
        open_feature_file(path)
