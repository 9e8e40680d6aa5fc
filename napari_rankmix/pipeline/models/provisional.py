"""Embed a large cohort in a balanced order, and train a provisional run on its first slides."""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest

from napari_rankmix.domain.cohort import TEST_FOLD, Slide
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.progress import Progress, ignore_progress, scale_progress
from napari_rankmix.domain.recipes import EnsembleRecipe, TrainRecipe
from napari_rankmix.domain.targets import QUALITY_TARGET
from napari_rankmix.pipeline.cohort_bags import read_current_bags
from napari_rankmix.pipeline.extraction.embed import EmbeddingResult, SkippedTiles, embed_slides
from napari_rankmix.pipeline.models.ensemble import prepare_ensemble, train_ensemble
from napari_rankmix.pipeline.models.snapshot import MIN_FOLDS_PER_CLASS
from napari_rankmix.pipeline.models.train import prepare_run, train_run
from napari_rankmix.pipeline.training_labels import get_training_label, is_excluded
from napari_rankmix.project.bags import BagStore
from napari_rankmix.project.project import Project
from napari_rankmix.project.runs import Run

EMBEDDING_BUDGET_SECONDS = 540
"""Leaves six of fifteen minutes for a slide that is larger than the average, the run and its ensemble."""
MIN_REMAINING_SECONDS = 300
"""If embedding will end sooner, a provisional run would delay the complete one for little gain."""
SUFFICIENT_PATIENTS_PER_CLASS = 15
"""With this many in every class, the provisional run starts before the budget is spent."""
MIN_PATIENT_COUNT = 8


@dataclass(frozen=True, eq=False)
class ProvisionalEmbeddingResult:
    """The result of `embed_with_provisional_run`."""

    embedding: EmbeddingResult | None
    """None if the features are imported."""
    run: Run | None = None
    """The provisional run that this call finished."""
    error_message: str = ""
    """Why the provisional run or its ensemble could not be trained."""


def embed_with_provisional_run(
    project: Project,
    store: BagStore,
    recipe: TrainRecipe,
    progress: Progress = ignore_progress,
    clock: Callable[[], float] = time.monotonic,
) -> ProvisionalEmbeddingResult:
    """Embed the slides, and pause once to make a provisional run of `recipe` current, if its target has no run.

    A provisional run that was cancelled is finished after the next slide at the latest. `clock` returns seconds.
    """
    project = project.store_reviewed_folds()
    labels = _get_trainable_labels(project, recipe) if _needs_provisional_run(project) else {}
    if len(set(labels.values())) < 2:
        return ProvisionalEmbeddingResult(embed_slides(project, store, progress=progress))
    slides = order_slides(project.slides.values(), labels)
    trigger = _ProvisionalTrigger(project, store, labels, clock)
    first = embed_slides(project, store, progress=progress, slides=slides, should_stop=trigger.is_due)
    if first is None or not first.pending_count:
        return ProvisionalEmbeddingResult(first)
    fraction = first.embedded_count / (first.embedded_count + first.pending_count)
    run, error_message = _train_provisional_run(
        project, store, recipe, lambda activity, _: progress(f"Provisional model: {activity.lower()}", fraction)
    )

    def report_remaining(activity: str, remaining_fraction: float) -> None:
        prefix = "A provisional model is ready to review. " if run else ""
        scale_progress(progress, fraction, 1, 1 - fraction)(prefix + activity, remaining_fraction)

    # The cohort is read again, since slides may have been withdrawn or corrected meanwhile.
    project = Project(project.directory, project.target.name)
    slides = order_slides(project.slides.values(), labels)
    second = embed_slides(project, store, progress=report_remaining, slides=slides)
    return ProvisionalEmbeddingResult(_merge_results(first, second) if second else first, run, error_message)


def order_slides(slides: Iterable[Slide], labels: Mapping[str, str]) -> list[Slide]:
    """Return `slides` such that every prefix is balanced over classes, and within a class over folds and patients.

    `labels` gives the class of each slide that can be trained on, by id; the others come last. A patient's further
    slides of one class follow every patient's first. Ties are broken by a hash, since ids often follow site or date.
    """
    repeat_counts: Counter[tuple[str, str]] = Counter()
    groups: dict[int, dict[str, dict[int, list[Slide]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    other_slides = []
    for slide in sorted(slides, key=lambda slide: hashlib.sha256(slide.slide_id.encode()).digest()):
        if label := labels.get(slide.slide_id):
            groups[repeat_counts[slide.patient_id, label]][label][slide.fold].append(slide)
            repeat_counts[slide.patient_id, label] += 1
        else:
            other_slides.append(slide)
    slides_by_class: dict[str, list[Slide]] = defaultdict(list)
    for repeat_index in sorted(groups):
        for label, slides_by_fold in groups[repeat_index].items():
            slides_by_class[label] += _interleave(slides_by_fold[fold] for fold in sorted(slides_by_fold))
    return [*_interleave(slides_by_class.values()), *other_slides]


def _interleave(sequences: Iterable[Sequence[Slide]]) -> list[Slide]:
    return [slide for slide in chain.from_iterable(zip_longest(*sequences)) if slide]


def _get_trainable_labels(project: Project, recipe: TrainRecipe) -> dict[str, str]:
    """Return the label by slide id, without the unlabelled, the excluded and the test split."""
    review_index = project.load_review_index()
    return {
        slide.slide_id: label
        for slide in project.slides.values()
        if slide.fold != TEST_FOLD
        and not is_excluded(review_index.get_grade(slide), project.target)
        and (label := get_training_label(slide, review_index, project.target, recipe, project.classes))
    }


def _needs_provisional_run(project: Project) -> bool:
    """Return whether the target has no current run, or only a provisional one whose ensemble was cancelled."""
    run = project.runs.get_current_run()
    return run is None or (
        run.snapshot.is_provisional
        and not run.result.imported
        and run.recipe.target != QUALITY_TARGET
        and run.get_current_ensemble() is None
    )


class _ProvisionalTrigger:
    """Decide from the elapsed time and the embedded patients when embedding pauses for the provisional run."""

    def __init__(
        self, project: Project, store: BagStore, labels: Mapping[str, str], clock: Callable[[], float]
    ) -> None:
        self._project, self._store, self._labels, self._clock = project, store, labels, clock
        self._start_time = clock()
        self._was_started = any(run.snapshot.is_provisional for run in project.runs.list_runs())

    def is_due(self, finished_count: int, pending_count: int) -> bool:
        """Return whether to pause after `finished_count` slides, with `pending_count` left."""
        elapsed_seconds = self._clock() - self._start_time
        seconds_per_slide = elapsed_seconds / finished_count
        if seconds_per_slide * pending_count < MIN_REMAINING_SECONDS:
            return False
        patients_by_class: dict[str, dict[str, int]] = {label: {} for label in self._labels.values()}
        for slide_id in read_current_bags(self._project, self._store).keys() & self._labels.keys():
            slide = self._project.slides[slide_id]
            patients_by_class[self._labels[slide_id]][slide.patient_id] = slide.fold
        trainable_counts = [
            len(fold_by_patient)
            for fold_by_patient in patients_by_class.values()
            if len(set(fold_by_patient.values())) >= MIN_FOLDS_PER_CLASS
        ]
        if len(trainable_counts) < 2 or sum(trainable_counts) < MIN_PATIENT_COUNT:
            return False
        is_sufficient = min(map(len, patients_by_class.values())) >= SUFFICIENT_PATIENTS_PER_CLASS
        return self._was_started or is_sufficient or elapsed_seconds + seconds_per_slide > EMBEDDING_BUDGET_SECONDS


def _train_provisional_run(
    project: Project, store: BagStore, recipe: TrainRecipe, progress: Progress
) -> tuple[Run | None, str]:
    """Return the run if it was finished, and the message of any error, which must not stop the embedding."""
    project = Project(project.directory, project.target.name)
    project.set_current_bag_store(store)
    run = None
    try:
        run = prepare_run(project, recipe, store, is_provisional=True)
        train_run(project, run, progress=progress)
        if recipe.target != QUALITY_TARGET:
            ensemble = prepare_ensemble(project, run, EnsembleRecipe())
            train_ensemble(project, ensemble, progress=progress)
            run.set_current_ensemble(ensemble)
    except RankmixError as error:
        return run if run and run.is_finished else None, str(error)
    return run, ""


def _merge_results(first: EmbeddingResult, second: EmbeddingResult) -> EmbeddingResult:
    """Slides that failed in the `first` pass are retried in the `second`, which reports them again."""
    skipped_tiles = tuple(error for error in first.slide_errors if isinstance(error, SkippedTiles))
    return replace(
        second,
        slide_errors=skipped_tiles + second.slide_errors,
        embedded_count=first.embedded_count + second.embedded_count,
    )
