"""A 3 x 3 convolution by Winograd's method, for CPUs without native bfloat16.

A 9 x 9 patch gives 7 x 7 outputs for 81 products in place of 441, and ResNet's maps are multiples of 7 wide.
torch has no such kernel for the CPU.
"""

import math
import threading

import torch
from torch import Tensor, nn

INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5, -0.25)
"""Where the polynomials are evaluated, besides infinity. These keep the rounding error small."""
SMALL_PATCH_MIN_CHANNELS = 512
"""From this many channels on, the large patch's filters would take longer to read than to multiply."""
MAX_CHUNK_ELEMENTS = 1 << 21
"""Patch elements in one chunk: enough for an efficient matrix product, and few enough to fit the CPU cache."""


def _create_vandermonde_matrix(side: int, coefficient_count: int) -> Tensor:
    """Return the (side, coefficient_count) matrix that evaluates a polynomial at `side` interpolation points."""
    finite = torch.tensor(INTERPOLATION_POINTS[: side - 1], dtype=torch.float64)[:, None] ** torch.arange(
        coefficient_count
    )
    return torch.cat([finite, torch.eye(coefficient_count, dtype=torch.float64)[-1:]])


def supports_winograd(conv: nn.Conv2d) -> bool:
    """Return whether `conv` is 3 x 3 with stride, padding, dilation and groups all 1."""
    return (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups) == ((3, 3), *[(1, 1)] * 3, 1)


class _ThreadBuffers(threading.local):
    """Two reusable buffers for each thread: a new allocation of this size causes a page fault every 4 kB."""

    def __init__(self) -> None:
        self._buffers = [torch.empty(0), torch.empty(0)]

    def __call__(self, buffer_index: int, *shape: int) -> Tensor:
        if len(self._buffers[buffer_index]) < math.prod(shape):
            self._buffers[buffer_index] = torch.empty(math.prod(shape))
        return self._buffers[buffer_index][: math.prod(shape)].view(shape)


_get_buffer = _ThreadBuffers()


class WinogradKernel:
    """A float32 CPU `Kernel` for a `conv` that `supports_winograd`, on (n, channels, height, width) inputs."""

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        self._block_size = 4 if conv.in_channels >= SMALL_PATCH_MIN_CHANNELS else 7
        side = self._block_size + 2
        self._input_transform = _create_vandermonde_matrix(side, side).inverse().T.float().contiguous()
        self._output_transform = _create_vandermonde_matrix(side, self._block_size).T.float().contiguous()
        filter_transform = torch.kron(_create_vandermonde_matrix(side, 3), _create_vandermonde_matrix(side, 3)).float()
        self._filters = (filter_transform @ conv.weight.permute(2, 3, 1, 0).reshape(9, -1)).view(
            side**2, conv.in_channels, -1
        )
        self._bias = torch.zeros(conv.out_channels) if conv.bias is None else conv.bias.detach()
        self._relu = relu

    @torch.inference_mode()
    def __call__(self, x: Tensor, skip: Tensor | None) -> Tensor:
        (image_count, channels, height, width), block_size = x.shape, self._block_size
        block_rows, block_columns = -(-height // block_size), -(-width // block_size)
        output_blocks = torch.empty(
            image_count, block_rows, block_size, block_columns, block_size, self._filters.shape[2]
        )
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // (block_rows * block_columns * len(self._filters) * channels))
        for images, target in zip(
            x.permute(0, 2, 3, 1).split(chunk_size), output_blocks.split(chunk_size), strict=True
        ):
            self._convolve(images, target)
        y = output_blocks.view(image_count, block_size * block_rows, block_size * block_columns, -1)[
            :, :height, :width
        ].permute(0, 3, 1, 2)
        y = y if skip is None else y.add_(skip)
        return y.relu_() if self._relu else y

    def _convolve(self, images: Tensor, target: Tensor) -> None:
        image_count, height, width, channels = images.shape
        _, block_rows, block_size, block_columns, _, out_channels = target.shape
        block_count = image_count * block_rows * block_columns
        side = block_size + 2
        input_transform = self._input_transform
        output_transform = self._output_transform
        padded = _get_buffer(
            0, image_count, block_size * block_rows + 2, block_size * block_columns + 2, channels
        ).zero_()
        padded[:, 1 : height + 1, 1 : width + 1] = images
        patches = _get_buffer(1, side, side, image_count, block_rows, block_columns, channels)
        patches.copy_(padded.unfold(1, side, block_size).unfold(2, side, block_size).permute(4, 5, 0, 1, 2, 3))
        intermediate = torch.mm(
            input_transform, patches.view(side, -1), out=_get_buffer(0, side, side * block_count * channels)
        )
        transformed = _get_buffer(1, side, side, block_count * channels)
        torch.bmm(input_transform.expand(side, -1, -1), intermediate.view(side, side, -1), out=transformed)
        products = torch.bmm(
            transformed.view(-1, block_count, channels),
            self._filters,
            out=_get_buffer(0, side**2, block_count, out_channels),
        )
        intermediate = torch.mm(
            output_transform, products.view(side, -1), out=_get_buffer(1, block_size, side * block_count * out_channels)
        )
        blocks = _get_buffer(0, block_size, block_size, block_count * out_channels)
        torch.bmm(output_transform.expand(block_size, -1, -1), intermediate.view(block_size, side, -1), out=blocks)
        output_view = blocks.view(block_size, block_size, image_count, block_rows, block_columns, out_channels).permute(
            2, 3, 0, 4, 1, 5
        )
        torch.add(output_view, self._bias, out=target)
