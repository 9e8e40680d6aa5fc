"""Access to the package's data files."""

import tomllib
from importlib.resources import files
from typing import Any


def read_resource_text(name: str) -> str:
    """Return the text of `resources/<name>`."""
    return (files("napari_rankmix_data") / "resources" / name).read_text("utf-8")


def read_resource(name: str) -> dict[str, Any]:
    """Return the parsed content of `resources/<name>.toml`."""
    return tomllib.loads(read_resource_text(f"{name}.toml"))
