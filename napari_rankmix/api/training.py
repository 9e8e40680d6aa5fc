"""Train slide models and ensembles. Each function runs as a job and returns its status."""

from typing import Literal

from napari_rankmix.api.job_submission import PathLike, build_request, submit_job
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.recipes import BackboneName, EnsembleRecipe, MixName, TrainRecipe
from napari_rankmix.jobs.launch import ENSURE_TRAINED_STEP, build_retrain_request
from napari_rankmix.jobs.records import JobStatus, Step
from napari_rankmix.project.project import Project


def run_pipeline(
    project: PathLike,
    *,
    target: str | None = None,
    encoder: str | None = None,
    background: bool = False,
    slurm: bool = False,
    progress: Progress = ignore_progress,
) -> JobStatus:
    """Embed the slides, train the slide models and train the ensemble, each with its last settings.

    If embedding takes long and the target has no run, a provisional run on the first slides becomes current meanwhile.

    Parameters
    ----------
    project : str or Path
        The project directory.
    target : str, optional
        The target to predict: a configured one, any column's name, or "quality"; by default the label.
    encoder : str, optional
        A preset, the name of a timm model, or a model's directory; by default the last one used.
    background : bool
        Start a detached job and return immediately.
    slurm : bool
        Run each step as a Slurm job array, without a provisional run.
    progress : callable
        Called with the current activity and the fraction finished, 0 to 1.

    Returns
    -------
    JobStatus
        The job's status. Unless `background` is true, `lines` holds its messages.
    """
    request = build_retrain_request(Project(project, target), slurm=slurm, title="run", encoder=encoder)
    return submit_job(project, request, background, progress)


def train(
    project: PathLike,
    *,
    recipe: str | None = None,
    model: BackboneName | None = None,
    mix: MixName | None = None,
    target: str | None = None,
    poor_from: Literal["2", "3", "unusable"] | None = None,
    seed: int | None = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    members: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    standardise: bool | None = None,
    warm_start: bool | None = None,
    max_tiles: int | None = None,
    memory_mb: int | None = None,
    background: bool = False,
    slurm: bool = False,
    shard: str | None = None,
    progress: Progress = ignore_progress,
) -> JobStatus:
    """Train slide models, cross-validated by patient, and score every slide out of fold.

    Parameters
    ----------
    project : str or Path
        The project directory.
    recipe : {"default", "paper"}, optional
        The named recipe that supplies every setting left at None.
    model : {"dsmil", "frmil", "abmil"}, optional
        The backbone; by default "dsmil".
    mix : str, optional
        The mixing method of the second stage, one of `domain.recipes.MixName`; by default "rankmix".
    target : str, optional
        The target to predict: a configured one, any column's name, or "quality"; by default the label.
    poor_from : {"2", "3", "unusable"}, optional
        With the quality target, the best grade that counts as poor.
    seed : int, optional
        The random seed, 0 or more.
    epochs : int, optional
        Epochs of each stage.
    max_steps : int, optional
        Optimiser steps of each stage; 0 for a step per training slide and epoch.
    members : int, optional
        Models per fold, 1 to 3. Each is validated on another third of the fold's training patients.
    learning_rate : float, optional
        The optimiser's learning rate.
    weight_decay : float, optional
        The optimiser's weight decay.
    dropout : float, optional
        The dropout probability, 0 to 0.9.
    standardise : bool, optional
        Standardise features with the statistics of the fold's training tiles.
    warm_start : bool, optional
        Initialise the tile scorer by self-training, not with random weights.
    max_tiles : int, optional
        Tiles of a typical bag that the backbone pools; 0 for all. Every tile is scored in either case.
    memory_mb : int, optional
        Megabytes of training features held in memory; the rest are read from disk when needed.
    background : bool
        Start a detached job and return immediately.
    slurm : bool
        Run the work as a Slurm job array.
    shard : str, optional
        "i/n": compute only shard i of n. A call without `shard` assembles the shards.
    progress : callable
        Called with the current activity and the fraction finished, 0 to 1.

    Returns
    -------
    JobStatus
        The job's status. Unless `background` is true, `lines` holds its messages.
    """
    train_recipe = TrainRecipe.from_preset(
        recipe,
        model=model,
        mix=mix,
        target=target,
        poor_from=poor_from,
        seed=seed,
        epochs=epochs,
        max_steps=max_steps,
        members=members,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        dropout=dropout,
        standardise=standardise,
        warm_start=warm_start,
        max_tiles=max_tiles,
        memory_mb=memory_mb,
    )
    step = Step(name="train", options=train_recipe.model_dump() | {"target": target})
    return submit_job(project, build_request("train", [step], slurm, shard, target), background, progress)


def ensemble(
    project: PathLike,
    *,
    target: str | None = None,
    recipe: str | None = None,
    members: Literal["heads", "cnn"] | None = None,
    size: int | None = None,
    noise: float | None = None,
    one_class: bool | None = None,
    tiles_per_patient: int | None = None,
    epochs: int | None = None,
    train_site: str | None = None,
    target_accuracy: float | None = None,
    trunk: str | None = None,
    tile_um: float | None = None,
    tile_px: int | None = None,
    seed: int | None = None,
    background: bool = False,
    slurm: bool = False,
    shard: str | None = None,
    progress: Progress = ignore_progress,
) -> JobStatus:
    """Train the NoisyEnsemble whose votes make the agreement map, and first the slide models if there are none.

    Parameters
    ----------
    project : str or Path
        The project directory.
    target : str, optional
        The target to predict: a configured one, any column's name, or "quality"; by default the label.
    recipe : {"default", "paper"}, optional
        The named recipe that supplies every setting left at None.
    members : {"heads", "cnn"}, optional
        Small heads on the stored features (the default), or fine-tuned networks.
    size : int, optional
        The number of members, 1 to 99.
    noise : float, optional
        The fraction of training labels to flip, from 0 to under 0.5.
    one_class : bool, optional
        Train each member on only one class of each patient's tiles.
    tiles_per_patient : int, optional
        Tiles that a member draws from each training patient.
    epochs : int, optional
        Passes over a member's tiles.
    train_site : str, optional
        Train on the slides of this site only.
    target_accuracy : float, optional
        The balanced accuracy, above 0 and up to 1, that sets the agreement under which the ensemble abstains.
    trunk : str, optional
        The encoder that "cnn" members start from; by default ResNet18.
    tile_um : float, optional
        The side in microns of a "cnn" member's input region around each tile; by default the tile as embedded.
    tile_px : int, optional
        The side in pixels to which that region is resampled.
    seed : int, optional
        The random seed, 0 or more.
    background : bool
        Start a detached job and return immediately.
    slurm : bool
        Run the work as a Slurm job array.
    shard : str, optional
        "i/n": compute only shard i of n. A call without `shard` assembles the shards.
    progress : callable
        Called with the current activity and the fraction finished, 0 to 1.

    Returns
    -------
    JobStatus
        The job's status. Unless `background` is true, `lines` holds its messages.
    """
    ensemble_recipe = EnsembleRecipe.from_preset(
        recipe,
        members=members,
        size=size,
        noise=noise,
        one_class=one_class,
        tiles_per_patient=tiles_per_patient,
        epochs=epochs,
        train_site=train_site,
        target_accuracy=target_accuracy,
        trunk=trunk,
        tile_um=tile_um,
        tile_px=tile_px,
        seed=seed,
    )
    step = Step(name="ensemble", options=ensemble_recipe.model_dump())
    steps = [step] if shard else [ENSURE_TRAINED_STEP, step]
    return submit_job(project, build_request("ensemble", steps, slurm, shard, target), background, progress)
