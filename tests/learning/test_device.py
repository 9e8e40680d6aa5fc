"""Device selection, and the pixel operations that run on a device."""

import threading
import time

import numpy as np
import pytest
import torch
from factories import make_background, make_tissue

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.learning import device
from napari_rankmix.learning.pixel_operations import measure_batch, normalize_stain_batch
from napari_rankmix.pipeline import parallel
from napari_rankmix.slides.quality import measure_tile
from napari_rankmix.slides.stain import fit_stain_normalizer

NO_KERNEL_MESSAGE = "CUDA error: no kernel image is available for execution on the device"


def clear_device_caches():
    device._list_accelerators.cache_clear()
    device._probe_device.cache_clear()


@pytest.fixture
def install_gpus(monkeypatch):
    """Return a function that simulates one GPU for each argument: an error message, or None if it works."""
    monkeypatch.delenv("RANKMIX_DEVICE", raising=False)
    real_ones = torch.ones

    def install(*error_messages):
        def create_ones(size, device):
            if message := error_messages[torch.device(device).index]:
                raise RuntimeError(f"{message}\nCompile with TORCH_USE_CUDA_DSA")
            return real_ones(size)

        accelerator = torch.device("cuda") if error_messages else None
        monkeypatch.setattr(torch, "ones", create_ones)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: accelerator)
        for module in (torch.accelerator, torch.cuda):
            monkeypatch.setattr(module, "device_count", lambda: len(error_messages))

    clear_device_caches()
    yield install
    clear_device_caches()


def test_every_working_gpu_is_used(install_gpus):
    install_gpus(NO_KERNEL_MESSAGE, None, None)
    assert list(map(str, device.iterate_devices())) == ["cuda:1", "cuda:2"]
    assert device.get_device_advice() is None


def test_outdated_gpu_falls_back_to_the_cpu_with_advice(install_gpus):
    install_gpus(NO_KERNEL_MESSAGE)
    assert device.select_device().type == "cpu"
    assert f"({NO_KERNEL_MESSAGE}). Update the driver, or install" in device.get_device_advice()


@pytest.mark.parametrize("driver_tool", ["nvidia-smi.exe", None])
def test_cpu_only_torch_gives_advice_only_with_an_nvidia_driver(install_gpus, monkeypatch, driver_tool):
    install_gpus()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(device.shutil, "which", lambda _: driver_tool)
    assert ("install a CUDA build" in (device.get_device_advice() or "")) == bool(driver_tool)


def test_device_variable_selects_a_list_of_devices(install_gpus, monkeypatch):
    install_gpus(None, None, None)
    monkeypatch.setenv("RANKMIX_DEVICE", "cuda:2, cuda:0")
    assert list(map(str, device.iterate_devices())) == ["cuda:2", "cuda:0"]


def test_invalid_device_variable_is_named(monkeypatch):
    monkeypatch.setenv("RANKMIX_DEVICE", "gpu")
    with pytest.raises(RankmixError, match="Invalid RANKMIX_DEVICE='gpu'"):
        device.select_device()


def test_tasks_that_use_a_gpu_share_one_thread(install_gpus, monkeypatch):
    install_gpus(None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    thread_ids = set()

    def record_thread(*_):
        thread_ids.add(threading.get_ident())
        time.sleep(0.05)

    parallel.run_in_threads(range(4), record_thread, "", lambda *_: None, uses_device=True)
    assert len(thread_ids) == 1


@pytest.mark.parametrize("side", [32, 75, 224])
def test_batch_measures_equal_the_single_tile_measures(side):
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    pixels = np.stack([make_tissue(side, side), make_background(side, side), noise, noise // 8])
    np.testing.assert_allclose(
        measure_batch(torch.from_numpy(pixels)), [measure_tile(tile) for tile in pixels], atol=1e-5
    )


@pytest.mark.parametrize("method", ["macenko", "reinhard"])
def test_batch_stain_normalization_equals_numpy_up_to_rounding(method):
    pixels = make_tissue(96, 96)[None]
    normalizer = fit_stain_normalizer(method, pixels)
    difference = normalize_stain_batch(torch.from_numpy(pixels), normalizer).numpy().astype(int) - normalizer(pixels)
    assert normalizer.method == method and np.abs(difference).max() <= 1 and np.abs(difference).mean() < 0.01
