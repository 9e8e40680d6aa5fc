"""The NoisyEnsembles paper's studies, on the user's cohort. None changes the project's current run or ensemble."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from napari_rankmix.analysis.abstention import TileVoteResults
from napari_rankmix.analysis.group_comparison import compare_groups
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.progress import UNSHARDED, Progress, ignore_progress, scale_progress
from napari_rankmix.domain.recipes import EnsembleRecipe
from napari_rankmix.domain.results import SlideRecord
from napari_rankmix.pipeline.extraction.embed import embed_slides, prepare_embedding
from napari_rankmix.pipeline.models.ensemble import prepare_ensemble, train_ensemble
from napari_rankmix.pipeline.models.members import train_members
from napari_rankmix.pipeline.models.study_results import (
    GroupAccuracy,
    GroupStudy,
    MissingInput,
    QualityStudy,
    StudyResult,
    SubsetAccuracy,
    Trial,
    TrialStudy,
)
from napari_rankmix.pipeline.models.train import prepare_run, train_run
from napari_rankmix.pipeline.models.voting import evaluate_members
from napari_rankmix.project.project import Project
from napari_rankmix.project.quality_store import read_quality
from napari_rankmix.project.runs import Ensemble, Run


class _MissingInputError(Exception):
    """Abort a study whose input is missing; `run_study` returns `missing_input` as the result."""

    def __init__(self, missing_input: MissingInput) -> None:
        self.missing_input = missing_input


@dataclass(frozen=True)
class _StudyContext:
    """The arguments of `run_study` that every study function receives."""

    project: Project
    run: Run
    recipe: EnsembleRecipe
    progress: Progress

    def train_full_ensemble(self) -> Ensemble:
        """Return the ensemble of the unchanged recipe, with its votes on every tile."""
        ensemble = self.prepare_ensemble(self.run, self.recipe)
        train_ensemble(self.project, ensemble, progress=self.progress)
        return ensemble

    def run_trials(
        self, level: str, progress: Progress, run: Run | None = None, **recipe_updates: object
    ) -> list[Trial]:
        """Return a trial for each test site of the recipe with `recipe_updates`, on evaluation tiles only."""
        ensemble = self.prepare_ensemble(run or self.run, self.recipe.with_updates(**recipe_updates))
        train_members(self.project, ensemble, UNSHARDED, scale_progress(progress, 0, 10, 9))
        slides, trials = evaluate_members(self.project, ensemble, scale_progress(progress, 9, 10)), []
        labelled_records = (record for record in ensemble.snapshot.cases if record.slide_id in ensemble.tile_labels)
        for site in sorted({record.site for record in labelled_records}):
            votes = TileVoteResults.concatenate(slide.votes for slide in slides if slide.record.site == site)
            evaluated_votes = votes.drop_rare_classes()
            curve = evaluated_votes.compute_curve(ensemble.recipe.size, ensemble.snapshot.classes.names)
            trials.append(Trial(level, site, len((evaluated_votes if curve else votes).true_labels), curve))
        return trials

    def prepare_ensemble(self, run: Run, recipe: EnsembleRecipe) -> Ensemble:
        """Return the ensemble of these inputs, or raise `_MissingInputError` if no tile has a class."""
        ensemble = prepare_ensemble(self.project, run, recipe)
        if not any(labels.has_class.any() for labels in ensemble.tile_labels.values()):
            raise _MissingInputError(MissingInput.TILE_LABELS)
        return ensemble


def run_study(
    project: Project, run: Run, name: str, recipe: EnsembleRecipe, progress: Progress = ignore_progress
) -> StudyResult:
    """Run the study `name`, a key of `STUDIES`, with ensembles of `recipe` on the pseudo labels of `run`."""
    if name not in STUDIES:
        raise RankmixError(f"Invalid name={name!r}: there is no such study. Choose from {', '.join(STUDIES)}.")
    try:
        return STUDIES[name](_StudyContext(project, run, recipe, progress))
    except _MissingInputError as error:
        return error.missing_input


def _run_noise_study(context: _StudyContext) -> TrialStudy:
    return _vary_setting(context, "noise", {f"{percent}%": percent / 100 for percent in range(0, 35, 5)})


def _run_one_class_study(context: _StudyContext) -> TrialStudy:
    return _vary_setting(context, "one_class", {"one": True, "both": False})


def _vary_setting(context: _StudyContext, setting: str, values: Mapping[str, object]) -> TrialStudy:
    trials = []
    for index, (level, value) in enumerate(values.items()):
        trials += context.run_trials(
            level, scale_progress(context.progress, index, len(values)), None, **{setting: value}
        )
    return TrialStudy(trials)


def _run_transfer_study(context: _StudyContext) -> TrialStudy:
    sites = sorted({record.site for record in context.run.snapshot.cases} - {""})
    if len(sites) < 2:
        raise _MissingInputError(MissingInput.SITES)
    trials, error_messages = [], []
    for index, site in enumerate(sites):
        try:
            trials += context.run_trials(site, scale_progress(context.progress, index, len(sites)), train_site=site)
        except RankmixError as error:
            error_messages.append(str(error))
    return TrialStudy(trials, error_messages)


def _run_grade_study(context: _StudyContext) -> GroupStudy:
    slides = evaluate_members(context.project, context.train_full_ensemble(), ignore_progress)
    accuracies = [
        (slide.record, float((slide.votes.voted_labels == slide.votes.true_labels).mean())) for slide in slides
    ]
    by_grade = _group_patients((record.grade, record, accuracy) for record, accuracy in accuracies if record.grade)
    by_site = _group_patients((record.site, record, accuracy) for record, accuracy in accuracies if record.site)
    by_site_and_grade = _group_patients(
        ((record.site, record.grade), record, accuracy)
        for record, accuracy in accuracies
        if record.site and record.grade
    )
    return GroupStudy(
        by_grade=_average_groups(by_grade),
        by_site=_average_groups(by_site),
        by_site_and_grade=_average_groups(by_site_and_grade),
        grade_test=compare_groups(by_grade),
        site_test=compare_groups(by_site),
        tile_count=sum(len(slide.rows) for slide in slides),
    )


def _group_patients[Key: (str, tuple[str, str])](
    slides: Iterable[tuple[Key, SlideRecord, float]],
) -> dict[Key, list[float]]:
    """Return each group's patient means, since the statistical tests assume independent samples."""
    groups: dict[Key, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for key, record, accuracy in slides:
        groups[key][record.patient_id].append(accuracy)
    return {key: [float(np.mean(values)) for values in groups[key].values()] for key in sorted(groups)}


def _average_groups[Key](groups: Mapping[Key, list[float]]) -> dict[Key, GroupAccuracy]:
    return {key: GroupAccuracy(len(values), float(np.mean(values))) for key, values in groups.items()}


def _run_quality_study(context: _StudyContext) -> QualityStudy:
    project, ensemble = context.project, context.train_full_ensemble()
    if not any(read_quality(project, record.slide_id) for record in ensemble.snapshot.cases):
        raise _MissingInputError(MissingInput.QUALITY)
    store, votes_by_slide = project.require_bag_store(ensemble.snapshot.features), []
    passed_masks, retained_masks = [np.zeros(0, bool)], [np.zeros(0, bool)]
    for record, rows, slide_votes in evaluate_members(project, ensemble, ignore_progress):
        quality, tiles = read_quality(project, record.slide_id), store.read_tiles(record.slide_id)
        if quality and tiles:
            votes_by_slide.append(slide_votes)
            passed_masks.append(quality.compute_pass_mask(Tiles(tiles.xy[rows], tiles.size)))
            retained_masks.append(slide_votes.agreement >= ensemble.result.get_threshold(record.fold))
    votes = TileVoteResults.concatenate(votes_by_slide)
    is_passed, is_retained = np.concatenate(passed_masks), np.concatenate(retained_masks)

    def evaluate_subset(mask: np.ndarray) -> SubsetAccuracy:
        return SubsetAccuracy(int(mask.sum()), votes.select_rows(mask).drop_rare_classes().compute_accuracy())

    return QualityStudy(
        total=evaluate_subset(np.ones_like(is_passed)),
        passed=evaluate_subset(is_passed),
        rejected=evaluate_subset(~is_passed),
        retained=evaluate_subset(is_retained),
        overlap_count=int((~is_passed & ~is_retained).sum()),
    )


def _run_stain_study(context: _StudyContext) -> TrialStudy:
    project, trials, slide_aucs = context.project, [], {}
    if project.require_bag_store().recipe.imported_width:
        raise _MissingInputError(MissingInput.PIXELS)
    context.prepare_ensemble(context.run, context.recipe)  # Fail on missing labels before any slide is embedded.
    for index, method in enumerate(("none", "macenko", "reinhard")):
        store = prepare_embedding(project, {"stain": method})
        embed_slides(project, store, progress=scale_progress(context.progress, 8 * index, 24, 6))
        run = prepare_run(project, context.run.recipe, store, project.study_runs)
        train_run(project, run, progress=scale_progress(context.progress, 8 * index + 6, 24))
        trials += context.run_trials(method, scale_progress(context.progress, 8 * index + 7, 24), run)
        slide_aucs[method] = next(iter(run.result.metrics.values()))["auc"]
    return TrialStudy(trials, slide_aucs=slide_aucs)


STUDIES: dict[str, Callable[[_StudyContext], StudyResult]] = {
    "noise": _run_noise_study,
    "one-class": _run_one_class_study,
    "transfer": _run_transfer_study,
    "grades": _run_grade_study,
    "qc": _run_quality_study,
    "stain": _run_stain_study,
}
