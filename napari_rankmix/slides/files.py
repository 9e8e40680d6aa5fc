"""Slide file discovery and content fingerprints."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

FLAT_SUFFIXES = (".png", ".jpg", ".jpeg")
TIFF_SUFFIXES = (".ome.tif", ".ome.tiff", ".svs", ".tif", ".tiff")
OPENSLIDE_SUFFIXES = (".ndpi", ".mrxs", ".scn", ".bif", ".dcm")
ZARR_SUFFIXES = (".ome.zarr", ".zarr")
SUFFIXES = TIFF_SUFFIXES + OPENSLIDE_SUFFIXES + ZARR_SUFFIXES + FLAT_SUFFIXES
SAMPLE_BYTES = 1 << 16
MAX_SAMPLED_FILES = 32


def get_slide_suffix(name: str) -> str:
    """Return the lowercase slide extension of `name`, or "" if it has none of `SUFFIXES`."""
    return next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), "")


def get_slide_stem(name: str) -> str:
    """Return `name` without its slide extension. Other suffixes are kept, as in `1.10`."""
    return name[: len(name) - len(get_slide_suffix(name))]


def list_dicom_files(directory: Path) -> list[Path]:
    """Return the sorted `.dcm` files directly in `directory`."""
    return sorted(path for path in directory.iterdir() if path.suffix.lower() == ".dcm")


def is_slide(path: Path) -> bool:
    """Return whether `path` has a slide extension, or is a Zarr or DICOM directory."""
    if not path.is_dir():
        return bool(get_slide_suffix(path.name))
    return get_slide_suffix(path.name) in ZARR_SUFFIXES or bool(list_dicom_files(path))


def find_slides(directory: Path, _ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the slides under `directory` recursively, in sorted order. A DICOM subdirectory is one slide.

    Hidden entries, MRXS data directories and symlink cycles are skipped.
    """
    ancestors = _ancestors | {directory.resolve()}
    for path in sorted(directory.iterdir()):
        if path.name.startswith("."):
            continue
        if is_slide(path):
            yield path
        elif path.is_dir() and path.resolve() not in ancestors and not path.with_name(f"{path.name}.mrxs").exists():
            yield from find_slides(path, ancestors)


def compute_fingerprint(path: Path) -> str:
    """Return a digest of the slide's sizes and sampled content, which is invariant to copying and moving."""
    if not path.is_dir():
        return _hash_file_samples([path])
    size_by_file = {
        file: file.stat().st_size for file in sorted(path.rglob("*")) if file.is_file() and file.name != ".DS_Store"
    }
    layout = str([(file.relative_to(path).as_posix(), size) for file, size in size_by_file.items()])
    max_size = max(size_by_file.values(), default=0)
    largest_files = [file for file, size in size_by_file.items() if size == max_size]
    # Uncompressed chunks have equal sizes, so the layout alone does not identify the content.
    has_uniform_sizes = len(largest_files) > 1 and 2 * max_size * len(largest_files) > sum(size_by_file.values())
    content_digest = (
        _hash_file_samples(largest_files[:: len(largest_files) // MAX_SAMPLED_FILES + 1]) if has_uniform_sizes else ""
    )
    return hashlib.sha256(layout.encode()).hexdigest()[:16] + content_digest


def has_fingerprint(path: Path, stored_fingerprint: str) -> bool:
    """Return whether the slide at `path` matches `stored_fingerprint`.

    The comparison is by prefix: the stored fingerprint of an uncompressed directory may lack the content digest.
    """
    return compute_fingerprint(path).startswith(stored_fingerprint)


def _hash_file_samples(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for offset in (0, size // 2, max(0, size - SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:16]
