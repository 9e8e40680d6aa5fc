"""End-to-end tests of the review window and of the napari plugin contributions."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import shapely
from factories import append_reviews, export_rows, make_background, make_tissue, write_project, write_svs
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel

from napari_rankmix import api
from napari_rankmix.domain.geometry import Box, Tiles
from napari_rankmix.domain.reviews import ReviewKey
from napari_rankmix.gui.annotation_dialog import AnnotationDialog
from napari_rankmix.gui.shortcuts import ShortcutDialog
from napari_rankmix.pipeline.run_outputs import RunOutputs, SlideOutputs
from napari_rankmix.workspace.overlay import OverlaySelection
from napari_rankmix.workspace.preferences import save_preferences


@pytest.mark.background_job
def test_relabel_grade_undo_retrain_and_load_the_new_run(window, trained):
    window.open_project(trained.directory, "reader")
    first_run, outputs = trained.runs.get_current_run(), RunOutputs.load(trained).read_slide_outputs("s0")
    top_key, second_key = (
        ReviewKey("s0", "tile", outputs.tiles.get_box(row)) for row in np.argsort(-outputs.scores[:, 0])[:2]
    )
    window.press("K")
    left, upper, right, lower = window.project_view.canvas_controller.get_view_bounds()
    assert window.session.selection == (top_key,) and ((left + right) / 2, (upper + lower) / 2) == pytest.approx(
        (top_key.box.x + 112, top_key.box.y + 112)
    )
    window.press("1", "X", "Ctrl+Z")
    assert window.session.selection == (second_key,)
    window.press("C", "P", "U", "Ctrl+Z", "Ctrl+Z", "Ctrl+Shift+Z")
    assert window.read_saved_reviews() == {
        top_key: "normal",
        second_key: "cannot tell",
        ReviewKey("s0", "quality"): "3",
    }
    assert window.project_view.layers.map_layer.name.startswith("Reviewed map")

    window.press("Ctrl+R")
    window.wait_until_idle(lambda: window.controllers.job_monitor.overview.active_job)
    selection = window.session.selection
    window.widget.close_project()
    window.open_project(trained.directory, "reader").wait_until_idle(
        lambda: (
            window.controllers.job_monitor.overview.offered_run_id
            and not window.controllers.job_monitor.overview.active_job
        )
    )
    assert window.session.selection == selection and window.session.run_outputs.run.id == first_run.id, (
        "a new run must not be loaded automatically"
    )
    window.press("Ctrl+L")
    new_run = window.session.run_outputs.run
    assert (
        new_run.id != first_run.id
        and new_run.recipe == first_run.recipe
        and window.project_view.layers.map_layer.name == "Reviewed map: tumor"
    )
    assert {slide_id: set(text.splitlines()) for slide_id, text in new_run.snapshot.tile_reviews.items()} == {
        "s0": {"{} {} {} normal".format(*top_key.box), "{} {} {} cannot tell".format(*second_key.box)}
    }
    assert {record.slide_id: record.grade for record in new_run.snapshot.cases if record.grade} == {"s0": "3"}
    unchanged_folds = [
        fold
        for fold in new_run.snapshot.list_folds()
        if new_run.get_weights_path(fold).read_bytes() == first_run.get_weights_path(fold).read_bytes()
    ]
    assert unchanged_folds == [trained.slides["s0"].fold], "only the fold that holds out this patient must be unchanged"

    window.project_view.runs_panel.compare_runs()
    window.wait_until_idle(lambda: window.project_view.layers.map_layer.name.startswith("Change"))
    assert "AUC on the current labels" in window.project_view.runs_panel.comparison_label.text()


@pytest.mark.parametrize("mpp", [0.5, 0.2527])
def test_far_corner_landmark_aligns_with_its_heatmap_cell(window, trained, tmp_path, mpp):
    size = round(112 / mpp)
    pixels, tiles = (
        make_background(20 * size + 37, 4 * size + 91),
        Tiles(np.array([[0, 0], [18, 3], [19, 3]]) * size, size),
    )
    pixels[3 * size : 4 * size, 19 * size : 20 * size] = 60
    write_svs(tmp_path / "slides" / "far.svs", pixels, mpp, factors=(1, 4, 16))
    api.init(trained.directory, slides=tmp_path / "slides")
    window.open_project(trained.directory)

    window.session.run_outputs.read_slide_outputs = lambda name: SlideOutputs(
        tiles, np.array([[0], [0], [1]], np.float32)
    )
    window.session.navigate_to(ReviewKey("far", "slide"))
    window.wait_until_idle()
    window.controllers.overlay.set_opacity(1)
    for zoom in (1, 0.25, 0.12):
        window.project_view.canvas_controller.focus_on(tiles.get_box(2))
        window.project_view.canvas_controller.zoom_by(zoom)
        overlay_screenshot = window.take_screenshot()
        window.press("H")
        landmark_pixels = np.argwhere(np.abs(window.take_screenshot()[:-80] - 60).max(axis=2) < 50)
        window.press("H")
        heatmap_pixels = np.argwhere(np.abs(overlay_screenshot - (253, 231, 37)).max(axis=2) < 12)
        percentiles = [
            np.percentile(coordinates, [2, 50, 98], axis=0) for coordinates in (landmark_pixels, heatmap_pixels)
        ]
        assert (
            len(heatmap_pixels) > 300
            and np.abs(percentiles[0][1] - percentiles[1][1]).max() <= 1.5
            and len(landmark_pixels) == pytest.approx(len(heatmap_pixels), rel=0.25)
        )


def test_keyboard_navigation_follows_the_exported_worklist(window, trained):
    window.open_project(trained.directory)
    items = window.session.worklist.items
    assert [(item.key.slide_id, item.reason) for item in items] == [
        (row["slide_id"], row["reason"]) for row in export_rows("worklist", trained)
    ]
    window.project_view.worklist_panel.reason_selector.setCurrentText("confirm top tile")
    window.project_view.worklist_panel.apply_filter()
    first, second, third = (item.key for item in window.wait_until_idle().session.worklist.items[:3])
    window.press("Right")
    suggestion = window.controllers.reviews.get_suggestion()
    window.press("Return", "2", "Left", "1", "Ctrl+1", "S")
    assert window.session.selection == (third,) and len({first.slide_id, second.slide_id, third.slide_id}) == 3
    assert window.read_saved_reviews() == {
        first: suggestion,
        second: "normal",
        ReviewKey(third.slide_id, "slide"): "normal",
        ReviewKey(third.slide_id, "signoff"): "signed off",
    }


def test_mouse_tools_map_controls_and_captured_napari_keys(window, trained):
    window.open_project(trained.directory)
    layers, session = window.project_view.layers, window.session
    expected_layer_states = [(layer, tuple(layer.translate), layer.mode) for layer in window.viewer.layers]
    window.viewer.layers.selection.active = layers.slide_layer
    window.press("2", "7", "Backspace", "Delete", "Ctrl+Backspace", "Ctrl+T", "Ctrl+E", "Ctrl+Y", "Ctrl+G")
    window.drag((300, 300), (400, 400), (500, 300))
    assert [(layer, tuple(layer.translate), layer.mode) for layer in window.viewer.layers] == expected_layer_states
    assert (window.viewer.dims.ndisplay, window.viewer.dims.order, window.read_saved_reviews()) == (2, (0, 1), {})

    window.press("F")
    window.drag((500, 300))
    assert [key.box for key in session.selection] == [
        Box(448, 224, 224)
    ] and " of 15 vote " in window.project_view.answer_panel.tile_details.text()
    window.qtbot.mouseMove(window.canvas, window.to_screen_point(700, 300))
    window.qtbot.waitUntil(lambda: "vote" in window.project_view.tool_bar.hover_label.text())
    window.press("+")
    assert not window.project_view.tool_bar.hover_label.text(), "another tile may now lie under the mouse"
    assert not layers.overlay_image.pixels[
        layers.overlay_image.grid.rows == session.loaded_slide.find_row(Box(448, 224, 224))
    ].any()
    window.press("B")
    window.drag((300, 300), (500, 300), (800, 300))
    assert [key.box.x for key in session.selection] == [224, 448, 672]
    window.press("L")
    window.drag((240, 240), (660, 240), (660, 660), (240, 660))
    window.press("2")
    assert {key.box[:2] for key in window.read_saved_reviews()} == {(x, y) for x in (224, 448) for y in (224, 448)}
    assert window.get_color_at(224 + 0.04 * 224, 560) == "#d55e00" != window.get_color_at(672 + 0.04 * 224, 560)
    window.press("Z", "T", "F3")
    assert (
        not window.read_saved_reviews()
        and layers.map_layer.name == "Ensemble agreement"
        and window.project_view.tool_bar.magnification_label.text() == " 20x"
    )
    session.set_selection(())
    window.project_view.map_panel.threshold_slider.setValue(15)
    assert (layers.overlay_image.pixels == (90, 90, 90, 255)).all(axis=2).sum() == (
        session.loaded_slide.outputs.votes.agreement < 15
    ).sum()
    window.qtbot.keyPress(window.canvas, Qt.Key.Key_Space)
    assert not layers.map_layer.visible
    window.qtbot.keyRelease(window.canvas, Qt.Key.Key_Space)
    assert layers.map_layer.visible
    window.controllers.overlay.select_overlay(OverlaySelection("artefact", "blur"))
    assert layers.map_layer.name == "Quality: blur"

    window.press("?")
    dialog = window.project_view.findChild(ShortcutDialog)
    window.qtbot.keyClick(dialog._edits["artefact"], Qt.Key.Key_D)
    window.qtbot.waitUntil(lambda: window.project_view.answer_panel.label_buttons["Artefact"].text() == "Artefact [D]")
    dialog.close()
    session.select_boxes([Box(448, 224, 224)])
    window.press("X", "D")
    assert list(window.read_saved_reviews().values()) == ["artefact"] and len(export_rows("audit", trained)) == 6


def test_gallery_batch_labelling_and_grad_cam(window, trained):
    window.open_project(trained.directory).press("K", "W")
    assert (
        window.project_view.layers.grad_cam_layer.visible
        and "Yellow" in window.project_view.status_bar.message_label.text()
    )
    gallery, reference_key = window.project_view.gallery_panel, window.session.selection[0]
    gallery.count_spin_box.setValue(30)
    gallery.show_similar()
    keys = [item.key for item in window.wait_until_idle().project_view.gallery_panel.item_cursor.items]
    assert len(keys) == 30 and keys[0] == reference_key and len({key.slide_id for key in keys}) > 1
    gallery._select_all()
    window.press("X")
    assert (
        window.read_saved_reviews() == dict.fromkeys(keys, "artefact")
        and not window.project_view.layers.grad_cam_layer.visible
    )
    window.press("K", "W", "K")
    assert window.project_view.status_bar.message_label.text() == "", (
        "the Grad-CAM caption must be cleared with the selection"
    )
    gallery.kind_selector.setCurrentIndex(0)
    gallery.refresh()
    assert not set(keys) & {item.key for item in window.wait_until_idle().project_view.gallery_panel.item_cursor.items}


def test_blinded_second_review_and_adjudication(window, trained):
    tiles = [ReviewKey("s0", "tile", trained.get_bag_store().read_tiles("s0").get_box(row)) for row in (5, 6)]
    append_reviews(trained, zip(tiles, ["tumor", "normal"], strict=True), "first")
    window.open_project(trained.directory, "<b>second", True)
    project_view, session = window.project_view, window.session
    for key in tiles:
        session.go_to_item(session.worklist, session.worklist.find_index(key))
        window.wait_until_idle().press("T", "K", "W", "Return")
        table = project_view.cohort_table.model()
        visible_texts = [label.text() for label in window.widget.window().findChildren(QLabel) if label.isVisible()]
        visible_texts += [str(table.index(row, column).data()) for row in range(8) for column in range(5)] + [
            layer.name for layer in window.viewer.layers if layer.visible
        ]
        assert (
            not any(word in text for text in visible_texts for word in ("s0", "score", "vote", "first", "tumor"))
            and not project_view.layers.map_layer.visible
        )
        window.press("1")
    assert all(row["blinded"] == "True" for row in export_rows("audit", trained)[2:])
    project_view.tabs.setCurrentWidget(project_view.reviewers_panel)
    project_view.reviewers_panel.blinded_checkbox.setChecked(False)
    assert (
        window.wait_until_idle().project_view.reviewers_panel.agreement_label.toPlainText()
        == "<b>second and first: 0.00 on 2 tiles"
    )
    project_view.reviewers_panel.adjudicate_button.click()
    window.wait_until_idle().press("Right", "2")
    assert (
        window.read_saved_reviews() == {tiles[0]: "tumor", tiles[1]: "normal"}
        and not session.reviewer.review_index.list_disagreements()
    )


def test_failed_write_or_missing_slide_reports_error_without_advancing(window, trained, cohort, tmp_path, monkeypatch):
    shutil.copytree(cohort / "slides", tmp_path / "slides")
    settings = trained.settings.with_updates(slide_roots=(str(tmp_path / "slides"),))
    write_project(trained.directory, settings, [replace(slide, roots=()) for slide in trained.slides.values()])
    window.open_project(trained.directory).press("K")
    selection = window.session.selection

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        window.press("2")
    assert window.session.selection == selection and "not saved" in window.project_view.status_bar.message_label.text()
    assert window.read_saved_reviews() == {}
    shutil.rmtree(tmp_path / "slides")
    window.press("F4", "F", "Down")
    assert (
        "no longer in the slide folder" in window.project_view.status_bar.message_label.text()
        and not window.project_view.layers.map_layer.visible
    )


def test_read_only_project_is_displayed_and_rejects_writes(window, trained, read_only):
    read_only.append(trained.directory)
    window.open_project(trained.directory).press("K")
    selection = window.session.selection
    assert (
        selection
        and window.project_view.layers.map_layer.visible
        and not window.project_view.status_bar.message_label.text()
    )
    for key in ("1", "Ctrl+R"):
        window.session.message_posted.emit("", False)
        window.press(key)
        assert (
            "Read-only file system" in window.project_view.status_bar.message_label.text()
            and window.session.selection == selection
        )


def test_an_out_of_distribution_slide_shows_no_call_and_its_reason(window, trained):
    path = trained.runs.get_current_run().directory / "result.json"
    result = json.loads(path.read_text())
    result["predictions"]["s0"]["distance_ratio"] = 3.0
    path.write_text(json.dumps(result))
    project_view = window.open_project(trained.directory).project_view
    assert project_view.cohort_table.model().index(0, 2).data() == "no call"
    assert "no call. The slide is unlike the training slides" in project_view.answer_panel.slide_details.text()
    window.press("Down")
    assert f"threshold {result['predictions']['s1']['threshold']:.2f}" in project_view.answer_panel.slide_details.text()


def test_top_tiles_give_no_tile_accuracy(window, trained):
    window.open_project(trained.directory).press("K", "2", "1", "T")
    assert "Too few random controls" in window.project_view.map_panel.curve_caption.text()


def test_navigation_discards_superseded_slide_loads(window, trained):
    session, loaded_ids = window.open_project(trained.directory).session, []
    session.slide_changed.connect(lambda: loaded_ids.append(session.loaded_slide.slide.slide_id))
    for name in ("s3", "s4", "s5"):
        session.navigate_to(ReviewKey(name, "tile", Box(224, 224, 224)))
        window.controllers.reviews.label_tiles("tumor")
    assert window.wait_until_idle().read_saved_reviews() == {} and loaded_ids == ["s5"]


@pytest.mark.background_job
def test_new_project_dialog_through_first_run(window, cohort, encoder, tmp_path):
    save_preferences(reviewer="reader")
    dialog = window.widget.show_new_project_dialog()
    for edit, path in (
        (dialog.slide_directory_edit, cohort / "slides"),
        (dialog.table_pages[0].path_edit, cohort / "labels.csv"),
        (dialog.project_directory_edit, tmp_path / "p"),
    ):
        edit.setText(str(path))
    window.qtbot.waitUntil(lambda: dialog.table_pages[0].column_selectors["site"].currentText() == "4: site")
    dialog.create_button.click()
    window.qtbot.waitUntil(dialog.open_button.isEnabled)
    assert "8 slides of 8 patients" in dialog.report_edit.toPlainText()
    dialog.open_button.click()
    slides = window.wait_until_open().project_view.slides_panel
    window.wait_until_idle(lambda: "tiles" in slides.thumbnail_list.item(0).text())
    slides.rule_selector.setCurrentIndex(3)
    slides.rule_selector.activated.emit(3)
    window.wait_until_idle(lambda: "20 tiles" in slides.thumbnail_list.item(0).text())

    feature = {
        "type": "Feature",
        "geometry": shapely.geometry.mapping(shapely.box(0, 0, 448, 448)),
        "properties": {"name": "CaP"},
    }
    (tmp_path / "s0.geojson").write_text(json.dumps(feature))
    annotation_dialog = AnnotationDialog(window.session, tmp_path / "s0.geojson", slides)
    window.wait_until_idle()
    annotation_dialog.label_selectors["CaP"].setCurrentText("tumor")
    annotation_dialog.accept()
    window.wait_until_idle(lambda: window.session.loaded_slide.boundaries)
    assert window.get_color_at(448, 300) == "#d55e00"

    api.embed(tmp_path / "p", encoder=encoder, shard="1/8")
    window.session.update_bookmark(retrain_after=2)
    window.press("G", "Down", "M")
    window.wait_until_idle(lambda: window.controllers.job_monitor.overview.offered_run_id)
    window.press("Ctrl+L")
    assert (
        window.project_view.layers.map_layer.visible
        and len(window.session.run_outputs.read_slide_outputs("s0").tiles) == 20
    )


def test_napari_lists_the_plugin_and_opens_a_dropped_slide_or_project(window, trained, tmp_path):
    path = write_svs(tmp_path / "a.svs", make_tissue(1500, 1100), 0.25)
    (layer,) = window.viewer.open(path, plugin="napari-rankmix")
    assert layer.multiscale and layer.data.shape == (1100, 1500, 3) and tuple(layer.scale) == (0.25, 0.25)
    assert (
        "uncalibrated"
        in window.viewer.open(write_svs(tmp_path / "b.svs", make_tissue(300, 300), None), plugin="napari-rankmix")[
            0
        ].name
    )
    assert window.viewer.open_sample("napari-rankmix", "synthetic-slide")[0].rgb
    window.viewer.open(trained.directory, plugin="napari-rankmix")
    assert window.wait_until_open().session.loaded_slide.slide.slide_id == "s0"


def test_viewer_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, napari_rankmix.gui.window; assert 'torch' not in sys.modules"], check=True
    )


def test_napari_finds_the_plugin_without_importing_it():
    program = """
import sys, npe2
npe2.PluginManager.instance().discover()
assert "napari-rankmix" in npe2.PluginManager.instance() and "napari_rankmix" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
