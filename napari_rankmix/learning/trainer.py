"""Two-stage training of one backbone: stage 1 on unmixed bags gives the teacher, and stage 2 uses mixed bags."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.learning.backbones.base import Backbone
from napari_rankmix.learning.logistic import balance_weights
from napari_rankmix.learning.mixing import Ranker, blend_bags, pad_rows, select_aligned_rows
from napari_rankmix.learning.remix import Prototypes, prototypes, remix
from napari_rankmix.learning.tile_context import TileContext

FINAL_LEARNING_RATE = 5e-6
WARM_START_LR_MULTIPLIER = 0.1
"""The learning rate of a warm-started score function, relative to that of the randomly initialised layers."""
TILE_BATCH_SIZE = 64

TrainingCallback = Callable[[float, dict[str, float] | None], None]
"""Receives the completed fraction and, at the end of an epoch, the stage and the losses."""


@dataclass(frozen=True, eq=False)
class TrainingBag:
    """One slide's sampled rows, with its (outputs,) target and the rows' context."""

    load_features: Callable[[], Tensor]
    """Returns the scaled (m, d) features."""
    target: Tensor
    context: TileContext
    rank_offsets: Tensor | None = None
    """(m, outputs) rank offsets; see `SlideBag.get_rank_offsets`."""


class LabelledTiles(NamedTuple):
    """Tiles with a review or an annotation: scaled (n, d) features, their context and (n, outputs) targets."""

    features: Tensor
    context: TileContext
    targets: Tensor


class StepInput(NamedTuple):
    """The arguments of `Backbone.loss` for one bag, which may be mixed."""

    bag: Tensor
    target: Tensor
    rank_offsets: Tensor | None = None
    context: TileContext | None = None


def apply_dropout(bag: Tensor, rate: float, rng: np.random.Generator) -> Tensor:
    """Apply dropout at `rate`. On the CPU the mask comes from raw random bytes: `F.dropout` would dominate a step."""
    if not rate or bag.device.type != "cpu":
        return F.dropout(bag, rate)
    threshold = round(256 * rate)
    random_bytes = rng.bit_generator.random_raw(bag.numel() // 8 + 1).view(np.uint8)[: bag.numel()]
    keep_mask = torch.from_numpy((random_bytes >= threshold).view(np.uint8)).view(bag.shape).to(bag.dtype)
    return keep_mask.mul_(bag).mul_(256 / (256 - threshold))


class Trainer:
    """Train backbones on `bags` and labelled `tiles`, and select epochs by the loss on `validation_bags`."""

    def __init__(
        self,
        recipe: TrainRecipe,
        bags: Sequence[TrainingBag],
        validation_bags: Sequence[TrainingBag],
        tiles: LabelledTiles,
        rng: np.random.Generator,
    ) -> None:
        self._recipe, self._bags, self._validation_bags, self._rng = recipe, bags, validation_bags, rng
        self._tile_features, self._tile_context, self._tile_targets = tiles
        self._tile_weights = balance_weights(self._tile_targets, torch.ones_like(self._tile_targets))
        self._class_indices = np.unique([bag.target.tolist() for bag in bags], axis=0, return_inverse=True)[1].ravel()
        self._bag_indices_by_class = [
            np.flatnonzero(self._class_indices == class_index) for class_index in range(self._class_indices.max() + 1)
        ]
        self._prototype_cache: dict[int, Prototypes] = {}

    def train(
        self, model: Backbone, model_factory: Callable[[], Backbone], report_progress: TrainingCallback
    ) -> Backbone:
        """Train `model` in place as the teacher, and return the student of stage 2.

        The student starts as a copy of the teacher, or from `model_factory` if the mixing method is "rankmix-scratch".
        """
        self._train_stage(model, None, lambda fraction, losses: report_progress(fraction / 2, losses))
        student = model_factory() if self._recipe.mix == "rankmix-scratch" else copy.deepcopy(model)
        self._train_stage(student, model, lambda fraction, losses: report_progress((1 + fraction) / 2, losses))
        return student

    def _train_stage(self, model: Backbone, teacher: Backbone | None, report_progress: TrainingCallback) -> None:
        recipe = self._recipe
        is_warm_started = recipe.warm_start and not (teacher and recipe.mix == "rankmix-scratch")
        pooling_parameters = [
            parameter for name, parameter in model.named_parameters() if not name.startswith("score.")
        ]
        parameter_groups: list[dict[str, Any]] = [
            {"params": pooling_parameters, "lr_multiplier": 1},
            {"params": model.score.parameters(), "lr_multiplier": WARM_START_LR_MULTIPLIER if is_warm_started else 1},
        ]
        optimizer = torch.optim.Adam(parameter_groups, betas=(0.5, 0.9), weight_decay=recipe.weight_decay, fused=True)
        step_count = min(len(self._bags), max(1, (recipe.max_steps or 10**12) // recipe.epochs))
        best_loss = math.inf
        best_state: dict[str, Tensor] | None = None
        for epoch in range(recipe.epochs):
            training_loss = 0.0
            for step, bag_index in enumerate(self._rng.permutation(len(self._bags))[:step_count].tolist()):
                fraction = (epoch + step / step_count) / recipe.epochs
                report_progress(fraction, None)
                learning_rate = (
                    FINAL_LEARNING_RATE
                    + (recipe.learning_rate - FINAL_LEARNING_RATE) * (1 + math.cos(math.pi * fraction)) / 2
                )
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group["lr_multiplier"]
                loss = self.compute_step_loss(model, teacher, bag_index)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                training_loss += loss.item() / step_count
            with torch.no_grad():
                losses = [
                    model.loss(bag.load_features(), bag.target, context=bag.context).item()
                    for bag in self._validation_bags
                ]
            validation_loss = float(np.mean(losses))
            if best_state is None or validation_loss < best_loss:
                best_loss, best_state = validation_loss, copy.deepcopy(model.state_dict())
            report_progress(
                (epoch + 1) / recipe.epochs,
                {"stage": 2 if teacher else 1, "training": training_loss, "validation": validation_loss},
            )
        assert best_state is not None
        model.load_state_dict(best_state)

    def compute_step_loss(self, model: Backbone, teacher: Backbone | None, bag_index: int) -> Tensor:
        """Return the scalar loss of one step on the bag at `bag_index`. `teacher` is None in stage 1.

        A backbone with `trains_on_class_pairs` ignores `bag_index` and draws two bags.
        """
        recipe, rng = self._recipe, self._rng
        if model.trains_on_class_pairs:
            class_indices = rng.choice(len(self._bag_indices_by_class), 2, replace=len(self._bag_indices_by_class) < 2)
            pair = [int(rng.choice(self._bag_indices_by_class[class_index])) for class_index in class_indices]
        else:
            pair = [
                bag_index,
                int(rng.choice(self._bag_indices_by_class[rng.integers(len(self._bag_indices_by_class))])),
            ]
        unmixed_indices = pair if model.trains_on_class_pairs else pair[:1]
        if teacher is None or recipe.mix == "none":
            bags = [self._bags[i] for i in unmixed_indices]
            inputs = [StepInput(bag.load_features(), bag.target, bag.rank_offsets, bag.context) for bag in bags]
        elif recipe.mix.startswith("remix"):
            inputs = [StepInput(self._remix_bag(i), self._bags[i].target) for i in unmixed_indices]
        else:
            ranker = teacher if recipe.mix == "rankmix-teacher" else model
            inputs = [self._mix_pair(self._bags[pair[0]], self._bags[pair[1]], ranker)]
        losses = [
            model.loss(apply_dropout(bag, recipe.dropout, rng), target, rank_offsets, context)
            for bag, target, rank_offsets, context in inputs
        ]
        loss = torch.stack(losses).mean()
        if teacher and recipe.mix == "rankmix-distill":
            rows, context = inputs[0].bag, inputs[0].context
            loss = loss + compute_distillation_loss(model.score(rows, context), teacher.score(rows, context).detach())
        return loss + self._compute_tile_loss(model) if len(self._tile_features) else loss

    def _mix_pair(self, a: TrainingBag, b: TrainingBag, ranker: Backbone) -> StepInput:
        weight = float(self._rng.beta(*ranker.mixing_beta))
        features_a, features_b = a.load_features(), b.load_features()
        method = self._recipe.mix.split("-")[0]
        rows_a, rows_b = select_aligned_rows(
            features_a, features_b, method, _create_ranker(ranker, a), _create_ranker(ranker, b), self._rng
        )
        features = blend_bags(features_a[rows_a], features_b[rows_b], weight)
        dominant_bag, dominant_rows = (b, rows_b) if weight > 0.5 else (a, rows_a)
        rank_offsets = (
            None
            if dominant_bag.rank_offsets is None
            else pad_rows(dominant_bag.rank_offsets[dominant_rows], len(features))
        )
        context = a.context[rows_a].blend(b.context[rows_b], weight)
        return StepInput(features, torch.lerp(a.target, b.target, weight), rank_offsets, context)

    def _remix_bag(self, index: int) -> Tensor:
        other_index = int(self._rng.choice(self._bag_indices_by_class[self._class_indices[index]]))
        return remix(
            self._get_prototypes(int(index)),
            self._get_prototypes(other_index),
            self._recipe.mix.split("-")[1],
            self._rng,
        )

    def _get_prototypes(self, index: int) -> Prototypes:
        if index not in self._prototype_cache:
            self._prototype_cache[index] = prototypes(self._bags[index].load_features(), self._rng)
        return self._prototype_cache[index]

    def _compute_tile_loss(self, model: Backbone) -> Tensor:
        rows = torch.as_tensor(
            self._rng.choice(len(self._tile_features), min(TILE_BATCH_SIZE, len(self._tile_features)), replace=False)
        )
        weights = self._tile_weights[rows] * len(self._tile_features)
        logits = model.score(self._tile_features[rows], self._tile_context[rows])
        return F.binary_cross_entropy_with_logits(logits, self._tile_targets[rows], weights)


def compute_distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean Bernoulli KL divergence from the (m, outputs) tile logits `teacher` to `student`."""
    soft_targets = teacher.sigmoid()
    return F.binary_cross_entropy_with_logits(student, soft_targets) - F.binary_cross_entropy_with_logits(
        teacher, soft_targets
    )


def _create_ranker(model: Backbone, bag: TrainingBag) -> Ranker:
    """Return a ranker by the output of the bag's class, or by the maximum over the outputs for a negative bag."""

    def rank_rows(rows: Tensor) -> Tensor:
        scores = model.score(rows, bag.context)
        scores = scores if bag.rank_offsets is None else scores + bag.rank_offsets
        return scores[:, int(bag.target.argmax())] if bag.target.any() else scores.amax(dim=1)

    return rank_rows
