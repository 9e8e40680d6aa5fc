"""Messages about embedding slides and pretraining an encoder."""

from typing import TYPE_CHECKING

from napari_rankmix.domain.formatting import format_count

if TYPE_CHECKING:  # These modules import torch, and the command line imports this one at startup.
    from napari_rankmix.pipeline.extraction.embed import EmbeddingResult, SkippedTiles
    from napari_rankmix.pipeline.extraction.pretrain import PretrainingResult


def format_embedding_result(result: EmbeddingResult | None) -> list[str]:
    """Return a message for each slide with an error, any performance advice, and the totals.

    `result` is None if the project's features are imported.
    """
    if result is None:
        return ["The project uses imported features. Give --encoder to embed its slides here instead."]
    messages = [error if isinstance(error, str) else _format_skipped_tiles(error) for error in result.slide_errors]
    if result.is_int8_without_vnni:
        messages.append("This processor lacks VNNI, so 8 bits are slower here than --no-int8.")
    if result.device_advice:
        messages.append(result.device_advice)
    totals = f"{result.bag_count} of {result.slide_count} have features, {result.tile_count:,} tiles in all"
    return [*messages, f"Embedded {format_count(result.embedded_count, 'slide')}; {totals}."]


def format_pretraining_result(result: PretrainingResult) -> list[str]:
    """Return a message for each slide that could not be read, and the command that uses the new encoder."""
    command = f"rankmix embed PROJECT --encoder {result.encoder_directory}"
    return [*result.error_messages, f"Pretrained on {result.tile_count:,} tiles. Use it with: {command}"]


def _format_skipped_tiles(skipped: SkippedTiles) -> str:
    return f"{skipped.file_name}: skipped {format_count(skipped.tile_count, 'damaged tile')}. Copy it again to use all."
