"""What the window needs of targets: their tile labels, the candidates to switch to, and the initial one."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from napari_rankmix.domain.cohort import normalize_name
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.tables import resolve_value
from napari_rankmix.project.project import Project
from napari_rankmix.workspace.preferences import load_bookmark

MAX_COLUMN_VALUES = 200
"""The most distinct cell values that can be mapped to classes in the window."""
MAX_OFFERED_CLASSES = 9
"""A column is offered in the target switch if the digit keys suffice for its classes."""


def list_tile_classes(project: Project) -> tuple[str, ...]:
    """Return the slide classes, then the tile-only classes: the order of the digit keys and of the colors."""
    return (*project.classes.names, *project.target.tile_classes)


def open_initial_target(directory: str | Path, target: str | None = None) -> Project:
    """Open the project for `target`; if None, for the bookmarked target if it has classes, else for the default one."""
    project = Project(directory, target)
    if target is None and (bookmarked_target := load_bookmark(project).target):
        with suppress(RankmixError):
            if (bookmarked_project := project.with_target(bookmarked_target)).classes.names:
                return bookmarked_project
    return project


def list_candidate_columns(project: Project) -> list[str]:
    """Return the columns that no target uses and whose values look like classes: few, and each of several slides."""
    used_names = {name for target in project.list_targets() for name in (target.name, target.column)}
    columns = []
    for column in project.cohort.columns:
        if column not in used_names and len(counts := count_column_values(project, column)) <= MAX_COLUMN_VALUES:
            class_count = len({normalize_name(resolve_value(value)) for value in counts} - {""})
            if 2 <= class_count <= min(MAX_OFFERED_CLASSES, counts.total() // 2):
                columns.append(column)
    return columns


def count_column_values(project: Project, column: str) -> Counter[str]:
    """Return the number of slides with each non-empty cell value of `column`, withdrawn slides excluded."""
    if not column:
        return Counter()
    # The target `label` merges the label columns of all tables, whatever their names.
    cells = project.target_labels.cells if column == project.target.column else project.cohort.get_column(column)
    return Counter(filter(None, map(cells.get, project.slides)))
