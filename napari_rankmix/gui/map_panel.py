"""The map panel: map selection, legend, opacity and abstention threshold."""

import math

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QSlider, QWidget
from superqt.utils import signals_blocked

from napari_rankmix.analysis.abstention import CoveragePoint
from napari_rankmix.domain.colormaps import get_label_color
from napari_rankmix.gui.line_chart import ChartSeries, LineChart
from napari_rankmix.gui.shortcuts import ShortcutFilter
from napari_rankmix.gui.slide_layers import SlideLayers
from napari_rankmix.gui.widgets import (
    create_column,
    create_combo_box,
    create_label,
    create_panel,
    create_pixmap,
    create_row,
    set_combo_items,
)
from napari_rankmix.messages.tile_accuracy import format_curve_caption
from napari_rankmix.pipeline.models.ensemble_evaluation import TileAccuracy
from napari_rankmix.workspace.controllers import Controllers
from napari_rankmix.workspace.display_text import format_run_qualifier
from napari_rankmix.workspace.live_curve import LiveCurve

LEGEND_BACKGROUND_RGB = np.array([238, 205, 222])


class MapPanel(QWidget):
    """Controls the `Overlay`, and displays its legend and the ensemble's accuracy and coverage curves."""

    def __init__(self, controllers: Controllers, layers: SlideLayers, shortcuts: ShortcutFilter) -> None:
        super().__init__()
        self._session, self._overlay, self._layers = controllers.session, controllers.overlay, layers
        self._curve: list[CoveragePoint] = []
        self._curve_caption = ""
        self._curve_inputs: object = None
        self._live_curve = LiveCurve(controllers.session.run_outputs, controllers.session.view.review_index)
        self.map_selector = create_combo_box(
            lambda: self._overlay.select_overlay(self._overlay.list_selections()[self.map_selector.currentIndex()])
        )
        self._hide_button = shortcuts.create_button("toggle map", "Hide")
        self._hide_button.setCheckable(True)
        self._colorbar = QLabel()
        self._low_label = create_label(wrap=False)
        self.title_label = create_label()
        self._high_label = create_label(wrap=False)
        self._colorbar.setScaledContents(True)
        self._colorbar.setFixedHeight(12)
        self.title_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.opacity_slider, self.threshold_slider = _create_slider(), _create_slider()
        self.opacity_slider.setRange(0, 100)
        self.opacity_slider.valueChanged.connect(lambda value: self._overlay.set_opacity(value / 100))
        self.threshold_slider.valueChanged.connect(self._overlay.set_threshold)
        self.model_map_button = shortcuts.create_button("model map", "Model map")
        self.model_map_button.setCheckable(True)
        self._chart, self.curve_caption = LineChart(110, "votes asked for", ".0%"), create_label()
        self._abstention_panel = create_panel(
            create_column(
                create_row(create_label("Abstain below", wrap=False), self.threshold_slider),
                self.curve_caption,
                self._chart,
            )
        )
        selector_row, legend_row = (
            create_row(self.map_selector, self._hide_button),
            create_row(self._low_label, self.title_label, self._high_label),
        )
        selector_row.setStretch(0, 1)
        legend_row.setStretch(1, 1)
        self.setLayout(
            create_column(
                selector_row,
                self._colorbar,
                legend_row,
                create_row(create_label("Opacity", wrap=False), self.opacity_slider, self.model_map_button),
                self._abstention_panel,
            )
        )
        layers.drawn.connect(self._refresh)
        for signal in (self._overlay.changed, self._session.reviewer.changed, self._session.context_changed):
            signal.connect(self._request_curve)

    def _refresh(self) -> None:
        overlay, image, selections = self._overlay, self._layers.overlay_image, self._overlay.list_selections()
        set_combo_items(self.map_selector, {selection.title: None for selection in selections})
        self.map_selector.setCurrentIndex(selections.index(overlay.selection) if overlay.selection else -1)
        self.setEnabled(bool(selections))
        self._hide_button.setChecked(not overlay.is_visible)
        self.model_map_button.setChecked(bool(overlay.selection and overlay.selection.kind == "score"))
        self._low_label.setText(image.end_labels[0] if image else "")
        self._high_label.setText(image.end_labels[1] if image else "")
        is_model_map = overlay.selection and overlay.selection.kind != "artefact"
        qualifier = format_run_qualifier(self._session) if is_model_map else ""
        self.title_label.setText(
            image.title + qualifier
            if image
            else "Hidden while blinded"
            if not selections
            else "Nothing to show on this slide"
        )
        colors = image.colormap(np.linspace(0, 1, 128)) if image else np.zeros((1, 4))
        self._colorbar.setPixmap(
            create_pixmap(
                (LEGEND_BACKGROUND_RGB + (colors[:, :3] - LEGEND_BACKGROUND_RGB) * (colors[:, 3:] / 255))[None].astype(
                    np.uint8
                )
            )
        )
        with signals_blocked(self.opacity_slider):
            self.opacity_slider.setValue(round(100 * overlay.opacity))
        self._abstention_panel.setVisible(self._is_agreement_selected)
        if self._is_agreement_selected:
            self._refresh_abstention()

    @property
    def _is_agreement_selected(self) -> bool:
        return bool(self._overlay.selection and self._overlay.selection.kind == "agreement")

    def _request_curve(self) -> None:
        session = self._session
        state = session.run_outputs, len(session.view.review_index.events_by_id)
        if self._is_agreement_selected and self._curve_inputs != state:
            self._curve_inputs = state
            if self._live_curve.run_outputs is not session.run_outputs:
                self._live_curve = LiveCurve(session.run_outputs, session.view.review_index)
                self._curve, self._curve_caption = [], ""
            session.task_runner.submit("curve", self._live_curve.evaluate_accuracy, self._on_curve_loaded, delayed=True)

    def _on_curve_loaded(self, results: dict[str, TileAccuracy]) -> None:
        self._curve = next(iter(results.values())).curve if results else []
        is_withdrawn = self._session.run_outputs.are_metrics_withdrawn
        self._curve_caption = (
            "No accuracy is given: this run's metrics are withdrawn." if is_withdrawn else format_curve_caption(results)
        )
        self._refresh()

    def _refresh_abstention(self) -> None:
        run_outputs, loaded_slide = self._session.run_outputs, self._session.loaded_slide
        assert run_outputs.ensemble is not None
        member_count, names = run_outputs.ensemble.recipe.size, run_outputs.classes.names
        min_threshold = math.ceil(member_count / len(names))
        threshold = self._overlay.threshold or min_threshold
        with signals_blocked(self.threshold_slider):
            self.threshold_slider.setRange(min_threshold, member_count)
            self.threshold_slider.setValue(threshold)
        votes = loaded_slide.outputs.votes if loaded_slide else None
        point = next((curve_point for curve_point in self._curve if curve_point.threshold == threshold), None)
        coverage_text = f" keeps {(votes.agreement >= threshold).mean():.0%} of this slide" if votes else ""
        accuracy_text = f" Accuracy {point.accuracy:.0%}." if point and point.accuracy is not None else ""
        self.curve_caption.setText(
            f"{threshold} of {member_count}{coverage_text}.{accuracy_text} {self._curve_caption}"
        )
        series_list = [
            ChartSeries(
                "accuracy",
                "#3d9be9",
                [
                    (curve_point.threshold, curve_point.accuracy)
                    for curve_point in self._curve
                    if curve_point.accuracy is not None
                ],
            )
        ]
        for name in self._curve[0].class_coverage if self._curve else ():
            series_list.append(
                ChartSeries(
                    f"{name} kept",
                    get_label_color(name, self._session.project.classes.names),
                    [(curve_point.threshold, curve_point.class_coverage[name]) for curve_point in self._curve],
                )
            )
        self._chart.plot_series(series_list, threshold)
        self._chart.setVisible(bool(self._curve))


def _create_slider() -> QSlider:
    slider = QSlider(Qt.Orientation.Horizontal)
    slider.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    return slider
