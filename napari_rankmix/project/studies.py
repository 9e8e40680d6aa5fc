"""Storage of the result tables of comparisons and studies, for the report."""

from pydantic import Field

from napari_rankmix.domain.recipes import Record
from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.project import Project
from napari_rankmix.project.serialization import read_record, write_record


class StudyTable(Record):
    """A table of formatted cells."""

    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


class Study(Record):
    """The stored result of one comparison or study."""

    title: str
    tables: tuple[StudyTable, ...] = ()
    notes: tuple[str, ...] = ()
    """Conclusions, and the reasons why any value could not be computed."""
    target: str = LABEL_TARGET
    """`write_study` sets this and the following field."""
    slides: dict[str, tuple[str, str, str]] = Field(default_factory=dict)
    """The patient id, label and fingerprint by slide id of the cohort that was studied; empty in format 1."""

    def format_lines(self) -> list[str]:
        """Return the title, the tables with aligned columns, and the notes, as lines of text."""
        lines = [self.title]
        for table in self.tables:
            widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
            lines += [
                "",
                *("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in (table.header, *table.rows)),
            ]
        return [*lines, "", *self.notes]


def write_study(project: Project, name: str, study: Study) -> None:
    """Store `study` under `name` for the project's target and current cohort, replacing any earlier one."""
    project.migrate()
    target_name = project.target.name
    stem = name if target_name == LABEL_TARGET else f"{name}.{make_file_stem(target_name)}"
    study = study.model_copy(update={"target": target_name, "slides": _describe_slides(project)})
    write_record(project.directory / "studies" / f"{stem}.json", study)


def read_studies(project: Project) -> dict[str, Study]:
    """Return the stored studies of the project's target, sorted by name."""
    studies = ((path, read_record(path, Study)) for path in sorted(project.directory.glob("studies/*.json")))
    return {path.name.partition(".")[0]: study for path, study in studies if study.target == project.target.name}


def is_study_stale(project: Project, study: Study) -> bool:
    """Return whether slides, patients or the tables' labels changed since `study`. Format 1 did not record them."""
    return bool(study.slides) and study.slides != _describe_slides(project)


def is_study_withdrawn(project: Project, study: Study) -> bool:
    """Return whether `study` counts a withdrawn slide, or took one patient's slides for those of several."""
    if not study.slides:
        return bool(project.cohort.withdrawn_ids)
    if not study.slides.keys() <= project.slides.keys():
        return True
    pairs = {(project.slides[slide_id].patient_id, patient_id) for slide_id, (patient_id, *_) in study.slides.items()}
    return len(dict(pairs)) < len(pairs)


def _describe_slides(project: Project) -> dict[str, tuple[str, str, str]]:
    return {slide.slide_id: (slide.patient_id, slide.label, slide.fingerprint) for slide in project.slides.values()}
