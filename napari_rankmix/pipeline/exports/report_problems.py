"""Redaction of intake problems for the report: the name of a file outside the study may identify a patient."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from napari_rankmix.pipeline.ingest.validation import read_intake
from napari_rankmix.project.project import Project

FILE_REFERENCE_PATTERN = re.compile(r"\.[A-Za-z]\w*|(?:^|\s)(?:[A-Za-z]:)?[/\\]\S")
"""A file name extension, or the start of an absolute path."""


class PublicProblem(NamedTuple):
    """A problem without the names of files outside the study."""

    description: str
    names: tuple[str, ...] = ()
    """The affected slides and classes of the study."""
    unnamed_count: int = 0
    """Further affected items."""
    hint: str = ""


def list_public_problems(project: Project, slide_errors: dict[str, str]) -> list[PublicProblem]:
    """Return the problems of the last intake, then `slide_errors`: embedding error messages by slide id."""
    public_names = {*project.slides, *project.classes.names}
    file_names = {PurePosixPath(slide.path).name for slide in project.slides.values() if slide.path}
    prefixes = sorted(f"{name} " for name in file_names | public_names)
    withdrawn_names = _list_withdrawn_names(project)

    def is_public(text: str) -> bool:
        """Return whether `text` has no withdrawn id, and no file reference but a leading name from the study."""
        if any(name in text and re.search(rf"\b{re.escape(name)}(?![^\W_])", text) for name in withdrawn_names):
            return False
        prefix = max((prefix for prefix in prefixes if text.startswith(prefix)), key=len, default="")
        return not FILE_REFERENCE_PATTERN.search(text.removeprefix(prefix))

    intake, problems, redacted_count = read_intake(project), [], 0
    for problem in intake.problems if intake else ():
        if is_public(problem.what):
            names = tuple(item for item in problem.items if item in public_names)
            hint = problem.remedy if is_public(problem.remedy) else ""
            problems.append(PublicProblem(problem.what, names, len(problem.items) - len(names), hint))
        else:
            redacted_count += 1
    if redacted_count:
        problems.append(PublicProblem("Other problems with input files", unnamed_count=redacted_count))
    problems += [PublicProblem(text) for text in slide_errors.values() if is_public(text)]
    if slide_ids := tuple(slide_id for slide_id, text in slide_errors.items() if not is_public(text)):
        problems.append(PublicProblem("Slides that could not be embedded", slide_ids))
    return problems


def _list_withdrawn_names(project: Project) -> set[str]:
    """Return the ids of the withdrawn slides, and of the patients who have no other slide."""
    slide_ids = project.cohort.withdrawn_ids
    patient_ids = {project.cohort.patient_by_slide[slide_id] for slide_id in slide_ids}
    return {*slide_ids, *patient_ids - {slide.patient_id for slide in project.slides.values()}}
