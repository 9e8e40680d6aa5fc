"""A blinded window holds no hidden data, and an answer is blinded only on a slide that was never shown."""

import pytest
from factories import append_reviews
from qtpy.QtCore import QPoint

from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.workspace.review_controller import ReviewController
from napari_rankmix.workspace.session import Session


def toggle_blinding(window):
    window.project_view.tabs.setCurrentWidget(window.project_view.reviewers_panel)
    checkbox = window.project_view.reviewers_panel.blinded_checkbox
    window.click_widget(checkbox, QPoint(8, checkbox.height() // 2))


def test_blinding_removes_the_map_and_unblinding_restores_it(window, trained):
    window.open_project(trained.directory).press("K")
    layers = window.project_view.layers
    toggle_blinding(window)
    assert list(window.viewer.layers) == [layers.slide_layer] and not layers.map_layer.data.any()
    toggle_blinding(window)
    assert layers.is_map_displayed and layers.map_layer.data.any()


def test_an_answer_is_not_blinded_once_the_window_has_been_unblinded(window, trained):
    window.open_project(trained.directory, "reader", True).press("Right", "1")
    toggle_blinding(window)
    toggle_blinding(window)
    window.press("Right", "1")
    window.widget.close_project()
    window.open_project(trained.directory, "reader", True).press("Right")
    assert "do not count as blinded" in window.project_view.answer_panel.slide_details.text()
    window.press("1")
    assert [event.blinded for event in window.read_events()] == [True, False, False]


def test_a_label_in_the_cohort_table_exposes_its_slide(window, trained):
    window.open_project(trained.directory)
    assert window.session.loaded_slide.slide.slide_id == "s0"
    assert not Session(trained, "reader", True).view.is_answer_blinded(["s7"])


def list_blinded_slides(session):
    return {slide_id for slide_id in session.slide_order if session.view.is_answer_blinded([slide_id])}


@pytest.mark.parametrize(
    ("first_name", "second_name", "is_exposed"), [("Ana", "ana", True), ("Ana", "Ben", False), (None, "Ben", True)]
)
def test_exposure_is_stored_for_one_reviewer_and_slide(bags, first_name, second_name, is_exposed):
    Session(bags, first_name).view.disclose_slide("s1")
    Session(bags, second_name)
    assert list_blinded_slides(Session(bags, second_name, True)) == set(bags.slides) - ({"s1"} if is_exposed else set())


def test_exposure_is_stored_for_a_read_only_project(bags, read_only):
    read_only.append(bags.directory)
    Session(bags, "Ana").view.disclose_slide("s1")
    assert list_blinded_slides(Session(bags, "Ana", True)) == set(bags.slides) - {"s1"}


def test_exposure_in_a_second_open_window_counts(bags):
    blinded_session = Session(bags, "Ana", True)
    Session(bags, "Ana").view.disclose_slide("s1")
    assert not blinded_session.view.is_answer_blinded(["s1"])


def test_an_unblinded_answer_from_an_earlier_release_counts_as_exposure(bags):
    append_reviews(bags, [(ReviewKey("s1", "quality"), "1")], "Ana")
    assert list_blinded_slides(Session(bags, "Ana", True)) == set(bags.slides) - {"s1"}


def test_a_blinded_view_holds_no_run_label_or_foreign_answer(trained):
    append_reviews(trained, [(ReviewKey("s1", "slide"), "tumor")], "Ben", blinded=True)
    blinded_event = append_reviews(trained, [(ReviewKey("s2", "slide"), "normal")], "Ana", blinded=True)
    append_reviews(trained, [(ReviewKey("s3", "slide"), "tumor")], "Ana")
    view = Session(trained, "Ana", True).view
    slide_outputs = view.run_outputs.read_slide_outputs("s0")
    assert view.review_index.list_events() == [blinded_event] and view.run_outputs.predictions == {}
    assert len(slide_outputs.tiles) and slide_outputs.scores is None and slide_outputs.votes is None
    assert {(slide.label, slide.site, slide.patient_id) for slide in view.run_outputs.project.slides.values()} == {
        ("", "", "")
    }


def test_blinded_undo_does_not_reach_a_hidden_answer(bags):
    append_reviews(bags, [(ReviewKey("s2", "slide"), "normal")], "Ana", blinded=True)
    append_reviews(bags, [(ReviewKey("s3", "slide"), "tumor")], "Ana")
    ReviewController(Session(bags, "Ana", True)).undo()
    assert not bags.load_review_index().retracted_ids
