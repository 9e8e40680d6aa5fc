import errno
import os
import random
import subprocess
import sys
import time
from collections import Counter

import pytest
from factories import FAST_TRAINING_OPTIONS, write_project
from hypothesis import given
from hypothesis import strategies as st

from napari_rankmix import api
from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import Review, ReviewEvent, ReviewKey
from napari_rankmix.domain.targets import Target
from napari_rankmix.project.review_log import ReviewLog
from napari_rankmix.project.review_scope import ReviewScope
from napari_rankmix.project.settings import Settings

TILE_KEY = ReviewKey("s", "tile", Box(0, 0, 10))
KILL_COUNT = int(os.environ.get("RANKMIX_KILLS", "6"))
REVIEWER_SCRIPT = """
import sys
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.reviews import Review, ReviewKey
from napari_rankmix.domain.targets import Target
from napari_rankmix.project.project import Project
from napari_rankmix.workspace.reviewer import ReviewerState
reviewer = ReviewerState(Project(sys.argv[1]), sys.argv[2])
for order in range(int(sys.argv[3])):
    reviewer.record_reviews([Review(ReviewKey("s1", "tile", Box(order % 10 * 100, 0, 100)), "normal")] * 40, None)
    print(reviewer.review_index.get_events_since(reviewer.review_index.next_order - 1)[0].id, flush=True)
"""


def make_event(order, reviewer, label, key=TILE_KEY, **fields):
    return ReviewEvent.create(order, reviewer, (Review(key, label),), **fields)


def open_log(directory):
    """Return a handle that writes as it does in a format-1 project, so that events are stored unchanged."""
    return ReviewLog(directory, ReviewScope(directory / "labels", Target("label", "label"), {}, migrate=pytest.fail))


def test_consensus_is_the_majority_and_ties_need_adjudication():
    review_index = ReviewIndex([make_event(1, "a", "x"), make_event(2, "a", "y"), make_event(1, "b", "x")])
    assert (review_index.get_consensus(TILE_KEY), review_index.list_disagreements()) == (None, [TILE_KEY])
    review_index.add_events([third := make_event(3, "c", "y")])
    assert review_index.get_consensus(TILE_KEY) == "y"
    review_index.add_events([ReviewEvent.create(4, "c", retracts=third.id), make_event(5, "d", "z", adjudicates=True)])
    assert (review_index.get_consensus(TILE_KEY), review_index.list_disagreements()) == ("z", [])
    assert review_index.get_answers(TILE_KEY, independent=True) == {"a": "y", "b": "x"}


@pytest.mark.parametrize("spelling", ["ana é", " ANA  É ", "Ana e\u0301"])
def test_spellings_of_one_name_are_one_reviewer(spelling):
    review_index = ReviewIndex([make_event(2, spelling, "y"), make_event(1, "Ana é", "x")])
    assert review_index.get_answers(TILE_KEY) == {"Ana é": "y"}
    assert review_index.get_tile_labels("s", spelling) == {TILE_KEY.box: "y"}


def test_consensus_ignores_timestamps():
    events = [make_event(1, "a", "x")._replace(time="2099"), make_event(2, "a", "y")._replace(time="1999")]
    assert ReviewIndex(events).get_consensus(TILE_KEY) == "y"


def test_changes_since_an_order_count_new_reviews_and_retractions_of_older_ones():
    old, retracted, active = (make_event(order, "a", "x") for order in (1, 2, 3))
    retractions = [ReviewEvent.create(4, "a", retracts=event.id) for event in (old, retracted)]
    review_index = ReviewIndex([old, retracted, active, *retractions])
    assert [review_index.count_changes_since(order) for order in (1, 2, 3, 4, 5)] == [1, 2, 3, 2, 0]


def test_active_events_omit_retractions_and_their_targets():
    retracted, active = make_event(1, "a", "x"), make_event(2, "a", "y")
    review_index = ReviewIndex([retracted, active, ReviewEvent.create(3, "a", retracts=retracted.id)])
    assert review_index.list_active_events() == [active]


def test_table_grade_counts_as_one_vote_except_in_a_tie():
    slide, key = Slide("s", "p", 0, quality="1"), ReviewKey("s", "quality")
    assert ReviewIndex([make_event(1, "a", "unusable", key)]).get_grade(slide) == "unusable"
    assert ReviewIndex([make_event(1, "a", "3", key), make_event(1, "b", "1", key)]).get_grade(slide) == "1"


@given(
    st.lists(st.tuples(st.integers(1, 5), st.sampled_from("abc"), st.sampled_from("xy-"), st.booleans()), max_size=12),
    st.randoms(),
)
def test_replay_is_invariant_to_order_and_duplicates(steps, rng):
    events = []
    for order, reviewer, label, adjudicates in steps:
        is_undo = label == "-" and events
        events.append(
            ReviewEvent.create(order, reviewer, retracts=events[-1].id)
            if is_undo
            else make_event(order, reviewer, label, adjudicates=adjudicates)
        )
    shuffled_duplicates = rng.sample(events * 2, 2 * len(events))
    assert ReviewIndex(shuffled_duplicates).get_answers(TILE_KEY) == ReviewIndex(events).get_answers(TILE_KEY)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "b", ""]), st.sampled_from(["tile", "slide", "both", "undo"]), st.integers(0, 9)
        ),
        max_size=10,
    )
)
def test_status_counts_match_a_full_replay(tmp_path_factory, steps):
    project = write_project(tmp_path_factory.mktemp("project"), Settings(classes=("x", "y")), [Slide("s", "p", 0)])
    log, events = project.open_review_log(), []
    for order, (reviewer, kind, number) in enumerate(steps, 1):
        tile, slide = Review(TILE_KEY, "x"), Review(ReviewKey("s", "slide"), "xy"[number % 2])
        review_events = [event for event in events if event.reviews]
        if kind == "undo" and review_events:
            events.append(ReviewEvent.create(order, reviewer, retracts=review_events[number % len(review_events)].id))
        else:
            events.append(
                ReviewEvent.create(order, reviewer, {"tile": (tile,), "slide": (slide,)}.get(kind, (tile, slide)))
            )
        log.append_event(events[-1])
    for event in events[::2]:  # Duplicate events, as after merging two copies of a project.
        project.open_review_log().append_event(event)
    retracted_ids = {event.retracts for event in events}
    expected_counts = Counter(
        event.reviewer for event in events if event.id not in retracted_ids for _ in event.reviews
    )
    status, label = api.status(project.directory), ReviewIndex(events).get_slide_label(project.slides["s"])
    assert (status["reviewers"], status["unseen_reviews"]) == (expected_counts, expected_counts.total())
    assert status["classes"] == {name: int(name == label) for name in "xy"}


def test_unsafe_reviewer_names_get_distinct_directories_inside_the_log(tmp_path):
    names, log = ["../x", "CON", "ann", "Ann", "病理 é", ""], open_log(tmp_path / "reviews")
    for name in names:
        log.append_event(make_event(1, name, name))
    assert (
        len({path.name.lower() for path in (tmp_path / "reviews").iterdir()}) == 6
        and len(list(tmp_path.iterdir())) == 1
    )
    assert {event.reviewer: event.reviews[0].label for event in log.read_new_events()} == dict(
        zip(names, names, strict=True)
    )


@given(
    st.binary(max_size=40).map(lambda corrupt_line: b"{" + corrupt_line.replace(b"\n", b""))
    | st.sampled_from([b"[]", b'{"reviews":[[1]]}', b"7"])
)
def test_corrupt_and_partial_lines_lose_no_other_events(tmp_path_factory, corrupt_line):
    log, events = (
        open_log(directory := tmp_path_factory.mktemp("log")),
        [make_event(order, "a", "x") for order in (1, 2, 3)],
    )
    for event in events:
        log.append_event(event)
    (path,) = directory.rglob("*.jsonl")
    first, second, third = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + corrupt_line + b"\n" + second + third[:20])
    assert log.read_new_events() == events[:2] and len(log.corrupt_lines) == 1
    path.write_bytes(path.read_bytes() + third[20:])
    assert log.read_new_events() == events[2:]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_failed_write_raises_and_does_not_corrupt_later_events(tmp_path, monkeypatch, code):
    log = open_log(tmp_path)
    log.append_event(first := make_event(1, "a", "x"))

    def truncate_and_fail(descriptor):
        os.ftruncate(descriptor, os.fstat(descriptor).st_size - 9)
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(RankmixError, match=f"not saved: {os.strerror(code)}"):
        patch.setattr(os, "fsync", truncate_and_fail)
        log.append_event(make_event(2, "a", "y"))
    log.append_event(third := make_event(3, "a", "z"))
    assert set(log.read_new_events()) == {first, third}


def test_read_error_in_one_file_loses_no_events_of_other_files(tmp_path):
    log, event = open_log(tmp_path), make_event(1, "a", "x")
    log.append_event(event)
    (broken_link := tmp_path / "z.jsonl").symlink_to(tmp_path / "absent")
    with pytest.raises(FileNotFoundError):
        log.read_new_events()
    broken_link.unlink()
    assert log.read_new_events() == [event]


def test_no_acknowledged_review_is_lost_to_a_kill(tmp_path):
    rng, acknowledged, log = (
        random.Random(0),
        set(),
        write_project(tmp_path, Settings(), [Slide("s1", "p", 0)]).open_review_log(),
    )
    for _ in range(KILL_COUNT):
        with subprocess.Popen(
            [sys.executable, "-c", REVIEWER_SCRIPT, tmp_path, "a", "1000000"], stdout=subprocess.PIPE, text=True
        ) as process:
            first = process.stdout.readline()
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
            acknowledged |= {line.strip() for line in [first, *process.stdout] if line.endswith("\n")}
    assert (
        len(acknowledged) >= KILL_COUNT
        and acknowledged <= {event.id for event in log.read_new_events()}
        and not log.corrupt_lines
    )


def test_concurrent_reviewers_and_training_lose_no_events(bags):
    command = [sys.executable, "-c", REVIEWER_SCRIPT, bags.directory]
    processes = [subprocess.Popen([*command, name, "150"], stdout=subprocess.PIPE, text=True) for name in "abc"]
    assert api.train(bags.directory, **FAST_TRAINING_OPTIONS).state == "finished"
    acknowledged = {line for process in processes for line in process.communicate()[0].split()}
    assert len(acknowledged) == 450 and acknowledged == {event.id for event in bags.open_review_log().read_new_events()}
