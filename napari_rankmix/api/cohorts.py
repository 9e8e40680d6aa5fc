"""Configure targets, and withdraw slides and patients."""

from collections.abc import Mapping, Sequence

from napari_rankmix.analysis.target_labels import find_target_name, get_default_target_name
from napari_rankmix.api.job_submission import PathLike
from napari_rankmix.domain.cohort_changes import TargetSettings
from napari_rankmix.domain.targets import Target
from napari_rankmix.messages.cohort import format_withdrawal_result
from napari_rankmix.project.project import Project


def list_targets(project: PathLike) -> list[Target]:
    """List the targets: ``label``, those that were configured or trained, and ``quality``.

    Parameters
    ----------
    project : str or Path
        The project directory.

    Returns
    -------
    list of Target
        Each has a ``name``, ``column``, ``kind``, ``classes``, ``negative``, ``rare_classes``, ``tile_classes`` and
        ``value_map``. Any other column's name also works as a target.
    """
    return Project(project).list_targets()


def set_target(
    project: PathLike,
    name: str | None = None,
    *,
    column: str | None = None,
    negative: str | None = None,
    value_map: Mapping[str, str] | None = None,
    tile_classes: Sequence[str] = (),
    classes: Sequence[str] = (),
    reset: bool = False,
) -> Target:
    """Create a target, or change one. Settings that are not given keep their values.

    Parameters
    ----------
    project : str or Path
        The project directory.
    name : str, optional
        A target, a column, or a new name if `column` or `classes` is given. By default, the project's default target.
    column : str, optional
        The column that holds the slides' values. By default, the one called `name`.
    negative : str, optional
        The negative class, or "none" for subtyping. By default, a class with a name such as "normal" or "WT".
    value_map : mapping of str to str, optional
        The class of each listed cell value, added to the earlier entries. An empty class marks a value as missing.
    tile_classes : list of str, optional
        Classes that only tiles can have, such as "necrosis", added to the earlier ones.
    classes : list of str, optional
        Classes that exist even if no table has them, for slides that reviewers label, added to the earlier ones.
    reset : bool, default False
        Discard the earlier `value_map`, `tile_classes` and `classes` first.

    Returns
    -------
    Target
        The target after the change, as `list_targets` describes it.

    Raises
    ------
    RankmixError
        If the column or the negative class does not exist, or there are too many classes. Nothing is changed.
    """
    from napari_rankmix.pipeline.ingest import targets

    opened_project = Project(project)
    cohort = opened_project.cohort
    target_name = get_default_target_name(cohort) if name is None else find_target_name(cohort, name)
    earlier = TargetSettings() if reset else cohort.target_settings.get(target_name or "", TargetSettings())
    return targets.set_target(
        opened_project,
        name,
        column=column,
        negative=negative,
        value_map={**(earlier.value_map or {}), **(value_map or {})} if value_map or reset else None,
        tile_classes=[*(earlier.tile_classes or ()), *_to_list(tile_classes)] if tile_classes or reset else None,
        classes=[*(earlier.classes or ()), *_to_list(classes)] if classes or reset else None,
    )


def withdraw_slides(project: PathLike, ids: str | Sequence[str]) -> list[str]:
    """Take slides or patients out of training, review and exports. Their reviews stay in the log, unused.

    Parameters
    ----------
    project : str or Path
        The project directory.
    ids : str or list of str
        Slide ids and patient ids. A patient stays withdrawn when a later table lists them or adds a slide of theirs.
        Write "slide:7" or "patient:7" for an id that is both.

    Returns
    -------
    list of str
        Lines that name the withdrawn slides.

    Raises
    ------
    RankmixError
        If an id is unknown or ambiguous, or no slide would remain. Nothing is changed.
    """
    from napari_rankmix.pipeline.ingest import withdrawal

    return format_withdrawal_result(withdrawal.withdraw_slides(Project(project), _to_list(ids)))


def reinstate_slides(project: PathLike, ids: str | Sequence[str]) -> list[str]:
    """Undo `withdraw_slides`. The slides get their folds and reviews back.

    Parameters
    ----------
    project : str or Path
        The project directory.
    ids : str or list of str
        Slide ids and patient ids, as for `withdraw_slides`.

    Returns
    -------
    list of str
        Lines that name the reinstated slides.

    Raises
    ------
    RankmixError
        If an id is unknown or ambiguous, or is one slide of a withdrawn patient. Nothing is changed.
    """
    from napari_rankmix.pipeline.ingest import withdrawal

    return format_withdrawal_result(withdrawal.reinstate_slides(Project(project), _to_list(ids)))


def _to_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]
