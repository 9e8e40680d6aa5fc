"""The stored records from which a cohort is derived. A field that is added later needs a default."""

from msgspec import Struct

from napari_rankmix.domain.cohort import TissueRule
from napari_rankmix.domain.tables import ParsedTable
from napari_rankmix.domain.targets import TargetKind


class Scan(Struct, frozen=True, array_like=True):
    """The link between a slide and its file. The fields are those of `Slide`."""

    slide_id: str
    path: str = ""
    roots: tuple[str, ...] = ()
    fingerprint: str = ""


class StoredFold(Struct, frozen=True, array_like=True):
    """A slide's cross-validation fold, and its patient when the fold was assigned."""

    patient_id: str
    fold: int


class StoredTable(Struct, frozen=True, omit_defaults=True):
    """A parsed table, joined to the slides."""

    parsed: ParsedTable
    slide_ids: tuple[str, ...] = ()
    """The slide of each row; empty for a table of patients, which is joined when the cohort is derived."""
    digest: str = ""
    """The SHA-256 of the file as given; empty for the cohort of format 1."""
    explicit_roles: tuple[str, ...] = ()
    """The roles whose column the user named."""


class TargetSettings(Struct, frozen=True, omit_defaults=True):
    """The user's choices for one target. A field that is None keeps its earlier value."""

    column: str | None = None
    kind: TargetKind | None = None
    negative: str | None = None
    """The negative class, or "" for subtyping. If it is no class, one is chosen by its name."""
    value_map: dict[str, str] | None = None
    tile_classes: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None
    """Classes that exist however few slides the tables give them."""


class CohortChange(Struct, frozen=True, omit_defaults=True):
    """Everything that one command changed. Mappings are by slide id unless stated."""

    slide_roots: tuple[str, ...] = ()
    """Directories to search before the earlier ones."""
    new_slides: tuple[Scan, ...] = ()
    scans: tuple[Scan, ...] = ()
    """New links of existing slides, in order."""
    tables: tuple[StoredTable, ...] = ()
    tissue_rules: dict[str, TissueRule] = {}
    mpp_overrides: dict[str, float] = {}
    """Microns per level-0 pixel that override the file's and those of earlier tables."""
    mpp_defaults: dict[str, float] = {}
    """Microns per level-0 pixel of files that state none, for use if no table or override gives any."""
    withdrawn_slides: dict[str, bool] = {}
    """False reinstates a slide."""
    withdrawn_patients: dict[str, tuple[str, ...] | None] = {}
    """By patient id: their slides at the time. None reinstates a patient."""
    targets: dict[str, TargetSettings] = {}
    """By target name."""
    folds: dict[str, dict[str, StoredFold]] = {}
    """By target name, then by slide id."""
    slurm: dict[str, str | int] = {}
    """Fields of `SlurmSettings`."""
    is_synthetic: bool = False
