"""Detection of changes that other processes make to the open project's cohort and targets."""

from psygnal import Signal

from napari_rankmix.project.project import Project
from napari_rankmix.workspace.session import Session
from napari_rankmix.workspace.targets import list_tile_classes
from napari_rankmix.workspace.task_runner import WRITE_CHANNEL

COHORT_CHANNEL = "cohort"


class CohortMonitor:
    """Reloads the project after a change on disk. A change that would alter what a key means is only offered."""

    changed = Signal()

    def __init__(self, session: Session) -> None:
        self._session = session
        self._revision: object = None
        self.is_change_offered = False

    def poll(self) -> None:
        """Check the project in the background, unless the window is itself writing or loading it."""
        task_runner = self._session.task_runner
        if all(map(task_runner.is_channel_idle, (COHORT_CHANNEL, WRITE_CHANNEL, "run"))):
            task_runner.submit(COHORT_CHANNEL, self._open_changed_project, self._on_project_opened)

    def _open_changed_project(self) -> Project | None:
        revision = self._session.project.cohort_log.get_revision()
        if revision == self._revision:
            return None
        self._revision = revision
        project = self._session.open_project()
        return None if self._session.has_cohort(project) else project

    def _on_project_opened(self, project: Project | None) -> None:
        if project is None:
            return
        key_classes = list_tile_classes(self._session.project)
        self.is_change_offered = list_tile_classes(project)[: len(key_classes)] != key_classes
        if self.is_change_offered:
            self.changed.emit()
        else:
            self._session.report_change(["The project was changed outside this window, and has been read again."])
