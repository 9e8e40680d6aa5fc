"""Per-user settings, stored in the user's configuration directory so that shared and read-only projects work."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs
from pydantic import Field

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.recipes import Record
from napari_rankmix.domain.resources import read_resource
from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.project import Project
from napari_rankmix.project.serialization import read_record, write_record


class Preferences(Record):
    """The reviewer's name and custom keys by action, for all projects."""

    reviewer: str = ""
    """Empty until the reviewer gives a name: a login name is often shared."""
    keys: dict[str, tuple[str, ...]] = Field(default_factory=dict)


class Bookmark(Record):
    """The slide, tile, target and run to resume at, and the review count that triggers retraining (0 for never)."""

    slide_id: str = ""
    box: Box | None = None
    run: str | None = None
    retrain_after: int = 0
    target: str | None = None
    """The target that `run` belongs to; None in a bookmark from before targets, which is of `label`."""
    other_runs: dict[str, str] = Field(default_factory=dict)
    """The run that was last loaded for each other target."""

    def with_target(self, name: str) -> Bookmark:
        """Return the bookmark for target `name`, with the run that was last loaded for it."""
        runs = self.other_runs | ({self.target or LABEL_TARGET: self.run} if self.run else {})
        return self.model_copy(update={"target": name, "run": runs.pop(name, None), "other_runs": runs})


class KeyBinding(Record):
    """The key sequences of an action, in Qt's portable spelling, and its help text."""

    keys: tuple[str, ...]
    description: str


def load_preferences() -> Preferences:
    """Return the stored preferences, or the defaults if they are unreadable."""
    return _load_record("preferences", Preferences)


def save_preferences(**changes: object) -> None:
    """Store the preferences with the fields in `changes` replaced."""
    _save_record("preferences", load_preferences().with_updates(**changes))


def load_bookmark(project: Project) -> Bookmark:
    """Return the user's bookmark for `project`, or the default if it is unreadable."""
    return _load_record(make_file_stem(str(project.directory)), Bookmark)


def save_bookmark(project: Project, bookmark: Bookmark) -> None:
    """Store the user's bookmark for `project`, ignoring write errors."""
    _save_record(make_file_stem(str(project.directory)), bookmark)


def get_local_exposure_directory(project: Project) -> Path:
    """Return the user's own directory for the exposures that cannot be stored in `project`."""
    return platformdirs.user_config_path("napari-rankmix") / "shown" / make_file_stem(str(project.directory))


def load_key_bindings(slide_classes: Sequence[str], tile_classes: Sequence[str]) -> dict[str, KeyBinding]:
    """Return the bindings by action. A custom key is removed from the defaults of every other action.

    `tile_classes` are all the classes that a tile can have, `slide_classes` included.
    """
    custom_keys, bindings = load_preferences().keys, {}
    assigned_keys = {key for keys in custom_keys.values() for key in keys}
    for pattern, default_binding in read_resource("keys").items():
        class_names = tile_classes if pattern == "label {n}" else slide_classes
        for number, name in enumerate(class_names, 1) if "{n}" in pattern else [(1, "")]:
            action = pattern.replace("{n}", str(number))
            keys = tuple(
                key
                for text in default_binding["keys"]
                if number < 10 and (key := text.replace("{n}", str(number))) not in assigned_keys
            )
            bindings[action] = KeyBinding(
                keys=custom_keys.get(action, keys), description=default_binding["description"].replace("{class}", name)
            )
    return bindings


def rebind_key(action: str, key: str) -> None:
    """Store `key` as the only key of `action`, and remove it from the other custom bindings."""
    remaining_keys = {
        name: tuple(bound_key for bound_key in keys if bound_key != key)
        for name, keys in load_preferences().keys.items()
    }
    save_preferences(keys=remaining_keys | {action: (key,)})


def _get_record_path(name: str) -> Path:
    return platformdirs.user_config_path("napari-rankmix") / f"{name}.json"


def _load_record[RecordT: Record](name: str, record_type: type[RecordT]) -> RecordT:
    try:
        return read_record(_get_record_path(name), record_type)
    except OSError, RankmixError:
        return record_type()


def _save_record(name: str, record: Record) -> None:
    with suppress(OSError):  # An unwritable configuration directory must not stop a review.
        write_record(_get_record_path(name), record)
