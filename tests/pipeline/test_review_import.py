"""`import reviews` keeps every reviewer's answers and every correction."""

import random

import pytest
from factories import append_reviews, make_tissue, write_csv, write_project, write_svs
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_rankmix import api
from napari_rankmix.analysis.agreement import compute_reviewer_agreement
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.project.project import Project
from napari_rankmix.project.settings import Settings

TILE_KEY = ReviewKey("s", "tile", Box(0, 0, 10))


def create_project(directory):
    settings = Settings(classes=("normal", "tumor"), negative="normal")
    return write_project(directory / "project", settings, [Slide("s", "p", 0)])


@pytest.fixture
def project(tmp_path):
    return create_project(tmp_path)


def import_rows(project, rows, columns="label reviewer", **options):
    """Import answers to `TILE_KEY`, and return the messages as one text."""
    path = write_csv(
        project.directory.parent / "in.csv",
        f"slide_id x y size {columns}",
        [("s", *TILE_KEY.box, *row) for row in rows],
    )
    return " ".join(api.import_reviews(project.directory, path, **options))


@pytest.mark.parametrize("column", ["reader", "Rater", "reviewer_name"])
def test_three_reviewers_of_one_tile_give_three_reviews(project, column):
    import_rows(project, [("tumor", "A"), ("normal", "B"), ("tumor", "C")], f"label {column}")
    assert project.load_review_index().get_answers(TILE_KEY) == {"A": "tumor", "B": "normal", "C": "tumor"}


def test_conflicting_anonymous_rows_are_rejected(project):
    with pytest.raises(api.RankmixError, match=r"lines 2 and 3 .* name no reviewer"):
        import_rows(project, [("tumor", "A"), ("normal", "B")], "label initials")
    assert not project.load_review_index().events_by_id


def test_two_files_without_a_reviewer_keep_both_answers(project):
    import_rows(project, [("tumor",)], "label")
    assert "both are kept" in import_rows(project, [("normal",)], "label")
    for label in ("tumor", "normal"):
        assert "Imported 0 reviews" in import_rows(project, [(label,)], "label")
    assert project.load_review_index().get_answers(TILE_KEY) == {"imported": "tumor", "imported 2": "normal"}


@pytest.mark.parametrize("correction", ["file", "window", "undo"])
def test_reimporting_older_file_preserves_correction(project, correction):
    import_rows(project, [("tumor", "Ana")])
    if correction == "file":
        import_rows(project, [("normal", "ana")])
    elif correction == "window":
        append_reviews(project, [(TILE_KEY, "normal")], "ANA")
    else:
        append_reviews(project, [], "Ana", retracts=project.load_review_index().list_events()[0].id)
    assert "corrections stand" in import_rows(project, [("tumor", "Ana")])
    assert project.load_review_index().get_answers(TILE_KEY) == ({} if correction == "undo" else {"Ana": "normal"})


def test_revert_restores_superseded_answer(project):
    import_rows(project, [("tumor", "Ana")])
    import_rows(project, [("normal", "Ana")])
    import_rows(project, [("tumor", "Ana")], revert=True)
    assert project.load_review_index().get_answers(TILE_KEY) == {"Ana": "tumor"}


def test_reviewer_names_are_case_insensitive(project):
    assert "Skipped line 2" in import_rows(project, [("tumor", "Ana"), ("normal", "ana")])
    assert list(project.load_review_index().get_answers(TILE_KEY).values()) == ["normal"]


def test_adjudication_takes_precedence_regardless_of_row_order(project):
    rows = [("tumor", "C", "TRUE"), ("normal", "A", "FALSE"), ("normal", "C", "")]
    import_rows(project, rows, "label reviewer adjudicates")
    import_rows(project, [*rows, ("normal", "B", "")], "label reviewer adjudicates")
    assert project.load_review_index().get_answers(TILE_KEY) == {"C": "tumor"}
    assert project.load_review_index().get_answers(TILE_KEY, independent=True) == dict.fromkeys("ABC", "normal")


@pytest.mark.parametrize(
    ("box", "is_inside"),
    [((299, 199, 50), True), ((300, 0, 50), False), ((0, 200, 50), False), ((-50, 0, 50), False), ((0, 0, 0), False)],
)
def test_review_outside_slide_is_rejected(tmp_path, box, is_inside):
    write_svs(tmp_path / "slides" / "s.svs", make_tissue(300, 200))
    api.init(tmp_path / "p", slides=tmp_path / "slides")
    rows = [("s", 0, 0, 50, "artefact"), ("s", *box, "artefact")]
    path = write_csv(tmp_path / "in.csv", "slide_id x y size label", rows)
    if not is_inside:
        with pytest.raises(api.RankmixError, match=r"line 3: .* outside slide s \(300 x 200 pixels\)"):
            api.import_reviews(tmp_path / "p", path)
    else:
        api.import_reviews(tmp_path / "p", path)
    assert len(Project(tmp_path / "p").load_review_index().list_keys()) == 2 * is_inside


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from("ABCa"), st.integers(0, 2), st.sampled_from(["tumor", "normal"]), st.booleans()),
        min_size=1,
        max_size=14,
    )
)
def test_shuffled_export_imports_to_same_consensus_and_kappa(tmp_path_factory, events):
    original, copy = (create_project(tmp_path_factory.mktemp("reviews")) for _ in range(2))
    for reviewer, column, label, adjudicates in events:
        append_reviews(
            original, [(ReviewKey("s", "tile", Box(10 * column, 0, 10)), label)], reviewer, adjudicates=adjudicates
        )
    api.export("reviews", original.directory, path := original.directory.parent / "reviews.csv")
    header, *rows = path.read_text("utf-8").splitlines()
    random.Random(0).shuffle(rows)
    path.write_text("\n".join([header, *rows]), "utf-8")
    api.import_reviews(copy.directory, path)
    expected, actual = original.load_review_index(), copy.load_review_index()
    assert [actual.get_answers(key) for key in expected.list_keys()] == [
        expected.get_answers(key) for key in expected.list_keys()
    ]
    assert compute_reviewer_agreement(actual) == compute_reviewer_agreement(expected)
    assert api.import_reviews(original.directory, path) == [f"Imported 0 reviews; {len(rows)} were there already."]
