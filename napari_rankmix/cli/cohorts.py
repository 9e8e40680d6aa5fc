"""Commands that configure targets, and withdraw slides and patients."""

from typing import Annotated

from typer import Argument, Option

from napari_rankmix import api
from napari_rankmix.cli.terminal import ProjectPath, print_lines
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.messages.cohort import format_target
from napari_rankmix.project.project import Project


def manage_targets(
    project: ProjectPath,
    name: Annotated[str | None, Argument(metavar="[NAME]", description="A target, a column, or a new name.")] = None,
    column: Annotated[str | None, Option(metavar="NAME", description="The column to predict; by default NAME.")] = None,
    negative: Annotated[
        str | None, Option(metavar="CLASS", description="The negative class, or none for subtyping.")
    ] = None,
    mappings: Annotated[
        list[str] | None, Option("--map", metavar="VALUE=CLASS", description="Read VALUE as CLASS; VALUE= as missing.")
    ] = None,
    tile_classes: Annotated[
        list[str] | None, Option("--tile-class", metavar="NAME", description="Add a class that only tiles have.")
    ] = None,
    classes: Annotated[
        list[str] | None, Option("--class", metavar="NAME", description="Add a class for reviewers to give to slides.")
    ] = None,
    reset: Annotated[
        bool, Option("--reset", description="Discard the earlier --map, --tile-class and --class.")
    ] = False,
    event: Annotated[str | None, Option(hidden=True)] = None,
) -> None:
    """List what can be predicted, or configure one target."""
    if event is not None:
        raise RankmixError(f"Invalid event={event!r}: survival targets are not supported yet. Leave out --event.")
    has_settings = any((column, negative, mappings, tile_classes, classes, reset))
    if not has_settings and name in (None, "quality"):
        opened_project = Project(project, name)
        print_lines(map(format_target, [opened_project.target] if name else opened_project.list_targets()))
        if name is None and (columns := opened_project.cohort.columns):
            print_lines([f"Any column also works as --target: {format_truncated_list(columns, 200)}."])
        return
    target = api.set_target(
        project,
        name,
        column=column,
        negative=negative,
        value_map=dict(map(_parse_mapping, mappings or ())),
        tile_classes=tile_classes or (),
        classes=classes or (),
        reset=reset,
    )
    from napari_rankmix.pipeline.ingest.intake_report import summarize_target

    print_lines([format_target(target), *summarize_target(Project(project, target.name))])


def withdraw_slides(
    project: ProjectPath,
    ids: Annotated[list[str], Argument(metavar="ID...", description="Slide ids or patient ids.")],
    undo: Annotated[bool, Option("--undo", description="Reinstate them instead.")] = False,
) -> None:
    """Take slides or patients out of training, review and exports."""
    print_lines(api.reinstate_slides(project, ids) if undo else api.withdraw_slides(project, ids))


def _parse_mapping(text: str) -> tuple[str, str]:
    """Split at the last "=", since a value such as ">=3" can contain one."""
    value, separator, class_name = text.rpartition("=")
    if not separator:
        raise RankmixError(f"Invalid map={text!r}: expected VALUE=CLASS, such as ITC=normal.")
    return value, class_name
