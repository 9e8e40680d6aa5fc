"""Slide readers, the image pyramid, tissue detection and tiling."""
