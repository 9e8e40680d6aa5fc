"""`cnn` ensemble members: an ImageNet ResNet18 and a dense head, with every layer trained."""

import copy
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_rankmix.analysis.abstention import compute_balanced_accuracy
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.learning.device import select_device
from napari_rankmix.learning.encoder import Encoder, normalize_pixels
from napari_rankmix.learning.ensemble_heads import BATCH_SIZE, HIDDEN_SIZE, LEARNING_RATE
from napari_rankmix.learning.member_sampling import MemberSample, TilePool, compute_class_weights

TileReader = Callable[[np.ndarray], np.ndarray]
"""Maps (n,) indices into a `TilePool` to (n, rows, columns, RGB) bytes."""


class CnnMember(nn.Module):
    """A trainable copy of the timm model `trunk` with a classification head, on the selected device."""

    def __init__(self, trunk: Any, recipe: FeatureRecipe, class_count: int) -> None:
        super().__init__()
        self.recipe = recipe
        self.trunk = copy.deepcopy(trunk).requires_grad_(True)
        self.head = nn.Sequential(
            nn.Linear(trunk.num_features, HIDDEN_SIZE), nn.ReLU(), nn.Dropout(0.5), nn.Linear(HIDDEN_SIZE, class_count)
        )
        self.to(select_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pixels: np.ndarray) -> Tensor:
        """Map (n, rows, columns, RGB) bytes to (n, classes) logits."""
        return self.head(self.trunk(normalize_pixels(pixels, self.recipe, select_device())))

    def build_inference_model(self) -> tuple[Encoder, nn.Module]:
        """Return a copy of the current weights as an `Encoder` and a frozen head."""
        return Encoder(copy.deepcopy(self.trunk), self.recipe), copy.deepcopy(self.head).eval().requires_grad_(False)

    def build_classifier(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from (n, rows, columns, RGB) bytes to (n,) class indices. It is thread-safe on the CPU."""
        encoder, head = self.build_inference_model()
        return lambda pixels: head(encoder.encode_with_feature_map(pixels)[0].clone()).argmax(dim=1).cpu().numpy()

    def fit(
        self,
        read_tiles: TileReader,
        pool: TilePool,
        sample: MemberSample,
        epoch_count: int,
        rng: np.random.Generator,
        report_progress: Callable[[float], None],
    ) -> None:
        """Train on `sample` with Adamax, and keep the weights of the epoch with the best validation accuracy.

        `report_progress` receives the completed fraction before each step.
        """
        optimizer = torch.optim.Adamax(self.parameters(), LEARNING_RATE)
        labels = torch.as_tensor(sample.labels, device=select_device())
        weights = torch.as_tensor(compute_class_weights(sample, pool), device=select_device())
        step_count = -(-len(sample.train_indices) // BATCH_SIZE)
        best_accuracy, best_state = -1.0, self.state_dict()
        for epoch in range(epoch_count):
            self.train()
            batches = np.resize(rng.permutation(len(sample.train_indices)), (step_count, BATCH_SIZE)).tolist()
            for step, batch in enumerate(batches):
                report_progress((epoch + step / step_count) / epoch_count)
                losses = F.cross_entropy(self(read_tiles(sample.train_indices[batch])), labels[batch], reduction="none")
                optimizer.zero_grad()
                (losses * weights[batch]).mean().backward()
                optimizer.step()
            classify = self.build_classifier()
            predictions = [
                classify(read_tiles(sample.validation_indices[start : start + BATCH_SIZE]))
                for start in range(0, len(sample.validation_indices), BATCH_SIZE)
            ]
            expected = pool.labels[sample.validation_indices]
            accuracy = compute_balanced_accuracy(np.concatenate([[], *predictions]), expected)
            if accuracy >= best_accuracy:
                best_accuracy, best_state = accuracy, copy.deepcopy(self.state_dict())
        self.load_state_dict(best_state)

    def measure_seconds_per_tile(self) -> tuple[float, float]:
        """Return the seconds per tile of training and of inference. This overwrites the batch norm statistics."""
        pixels = np.zeros((8, self.recipe.tile_px, self.recipe.tile_px, 3), np.uint8)
        classify = self.build_classifier()
        durations = []
        for operation in (lambda: self.train()(pixels).sum().backward(), lambda: classify(pixels)) * 2:
            start = time.perf_counter()
            operation()
            if select_device().type != "cpu":
                torch.accelerator.synchronize(select_device())
            durations.append((time.perf_counter() - start) / len(pixels))
        return durations[2], durations[3]
