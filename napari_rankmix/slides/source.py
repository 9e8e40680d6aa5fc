"""The interface between slide formats and the pyramid."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL import Image

from napari_rankmix.domain.geometry import Pixels

BACKGROUND_VALUE = 255
"""The fill value of unscanned, transparent and corrupt areas."""
MAX_SIDE_PX = 2_000_000
MAX_BLOCK_PIXELS = 300_000_000
PLAUSIBLE_MPP = (0.05, 10.0)
"""Outside this range a resolution tag is a writer's default, such as 72 dpi, and not a measurement."""


class StoredLevel(Protocol):
    """One resolution of a file, as a grid of blocks. Safe to read from several threads."""

    size: tuple[int, int]
    """(width, height) in its own pixels."""
    block_size: tuple[int, int]
    """(width, height) of a block, in the same pixels."""

    def read_blocks(self, cells: Sequence[tuple[int, int]], reduction: int) -> Iterator[Pixels | None]:
        """Yield each (column, row) block of `cells`, downsampled by `reduction` (1, 2, 4 or 8), or None if corrupt.

        Blocks on the right and bottom edges may be cropped or padded.
        """


@dataclass(frozen=True)
class SlideSource:
    """An opened slide file. Label and macro images and free-text header fields are never read into it."""

    levels: dict[int, StoredLevel]
    """Keyed by downsample, which is a power of two. The key 1 is always present."""
    mpp: float | None = None
    objective: float | None = None
    icc_profile: bytes | None = None
    origin: tuple[int, int] = (0, 0)
    """The corner of the scanned area in level-0 pixels, which is QuPath's (0, 0)."""
    scanned_size: tuple[int, int] | None = None
    """(width, height) of the scanned area in level-0 pixels; None if the format states no bounds."""


def get_plausible_mpp(mpp_x: float | str | None, mpp_y: float | str | None) -> float | None:
    """Return `mpp_x` in um/px if it is within `PLAUSIBLE_MPP` and within 5% of `mpp_y`, otherwise None."""
    if mpp_x is None or mpp_y is None:
        return None
    is_plausible = PLAUSIBLE_MPP[0] <= float(mpp_x) <= PLAUSIBLE_MPP[1] and math.isclose(
        float(mpp_x), float(mpp_y), rel_tol=0.05
    )
    return float(mpp_x) if is_plausible else None


def check_size(size: tuple[int, int], block_size: tuple[int, int] = (1, 1)) -> None:
    """Raise `ValueError` if the (width, height) `size` or `block_size` is empty or exceeds its limit."""
    if not all(0 < side <= MAX_SIDE_PX for side in size):
        raise ValueError(f"image size is {size[0]} x {size[1]} pixels, and the limit is 1 to {MAX_SIDE_PX:,} per side")
    if not 0 < block_size[0] * block_size[1] <= MAX_BLOCK_PIXELS:
        raise ValueError(
            f"block size is {block_size[0]} x {block_size[1]} pixels, expected 1 to {MAX_BLOCK_PIXELS:,} in total"
        )


def index_by_downsample(levels: Sequence[StoredLevel]) -> dict[int, StoredLevel]:
    """Return `levels`, given finest first, keyed by their power-of-two downsample.

    A ratio of sizes such as 16.0018 comes from rounding or from padding to a multiple of the block size; using it
    would shift the far corner. Levels at other ratios are omitted, and the pyramid computes from finer ones.
    """
    full_size = levels[0].size
    level_by_downsample = {1: levels[0]}
    for level in levels[1:]:
        factors = (2**exponent for exponent in range(max(level_by_downsample).bit_length(), 22))
        if factor := next(
            (candidate for candidate in factors if _matches_downsample(full_size, level, candidate)), None
        ):
            level_by_downsample[factor] = level
    return level_by_downsample


def _matches_downsample(full_size: tuple[int, int], level: StoredLevel, factor: int) -> bool:
    axes = list(zip(full_size, level.size, level.block_size, strict=True))
    if all(abs(full_side / factor - side) < 2 for full_side, side, _ in axes):
        return True
    has_integer_ratio = (
        full_size[0] % level.size[0] == 0 and full_size[0] * level.size[1] == full_size[1] * level.size[0]
    )
    return not has_integer_ratio and all(
        side == math.ceil(full_side / factor / block_side) * block_side for full_side, side, block_side in axes
    )


def convert_to_rgb(samples: np.ndarray) -> Pixels:
    """Convert (height, width, 1, 3 or 4) uint8 or uint16 samples to uint8 RGB, compositing alpha over white."""
    pixels = (samples >> 8).astype(np.uint8) if samples.dtype.itemsize == 2 else samples
    if pixels.shape[2] == 3:
        return pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, (BACKGROUND_VALUE,) * 4), image))[..., :3]


def check_samples(dtype: np.dtype | None, channel_count: int) -> None:
    """Raise `ValueError` unless `convert_to_rgb` supports `dtype` and `channel_count`."""
    if dtype is None or dtype.kind != "u" or dtype.itemsize > 2 or channel_count not in (1, 3, 4):
        raise ValueError(f"image has {channel_count} channels of {dtype}, expected 8- or 16-bit RGB or greyscale")


def downsample_pixels(pixels: Pixels, factor: int) -> Pixels:
    """Return the mean of each `factor` x `factor` square of `pixels`."""
    return pixels if factor == 1 else np.asarray(Image.fromarray(pixels).reduce(factor))
