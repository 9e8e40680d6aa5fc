"""The folded ResNet in 8-bit integers, on the oneDNN operators that torch ships."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.learning.folded_resnet import FoldedResNet, Kernel, create_float_kernel_factory, max_pool

INPUT_RANGE = 2.7
"""Covers every pixel value under ImageNet's normalisation."""


class QuantizedTensor(NamedTuple):
    """A uint8 tensor that represents `(values - zero_point) * scale`."""

    values: Tensor
    scale: float
    zero_point: int


def has_vnni() -> bool:
    """Return whether the CPU has the VNNI instructions, which accelerate 8-bit convolutions."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_vnni") or capabilities.get("avx_vnni"))


def measure_activation_ranges(model: nn.Module, images: Tensor) -> tuple[float, ...]:
    """Return the quantisation range of each convolution's output, in execution order, from normalised `images`."""
    ranges: list[float] = []
    create_kernel = create_float_kernel_factory(torch.device("cpu"), torch.float32)

    def create_recording_kernel(conv: nn.Conv2d, relu: bool) -> Kernel:
        kernel = create_kernel(conv, relu)

        def run_kernel(x: Tensor, skip: Tensor | None) -> Tensor:
            y = kernel(x, skip)
            ranges.append(float(f"{y.abs().amax(dim=(1, 2, 3)).quantile(0.9):.3g}"))
            return y

        return run_kernel

    with torch.inference_mode():
        FoldedResNet(model, create_recording_kernel, max_pool)(images)
    return tuple(ranges)


def build_int8_resnet(model: nn.Module, ranges: Sequence[float], stage_count: int) -> Callable[[Tensor], list[Tensor]]:
    """Return a function from normalised images to the float32 outputs of the first `stage_count` stages."""
    if not torch.cpu.get_capabilities().get("avx2"):
        raise RankmixError(
            "Cannot use int8=True: 8-bit encoding needs an x86 processor with AVX2. Embed with --no-int8, then retrain."
        )
    range_iterator = iter(ranges)
    network = FoldedResNet(
        model,
        lambda conv, relu: _Int8Kernel(conv, relu, next(range_iterator)),
        lambda x: x._replace(values=_max_pool_bytes(x.values)),
        stage_count,
    )

    def run_network(images: Tensor) -> list[Tensor]:
        scale = INPUT_RANGE / 127
        outputs = network(QuantizedTensor(images.div(scale).add_(128.5).clamp_(0, 255).to(torch.uint8), scale, 128))
        return [output.values * output.scale for output in outputs]

    return run_network


def _max_pool_bytes(x: Tensor) -> Tensor:
    """Apply `max_pool` to channels-last bytes, which torch's kernel refuses for maps of over 255 values."""
    values = x.permute(0, 2, 3, 1)
    for _ in range(2):
        even, odd = values[:, ::2], values[:, 1::2]
        pooled = even.clone()
        torch.maximum(even[:, : odd.shape[1]], odd, out=pooled[:, : odd.shape[1]])
        torch.maximum(pooled[:, 1:], odd[:, : even.shape[1] - 1], out=pooled[:, 1:])
        values = pooled.transpose(1, 2)
    return values.permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)


class _Int8Kernel:
    def __init__(self, conv: nn.Conv2d, relu: bool, magnitude: float) -> None:
        weight = conv.weight.detach()
        self._scales = weight.abs().amax(dim=(1, 2, 3)).clamp_min(1e-8) / 127
        self._weight = (weight / self._scales[:, None, None, None]).round().to(torch.int8)
        # Without VNNI, x86 adds pairs of products in 16 bits. Splitting each weight in two prevents saturation.
        self._splits_weights = not has_vnni()
        if self._splits_weights:
            self._weight = torch.stack([self._weight // 2, self._weight - self._weight // 2], dim=2).flatten(1, 2)
        self._weight_zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self._bias = None if conv.bias is None else conv.bias.detach()
        self._geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        self._activation = "relu" if relu else "none"
        self._output_quantization = (magnitude / 255, 0) if relu else (magnitude / 127, 128)
        self._packed_weight: Tensor | None = None

    def __call__(self, x: QuantizedTensor, skip: QuantizedTensor | None) -> QuantizedTensor:
        ops = torch.ops.onednn
        if self._splits_weights:
            by_pixel = x.values.permute(0, 2, 3, 1)
            x = x._replace(values=torch.stack([by_pixel, by_pixel], dim=4).flatten(3).permute(0, 3, 1, 2))
        if self._packed_weight is None:
            self._packed_weight = ops.qconv_prepack(
                self._weight, self._scales, x.scale, x.zero_point, *self._geometry, list(x.values.shape)
            )
        operands = *x, self._packed_weight, self._scales, self._weight_zero_points
        settings = self._bias, *self._geometry, *self._output_quantization, None
        if skip is None:
            y = ops.qconv2d_pointwise(*operands, *settings, self._activation, [], "")
        else:
            sum_settings = skip.scale, skip.zero_point, "sum", None
            y = ops.qconv2d_pointwise.binary(*operands, skip.values, *settings, *sum_settings, self._activation, [], "")
        return QuantizedTensor(y, *self._output_quantization)
