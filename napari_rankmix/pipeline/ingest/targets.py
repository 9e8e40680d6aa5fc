"""Configure a project's targets."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from napari_rankmix.analysis.target_labels import find_target_name, get_default_target_name, validate_classes
from napari_rankmix.domain.class_renames import find_class_renames
from napari_rankmix.domain.cohort_changes import CohortChange, TargetSettings
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.identifiers import get_identifier_key
from napari_rankmix.domain.tables import clean_value, get_column_key
from napari_rankmix.domain.targets import LABEL_TARGET, QUALITY_TARGET, Target
from napari_rankmix.project.project import Project

MAX_NAME_LENGTH = 100


def set_target(
    project: Project,
    name: str | None,
    *,
    column: str | None = None,
    negative: str | None = None,
    value_map: Mapping[str, str] | None = None,
    tile_classes: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
) -> Target:
    """Store the change of `stage_target`, and return the target. Invalid settings change nothing."""
    staged_project = stage_target(
        project, name, column=column, negative=negative, value_map=value_map, tile_classes=tile_classes, classes=classes
    )
    project.cohort_log.append_change(staged_project.cohort.changes[-1])
    return staged_project.target


def stage_target(
    project: Project,
    name: str | None,
    *,
    column: str | None = None,
    negative: str | None = None,
    value_map: Mapping[str, str] | None = None,
    tile_classes: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
) -> Project:
    """Return `project` seen for the target `name` with these settings, in memory only, or raise `RankmixError`.

    `name` is a target, a column, a new name if `column` or `classes` is given, or None for the default target. A
    setting of None keeps its value, and any other replaces it. `negative` is a class, or "none" for subtyping.
    `classes` exist however few slides the tables give them.
    """
    cohort = project.cohort
    target_name = _resolve_name(project, name, column, is_defined=column is not None or bool(classes))
    if column is not None and cohort.find_column(column) is None:
        choices = format_truncated_list(cohort.columns, 12) or "a table given to init"
        raise RankmixError(f"Invalid column={column!r}: no table has that column. Choose from {choices}.")
    if classes is None and target_name == LABEL_TARGET and (column or value_map) and has_format_1_classes(project):
        classes = ()
    settings = TargetSettings(
        column=column and cohort.find_column(column),
        value_map=None if value_map is None else _clean_value_map(value_map),
        tile_classes=None if tile_classes is None else _clean_names("tile_classes", tile_classes),
        classes=None if classes is None else _clean_names("classes", classes),
    )
    staged_project = project.with_change(CohortChange(targets={target_name: settings}), target_name)
    validate_classes(staged_project.target)
    if slide_classes := [
        value for value in settings.tile_classes or () if value not in staged_project.target.tile_classes
    ]:
        raise RankmixError(
            f"Invalid tile_classes: {format_truncated_list(slide_classes)} is a class of slides already. Leave it out."
        )
    is_known = target_name == LABEL_TARGET or target_name in cohort.target_settings
    previous_project = project.with_target(target_name) if is_known else staged_project
    settings = structs.replace(settings, negative=choose_negative_setting(previous_project, staged_project, negative))
    stored_settings = cohort.target_settings.get(target_name)
    change = CohortChange(targets={target_name: settings})
    staged_project = project.with_change(change, target_name)
    if staged_project.cohort.target_settings[target_name] == stored_settings and (
        staged_project.target == previous_project.target
    ):
        return project.with_change(CohortChange(), target_name)
    return staged_project


def choose_negative_setting(before: Project, after: Project, requested: str | None) -> str | None:
    """Return the `TargetSettings.negative` to store with the change from `before` to `after`; None if it is stored.

    That is `requested`, or else the new name of a renamed negative class, or else the class chosen by its name.
    """
    target = after.target
    stored_setting = after.cohort.target_settings.get(target.name, TargetSettings()).negative
    name_by_key = {get_identifier_key(name): name for name in target.classes}
    setting: str | None
    if requested is not None:
        setting = name_by_key.get(get_identifier_key(requested), "")
        if not setting and get_identifier_key(requested) != "none":
            raise RankmixError(
                f"Invalid negative={requested!r}: no such label. "
                f"Choose the negative class from {format_truncated_list(target.classes) or 'a label column'}."
            )
    elif stored_setting == "" or len(target.classes) < 2:
        return None
    else:
        setting = target.negative
        if (previous_name := before.target.negative) and previous_name != setting:
            old_labels, new_labels = (
                {slide_id: label for slide_id, label in project.target_labels.labels.items() if label}
                for project in (before, after)
            )
            new_name = find_class_renames(old_labels, new_labels).get(previous_name)
            setting = new_name if new_name in target.classes else setting
    return None if setting == stored_setting else setting


def has_format_1_classes(project: Project) -> bool:
    """Return whether `label` still has the fixed classes that format 1 collected from its label tables."""
    cohort = project.cohort
    return (
        project.settings.has_format_1_cohort
        and "label" in cohort.tables.tables[0].parsed.column_by_role
        and all(change.targets.get(LABEL_TARGET, TargetSettings()).classes is None for change in cohort.changes[1:])
    )


def _resolve_name(project: Project, name: str | None, column: str | None, *, is_defined: bool) -> str:
    if name is None:
        return get_default_target_name(project.cohort)
    target_name = find_target_name(project.cohort, name)
    if target_name == QUALITY_TARGET:
        raise RankmixError(
            "The target quality has no settings: its classes are usable and poor. "
            "To predict a column's own values, give the target another name."
        )
    if target_name == LABEL_TARGET and column is not None and get_column_key(name) != LABEL_TARGET:
        target_name = None  # `name` is the label column's, and asks for a second target.
    if target_name is None and is_defined:
        return _clean_names("name", [name])[0]
    return target_name or project.with_target(name).target.name  # This raises the error that lists the choices.


def _clean_names(parameter: str, names: Sequence[str]) -> tuple[str, ...]:
    """Return `names` without surplus whitespace and repetitions, or raise `RankmixError` for an invalid one."""
    name_by_key: dict[str, str] = {}
    for name in map(clean_value, names):
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise RankmixError(
                f"Invalid {parameter}: {name[:40]!r} must have 1 to {MAX_NAME_LENGTH} printable characters."
            )
        name_by_key.setdefault(get_identifier_key(name), name)
    return tuple(name_by_key.values())


def _clean_value_map(value_map: Mapping[str, str]) -> dict[str, str]:
    """Return `value_map` without surplus whitespace. The last of several spellings of one value wins."""
    entries = {get_identifier_key(value): (clean_value(value), clean_value(name)) for value, name in value_map.items()}
    if "" in entries:
        raise RankmixError("Invalid value_map: a blank cell cannot be a class. Fill in those cells in the table.")
    return dict(entries.values())
