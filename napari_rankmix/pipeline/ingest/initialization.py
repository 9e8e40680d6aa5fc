"""Create a project from tables and a directory of slides, or add to an existing one."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import structs

from napari_rankmix.analysis.target_labels import list_target_names, validate_classes
from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.cohort_changes import CohortChange, StoredTable, TargetSettings
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.identifiers import get_identifier_key
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.tables import require_unambiguous_patients
from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.pipeline.exports.output_digests import record_input_tables
from napari_rankmix.pipeline.ingest.intake_report import (
    describe_changes,
    find_class_problems,
    find_fold_problems,
    find_patient_problems,
    find_respelled_slides,
    find_table_conflicts,
    summarize_cohort,
)
from napari_rankmix.pipeline.ingest.linking import SlideLinker
from napari_rankmix.pipeline.ingest.scans import SlideFile, get_scan, list_changed_scans, list_slide_files
from napari_rankmix.pipeline.ingest.table_roles import ColumnOverrides, read_tables
from napari_rankmix.pipeline.ingest.targets import choose_negative_setting, has_format_1_classes
from napari_rankmix.pipeline.ingest.validation import (
    INTAKE_FILE_NAME,
    Intake,
    SlideHeader,
    find_header_problem,
    validate_mpp,
)
from napari_rankmix.project.cohort_log import CohortLog
from napari_rankmix.project.project import Project, compute_slide_roots
from napari_rankmix.project.settings import FORMAT_VERSION, SETTINGS_FILE_NAME, Settings

MAX_GIVEN_FOLDS = 10


def initialize_project(
    project_directory: Path,
    label_table_paths: Sequence[Path] = (),
    slide_directory: Path | None = None,
    *,
    negative: str | None = None,
    columns: ColumnOverrides | None = None,
    patient_pattern: str | None = None,
    mpp: float | None = None,
    progress: Progress = ignore_progress,
) -> Intake:
    """Create the project in `project_directory`, or add to it, as one change of its log. Return the intake report.

    The later of two tables wins cell by cell. `mpp` applies to the listed slides whose files state no pixel size. If
    the input is refused, or another scan would replace a slide, raise `RankmixError` and change nothing.
    """
    project = _open_or_stage_project(project_directory)
    has_options = project.cohort.all_slides and (mpp is not None or negative is not None)
    if not label_table_paths and slide_directory is None and not has_options:
        raise RankmixError(
            "There is nothing to add. Give a label table with --labels, a directory with --slides, or both."
        )
    if slide_directory is not None and not slide_directory.is_dir():
        raise RankmixError(f"{slide_directory} is not a directory. Give the directory that holds the slides.")
    if mpp is not None:
        validate_mpp(mpp)

    roots = compute_slide_roots(project.directory, slide_directory) if slide_directory else ()
    change = CohortChange(slide_roots=() if project.settings.slide_roots[: len(roots)] == roots else roots)
    rooted_project = project.with_change(change)
    files = list_slide_files(project.directory, rooted_project.settings.slide_roots, slide_directory)
    tables, problems = read_tables(project, label_table_paths, columns or {}, patient_pattern, files)
    linker = SlideLinker(rooted_project, files, is_new_directory=slide_directory is not None)
    pinned_slides = linker.add_existing_slides(project)
    tables = _link_tables(linker, tables, adds_files=slide_directory is not None)
    if not linker.slides:
        raise RankmixError(_format_no_slides_error(tables, slide_directory))
    headers, header_problems = linker.read_headers(progress)
    is_directory_batch = slide_directory is not None and not any(table.slide_ids for table in tables)
    batch_headers = _select_directory_headers(project, headers, files) if is_directory_batch else headers
    change = structs.replace(
        change,
        new_slides=tuple(get_scan(slide) for slide_id, slide in linker.slides.items() if slide_id not in pinned_slides),
        scans=list_changed_scans(project.cohort.all_slides, pinned_slides)
        + list_changed_scans(pinned_slides, linker.slides),
        tables=() if _is_repetition(project, tables) else tuple(tables),
        mpp_defaults=_select_mpp_defaults(project, batch_headers, mpp),
    )
    change = _add_target_settings(project, change, negative)
    updated_project = project.with_change(change)
    _validate_cohort(updated_project, tables)
    change = _add_folds(updated_project, change)

    default_project = updated_project.with_target(None)
    slides = updated_project.slides
    problems += [
        *linker.list_mismatches(),
        *find_patient_problems(updated_project, tables),
        *find_respelled_slides(project, updated_project),
        *find_table_conflicts(updated_project, len(tables)),
        *header_problems,
        *filter(None, (find_header_problem(headers[name], slides[name].mpp) for name in headers if name in slides)),
        *find_fold_problems(default_project),
        *find_class_problems(default_project),
    ]
    intake = Intake(summary=tuple(summarize_cohort(default_project)), problems=tuple(dict.fromkeys(problems)))
    change_lines = describe_changes(project, updated_project, tables)
    for path in label_table_paths:
        project.cohort_log.store_table(path.name, path.read_bytes())
    project.cohort_log.append_change(change)
    record_input_tables(project.directory, label_table_paths)
    _write_intake(project.directory / INTAKE_FILE_NAME, intake)
    return Intake(summary=(*intake.summary, *change_lines), problems=intake.problems)


def _open_or_stage_project(directory: Path) -> Project:
    """Return the project seen for `label`. One that does not exist yet has the changes of any unfinished `init`."""
    if (directory / SETTINGS_FILE_NAME).exists():
        return Project(directory, LABEL_TARGET)
    directory, settings = directory.resolve(), Settings(format=FORMAT_VERSION)
    return Project.from_changes(directory, settings, CohortLog(directory).read_changes(settings), LABEL_TARGET)


def _link_tables(linker: SlideLinker, tables: list[StoredTable], *, adds_files: bool) -> list[StoredTable]:
    """Return `tables` with the slide of each row. Without a table of slides, files are added if `adds_files`."""
    if any(table.parsed.row_kind == "slide" for table in tables):
        return [
            structs.replace(table, slide_ids=linker.link_table(table.parsed))
            if table.parsed.row_kind == "slide"
            else table
            for table in tables
        ]
    patient_keys = {
        get_identifier_key(name) for table in tables for name in table.parsed.get_role_values("patient") or ()
    }
    linker.link_files(patient_keys if tables or not adds_files else None)
    return tables


def _format_no_slides_error(tables: Sequence[StoredTable], slide_directory: Path | None) -> str:
    if not tables:
        return f"{slide_directory} holds no slides. Check the path."
    patients = format_truncated_list(tables[0].parsed.get_role_values("patient") or (), 3)
    cause = f"no file in {slide_directory} is named after one" if slide_directory else "no slides were given"
    return (
        f"{tables[0].parsed.name} lists patients ({patients}), and {cause}. "
        "Add a table of slides with their patients, or slides with TCGA barcodes. "
        "If its rows are slides, name their column with --id-column."
    )


def _select_directory_headers(
    project: Project, headers: Mapping[str, SlideHeader], files: Mapping[str, SlideFile]
) -> dict[str, SlideHeader]:
    """Return the `headers` of the slides whose file is among `files`, or that have no given pixel size yet."""
    paths = {file.path.resolve() for file in files.values()}
    calibrated_ids = {slide_id for slide_id, slide in project.cohort.all_slides.items() if slide.mpp is not None}
    return {
        slide_id: header
        for slide_id, header in headers.items()
        if header.path in paths or slide_id not in calibrated_ids
    }


def _select_mpp_defaults(project: Project, headers: Mapping[str, SlideHeader], mpp: float | None) -> dict[str, float]:
    if mpp is None:
        return {}
    defaults = {slide_id: value for change in project.cohort.changes for slide_id, value in change.mpp_defaults.items()}
    return {
        slide_id: mpp for slide_id, header in headers.items() if header.mpp is None and defaults.get(slide_id) != mpp
    }


def _is_repetition(project: Project, tables: Sequence[StoredTable]) -> bool:
    """Return whether `tables` are the ones that were stored last, and so change nothing."""
    for change in reversed(project.cohort.changes):
        if change.tables:
            break
        if change.targets.get(LABEL_TARGET, TargetSettings()).column:  # It has replaced the last tables' labels.
            return False
    last_tables = project.cohort.tables.tables[-len(tables) :]
    return [(table.parsed, table.slide_ids) for table in last_tables] == [
        (table.parsed, table.slide_ids) for table in tables
    ]


def _add_target_settings(project: Project, change: CohortChange, negative: str | None) -> CohortChange:
    """Return `change` with the negative classes, so that a later table neither moves one nor loses a renamed one."""
    has_labels = any("label" in table.parsed.column_by_role for table in change.tables)
    targets = {LABEL_TARGET: TargetSettings(classes=())} if has_labels and has_format_1_classes(project) else {}
    updated_project = project.with_change(structs.replace(change, targets=targets))
    default_name = updated_project.with_target(None).target.name
    for name in dict.fromkeys([default_name, *list_target_names(updated_project.cohort)]):
        requested_negative = negative if name == default_name else None
        setting = choose_negative_setting(
            project.with_target(name), updated_project.with_target(name), requested_negative
        )
        if setting is not None:
            targets[name] = structs.replace(targets.get(name, TargetSettings()), negative=setting)
    return structs.replace(change, targets=targets)


def _validate_cohort(project: Project, tables: Sequence[StoredTable]) -> None:
    cohort, join = project.cohort, project.cohort.tables
    for target in project.list_targets():
        validate_classes(target)
    if (fold_count := 1 + max(cohort.given_folds.values(), default=0)) > MAX_GIVEN_FOLDS:
        raise RankmixError(
            f"The fold column has {fold_count} distinct values, over the limit of {MAX_GIVEN_FOLDS}. "
            "Merge some folds, or rename the column."
        )
    # The question was settled for the slides of a table with --patient-column 0, and for those of format 1.
    settled_ids = set(join.named_patients).union(
        *(table.slide_ids for table in join.tables if table.parsed.patient_rule == "one_per_slide" or not table.digest)
    )
    for table in tables:
        patients = table.parsed.get_role_values("patient") or ()
        slide_ids = table.slide_ids or [
            slide_id for name in patients for slide_id in join.slides_by_patient_key.get(get_identifier_key(name), ())
        ]
        require_unambiguous_patients(table.parsed, [name for name in slide_ids if name not in settled_ids])


def _add_folds(updated_project: Project, change: CohortChange) -> CohortChange:
    """Return `change` with the folds that it newly assigns, for `label` and every target that has stored folds."""
    folds = {}
    for name in dict.fromkeys([LABEL_TARGET, *updated_project.cohort.stored_folds]):
        view = updated_project.with_target(name).target_labels
        if view.can_store_folds(view.labels) and (unstored_folds := view.list_unstored_folds(view.folds)):
            folds[name] = unstored_folds
    return structs.replace(change, folds=folds)


def _write_intake(path: Path, intake: Intake) -> None:
    content = intake.model_dump_json().encode()
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)
