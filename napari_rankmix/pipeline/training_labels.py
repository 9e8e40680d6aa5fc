"""A slide's labels as a run records them. A label outside the run's classes, such as a typo, is empty."""

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import Classes, Slide
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.reviews import GRADES, UNUSABLE
from napari_rankmix.domain.targets import QUALITY_CLASSES, Target


def get_training_label(
    slide: Slide, review_index: ReviewIndex, target: Target, recipe: TrainRecipe, classes: Classes
) -> str:
    """Return the label of `slide` for `target`, after reviews."""
    if target.is_quality:
        return _classify_grade(review_index.get_grade(slide), recipe.poor_from)
    return _filter_label(review_index.get_slide_label(slide), classes)


def get_table_labels(slide: Slide, target: Target, recipe: TrainRecipe, classes: Classes) -> tuple[str, str]:
    """Return the tables' label of `slide`, and its original label, which differs after `export labels` and `init`."""
    if target.is_quality:
        return _classify_grade(slide.quality, recipe.poor_from), _classify_grade(
            slide.original_quality, recipe.poor_from
        )
    # The label of a class that the run omitted is kept, since more slides of that class make the run stale.
    table_label = slide.label if slide.label in target.classes else _filter_label(slide.label, classes)
    return table_label, _filter_label(slide.original_label, classes)


def is_excluded(grade: str, target: Target) -> bool:
    """Return whether a slide with `grade` is left out of training. The quality target learns from such slides."""
    return grade == UNUSABLE and not target.is_quality


def _classify_grade(grade: str, poor_from: str) -> str:
    grades = list(GRADES)
    return QUALITY_CLASSES.names[grades.index(grade) >= grades.index(poor_from)] if grade in grades else ""


def _filter_label(label: str, classes: Classes) -> str:
    return label if label in classes.names else ""
