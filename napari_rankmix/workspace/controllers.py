"""The controllers of one open project."""

from napari_rankmix.workspace.cohort_monitor import CohortMonitor
from napari_rankmix.workspace.explanation import ExplanationClient
from napari_rankmix.workspace.job_monitor import JobMonitor
from napari_rankmix.workspace.overlay import Overlay
from napari_rankmix.workspace.review_controller import ReviewController
from napari_rankmix.workspace.session import Session


class Controllers:
    """A session and the controllers that operate on it."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.reviews = ReviewController(session)
        self.overlay = Overlay(session)
        self.job_monitor = JobMonitor(session)
        self.cohort_monitor = CohortMonitor(session)
        self.explanation = ExplanationClient(session)

    def poll(self) -> None:
        """Poll for other reviewers' events and for job status changes."""
        self.session.poll_reviews()
        self.job_monitor.poll()

    def load_offer(self) -> None:
        """Load the offered run or the offered change of classes. Loading a run also reads the project again."""
        if self.job_monitor.overview.offered_run_id:
            self.job_monitor.load_offered_run()
        elif self.cohort_monitor.is_change_offered:
            self.session.reload_project()

    def close(self) -> None:
        """Stop the explainer process and close the session."""
        self.explanation.close()
        self.session.close()
