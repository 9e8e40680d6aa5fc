"""Execution backends for `encode_slides`: a CPU thread pool, or devices fed by decoder processes."""

import copy
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from queue import Queue, SimpleQueue
from typing import Any, Protocol

import numpy as np
import torch

from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.progress import Progress
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.learning.device import create_worker_pool, iterate_devices
from napari_rankmix.learning.device_worker import DecodedBatch, DeviceWorker, EncodedBatch, create_memory_error
from napari_rankmix.learning.encoder import Encoder
from napari_rankmix.pipeline.extraction.decoder_process import DecoderProcess
from napari_rankmix.pipeline.extraction.decoding import BatchTask, Decoder
from napari_rankmix.pipeline.extraction.encoders import load_model
from napari_rankmix.pipeline.extraction.tile_source import SlideLayout, SlideRequest
from napari_rankmix.slides.quality import measure_tile

BATCH_SIDE_PX = 1792
"""A device's batch is a square of tiles with about this side: 64 tiles of 224 px, or 9.6 MB."""
MAX_CPU_WORKERS = 32
MAX_DECODERS_PER_DEVICE = 16
QUEUED_BATCHES_PER_DEVICE = 8


class Backend(Protocol):
    """Runs submitted work in the background, starting it in the order of submission."""

    worker_count: int

    def split_tiles(self, tiles: Tiles) -> list[np.ndarray]:
        """Partition the rows of `tiles` into batches, in the order in which to submit them."""

    def submit_layout(self, request: SlideRequest, progress: Progress) -> Future[SlideLayout]:
        """Start `Decoder.compute_layout`. `progress` may be called from another thread, or never."""

    def submit_batch(self, task: BatchTask) -> Future[EncodedBatch]:
        """Start decoding, measuring and encoding. A result without rows has arrays of unspecified width."""

    def raise_if_failed(self) -> None:
        """Raise any error that stopped the backend, after which futures may never complete."""


def open_backend(recipe: FeatureRecipe) -> AbstractContextManager[Backend]:
    """Load the recipe's model on every usable device. Leaving the context cancels unfinished work."""
    devices = [] if recipe.int8_ranges else [device for device in iterate_devices() if device.type != "cpu"]
    if not devices:
        return open_cpu_backend(recipe)
    # One core is reserved for each device's thread.
    decoder_count = min((os.process_cpu_count() or 1) - len(devices), MAX_DECODERS_PER_DEVICE * len(devices))
    return open_device_backend(recipe, devices, max(1, decoder_count))


@contextmanager
def open_cpu_backend(recipe: FeatureRecipe) -> Iterator[Backend]:
    """Run each batch on one core from decoding to features, which keeps its pixels in that core's cache."""
    encoder, core_count = Encoder(load_model(recipe), recipe, device=torch.device("cpu")), torch.get_num_threads()
    with create_worker_pool(MAX_CPU_WORKERS) as pool:
        yield _CpuBackend(encoder, pool, min(core_count, MAX_CPU_WORKERS))


@contextmanager
def open_device_backend(
    recipe: FeatureRecipe, devices: Sequence[torch.device], decoder_count: int
) -> Iterator[Backend]:
    """Start decoder processes that fill one bounded queue, and a thread for each device that empties it."""
    queue: Queue[DecodedBatch] = Queue(QUEUED_BATCHES_PER_DEVICE * len(devices))
    with ExitStack() as stack:
        # The decoders start first, so that they import their modules while the model loads.
        decoders = [stack.enter_context(closing(DecoderProcess(recipe))) for _ in range(decoder_count)]
        model = load_model(recipe)
        models = [model, *(copy.deepcopy(model) for _ in devices[1:])]
        device_pool = stack.enter_context(ThreadPoolExecutor(len(devices), "rankmix-device"))
        decoder_pool = ThreadPoolExecutor(decoder_count, "rankmix-decoder")
        # These run in reverse order: every thread is unblocked before it is joined.
        stack.callback(decoder_pool.shutdown, cancel_futures=True)
        for decoder in decoders:
            stack.callback(decoder.kill)
        stack.callback(queue.shutdown, immediate=True)
        device_loops = [
            device_pool.submit(_run_device, model, recipe, device, queue)
            for model, device in zip(models, devices, strict=True)
        ]
        is_pinned = all(device.type == "cuda" for device in devices)
        yield _DeviceBackend(recipe, decoders, decoder_pool, queue, device_loops, devices[0] if is_pinned else None)


def _run_device(model: Any, recipe: FeatureRecipe, device: torch.device, queue: Queue[DecodedBatch]) -> None:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        try:
            encoder = Encoder(model, recipe, device=device)
        except torch.OutOfMemoryError as error:
            raise create_memory_error(recipe.encoder, device) from error
        DeviceWorker(encoder).consume_queue(queue)


def _create_empty_batch() -> EncodedBatch:
    return EncodedBatch(np.empty(0, np.int64), np.empty((0, 0), np.float32), np.empty((0, 0), np.float32))


class _CpuBackend:
    def __init__(self, encoder: Encoder, pool: ThreadPoolExecutor, worker_count: int) -> None:
        self.worker_count = worker_count
        self._encoder, self._pool, self._decoder = encoder, pool, Decoder(encoder.recipe)

    def split_tiles(self, tiles: Tiles) -> list[np.ndarray]:
        # An even number of equal batches, so that two cores are equally loaded on a single small slide.
        batch_count = 2 * math.ceil(len(tiles) / (2 * self._encoder.batch_size))
        return np.array_split(np.arange(len(tiles)), min(len(tiles), batch_count))

    def submit_layout(self, request: SlideRequest, progress: Progress) -> Future[SlideLayout]:
        return self._pool.submit(self._decoder.compute_layout, request, progress)

    def submit_batch(self, task: BatchTask) -> Future[EncodedBatch]:
        return self._pool.submit(self._encode_batch, task)

    def raise_if_failed(self) -> None:
        """Every error is raised by the future of the work that caused it."""

    def _encode_batch(self, task: BatchTask) -> EncodedBatch:
        rows, pixels = self._decoder.decode_batch(task)
        if not len(rows):
            return _create_empty_batch()
        measures = np.stack([measure_tile(tile) for tile in pixels])
        return EncodedBatch(rows, measures, self._encoder(task.get_pending_normalizer()(pixels)))


class _DeviceBackend:
    def __init__(
        self,
        recipe: FeatureRecipe,
        decoders: Sequence[DecoderProcess],
        pool: ThreadPoolExecutor,
        queue: Queue[DecodedBatch],
        device_loops: Sequence[Future[None]],
        pinning_device: torch.device | None,
    ) -> None:
        self.worker_count = len(decoders)
        self._pool, self._queue, self._device_loops, self._pinning_device = pool, queue, device_loops, pinning_device
        self._band_row_count = max(1, min(16, BATCH_SIDE_PX // recipe.tile_px))
        self._batch_shape = self._band_row_count**2, recipe.tile_px, recipe.tile_px, 3
        self._idle_decoders: SimpleQueue[DecoderProcess] = SimpleQueue()
        for decoder in decoders:
            self._idle_decoders.put(decoder)

    def split_tiles(self, tiles: Tiles) -> list[np.ndarray]:
        # Column by column within bands of rows: decoders share no cache, so a batch should have a short border.
        x, y = tiles.xy.T
        order = np.lexsort((y, x, y // (tiles.size * self._band_row_count)))
        return np.split(order, range(self._batch_shape[0], len(order), self._batch_shape[0]))

    def submit_layout(self, request: SlideRequest, progress: Progress) -> Future[SlideLayout]:
        return self._pool.submit(self._compute_layout, request)

    def submit_batch(self, task: BatchTask) -> Future[EncodedBatch]:
        future: Future[EncodedBatch] = Future()
        self._pool.submit(self._decode_batch, task, future)
        return future

    def raise_if_failed(self) -> None:
        for loop in self._device_loops:
            if loop.done():
                loop.result()

    @contextmanager
    def _acquire_decoder(self) -> Iterator[DecoderProcess]:
        decoder = self._idle_decoders.get()
        try:
            yield decoder
        finally:
            self._idle_decoders.put(decoder)

    def _compute_layout(self, request: SlideRequest) -> SlideLayout:
        with self._acquire_decoder() as decoder:
            return decoder.compute_layout(request)

    def _decode_batch(self, task: BatchTask, future: Future[EncodedBatch]) -> None:
        try:
            # torch reuses pinned blocks once their copies have completed. Pinning initialises the current device.
            with torch.cuda.device(self._pinning_device or -1):
                buffer = torch.empty(self._batch_shape, dtype=torch.uint8, pin_memory=bool(self._pinning_device))
            with self._acquire_decoder() as decoder:
                rows = decoder.decode_batch(task, buffer.numpy())
            if len(rows):
                self._queue.put(DecodedBatch(rows, buffer[: len(rows)], task.get_pending_normalizer(), future))
            else:
                future.set_result(_create_empty_batch())
        except Exception as error:
            future.set_exception(error)
