"""Starting and polling of background jobs, and comparison of two runs."""

from dataclasses import dataclass, field
from functools import lru_cache

from psygnal import Signal

from napari_rankmix.analysis.evaluation import compute_run_differences
from napari_rankmix.domain.recipes import EnsembleRecipe, TrainRecipe
from napari_rankmix.domain.warnings import RunWarning
from napari_rankmix.jobs.launch import build_retrain_request, start_job
from napari_rankmix.jobs.records import Job, JobRequest, JobStatus, find_job, list_jobs, read_tail
from napari_rankmix.pipeline.calls import list_run_warnings
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Run
from napari_rankmix.workspace.session import LoadedRun, Session

MAX_LISTED_JOBS = 30


@dataclass(frozen=True)
class JobOverview:
    """The state of a project's jobs and finished runs at one poll."""

    jobs: list[JobStatus] = field(default_factory=list)
    """Newest first."""
    run_ids: list[str] = field(default_factory=list)
    offered_run_id: str | None = None
    """The current run, if it or its ensemble is not the loaded one. It is never loaded automatically."""
    unseen_review_count: int = 0
    newest_run_unseen_count: int = 0
    curves: list[dict[str, float]] = field(default_factory=list)
    provisional_run_ids: frozenset[str] = frozenset()

    @property
    def active_job(self) -> JobStatus | None:
        """The oldest job that is queued or running."""
        return next((job for job in reversed(self.jobs) if job.active), None)


class JobMonitor:
    """Starts, cancels and polls jobs, and retrains after `Bookmark.retrain_after` new reviews."""

    changed = Signal()

    def __init__(self, session: Session) -> None:
        self._session = session
        self.overview = JobOverview()
        self._terminal_statuses: dict[str, JobStatus] = {}
        self._is_provisional_by_run: dict[str, bool] = {}
        self._last_retrain_order = 0
        self._count_unseen_cached = lru_cache(2)(
            lambda _event_count, sequence_number: session.reviewer.review_index.count_changes_since(sequence_number)
        )

    def poll(self) -> None:
        """Refresh `overview` in the background, unless a refresh is pending."""
        if self._session.task_runner.is_channel_idle("jobs"):
            self._session.task_runner.submit("jobs", self._read_overview, self._on_overview_loaded)

    def retrain(
        self, recipe: TrainRecipe | None = None, ensemble: EnsembleRecipe | None = None, slurm: bool = False
    ) -> None:
        """Start a job that embeds, trains and builds the ensemble; see `build_retrain_request` for the defaults."""
        self._last_retrain_order = self._session.reviewer.review_index.next_order
        self.start_job(build_retrain_request(self._session.project, recipe, ensemble, slurm))

    def start_job(self, request: JobRequest) -> None:
        """Start `request`, unless an equal one is queued: that one will read the same inputs when it runs."""
        session = self._session

        def start_unless_queued() -> Job:
            queued_jobs = (
                job
                for job in list_jobs(session.project)[-MAX_LISTED_JOBS:]
                if job.request == request and job.get_status().state == "queued"
            )
            return next(queued_jobs, None) or start_job(session.open_project(), request)

        session.task_runner.submit(f"start {request.compute_digest()}", start_unless_queued, lambda _: self.poll())
        session.message_posted.emit("Started in the background. You can go on reviewing, or close the window.", False)

    def cancel_job(self, job_id: str) -> None:
        """Request the cancellation of job `job_id`."""
        find_job(self._session.project, job_id).cancel()

    def resume_job(self, job_id: str) -> None:
        """Submit the request of job `job_id` again."""
        self.start_job(find_job(self._session.project, job_id).request)

    def read_log(self, job_id: str) -> str:
        """Return the tail of the log of job `job_id`."""
        return read_tail(self._session.project.directory / "jobs" / job_id / "log.txt", 20_000)

    def load_offered_run(self) -> None:
        """Load `overview.offered_run_id`, if there is one."""
        if self.overview.offered_run_id:
            self._session.load_run(self.overview.offered_run_id)

    def _read_overview(self) -> JobOverview:
        session = self._session
        project, loaded_run = session.project, session.loaded_run
        jobs = [
            self._terminal_statuses.get(job.id) or job.get_status()
            for job in list_jobs(project)[: -MAX_LISTED_JOBS - 1 : -1]
        ]
        self._terminal_statuses |= {job.id: job for job in jobs if job.state in ("finished", "failed", "cancelled")}
        runs, current_run = project.runs.list_runs(), project.runs.get_current_run()
        ensemble = current_run.get_current_ensemble() if current_run else None
        loaded_ids = (loaded_run.id, loaded_run.ensemble_id) if loaded_run else None
        # A run whose ensemble is still being trained would load without an agreement map.
        is_training = any(job.active for job in jobs)
        is_ready = current_run and (ensemble or not is_training or project.target.is_quality)
        is_newer = current_run and is_ready and (current_run.id, ensemble.id if ensemble else None) != loaded_ids
        return JobOverview(
            jobs,
            [run.id for run in runs if run.is_finished],
            current_run.id if current_run and is_newer else None,
            self._count_unseen_reviews(loaded_run),
            self._count_unseen_reviews(current_run) if session.bookmark.retrain_after else 0,
            runs[-1].read_curves() if runs else [],
            frozenset(run.id for run in runs if run.is_finished and self._is_provisional(run)),
        )

    def _is_provisional(self, run: Run) -> bool:
        if run.id not in self._is_provisional_by_run:
            self._is_provisional_by_run[run.id] = run.snapshot.is_provisional
        return self._is_provisional_by_run[run.id]

    def _count_unseen_reviews(self, run: Run | LoadedRun | None) -> int:
        review_index = self._session.reviewer.review_index
        return self._count_unseen_cached(len(review_index.events_by_id), run.log_sequence_number if run else 0)

    def _on_overview_loaded(self, overview: JobOverview) -> None:
        session, previous_overview = self._session, self.overview
        self.overview = overview
        active_ids = {job.id for job in previous_overview.jobs if job.active}
        for job in (job for job in overview.jobs if job.id in active_ids and not job.active):
            if job.state in ("failed", "interrupted"):
                session.report_error(job.lines[-1])
            if session.loaded_run is None and not overview.offered_run_id:
                session.reload_project()  # The job may have embedded slides.
        is_retrain_due = 0 < session.bookmark.retrain_after <= overview.newest_run_unseen_count
        if (
            is_retrain_due
            and not overview.active_job
            and session.reviewer.review_index.next_order > self._last_retrain_order
        ):
            self.retrain()
        if overview != previous_overview:
            self.changed.emit()


@dataclass(frozen=True)
class RunComparison:
    """The result of `compare_runs`."""

    auc_differences: dict[str, list[float] | None] | None
    """[estimate, low, high] of the later AUC minus the earlier, by label set.

    None if the runs' classes differ, or if either run is provisional or has its metrics withdrawn.
    """
    earlier_outputs: RunOutputs
    warnings_by_run_number: dict[int, tuple[RunWarning, ...]]

    def get_run_numbers(self, warning: RunWarning) -> list[int]:
        """Return the numbers of the compared runs that have `warning`."""
        return [number for number, warnings in self.warnings_by_run_number.items() if warning in warnings]


def compare_runs(project: Project, earlier_run_id: str, later_run_id: str) -> RunComparison:
    """Compare the predictions of two runs on their common patients, against the later run's labels."""
    earlier, later = RunOutputs.load(project, earlier_run_id), RunOutputs.load(project, later_run_id)
    warnings = {outputs.require_run().number: list_run_warnings(outputs) for outputs in (earlier, later)}
    has_no_metrics = {RunWarning.METRICS_WITHDRAWN, RunWarning.PROVISIONAL} & set().union(*warnings.values())
    if has_no_metrics or earlier.classes != later.classes:
        return RunComparison(None, earlier, warnings)
    differences = compute_run_differences(later.require_run().snapshot, earlier.predictions, later.predictions)
    return RunComparison(differences, earlier, warnings)
