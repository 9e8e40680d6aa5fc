"""Properties of the cohort log under any sequence of changes, concurrent writers included."""

import shutil
from collections import defaultdict

from factories import write_csv
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_rankmix import api
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.domain.results import RunResult, SlideRecord, Snapshot
from napari_rankmix.pipeline.ingest.cohort_updates import set_slide_mpp
from napari_rankmix.pipeline.staleness import compute_staleness
from napari_rankmix.project.project import Project

FIRST_ROWS = [(f"s{index}", f"p{index}", "xy"[index % 2], "train") for index in range(8)]
slide_ids = st.integers(0, 11).map("s{}".format)
patient_ids = st.integers(0, 9).map("p{}".format)
rows = st.tuples(slide_ids, patient_ids, st.sampled_from(["x", "y", ""]), st.sampled_from(["train", "train", "test"]))
operations = st.one_of(
    st.tuples(st.just("init"), st.lists(rows, min_size=1, max_size=4, unique_by=lambda row: row[0])),
    st.tuples(st.sampled_from(["withdraw", "reinstate"]), slide_ids | patient_ids),
    st.tuples(st.sampled_from(["tissue", "mpp"]), slide_ids),
)


def apply_operation(directory, kind, argument):
    """Apply one operation, and return whether it was accepted."""
    try:
        if kind == "init":
            api.init(directory, write_csv(directory.parent / "table.csv", "slide_id patient_id label split", argument))
        elif kind == "withdraw":
            api.withdraw_slides(directory, argument)
        elif kind == "reinstate":
            api.reinstate_slides(directory, argument)
        elif kind == "tissue":
            api.fix_tissue(directory, argument, "faint")
        else:
            set_slide_mpp(Project(directory), [argument], 0.25)
    except api.RankmixError:
        assert kind != "init"
        return False
    return True


def apply_concurrently(directory, batch):
    """Apply each operation to its own copy of the project, and merge the logs: no writer has seen another's change."""
    copies = [shutil.copytree(directory, directory.with_name(f"writer{index}")) for index in range(len(batch))]
    accepted = [operation for copy, operation in zip(copies, batch, strict=True) if apply_operation(copy, *operation)]
    for copy in copies:
        shutil.copytree(copy / "cohort", directory / "cohort", dirs_exist_ok=True)
        shutil.rmtree(copy)
    return accepted


def build_run(project):
    """Return a finished run of the current folds, in memory and without training."""
    records = [
        SlideRecord(
            slide_id=slide.slide_id,
            patient_id=slide.patient_id,
            fold=slide.fold,
            label=(label := slide.label if slide.label in project.classes.names else ""),
            original_label=label,
            site="",
            grade="",
            bag="",
        )
        for slide in project.slides.values()
    ]
    snapshot = Snapshot(
        features="", classes=project.classes, cases=tuple(records), tile_reviews={}, annotations={}, unscored={}
    )
    run = project.runs.resolve_run(TrainRecipe(), snapshot)
    run.__dict__.update(recipe=TrainRecipe(), snapshot=snapshot, result=RunResult.model_construct(imported=False))
    return run


def count_folds_of_most_split_patient(patient_fold_pairs):
    folds_by_patient = defaultdict(set)
    for patient_id, fold in patient_fold_pairs:
        folds_by_patient[patient_id].add(fold)
    return max(map(len, folds_by_patient.values()), default=0)


@settings(max_examples=40)
@given(st.lists(st.lists(operations, min_size=1, max_size=2), min_size=1, max_size=5))
def test_no_slide_is_lost_and_no_current_run_splits_a_patient(tmp_path_factory, batches):
    directory = tmp_path_factory.mktemp("sequence") / "project"
    apply_operation(directory, "init", FIRST_ROWS)
    expected_ids, faint_ids, runs = {row[0] for row in FIRST_ROWS}, set(), [build_run(Project(directory))]
    for batch in batches:
        for kind, argument in apply_concurrently(directory, batch):
            expected_ids |= {row[0] for row in argument} if kind == "init" else set()
            faint_ids |= {argument} if kind == "tissue" else set()
        project = Project(directory)
        slides = project.slides
        assert slides.keys() | project.cohort.withdrawn_ids == expected_ids
        assert {name for name, slide in project.cohort.all_slides.items() if slide.tissue == "faint"} == faint_ids
        assert count_folds_of_most_split_patient((slide.patient_id, slide.fold) for slide in slides.values()) <= 1
        runs.append(build_run(project))
        stalenesses = [compute_staleness(project, run, None) for run in runs]
        assert not stalenesses[-1].changes
        for run, staleness in zip(runs, stalenesses, strict=True):
            records = [record for record in run.snapshot.cases if record.slide_id in slides]
            pairs = ((slides[record.slide_id].patient_id, record.fold) for record in records)
            if count_folds_of_most_split_patient(pairs) > 1:
                assert staleness.changes and staleness.leaked_patient_ids
