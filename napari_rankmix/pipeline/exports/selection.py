"""Filtering of an export's slides by id, site and grade."""

from collections.abc import Collection
from dataclasses import dataclass

from napari_rankmix.analysis.review_index import ReviewIndex
from napari_rankmix.domain.cohort import Slide, normalize_name
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.reviews import GRADES, parse_grade
from napari_rankmix.pipeline.worklist import WorklistFilter
from napari_rankmix.project.project import Project


@dataclass(frozen=True)
class SlideSelection:
    """The result of applying `slide_filter` to a cohort."""

    slides: dict[str, Slide]
    """By id, in cohort order."""
    slide_filter: WorklistFilter

    def includes(self, slide_id: str) -> bool:
        """Return whether reviews of `slide_id` are exported. Without a filter all are, even of unlisted slides."""
        return slide_id in self.slides or self.slide_filter == WorklistFilter()


def select_slides(
    project: Project,
    review_index: ReviewIndex,
    *,
    slide_id: str | None = None,
    site: str | None = None,
    grade: str | None = None,
) -> SlideSelection:
    """Return the slides that match every given value. `grade` is the current one, as a number or a name.

    A value that the cohort lacks is a `RankmixError`, since a typing error would otherwise give an empty export.
    """
    if grade is not None:
        grade = parse_grade(normalize_name(str(grade))) or grade
    _validate_choice("slide", slide_id, project.slides)
    _validate_choice("site", site, dict.fromkeys(slide.site for slide in project.slides.values()))
    _validate_choice("grade", grade, GRADES)
    slide_filter = WorklistFilter(slide_id=slide_id, site=site, grade=grade)
    slides = (slide for slide in project.slides.values() if slide_filter.matches(slide, review_index.get_grade(slide)))
    return SlideSelection({slide.slide_id: slide for slide in slides}, slide_filter)


def _validate_choice(parameter: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        names = [choice for choice in choices if choice]
        hint = f"Choose from {format_truncated_list(names, 8)}." if names else f"No slide has a {parameter}."
        raise RankmixError(f"Invalid {parameter}={value!r}: the project has no such {parameter}. {hint}")
