"""The lines and problems of an `Intake`: the cohort after an `init`, and how it differs from the one before."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from napari_rankmix.analysis.folds import find_duplicate_slides
from napari_rankmix.analysis.target_labels import MIN_CLASS_SIZE, count_training_patients
from napari_rankmix.domain.cohort import TEST_FOLD, Slide
from napari_rankmix.domain.cohort_changes import StoredTable
from napari_rankmix.domain.formatting import format_count, format_truncated_list
from napari_rankmix.domain.identifiers import get_identifier_key, get_tcga_patient
from napari_rankmix.domain.table_join import MAPPED_TARGET_COLUMN, ORIGINAL_PREFIX
from napari_rankmix.domain.tables import get_column_key, is_missing
from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.pipeline.ingest.matching import find_respelled_names
from napari_rankmix.pipeline.ingest.validation import Problem, list_problem
from napari_rankmix.project.project import Project

MAX_LISTED_CELLS = 20


def summarize_cohort(project: Project) -> list[str]:
    """Return the counts of slides, patients and folds, followed by `summarize_target`."""
    slides = project.slides.values()
    folds = {slide.fold for slide in slides} - {TEST_FOLD}
    patient_count = len({slide.patient_id for slide in slides})
    test_count = sum(slide.fold == TEST_FOLD for slide in slides)
    totals = f"{format_count(len(slides), 'slide')} of {format_count(patient_count, 'patient')}"
    test_description = f", with {format_count(test_count, 'slide')} kept for the test" if test_count else ""
    lines = [f"{totals} in {format_count(len(folds), 'fold')}{test_description}."]
    if withdrawn_count := len(project.cohort.withdrawn_ids):
        lines.append(f"Withdrawn, and left out: {format_count(withdrawn_count, 'slide')}.")
    if not project.target.column and (columns := _list_other_columns(project.cohort.tables.tables)):
        lines.append(f"No label column. Columns: {format_truncated_list(columns, 12)}. Choose one with rankmix target.")
    return lines + summarize_target(project)


def summarize_target(project: Project) -> list[str]:
    """Return the slide count of each class of the project's target, and of each spelling of a missing value."""
    target, labels, cells = project.target, project.target_labels.labels, project.target_labels.cells
    lines, counts = [], Counter(labels.values())
    if target.classes:
        class_counts = ", ".join(f"{name} {counts[name]}" for name in target.classes)
        task = f"The negative class is {target.negative}" if target.negative else "No negative class: this is subtyping"
        lines.append(f"Classes: {class_counts}. {task} (--negative changes that).")
    if target.column and counts[""]:
        spellings = Counter(cells[slide_id] or "blank" for slide_id, label in labels.items() if not label)
        descriptions = (f"{cell} ({count})" for cell, count in spellings.most_common())
        lines.append(
            f"The label is missing for {format_count(counts[''], 'slide')}: {format_truncated_list(descriptions, 12)}."
        )
    if any(name.casefold() == "none" for name in (*target.classes, *target.rare_classes)):
        lines.append("None was read as a class. If it means missing, run rankmix target with --map None=")
    return lines


def find_class_problems(project: Project) -> list[Problem]:
    """Return problems for rare classes, too few classes or patients, and sites that are confounded with the label."""
    classes, sizes = project.classes.names, count_training_patients(project.cohort, project.target_labels.labels)
    problems = list_problem(
        "Classes with too few patients, left out of training",
        project.rare_classes,
        "Correct them in the table, or merge them with rankmix target --map.",
    )
    if len(classes) == 1:
        problems += list_problem("Only one class", classes, "Add slides of another to train.")
    elif sizes:
        small_classes = (name for name in classes if sizes[name] < MIN_CLASS_SIZE)
        problems += list_problem("Classes with under two patients", small_classes, "Add more to train.")
    labels_by_site: dict[str, set[str]] = defaultdict(set)
    for slide in project.slides.values():
        if slide.label in classes and slide.site:
            labels_by_site[slide.site].add(slide.label)
    if len(labels_by_site) > 1 and len(classes) > 1 and all(len(labels) == 1 for labels in labels_by_site.values()):
        hint = "Add both classes from one site."
        problems.append(Problem(what="Every site holds one class, so a model may learn the site.", remedy=hint))
    return problems


def find_fold_problems(project: Project) -> list[Problem]:
    """Return problems for duplicate files, and for slides that were moved to keep a patient in one fold."""
    given_folds, slides = project.cohort.given_folds, project.slides.values()
    duplicates = (" = ".join(slide_ids) for slide_ids in find_duplicate_slides(slides))
    moved_slides = [slide for slide in slides if given_folds.get(slide.slide_id) != slide.fold]
    test_ids = (slide.slide_id for slide in moved_slides if slide.fold == TEST_FOLD)
    fold_ids = (slide.slide_id for slide in moved_slides if slide.fold != TEST_FOLD and slide.slide_id in given_folds)
    return [
        *list_problem("Copies of one file, kept in one fold", duplicates, "Remove the spare rows."),
        *list_problem("Moved to the test split, where their patient is", test_ids),
        *list_problem("Moved from the table's fold to the one where their patient is", fold_ids),
    ]


def find_patient_problems(project: Project, tables: Sequence[StoredTable]) -> list[Problem]:
    """Return problems for the slides of `tables` that have no patient, and for patients and slides left unjoined."""
    join, problems = project.cohort.tables, []
    for table in tables:
        parsed = table.parsed
        if parsed.row_kind == "patient":
            patients = parsed.get_role_values("patient") or ()
            names = [name for name in patients if get_identifier_key(name) not in join.slides_by_patient_key]
            candidates = find_respelled_names(names, join.patient_by_slide.values()) if names else {}
            items = [f"{name} (is it {candidate}?)" for name, candidate in candidates.items()]
            items += [name for name in names if name not in candidates]
            problems += list_problem(f"Patients of {parsed.name} without a slide", items)
            continue
        slide_ids = [
            slide_id
            for slide_id in dict.fromkeys(table.slide_ids)
            if slide_id not in join.named_patients and not get_tcga_patient(slide_id)
        ]
        if "patient" in parsed.packed_roles or (slide_ids and join.named_patients):
            problems += list_problem("Rows without a patient, each counted as one", slide_ids, "Fill them in.")
        elif slide_ids and parsed.patient_rule != "one_per_slide":
            hint = "If patients have several, name the column with --patient-column, or results will be too good."
            problems.append(Problem(what="The table names no patients, so each slide counts as one.", remedy=hint))
    if any(table.parsed.row_kind == "patient" for table in tables):
        joined_ids = {
            slide_id for table in join.tables if not table.slide_ids for slide_id in join.read_role(table, "patient")
        }
        unjoined_ids = (slide_id for slide_id in project.slides if slide_id not in joined_ids)
        problems += list_problem("Slides whose patient has no row in a table of patients", unjoined_ids)
    return problems


def find_table_conflicts(project: Project, table_count: int) -> list[Problem]:
    """Return a problem for each of the last `table_count` tables that replaces a label of an earlier one of them."""
    join, problems = project.cohort.tables, []
    labels: dict[str, str] = {}
    for table in join.tables[len(join.tables) - table_count :]:
        cells = join.read_role(table, "label")
        items = (
            f"{slide_id} ({labels[slide_id]} to {cell or 'blank'})"
            for slide_id, cell in cells.items()
            if not is_missing(labels.get(slide_id, ""))
            and get_identifier_key(labels[slide_id]) != get_identifier_key(cell)
            and slide_id in project.slides
        )
        remedy = "The later table wins: change their order, or rename one column."
        problems += list_problem(f"Labels that {table.parsed.name} replaced", items, remedy)
        labels |= cells
    return problems


def find_respelled_slides(before: Project, after: Project) -> list[Problem]:
    """Return a problem for added slides that have no file and resemble a known one, as "1" resembles "0001"."""
    known_slides = before.cohort.all_slides
    added_ids = [
        slide_id
        for slide_id, slide in after.cohort.all_slides.items()
        if slide_id not in known_slides and not slide.path and "/" not in slide_id
    ]
    candidates = find_respelled_names(added_ids, known_slides) if added_ids else {}
    items = (f"{slide_id} (is it {candidate}?)" for slide_id, candidate in candidates.items())
    return list_problem(
        "Added as new slides, and not applied to similar ids", items, "If so, withdraw them and correct the ids."
    )


def describe_changes(before: Project, after: Project, tables: Sequence[StoredTable]) -> list[str]:
    """Return lines that list the added slides, and the cells that `tables` or an option changed or cleared.

    Both projects are seen for `label`. A column that is new, and a withdrawn slide's cells, are not listed.
    """
    if not before.cohort.all_slides:
        return []
    lines = []
    if added_ids := [slide_id for slide_id in after.cohort.all_slides if slide_id not in before.cohort.all_slides]:
        lines.append(f"Added {format_count(len(added_ids), 'slide')}: {format_truncated_list(added_ids, 8)}.")
    if withdrawn_ids := sorted(after.cohort.withdrawn_ids - before.cohort.withdrawn_ids):
        lines.append(f"Left out, since their patient is withdrawn: {format_truncated_list(withdrawn_ids, 8)}.")
    slide_ids = [slide_id for slide_id in after.slides if slide_id in before.slides]
    old_fields, new_fields = (
        {slide_id: _get_fields(project.slides[slide_id]) for slide_id in slide_ids} for project in (before, after)
    )
    for name in next(iter(old_fields.values()), ()):
        if name != "label" or before.target.column:
            old_values, new_values = (
                {slide_id: values[name] for slide_id, values in fields.items()} for fields in (old_fields, new_fields)
            )
            lines += _describe_column(name, slide_ids, old_values, new_values)
    new_columns, column_names = [], {name for table in tables for name in table.parsed.column_names}
    for name in dict.fromkeys(
        after.cohort.tables.get_mapped_target(table, column)
        for table in after.cohort.tables.tables[len(before.cohort.tables.tables) :]
        for column in table.parsed.column_names
    ):
        if name != LABEL_TARGET and name in before.cohort.target_settings:
            old_labels, new_labels = (project.with_target(name).target_labels.labels for project in (before, after))
            lines += _describe_column(name, slide_ids, old_labels, new_labels)
    for column in _list_other_columns(tables):
        if column == MAPPED_TARGET_COLUMN or (
            column.startswith(ORIGINAL_PREFIX) and column.removeprefix(ORIGINAL_PREFIX) in column_names
        ):
            continue
        if before.cohort.find_column(column):
            lines += _describe_column(
                column, slide_ids, before.cohort.get_column(column), after.cohort.get_column(column)
            )
        else:
            new_columns.append(column)
    if new_columns:
        lines.append(f"Added {format_count(len(new_columns), 'column')}: {format_truncated_list(new_columns, 12)}.")
    return lines or ["No slide or cell changed."]


def _get_fields(slide: Slide) -> dict[str, str]:
    return {
        "label": slide.label,
        "patient": slide.patient_id,
        "site": slide.site,
        "quality": slide.quality,
        "mpp": "" if slide.mpp is None else f"{slide.mpp:g}",
        "split": "test" if slide.fold == TEST_FOLD else "train",
    }


def _describe_column(
    name: str, slide_ids: Iterable[str], old_values: Mapping[str, str], new_values: Mapping[str, str]
) -> list[str]:
    descriptions: dict[str, list[str]] = {"Changed": [], "Cleared": [], "Filled in": []}
    for slide_id in slide_ids if old_values != new_values else ():
        old_value, new_value = old_values.get(slide_id, ""), new_values.get(slide_id, "")
        if old_value == new_value or get_identifier_key(old_value) == get_identifier_key(new_value):
            continue
        if is_missing(new_value) and not is_missing(old_value):
            descriptions["Cleared"].append(f"{slide_id} (was {old_value})")
        elif is_missing(old_value) and not is_missing(new_value):
            descriptions["Filled in"].append(f"{slide_id} ({new_value})")
        elif not is_missing(new_value):
            descriptions["Changed"].append(f"{slide_id} ({old_value} to {new_value})")
    return [
        f"{verb} {name} of {format_count(len(items), 'slide')}: {format_truncated_list(items, MAX_LISTED_CELLS)}."
        for verb, items in descriptions.items()
        if items
    ]


def _list_other_columns(tables: Iterable[StoredTable]) -> list[str]:
    """Return the columns of `tables` that have no role, and the fold column."""
    names: dict[str, str] = {}
    for table in tables:
        role_columns = {name for role, name in table.parsed.column_by_role.items() if role != "fold"}
        names |= {get_column_key(name): name for name in table.parsed.column_names if name not in role_columns}
    return list(names.values())
