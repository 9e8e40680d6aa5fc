"""Storage of quality measures, one file for each scan of a slide."""

from pathlib import Path

import numpy as np

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.quality import SlideQuality
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.project import Project
from napari_rankmix.project.review_scope import is_same_fingerprint
from napari_rankmix.project.serialization import Arrays, read_arrays, read_metadata, write_arrays


def write_quality(project: Project, slide_id: str, quality: SlideQuality, source: str) -> None:
    """Store a slide's `quality` atomically. `source` identifies its inputs, as in `BagMetadata.source`."""
    arrays: Arrays = {"xy": quality.tiles.xy.astype(np.int32), "measures": quality.measures, "pen": quality.pen.xy}
    fingerprint = source.partition(" ")[0]
    is_first_scan = is_same_fingerprint(fingerprint, project.slides[slide_id].first_fingerprint)
    path = _get_path(project, slide_id, "" if is_first_scan else fingerprint)
    write_arrays(path, arrays, {"size": quality.tiles.size, "source": source})


def read_quality(project: Project, slide_id: str, source: str | None = None) -> SlideQuality | None:
    """Return the quality that was measured from `source`; None if there is none, or the slide is withdrawn.

    Without `source`, it must be that of the slide's current scan, pixel size and tissue rule.
    """
    if (slide := project.slides.get(slide_id)) is None:
        return None
    fingerprint = slide.fingerprint if source is None else source.partition(" ")[0]
    for path in (_get_path(project, slide_id, fingerprint), _get_path(project, slide_id, "")):
        if not path.exists():
            continue
        metadata = read_metadata(path)
        if _is_current_source(slide, metadata["source"]) if source is None else metadata["source"] == source:
            arrays = read_arrays(path)
            tiles = Tiles(arrays["xy"].astype(np.int64), metadata["size"])
            return SlideQuality(tiles, arrays["measures"], Tiles(arrays["pen"], tiles.size))
    return None


def _is_current_source(slide: Slide, source: str) -> bool:
    """Compare a result of `compute_source_key` with the cohort, since the slide's file may be unavailable."""
    fingerprint, _, settings = source.partition(" ")
    return is_same_fingerprint(fingerprint, slide.fingerprint) and settings in ("", f"{slide.mpp} {slide.tissue}")


def _get_path(project: Project, slide_id: str, fingerprint: str) -> Path:
    """Return the path for the scan with `fingerprint`, which is empty for the slide's first scan."""
    suffix = f"-{make_file_stem(fingerprint)}" if fingerprint else ""
    return project.directory / "quality" / f"{make_file_stem(slide_id)}{suffix}.safetensors"
