"""From slide files to stored features on the CPU, beside an earlier release and LazySlide.

Usage: embedding.py SLIDE_OR_DIRECTORY [--release CHECKOUT] [--rounds N] [--avx2] [--only TITLE...]

Every measurement runs in a fresh process, in alternation, and leaves out the time of imports. LazySlide and the release
compute ResNet18 at 224 px: `resnet18` is the comparison with the same features, and `default` has other features.
"""

import argparse
import importlib
import os
import pkgutil
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
EMBED_OPTIONS = {"default": {}, "resnet18": {"encoder": "resnet18"}, "release": {}, "default-int8": {"int8": True}}
TITLES = [*EMBED_OPTIONS, "lazyslide"]


def time_embedding(slide_directory, temporary_directory, options, is_avx2):
    """Return the tile count and the seconds. It runs under the release too, so it calls only `api`."""
    import timm  # noqa: F401
    import torch

    from napari_rankmix import api, jobs

    # `api.embed` imports these lazily, which must not be timed. Their names differ between releases.
    for module in pkgutil.iter_modules(jobs.__path__, f"{jobs.__name__}."):
        importlib.import_module(module.name)
    if is_avx2:  # The environment limits the kernels, but not what torch reports of the processor.
        capabilities = torch.cpu.get_capabilities()
        torch.cpu.get_capabilities = lambda: {
            name: value for name, value in capabilities.items() if not name.startswith(("avx512", "amx", "avx_vnni"))
        }
    api.init(temporary_directory / "project", slides=slide_directory)
    start = time.perf_counter()
    api.embed(temporary_directory / "project", **options)
    seconds = time.perf_counter() - start
    return api.status(temporary_directory / "project")["tiles"], seconds


def time_lazyslide(slide_directory, temporary_directory):
    """Return the tile count and the seconds, with its fastest settings: channels last, in batches of 8."""
    import lazyslide
    import timm  # noqa: F401
    import torch
    from torchvision.transforms import v2

    from napari_rankmix.pipeline.extraction.encoders import find_checkpoint

    checkpoint, tile_count = find_checkpoint("resnet18"), 0
    recipe = checkpoint.build_recipe()
    transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(recipe.mean, recipe.std)])
    start = time.perf_counter()
    model = checkpoint.create_model().eval().to(memory_format=torch.channels_last)
    for index, path in enumerate(sorted(slide_directory.iterdir())):
        wsi = lazyslide.open_wsi(path.resolve(), store=str(temporary_directory / f"{index}.zarr"))
        lazyslide.pp.find_tissues(wsi)
        lazyslide.pp.tile_tissues(wsi, 224, mpp=0.5)
        lazyslide.tl.feature_extraction(
            wsi, model, model_name="resnet18", transform=transform, pbar=False, batch_size=8
        )
        wsi.write()
        tile_count += len(wsi["tiles"])
    return tile_count, time.perf_counter() - start


def print_measurement(arguments, temporary_directory):
    """Measure `arguments.measure` in this process, and print the tile count, seconds and peak memory in GB."""
    warnings.simplefilter("ignore")
    slide_directory = arguments.slides.resolve()
    if not slide_directory.is_dir():
        slide_directory = temporary_directory / "slides"
        slide_directory.mkdir()
        (slide_directory / arguments.slides.name).symlink_to(arguments.slides.resolve())
    if arguments.measure == "lazyslide":
        tile_count, seconds = time_lazyslide(slide_directory, temporary_directory)
    else:
        tile_count, seconds = time_embedding(
            slide_directory, temporary_directory, EMBED_OPTIONS[arguments.measure], arguments.avx2
        )
    print(tile_count, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)


def compare_rates(arguments, temporary_directory):
    """Run each measurement in subprocesses, and print the median tiles per second."""
    titles = [title for title in arguments.only if title != "release" or arguments.release]
    environment = os.environ | {"RANKMIX_DEVICE": "cpu"} | (AVX2_ENVIRONMENT if arguments.avx2 else {})
    if arguments.release:
        (temporary_directory / "napari_rankmix_data").mkdir()
        (temporary_directory / "napari_rankmix_data" / "resources").symlink_to(
            arguments.release.resolve() / "resources"
        )
        (temporary_directory / "napari_rankmix_data" / "__init__.py").touch()
    rates = defaultdict(list)
    for title in titles * arguments.rounds:
        import_path = (
            {"PYTHONPATH": f"{arguments.release.resolve()}{os.pathsep}{temporary_directory}"}
            if title == "release"
            else {}
        )
        command = [sys.executable, __file__, *sys.argv[1:], "--measure", title]
        output = subprocess.check_output(command, env=environment | import_path, text=True)
        tile_count, seconds, peak_gb = map(float, output.split()[-3:])
        rates[title].append(tile_count / seconds)
        print(f"{title}: {tile_count:.0f} tiles in {seconds:.1f} s, {peak_gb:.2f} GB", flush=True)
    medians = {title: statistics.median(values) for title, values in rates.items()}
    for title, rate in medians.items():
        ratios = [f"{rate / medians[other]:.2f}x {other}" for other in ("release", "lazyslide") if other in medians]
        print(f"{title}: median {rate:.1f} tiles per second", *ratios, sep="; ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", type=Path)
    parser.add_argument("--release", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="simulate a processor with AVX2 alone")
    parser.add_argument("--only", nargs="+", choices=TITLES, default=["default", "resnet18", "release", "lazyslide"])
    parser.add_argument("--measure", choices=TITLES, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        (print_measurement if parsed.measure else compare_rates)(parsed, Path(directory_name))
