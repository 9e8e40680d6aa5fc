"""The file `project.toml`, which marks a project directory and states its format."""

import tomllib
from collections.abc import Sequence
from pathlib import Path

import tomli_w
from pydantic import Field, ValidationError

from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.cohort_changes import CohortChange
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.recipes import Record, SlurmSettings
from napari_rankmix.project.serialization import CorruptFileError

FORMAT_VERSION = 2
SETTINGS_FILE_NAME = "project.toml"


class Settings(Record):
    """The content of `project.toml`. The cohort log's later values override `slide_roots`, `synthetic` and `slurm`."""

    format: int = 1
    migrated: bool = False
    """Whether the project was created in format 1, so that `cohort.csv` precedes the cohort log."""
    classes: tuple[str, ...] = ()
    """The classes of `cohort.csv`."""
    negative: str | None = None
    slide_roots: tuple[str, ...] = ()
    """Directories searched for slides, in order. Relative paths are resolved against the project directory."""
    synthetic: bool = False
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)

    @property
    def has_format_1_cohort(self) -> bool:
        """Whether `cohort.csv` is the first change of the cohort."""
        return self.format == 1 or self.migrated

    def apply_changes(self, changes: Sequence[CohortChange]) -> Settings:
        """Return these settings with the values of `changes`, which are ordered oldest first."""
        roots = [root for change in reversed(changes) for root in change.slide_roots]
        slurm_values = {name: value for change in changes for name, value in change.slurm.items()}
        updates = {
            "slide_roots": tuple(dict.fromkeys([*roots, *self.slide_roots])),
            "synthetic": self.synthetic or any(change.is_synthetic for change in changes),
            "slurm": self.slurm.with_updates(**slurm_values),
        }
        return self.model_copy(update=updates)


def read_settings(project_directory: Path) -> Settings:
    """Return the stored settings. Raise `RankmixError` if they are missing, corrupt or of a newer format."""
    if not (path := project_directory / SETTINGS_FILE_NAME).is_file():
        raise RankmixError(f"{path.parent} is not a RankMix project. Check the path, or make one with rankmix init.")
    try:
        values = tomllib.loads(path.read_text("utf-8"))
        if values["format"] > FORMAT_VERSION:
            raise RankmixError(
                f"{path.parent} has format {values['format']}, from a newer release. Upgrade napari-rankmix."
            )
        return Settings.model_validate(values)
    except ValidationError, ValueError, TypeError, KeyError:
        raise CorruptFileError(path) from None


def write_current_format(project_directory: Path) -> None:
    """Create `project.toml`, or migrate it to `FORMAT_VERSION`, by one rename. Concurrent callers write equal bytes."""
    path = project_directory / SETTINGS_FILE_NAME
    if not path.exists():
        write_atomically(path, tomli_w.dumps({"format": FORMAT_VERSION}))
    elif (settings := read_settings(project_directory)).format < FORMAT_VERSION:
        migrated_settings = settings.with_updates(format=FORMAT_VERSION, migrated=True)
        write_atomically(path, tomli_w.dumps(migrated_settings.model_dump(exclude_none=True)))
