"""Per-fold training of a NoisyEnsemble's members, and selection of each fold's agreement threshold."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from napari_rankmix.analysis.abstention import MIN_TILES_PER_CLASS, TileVoteResults, find_agreement_threshold
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.progress import UNSHARDED, Progress, Shard, scale_progress
from napari_rankmix.domain.results import SlideRecord
from napari_rankmix.domain.sampling import select_evenly_spaced
from napari_rankmix.learning.dataset import sample_features
from napari_rankmix.learning.ensemble_heads import EnsembleHeads, count_votes
from napari_rankmix.learning.member_sampling import build_tile_pool, sample_members
from napari_rankmix.pipeline.models.bag_dataset import BagDataset
from napari_rankmix.pipeline.models.cnn_members import CnnMembers, FoldSamples
from napari_rankmix.pipeline.models.ensemble_evaluation import EvaluationSampler
from napari_rankmix.pipeline.models.train import load_folds
from napari_rankmix.pipeline.parallel import run_in_threads
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Ensemble
from napari_rankmix.project.serialization import read_array, write_arrays

MAX_THRESHOLD_TILES_PER_CLASS = 10_000


def train_members(project: Project, ensemble: Ensemble, shard: Shard, progress: Progress) -> None:
    """Train the members of `ensemble` that belong to `shard` and have no stored weights.

    The unit of sharding is a fold for `heads` members and a single member for `cnn` members. The thresholds of `cnn`
    members are selected only in an `UNSHARDED` call.
    """
    trainer = _EnsembleTrainer(project, ensemble)
    if ensemble.recipe.members == "cnn":
        trainer.train_cnn_members(CnnMembers(project, ensemble), shard, scale_progress(progress, 0, 100, 99))
        if shard != UNSHARDED:
            return
        progress = scale_progress(progress, 99, 100)
    folds = [
        fold
        for fold in shard.select_units(ensemble.snapshot.list_folds())
        if not ensemble.get_weights_path(fold).exists()
    ]
    run_in_threads(folds, trainer.train_fold, "Training the ensemble", progress)


class _EnsembleTrainer:
    """Train an ensemble's members, caching each fold's tile pool and member samples."""

    def __init__(self, project: Project, ensemble: Ensemble) -> None:
        self._ensemble, self._recipe, self._snapshot = ensemble, ensemble.recipe, ensemble.snapshot
        self._classes = self._snapshot.classes
        self._store = project.require_bag_store(self._snapshot.features)
        self._dataset = BagDataset(self._store, self._snapshot, ensemble.tile_labels)
        self._models = load_folds(ensemble.run)
        self._sampler = EvaluationSampler(project, ensemble)
        self._samples_by_fold: dict[int, FoldSamples] = {}

    def train_fold(self, fold: int, report_progress: Callable[[float], None]) -> None:
        """Fit the PCA projection and any `heads` members, select the threshold, and write the fold's weights."""
        fold_samples, recipe = self._get_fold_samples(fold), self._recipe
        bags = [self._dataset.get_bag(record) for record in self._list_training_records(fold)]
        feature_sample = torch.cat(sample_features(bags))
        heads = EnsembleHeads(feature_sample.shape[1], recipe.size, len(self._classes.names))
        rows_by_slide = np.split(
            fold_samples.pool.rows, np.searchsorted(fold_samples.pool.slide_indices, range(1, len(bags)))
        )
        pool_features = [bag.read_features()[rows] for bag, rows in zip(bags, rows_by_slide, strict=True)]
        features = torch.from_numpy(np.concatenate(pool_features))
        augmented_pairs = np.concatenate(
            [self._store.read_augmented_pairs(record.slide_id) for record in self._list_training_records(fold)], axis=1
        )
        heads.components.fit(feature_sample, torch.from_numpy(augmented_pairs))
        if recipe.members == "cnn":
            true_labels, vote_counts = self._read_out_of_bag_votes(fold)
        else:
            rng = np.random.default_rng([recipe.seed, fold])
            heads.fit(features, fold_samples.pool, fold_samples.samples, recipe.epochs, rng, report_progress)
            true_labels, vote_counts = self._compute_out_of_bag_votes(fold, heads)
        arrays = {name: tensor.numpy() for name, tensor in heads.state_dict().items()}
        write_arrays(
            self._ensemble.get_weights_path(fold),
            arrays,
            {"threshold": self._select_threshold(true_labels, vote_counts)},
        )

    def train_cnn_members(self, cnn: CnnMembers, shard: Shard, progress: Progress) -> None:
        """Train the `cnn` members of `shard` that have no stored weights, one at a time."""
        member_keys = [(fold, member) for fold in self._snapshot.list_folds() for member in range(self._recipe.size)]
        member_keys = [
            member_key
            for member_key in shard.select_units(member_keys)
            if not self._ensemble.get_member_weights_path(*member_key).exists()
        ]
        if not member_keys:
            return
        train_seconds_per_tile, vote_seconds_per_tile = cnn.create_member().measure_seconds_per_tile()
        member_samples = [self._get_fold_samples(fold).samples[member] for fold, member in member_keys]
        total_seconds = self._recipe.epochs * sum(
            len(sample.train_indices) * train_seconds_per_tile + len(sample.validation_indices) * vote_seconds_per_tile
            for sample in member_samples
        )
        total_seconds += (
            vote_seconds_per_tile
            * self._recipe.size
            * sum(self._dataset.get_bag(record).tile_count for record in self._snapshot.cases)
        )
        for index, (fold, member) in enumerate(member_keys):
            activity = (
                f"Training cnn member {index + 1} of {len(member_keys)} (about {total_seconds / 3600:.1f} h in all)"
            )
            cnn.train_member(
                fold,
                member,
                self._get_fold_samples(fold),
                partial(scale_progress(progress, index, len(member_keys)), activity),
            )

    def _list_training_records(self, fold: int) -> list[SlideRecord]:
        site = self._recipe.train_site
        return [
            record
            for record in self._snapshot.list_training_records(fold)
            if site in (None, record.site) and self._dataset.get_labelled_bags([record])
        ]

    def _get_fold_samples(self, fold: int) -> FoldSamples:
        if fold not in self._samples_by_fold:
            self._samples_by_fold[fold] = self._sample_fold(fold)
        return self._samples_by_fold[fold]

    def _sample_fold(self, fold: int) -> FoldSamples:
        records = self._list_training_records(fold)
        pool = (
            build_tile_pool(self._dataset.get_labelled_bags(records), self._classes, self._models[fold])
            if records
            else None
        )
        if pool is None or len(np.unique(pool.labels)) < 2:
            site_suffix = f" at site {self._recipe.train_site}" if self._recipe.train_site else ""
            raise RankmixError(
                f"Fold {fold} has fewer than two classes to train on{site_suffix}. Add patients, or use every site."
            )
        member_samples = sample_members(pool, len(self._classes.names), self._recipe, fold)
        return FoldSamples(pool, [record.slide_id for record in records], member_samples)

    def _compute_out_of_bag_votes(self, fold: int, heads: EnsembleHeads) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n,) classes of the training patients' evaluation tiles, and (n, classes) vote counts on them.

        A tile gets the votes of the members that did not train on its patient.
        """
        fold_samples, records = self._get_fold_samples(fold), self._list_training_records(fold)
        class_count = len(self._classes.names)
        if not (labels_by_slide := self._sampler.select_rows(records)):
            return np.zeros(0, int), np.zeros((0, class_count), int)
        true_labels = np.concatenate([labels.codes for labels in labels_by_slide.values()])
        is_selected = np.zeros(len(true_labels), bool)
        for label in range(class_count):
            indices = np.flatnonzero(true_labels == label)
            is_selected[indices[select_evenly_spaced(len(indices), MAX_THRESHOLD_TILES_PER_CLASS)]] = True
        masks = np.split(is_selected, np.cumsum([len(labels.rows) for labels in labels_by_slide.values()])[:-1])
        validation_patients = [
            set(fold_samples.pool.patient_ids[member_sample.validation_indices].tolist())
            for member_sample in fold_samples.samples
        ]
        patient_by_slide, vote_counts = {record.slide_id: record.patient_id for record in records}, []
        for (slide_id, labels), mask in zip(labels_by_slide.items(), masks, strict=True):
            if mask.any():
                is_out_of_bag = [patient_by_slide[slide_id] in patient_ids for patient_ids in validation_patients]
                features = self._store.read_feature_rows(slide_id, labels.rows[mask])
                member_predictions = heads.predict_classes(features)[0]
                vote_counts.append(count_votes(member_predictions[is_out_of_bag], class_count))
        return true_labels[is_selected], np.concatenate(vote_counts, dtype=int)

    def _read_out_of_bag_votes(self, fold: int) -> tuple[np.ndarray, np.ndarray]:
        """As `_compute_out_of_bag_votes`, on the evaluation tiles that `cnn` members voted on during validation."""
        fold_samples, records = self._get_fold_samples(fold), self._list_training_records(fold)
        vote_counts = np.zeros((len(fold_samples.pool.labels), len(self._classes.names)), int)
        for member, member_sample in enumerate(fold_samples.samples):
            predictions = read_array(self._ensemble.get_member_weights_path(fold, member), "validated")
            vote_counts[member_sample.validation_indices, predictions] += 1
        labels_by_slide, is_evaluated = self._sampler.select_rows(records), np.zeros(len(fold_samples.pool.rows), bool)
        for index, record in enumerate(records):
            if record.slide_id in labels_by_slide:
                start, stop = np.searchsorted(fold_samples.pool.slide_indices, [index, index + 1])
                is_evaluated[start:stop] = np.isin(
                    fold_samples.pool.rows[start:stop], labels_by_slide[record.slide_id].rows
                )
        return fold_samples.pool.labels[is_evaluated], vote_counts[is_evaluated]

    def _select_threshold(self, true_labels: np.ndarray, vote_counts: np.ndarray) -> int | None:
        """Return the minimum agreement that reaches `target_accuracy`; None if none does or tiles are too few."""
        has_votes = vote_counts.sum(axis=1) > 1
        true_labels, counts = true_labels[has_votes], vote_counts[has_votes]
        if np.bincount(true_labels, minlength=counts.shape[1]).min() < MIN_TILES_PER_CLASS:
            return None
        agreement = self._recipe.size * counts.max(axis=1) // counts.sum(axis=1)
        curve = TileVoteResults(true_labels, counts.argmax(axis=1), agreement).compute_curve(
            self._recipe.size, self._classes.names
        )
        return find_agreement_threshold(curve, self._recipe.target_accuracy)
