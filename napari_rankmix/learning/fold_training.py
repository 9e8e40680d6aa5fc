"""Training and calibration of one fold's model, using only that fold's training slides."""

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from napari_rankmix.analysis.folds import assign_folds, compute_fold_count, compute_strata
from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.reviews import encode_targets
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.learning.calibration import TOP_FRACTIONS, fit_calibration, fit_class_thresholds, fit_null_profile
from napari_rankmix.learning.dataset import SlideBag, sample_features, select_sample_rows
from napari_rankmix.learning.device import select_device
from napari_rankmix.learning.fold_model import (
    NULL_SCORE_COUNT,
    FoldModel,
    FoldReplica,
    MapModel,
    create_backbone,
    select_pooled_rows,
)
from napari_rankmix.learning.logistic import balance_weights, fit_logistic
from napari_rankmix.learning.scaling import Scaler
from napari_rankmix.learning.scorers import LinearTileScorer, TileScorer
from napari_rankmix.learning.size_matching import fit_subset_size
from napari_rankmix.learning.tile_context import concatenate_contexts
from napari_rankmix.learning.trainer import LabelledTiles, Trainer, TrainingBag, TrainingCallback
from napari_rankmix.learning.warm_start import PseudoLabelBatch, PseudoLabeler

INNER_SPLIT_COUNT = 3
MAX_VALIDATION_BAG_COUNT = 128
"""With `max_steps` set, validating on more bags would take longer than the epoch."""
AVERAGING_SLIDE_COUNT = 8
"""Slides without a class on which the effect of averaging the replicas is measured."""
CALIBRATION_TIME_FRACTION = 0.15
"""The fraction of a model's training time that calibration takes, for the progress estimate."""


class TrainingSet:
    """The data shared by a fold's models: the scaler, the inner split, the warm starts and the sampled bags.

    It depends on neither the backbone, the mixing method nor the seed, so recipes that differ only in those can share
    one instance. `heartbeat` is called for each slide that is processed, and may raise to cancel.
    """

    def __init__(
        self, slides: Sequence[SlideBag], classes: Classes, recipe: TrainRecipe, heartbeat: Callable[[], None]
    ) -> None:
        self._slides, self._classes = slides, classes
        # With `max_tiles` set, the host-to-device copy takes longer than a CPU training step.
        self._device = select_device() if recipe.max_tiles is None else torch.device("cpu")
        unscaled_samples = sample_features(slides)
        self._scaler = Scaler(unscaled_samples[0].shape[1])
        if recipe.standardise:
            self._scaler.fit(torch.cat(unscaled_samples))
        samples = [self._scaler(sample) for sample in unscaled_samples]
        self._mean_features = torch.stack([sample.mean(dim=0) for sample in samples])
        self._training_mask, self._validation_mask = _split_patients(slides, recipe.members)
        # The last column is the map scorer's.
        warm_start_mask = np.pad(self._training_mask, ((0, 0), (0, 1)), constant_values=True)
        pseudo_labeler = (
            PseudoLabeler(slides, samples, self._scaler, classes, warm_start_mask, heartbeat)
            if recipe.warm_start
            else None
        )
        self._scorer_type = scorer_type = pseudo_labeler.scorer_type if pseudo_labeler else LinearTileScorer
        median_tile_count = float(np.median([slide.tile_count for slide in slides]))
        # An eighth of `memory_mb`, in bytes, for caching the sampled rows.
        cache_bytes_left = recipe.memory_mb << 17
        batches: list[list[PseudoLabelBatch]] = [[] for _ in warm_start_mask.T]
        self._bags: list[TrainingBag] = []
        self._labelled_tiles: list[LabelledTiles] = []
        for index, slide in enumerate(slides):
            heartbeat()
            features, rank_offsets = slide.read_features(), slide.get_rank_offsets(classes)
            ranks = rank_offsets
            if pseudo_labeler:
                replica_ranks = pseudo_labeler.compute_ranks(index, features)
                for replica in np.flatnonzero(warm_start_mask[index]).tolist():
                    batches[replica].append(
                        pseudo_labeler.build_batch(index, replica, features, replica_ranks[:, replica])
                    )
                ranks = replica_ranks[:, :-1].mean(axis=1)
            # Keep the ratios of the tile counts, within limits, because RankMix depends on their differences.
            size_ratio = float(np.clip(slide.tile_count / median_tile_count, 0.5, 2))
            max_row_count = recipe.max_tiles and round(recipe.max_tiles * size_ratio)
            rows = select_pooled_rows(ranks, max_row_count)
            cache_bytes_left -= ranks[rows].shape[0] * features[0].nbytes
            cached_features = np.array(features[rows]) if max_row_count and cache_bytes_left > 0 else None
            self._bags.append(
                TrainingBag(
                    partial(_load_scaled_rows, self._scaler, self._device, slide, rows, cached_features),
                    self._to_tensor(encode_targets([slide.label or 0], classes)[0]),
                    scorer_type.compute_context(slide, features, self._scaler, rows).to(self._device),
                    self._to_tensor(rank_offsets[rows]) if len(slide.tile_labels) else None,
                )
            )
            training_labels = slide.select_training_labels()
            labelled_rows, codes = training_labels.rows, training_labels.codes
            self._labelled_tiles.append(
                LabelledTiles(
                    self._scaler(features[labelled_rows]),
                    scorer_type.compute_context(slide, features, self._scaler, labelled_rows),
                    torch.from_numpy(encode_targets(codes, classes)),
                )
            )
        self._warm_scorers: list[TileScorer] = []
        self._map_model: MapModel | None = None
        if pseudo_labeler:
            for replica, is_training in enumerate(warm_start_mask.T):
                heartbeat()
                scorer = create_backbone(recipe, len(self._scaler.mean), len(classes.scored), 0, scorer_type).score
                patient_count = len({slides[index].patient_id for index in np.flatnonzero(is_training).tolist()})
                pseudo_labeler.fit_scorer(scorer, replica, batches[replica], patient_count)
                self._warm_scorers.append(scorer)
            self._map_model = MapModel(self._warm_scorers.pop()).requires_grad_(False)
            self._map_model.context.copy_(torch.from_numpy(pseudo_labeler.get_map_context()))

    def train(self, recipe: TrainRecipe, fold: int, report_progress: TrainingCallback) -> FoldModel:
        """Train and calibrate the model of `fold`.

        Each replica trains on all inner splits but one, usually two thirds of the patients, and is calibrated on its
        held-out split.
        """
        slides, rng = self._slides, np.random.default_rng([recipe.seed, fold])
        replica_count, replicas, held_out = self._training_mask.shape[1], [], []
        for replica_index in range(replica_count):

            def report_replica(
                fraction: float, losses: dict[str, float] | None, replica_index: int = replica_index
            ) -> None:
                report_progress(
                    (1 - CALIBRATION_TIME_FRACTION) * (replica_index + fraction) / replica_count,
                    losses and losses | {"member": replica_index},
                )

            replicas.append(self._train_replica(recipe, replica_index, rng, report_replica))
            validation_indices = np.flatnonzero(self._validation_mask[:, replica_index]).tolist()
            held_out += [(slides[index], replicas[-1]) for index in validation_indices]
        model = FoldModel(recipe, self._classes, self._scaler, replicas, copy.deepcopy(self._map_model))
        labelled_slides = [slide for slide in slides if slide.label is not None]
        tile_counts, labels = np.array([(slide.tile_count, slide.label) for slide in labelled_slides]).T
        model.subset_size.fill_(fit_subset_size(tile_counts, labels))
        _calibrate_model(model, held_out, lambda: report_progress(1 - CALIBRATION_TIME_FRACTION, None))
        return model

    def _train_replica(
        self, recipe: TrainRecipe, replica_index: int, rng: np.random.Generator, report_progress: TrainingCallback
    ) -> FoldReplica:
        train_indices = np.flatnonzero(self._training_mask[:, replica_index]).tolist()
        validation_indices = np.flatnonzero(self._validation_mask[:, replica_index]).tolist()
        feature_count, output_count = len(self._scaler.mean), len(self._classes.scored)
        labelled_indices = [i for i in train_indices if self._slides[i].label is not None]
        seeds = rng.integers(2**31, size=2).tolist()
        backbone = create_backbone(recipe, feature_count, output_count, seeds[0], self._scorer_type)
        if self._warm_scorers:
            backbone.score.load_state_dict(self._warm_scorers[replica_index].state_dict())
            backbone.warm_start_pooling()
        tiles = LabelledTiles(
            torch.cat([self._labelled_tiles[i].features for i in train_indices]).to(self._device),
            concatenate_contexts([self._labelled_tiles[i].context for i in train_indices]).to(self._device),
            torch.cat([self._labelled_tiles[i].targets for i in train_indices]).to(self._device),
        )
        validation_count = MAX_VALIDATION_BAG_COUNT if recipe.max_steps else len(validation_indices)
        validation_bags = [
            self._bags[validation_indices[i]] for i in select_evenly_spaced(len(validation_indices), validation_count)
        ]
        trainer = Trainer(recipe, [self._bags[i] for i in labelled_indices], validation_bags, tiles, rng)
        trained_backbone = trainer.train(
            backbone.to(self._device),
            lambda: create_backbone(recipe, feature_count, output_count, seeds[1], self._scorer_type).to(self._device),
            report_progress,
        )
        replica = FoldReplica(trained_backbone.cpu())
        weight, bias = fit_mean_pool(
            self._mean_features[labelled_indices], torch.stack([self._bags[i].target for i in labelled_indices]).cpu()
        )
        replica.mean_pool.load_state_dict({"weight": weight, "bias": bias})
        return replica.requires_grad_(False)

    def _to_tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _split_patients(slides: Sequence[SlideBag], max_replica_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return two (slides, replicas) masks: each replica's training slides and its validation slides."""
    strata = compute_strata((slide.patient_id, "" if slide.label is None else str(slide.label)) for slide in slides)
    split_count = compute_fold_count(strata, INNER_SPLIT_COUNT, min_count=1)
    split_by_patient = assign_folds(strata, split_count, salt="inner")
    is_held_out = np.equal.outer(
        [split_by_patient[slide.patient_id] for slide in slides], range(min(split_count, max_replica_count))
    )
    is_labelled = np.array([slide.label is not None for slide in slides])[:, None]
    # With a single patient in some class nothing can be held out, and calibration has only training scores.
    return ~is_held_out | (split_count == 1), is_held_out & is_labelled


def _load_scaled_rows(
    scaler: Scaler, device: torch.device, slide: SlideBag, rows: np.ndarray | slice, cached_features: np.ndarray | None
) -> Tensor:
    return scaler(slide.read_features()[rows] if cached_features is None else cached_features).to(device)


def fit_mean_pool(means: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a class-balanced logistic regression to the slides' (n, d) mean features and (n, outputs) `targets`.

    The fit standardises `means` across slides. The returned (outputs, d) weight and (outputs,) bias apply to `means` as
    given.
    """
    center, deviation = means.mean(dim=0), means.std(dim=0, correction=0)
    deviation = deviation.clamp_min(0.05 * float(deviation.mean()) + 1e-12)
    weight, bias = fit_logistic(
        (means - center) / deviation, targets, balance_weights(targets, torch.ones_like(targets)), 1 / len(means)
    )
    return weight / deviation, bias - (weight / deviation) @ center


def _calibrate_model(
    model: FoldModel, held_out: list[tuple[SlideBag, FoldReplica]], heartbeat: Callable[[], None]
) -> None:
    """Fit the calibration buffers of `model`, from pairs of a slide and the replica that it validates."""
    labels = np.array([slide.label for slide, _ in held_out])
    tile_counts = [slide.tile_count for slide, _ in held_out]
    logits_by_slide, score_samples, logit_samples = [], [], []
    for slide, replica in held_out:
        heartbeat()
        tile_logits, slide_logits = model.compute_logits(slide, [replica])
        logits_by_slide.append(slide_logits)
        rows = select_sample_rows(slide, len(held_out))
        logit_samples.append(tile_logits[rows])
        score_samples.append(model.smooth_logits(slide, tile_logits)[rows])
    for output, has_class in enumerate(encode_targets(labels, model.classes).T):
        null_indices = np.flatnonzero(has_class == 0) if not has_class.all() else np.arange(len(has_class))
        null_profile = fit_null_profile(
            np.array([logits_by_slide[i][: len(TOP_FRACTIONS), output] for i in null_indices]),
            [model.get_scored_tile_count(tile_counts[i]) for i in null_indices],
            model.get_min_top_count(),
        )
        scores = np.sort(np.concatenate([score_samples[i][:, output] for i in null_indices]))
        model.null_profile[:, output] = torch.from_numpy(null_profile)
        model.null_scores[:, output] = torch.from_numpy(
            scores[np.arange(NULL_SCORE_COUNT) * len(scores) // NULL_SCORE_COUNT]
        )
        if model.map_model is not None:
            is_null = np.isin(np.arange(len(held_out)), null_indices)
            model.map_model.calibrate_output(output, [logits[:, output] for logits in logit_samples], is_null)
    calibration_inputs = np.stack(
        list(map(model.compute_calibration_inputs, logits_by_slide, tile_counts, strict=True))
    )
    # Size matching equalises the mean of the features, but not their skew. Without a signal, that would rank by size.
    weights, biases = fit_calibration(
        calibration_inputs, labels, len(model.classes.names), requires_significance=bool(model.subset_size)
    )
    model.weights.copy_(torch.from_numpy(weights))
    model.biases.copy_(torch.from_numpy(biases))
    probabilities = np.array(list(map(model.compute_probabilities, logits_by_slide, tile_counts, strict=True)))
    model.class_thresholds.copy_(torch.from_numpy(fit_class_thresholds(probabilities, labels)))
    _correct_for_averaging(model, [slide for slide, _ in held_out], heartbeat)


def _correct_for_averaging(model: FoldModel, slides: Sequence[SlideBag], heartbeat: Callable[[], None]) -> None:
    """Shift `model.null_profile` from single replicas, used in calibration, to their mean, used on new slides.

    The mean has less noise, so its top tiles score lower. Without the shift, every new slide would score too low.
    """
    if len(model.replicas) == 1:
        return

    @cache
    def compute_difference(index: int) -> np.ndarray:
        heartbeat()
        single_replica_logits = np.mean(
            [model.compute_logits(slides[index], [replica])[1] for replica in model.replicas], axis=0
        )
        return (model.compute_logits(slides[index])[1] - single_replica_logits)[: len(TOP_FRACTIONS)]

    for output, has_class in enumerate(encode_targets([slide.label or 0 for slide in slides], model.classes).T):
        candidates = np.flatnonzero(has_class == 0)
        if indices := candidates[select_evenly_spaced(len(candidates), AVERAGING_SLIDE_COUNT)].tolist():
            differences = np.array([compute_difference(index)[:, output] for index in indices])
            tile_counts = [model.get_scored_tile_count(slides[index].tile_count) for index in indices]
            model.null_profile[:, output] += torch.from_numpy(
                fit_null_profile(differences, tile_counts, model.get_min_top_count())
            )
