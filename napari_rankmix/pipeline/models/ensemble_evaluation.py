"""An ensemble's tile accuracy, on the tiles whose selection for labelling was independent of the model.

Every accuracy, curve and abstention threshold takes its tiles from `EvaluationSampler`. Pseudo labels never count.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from napari_rankmix.analysis.abstention import CoveragePoint, TileVoteResults
from napari_rankmix.analysis.random_controls import SlideSample, build_slide_sample, select_evaluation_rows
from napari_rankmix.domain.cohort import TEST_FOLD
from napari_rankmix.domain.results import SlideRecord
from napari_rankmix.domain.reviews import NO_CODE
from napari_rankmix.domain.tile_labels import NO_TILE_LABELS, TileLabels
from napari_rankmix.pipeline.staleness import list_leaked_patients
from napari_rankmix.project.annotation_store import read_stored_annotations
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Ensemble

OUT_OF_FOLD, TEST_SPLIT, IMPORTED_MODEL = "out of fold", "test split", "imported model"
IMPORTED_OVERLAP = "imported model, patients of its own cohort"


@dataclass(frozen=True, eq=False)
class TileAccuracy:
    """The votes on the evaluation tiles of one split."""

    curve: list[CoveragePoint]
    """Empty if fewer than two classes have `MIN_TILES_PER_CLASS` evaluation tiles."""
    tile_count: int
    """The number of tiles from which `curve` is computed."""
    slide_count: int
    """The number of slides that have an evaluation tile."""
    class_counts: dict[str, int]
    """Evaluation tiles of every class, including the classes that have too few to enter `curve`."""
    unused_count: int
    """The number of labelled tiles that are excluded because a model may have selected them."""
    votes_by_fold: dict[int, TileVoteResults]

    @property
    def accuracy(self) -> float | None:
        """The balanced accuracy without abstention; None if there are too few tiles."""
        return self.curve[0].accuracy if self.curve else None


class EvaluationSampler:
    """Select an ensemble's evaluation tiles, from its snapshot's labels or from newer ones."""

    def __init__(self, project: Project, ensemble: Ensemble) -> None:
        self._project, self._ensemble = project, ensemble
        self._store = project.get_bag_store(ensemble.snapshot.features)
        self._labels = dict(ensemble.tile_labels)
        self._samples: dict[str, SlideSample | None] = {}
        self._votes: dict[str, tuple[np.ndarray, TileVoteResults]] = {}

    def set_labels(self, slide_id: str, tile_labels: TileLabels) -> None:
        """Replace one slide's labels."""
        self._labels[slide_id] = tile_labels
        self._samples.pop(slide_id, None)
        self._votes.pop(slide_id, None)

    def select_rows(self, records: Iterable[SlideRecord]) -> dict[str, TileLabels]:
        """Return the evaluation tiles by slide id, for the slides that have any. Only `records` affect the result."""
        samples = {record.slide_id: sample for record in records if (sample := self._get_sample(record))}
        selection = {}
        for slide_id, selected_rows in zip(samples, select_evaluation_rows(list(samples.values())), strict=True):
            labels = self._labels[slide_id]
            if (is_selected := labels.has_class & np.isin(labels.rows, selected_rows)).any():
                selection[slide_id] = labels.select_entries(is_selected)
        return selection

    def evaluate_splits(self) -> dict[str, TileAccuracy]:
        """Return the accuracy of the stored votes for each split that has a labelled tile, `OUT_OF_FOLD` first.

        Withdrawn slides do not count. The result is empty if a patient spans the ensemble's folds.
        """
        if list_leaked_patients(self._project, self._ensemble.snapshot):
            return {}
        cohort_records = [record for record in self._ensemble.snapshot.cases if record.slide_id in self._project.slides]
        records = [record for record in cohort_records if self._count_labels(record)]
        selection, records_by_split = self.select_rows(cohort_records), defaultdict(list)
        for record in records:
            records_by_split[get_split(self._ensemble, record)].append(record)
        return {split: self._evaluate_split(records_by_split[split], selection) for split in sorted(records_by_split)}

    def _evaluate_split(self, records: list[SlideRecord], selection: dict[str, TileLabels]) -> TileAccuracy:
        class_names, slides_by_fold = self._ensemble.snapshot.classes.names, defaultdict(list)
        for record in records:
            if record.slide_id in selection:
                slides_by_fold[record.fold].append(self._get_votes(record.slide_id, selection[record.slide_id]))
        votes_by_fold = {fold: TileVoteResults.concatenate(slides) for fold, slides in slides_by_fold.items()}
        votes = TileVoteResults.concatenate(votes_by_fold.values())
        evaluated_votes = votes.drop_rare_classes()
        return TileAccuracy(
            curve=evaluated_votes.compute_curve(self._ensemble.recipe.size, class_names),
            tile_count=len(evaluated_votes.true_labels),
            slide_count=sum(map(len, slides_by_fold.values())),
            class_counts=dict(
                zip(class_names, np.bincount(votes.true_labels, minlength=len(class_names)).tolist(), strict=True)
            ),
            unused_count=sum(map(self._count_labels, records)) - len(votes.true_labels),
            votes_by_fold=votes_by_fold,
        )

    def _count_labels(self, record: SlideRecord) -> int:
        tile_labels = self._labels.get(record.slide_id)
        return 0 if tile_labels is None or record.excluded else int(tile_labels.has_class.sum())

    def _get_votes(self, slide_id: str, labels: TileLabels) -> TileVoteResults:
        if slide_id not in self._votes or not np.array_equal(self._votes[slide_id][0], labels.rows):
            self._votes[slide_id] = labels.rows, read_slide_votes(self._ensemble, slide_id, labels)
        return self._votes[slide_id][1]

    def _get_sample(self, record: SlideRecord) -> SlideSample | None:
        if record.excluded or not len(self._labels.get(record.slide_id, NO_TILE_LABELS)):
            return None
        if record.slide_id not in self._samples:
            self._samples[record.slide_id] = self._build_sample(record)
        return self._samples[record.slide_id]

    def _build_sample(self, record: SlideRecord) -> SlideSample | None:
        rows, is_reviewed = self._labels[record.slide_id].rows, self._labels[record.slide_id].is_reviewed
        metadata = self._store.read_metadata(record.slide_id) if self._store else None
        store = self._store if metadata and metadata.compute_digest() == record.bag else None
        if store and metadata:
            tile_count = metadata.tile_count
        elif votes := self._ensemble.read_votes(record.slide_id):  # The bag was deleted or re-embedded after voting.
            tile_count = len(votes.counts)
        else:
            return None
        is_labelled, is_annotated = np.zeros((2, tile_count), bool)
        is_labelled[rows], is_annotated[rows] = True, ~is_reviewed
        # A reviewed tile in an annotation stays in the sample: dropping it would remove the model's errors.
        annotations = read_stored_annotations(self._project, record.slide_id) if is_reviewed.any() else None
        if annotations and store and (tiles := store.read_tiles(record.slide_id)):
            snapshot = self._ensemble.snapshot
            is_annotated |= annotations.compute_tile_codes(tiles, snapshot.classes, snapshot.tile_classes) != NO_CODE
        return build_slide_sample(record.slide_id, is_labelled, is_annotated)


def evaluate_tile_accuracy(project: Project, ensemble: Ensemble) -> dict[str, TileAccuracy]:
    """Return `EvaluationSampler.evaluate_splits` for the labels of the ensemble's snapshot."""
    return EvaluationSampler(project, ensemble).evaluate_splits()


def get_split(ensemble: Ensemble, record: SlideRecord) -> str:
    """Return the split name under which the votes on `record` are reported."""
    if ensemble.run.result.imported:
        return IMPORTED_MODEL if record.fold == TEST_FOLD else IMPORTED_OVERLAP
    return TEST_SPLIT if record.fold == TEST_FOLD else OUT_OF_FOLD


def read_slide_votes(ensemble: Ensemble, slide_id: str, labels: TileLabels) -> TileVoteResults:
    """Return the stored votes on `labels.rows`; none if the slide has no votes."""
    if (votes := ensemble.read_votes(slide_id)) is None:
        return TileVoteResults.concatenate([])
    counts = votes.counts[labels.rows]
    return TileVoteResults(labels.codes, counts.argmax(axis=1), counts.max(axis=1))
