"""Tracking of the slides whose label or map the reviewer has been shown."""

from contextlib import suppress

from napari_rankmix.project.exposure_log import ExposureLog
from napari_rankmix.project.project import Project
from napari_rankmix.workspace.preferences import get_local_exposure_directory
from napari_rankmix.workspace.reviewer import ReviewerState

UNNAMED_REVIEWER = ""


class ExposureTracker:
    """The exposed slides of `reviewer`, across sessions.

    Exposures are stored in the project, beside the reviews. They go to the user's configuration directory instead if
    the project is not writable or no reviewer name is set; the next name that is set inherits the unnamed ones.
    """

    def __init__(self, project: Project, reviewer: ReviewerState) -> None:
        self._reviewer = reviewer
        self._shared_log = ExposureLog(project.directory / "reviews" / "shown")
        self._local_log = ExposureLog(get_local_exposure_directory(project))
        self._exposed_ids: set[str] = set()
        self._unclaimed_ids: set[str] = set()
        self._has_answered = False
        self.load_reviewer()

    def load_reviewer(self) -> None:
        """Switch to the current reviewer name.

        The previous name's exposures in this session carry over unless it was used for an answer: until then a new
        name is a correction by the same person.
        """
        inherited_ids = set() if self._has_answered else self._unclaimed_ids
        self._exposed_ids, self._unclaimed_ids, self._has_answered = set(), inherited_ids, False
        self.read_logs()
        with suppress(OSError):
            inherited_ids |= self._local_log.read_slide_ids(UNNAMED_REVIEWER)
        if self._store_slide_ids(inherited_ids) and self._reviewer.name:
            with suppress(OSError):
                self._local_log.clear_slide_ids(UNNAMED_REVIEWER)

    def continue_from(self, previous: ExposureTracker) -> None:
        """Take over the state that `previous`, of the same reviewer and project, holds only in memory."""
        self._exposed_ids |= previous._exposed_ids
        self._unclaimed_ids |= previous._unclaimed_ids
        self._has_answered = previous._has_answered

    def read_logs(self) -> None:
        """Add the exposures that other windows have stored for this reviewer."""
        for log in (self._shared_log, self._local_log):
            with suppress(OSError):
                self._exposed_ids |= log.read_slide_ids(self._reviewer.name)

    def record_exposure(self, slide_id: str) -> None:
        """Store that `slide_id` is about to be shown unblinded."""
        self._unclaimed_ids.add(slide_id)
        self._store_slide_ids({slide_id})

    def mark_answered(self) -> None:
        """Note that the current name has been used for an answer."""
        self._has_answered = True

    def is_exposed(self, slide_id: str) -> bool:
        """Return whether the reviewer has been shown `slide_id`, or has an unblinded answer on it in the log."""
        if slide_id in self._exposed_ids:
            return True
        review_index = self._reviewer.review_index
        return any(
            not event.blinded and self._reviewer.is_author(event)
            for key in review_index.list_keys(slide_id)
            for event, _ in review_index.get_history(key)
        )

    def _store_slide_ids(self, slide_ids: set[str]) -> bool:
        """Return False if no log was writable; the ids then hold for this session only."""
        if not (new_ids := slide_ids - self._exposed_ids):
            return True
        self._exposed_ids |= new_ids
        for log in (self._shared_log, self._local_log) if self._reviewer.name else (self._local_log,):
            with suppress(OSError):
                log.append_slide_ids(self._reviewer.name, sorted(new_ids))
                return True
        return False
