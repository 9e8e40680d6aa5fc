"""Background tasks on named channels, whose results are dispatched on the UI thread."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from psygnal import Signal

from napari_rankmix.domain.errors import format_error

DELAY_SECONDS = 0.1
WRITE_CHANNEL = "write"


class TaskRunner:
    """Runs tasks on one thread per channel.

    A task supersedes the earlier ones on its channel, so that a stale result, such as the previous slide's map, is
    never delivered.
    """

    failed = Signal(str)

    def __init__(self) -> None:
        self.notify: Callable[[], None] = lambda: None
        """Called from any thread when a result is ready for `dispatch_results`."""
        self._executors: dict[str, ThreadPoolExecutor] = {}
        self._generations: Counter[str] = Counter()
        self._results: SimpleQueue[tuple[str, int, Callable[[Any], object], Any]] = SimpleQueue()
        self._pending_counts: Counter[str] = Counter()
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        """Whether no task is queued, running or awaiting dispatch."""
        return self._pending_counts.total() == 0

    def is_channel_idle(self, channel: str) -> bool:
        """Return whether no task of `channel` is queued, running or awaiting dispatch."""
        return self._pending_counts[channel] == 0

    def submit[ResultT](
        self,
        channel: str,
        task: Callable[[], ResultT],
        on_result: Callable[[ResultT], object] = lambda _: None,
        *,
        delayed: bool = False,
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        """Run `task` on the thread of `channel`, then pass its result to `on_result` or its exception to `on_error`.

        Without `on_error`, `failed` is emitted with the message. If `delayed` is true, start after `DELAY_SECONDS`, so
        that it does not contend for the GIL with the current key event.
        """
        if self._is_closed:
            return
        generation = self._generations[channel] if channel == WRITE_CHANNEL else self.invalidate(channel)
        self._pending_counts[channel] += 1

        start_time = time.monotonic() + delayed * DELAY_SECONDS

        def run_task() -> None:
            time.sleep(max(0, start_time - time.monotonic()))
            try:
                self._results.put(
                    (channel, generation, on_result, task() if generation == self._generations[channel] else None)
                )
            except Exception as error:  # The executor would otherwise hide it in an unread future.
                self._results.put((channel, generation, on_error or self._emit_failure, error))
            self.notify()

        self._executors.setdefault(channel, ThreadPoolExecutor(1, f"rankmix-{channel}")).submit(run_task)

    def queue_write[ResultT](
        self,
        task: Callable[[], ResultT],
        on_result: Callable[[ResultT], object],
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        """Run `task` after the earlier writes. A write is never superseded, and closing does not cancel it."""
        self.submit(WRITE_CHANNEL, task, on_result, on_error=on_error)

    def call_on_ui_thread(self, action: Callable[[], object]) -> None:
        """Queue `action` for the UI thread. Callable from any thread."""
        self._results.put(("", 0, lambda _: action(), None))
        self.notify()

    def invalidate(self, channel: str) -> int:
        """Discard the pending results of `channel`, and return its new generation number."""
        self._generations[channel] += 1
        return self._generations[channel]

    def dispatch_results(self) -> None:
        """Call the callbacks of the finished tasks that were not superseded. Call it on the UI thread."""
        while not self._results.empty():
            channel, generation, on_result, result = self._results.get()
            self._pending_counts[channel] -= bool(channel)
            if generation == self._generations[channel] and not self._is_closed:
                on_result(result)

    def close(self) -> None:
        """Cancel the queued tasks except writes, and deliver no more results. Do not wait for the threads."""
        self._is_closed, self.notify = True, lambda: None
        for channel, executor in self._executors.items():
            executor.shutdown(wait=False, cancel_futures=channel != WRITE_CHANNEL)

    def _emit_failure(self, error: Exception) -> None:
        self.failed.emit(format_error(error))
