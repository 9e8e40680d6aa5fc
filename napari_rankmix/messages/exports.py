"""Formatting of export results for the user."""

from pathlib import Path
from typing import TYPE_CHECKING

from napari_rankmix.domain.formatting import format_count

if TYPE_CHECKING:
    from napari_rankmix.pipeline.exports.slide_files import DirectoryExport

CONVERGED_MESSAGE = "Further reviews are unlikely to change the reviewed maps much."


def format_file_export(path: Path) -> list[str]:
    """Return the message for an export of one file."""
    return [f"Wrote {path}."]


def format_worklist_export(path: Path, is_converged: bool) -> list[str]:
    """Return the messages for an exported worklist."""
    return [CONVERGED_MESSAGE] * is_converged + format_file_export(path)


def format_model_export(directory: Path) -> list[str]:
    """Return the message for an exported model."""
    return [f"Wrote the model to {directory}."]


def format_directory_export(result: DirectoryExport) -> list[str]:
    """Return a line for each slide that could not be read, then the total."""
    total = f"Wrote files for {format_count(result.slide_count, 'slide')} to {result.directory}."
    return [*map(str, result.errors.values()), total]
