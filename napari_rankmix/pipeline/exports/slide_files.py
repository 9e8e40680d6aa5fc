"""Directory exports with one file for each slide."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import SlideError
from napari_rankmix.domain.progress import Progress
from napari_rankmix.pipeline.exports.output import FileContent, write_outputs
from napari_rankmix.pipeline.exports.selection import SlideSelection
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.project import Project

type SlideRenderer = Callable[[Slide], FileContent | None]
"""Returns the content of a slide's file, or None if the slide has nothing to export."""
PORTABLE_NAME_PATTERN = re.compile(
    r"(?!(con|prn|aux|nul|com\d|lpt\d)(\.|$))\w[\w .()+-]{0,150}(?<![ .])", re.IGNORECASE
)


class DirectoryExport(NamedTuple):
    """The result of an export to a directory."""

    directory: Path
    slide_count: int
    """Slides for which files were written."""
    errors: dict[str, SlideError]
    """By id, the slides that could not be read."""


def make_unique_file_names(texts: Iterable[str]) -> dict[str, str]:
    """Map each text to itself if every system accepts it as a distinct file name, and otherwise to a hashed stem."""
    texts = set(texts)
    counts = Counter(text.casefold() for text in texts)
    return {
        text: text if PORTABLE_NAME_PATTERN.fullmatch(text) and counts[text.casefold()] == 1 else make_file_stem(text)
        for text in texts
    }


def make_slide_stems(project: Project) -> dict[str, str]:
    """Return the file stem by slide id. Withdrawn slides keep theirs, so that their earlier files can be deleted."""
    return make_unique_file_names([*project.slides, *project.cohort.withdrawn_ids])


def export_per_slide(
    project: Project,
    selection: SlideSelection,
    output_directory: Path,
    suffix: str,
    render: SlideRenderer,
    progress: Progress,
) -> DirectoryExport:
    """Write `<slide><suffix>` for each selected slide.

    If `render` returns None, the slide's stale file is deleted. If it raises `SlideError`, the file is kept.
    The files of withdrawn slides are always deleted.
    """
    stems, slide_count, errors = make_slide_stems(project), 0, {}
    with write_outputs(project, output_directory) as batch:
        for slide_id in project.cohort.withdrawn_ids:
            batch.remove_file(stems[slide_id] + suffix)
        for index, slide in enumerate(selection.slides.values()):
            progress("Exporting", index / len(selection.slides))
            name = stems[slide.slide_id] + suffix
            try:
                if (content := render(slide)) is None:
                    batch.remove_file(name)
                else:
                    batch.write_file(name, content)
                    slide_count += 1
            except SlideError as error:
                errors[slide.slide_id] = error
    return DirectoryExport(batch.directory, slide_count, errors)
