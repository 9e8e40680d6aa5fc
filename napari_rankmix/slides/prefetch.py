"""Background decoding of the chunks that the viewer is likely to request next."""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from napari_rankmix.domain.geometry import Rect
from napari_rankmix.slides.pyramid import CACHE_BYTES, Pyramid

MAX_PREFETCH_BYTES = CACHE_BYTES // 4


class PrefetchRequest(NamedTuple):
    """One chunk to decode."""

    pyramid: Pyramid
    level: int
    cell: tuple[int, int]
    """(column, row) in the level's chunk grid."""


class Prefetcher:
    """Decodes requested chunks on one thread, which exits when the queues are empty.

    Each call replaces the pending requests of its kind. `prefetch_view` has priority over `prefetch_around`.
    """

    def __init__(self) -> None:
        self._queues: dict[str, deque[PrefetchRequest]] = {"next": deque(), "around": deque()}
        self._lock = threading.Lock()
        self._is_running = False
        self._previous_view = Rect(0, 0, 0, 0)

    def prefetch_around(self, pyramid: Pyramid, level: int, view: Rect) -> None:
        """Queue a margin around `view`, in the direction of motion first, then `view` at the next coarser level.

        `view` is in the pixels of `level`.
        """
        width, height = pyramid.get_chunk_size(level)
        predicted_center = [(view.left + view.right) / 2, (view.top + view.bottom) / 2]
        if view.overlaps(self._previous_view):
            predicted_center[0] += 4 * (view.left - self._previous_view.left)
            predicted_center[1] += 4 * (view.top - self._previous_view.top)
        self._previous_view = view
        margin_x, margin_y = max(width, view.width // 4), max(height, view.height // 4)
        cells = pyramid.list_cells(
            level, Rect(view.left - margin_x, view.top - margin_y, view.right + margin_x, view.bottom + margin_y)
        )

        def compute_distance(cell: tuple[int, int]) -> float:
            x, y = (cell[0] + 0.5) * width, (cell[1] + 0.5) * height
            return abs(x - predicted_center[0]) / view.width + abs(y - predicted_center[1]) / view.height

        cells.sort(key=compute_distance)
        requests = [
            PrefetchRequest(pyramid, level, cell) for cell in cells[: MAX_PREFETCH_BYTES // (3 * width * height)]
        ]
        if level + 1 < pyramid.level_count:
            requests += [
                PrefetchRequest(pyramid, level + 1, cell)
                for cell in pyramid.list_cells(level + 1, Rect(*(edge // 2 for edge in view)))
            ]
        self._replace_queue("around", requests)

    def prefetch_view(self, pyramid: Pyramid, level: int, view: Rect) -> None:
        """Queue the chunks under `view`, which is in the pixels of `level`."""
        self._replace_queue("next", (PrefetchRequest(pyramid, level, cell) for cell in pyramid.list_cells(level, view)))

    def _replace_queue(self, kind: str, requests: Iterable[PrefetchRequest]) -> None:
        uncached_requests = deque(
            request for request in requests if not request.pyramid.is_cached(request.level, *request.cell)
        )
        with self._lock:
            self._queues[kind] = uncached_requests
            if uncached_requests and not self._is_running:
                self._is_running = True
                threading.Thread(target=self._process_queues, name="rankmix-prefetch").start()

    def _process_queues(self) -> None:
        while True:
            with self._lock:
                queue = next(filter(None, self._queues.values()), None)
                if queue is None:
                    self._is_running = False
                    return
                pyramid, level, cell = queue.popleft()
            with suppress(Exception):  # A foreground read of the chunk raises and reports the same error.
                pyramid.read_chunk(level, *cell)


prefetcher = Prefetcher()
