"""Blur and fade augmentation, used to estimate the feature directions caused by defocus and weak staining."""

import numpy as np
from PIL import Image, ImageFilter

from napari_rankmix.domain.geometry import Pixels

MAX_BLUR_PX = 2.0
MAX_FADE_FRACTION = 0.5


def blur_and_fade(tiles: Pixels, rng: np.random.Generator, max_blur_px: float = MAX_BLUR_PX) -> Pixels:
    """Apply a random Gaussian blur, with sigma up to `max_blur_px`, and a random blend with white to each tile.

    `tiles` and the result are (n, height, width, 3) uint8.
    """

    def augment_tile(tile: Pixels) -> Image.Image:
        blurred = Image.fromarray(tile).filter(ImageFilter.GaussianBlur(rng.uniform(0, max_blur_px)))
        return Image.blend(blurred, Image.new("RGB", blurred.size, "white"), rng.uniform(0, MAX_FADE_FRACTION))

    return np.stack([np.asarray(augment_tile(tile)) for tile in tiles])
