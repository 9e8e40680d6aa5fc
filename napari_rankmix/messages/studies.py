"""The tables and notes of comparisons and studies, as they are printed and stored for the report."""

from collections.abc import Iterable

from napari_rankmix.analysis.abstention import MIN_TILES_PER_CLASS
from napari_rankmix.analysis.metrics import classify_difference
from napari_rankmix.domain.formatting import format_count, format_interval
from napari_rankmix.messages.tile_accuracy import HINT, SOURCES
from napari_rankmix.pipeline.models.compare import Comparison
from napari_rankmix.pipeline.models.study_results import (
    GroupStudy,
    MissingInput,
    QualityStudy,
    StudyResult,
    Trial,
    TrialStudy,
)
from napari_rankmix.project.studies import Study, StudyTable

TITLES = {
    "noise": "Label noise",
    "one-class": "One class a patient against both",
    "transfer": "Transfer between sites",
    "grades": "Accuracy by quality grade and by site",
    "qc": "Quality control and abstention",
    "stain": "Stain normalisation",
}
FACTOR_HEADERS = {
    "noise": "Label noise",
    "one-class": "Classes a patient",
    "transfer": "Trained on",
    "stain": "Normalisation",
}
TRIAL_HEADER = ("Tested on", "Balanced accuracy", "When unanimous", "Coverage by class", "Tiles")
MISSING_INPUT_REASONS = {
    MissingInput.TILE_LABELS: "no tile has been labelled. Review tiles, or import reviews or annotations",
    MissingInput.SITES: "there is only one site. Add a site column to the label table",
    MissingInput.QUALITY: "no slide's quality has been measured. Run rankmix qc",
    MissingInput.PIXELS: "the features were imported, so they cannot be made again with other colours",
}
TOO_FEW = "too few"
TOO_FEW_NOTE = f"Where tiles are too few, a balanced accuracy takes {MIN_TILES_PER_CLASS} of each class. {HINT}"
SAMPLE_NOTE = f"Out of fold, on tiles from {SOURCES}. Rows share patients and are not independent samples."


def format_study(name: str, result: StudyResult, train_site: str | None) -> Study:
    """Return the text of the study `name`, whose members were trained on `train_site` (every site for None)."""
    match result:
        case MissingInput():
            return Study(title=TITLES[name], notes=(f"This cannot be computed: {MISSING_INPUT_REASONS[result]}.",))
        case TrialStudy():
            tables, notes = _format_trials(name, result)
        case GroupStudy():
            tables, notes = _format_groups(result)
        case QualityStudy():
            tables, notes = _format_quality(result)
    if not any(table.rows and all(TOO_FEW not in row for row in table.rows) for table in tables):
        notes.insert(0, TOO_FEW_NOTE)
    if train_site and name != "transfer":
        notes.append(f"Trained on site {train_site}.")
    return Study(title=TITLES[name], tables=tuple(tables), notes=(*notes, SAMPLE_NOTE))


def format_comparison(comparison: Comparison) -> Study:
    """Return the table of backbones and mixing methods."""
    rows = [
        (
            "mean pooling",
            "",
            format_interval(comparison.baseline_auc),
            format_interval(comparison.baseline_accuracy),
            "",
            "",
        )
    ]
    for row in comparison.rows:
        mixing_change = "" if row.mix == "none" else _format_difference(row.auc_minus_unmixed)
        baseline_change = _format_difference(row.auc_minus_baseline)
        rows.append(
            (
                row.model,
                row.mix,
                format_interval(row.auc),
                format_interval(row.accuracy),
                mixing_change,
                baseline_change,
            )
        )
    header = ("Backbone", "Mixing", "AUC", "Accuracy", "AUC against no mixing", "AUC against mean pooling")
    notes = (
        f"Out of fold, averaged over {format_count(comparison.seed_count, 'seed')}, with 95% intervals over patients.",
        "The intervals are not corrected for the number of rows: one in twenty differs by chance."
        if any(classify_difference(row.auc_minus_unmixed) in ("better", "worse") for row in comparison.rows)
        else "No mixing method differs from none beyond noise on this cohort.",
    )
    return Study(title="Backbones and mixing", tables=(_build_table(header, rows),), notes=notes)


def _format_difference(difference: list[float] | None) -> str:
    return f"{format_interval(difference, '+')} {classify_difference(difference)}"


def _format_trials(name: str, study: TrialStudy) -> tuple[list[StudyTable], list[str]]:
    table = _build_table((FACTOR_HEADERS[name], *TRIAL_HEADER), map(_format_trial, study.trials))
    auc_notes = [f"Slide AUC with {method}: {format_interval(auc)}." for method, auc in study.slide_aucs.items()]
    return [table], [*study.error_messages, *auc_notes]


def _format_trial(trial: Trial) -> tuple[str, ...]:
    cells = [TOO_FEW, "", ""]
    if curve := trial.curve:
        coverage = ", ".join(f"{name} {fraction:.0%}" for name, fraction in curve[-1].class_coverage.items())
        cells = [_format_accuracy(curve[0].accuracy), _format_accuracy(curve[-1].accuracy), coverage]
    return (trial.level, trial.test_site or "all", *cells, str(trial.tile_count))


def _format_groups(study: GroupStudy) -> tuple[list[StudyTable], list[str]]:
    tables, notes = [], []
    for factor, groups in (("Grade", study.by_grade), ("Site", study.by_site)):
        rows = [(name, str(group.patient_count), f"{group.accuracy:.3f}") for name, group in groups.items()]
        if rows:
            tables.append(_build_table((factor, "Patients", "Tile accuracy"), rows))
    for factor, test in (("grade", study.grade_test), ("site", study.site_test)):
        if test is None:
            notes.append(f"Accuracy by {factor} cannot be tested: it takes two {factor}s with two patients each.")
        else:
            pairs = "; ".join(
                f"{first_group} against {second_group}, p = {p_value:.3g}"
                for (first_group, second_group), p_value in test[1].items()
            )
            notes.append(f"By {factor}: ANOVA p = {test[0]:.3g}. With Holm's correction: {pairs}.")
    rows = [
        (f"{site}, grade {grade}", str(group.patient_count), f"{group.accuracy:.3f}")
        for (site, grade), group in study.by_site_and_grade.items()
    ]
    if rows:
        tables.append(_build_table(("Site and grade", "Patients", "Tile accuracy"), rows))
    return tables, [*notes, f"The accuracies rest on {format_count(study.tile_count, 'tile')}."]


def _format_quality(study: QualityStudy) -> tuple[list[StudyTable], list[str]]:
    subsets = {
        "all": study.total,
        "passed by quality control": study.passed,
        "rejected by it": study.rejected,
        "not abstained on": study.retained,
    }
    rows = [
        (name, str(subset.tile_count), _format_accuracy(subset.accuracy, TOO_FEW)) for name, subset in subsets.items()
    ]
    note = (
        f"Quality control rejects {format_count(study.rejected.tile_count, 'tile')} and the ensemble abstains on "
        f"{study.total.tile_count - study.retained.tile_count}; {study.overlap_count} are in both."
    )
    return [_build_table(("Tiles", "Count", "Balanced accuracy"), rows)], [note]


def _build_table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> StudyTable:
    return StudyTable(header=header, rows=tuple(rows))


def _format_accuracy(accuracy: float | None, placeholder: str = "undefined") -> str:
    return placeholder if accuracy is None else f"{accuracy:.3f}"
