"""The tile encoder: from pixels to feature vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.learning.device import select_device, select_inference_dtype
from napari_rankmix.learning.folded_resnet import FoldedResNet, create_float_kernel_factory, is_plain_resnet, max_pool
from napari_rankmix.learning.int8_resnet import build_int8_resnet
from napari_rankmix.learning.stage_pooling import POOLED_STAGE_COUNT, compute_statistics_map, pool_statistics


def normalize_pixels(pixels: np.ndarray, recipe: FeatureRecipe, device: torch.device) -> Tensor:
    """Map (n, rows, columns, RGB) bytes to (n, RGB, rows, columns) channels-last floats, normalised for `recipe`."""
    return _normalize(torch.tensor(pixels, device=device), *_create_normalization(recipe, device))


def _create_normalization(recipe: FeatureRecipe, device: torch.device) -> tuple[Tensor, Tensor]:
    return 255 * torch.tensor(recipe.std, device=device), 255 * torch.tensor(recipe.mean, device=device)


def _normalize(pixels: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    images, width = pixels.contiguous().float(), pixels.shape[2]
    # Whole rows at a time: broadcasting over a last axis of three is not vectorised.
    images.flatten(2).sub_(offset.repeat(width)).div_(scale.repeat(width))
    return images.permute(0, 3, 1, 2)


def _convert_matrix_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Store in `dtype` the weights that autocast would convert for every batch. Norms and residuals stay float32."""
    for module in model.modules():
        if type(module) in (nn.Linear, nn.Conv2d):
            module.to(dtype)


class Encoder:
    """A timm model without its classifier, optimised for inference on one device.

    On the CPU threads may share it; on a GPU one thread uses it. A model that is not a plain ResNet is moved to
    `device` and converted in place.
    """

    def __init__(
        self, model: Any, recipe: FeatureRecipe, dtype: torch.dtype | None = None, device: torch.device | None = None
    ) -> None:
        self.recipe = recipe
        self.device = torch.device("cpu") if recipe.int8_ranges else device or select_device()
        # Small batches fit the CPU cache; a GPU needs large ones for full throughput.
        self.batch_size = 8 if self.device.type == "cpu" else 64
        self._dtype = dtype or select_inference_dtype(self.device)
        self._model = model.eval().requires_grad_(False)
        self._scale, self._offset = _create_normalization(recipe, self.device)
        self.is_resnet = is_plain_resnet(model)
        self._pools_stages = recipe.pooling == "stages"
        if self._pools_stages and not self.is_resnet:
            raise RankmixError(f"Invalid encoder={recipe.encoder!r}: this preset needs the weights of a plain ResNet.")
        stage_count = POOLED_STAGE_COUNT if self._pools_stages else 4
        self._stages: Callable[[Tensor], list[Tensor]]
        if recipe.int8_ranges:
            self._stages = build_int8_resnet(model, recipe.int8_ranges, stage_count)
        elif self.is_resnet:
            self._stages = self._build_folded_stages(model, stage_count)
        else:
            if self.device.type != "cpu":
                _convert_matrix_weights(model, self._dtype)
            model.to(self.device, memory_format=torch.channels_last)
        if self.is_resnet and self.device.type == "cpu":
            # Weights are packed for the first shape seen; fixing it makes features independent of slide order.
            self(np.zeros((self.batch_size, recipe.tile_px, recipe.tile_px, 3), np.uint8))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Map (n, rows, columns, RGB) bytes to (n, d) float32 features."""
        return self.encode_tensor(torch.tensor(pixels, device=self.device)).cpu().numpy()

    @torch.inference_mode()
    def encode_tensor(self, pixels: Tensor) -> Tensor:
        """Map (n, rows, columns, RGB) bytes on the device to (n, d) float32, without synchronising the device."""
        return self._forward(pixels)[0]

    @torch.inference_mode()
    def encode_with_feature_map(self, pixels: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the (n, d) features of (n, rows, columns, RGB) bytes, and the feature map or tokens before pooling.

        The spatial mean of an (n, d, height, width) map equals the features.
        """
        features, outputs = self._forward(torch.tensor(pixels, device=self.device))
        return features, compute_statistics_map(outputs) if self._pools_stages else outputs[-1].float()

    def _forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        images = _normalize(pixels, self._scale, self._offset)
        if self.is_resnet:
            outputs = self._stages(images)
            return pool_statistics(outputs) if self._pools_stages else outputs[-1].float().mean(dim=(2, 3)), outputs
        with torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32):
            unpooled = self._model.forward_features(images)
            return self._pool_features(unpooled).float(), [unpooled]

    def _build_folded_stages(self, model: Any, stage_count: int) -> Callable[[Tensor], list[Tensor]]:
        network = FoldedResNet(model, create_float_kernel_factory(self.device, self._dtype), max_pool, stage_count)
        if self.device.type != "cpu":
            return lambda images: network(images.to(self._dtype))
        group_size = 4 if self._pools_stages else 1

        def run_stem(images: Tensor) -> Tensor:
            """Process `group_size` images at a time: the activations of a whole batch would cause page faults."""
            return torch.cat([network.run_stem(group.to(self._dtype)) for group in images.split(group_size)])

        if self._pools_stages:
            self.batch_size = 16
        if self._dtype != torch.float32 or self._pools_stages:
            return lambda images: network.run_stages(run_stem(images), slice(None))

        def run_in_groups(images: Tensor) -> list[Tensor]:
            early_outputs = [network.run_stages(run_stem(group), slice(2))[-1] for group in images.split(4)]
            return network.run_stages(torch.cat(early_outputs), slice(2, None))

        # The Winograd filters of the late stages are large: a larger batch amortises reading them.
        self.batch_size = 16
        return run_in_groups

    def _pool_features(self, unpooled: Tensor) -> Tensor:
        if self.recipe.pooling == "model":
            return self._model.forward_head(unpooled, pre_logits=True)
        if self.recipe.pooling == "cls":
            return unpooled[:, 0]
        return torch.cat([unpooled[:, 0], unpooled[:, self._model.num_prefix_tokens :].mean(dim=1)], dim=1)
