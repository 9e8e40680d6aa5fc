"""Incremental evaluation of the ensemble's tile accuracy against the current tile labels."""

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.geometry import Box
from napari_rankmix.domain.tile_labels import NO_TILE_LABELS, TileLabels
from napari_rankmix.pipeline.models.ensemble_evaluation import EvaluationSampler, TileAccuracy
from napari_rankmix.pipeline.models.snapshot import build_tile_labels
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.project.annotation_store import read_stored_annotations

ConsensusLabels = dict[Box, str | None]


class LiveCurve:
    """Evaluates tile accuracy, rereading only the slides whose labels have changed. Not thread-safe."""

    def __init__(self, run_outputs: RunOutputs, review_index: ReviewIndex) -> None:
        self.run_outputs, self._review_index = run_outputs, review_index
        self._labels_by_slide: dict[str, ConsensusLabels] = {}
        self._sampler: EvaluationSampler | None = None

    def evaluate_accuracy(self) -> dict[str, TileAccuracy]:
        """Return `EvaluationSampler.evaluate` for the current labels; empty without an ensemble."""
        if (ensemble := self.run_outputs.ensemble) is None:
            return {}
        self._sampler = self._sampler or EvaluationSampler(self.run_outputs.project, ensemble)
        for record in ensemble.snapshot.cases:
            consensus_labels = self._review_index.get_tile_labels(record.slide_id)
            if self._labels_by_slide.get(record.slide_id) != consensus_labels:
                self._sampler.set_labels(record.slide_id, self._read_tile_labels(record.slide_id, consensus_labels))
                self._labels_by_slide[record.slide_id] = consensus_labels
        return self._sampler.evaluate_splits()

    def _read_tile_labels(self, slide_id: str, consensus_labels: ConsensusLabels) -> TileLabels:
        run_outputs, annotations = self.run_outputs, read_stored_annotations(self.run_outputs.project, slide_id)
        slide_outputs = run_outputs.read_slide_outputs(slide_id) if consensus_labels or annotations else None
        if not (slide_outputs and slide_outputs.tiles and slide_outputs.votes):
            return NO_TILE_LABELS
        return build_tile_labels(slide_outputs.tiles, consensus_labels, annotations, run_outputs.classes)
