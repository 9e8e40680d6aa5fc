"""A trained ensemble's out-of-fold votes: on every tile for the maps, or on the labelled ones for a study."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from napari_rankmix.analysis.abstention import TileVoteResults
from napari_rankmix.domain.progress import Progress, scale_progress
from napari_rankmix.domain.results import EnsembleResult, SlideRecord
from napari_rankmix.domain.reviews import get_timestamp
from napari_rankmix.learning.ensemble_heads import EnsembleHeads, count_votes
from napari_rankmix.pipeline.models.cnn_members import CnnMembers
from napari_rankmix.pipeline.models.ensemble_evaluation import (
    OUT_OF_FOLD,
    EvaluationSampler,
    evaluate_tile_accuracy,
    get_split,
    read_slide_votes,
)
from napari_rankmix.pipeline.parallel import run_in_threads
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Ensemble, Votes
from napari_rankmix.project.serialization import read_arrays, read_metadata

ACTIVITY = "Voting on tiles"

type ProgressCallback = Callable[[float], None]


class EvaluatedSlide(NamedTuple):
    """The votes on a slide's evaluation tiles, which are `rows` of its bag."""

    record: SlideRecord
    rows: np.ndarray
    votes: TileVoteResults


def finalize_ensemble(project: Project, ensemble: Ensemble, progress: Progress) -> None:
    """Vote on the slides that have no votes yet, and write the ensemble's result."""
    snapshot, recipe, voter = ensemble.snapshot, ensemble.recipe, _EnsembleVoter(project, ensemble)

    def write_slide_votes(record: SlideRecord, report_progress: ProgressCallback) -> None:
        votes = voter.compute_votes(record, None, report_progress)
        ensemble.write_votes(record.slide_id, votes)

    pending_records = [record for record in snapshot.cases if not ensemble.get_tile_path(record.slide_id).exists()]
    voter.run_per_slide(pending_records, write_slide_votes, progress)
    out_of_fold = evaluate_tile_accuracy(project, ensemble).get(OUT_OF_FOLD)
    ensemble.write_result(
        EnsembleResult(
            recipe=recipe,
            finished=get_timestamp(),
            thresholds={
                fold: read_metadata(ensemble.get_weights_path(fold))["threshold"]
                for fold in ensemble.list_trained_folds()
            },
            unusual_share={
                record.slide_id: read_metadata(ensemble.get_tile_path(record.slide_id))["unusual"]
                for record in snapshot.cases
            },
            curve=list(out_of_fold.curve) if out_of_fold else [],
            labelled_tiles=out_of_fold.tile_count if out_of_fold else 0,
        )
    )


def evaluate_members(project: Project, ensemble: Ensemble, progress: Progress) -> list[EvaluatedSlide]:
    """Return the votes on each slide's out-of-fold evaluation tiles. The ensemble need not be finished."""
    labels_by_slide = EvaluationSampler(project, ensemble).select_rows(ensemble.snapshot.cases)
    records = [
        record
        for record in ensemble.snapshot.cases
        if record.slide_id in labels_by_slide and get_split(ensemble, record) == OUT_OF_FOLD
    ]
    if ensemble.is_finished:
        results = {
            record.slide_id: read_slide_votes(ensemble, record.slide_id, labels_by_slide[record.slide_id])
            for record in records
        }
    else:
        voter, results = _EnsembleVoter(project, ensemble), {}

        def evaluate_slide(record: SlideRecord, report_progress: ProgressCallback) -> None:
            labels = labels_by_slide[record.slide_id]
            votes = voter.compute_votes(record, labels.rows, report_progress)
            results[record.slide_id] = TileVoteResults(labels.codes, votes.label, votes.agreement)

        voter.run_per_slide(records, evaluate_slide, progress)
    return [
        EvaluatedSlide(record, labels_by_slide[record.slide_id].rows, results[record.slide_id]) for record in records
    ]


class _EnsembleVoter:
    """Compute votes with a trained ensemble's members."""

    def __init__(self, project: Project, ensemble: Ensemble) -> None:
        self._ensemble, self._store = ensemble, project.require_bag_store(ensemble.snapshot.features)
        self._heads = {
            fold: EnsembleHeads.from_arrays(read_arrays(ensemble.get_weights_path(fold)))
            for fold in ensemble.list_trained_folds()
        }
        self._cnn = CnnMembers(project, ensemble) if ensemble.recipe.members == "cnn" else None

    def run_per_slide(
        self,
        records: Sequence[SlideRecord],
        function: Callable[[SlideRecord, ProgressCallback], None],
        progress: Progress,
    ) -> None:
        """Call `function` on each of `records`: in threads for `heads` members, sequentially for `cnn` members.

        `cnn` members use every core on one slide and are loaded one fold at a time, so slides are sorted by fold.
        """
        if self._cnn is None:
            run_in_threads(records, function, ACTIVITY, progress)
            return
        for index, record in enumerate(sorted(records, key=lambda record: record.fold)):
            function(record, partial(scale_progress(progress, index, len(records)), ACTIVITY))

    def compute_votes(self, record: SlideRecord, rows: np.ndarray | None, report_progress: ProgressCallback) -> Votes:
        """Return the votes on `rows` of the slide's bag, or on all its rows if `rows` is None."""
        report_progress(0)
        slide_id, member_keys = record.slide_id, self._ensemble.get_voting_members(record.fold)
        features = self._store.map_features(slide_id) if rows is None else self._store.read_feature_rows(slide_id, rows)
        if self._cnn:
            selected_rows = np.arange(len(features)) if rows is None else rows
            member_predictions = self._cnn.predict_classes(
                slide_id, selected_rows, self._cnn.get_classifiers(record.fold), report_progress
            )
            is_out_of_distribution = self._heads[member_keys[0][0]].components.project_slide(features)[1]
        else:
            outputs_by_fold = {
                fold: self._heads[fold].predict_classes(features) for fold in {fold for fold, _ in member_keys}
            }
            member_predictions = np.stack([outputs_by_fold[fold][0][member] for fold, member in member_keys])
            is_out_of_distribution = np.mean([mask for _, mask in outputs_by_fold.values()], axis=0) > 0.5
        return Votes(
            count_votes(member_predictions, len(self._ensemble.snapshot.classes.names)), is_out_of_distribution
        )
