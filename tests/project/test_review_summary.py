"""Counts from the cached summary equal those from a full replay of the log."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import platformdirs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import Review, ReviewEvent, ReviewKey
from napari_rankmix.domain.targets import Target
from napari_rankmix.project import review_summary
from napari_rankmix.project.review_counts import count_reviews
from napari_rankmix.project.review_log import ReviewLog
from napari_rankmix.project.review_scope import ReviewScope

TILE_REVIEW = Review(ReviewKey("a", "tile", Box(0, 0, 10)), "x")


@pytest.fixture(autouse=True)
def _cache_small_logs(monkeypatch):
    monkeypatch.setattr(review_summary, "MIN_CACHED_LOG_BYTES", 0)


def open_log(directory, target_name="label", fingerprint="first", withdrawn_ids=()):
    slides = {name: Slide(name, name, 0, fingerprint=fingerprint, first_fingerprint="first") for name in "ab"}
    target = Target(target_name, target_name, classes=("x", "y"))
    return ReviewLog(directory, ReviewScope(directory / "labels", target, slides, withdrawn_ids=withdrawn_ids))


def append_tile_review(log, reviewer="Ana"):
    log.append_event(ReviewEvent.create(1, reviewer, (TILE_REVIEW,)))


def count_by_reviewer(directory):
    return count_reviews(open_log(directory), 0).by_reviewer


def list_cache_files():
    return list((platformdirs.user_cache_path("napari-rankmix") / "reviews").iterdir())


REVIEWS = st.builds(
    lambda slide_id, kind, label: Review(ReviewKey(slide_id, kind, Box(0, 0, 9) if kind == "tile" else None), label),
    st.sampled_from("ab"),
    st.sampled_from(["tile", "tile", "slide", "quality", "signoff"]),
    st.sampled_from("xyz"),
)
SCOPES = st.tuples(st.sampled_from(["label", "msi"]), st.sampled_from(["first", "second"]))
STEPS = st.tuples(SCOPES, st.sampled_from(["Ana", "Bo"]), st.lists(REVIEWS, max_size=3), st.integers(0, 20))


@given(st.lists(STEPS, max_size=10), SCOPES, st.sampled_from(["", "b"]), st.integers(0, 10))
def test_counts_match_a_full_replay(tmp_path_factory, steps, scope, withdrawn_ids, since_order):
    directory, events = tmp_path_factory.mktemp("log"), []
    for order, (writer_scope, reviewer, reviews, number) in enumerate(steps, 1):
        review_events = [event for event in events if event.reviews]
        retracted_id = review_events[number % len(review_events)].id if review_events and not reviews else None
        event = ReviewEvent.create(order, reviewer, tuple(reviews), retracts=retracted_id)
        for _ in range(1 + (number % 3 == 0)):  # Duplicate events, as after merging two copies of a project.
            events.append(open_log(directory, *writer_scope).append_event(event))
        count_reviews(open_log(directory, *writer_scope), 0)
    review_index = open_log(directory, *scope, tuple(withdrawn_ids)).replay_events()
    answers = [(event.reviewer, review) for event in review_index.list_active_events() for review in event.reviews]
    counts = count_reviews(open_log(directory, *scope, tuple(withdrawn_ids)), since_order)
    assert counts.by_reviewer == Counter(reviewer for reviewer, _ in answers)
    assert counts.change_count == review_index.count_changes_since(since_order)
    assert counts.by_unknown_label.total() == sum(
        review.label == "z" and review.key.kind in ("tile", "slide") for _, review in answers
    )


def test_only_changed_files_are_decoded_again(tmp_path, monkeypatch):
    append_tile_review(open_log(tmp_path), "Ana")
    append_tile_review(log := open_log(tmp_path), "Bo")
    count_by_reviewer(tmp_path)
    append_tile_review(log, "Bo")
    line_counts, decode_records = [], review_summary.decode_records
    monkeypatch.setattr(
        review_summary, "decode_records", lambda lines: line_counts.append(len(lines)) or decode_records(lines)
    )
    assert (count_by_reviewer(tmp_path), line_counts) == ({"Ana": 1, "Bo": 2}, [2])


def test_copied_and_deleted_files_change_the_cached_counts(tmp_path):
    append_tile_review(open_log(tmp_path / "log"), "Ana")
    append_tile_review(open_log(tmp_path / "other"), "Bo")
    assert count_by_reviewer(tmp_path / "log") == {"Ana": 1}
    shutil.copytree(tmp_path / "other", tmp_path / "log", dirs_exist_ok=True)
    assert count_by_reviewer(tmp_path / "log") == {"Ana": 1, "Bo": 1}
    shutil.rmtree(next((tmp_path / "log").glob("Ana*")))
    assert count_by_reviewer(tmp_path / "log") == {"Bo": 1}


def test_corrupt_line_is_still_reported_from_the_cache(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b"\n{\n")
    for _ in range(2):
        count_reviews(log := open_log(tmp_path), 0)
        assert log.corrupt_lines == [f"{tmp_path.name}/a.jsonl, line 2"]


@pytest.mark.parametrize("corrupt", [lambda _: b"", lambda data: data[:-9], lambda data: data.replace(b"Ana", b"Eve")])
def test_corrupt_cache_is_rebuilt(tmp_path, corrupt):
    append_tile_review(open_log(tmp_path))
    count_by_reviewer(tmp_path)
    (path,) = list_cache_files()
    path.write_bytes(corrupt(expected := path.read_bytes()))
    assert (count_by_reviewer(tmp_path), path.read_bytes()) == ({"Ana": 1}, expected)


def test_counting_writes_nothing_beside_the_log(tmp_path):
    append_tile_review(open_log(tmp_path / "log"))
    expected_paths = set(tmp_path.rglob("*"))
    count_by_reviewer(tmp_path / "log")
    assert list_cache_files() and set(tmp_path.rglob("*")) == expected_paths


def test_unwritable_cache_directory_is_no_error(tmp_path):
    platformdirs.user_cache_path("napari-rankmix").write_text("a file in place of the directory")
    append_tile_review(open_log(tmp_path))
    assert count_by_reviewer(tmp_path) == {"Ana": 1}


def test_concurrent_writers_of_the_log_and_cache_lose_no_review(tmp_path):
    def review_and_count(reviewer):
        log = open_log(tmp_path)
        for review_count in range(1, 16):
            append_tile_review(log, reviewer)
            assert count_by_reviewer(tmp_path)[reviewer] == review_count

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(review_and_count, "abc"))
    assert count_by_reviewer(tmp_path) == dict.fromkeys("abc", 15)
