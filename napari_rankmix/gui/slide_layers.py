"""The napari layers of the slide, the map and the Grad-CAM heatmap, which render the session's state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from psygnal import Signal

from napari_rankmix.domain.colormaps import SCORE_COLORMAP
from napari_rankmix.gui.coordinates import UNITS, compute_layer_transform
from napari_rankmix.workspace.controllers import Controllers
from napari_rankmix.workspace.overlay import OverlayImage

TRANSPARENT_IMAGE = np.zeros((2, 2, 4), np.uint8)
OWNER_KEY = "rankmix"
"""The metadata key that marks the review's own layers."""
PLACEHOLDER_LEVELS = [np.full((side, side, 3), 128, np.uint8) for side in (4, 2)]


def is_foreign_layer_selected(viewer: Any) -> bool:
    """Return whether a layer that the review did not add is selected, and so owns the canvas's keys and mouse."""
    return any(OWNER_KEY not in layer.metadata for layer in viewer.layers.selection)


class SlideLayers:
    """Keeps the layers in sync with the session. A deleted map counts as hidden; a deleted slide layer is restored."""

    drawn = Signal()

    def __init__(self, viewer: Any, controllers: Controllers) -> None:
        self._viewer, self._controllers, self._session = viewer, controllers, controllers.session
        self._initial_selection = list(viewer.layers.selection)
        scale_bar = viewer.canvas.overlays.scale_bar
        self._initial_scale_bar = {"visible": scale_bar.visible, "box": scale_bar.box}
        self._is_drawing = False
        self.slide_layer = self._add_layer(PLACEHOLDER_LEVELS, "slide", "linear", multiscale=True)
        self.map_layer = self._add_layer(TRANSPARENT_IMAGE.copy(), "map", "nearest")
        self.grad_cam_layer: Any = None
        self.overlay_image: OverlayImage | None = None
        scale_bar.box = True
        self._layer_events = [
            viewer.layers.events.removed,
            self.map_layer.events.visible,
            self.slide_layer.events.visible,
        ]
        for event in self._layer_events:
            event.connect(self._on_layer_changed)
        session = self._session
        session.slide_changed.connect(self._on_slide_changed)
        for signal in (
            session.context_changed,
            session.selection_changed,
            controllers.overlay.changed,
            controllers.explanation.changed,
        ):
            signal.connect(self._draw_layers)

    @property
    def mpp(self) -> float:
        """Microns per level-0 pixel of the loaded slide; 1 if there is none or it is uncalibrated."""
        return (self._session.loaded_slide.mpp if self._session.loaded_slide else None) or 1

    @property
    def is_slide_displayed(self) -> bool:
        """Whether the slide layer is in the viewer and visible."""
        return self._is_displayed(self.slide_layer)

    @property
    def is_map_displayed(self) -> bool:
        """Whether the map layer is in the viewer and visible."""
        return self._is_displayed(self.map_layer)

    def remove_layers(self) -> None:
        """Remove the layers, and restore the viewer's scale bar and layer selection."""
        for event in self._layer_events:
            event.disconnect(self._on_layer_changed)
        layers = self._viewer.layers
        for layer in (self.grad_cam_layer, self.map_layer, self.slide_layer):
            self._remove_layer(layer)
        self._viewer.canvas.overlays.scale_bar.update(self._initial_scale_bar)
        if not layers.selection:
            layers.selection.update(layer for layer in self._initial_selection if layer in layers)

    def _add_layer(self, data: Any, name: str, interpolation: str, **layer_options: Any) -> Any:
        layer = self._viewer.add_image(
            data,
            name=name,
            rgb=True,
            units=UNITS,
            contrast_limits=(0, 255),
            interpolation2d=interpolation,
            metadata={OWNER_KEY: name},
            **layer_options,
        )
        self._viewer.layers.selection.clear()
        return layer

    def _is_displayed(self, layer: Any) -> bool:
        return layer.visible and layer in self._viewer.layers

    @contextmanager
    def _preserve_selection(self) -> Iterator[None]:
        """napari selects a layer on each insertion and removal, which could send key events to a foreign layer."""
        layers = self._viewer.layers
        selected_layers = list(layers.selection)
        yield
        layers.selection.clear()
        layers.selection.update(layer for layer in selected_layers if layer in layers)

    def _remove_layer(self, layer: Any) -> None:
        if layer is not None and layer in self._viewer.layers:
            with self._preserve_selection():
                self._viewer.layers.remove(layer)

    def _restore_layer(self, layer: Any) -> None:
        """Add `layer` again if it was removed: the slide at the bottom, and the others just above it."""
        layers = self._viewer.layers
        if layer not in layers:
            with self._preserve_selection():
                layers.insert(layers.index(self.slide_layer) + 1 if self.slide_layer in layers else 0, layer)

    def _on_layer_changed(self) -> None:
        """Adopt changes made in napari's layer list. No layer is added here, or clearing the list would never end."""
        if self._is_drawing:
            return
        if not self._is_displayed(self.slide_layer):
            self._session.require_redraw()
        if self.overlay_image and not self._controllers.overlay.is_peeking:
            self._controllers.overlay.is_visible = self.is_map_displayed
        self.drawn.emit()

    def _on_slide_changed(self) -> None:
        """Swap the data while the layer is hidden, to avoid slicing. `_draw_layers` shows it after the camera moves."""
        assert self._session.loaded_slide is not None
        levels = self._session.loaded_slide.levels or PLACEHOLDER_LEVELS
        if self.slide_layer.data[0] is not levels[0]:
            self.slide_layer.visible = False
            self.slide_layer.data = levels
            _update_layer(self.slide_layer, scale=(self.mpp, self.mpp))

    def _draw_layers(self) -> None:
        if (loaded_slide := self._session.loaded_slide) is None:
            return
        self._is_drawing = True
        try:
            self._restore_layer(self.slide_layer)
            _update_layer(
                self.slide_layer, name=self._session.view.disclose_slide(loaded_slide.slide.slide_id), visible=True
            )
            self._viewer.canvas.overlays.scale_bar.visible = bool(loaded_slide.mpp and loaded_slide.pyramid)
            self._draw_map()
            self._draw_grad_cam()
        finally:
            self._is_drawing = False
        self.drawn.emit()

    def _draw_map(self) -> None:
        """Draw the overlay image. Without one, clear the layer, since napari's layer list can unhide it."""
        overlay = self._controllers.overlay
        image = self.overlay_image = overlay.render_image()
        if image:
            _set_layer_pixels(
                self.map_layer,
                image.pixels,
                compute_layer_transform(image.grid.origin, image.grid.cell_size, self.mpp),
            )
            _update_layer(self.map_layer, name=image.title, opacity=overlay.opacity)
            if overlay.is_visible:
                self._restore_layer(self.map_layer)
        else:
            _set_layer_pixels(self.map_layer, TRANSPARENT_IMAGE, {"name": "map"})
        _update_layer(self.map_layer, visible=bool(image and overlay.is_visible and not overlay.is_peeking))
        if not overlay.list_selections():
            self._remove_layer(self.map_layer)

    def _draw_grad_cam(self) -> None:
        grad_cam = self._controllers.explanation.result
        if grad_cam and self.grad_cam_layer is None:
            self.grad_cam_layer = self._add_layer(TRANSPARENT_IMAGE.copy(), "why this tile", "linear", opacity=0.6)
        if self.grad_cam_layer is None:
            return
        if grad_cam:
            _set_layer_pixels(
                self.grad_cam_layer,
                SCORE_COLORMAP(grad_cam.heatmap),
                compute_layer_transform(grad_cam.box[:2], grad_cam.box.size / len(grad_cam.heatmap), self.mpp),
            )
            self._restore_layer(self.grad_cam_layer)
        else:
            _set_layer_pixels(self.grad_cam_layer, TRANSPARENT_IMAGE, {})
        _update_layer(self.grad_cam_layer, visible=bool(grad_cam and not self._controllers.overlay.is_peeking))
        if self._session.run_outputs.ensemble is None:
            self._remove_layer(self.grad_cam_layer)


def _set_layer_pixels(layer: Any, pixels: np.ndarray, properties: dict[str, Any]) -> None:
    if layer.data.shape != pixels.shape:
        layer.data = pixels.copy()
    elif not np.array_equal(layer.data, pixels):
        layer.data[:] = pixels  # Assigning new data would make napari recompute every layer's extent.
        layer.refresh(thumbnail=False, extent=False)
    _update_layer(layer, **properties)


def _update_layer(layer: Any, **properties: Any) -> None:
    """Set only the `properties` that differ, since each assignment emits napari events."""
    for name, value in properties.items():
        if not np.array_equal(getattr(layer, name), value):
            setattr(layer, name, value)
