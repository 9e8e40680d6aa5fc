"""Thread pool execution of work units, with aggregated progress and cancellation."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial

from napari_rankmix.domain.errors import Cancelled
from napari_rankmix.domain.progress import Progress
from napari_rankmix.learning.device import create_worker_pool, select_device

MAX_WORKERS = 8
POLL_SECONDS = 0.2


def run_in_threads[Unit](
    units: Sequence[Unit],
    work: Callable[[Unit, Callable[[float], None]], None],
    activity: str,
    progress: Progress,
    threads_per_core: int = 1,
    *,
    uses_device: bool = False,
) -> None:
    """Call `work(unit, report_progress)` for each of `units` in a thread pool, and raise the first error.

    `report_progress(fraction)` raises `Cancelled` after another unit or `progress` has raised. Each unit runs on one
    thread, so results do not depend on the core count. Set `uses_device` if `work` computes on `select_device()`: on a
    GPU the units then run sequentially.
    """
    fractions, stop_event = [0.0] * len(units), threading.Event()

    def report_progress(index: int, fraction: float) -> None:
        fractions[index] = fraction
        if stop_event.is_set():
            raise Cancelled

    def run_unit(index: int) -> None:
        work(units[index], partial(report_progress, index))
        fractions[index] = 1

    max_workers = 1 if uses_device and select_device().type != "cpu" else MAX_WORKERS
    with create_worker_pool(max_workers, threads_per_core) as pool:
        try:
            pending_futures = {pool.submit(run_unit, index) for index in range(len(units))}
            while pending_futures:
                progress(activity, sum(fractions) / len(units))
                done_futures, pending_futures = wait(pending_futures, POLL_SECONDS, FIRST_EXCEPTION)
                for future in done_futures:
                    future.result()
        finally:
            stop_event.set()
