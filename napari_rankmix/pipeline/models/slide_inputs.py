"""Resolve an argument of `predict` to the cohort's slide, its settings and its stored bag, where it has them."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from napari_rankmix.domain.cohort import TEST_FOLD, Slide
from napari_rankmix.domain.errors import SlideError
from napari_rankmix.domain.identifiers import get_tcga_patient
from napari_rankmix.formats.feature_files import SUFFIXES
from napari_rankmix.pipeline.cohort_bags import is_scan_replaced, read_current_bags
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.project import Project
from napari_rankmix.slides.files import compute_fingerprint, get_slide_stem


@dataclass(frozen=True)
class SlideInput:
    """One slide to score."""

    name: str
    """The id under which it is reported."""
    slide: Slide
    """The cohort's record, which gives the patient, pixel size and tissue rule; a default one for a new slide."""
    fingerprint: str
    path: Path | None = None
    """The file to read; None if the bag stored for `slide` is up to date for this input."""

    @property
    def is_feature_file(self) -> bool:
        """Whether `path` holds features, not pixels."""
        return self.path is not None and self.path.suffix.lower() in SUFFIXES


class SlideResolver:
    """Find slides of `project` by id, file content, path or file name. Their bags are in `store`."""

    def __init__(self, project: Project, store: BagStore) -> None:
        self._project, self._store = project, store

    def resolve_argument(self, argument: str | Path) -> SlideInput:
        """Resolve a slide id, slide file or feature file. Raise `SlideError` or `OSError` if it is none of them."""
        path = Path(argument).expanduser()
        slide = self._project.slides.get(str(argument))
        # A directory can have the name of a slide: MRXS files have one beside them.
        if slide and not path.is_file():
            return self._resolve_id(slide)
        if str(argument) in self._project.cohort.withdrawn_ids and not path.is_file():
            raise SlideError(f"{argument} was withdrawn from the project, so it is not scored.")
        if not path.exists():
            raise SlideError(f"{argument} is neither a file nor the id of a slide in the project. Check the path.")
        return self._resolve_file(path)

    def _resolve_id(self, slide: Slide) -> SlideInput:
        metadata = self._store.read_metadata(slide.slide_id)
        if metadata and not is_scan_replaced(self._project, self._store, slide, metadata):
            return SlideInput(slide.slide_id, slide, metadata.fingerprint)
        path = self._project.get_slide_path(slide)
        return SlideInput(slide.slide_id, slide, compute_fingerprint(path), path)

    def _resolve_file(self, path: Path) -> SlideInput:
        name = path.stem if path.suffix.lower() in SUFFIXES else get_slide_stem(path.name)
        file_fingerprint, path_match = compute_fingerprint(path), self._find_slide_by_path(path)
        listed_slide = path_match or self._project.slides.get(name)
        copies = self._slides_by_fingerprint.get(file_fingerprint, [])
        if path_match and self._store.recipe.imported_width:
            return replace(self._resolve_id(path_match), name=name)
        if copies and (path_match is None or path_match in copies):
            return SlideInput(
                name, listed_slide if listed_slide and listed_slide in copies else copies[0], file_fingerprint
            )
        patient_id = self._project.cohort.patient_by_slide.get(name) or get_tcga_patient(name) or ""
        new_slide = Slide(name, patient_id, TEST_FOLD)
        return SlideInput(name, listed_slide or new_slide, file_fingerprint, path)

    def _find_slide_by_path(self, path: Path) -> Slide | None:
        """Return the slide whose file is `path`."""
        for slide in self._slides_by_file_name.get(path.name, []):
            with suppress(SlideError):
                if self._project.get_slide_path(slide) == path.resolve():
                    return slide
        return None

    @cached_property
    def _slides_by_file_name(self) -> dict[str, list[Slide]]:
        slides = defaultdict(list)
        for slide in self._project.slides.values():
            slides[Path(slide.path).name].append(slide)
        return slides

    @cached_property
    def _slides_by_fingerprint(self) -> dict[str, list[Slide]]:
        slides = defaultdict(list)
        for slide_id, metadata in read_current_bags(self._project, self._store).items():
            slides[metadata.fingerprint].append(self._project.slides[slide_id])
        return slides
