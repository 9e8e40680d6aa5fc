"""Encoder presets."""

from typing import Any

from pydantic import Field

from napari_rankmix.domain.recipes import Pooling, Record
from napari_rankmix.domain.resources import read_resource


class Preset(Record):
    """One entry of `resources/encoders.toml`: an encoder's repository, constructor arguments and preprocessing."""

    hub: str
    licence: str = ""
    gated: bool = False
    tried: bool = False
    swiglu: bool = False
    pooling: Pooling = "model"
    tile_px: int | None = None
    """The input size, if not the one that the model's configuration implies."""
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)


def load_presets() -> dict[str, Preset]:
    """Return the presets by encoder name."""
    return {name: Preset(**values) for name, values in read_resource("encoders").items()}
