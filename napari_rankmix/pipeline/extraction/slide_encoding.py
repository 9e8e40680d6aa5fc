"""The slide-to-features pipeline shared by `embed` and `predict`.

The caller's thread only schedules: it keeps a backend supplied with layout and batch tasks across slides, and
assembles the results. So progress reports, and the cancellation that they may raise, stay on that thread.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from napari_rankmix.domain.errors import Cancelled, SlideError, format_error
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.progress import Progress, ignore_progress, scale_progress
from napari_rankmix.domain.quality import MEASURES, SlideQuality
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.learning.device_worker import EncodedBatch
from napari_rankmix.pipeline.extraction.backends import Backend, open_backend
from napari_rankmix.pipeline.extraction.decoding import BatchTask
from napari_rankmix.pipeline.extraction.tile_source import SlideLayout, SlideRequest

AUGMENTED_PAIR_COUNT = 4
PENDING_TASKS_PER_WORKER = 8
"""Enough to keep the workers busy while the caller stores a slide. A task holds no pixels until it starts."""
MAX_PREFETCHED_LAYOUTS = 8
POLL_SECONDS = 0.2


@dataclass(frozen=True, eq=False)
class EncodedSlide:
    """The intact tiles of a slide, sorted by (y, x)."""

    quality: SlideQuality
    features: np.ndarray
    """(m, d) float16, in the order of `quality.tiles`."""
    augmented_pairs: np.ndarray
    """(2, n, d) float16: a few tiles as scanned, and blurred and faded."""
    skipped_count: int
    """The number of corrupt tiles that were skipped."""


@dataclass(frozen=True)
class SlideFailure:
    """A slide that could not be encoded."""

    message: str


def encode_slides(
    requests: Sequence[SlideRequest], recipe: FeatureRecipe, progress: Progress = ignore_progress
) -> Generator[EncodedSlide | SlideFailure]:
    """Yield one result for each of `requests`, in order. Use it in `contextlib.closing`, which stops the workers.

    An unreadable slide gives a `SlideFailure`. Any other error is raised, such as a model that does not load, or
    `Cancelled` from `progress`, which reports on all the requests together.
    """
    if not requests:
        return
    progress("Loading the encoder", 0)
    with open_backend(recipe) as backend:
        scheduler = _Scheduler(backend, requests)
        try:
            for index in range(len(requests)):
                yield scheduler.wait_for_next(scale_progress(progress, index, len(requests)))
        finally:
            scheduler.stop()


class _SlideState:
    """Assembles one slide from results that arrive in any order."""

    def __init__(self, request: SlideRequest) -> None:
        self.request = request
        self.activity = f"Embedding {request.path.name}"
        self.result: EncodedSlide | SlideFailure | None = None
        self.unsubmitted_rows: deque[np.ndarray] = deque()
        self._batch_count = self._finished_count = 0
        self._features = np.empty((0, 0), np.float16)

    def get_fraction(self) -> float:
        return self._finished_count / max(1, self._batch_count)

    def is_started(self) -> bool:
        return self.result is not None or len(self.unsubmitted_rows) < self._batch_count

    def set_layout(self, layout: SlideLayout, batches: list[np.ndarray]) -> None:
        self.activity = f"Embedding {self.request.path.name}"
        self._layout, self._batch_count = layout, len(batches)
        self.unsubmitted_rows.extend(batches)
        self._is_intact = np.zeros(len(layout.tiles), bool)
        self._measures = np.empty((len(layout.tiles), len(MEASURES)), np.float32)

    def pop_task(self) -> BatchTask:
        return self._create_task(self._layout.tiles, self.unsubmitted_rows.popleft())

    def add_batch(self, batch: EncodedBatch) -> BatchTask | None:
        """Store a batch. After the last one, return the augmentation task for a sample of the intact tiles."""
        if len(batch.rows):
            if not np.abs(batch.features).max() <= np.finfo(np.float16).max:
                name = self.request.path.name
                raise SlideError(f"The encoder's features for {name} are not finite. Choose another encoder.")
            if not self._features.size:
                self._features = np.empty((len(self._is_intact), batch.features.shape[1]), np.float16)
            self._is_intact[batch.rows] = True
            self._measures[batch.rows], self._features[batch.rows] = batch.measures, batch.features
        self._finished_count += 1
        if self._finished_count < self._batch_count:
            return None
        rows = np.flatnonzero(self._is_intact)
        self._quality = self._layout.create_quality(rows, self._measures[rows])
        if len(rows) < len(self._features):
            self._features = self._features[rows]
        tiles = self._quality.tiles
        return self._create_task(tiles, select_evenly_spaced(len(tiles), AUGMENTED_PAIR_COUNT))._replace(
            augmentation_seed=int(tiles.xy.sum())
        )

    def add_augmented_batch(self, batch: EncodedBatch) -> None:
        original_features = self._features[batch.rows]
        augmented_pairs = np.stack(
            [original_features, batch.features.astype(np.float16).reshape(original_features.shape)]
        )
        self.result = EncodedSlide(
            self._quality, self._features, augmented_pairs, len(self._is_intact) - len(self._features)
        )

    def _create_task(self, tiles: Tiles, rows: np.ndarray) -> BatchTask:
        return BatchTask(self.request, rows, Tiles(tiles.xy[rows], tiles.size), self._layout.normalize_stain)


class _Scheduler:
    """Submits layout and batch tasks to a backend, and routes each result to its `_SlideState`."""

    def __init__(self, backend: Backend, requests: Sequence[SlideRequest]) -> None:
        self._backend, self._requests = backend, deque(requests)
        self._slides: deque[_SlideState] = deque()
        self._completed: SimpleQueue[tuple[_SlideState, Callable[[Any], None], Future[Any]]] = SimpleQueue()
        self._pending_count = 0
        self._stop_event = threading.Event()

    def wait_for_next(self, progress: Progress) -> EncodedSlide | SlideFailure:
        """Run until the earliest unreturned slide has its result."""
        self._submit_work()
        slide = self._slides[0]
        while slide.result is None:
            progress(slide.activity, slide.get_fraction())
            self._handle_completion()
            self._submit_work()
        self._slides.popleft()
        return slide.result

    def stop(self) -> None:
        """Interrupt layout tasks that are building levels."""
        self._stop_event.set()

    def _submit_work(self) -> None:
        worker_count = self._backend.worker_count
        # Batches go strictly in slide order, so that later slides' features cannot accumulate behind a slow layout.
        for slide in self._slides:
            while slide.unsubmitted_rows and self._pending_count < PENDING_TASKS_PER_WORKER * worker_count:
                self._track_future(slide, self._backend.submit_batch(slide.pop_task()), partial(self._on_batch, slide))
            if not slide.is_started():
                break
        unstarted_count = sum(not slide.is_started() for slide in self._slides)
        layout_count = min(MAX_PREFETCHED_LAYOUTS, max(2, worker_count // 2)) - unstarted_count
        for _ in range(min(layout_count, len(self._requests), 4 * worker_count - len(self._slides))):
            slide = _SlideState(self._requests.popleft())
            self._slides.append(slide)
            future = self._backend.submit_layout(slide.request, partial(self._on_layout_progress, slide))
            self._track_future(slide, future, partial(self._on_layout, slide))

    def _track_future[T](self, slide: _SlideState, future: Future[T], handler: Callable[[T], None]) -> None:
        self._pending_count += 1
        future.add_done_callback(lambda _: self._completed.put((slide, handler, future)))

    def _handle_completion(self) -> None:
        self._backend.raise_if_failed()
        try:
            slide, handler, future = self._completed.get(timeout=POLL_SECONDS)
        except Empty:
            return
        self._pending_count -= 1
        if slide.result is None:
            try:
                handler(future.result())
            except (SlideError, OSError) as error:
                slide.result = SlideFailure(format_error(error))
                slide.unsubmitted_rows.clear()

    def _on_layout_progress(self, slide: _SlideState, activity: str, fraction: float) -> None:
        if self._stop_event.is_set():
            raise Cancelled
        slide.activity = activity

    def _on_layout(self, slide: _SlideState, layout: SlideLayout) -> None:
        slide.set_layout(layout, self._backend.split_tiles(layout.tiles))

    def _on_batch(self, slide: _SlideState, batch: EncodedBatch) -> None:
        if augmentation_task := slide.add_batch(batch):
            self._track_future(slide, self._backend.submit_batch(augmentation_task), slide.add_augmented_batch)
