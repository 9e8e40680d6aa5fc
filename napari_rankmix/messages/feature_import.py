"""Format the result of importing features. Separate from `imports`, so that the window does not import torch."""

from napari_rankmix.domain.formatting import format_count, format_truncated_list
from napari_rankmix.pipeline.imports.features import FeatureImport


def format_feature_import(result: FeatureImport) -> list[str]:
    """Return the lines that `import features` prints. The last one gives the totals."""
    lines = list(result.errors)
    if result.inferred_size_ids:
        lines.append(
            f"The tile size of {format_truncated_list(result.inferred_size_ids)} was taken from their spacing. "
            "If tiles overlap, give --tile-size."
        )
    if result.uncalibrated_ids:
        lines.append(
            f"{format_truncated_list(result.uncalibrated_ids)} have no map, because they have no pixel size. "
            "Add slides or an mpp column, and import again."
        )
    if result.missing_ids:
        lines.append(f"Still without features: {format_truncated_list(result.missing_ids)}.")
    return [*lines, f"Imported {format_count(result.bag_count, 'bag')} of {result.signature}."]
