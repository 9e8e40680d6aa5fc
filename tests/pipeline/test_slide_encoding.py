"""The pipeline from slides to features. CPU devices substitute for GPUs; the decoder processes are real."""

import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
import tifffile
import torch
from factories import make_tissue, wait_until, write_svs

from napari_rankmix.domain.cohort import TEST_FOLD, Slide
from napari_rankmix.domain.errors import Cancelled, RankmixError
from napari_rankmix.learning.encoder import Encoder
from napari_rankmix.pipeline.extraction import backends, slide_encoding
from napari_rankmix.pipeline.extraction.decoder_process import DecoderProcess
from napari_rankmix.pipeline.extraction.decoding import Decoder
from napari_rankmix.pipeline.extraction.encoders import find_checkpoint
from napari_rankmix.pipeline.extraction.slide_encoding import EncodedSlide, SlideFailure, encode_slides
from napari_rankmix.pipeline.extraction.tile_source import SlideRequest

CPU = torch.device("cpu")
TILE_COUNTS = [60, 6, 24]


class ThreadDecoder(Decoder):
    """Replaces `DecoderProcess` where the process is not under test, since each takes a second to start."""

    def decode_batch(self, task, buffer):
        rows, pixels = super().decode_batch(task)
        buffer[: len(rows)] = pixels
        return rows

    def kill(self):
        pass

    close = kill


def create_request(path, width=192, height=128, seed=0):
    write_svs(path, make_tissue(width, height, seed))
    return SlideRequest(path, Slide("", "", TEST_FOLD, tissue="all"))


def encode_all(*arguments):
    with closing(encode_slides(*arguments)) as results:
        return list(results)


def list_decoder_processes():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if DecoderProcess.__module__ in child.cmdline()]


def list_pipeline_threads():
    prefixes = ("rankmix-device", "rankmix-decoder", "rankmix-worker")
    return [thread for thread in threading.enumerate() if thread.name.startswith(prefixes)]


def assert_same_slides(actual_slides, expected_slides):
    for actual, expected in zip(actual_slides, expected_slides, strict=True):
        assert np.array_equal(actual.quality.tiles.xy, expected.quality.tiles.xy)
        np.testing.assert_allclose(actual.quality.measures, expected.quality.measures, atol=1e-5)
        np.testing.assert_allclose(actual.features, expected.features, rtol=0.01, atol=2e-3)
        np.testing.assert_allclose(actual.augmented_pairs, expected.augmented_pairs, rtol=0.01, atol=2e-3)


@pytest.fixture(autouse=True)
def _use_cpu_in_float32(monkeypatch):
    monkeypatch.setenv("RANKMIX_DEVICE", "cpu")
    monkeypatch.setattr("napari_rankmix.learning.encoder.select_inference_dtype", lambda _: torch.float32)


@pytest.fixture(scope="module")
def recipe(encoder):
    return find_checkpoint(encoder).build_recipe().with_updates(tile_um=32)


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    directory, sizes = tmp_path_factory.mktemp("slides"), [(640, 384), (192, 128), (384, 256)]
    return [create_request(directory / f"{seed}.svs", *size, seed) for seed, size in enumerate(sizes)]


@pytest.fixture
def use_devices(monkeypatch):
    """Return a function that switches to the device backend, with batches of 9 tiles."""

    def select_device_backend(device_count=1, decoder_type=ThreadDecoder):
        monkeypatch.setattr(backends, "BATCH_SIDE_PX", 3 * 64)
        monkeypatch.setattr(backends, "DecoderProcess", decoder_type)
        open_backend = partial(backends.open_device_backend, devices=[CPU] * device_count, decoder_count=2)
        monkeypatch.setattr(slide_encoding, "open_backend", open_backend)

    return select_device_backend


@pytest.fixture(params=["cpu", "device"])
def each_backend(request, use_devices):
    if request.param == "device":
        use_devices()


@pytest.fixture
def install_encoder_hook(monkeypatch):
    """Return a function that installs `hook(encoder, pixels)` before every batch that an encoder runs."""

    def install_hook(hook):
        original = Encoder.encode_tensor

        def encode_tensor(self, pixels):
            if pixels.any():  # The warm-up batch is all zeros.
                hook(self, pixels)
            return original(self, pixels)

        monkeypatch.setattr(Encoder, "encode_tensor", encode_tensor)

    return install_hook


def test_decoder_processes_give_the_cpu_backends_results(requests, recipe, use_devices):
    recipe = recipe.with_updates(stain="macenko")
    expected = encode_all(requests, recipe)
    use_devices(decoder_type=DecoderProcess)
    assert_same_slides(encode_all(requests, recipe), expected)
    assert not list_decoder_processes()


def test_results_keep_their_order_when_batches_finish_out_of_order(requests, recipe, use_devices):
    class SlowFirstDecoder(ThreadDecoder):
        def decode_batch(self, task, buffer):
            time.sleep(0.2 if task.request == requests[0] and 0 in task.rows else 0)
            return super().decode_batch(task, buffer)

    expected = encode_all(requests, recipe)
    use_devices(decoder_type=SlowFirstDecoder)
    results = encode_all(requests, recipe)
    assert [len(result.features) for result in results] == TILE_COUNTS
    assert_same_slides(results, expected)


def test_each_device_is_used_by_exactly_one_thread(requests, recipe, use_devices, install_encoder_hook):
    expected, calls, both_started = encode_all(requests, recipe), set(), threading.Barrier(2, timeout=60)

    def record_call(encoder, _):
        if (call := (id(encoder), threading.get_ident())) not in calls:
            calls.add(call)
            both_started.wait()

    use_devices(device_count=2)
    install_encoder_hook(record_call)
    assert_same_slides(encode_all(requests, recipe), expected)
    assert len(calls) == len({encoder for encoder, _ in calls}) == len({thread for _, thread in calls}) == 2


@pytest.mark.usefixtures("each_backend")
def test_next_slide_is_decoded_before_the_previous_one_finishes(requests, recipe, monkeypatch):
    next_started, original = threading.Event(), Decoder.decode_batch
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)

    def decode_batch(self, task):
        if task.request == requests[1]:
            next_started.set()
        elif 0 in task.rows:
            assert next_started.wait(60)
        return original(self, task)

    monkeypatch.setattr(Decoder, "decode_batch", decode_batch)
    assert len(encode_all(requests[:2], recipe)) == 2


def test_decoders_stop_when_the_queue_is_full(requests, recipe, use_devices, install_encoder_hook, monkeypatch):
    decoded_tasks, counts_while_blocked = [], []

    class CountingDecoder(ThreadDecoder):
        def decode_batch(self, task, buffer):
            decoded_tasks.append(task)
            return super().decode_batch(task, buffer)

    def block_first_batch(*_):
        if not counts_while_blocked:
            wait_until(lambda: len(decoded_tasks) >= 4)
            time.sleep(0.5)
            counts_while_blocked.append(len(decoded_tasks))

    use_devices(decoder_type=CountingDecoder)
    monkeypatch.setattr(backends, "QUEUED_BATCHES_PER_DEVICE", 1)
    install_encoder_hook(block_first_batch)
    encode_all(requests, recipe)
    assert counts_while_blocked == [4]  # One on the device, one in the queue, and one held by each decoder.


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")])
def test_batch_is_halved_after_out_of_memory(requests, recipe, use_devices, install_encoder_hook, error):
    expected, rejected_sizes = encode_all(requests, recipe), []

    def reject_large_batch(_, pixels):
        if len(pixels) > 3:
            rejected_sizes.append(len(pixels))
            raise error

    use_devices()
    install_encoder_hook(reject_large_batch)
    assert_same_slides(encode_all(requests, recipe), expected)
    assert rejected_sizes == [16, 8, 4]


@pytest.mark.parametrize(
    ("error", "expected_type", "message"),
    [
        (torch.OutOfMemoryError("CUDA"), RankmixError, "too small for encoder=.*RANKMIX_DEVICE=cpu"),
        (RuntimeError("illegal memory access"), RuntimeError, "illegal memory access"),
    ],
)
def test_device_failure_is_raised_and_stops_all_threads(
    requests, recipe, use_devices, install_encoder_hook, error, expected_type, message
):
    def raise_error(*_):
        raise error

    use_devices()
    install_encoder_hook(raise_error)
    with pytest.raises(expected_type, match=message):
        encode_all(requests, recipe)
    assert not list_pipeline_threads()


@pytest.mark.parametrize("has_device", [False, True])
def test_cancellation_leaves_no_thread_or_process(requests, recipe, use_devices, has_device):
    def cancel_after_start(_, fraction):
        if fraction > 0:
            raise Cancelled

    if has_device:
        use_devices(decoder_type=DecoderProcess)
    with pytest.raises(Cancelled):
        encode_all(requests * 5, recipe, cancel_after_start)
    assert not list_pipeline_threads() and not list_decoder_processes()


@pytest.mark.parametrize("has_device", [False, True])
def test_unreadable_and_corrupt_slides_do_not_abort_encoding(requests, recipe, use_devices, tmp_path, has_device):
    unreadable, corrupt = (
        create_request(tmp_path / "unreadable.svs"),
        create_request(tmp_path / "corrupt.svs", 768, 256),
    )
    unreadable.path.write_bytes(b"no slide")
    with tifffile.TiffFile(corrupt.path) as tiff, corrupt.path.open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[0])
        file.write(bytes(700))
    if has_device:
        use_devices(decoder_type=DecoderProcess)
    failure, partial_slide, intact = encode_all([unreadable, corrupt, requests[1]], recipe)
    assert failure.message.startswith("unreadable.svs cannot be read")
    assert partial_slide.skipped_count == 48 - len(partial_slide.features) > 0
    assert partial_slide.quality.tiles.xy[0].any() and len(intact.features) == 6


def test_decoder_crash_fails_only_its_slide(requests, recipe, use_devices):
    class CrashingDecoder(DecoderProcess):
        def decode_batch(self, task, buffer):
            if task.request == requests[1]:
                self._child.kill()
            return super().decode_batch(task, buffer)

    use_devices(decoder_type=CrashingDecoder)
    results = encode_all(requests, recipe)
    assert [type(result) for result in results] == [EncodedSlide, SlideFailure, EncodedSlide]
    assert "decoder process ended" in results[1].message and "1.svs" in results[1].message


def test_decoder_of_an_unguarded_script_exits_when_the_script_is_killed(requests, tmp_path):
    (tmp_path / "script.py").write_text(
        f"""
import os, pathlib
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.pipeline.extraction.decoder_process import DecoderProcess, SlideRequest
decoder = DecoderProcess(FeatureRecipe(tile_um=32))
layout = decoder.compute_layout(SlideRequest(pathlib.Path({str(requests[1].path)!r}), Slide("", "", 0)))
print(len(layout.tiles), flush=True)
os._exit(0)
"""
    )
    # The decoder inherits stderr, so `run` returns only after it has exited too.
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert (result.stdout.split(), result.stderr) == (["6"], "")


@pytest.mark.usefixtures("each_backend")
def test_progress_never_decreases(requests, recipe):
    fractions = []
    encode_all(requests, recipe, lambda _, fraction: fractions.append(fraction))
    assert fractions == sorted(fractions) and min(filter(None, fractions)) < 1 / 3 and fractions[-1] <= 1
