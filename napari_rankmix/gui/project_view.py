"""The widget of an open project, which assembles the panels, layers and shortcut actions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from qtpy.QtCore import QByteArray, Qt, QTimer
from qtpy.QtWidgets import QApplication, QDialog, QOpenGLWidget, QTabWidget, QWidget

from napari_rankmix.domain.reviews import ARTEFACT, CANNOT_TELL, GRADES
from napari_rankmix.gui.answer_panel import AnswerPanel
from napari_rankmix.gui.canvas_controller import CanvasController
from napari_rankmix.gui.canvas_overlay import CanvasOverlay
from napari_rankmix.gui.cohort_panel import CohortTable
from napari_rankmix.gui.docks import LayerDockHider, ReopenableDock
from napari_rankmix.gui.draw_monitor import DrawMonitor
from napari_rankmix.gui.focus_scope import FocusScope
from napari_rankmix.gui.gallery_panel import GalleryPanel
from napari_rankmix.gui.map_panel import MapPanel
from napari_rankmix.gui.minimap import Minimap
from napari_rankmix.gui.retrain_bar import RetrainBar
from napari_rankmix.gui.reviewers_panel import ReviewersPanel
from napari_rankmix.gui.runs_panel import RunsPanel
from napari_rankmix.gui.shortcuts import ShortcutFilter
from napari_rankmix.gui.slide_layers import SlideLayers
from napari_rankmix.gui.slides_panel import SlidesPanel
from napari_rankmix.gui.target_bar import TargetBar
from napari_rankmix.gui.tool_bar import ToolBar
from napari_rankmix.gui.widgets import QtDispatcher, create_button, create_column, create_panel, create_scroll_area
from napari_rankmix.gui.worklist_panel import WorklistPanel
from napari_rankmix.workspace.controllers import Controllers
from napari_rankmix.workspace.display_text import NO_CLASSES_MESSAGE
from napari_rankmix.workspace.session import Session
from napari_rankmix.workspace.targets import list_tile_classes

POLL_INTERVAL_MS = 700


class ViewState(NamedTuple):
    """What a `ProjectView` passes on to the view of the succeeding session."""

    tab_index: int
    dock_layout: QByteArray
    target_name: str
    tile_classes: tuple[str, ...]
    message: str


class ProjectView(QWidget):
    """The tabs of the review dock. Owns the project's controllers, layers and other docks."""

    def __init__(self, viewer: Any, session: Session, main_window: QWidget) -> None:
        super().__init__()
        canvas = main_window.findChild(QOpenGLWidget)
        self.focus_scope = FocusScope(viewer, canvas, [self])
        self._viewer, self.session, self._main_window = viewer, session, main_window
        controllers = self.controllers = Controllers(session)
        self._dispatcher = QtDispatcher(session.task_runner, self)
        self.layers = SlideLayers(viewer, controllers)
        self.canvas_controller = CanvasController(viewer, session, self.layers)
        shortcuts = self.shortcuts = ShortcutFilter(
            self,
            self.focus_scope,
            session.project.classes.names,
            list_tile_classes(session.project),
            self._create_actions(),
            controllers.overlay.set_peeking,
        )
        self.target_bar = TargetBar(session)
        self.worklist_panel = WorklistPanel(session, shortcuts)
        self.gallery_panel = GalleryPanel(session, shortcuts)
        self.answer_panel = AnswerPanel(controllers, shortcuts)
        self.runs_panel = RunsPanel(controllers)
        self.reviewers_panel = ReviewersPanel(session)
        self.slides_panel = SlidesPanel(session)
        self.list_tabs = _create_tab_widget({"Worklist": self.worklist_panel, "Gallery": self.gallery_panel})
        review_page = create_panel(create_column(self.list_tabs, self.answer_panel))
        self.tabs = _create_tab_widget(
            {
                "Review": review_page,
                "Runs": self.runs_panel,
                "Slides": self.slides_panel,
                "Readers": self.reviewers_panel,
            }
        )
        self.status_bar = RetrainBar(controllers, shortcuts)
        self.show_cohort_button = create_button("Show the slide list and maps", lambda: self._docks[0].show_dock())
        self.setLayout(create_column(self.show_cohort_button, create_scroll_area(self.tabs), self.status_bar))
        self.layout().setStretch(1, 1)
        self.show_cohort_button.hide()
        self.setMinimumWidth(352)

        self.cohort_table = CohortTable(session)
        self.minimap = Minimap(session, self.canvas_controller, self.layers)
        self.map_panel = MapPanel(controllers, self.layers, shortcuts)
        self.tool_bar = ToolBar(session, self.canvas_controller, shortcuts)
        cohort_dock_panel = create_panel(
            create_column(self.target_bar, self.cohort_table, self.minimap, self.map_panel)
        )
        cohort_dock_panel.layout().setContentsMargins(6, 0, 2, 4)
        self._layer_docks = LayerDockHider(main_window, self)
        self._docks = [
            ReopenableDock(viewer, cohort_dock_panel, "Cohort", "left", self),
            ReopenableDock(viewer, self.tool_bar, "Tools", "top", self),
        ]
        self._docks[0].visibility_changed.connect(self.show_cohort_button.setHidden)
        self.tool_bar.parent().setTitleBarWidget(QWidget())
        self.focus_scope.panels += [cohort_dock_panel, self.tool_bar]
        self.canvas_overlay = CanvasOverlay(canvas, session, self.canvas_controller)
        self._draw_monitor = DrawMonitor(canvas, self.canvas_overlay, self.layers, session)
        self.reviewers_panel.editing_finished.connect(self.focus_scope.take_focus)
        self.reviewers_panel.adjudication_requested.connect(self._show_worklist)
        session.context_changed.connect(self._update_tabs)
        session.replacing_changed.connect(self._on_replacing_changed)
        self._poll_timer = QTimer(self, interval=POLL_INTERVAL_MS)
        self._poll_timer.timeout.connect(self._poll_project)
        self._poll_timer.start()
        self.destroyed.connect(lambda *_: controllers.close())
        self._update_tabs()
        if session.run_outputs.bag_store is None and "slides" not in session.view.hidden_panels:
            self.tabs.setCurrentWidget(self.slides_panel)

    def start_review(self) -> None:
        """Show the first item. Call it once this widget is in its window."""
        self.focus_scope.take_focus()
        self.session.start()
        self.controllers.poll()
        if not self.session.project.classes.names:
            self.session.message_posted.emit(NO_CLASSES_MESSAGE, False)

    def save_state(self) -> ViewState:
        """Return the state for `restore_state`."""
        project = self.session.project
        return ViewState(
            self.tabs.currentIndex(),
            self._main_window.saveState(),
            project.target.name,
            list_tile_classes(project),
            self.status_bar.message_label.text(),
        )

    def restore_state(self, state: ViewState) -> None:
        """Restore the tab and the docks of the previous view, and report a change of target or of keys."""
        project = self.session.project
        self._main_window.restoreState(state.dock_layout)
        self.tabs.setCurrentIndex(state.tab_index)
        self.focus_scope.take_focus()
        message = state.message
        if project.classes.names and not state.tile_classes and not project.target.column:
            self._show_worklist()
            message = f"Now label each slide: {self.answer_panel.format_slide_keys()}."
        elif project.target.name != state.target_name:
            message = f"Answers, maps and training are now for {project.target.name}."
        elif list_tile_classes(project) != state.tile_classes:
            message = "The classes have changed: check the keys on the buttons."
        self.session.message_posted.emit(message, False)

    def close_project(self) -> None:
        """Close the controllers, remove the layers and docks, and restore the viewer's previous state."""
        self._poll_timer.stop()
        self.controllers.close()
        self.shortcuts.detach()
        self.canvas_controller.detach()
        self.layers.remove_layers()
        self.canvas_overlay.hide()
        self.canvas_overlay.deleteLater()
        for dock in self._docks:
            dock.remove_dock()
        self._layer_docks.restore_docks()

    def _create_actions(self) -> dict[str, Callable[[], object]]:
        session = self.session
        reviews = self.controllers.reviews
        overlay = self.controllers.overlay
        canvas_controller = self.canvas_controller
        actions: dict[str, Callable[[], object]] = {
            "accept": reviews.accept_suggestion,
            "cannot tell": partial(reviews.label_tiles, CANNOT_TELL),
            "artefact": partial(reviews.label_tiles, ARTEFACT),
            "next": partial(session.step_item, 1),
            "back": partial(session.step_item, -1),
            "undo": reviews.undo,
            "redo": reviews.redo,
            "sign off": reviews.sign_off,
            "next slide": partial(session.step_slide, 1),
            "previous slide": partial(session.step_slide, -1),
            "top patch": self.show_gallery,
            "worklist": self._resume_worklist,
            "toggle map": lambda: overlay.set_visible(not overlay.is_visible),
            "model map": overlay.toggle_model_map,
            "next map": overlay.select_next_overlay,
            "why": self.controllers.explanation.toggle,
            "zoom in": partial(canvas_controller.zoom_by, 2**0.5),
            "zoom out": partial(canvas_controller.zoom_by, 2**-0.5),
            "fit": partial(canvas_controller.focus_on, None),
            "retrain": self.controllers.job_monitor.retrain,
            "load run": self.controllers.load_offer,
        }
        for number, name in enumerate(list_tile_classes(session.project), 1):
            actions[f"label {number}"] = partial(reviews.label_tiles, name)
        for number, name in enumerate(session.project.classes.names, 1):
            actions[f"slide label {number}"] = partial(reviews.label_slide, name)
        actions |= {f"grade {grade}": partial(reviews.grade_slide, grade) for grade in GRADES}
        actions |= {f"tool {tool}": partial(canvas_controller.set_tool, tool) for tool in ("click", "brush", "lasso")}
        return actions | {
            f"magnify {magnification}": partial(canvas_controller.set_magnification, magnification)
            for magnification in (5, 10, 20, 40)
        }

    def _poll_project(self) -> None:
        self.controllers.poll()
        if not (QApplication.activeModalWidget() or QApplication.activePopupWidget()):  # A reload could delete it.
            self.controllers.cohort_monitor.poll()

    def _on_replacing_changed(self, is_being_replaced: bool) -> None:
        for panel in self.focus_scope.panels:
            panel.setEnabled(not is_being_replaced)

    def _show_worklist(self) -> None:
        self.tabs.setCurrentIndex(0)
        self.list_tabs.setCurrentWidget(self.worklist_panel)

    def _resume_worklist(self) -> None:
        self._show_worklist()
        self.session.go_to_item(self.session.worklist, self.session.worklist.index or 0)

    def show_gallery(self) -> None:
        """Switch to the gallery and navigate to its first tile, unless the view hides the gallery."""
        if "gallery" not in self.session.view.hidden_panels:
            self.tabs.setCurrentIndex(0)
            self.list_tabs.setCurrentWidget(self.gallery_panel)
            self.gallery_panel.go_to_first()

    def _update_tabs(self) -> None:
        pages: dict[str, tuple[QTabWidget, QWidget]] = {
            "gallery": (self.list_tabs, self.gallery_panel),
            "runs": (self.tabs, self.runs_panel),
            "slides": (self.tabs, self.slides_panel),
        }
        for name, (tabs, page) in pages.items():
            is_hidden = name in self.session.view.hidden_panels
            tabs.setTabVisible(tabs.indexOf(page), not is_hidden)
            for dialog in page.findChildren(QDialog) if is_hidden else ():
                dialog.close()


def _create_tab_widget(pages: dict[str, QWidget]) -> QTabWidget:
    tabs = QTabWidget()
    tabs.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    for title, page in pages.items():
        page.layout().setContentsMargins(2, 4, 2, 2)
        tabs.addTab(page, title)
    # An input control that kept the focus would consume the review shortcuts.
    tabs.currentChanged.connect(lambda _: tabs.setFocus())
    return tabs
