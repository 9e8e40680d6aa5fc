"""Format the result of removing a storage entry."""

from napari_rankmix.pipeline.storage import StorageRemoval


def format_storage_removal(result: StorageRemoval) -> str:
    """Return the line that `remove` prints."""
    return f"Removed {result.name}, {result.byte_count / 1e6:,.1f} MB."
