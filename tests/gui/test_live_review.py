"""Tests of the reviewed map and the adaptive worklist in the window."""

import numpy as np

from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.project.runs import Run


def test_answer_reaches_the_reviewed_map_and_not_the_model_map(window, trained):
    window.open_project(trained.directory)
    layer, session = window.project_view.layers.map_layer, window.session
    outputs, grid = session.loaded_slide.outputs, session.loaded_slide.grid
    top_row = int(outputs.scores[:, 0].argmax())
    window.press("R")
    model_pixels = layer.data.copy()
    window.press("R")
    session.navigate_to(ReviewKey("s0", "tile", outputs.tiles.get_box(top_row)))
    window.wait_until_idle().press("1")
    session.set_selection(())
    assert layer.name == "Reviewed map: tumor" and layer.data[grid.rows == top_row][0, 3] < 60
    window.press("R")
    assert layer.name == "Model map: tumor" and np.array_equal(layer.data, model_pixels)


def test_worklist_adapts_behind_the_displayed_item_and_asks_again_once(window, trained, monkeypatch):
    read_scores = Run.read_scores
    monkeypatch.setattr(Run, "read_scores", lambda run, slide_id: 0.99 + read_scores(run, slide_id) / 100)
    session = window.open_project(trained.directory).session
    window.press("J")
    first_key, second_key = (item.key for item in session.worklist.items[:2])
    window.press("1")
    assert [item.key for item in session.worklist.items[:2]] == [first_key, second_key]
    assert session.worklist.current.key == second_key and session.selection == (second_key,)
    (index,) = (index for index, item in enumerate(session.worklist.items) if item.key == first_key and index)
    session.go_to_item(session.worklist, index)
    window.wait_until_idle().press("1")
    assert first_key not in [item.key for item in session.worklist.items[session.worklist.index :]]


def test_blinded_reviewer_gets_no_reviewed_map_and_a_fixed_list(window, trained):
    session = window.open_project(trained.directory, blinded=True).session
    items = list(session.worklist.items)
    window.press("J", "2", "R")
    assert window.controllers.overlay.render_image() is None and session.loaded_slide.map_inputs is None
    assert session.worklist.items == items and not session.is_converged
