"""Format dispatch: open a slide path as a `SlideSource` or a `Pyramid`."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from napari_rankmix.domain.errors import SlideError
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.slides.array_backend import open_flat_image, open_ome_zarr
from napari_rankmix.slides.files import FLAT_SUFFIXES, TIFF_SUFFIXES, ZARR_SUFFIXES, get_slide_suffix, list_dicom_files
from napari_rankmix.slides.level_cache import add_cached_levels
from napari_rankmix.slides.openslide_backend import open_with_openslide
from napari_rankmix.slides.pyramid import CHUNK_PX, Pyramid
from napari_rankmix.slides.source import SlideSource
from napari_rankmix.slides.tiff_backend import open_tiff

_thread_state = threading.local()
# One permanent filter, since removing one while another thread iterates over the filters makes it skip the next.
logging.getLogger("tifffile").addFilter(lambda _: not getattr(_thread_state, "is_opening", False))


def open_source(path: Path) -> SlideSource:
    """Read a slide's header, or raise `SlideError`."""
    if not path.exists():
        raise SlideError(f"{path} does not exist. Restore the file, or reconnect the drive that holds it.")
    try:
        with _suppress_tifffile_logging():
            return _open_by_suffix(path)
    except Exception as error:  # The format libraries raise arbitrary exception types for a corrupt header.
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        raise SlideError(f"{path.name} cannot be read ({cause}). Copy or export it again from its source.") from error


def open_slide(
    path: Path, *, display: bool = False, progress: Progress = ignore_progress, chunk_px: int = CHUNK_PX
) -> Pyramid:
    """Open a slide as a pyramid, first building any missing levels, or raise `SlideError`.

    If `display` is true, pixels are converted from the slide's ICC profile to sRGB. `chunk_px` is the target side of a
    cached chunk.
    """
    return Pyramid(path, add_cached_levels(path, open_source(path), progress), display=display, chunk_px=chunk_px)


@contextmanager
def _suppress_tifffile_logging() -> Iterator[None]:
    """Drop this thread's tifffile log records, since the `SlideError` reports the cause in one line."""
    _thread_state.is_opening = True
    try:
        yield
    finally:
        _thread_state.is_opening = False


def _open_by_suffix(path: Path) -> SlideSource:
    suffix = get_slide_suffix(path.name)
    if suffix in ZARR_SUFFIXES:
        return open_ome_zarr(path)
    if path.is_dir():
        return open_with_openslide(list_dicom_files(path)[0])
    if suffix in FLAT_SUFFIXES:
        return open_flat_image(path)
    return open_tiff(path) if suffix in TIFF_SUFFIXES else open_with_openslide(path)
