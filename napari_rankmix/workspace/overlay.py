"""Selection and rendering of the map that is overlaid on the slide."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from psygnal import Signal

from napari_rankmix.analysis.reviewed_map import LabelEffect
from napari_rankmix.domain.colormaps import (
    ABSTAINED_COLOR,
    AGREEMENT_COLORMAP,
    DIFFERENCE_COLORMAP,
    SCORE_COLORMAP,
    Colormap,
    normalize_agreement,
)
from napari_rankmix.domain.geometry import FloatArray, Pixels, Tiles
from napari_rankmix.domain.quality import ARTEFACT_TYPES
from napari_rankmix.domain.tile_grid import TileGrid
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.workspace.live_map import LiveMap
from napari_rankmix.workspace.loaded_slide import LoadedSlide
from napari_rankmix.workspace.session import Session

ARTEFACT_TITLES = dict(
    zip(ARTEFACT_TYPES, ("blur", "faint stain", "folds and dark spots", "bubbles", "pen"), strict=True)
)
MAX_TRANSPARENT_TILES = 200
CLASS_MAP_KINDS = ("reviewed", "score")


class OverlaySelection(NamedTuple):
    """A map's `kind`, with the class or artefact type as `name` where the kind has several maps."""

    kind: str
    name: str = ""

    @property
    def title(self) -> str:
        """The map's display name."""
        titles = {
            "reviewed": f"Reviewed map: {self.name}",
            "score": f"Model map: {self.name}",
            "agreement": "Ensemble agreement",
            "out_of_distribution": "Unlike training data",
            "difference": f"Change between runs: {self.name}",
            "artefact": f"Quality: {ARTEFACT_TITLES.get(self.name)}",
        }
        return titles[self.kind]


@dataclass(frozen=True, eq=False)
class OverlayImage:
    """A rasterized map, with the colormap and the labels of its low and high end for the legend."""

    title: str
    grid: TileGrid
    pixels: Pixels
    """(rows, columns, 4) RGBA, one pixel per grid cell."""
    colormap: Colormap
    end_labels: tuple[str, str]


class _TileColors(NamedTuple):
    title: str
    tiles: Tiles
    colors: Pixels
    colormap: Colormap
    end_labels: tuple[str, str]


class Overlay:
    """The selected map and its display settings."""

    changed = Signal()

    def __init__(self, session: Session) -> None:
        self._session = session
        self._requested_selection: OverlaySelection | None = None
        self._opacity_by_kind: dict[str, float] = {}
        self.is_visible, self.is_peeking = True, False
        self._class_map_kind = "reviewed"
        self.threshold: int | None = None
        """The vote count below which a tile is drawn as abstained; None to abstain on no tile."""
        self._live_map = LiveMap(session)
        self._live_map.changed.connect(self.changed)
        self._comparison_outputs: RunOutputs | None = None
        self._difference: tuple[LoadedSlide | None, FloatArray | None] = None, None
        session.slide_changed.connect(self._update_difference)
        session.context_changed.connect(self._update_difference)

    def list_selections(self) -> list[OverlaySelection]:
        """Return the maps that the reviewer's view can show."""
        run_outputs = self._session.run_outputs
        names = run_outputs.classes.scored if run_outputs.run else ()
        ensemble_maps = (
            [OverlaySelection("agreement"), OverlaySelection("out_of_distribution")] if run_outputs.ensemble else []
        )
        difference_maps = [
            OverlaySelection("difference", name)
            for name in names
            if self._comparison_outputs and self._comparison_outputs.classes == run_outputs.classes
        ]
        return [
            *(OverlaySelection(kind, name) for kind in CLASS_MAP_KINDS for name in names),
            *ensemble_maps,
            *difference_maps,
            *(OverlaySelection("artefact", artefact_type) for artefact_type in self._session.view.artefact_types),
        ]

    @property
    def selection(self) -> OverlaySelection | None:
        """The requested map if it is available, else the first class's reviewed or model map, else None."""
        selections = self.list_selections()
        if self._requested_selection in selections:
            return self._requested_selection
        return next((selection for selection in selections if selection.kind == self._class_map_kind), None)

    @property
    def opacity(self) -> float:
        """The opacity of the selected kind of map, in [0, 1]."""
        return self._opacity_by_kind.get(self._get_opacity_kind(), 0.5)

    def set_visible(self, is_visible: bool) -> None:
        """Show or hide the map."""
        self.is_visible = is_visible
        self.changed.emit()

    def set_peeking(self, is_peeking: bool) -> None:
        """Hide all maps while the peek key is held, without changing `is_visible`."""
        self.is_peeking = is_peeking
        self.changed.emit()

    def toggle_model_map(self) -> None:
        """Switch between the model map and the reviewed map of the selected class."""
        if (selection := self.selection) and (names := self._session.run_outputs.classes.scored):
            name = selection.name if selection.name in names else names[0]
            self.select_overlay(OverlaySelection("reviewed" if selection.kind == "score" else "score", name))

    def set_threshold(self, threshold: int) -> None:
        """Set the vote count below which the agreement map draws a tile as abstained."""
        self.threshold = threshold
        self.changed.emit()

    def select_overlay(self, selection: OverlaySelection) -> None:
        """Select a map and make it visible."""
        self._requested_selection = selection
        if selection.kind in CLASS_MAP_KINDS:
            self._class_map_kind = selection.kind
        self.set_visible(True)

    def select_next_overlay(self) -> None:
        """Cycle through the classes' maps, of the kind last selected, and the agreement and difference maps."""
        if main_selections := [
            selection
            for selection in self.list_selections()
            if selection.kind in (self._class_map_kind, "agreement", "difference")
        ]:
            self.select_overlay(
                main_selections[
                    (main_selections.index(self.selection) + 1) % len(main_selections)
                    if self.selection in main_selections
                    else 0
                ]
            )

    def set_opacity(self, opacity: float) -> None:
        """Set the opacity, in [0, 1], of the selected kind of map."""
        self._opacity_by_kind[self._get_opacity_kind()] = opacity
        self.changed.emit()

    def compare_with(self, comparison_outputs: RunOutputs) -> None:
        """Select the map of the loaded run's scores minus those of `comparison_outputs`."""
        self._comparison_outputs = comparison_outputs
        self._update_difference()
        self.select_overlay(OverlaySelection("difference", comparison_outputs.classes.scored[0]))

    def render_image(self) -> OverlayImage | None:
        """Rasterize the selected map with the selected tiles transparent; None if the slide has no data for it."""
        session, loaded_slide, selection = self._session, self._session.loaded_slide, self.selection
        if (
            loaded_slide is None
            or selection is None
            or (tile_colors := self._compute_colors(loaded_slide, selection)) is None
        ):
            return None
        title, tiles, colors, colormap, end_labels = tile_colors
        selected_boxes = [
            key.box for key in session.selection if key.box and key.slide_id == loaded_slide.slide.slide_id
        ]
        for box in selected_boxes[:MAX_TRANSPARENT_TILES]:
            colors[tiles.find_overlapping_rows(box)] = 0
        grid = (
            loaded_slide.grid
            if loaded_slide.grid and tiles is loaded_slide.outputs.tiles
            else TileGrid.from_tiles(tiles)
        )
        return OverlayImage(title, grid, grid.rasterize(colors), colormap, end_labels)

    def _compute_colors(self, loaded_slide: LoadedSlide, selection: OverlaySelection) -> _TileColors | None:
        if selection.kind == "artefact":
            return _compute_artefact_colors(loaded_slide, selection)
        tiles, scores, votes = loaded_slide.outputs.tiles, loaded_slide.outputs.scores, loaded_slide.outputs.votes
        classes, title = self._session.run_outputs.classes, selection.title
        if tiles is None or scores is None:
            return None
        if selection.kind == "difference":
            source_slide, differences = self._difference
            column = classes.scored.index(selection.name)
            difference = differences[:, column] if source_slide is loaded_slide and differences is not None else 0
            colors = DIFFERENCE_COLORMAP(np.full(len(tiles), 0.5) + difference)
            return _TileColors(title, tiles, colors, DIFFERENCE_COLORMAP, ("−0.5", "+0.5"))
        if selection.kind == "score":
            colors = SCORE_COLORMAP(scores[:, classes.scored.index(selection.name)])
            return _TileColors(title, tiles, colors, SCORE_COLORMAP, ("0", "1"))
        if selection.kind == "reviewed":
            if (reviewed_map := self._live_map.get_map()) is None:
                return None
            class_map = reviewed_map.class_maps[classes.scored.index(selection.name)]
            if class_map.effect is LabelEffect.ABSENT:
                title += f" ({reviewed_map.label} slide)"
            elif reviewed_map.is_label_disputed and selection.name != reviewed_map.label:
                title += " (label in doubt)"
            return _TileColors(title, tiles, SCORE_COLORMAP(class_map.scores), SCORE_COLORMAP, ("0", "1"))
        if votes is None:
            return None
        if selection.kind == "out_of_distribution":
            return _compute_mask_colors(title, tiles, votes.out_of_distribution)
        member_count, class_count, agreement = int(votes.counts[0].sum()), len(classes.names), votes.agreement
        colors = AGREEMENT_COLORMAP(normalize_agreement(agreement, member_count, class_count))
        colors[agreement < (self.threshold or 0)] = ABSTAINED_COLOR
        end_labels = f"{math.ceil(member_count / class_count)} of {member_count}", f"all {member_count}"
        return _TileColors(title, tiles, colors, AGREEMENT_COLORMAP, end_labels)

    def _get_opacity_kind(self) -> str:
        """The two class maps share an opacity, so that switching between them changes nothing but the scores."""
        kind = self.selection.kind if self.selection else ""
        return "score" if kind in CLASS_MAP_KINDS else kind

    def _update_difference(self) -> None:
        """Recompute the run difference in the background."""
        loaded_slide = self._session.loaded_slide

        def store_difference(values: FloatArray | None) -> None:
            self._difference = loaded_slide, values
            self.changed.emit()

        if loaded_slide and loaded_slide.outputs.scores is not None and self._comparison_outputs:
            task = partial(_compute_score_difference, self._comparison_outputs, loaded_slide)
            self._session.task_runner.submit("difference", task, store_difference)


def _compute_mask_colors(title: str, tiles: Tiles, mask: np.ndarray) -> _TileColors:
    return _TileColors(title, tiles, SCORE_COLORMAP(mask.astype(float)), SCORE_COLORMAP, ("no", "yes"))


def _compute_artefact_colors(loaded_slide: LoadedSlide, selection: OverlaySelection) -> _TileColors | None:
    if (quality := loaded_slide.quality) is None:
        return None
    tiles = quality.pen if selection.name == "pen" else quality.tiles
    if not len(tiles):
        return None
    mask = np.ones(len(tiles), bool) if selection.name == "pen" else quality.compute_artefact_masks()[selection.name]
    return _compute_mask_colors(selection.title, tiles, mask)


def _compute_score_difference(comparison_outputs: RunOutputs, loaded_slide: LoadedSlide) -> FloatArray | None:
    earlier, later = comparison_outputs.read_slide_outputs(loaded_slide.slide.slide_id), loaded_slide.outputs
    if earlier.tiles is None or later.tiles is None or earlier.scores is None or later.scores is None:
        return None
    return (
        later.scores - earlier.scores
        if np.array_equal(earlier.tiles.xy, later.tiles.xy) and later.scores.shape == earlier.scores.shape
        else None
    )
