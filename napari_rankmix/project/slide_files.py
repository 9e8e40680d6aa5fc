"""Resolve a slide to its own scan, and never to another scan of the same name."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import SlideError
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.serialization import CorruptFileError, read_metadata
from napari_rankmix.slides.files import has_fingerprint


def locate_slide(project_directory: Path, slide_roots: Sequence[str], slide: Slide) -> Path:
    """Return the resolved path of `slide`'s file, or raise `SlideError`.

    A file in one of `slide.roots` is the slide's own, even if it was overwritten by a rescan. A file in any other of
    `slide_roots` is used only if its fingerprint was stored for the slide.
    """
    if not slide.path:
        raise SlideError(f"{slide.slide_id} has no slide file. Put it in the slide folder and run rankmix init again.")

    def list_files(roots: Sequence[str]) -> list[Path]:
        paths = (project_directory / root / slide.path for root in roots)
        return list(dict.fromkeys(path.resolve() for path in paths if path.exists()))

    linked_files = list_files([root for root in slide_roots if not slide.roots or root in slide.roots])
    if len(linked_files) == 1:
        return linked_files[0]
    candidates = linked_files or list_files(slide_roots)
    for path in candidates:
        if is_same_scan(project_directory, slide, path):
            return path
    if linked_files:
        return linked_files[0]
    detail = f", and {candidates[0]} is not known to be the same scan" if candidates else ""
    raise SlideError(
        f"{slide.path} is no longer in the slide folder{detail}. Reconnect the drive, or run rankmix relink."
    )


def is_same_scan(project_directory: Path, slide: Slide, path: Path) -> bool | None:
    """Return whether `path` has a fingerprint that was stored for `slide`; None if there is none to compare."""
    is_match = None
    for stored_fingerprint in iter_fingerprints(project_directory, slide):
        try:
            if is_match := has_fingerprint(path, stored_fingerprint):
                break
        except OSError:
            return None
    return is_match


def iter_fingerprints(project_directory: Path, slide: Slide) -> Iterator[str]:
    """Yield the fingerprints stored for `slide`: by intake, with its quality measures, and with its embedded bags."""
    if slide.fingerprint:
        yield slide.fingerprint
    with suppress(FileNotFoundError, CorruptFileError):
        quality_path = project_directory / "quality" / f"{make_file_stem(slide.slide_id)}.safetensors"
        yield read_metadata(quality_path)["source"].split()[0]
    for recipe_path in sorted(project_directory.glob("bags/*/recipe.json")):
        store = BagStore(recipe_path.parent)
        with suppress(CorruptFileError):
            if (metadata := store.read_metadata(slide.slide_id)) and not store.recipe.imported_width:
                yield metadata.fingerprint
