"""Import features, annotations, reviews, HistoQC results and models. docs/formats.md describes the files."""

from collections.abc import Mapping
from pathlib import Path

from napari_rankmix.api.job_submission import PathLike, build_request, submit_job
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.jobs.records import Step
from napari_rankmix.messages import imports as messages
from napari_rankmix.project.project import Project


def import_reviews(
    project: PathLike, path: PathLike, *, reviewer: str | None = None, revert: bool = False, target: str | None = None
) -> list[str]:
    """Add a table of reviews to the project's review log.

    Parameters
    ----------
    project : str or Path
        The project directory.
    path : str or Path
        A CSV, TSV or XLSX table with the columns of ``export reviews``. ``x``, ``y`` and ``size`` are a tile's
        top-left corner and side in level-0 pixels.
    reviewer : str, optional
        The reviewer of rows that name none. By default they count as "imported", or as "imported 2" and so on where
        they would otherwise replace an answer.
    revert : bool, default False
        Also import answers that were corrected or undone after they were first recorded.
    target : str, optional
        The target that the tile and slide labels are for. By default, the project's default target.
        Grades apply to every target.

    Returns
    -------
    list of str
        A line for each kind of skipped row, and then the totals.

    Raises
    ------
    RankmixError
        If a cell is invalid or a tile lies outside its slide. No review is added.
    """
    from napari_rankmix.pipeline.imports import reviews

    return messages.format_review_import(
        reviews.import_reviews(Project(project, target), Path(path), reviewer, revert=revert)
    )


def import_features(
    project: PathLike, path: PathLike, *, tile_size: int | None = None, progress: Progress = ignore_progress
) -> list[str]:
    """Import bags that another tool extracted, and make them the project's current features.

    Parameters
    ----------
    project : str or Path
        The project directory.
    path : str or Path
        A file named after its slide, or a directory of them, searched recursively. Each is an HDF5 file from CLAM,
        TRIDENT or STAMP, or a ``.pt``, ``.npy`` or ``.csv`` array of shape (tile_count, feature_count).
    tile_size : int, optional
        A tile's side in level-0 pixels, for files that do not state it. By default, the spacing of the tiles.
    progress : callable, optional
        Called with a description of the current step and the completed fraction, from 0 to 1.

    Returns
    -------
    list of str
        A line for each refused file and each caveat, and then the totals.

    Raises
    ------
    RankmixError
        If no file can be imported.
    """
    from napari_rankmix.messages.feature_import import format_feature_import
    from napari_rankmix.pipeline.imports import features

    return format_feature_import(features.import_features(Project(project), Path(path), tile_size, progress))


def import_annotations(
    project: PathLike,
    path: PathLike,
    *,
    mapping: Mapping[str, str] | None = None,
    outside: str = "unknown",
    slide: str | None = None,
    replace: bool = False,
    target: str | None = None,
    progress: Progress = ignore_progress,
) -> list[str]:
    """Import outlines, which label the tiles that they cover in the next run.

    A corrected file replaces its own earlier outlines, and a slide's other outlines stay.

    Parameters
    ----------
    project : str or Path
        The project directory.
    path : str or Path
        A QuPath GeoJSON, ASAP XML or ImageScope XML file named after its slide, or a directory of them, searched
        recursively. Coordinates are level-0 pixels.
    mapping : mapping of str to str, optional
        From an outline's name to a class, a tile-only class, "artefact" or "ignore". Names that spell a class need no
        entry.
    outside : {"unknown", "negative"}, default "unknown"
        The label of tissue outside every outline.
    slide : str, optional
        The slide id, if `path` is one file that is not named after its slide.
    replace : bool, default False
        Remove all earlier outlines of the slides that `path` has a file for.
    target : str, optional
        The target that the outlines are for. By default, the project's default target.
    progress : callable, optional
        Called with a description of the current step and the completed fraction, from 0 to 1.

    Returns
    -------
    list of str
        A line for each refused file, the earlier outlines that were replaced or kept, and then the totals.

    Raises
    ------
    RankmixError
        If no file can be read, no name has a class, or a name has no class while `outside` is "negative".
    """
    from napari_rankmix.pipeline.imports import annotations

    return messages.format_annotation_import(
        annotations.import_annotations(
            Project(project, target), Path(path), mapping, outside, slide, progress, replace=replace
        )
    )


def import_histoqc(project: PathLike, path: PathLike) -> list[str]:
    """Import HistoQC's measures, which `qc` then lists beside its own.

    Parameters
    ----------
    project : str or Path
        The project directory.
    path : str or Path
        HistoQC's ``results.tsv``.

    Returns
    -------
    list of str
        The rows that match no slide, if any, and then the totals.

    Raises
    ------
    RankmixError
        If a measure is not a number, or no row matches a slide.
    """
    from napari_rankmix.pipeline.imports import histoqc

    return messages.format_histoqc_import(histoqc.import_histoqc(Project(project), Path(path)))


def import_model(project: PathLike, path: PathLike, *, progress: Progress = ignore_progress) -> list[str]:
    """Import a trained model, embed the slides as it requires, and score them.

    Parameters
    ----------
    project : str or Path
        The project directory.
    path : str or Path
        A directory written by ``export model``.
    progress : callable, optional
        Called with a description of the current step and the completed fraction, from 0 to 1.

    Returns
    -------
    list of str
        The finished job's messages.

    Raises
    ------
    RankmixError
        If the model cannot be read, or its classes or features do not fit the project.
    """
    step = Step(name="import model", options={"path": str(Path(path).resolve())})
    return list(submit_job(project, build_request("import model", [step]), False, progress).lines)
