"""The `export` and `report` commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

from napari_rankmix import api
from napari_rankmix.api.exports import ExportKind
from napari_rankmix.cli.terminal import ProjectPath, RunOption, TargetOption, open_progress_bar, print_lines
from napari_rankmix.messages.exports import format_file_export


def export_results(
    what: ExportKind,
    project: ProjectPath,
    out: Annotated[Path, Option(help="A CSV file for tables, else a directory. Only unedited exports are replaced.")],
    target: TargetOption = None,
    run: RunOption = None,
    top: Annotated[int | None, Option(help="For geojson: top tiles of each class; by default 10.")] = None,
    threshold: Annotated[
        float | None, Option(help="For geojson: the minimum score of a class; by default 0.5.")
    ] = None,
    reason: Annotated[str | None, Option(help="For worklist: only items with this reason.")] = None,
    slide: Annotated[str | None, Option(help="Only this slide.")] = None,
    site: Annotated[str | None, Option(help="Only slides of this site.")] = None,
    grade: Annotated[str | None, Option(help="Only slides of this quality grade: 1, 2, 3 or unusable.")] = None,
) -> None:
    """Write results, reviews or a model."""
    with open_progress_bar() as progress:
        messages = api.export(
            what,
            project,
            out,
            target=target,
            run=run,
            top=top,
            threshold=threshold,
            reason=reason,
            slide=slide,
            site=site,
            grade=grade,
            progress=progress,
        )
    print_lines(messages)


def write_report(
    project: ProjectPath,
    out: Annotated[Path | None, Option(help="By default report.html in the project.")] = None,
    target: TargetOption = None,
    run: RunOption = None,
) -> None:
    """Write one HTML file for a study lead."""
    with open_progress_bar() as progress:
        path = api.report(project, out, target=target, run=run, progress=progress)
    print_lines(format_file_export(path))
