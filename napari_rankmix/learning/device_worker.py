"""The worker that encodes decoded batches on one device, from one thread."""

import re
from concurrent.futures import Future
from queue import Empty, Queue
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.quality import MEASURES
from napari_rankmix.learning.encoder import Encoder
from napari_rankmix.learning.pixel_operations import measure_batch, normalize_stain_batch
from napari_rankmix.slides.stain import StainNormalizer

OUT_OF_MEMORY_PATTERN = re.compile("out of memory|_ALLOC_FAILED")
ROW_MULTIPLE = 16
"""Batches are padded to a multiple of this, since cuDNN plans each new shape anew."""


class EncodedBatch(NamedTuple):
    """The result for the undamaged tiles of a batch."""

    rows: np.ndarray
    """(n,): indices into the slide's tiles."""
    measures: np.ndarray
    """(n, measures) float32."""
    features: np.ndarray
    """(n, d) float32."""


class DecodedBatch(NamedTuple):
    """An entry of the queue between the decoders and the devices."""

    rows: np.ndarray
    pixels: Tensor
    """(n, side, side, RGB) bytes with n > 0, in pinned memory if the devices use it."""
    stain_normalizer: StainNormalizer
    future: Future[EncodedBatch]


class _LaunchedBatch(NamedTuple):
    batch: DecodedBatch
    output: Tensor
    """(n, measures + d) on the host; valid once `event` has completed."""
    event: torch.cuda.Event | None


class DeviceWorker:
    """Compute the quality measures and features of decoded batches on `encoder.device`, with stain normalisation."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._is_cuda = encoder.device.type == "cuda"
        self._max_row_count: int | None = None

    def consume_queue(self, queue: Queue[DecodedBatch]) -> NoReturn:
        """Resolve each batch's future, until `queue.get` raises `ShutDown` or the device raises an error.

        The next batch is launched before the previous one is awaited, so the device does not wait for the host.
        """
        previous: _LaunchedBatch | None = None
        while True:
            try:
                launched = self._launch_batch(queue.get(block=previous is None))
            except Empty:
                launched = None
            if previous is not None:
                _resolve_batch(previous)
            previous = launched

    def _launch_batch(self, batch: DecodedBatch) -> _LaunchedBatch:
        while True:
            padded_count = _round_up_row_count(len(batch.pixels))
            row_count = min(padded_count, self._max_row_count or padded_count)
            try:
                chunk_outputs = [
                    self._compute_output(chunk, batch.stain_normalizer) for chunk in batch.pixels.split(row_count)
                ]
                output = torch.cat(chunk_outputs).to("cpu", non_blocking=self._is_cuda)
                break
            except RuntimeError as error:
                # MPS and the CUDA libraries raise a plain `RuntimeError`.
                if not isinstance(error, torch.OutOfMemoryError) and not OUT_OF_MEMORY_PATTERN.search(str(error)):
                    raise
                if row_count == 1:
                    raise create_memory_error(self._encoder.recipe.encoder, self._encoder.device) from error
                self._max_row_count = row_count // 2
        event = torch.cuda.current_stream(self._encoder.device).record_event() if self._is_cuda else None
        return _LaunchedBatch(batch, output, event)

    @torch.inference_mode()
    def _compute_output(self, host_pixels: Tensor, stain_normalizer: StainNormalizer) -> Tensor:
        row_count = len(host_pixels)
        padded_count = _round_up_row_count(row_count)
        shape = min(padded_count, self._max_row_count or padded_count), *host_pixels.shape[1:]
        pixels = torch.zeros(shape, dtype=torch.uint8, device=self._encoder.device)
        pixels[:row_count].copy_(host_pixels, non_blocking=self._is_cuda)
        features = self._encoder.encode_tensor(normalize_stain_batch(pixels, stain_normalizer))
        return torch.cat([measure_batch(pixels), features], dim=1)[:row_count]


def create_memory_error(encoder_name: str, device: torch.device) -> RankmixError:
    """Return the error for a device that cannot hold the encoder and one tile."""
    return RankmixError(
        f"The free memory of device {device} is too small for encoder={encoder_name!r}. "
        "Close other programs that use the GPU, choose a smaller encoder, or set RANKMIX_DEVICE=cpu."
    )


def _round_up_row_count(row_count: int) -> int:
    return row_count + -row_count % ROW_MULTIPLE


def _resolve_batch(launched: _LaunchedBatch) -> None:
    if launched.event is not None:
        launched.event.synchronize()
    output = launched.output.numpy().copy()  # Returns the pinned block to torch's allocator.
    measures, features = np.split(output, [len(MEASURES)], axis=1)
    launched.batch.future.set_result(EncodedBatch(launched.batch.rows, measures, features))
