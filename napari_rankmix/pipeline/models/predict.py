"""Score slides with a run's models."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from napari_rankmix.domain.cohort import TEST_FOLD, Classes, normalize_name
from napari_rankmix.domain.errors import SlideError, format_error
from napari_rankmix.domain.geometry import FloatArray, Tiles
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.results import Prediction
from napari_rankmix.domain.warnings import SlideWarning
from napari_rankmix.formats.csv_output import write_table
from napari_rankmix.formats.feature_files import open_feature_file
from napari_rankmix.learning.dataset import SlideBag
from napari_rankmix.learning.device import create_worker_pool
from napari_rankmix.pipeline.calls import CALL_COLUMNS, SlideCall, build_call, get_slide_call
from napari_rankmix.pipeline.extraction.slide_encoding import SlideFailure, encode_slides
from napari_rankmix.pipeline.extraction.tile_source import SlideRequest
from napari_rankmix.pipeline.imports.features import read_bag
from napari_rankmix.pipeline.models.references import load_references
from napari_rankmix.pipeline.models.scoring import SlideScorer
from napari_rankmix.pipeline.models.slide_inputs import SlideInput, SlideResolver
from napari_rankmix.pipeline.models.train import load_folds
from napari_rankmix.pipeline.run_outputs import RunOutputs
from napari_rankmix.pipeline.training_cohort import compute_feature_digest, find_fold_by_content, find_fold_by_id
from napari_rankmix.project.model_card import read_imported_card
from napari_rankmix.slides.files import get_slide_stem
from napari_rankmix.slides.opening import open_source


@dataclass(frozen=True, eq=False)
class PredictionResult:
    """One slide's prediction, or the error that prevented it."""

    slide_id: str
    prediction: Prediction | None = None
    """Its `predicted` and `threshold` are those of `call`."""
    tiles: Tiles | None = None
    tile_scores: FloatArray | None = None
    """Shape (tiles, scored classes)."""
    fold: int = TEST_FOLD
    """The fold that held out the slide's patient and scored the slide; `TEST_FOLD` if all folds were averaged."""
    problem: str | None = None
    """The error message, if the slide could not be scored."""
    call: SlideCall | None = None
    """The call with its run, exclusion and warnings; None with a `problem`."""


def predict_slides(
    run_outputs: RunOutputs,
    slides: Sequence[str | Path],
    mpp: float | None = None,
    progress: Progress = ignore_progress,
) -> list[PredictionResult]:
    """Return a result for each of `slides`: a slide file, a feature file or an id.

    A slide of the cohort is read with its own pixel size and tissue rule. `mpp`, in microns per level-0 pixel, is the
    default for slides for which neither the cohort nor the file states one.
    """
    predictor = _Predictor(run_outputs, mpp)
    results: dict[int, PredictionResult] = {}
    pending: dict[int, tuple[SlideInput, SlideRequest]] = {}
    for index, argument in enumerate(slides):
        progress(f"Reading {Path(argument).name}", 0)
        try:
            slide_input = predictor.resolver.resolve_argument(argument)
            if slide_input.path is None:
                results[index] = predictor.score_stored_bag(slide_input)
            elif slide_input.is_feature_file:
                results[index] = predictor.score_feature_file(slide_input, slide_input.path)
            else:
                pending[index] = slide_input, predictor.build_request(slide_input, slide_input.path)
        except (SlideError, OSError) as error:
            results[index] = PredictionResult(get_slide_stem(Path(argument).name), problem=format_error(error))
    requests = [request for _, request in pending.values()]
    with closing(encode_slides(requests, predictor.store.recipe, progress)) as encoded_slides:
        for (index, (slide_input, _)), encoded in zip(pending.items(), encoded_slides, strict=True):
            if isinstance(encoded, SlideFailure):
                results[index] = PredictionResult(slide_input.name, problem=encoded.message)
            else:
                results[index] = predictor.score_features(slide_input, encoded.features, encoded.quality.tiles)
    return [results[index] for index in range(len(slides))]


def write_predictions(path: Path, classes: Classes, results: Sequence[PredictionResult]) -> None:
    """Write a CSV row to `path` for each of `results` that has a call."""
    class_names = classes.negative_last
    threshold_names = class_names if len(class_names) > 2 else ()
    header = ["slide_id", "predicted", *(f"score_{name}" for name in class_names), *CALL_COLUMNS]
    rows = (
        [
            result.slide_id,
            result.call.predicted,
            *(result.call.scores[name] for name in class_names),
            *result.call.get_column_values(),
            *(result.prediction.thresholds.get(name, "") for name in threshold_names),
        ]
        for result in results
        if result.call and result.prediction
    )
    write_table(path, [*header, *(f"threshold_{name}" for name in threshold_names)], rows)


class _Predictor:
    """Score stored bags, feature files and encoded slides with one run."""

    def __init__(self, run_outputs: RunOutputs, default_mpp: float | None) -> None:
        self._run_outputs, self._default_mpp, self._run = run_outputs, default_mpp, run_outputs.require_run()
        self.store = run_outputs.project.require_bag_store(self._run.snapshot.features)
        self.resolver = SlideResolver(run_outputs.project, self.store)
        self._card = read_imported_card(self._run)
        self._review_index = run_outputs.project.open_review_log().replay_non_tile_events()[0]
        # Withdrawn and rescanned slides count too, since the models were trained on them.
        records, patient_by_slide = self._run.snapshot.cases, run_outputs.project.cohort.patient_by_slide
        self._fold_by_slide = {record.slide_id: record.fold for record in records}
        self._fold_by_patient = {normalize_name(record.patient_id): record.fold for record in records} | {
            normalize_name(patient_by_slide[slide_id]): fold
            for slide_id, fold in self._fold_by_slide.items()
            if slide_id in patient_by_slide
        }

    @cached_property
    def _scorer(self) -> SlideScorer:
        return SlideScorer(load_folds(self._run), load_references(self._run, self.store))

    @cached_property
    def _fold_by_features(self) -> dict[str, int]:
        """Folds by feature digest, to recognise a cohort slide in another file, such as an anonymised copy."""
        records = (record for record in self._run.snapshot.cases if self.store.read_metadata(record.slide_id))
        return {compute_feature_digest(self.store.map_features(record.slide_id)): record.fold for record in records}

    def score_stored_bag(self, slide_input: SlideInput) -> PredictionResult:
        """Return the run's stored prediction, or score the bag if it was added or re-embedded after the run."""
        run_outputs, slide_id = self._run_outputs, slide_input.slide.slide_id
        outputs, call = (
            run_outputs.read_slide_outputs(slide_id),
            get_slide_call(run_outputs, slide_id, self._review_index),
        )
        if call is None or outputs.scores is None:
            return self.score_features(slide_input, self.store.map_features(slide_id), outputs.tiles)
        fold = run_outputs.records[slide_id].fold
        return _build_result(
            slide_input.name, run_outputs.predictions[slide_id], call, outputs.tiles, outputs.scores, fold
        )

    def score_feature_file(self, slide_input: SlideInput, path: Path) -> PredictionResult:
        """Score the feature file at `path`. Raise `SlideError` if its encoder or feature count is not the run's."""
        feature_file, recipe = open_feature_file(path), self.store.recipe
        if (
            feature_file is None
            or feature_file.signature.feature_count != recipe.imported_width
            or feature_file.signature.encoder not in recipe.encoder
        ):
            raise SlideError(
                f"{path.name} lacks the features that this run was trained on ({recipe.encoder}). Give the slide."
            )
        mpp, slide = slide_input.slide.mpp, slide_input.slide
        if feature_file.is_in_microns and mpp is None and slide.path:
            with suppress(SlideError):
                mpp = open_source(self._run_outputs.project.get_slide_path(slide)).mpp
        return self.score_features(slide_input, *read_bag(path, feature_file, mpp or self._default_mpp))

    def build_request(self, slide_input: SlideInput, path: Path) -> SlideRequest:
        """Return the request to encode `path`. The cohort's pixel size overrides the file's, as in `embed`."""
        slide, recipe = slide_input.slide, self.store.recipe
        if recipe.imported_width:
            raise SlideError(
                f"{path.name} cannot be encoded here: the run was trained on {recipe.encoder} features. "
                "Give its feature file."
            )
        if slide.mpp is None and self._default_mpp is not None and not open_source(path).mpp:
            slide = replace(slide, mpp=self._default_mpp)
        return SlideRequest(path, slide)

    def score_features(self, slide_input: SlideInput, features: np.ndarray, tiles: Tiles | None) -> PredictionResult:
        """Score (m, d) `features` with the fold that held out the slide's patient, or else with all folds."""
        fold, scorer = self._find_fold(slide_input, features), self._scorer
        bag = SlideBag(
            "", None, len(features), lambda: features, tiles.find_neighbors() if tiles else None, tiles=tiles
        )
        # Single-threaded, as in training, so that floating-point sums are bit-identical.
        with create_worker_pool(1) as pool:
            slide_scores = pool.submit(scorer.score_bag, bag, fold).result()
        warnings = (SlideWarning.NOT_CHECKED,) if slide_scores.prediction.distance_ratio is None else ()
        call = build_call(self._run_outputs, slide_scores.prediction, fold, warnings=warnings)
        return _build_result(slide_input.name, slide_scores.prediction, call, tiles, slide_scores.tile_scores, fold)

    def _find_fold(self, slide_input: SlideInput, features: np.ndarray) -> int:
        """Return the fold that held out the slide's patient, or `TEST_FOLD` if no fold trained on the patient."""
        slide, card = slide_input.slide, self._card
        if card and (fold := find_fold_by_content(card, slide_input.fingerprint, features)) is not None:
            return fold
        if (fold := self._fold_by_features.get(compute_feature_digest(features))) is not None:
            return fold
        if (fold := self._fold_by_slide.get(slide.slide_id)) is not None:
            return fold
        if (fold := self._fold_by_patient.get(normalize_name(slide.patient_id))) is not None:
            return fold
        fold = find_fold_by_id(card, slide.slide_id, slide.patient_id, allow_serial=False) if card else None
        return TEST_FOLD if fold is None else fold


def _build_result(
    name: str, prediction: Prediction, call: SlideCall, tiles: Tiles | None, tile_scores: FloatArray, fold: int
) -> PredictionResult:
    reported_prediction = prediction.model_copy(update={"predicted": call.predicted, "threshold": call.threshold})
    return PredictionResult(name, reported_prediction, tiles, tile_scores, fold, call=call)
