"""Storage of runs and their ensembles: one directory each, named by the digest of its inputs."""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_rankmix.analysis.evaluation import repair_zero_width_intervals
from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.cohort import TEST_FOLD
from napari_rankmix.domain.colormaps import compute_max_votes
from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.domain.geometry import FloatArray, Mask
from napari_rankmix.domain.recipes import EnsembleRecipe, Record, TrainRecipe
from napari_rankmix.domain.results import TRAINING_VERSION, EnsembleResult, RunResult, Snapshot
from napari_rankmix.domain.targets import LABEL_TARGET
from napari_rankmix.domain.tile_labels import TileLabels
from napari_rankmix.project.filenames import make_file_stem
from napari_rankmix.project.serialization import (
    read_array,
    read_arrays,
    read_record,
    translate_parse_errors,
    write_arrays,
    write_record,
)

NO_RUN_MESSAGE = "The project has no run yet. Run rankmix train first."
POINTER_NAME = "current"


class Votes(NamedTuple):
    """An ensemble's votes on one slide's tiles."""

    counts: NDArray[np.uint8]
    """(tile_count, class_count) member votes."""
    out_of_distribution: Mask
    """(tile_count,): True for tiles outside the training distribution."""

    @property
    def label(self) -> np.ndarray:
        """(tile_count,) indices of the class with the most votes."""
        return self.counts.argmax(axis=1)

    @property
    def agreement(self) -> np.ndarray:
        """(tile_count,) vote counts of that class."""
        return compute_max_votes(self.counts)


class TrainingArtifact:
    """The base of `Run` and `Ensemble`: a directory that is created with its inputs and completed by workers."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.id = directory.name

    @property
    def is_finished(self) -> bool:
        """Whether `result.json` exists."""
        return (self.directory / "result.json").exists()

    @cached_property
    def snapshot(self) -> Snapshot:
        return read_record(self.directory / "snapshot.json", Snapshot)

    @cached_property
    def tile_labels(self) -> dict[str, TileLabels]:
        """The tile labels of the snapshot, by slide id."""
        arrays = read_arrays(self.directory / "tile_labels.safetensors")
        return {
            record.slide_id: TileLabels.from_array(arrays[key])
            for record in self.snapshot.cases
            if (key := make_file_stem(record.slide_id)) in arrays
        }

    @property
    def log_sequence_number(self) -> int:
        """The review log's `next_order` when the snapshot was last verified to be current."""
        with translate_parse_errors(path := self.directory / "seen"):
            return int(path.read_bytes())

    def write_inputs(
        self, recipe: Record, snapshot: Snapshot, tile_labels: Mapping[str, TileLabels], log_sequence_number: int
    ) -> None:
        """Store the inputs unless they exist, and update `log_sequence_number`."""
        if not (self.directory / "recipe.json").exists():
            write_arrays(
                self.directory / "tile_labels.safetensors",
                {make_file_stem(slide_id): labels.to_array() for slide_id, labels in tile_labels.items()},
            )
            write_record(self.directory / "snapshot.json", snapshot)
            write_record(self.directory / "recipe.json", recipe)
        if (
            not (sequence_path := self.directory / "seen").exists()
            or sequence_path.read_bytes() != str(log_sequence_number).encode()
        ):
            write_atomically(sequence_path, str(log_sequence_number))

    def write_result(self, result: Record) -> None:
        """Store `result`, which marks the artifact as finished."""
        write_record(self.directory / "result.json", result)

    def get_weights_path(self, fold: int) -> Path:
        """Return the path of the weights of `fold`, which may not exist."""
        return self.directory / "weights" / f"fold{fold}.safetensors"

    def list_trained_folds(self) -> list[int]:
        """Return the sorted folds whose weights exist."""
        return sorted(int(path.stem[4:]) for path in self.directory.glob("weights/fold[0-9].safetensors"))

    def get_tile_path(self, slide_id: str) -> Path:
        """Return the path of a slide's per-tile outputs, which may not exist."""
        return self.directory / "tiles" / f"{make_file_stem(slide_id)}.safetensors"


class Ensemble(TrainingArtifact):
    """A stored NoisyEnsemble, in the `ensembles` directory of its run."""

    @cached_property
    def recipe(self) -> EnsembleRecipe:
        return read_record(self.directory / "recipe.json", EnsembleRecipe)

    @cached_property
    def result(self) -> EnsembleResult:
        return read_record(self.directory / "result.json", EnsembleResult)

    @cached_property
    def run(self) -> Run:
        return Run(self.directory.parents[1])

    def get_voting_members(self, fold: int) -> list[tuple[int, int]]:
        """Return the (fold, member) pairs that vote on slides of `fold`; round-robin over the folds for `TEST_FOLD`."""
        folds = self.list_trained_folds() if fold == TEST_FOLD else [fold]
        return [(folds[member % len(folds)], member) for member in range(self.recipe.size)]

    def get_member_weights_path(self, fold: int, member: int) -> Path:
        """Return the path of one member's weights, which may not exist."""
        return self.directory / "weights" / f"fold{fold}-member{member}.safetensors"

    def read_votes(self, slide_id: str) -> Votes | None:
        """Return a slide's votes; None if none are stored."""
        path = self.get_tile_path(slide_id)
        if not path.exists():
            return None
        arrays = read_arrays(path)
        with translate_parse_errors(path):
            return Votes(arrays["counts"], arrays["unusual"])

    def write_votes(self, slide_id: str, votes: Votes) -> None:
        """Store `votes`, with the fraction of out-of-distribution tiles as metadata."""
        arrays = {"counts": votes.counts, "unusual": votes.out_of_distribution}
        write_arrays(
            self.get_tile_path(slide_id), arrays, {"unusual": round(float(votes.out_of_distribution.mean()), 4)}
        )


class Run(TrainingArtifact):
    """A stored cross-validated training run. Its id is `<number>-<input digest>`."""

    @property
    def number(self) -> int:
        return int(self.id.split("-")[0])

    @cached_property
    def recipe(self) -> TrainRecipe:
        return read_record(self.directory / "recipe.json", TrainRecipe)

    @cached_property
    def result(self) -> RunResult:
        """The stored result, with exact intervals in place of format 1's zero-width ones."""
        result = read_record(self.directory / "result.json", RunResult)
        metrics = repair_zero_width_intervals(result.metrics, result.predictions, lambda: self.snapshot)
        return result.model_copy(update={"metrics": metrics})

    def read_scores(self, slide_id: str) -> FloatArray | None:
        """Return (tile_count, scored_class_count) out-of-fold probabilities; None if none are stored."""
        path = self.get_tile_path(slide_id)
        return read_array(path, "scores") if path.exists() else None

    def get_reference_path(self, fold: int) -> Path:
        """Return the path of the out-of-distribution reference of `fold`, which training version 1 did not write."""
        return self.directory / "weights" / f"reference{fold}.safetensors"

    def read_threshold(self, fold: int) -> float | None:
        """Return the decision threshold in the weights of `fold`, or the folds' mean for `TEST_FOLD`.

        Predictions of training version 1 do not store it. Return None unless exactly one class is scored.
        """
        if len(self.snapshot.classes.scored) != 1:
            return None
        thresholds = [
            threshold for trained_fold, threshold in self._thresholds.items() if fold in (trained_fold, TEST_FOLD)
        ]
        return round(float(np.mean(thresholds)), 6) if thresholds else None

    @cached_property
    def _thresholds(self) -> dict[int, float]:
        return {fold: read_array(self.get_weights_path(fold), "threshold").item() for fold in self.list_trained_folds()}

    def get_curve_path(self, fold: int) -> Path:
        """Return the path of the loss curve of `fold`, which may not exist."""
        return self.directory / "curves" / f"fold{fold}.json"

    def read_curves(self) -> list[dict[str, float]]:
        """Return the fold, member, stage and losses of each completed epoch, in fold order."""
        points = []
        for fold, path in enumerate(sorted(self.directory.glob("curves/fold*.json"))):
            with translate_parse_errors(path):
                points += [point | {"fold": fold} for point in json.loads(path.read_bytes())]
        return points

    def resolve_ensemble(self, recipe: EnsembleRecipe, snapshot: Snapshot) -> Ensemble:
        """Return the ensemble of these inputs, which may not exist yet."""
        return Ensemble(self.directory / "ensembles" / _compute_input_digest(recipe, snapshot))

    def get_current_ensemble(self) -> Ensemble | None:
        """Return the finished ensemble that was last made current; None if there is none."""
        name = _read_current_name(self.directory / "ensembles" / POINTER_NAME)
        return Ensemble(self.directory / "ensembles" / name) if name else None

    def set_current_ensemble(self, ensemble: Ensemble) -> None:
        """Make `ensemble` the result of `get_current_ensemble`."""
        _write_current_name(self.directory / "ensembles" / POINTER_NAME, ensemble.id)


class RunStore:
    """The runs of one `target`. All targets share `directory` and one sequence of run numbers."""

    def __init__(self, directory: Path, target: str = LABEL_TARGET) -> None:
        self.directory, self.target = directory, target
        pointer_name = POINTER_NAME if target == LABEL_TARGET else f"{POINTER_NAME}-{make_file_stem(target)}"
        self._pointer_path = directory / pointer_name

    def list_all_runs(self) -> list[Run]:
        """Return the runs of every target, finished or not, oldest first."""
        directories = (path.parent for path in self.directory.glob("[0-9]*-*/recipe.json"))
        return sorted(map(Run, directories), key=lambda run: (run.number, run.id))

    def list_runs(self) -> list[Run]:
        """Return this target's runs, finished or not, oldest first."""
        return [run for run in self.list_all_runs() if run.recipe.target == self.target]

    def list_finished_runs(self) -> list[Run]:
        """Return this target's finished runs, oldest first."""
        return [run for run in self.list_runs() if run.is_finished]

    def list_targets(self) -> list[str]:
        """Return the names of the targets that have a finished run, in the order of their first runs."""
        return list(dict.fromkeys(run.recipe.target for run in self.list_all_runs() if run.is_finished))

    def with_target(self, target: str) -> RunStore:
        """Return the store of `target` in the same directory."""
        return RunStore(self.directory, target)

    def resolve_run(self, recipe: TrainRecipe, snapshot: Snapshot, salt: str = "") -> Run:
        """Return the run of these inputs under the current `TRAINING_VERSION`, which may exist already."""
        key, runs = _compute_input_digest(recipe, snapshot, f"{salt} version {TRAINING_VERSION}"), self.list_all_runs()
        existing_run = next((run for run in runs if run.id.endswith(f"-{key}")), None)
        return existing_run or Run(self.directory / f"{1 + max((run.number for run in runs), default=0):03d}-{key}")

    def get_last_recipe(self) -> TrainRecipe:
        """Return the recipe for retraining this target: its current run's, or else the default."""
        run = self.get_current_run()
        return run.recipe if run else TrainRecipe(target=self.target)

    def get_current_run(self) -> Run | None:
        """Return this target's run that was last made current; otherwise its newest finished run, or None."""
        name = _read_current_name(self._pointer_path)
        # Format 1 had one pointer, which an imported quality model could hold.
        if name and (run := Run(self.directory / name)).recipe.target == self.target:
            return run
        return next(reversed(self.list_finished_runs()), None)

    def set_current_run(self, run: Run) -> None:
        """Make `run` the current run of its own target."""
        _write_current_name(self.with_target(run.recipe.target)._pointer_path, run.id)

    def find_run(self, name: str | int) -> Run:
        """Return the finished run of any target whose id or number is `name`, or raise `RankmixError`."""
        runs = [run for run in self.list_all_runs() if run.is_finished]
        if not runs:
            raise RankmixError(NO_RUN_MESSAGE)
        for run in runs:
            if str(name) == run.id or (str(name).isdecimal() and int(str(name)) == run.number):
                return run
        raise RankmixError(
            f"There is no run {name}. Choose from {format_truncated_list(run.id for run in reversed(runs))}."
        )


def _compute_input_digest(recipe: Record, snapshot: Snapshot, salt: str = "") -> str:
    return hashlib.sha256(f"{recipe.compute_digest()}{snapshot.compute_digest()}{salt}".encode()).hexdigest()[:10]


def _read_current_name(pointer_path: Path) -> str | None:
    name = Path(pointer_path.read_text("utf-8", "replace").strip()).name if pointer_path.exists() else ""
    return name if name.replace("-", "").isalnum() and (pointer_path.parent / name / "result.json").exists() else None


def _write_current_name(pointer_path: Path, name: str) -> None:
    if _read_current_name(pointer_path) != name:
        write_atomically(pointer_path, name)
