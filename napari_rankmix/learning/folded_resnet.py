"""A timm ResNet for inference, with batch norm folded into the convolutions and the shortcut and ReLU fused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from napari_rankmix.learning.device import select_inference_dtype
from napari_rankmix.learning.winograd import WinogradKernel, supports_winograd

Kernel = Callable[[Any, Any], Any]
"""Takes the input and a shortcut to add, or None. It may overwrite the shortcut."""
KernelFactory = Callable[[nn.Conv2d, bool], Kernel]
"""Takes a folded convolution and whether a ReLU follows. Called in the order of execution."""

PLAIN_RESNET_MODULE_NAMES = {
    "ResNet", "Sequential", "BasicBlock", "Bottleneck", "Conv2d", "BatchNorm2d", "ReLU", "MaxPool2d",
    "Identity", "SelectAdaptivePool2d", "AdaptiveAvgPool2d", "Flatten",
}  # fmt: skip


def is_plain_resnet(model: nn.Module) -> bool:
    """Return whether `model` is a timm ResNet made only of the modules that `FoldedResNet` supports."""
    has_only_plain_modules = {type(module).__name__ for module in model.modules()} <= PLAIN_RESNET_MODULE_NAMES
    return has_only_plain_modules and type(model).__name__ == "ResNet" and isinstance(model.conv1, nn.Conv2d)


class FoldedResNet:
    """Map channels-last images to the outputs of the first `stage_count` stages, using kernels of `create_kernel`."""

    def __init__(
        self, model: Any, create_kernel: KernelFactory, pool: Callable[[Any], Any], stage_count: int = 4
    ) -> None:
        self._stem = create_kernel(fuse_conv_bn_eval(model.conv1, model.bn1), True)
        self._pool = pool
        layers = (model.layer1, model.layer2, model.layer3, model.layer4)[:stage_count]
        self._stages = [[_fold_block(block, create_kernel) for block in layer] for layer in layers]

    def __call__(self, x: Any) -> list[Any]:
        return self.run_stages(self.run_stem(x), slice(None))

    def run_stem(self, x: Any) -> Any:
        """Apply the first convolution and the max pool, which give the input of the first stage."""
        return self._pool(self._stem(x, None))

    def run_stages(self, x: Any, stages: slice) -> list[Any]:
        """Return the output of each of `stages`, given the input of the first."""
        # No output is overwritten: every stage after the first starts with a strided shortcut, which makes a copy.
        return [x := _run_blocks(blocks, x) for blocks in self._stages[stages]]


def _fold_block(block: Any, create_kernel: KernelFactory) -> tuple[Kernel | None, list[Kernel]]:
    shortcut = create_kernel(fuse_conv_bn_eval(*block.downsample), False) if block.downsample else None
    pairs = [(getattr(block, f"conv{i}"), getattr(block, f"bn{i}")) for i in "123" if hasattr(block, f"bn{i}")]
    return shortcut, [create_kernel(fuse_conv_bn_eval(*pair), True) for pair in pairs]


def _run_blocks(blocks: list[tuple[Kernel | None, list[Kernel]]], x: Any) -> Any:
    for shortcut, (*inner_kernels, last_kernel) in blocks:
        skip = shortcut(x, None) if shortcut else x
        for kernel in inner_kernels:
            x = kernel(x, None)
        x = last_kernel(x, skip)
    return x


def max_pool(x: Tensor) -> Tensor:
    """Apply ResNet's 3 x 3 pool of stride 2."""
    return F.max_pool2d(x, 3, 2, 1)


def create_float_kernel_factory(device: torch.device, dtype: torch.dtype) -> KernelFactory:
    """Return a factory of the fastest floating-point kernels for `device` and `dtype`: Winograd, oneDNN or torch."""
    use_onednn = (
        device.type == "cpu" and torch.cpu.get_capabilities().get("avx2") and torch.backends.mkldnn.is_available()
    )
    use_onednn = use_onednn and dtype in (torch.float32, select_inference_dtype(device))

    def create_kernel(conv: nn.Conv2d, relu: bool) -> Kernel:
        conv = conv.requires_grad_(False).to(device, dtype)
        if device.type == "cpu" and dtype == torch.float32 and supports_winograd(conv):
            return WinogradKernel(conv, relu)
        return _OneDnnKernel(conv, relu) if use_onednn else _create_torch_kernel(conv, relu)

    return create_kernel


def _create_torch_kernel(conv: nn.Conv2d, relu: bool) -> Kernel:
    conv.weight.data = conv.weight.contiguous(memory_format=torch.channels_last)

    def run_kernel(x: Tensor, skip: Tensor | None) -> Tensor:
        y = conv(x) if skip is None else conv(x).add_(skip)
        return y.relu_() if relu else y

    return run_kernel


@dataclass
class _OneDnnKernel:
    """The operators that torch's own compiler emits on the CPU, without needing a C++ compiler."""

    conv: nn.Conv2d
    relu: bool
    packed_weight: Tensor | None = None

    def __call__(self, x: Tensor, skip: Tensor | None) -> Tensor:
        conv, ops = self.conv, torch.ops.mkldnn
        geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        if self.packed_weight is None:
            self.packed_weight = ops._reorder_convolution_weight(conv.weight, *geometry, list(x.shape))
        operands = x, self.packed_weight, conv.bias, *geometry
        if skip is None:
            return ops._convolution_pointwise(*operands, "relu" if self.relu else "none", [], "")
        skip = skip.contiguous(memory_format=torch.channels_last)
        return ops._convolution_pointwise_.binary(skip, *operands, "add", 1.0, "relu", [], "")
