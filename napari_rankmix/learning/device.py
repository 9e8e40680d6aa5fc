"""Selection of the torch device and the inference dtype, and the CPU worker pool."""

import os
import shutil
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import torch

from napari_rankmix.domain.errors import RankmixError

DEVICE_VARIABLE = "RANKMIX_DEVICE"
INSTALL_URL = "https://pytorch.org/get-started/locally/"


def select_device() -> torch.device:
    """Return the first device of `iterate_devices`, without initialising the others."""
    return next(iterate_devices())


def iterate_devices() -> Iterator[torch.device]:
    """Yield every accelerator on which torch can run a kernel, or the CPU if there is none.

    `RANKMIX_DEVICE`, a comma-separated list of device names, overrides the choice. An unusable entry raises
    `RankmixError`.
    """
    if setting := os.environ.get(DEVICE_VARIABLE, "").strip():
        for name in dict.fromkeys(name.strip().lower() for name in setting.split(",")):
            if error_message := _probe_device(name):
                raise RankmixError(
                    f"Invalid {DEVICE_VARIABLE}={setting!r}: cannot use {name!r} ({error_message}). "
                    "Unset it, or name devices such as cpu or cuda:0,cuda:1."
                )
            yield torch.device(name)
        return
    has_accelerator = False
    for name in _list_accelerators():
        if _probe_device(name) is None:
            has_accelerator = True
            yield torch.device(name)
    if not has_accelerator:
        yield torch.device("cpu")


def get_device_advice() -> str | None:
    """Return one line with the cause and the remedy if this machine has a GPU that torch cannot use."""
    if os.environ.get(DEVICE_VARIABLE) or select_device().type != "cpu":
        return None
    prefix = f"The processor was used, because torch {torch.__version__}"
    # `device_count` asks the driver's management library, so it also counts GPUs whose driver is too old for torch.
    if torch.cuda.device_count():
        return (
            f"{prefix} cannot run on this GPU ({_probe_device('cuda:0')}). "
            f"Update the driver, or install a torch build for an older CUDA version: {INSTALL_URL}"
        )
    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        return f"{prefix} was built without CUDA. To use the NVIDIA GPU, install a CUDA build: {INSTALL_URL}"
    return None


@cache
def _list_accelerators() -> list[str]:
    with warnings.catch_warnings(action="ignore"):  # `get_device_advice` reports an outdated driver in one line.
        accelerator = torch.accelerator.current_accelerator(check_available=True)
    return [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())] if accelerator else []


@cache
def _probe_device(name: str) -> str | None:
    """Run one kernel on the device. Return None on success, or the first sentence of the error.

    torch reports a GPU as available even if the build has no kernels for its architecture.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # The last two: a backend that was not compiled in.
        return str(error).strip().partition("\n")[0].partition(". ")[0][:160] or type(error).__name__
    return None


def select_inference_dtype(device: torch.device) -> torch.dtype:
    """Return the narrowest float type that `device` multiplies natively; emulated bfloat16 is slower than float32."""
    if device.type != "cpu":
        return torch.float16
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else torch.float32


@contextmanager
def create_worker_pool(max_workers: int = 32, threads_per_core: int = 1) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of `threads_per_core` threads for each core, at most `max_workers` in total.

    Each worker runs torch single-threaded, because small matrix products scale better across tasks than within one. On
    exit, pending futures are cancelled and torch's thread count is restored.
    """
    core_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(
        min(core_count * threads_per_core, max_workers), "rankmix-worker", torch.set_num_threads, (1,)
    )
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(core_count)
