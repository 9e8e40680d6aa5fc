"""Validated, immutable configuration records."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from napari_rankmix.domain.digests import compute_digest
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.resources import read_resource

DEFAULT_ENCODER = "resnet18-fast"
PAPER_ENCODER = "resnet18"
"""The network used in the papers, and the initialization of `cnn` members."""
DEFAULT_TILE_UM = 112.0
Fraction = Annotated[float, Field(gt=0, le=1)]
OneLine = Annotated[str, Field(pattern=r"^[^\r\n]*$")]
"""Text for a batch script directive, where a second line would be executed."""
Pooling = Literal["model", "cls", "cls+mean", "stages"]
"""`stages`: the channel means and standard deviations of each of a ResNet's first three stages."""
Seed = Annotated[int, Field(ge=0, lt=2**31)]


def _drop_none_values(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def map_to_key(key: str) -> Any:
    """Return `Annotated` metadata that reads and writes a `Record` field under the stored `key`."""
    return Field(validation_alias=key, serialization_alias=key)


class Record(BaseModel):
    """Immutable data that is stored as JSON."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    DIGEST_KEYS: ClassVar[tuple[str, ...]] = ()
    """The keys that format 1 hashed, in its order. A new field is never added here, and needs a default."""

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        """Build a record from user `options`, or raise `RankmixError`. None selects the default."""
        return cls._validate_values(_drop_none_values(options))

    def with_updates(self, **options: Any) -> Self:
        """Return a validated copy with the `options` that are not None replaced."""
        return self._validate_values(vars(self) | _drop_none_values(options))

    @classmethod
    def _validate_values(cls, values: dict[str, Any]) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = str(first_error["loc"][0]) if first_error["loc"] else "settings"
            reason = first_error["msg"].replace("Input should", "must", 1)
            raise RankmixError(f"Invalid {name}={first_error['input']!r}: {reason}.") from None

    def compute_digest(self) -> str:
        """Return the name of this record's directory; see `compute_digest`."""
        return compute_digest(self)


class FeatureRecipe(Record):
    """All parameters that determine a tile's features. Bags of different recipes are never combined."""

    DIGEST_KEYS = (
        "encoder", "weights_sha256", "licence", "pooling", "mean", "std", "tile_um", "tile_px", "min_tissue",
        "stain", "icc", "int8_ranges", "transductive", "imported_width",
    )  # fmt: skip

    encoder: str = PAPER_ENCODER
    weights_sha256: str = ""
    licence: str = ""
    pooling: Pooling = "model"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    tile_um: float = Field(default=DEFAULT_TILE_UM, ge=8, le=4000)
    tile_px: int = Field(default=224, ge=32, le=1024)
    min_tissue: Fraction = 0.25
    stain: Literal["none", "macenko", "reinhard"] = "none"
    icc: bool = False
    int8_ranges: tuple[float, ...] = ()
    """Activation ranges of the 8-bit encoder; empty for floating point."""
    transductive: bool = False
    """The encoder was trained on this cohort's own pixels."""
    imported_width: int | None = None
    """The feature count of imported features; `encoder` is then the other tool's name for them."""

    def get_tiling_options(self) -> dict[str, Any]:
        """Return the options that are independent of the encoder."""
        return self.model_dump(include={"tile_um", "min_tissue", "stain", "icc"})


StudyName = Literal["noise", "one-class", "transfer", "grades", "qc", "stain"]
BackboneName = Literal["dsmil", "frmil", "abmil"]
MixName = Literal[
    "rankmix", "rankmix-teacher", "rankmix-distill", "rankmix-scratch", "direct", "shrink", "duplicate", "random",
    "remix-append", "remix-replace", "remix-interpolate", "remix-covary", "none",
]  # fmt: skip


class PresetRecipe(Record):
    """A recipe with named presets in `resources/recipes.toml`."""

    @classmethod
    def from_preset(cls, name: str | None = None, **options: Any) -> Self:
        """Return preset `name` overridden by `options`. A `max_*` value of 0 disables that limit."""
        presets = read_resource("recipes")[cls.__name__]
        if (name := name or "default") not in presets:
            raise RankmixError(f"There is no recipe {name}. Choose from {', '.join(presets)}.")
        values = presets[name] | _drop_none_values(options)
        disabled_limits = {key: None for key, value in values.items() if key.startswith("max_") and value == 0}
        return cls._validate_values(values | disabled_limits)


class TrainRecipe(PresetRecipe):
    """Hyperparameters of the slide models. The defaults are the `default` preset."""

    DIGEST_KEYS = (
        "model", "mix", "target", "poor_from", "seed", "epochs", "max_steps", "members", "learning_rate",
        "weight_decay", "dropout", "standardise", "warm_start", "max_tiles", "memory_mb",
    )  # fmt: skip

    model: BackboneName = "dsmil"
    mix: MixName = "rankmix"
    target: str = Field(default="label", min_length=1)
    """The name of the target that the models predict."""
    poor_from: Literal["2", "3", "unusable"] = "3"
    """With the quality target, the best grade that counts as poor."""
    seed: Seed = 0
    epochs: int = Field(default=4, ge=1, le=10_000)
    """Per training stage."""
    max_steps: int | None = Field(default=160, ge=1)
    """Per training stage, divided among its epochs; None for one step per training slide and epoch."""
    members: int = Field(default=3, ge=1, le=3)
    """Replicas per fold, each validated on a different third of the fold's training patients."""
    learning_rate: float = Field(default=2e-4, gt=0, le=1)
    weight_decay: float = Field(default=5e-3, ge=0, le=1)
    dropout: float = Field(default=0.2, ge=0, le=0.9)
    standardise: bool = True
    warm_start: bool = True
    max_tiles: int | None = Field(default=256, ge=8)
    """Rows of a typical bag that the backbone pools; None for all. The tile scorer always receives all rows."""
    memory_mb: int = Field(default=2048, ge=64)
    """The cache limit for the rows that backbones train on; other rows are reread from disk."""


class EnsembleRecipe(PresetRecipe):
    """Hyperparameters of a NoisyEnsemble."""

    DIGEST_KEYS = (
        "members", "size", "noise", "one_class", "tiles_per_patient", "epochs", "train_site", "target_accuracy",
        "trunk", "tile_um", "tile_px", "seed",
    )  # fmt: skip

    members: Literal["heads", "cnn"] = "heads"
    size: int = Field(default=15, ge=1, le=99)
    noise: float = Field(default=0.15, ge=0, lt=0.5)
    one_class: bool = True
    """Keep one class of each training patient."""
    tiles_per_patient: int = Field(default=40, ge=1)
    epochs: int = Field(default=10, ge=1, le=1000)
    train_site: str | None = None
    target_accuracy: Fraction = 0.95
    trunk: str | None = None
    """The network that initializes `cnn` members; None for `PAPER_ENCODER`."""
    tile_um: float | None = Field(default=None, ge=8, le=4000)
    tile_px: int | None = Field(default=None, ge=32, le=1024)
    """With `tile_um`, the input of a `cnn` member, centered on each tile; None for the embedded tile."""
    seed: Seed = 0


class PretrainRecipe(Record):
    """Hyperparameters of SimCLR on the cohort's tiles, with the RankMix paper's optimizer."""

    DIGEST_KEYS = (
        "epochs", "batch", "tile_px", "tiles_per_slide", "learning_rate", "weight_decay", "temperature", "seed",
    )  # fmt: skip

    epochs: int = Field(default=100, ge=1)
    batch: int = Field(default=512, ge=2)
    tile_px: int = Field(default=224, ge=32, le=1024)
    tiles_per_slide: int = Field(default=500, ge=1)
    learning_rate: float = Field(default=1e-4, gt=0)
    weight_decay: float = Field(default=1e-5, ge=0)
    temperature: float = Field(default=0.5, gt=0)
    seed: Seed = 0


class SlurmSettings(Record):
    """The resources that each task of a Slurm job array requests."""

    partition: OneLine | None = None
    account: OneLine | None = None
    minutes: int = Field(default=240, ge=1)
    memory_gb: int | None = Field(default=None, ge=1)
    cpus: int = Field(default=4, ge=1)
    gpus: int = Field(default=0, ge=0)
    tasks: int = Field(default=16, ge=1, le=1000)
    """The maximum task count of one array."""
