"""Time to get a 1920 x 1080 view's pixels through napari's slicing, drawing left out. Usage: viewing.py BIG_SLIDE"""

import gc
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import tiffslide
from napari.layers import Image
from napari_wsi.reader import wsi_reader_openslide

from napari_rankmix.gui.napari_reader import read_slide

SCREEN_SHAPE = np.array([1080, 1920])
ZOOMS = (0.1, 0.3, 0.6, 1.0)
STEP_PX, STEP_COUNT, FRAME_SECONDS = 40, 100, 0.016


def open_tiffslide_levels(path):
    group = tiffslide.TiffSlide(path).zarr_group
    return [group[key] for key in sorted(group, key=int)]


READERS = {
    "ours": lambda path: read_slide(path)[0][0],
    "tiffslide": open_tiffslide_levels,
    "napari-wsi": lambda path: wsi_reader_openslide(path)(path)[0][0],
}


def time_view_update(layer, center, zoom):
    """Return the milliseconds to slice `layer` as napari's canvas does after a camera move."""
    start = time.perf_counter()
    layer._update_draw(
        1 / zoom, np.array([center - SCREEN_SHAPE / zoom / 2, center + SCREEN_SHAPE / zoom / 2]), SCREEN_SHAPE
    )
    np.asarray(layer._slice.image.raw)
    return 1000 * (time.perf_counter() - start)


def open_layer(reader, path):
    layer = Image(reader(path), rgb=True, multiscale=True, contrast_limits=(0, 255))
    size = np.array(layer.data.shape[:2])
    time_view_update(layer, size / 2, min(SCREEN_SHAPE / size))
    return layer, size


with tempfile.TemporaryDirectory(dir=Path(sys.argv[1]).parent) as temporary_directory:

    def link_uncached_slide(name):
        """Return a new hard link to the slide, whose path is in no reader's cache."""
        (link := Path(temporary_directory) / f"{name}.svs").hardlink_to(sys.argv[1])
        return str(link)

    process, initial_file_count = psutil.Process(), len(psutil.Process().open_files())
    for index in range(50):
        layer, size = open_layer(READERS["ours"], link_uncached_slide(index))
        for zoom in ZOOMS:
            time_view_update(layer, size * (0.3 + index / 200), zoom)
        time.sleep(0.3)
    time.sleep(1)
    open_file_count = len(process.open_files()) - initial_file_count
    print(f"After 50 slides: {process.memory_info().rss / 1e9:.2f} GB, {open_file_count} files open")

    for name, reader in READERS.items():
        open_layer(reader, link_uncached_slide(f"{name} warm"))
        gc.collect()
        path, start = link_uncached_slide(name), time.perf_counter()
        layer, size = open_layer(reader, path)
        print(f"{name}: open to first pixels {time.perf_counter() - start:.2f} s")
        for zoom in ZOOMS:
            layer, size = open_layer(reader, link_uncached_slide(f"{name} {zoom}"))
            jump_times, pan_times = [], []
            for position in ((0.15, 0.3), (0.85, 0.3), (0.15, 0.7), (0.85, 0.7), (0.5, 0.88)):
                jump_times.append(time_view_update(layer, size * position, zoom))
                time.sleep(0.5)
            time_view_update(layer, center := size * (0.45, 0.2), zoom)
            time.sleep(0.5)
            for step in range(1, STEP_COUNT + 1):
                pan_times.append(time_view_update(layer, center + np.array([0.3, 0.95]) * step * STEP_PX / zoom, zoom))
                time.sleep(FRAME_SECONDS)
            print(
                f"  zoom {zoom}: pan mean {np.mean(pan_times):.1f} ms, slowest 1% {max(pan_times):.1f} ms; "
                f"jump {np.median(jump_times):.0f} ms",
                flush=True,
            )
