"""Tests of the exported worklist."""

from factories import FAST_TRAINING_OPTIONS, append_reviews, export_rows

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey


def test_worklist_interleaves_reasons_and_slides_and_skips_duplicate_and_reviewed_tiles(bags):
    store = bags.get_bag_store()
    features = store.map_features("s0")
    features[[2, 4, 5]] = features[1]  # Rows 0 and 3 are random controls.
    store.write_bag("s0", features, store.read_tiles("s0"), "duplicates")
    api.train(bags.directory, **FAST_TRAINING_OPTIONS)
    api.ensemble(bags.directory)
    rows = export_rows("worklist", bags)
    assert len({row["reason"] for row in rows[:20]}) >= 3
    assert len({row["slide_id"] for row in [row for row in rows if row["reason"] == "confirm top tile"][:10]}) == 10
    assert (
        sum(
            row["slide_id"] == "s0" and row["y"] == "0" and int(row["x"]) < 600 and row["reason"] != "random control"
            for row in rows
        )
        == 1
    )
    first_row = rows[0]
    append_reviews(
        bags,
        [(ReviewKey(first_row["slide_id"], "tile", Box(int(first_row["x"]), int(first_row["y"]), 100)), "cannot tell")],
    )
    assert first_row not in export_rows("worklist", bags)
