"""The `import` subcommands."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from napari_rankmix import api
from napari_rankmix.cli.terminal import ProjectPath, open_progress_bar, print_lines
from napari_rankmix.domain.errors import RankmixError

import_app = typer.Typer(
    help="Bring in features, annotations, reviews, HistoQC's results or a model.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
ImportTarget = Annotated[str | None, Option(metavar="NAME", help="The target that the labels are for.")]


@import_app.command("features")
def import_features(
    project: ProjectPath,
    path: Path,
    tile_size: Annotated[int | None, Option(help="In level-0 pixels, for files that do not state it.", min=1)] = None,
) -> None:
    """A folder of bags from CLAM, TRIDENT or STAMP, or of .pt, .npy or CSV files."""
    with open_progress_bar() as progress:
        messages = api.import_features(project, path, tile_size=tile_size, progress=progress)
    print_lines(messages)


@import_app.command("annotations")
def import_annotations(
    project: ProjectPath,
    path: Path,
    class_mappings: Annotated[
        list[str] | None, Option("--map", metavar="NAME=CLASS", help="Repeat for several; NAME=ignore drops one.")
    ] = None,
    outside: Annotated[
        Literal["unknown", "negative"], Option(help="What tissue outside every outline is.")
    ] = "unknown",
    slide: Annotated[str | None, Option(help="The slide of a single file that is not named after it.")] = None,
    replace: Annotated[bool, Option("--replace", help="Remove all earlier outlines of these slides.")] = False,
    target: ImportTarget = None,
) -> None:
    """QuPath GeoJSON, ASAP XML or ImageScope XML, each file named after its slide."""
    if invalid_pairs := [pair for pair in class_mappings or () if "=" not in pair]:
        raise RankmixError(f"Invalid --map {invalid_pairs[0]!r}: expected NAME=CLASS.")
    mapping = dict(pair.rsplit("=", 1) for pair in class_mappings or ())
    with open_progress_bar() as progress:
        messages = api.import_annotations(
            project,
            path,
            mapping=mapping,
            outside=outside,
            slide=slide,
            replace=replace,
            target=target,
            progress=progress,
        )
    print_lines(messages)


@import_app.command("reviews")
def import_reviews(
    project: ProjectPath,
    path: Path,
    reviewer: Annotated[str | None, Option(help="For rows that name none.")] = None,
    revert: Annotated[bool, Option("--revert", help="Also import answers that were corrected since.")] = False,
    target: ImportTarget = None,
) -> None:
    """A table like that of export reviews."""
    print_lines(api.import_reviews(project, path, reviewer=reviewer, revert=revert, target=target))


@import_app.command("histoqc")
def import_histoqc(project: ProjectPath, path: Path) -> None:
    """HistoQC's results.tsv."""
    print_lines(api.import_histoqc(project, path))


@import_app.command("model")
def import_model(project: ProjectPath, path: Path) -> None:
    """A folder from export model. The slides are embedded as it needs, and scored."""
    with open_progress_bar() as progress:
        messages = api.import_model(project, path, progress=progress)
    print_lines(messages)
