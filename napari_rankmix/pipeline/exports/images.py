"""Export of reviewed tiles as an image data set, with a directory for each class."""

import csv
import re
from collections import defaultdict
from contextlib import suppress
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import Slide
from napari_rankmix.domain.errors import SlideError
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.progress import Progress
from napari_rankmix.domain.reviews import ARTEFACT, CANNOT_TELL
from napari_rankmix.formats.csv_output import write_table
from napari_rankmix.pipeline.exports.output import OutputBatch, write_outputs
from napari_rankmix.pipeline.exports.selection import SlideSelection
from napari_rankmix.pipeline.exports.slide_files import DirectoryExport, make_slide_stems, make_unique_file_names
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.project import Project
from napari_rankmix.slides.opening import open_slide
from napari_rankmix.slides.tiling import read_tile

IMAGE_NAME_PATTERN = re.compile(r"(.+)_(-?\d+)_(-?\d+)_(\d+)\.png")
INDEX_FILE_NAME = "tiles.csv"
INDEX_HEADER = ("path", "slide_id", "patient_id", "x", "y", "size", "label")
MIN_SIDE_PX = 224


class _TileImage(NamedTuple):
    name: str
    box: Box
    label: str


def export_images(
    run_outputs: RunOutputs,
    review_index: ReviewIndex,
    selection: SlideSelection,
    output_directory: Path,
    progress: Progress,
) -> DirectoryExport:
    """Write the selected slides' reviewed tiles as `label/slide_x_y_size.png`, and delete their outdated images.

    `tiles.csv` lists all of the project's images in the directory, including earlier ones of slides not selected.
    The images of withdrawn slides are always deleted.
    """
    project = run_outputs.project
    side_px = max(MIN_SIDE_PX, run_outputs.bag_store.recipe.tile_px if run_outputs.bag_store else 0)
    past_labels = (label for event in review_index.list_events() for key, label in event.reviews if key.box)
    labels = {*project.classes.names, *project.target.tile_classes, ARTEFACT, CANNOT_TELL, *past_labels}
    directories = make_unique_file_names(labels)
    stems, slide_count, errors = make_slide_stems(project), 0, {}
    with write_outputs(project, output_directory) as batch:
        label_by_directory = {directory: label for label, directory in directories.items()}
        images_by_stem = _find_existing_images(
            batch.directory, _read_indexed_directories(batch.directory) | label_by_directory
        )
        for slide_id in project.cohort.withdrawn_ids:
            for image in images_by_stem[stems[slide_id]]:
                batch.remove_file(image.name)
        for index, slide in enumerate(selection.slides.values()):
            progress("Exporting", index / len(selection.slides))
            stem = stems[slide.slide_id]
            current_images = [
                _TileImage(f"{directories[label]}/{stem}_{box.x}_{box.y}_{box.size}.png", box, label)
                for box, label in review_index.get_tile_labels(slide.slide_id).items()
                if label
            ]
            available_images = set(images_by_stem[stem])
            for image in available_images.difference(current_images):
                batch.remove_file(image.name)
            try:
                if current_images:
                    available_images |= _write_images(batch, project, slide, current_images, side_px)
                    slide_count += 1
            except SlideError as error:
                errors[slide.slide_id] = error
            images_by_stem[stem] = [image for image in current_images if image in available_images]
        rows = (
            [image.name, slide.slide_id, slide.patient_id, *image.box, image.label]
            for slide in project.slides.values()
            for image in images_by_stem[stems[slide.slide_id]]
        )
        batch.write_file(INDEX_FILE_NAME, partial(write_table, header=INDEX_HEADER, rows=rows))
    return DirectoryExport(batch.directory, slide_count, errors)


def _read_indexed_directories(output_directory: Path) -> dict[str, str]:
    """Return the label of each directory in an earlier export's index, which includes classes renamed since."""
    if not (index_path := output_directory / INDEX_FILE_NAME).is_file():
        return {}
    directory_names = {path.name for path in output_directory.iterdir()}
    with suppress(csv.Error), index_path.open(newline="", encoding="utf-8", errors="replace") as file:
        pairs = ((row[0].partition("/")[0], row[-1]) for row in csv.reader(file) if len(row) == len(INDEX_HEADER))
        return {directory: label for directory, label in pairs if directory in directory_names}
    return {}


def _find_existing_images(
    output_directory: Path, label_by_directory: dict[str, str]
) -> defaultdict[str, list[_TileImage]]:
    """Return, by slide stem, the files in the label directories that match `IMAGE_NAME_PATTERN`."""
    images = defaultdict(list)
    for directory, label in sorted(label_by_directory.items(), key=itemgetter(1)):
        for path in sorted((output_directory / directory).glob("*.png")):
            if match := IMAGE_NAME_PATTERN.fullmatch(path.name):
                box = Box(*map(int, match.groups()[1:]))
                images[match[1]].append(_TileImage(f"{directory}/{path.name}", box, label))
    return images


def _write_images(
    batch: OutputBatch, project: Project, slide: Slide, images: list[_TileImage], side_px: int
) -> set[_TileImage]:
    """Stage `images`, and return those whose pixels could be read."""
    pyramid, written_images = open_slide(project.get_slide_path(slide)), set()
    for image in images:
        if (pixels := read_tile(pyramid, image.box, side_px)) is not None:
            batch.write_file(image.name, partial(Image.fromarray(pixels).save, format="png", compress_level=1))
            written_images.add(image)
    return written_images
