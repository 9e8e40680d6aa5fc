"""Commands that embed, train and predict. An omitted option keeps the recipe's value."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from napari_rankmix import api
from napari_rankmix.cli.terminal import (
    BackgroundOption,
    ProjectPath,
    RunOption,
    ShardOption,
    SlurmOption,
    TargetOption,
    open_progress_bar,
    print_job_status,
    print_lines,
)
from napari_rankmix.domain.presets import load_presets
from napari_rankmix.domain.recipes import BackboneName, MixName, StudyName
from napari_rankmix.messages.models import format_predictions

RecipeOption = Annotated[Literal["default", "paper"] | None, Option(help="The settings to start from.")]
MembersOption = Annotated[
    Literal["heads", "cnn"] | None, Option(help="Heads on stored features, or fine-tuned networks.")
]
TrainSiteOption = Annotated[str | None, Option(metavar="SITE", help="Train on this site alone.")]
PoorFromOption = Annotated[Literal["2", "3", "unusable"] | None, Option(help="The best grade that counts as poor.")]
EncoderOption = Annotated[str | None, Option(metavar="NAME", help="A preset, a timm model or a folder.")]
EpochsOption = Annotated[int | None, Option(help="Passes over the training data.")]


def run_pipeline(
    project: ProjectPath,
    target: TargetOption = None,
    encoder: EncoderOption = None,
    background: BackgroundOption = False,
    slurm: SlurmOption = False,
) -> None:
    """Embed, train and ensemble. A large cohort gets a provisional model first."""
    with open_progress_bar() as progress:
        status = api.run_pipeline(
            project, target=target, encoder=encoder, background=background, slurm=slurm, progress=progress
        )
    print_job_status(status)


def embed_slides(
    project: ProjectPath,
    encoder: EncoderOption = None,
    tile_um: Annotated[float | None, Option(help="A tile's side in microns; at first 112.")] = None,
    min_tissue: Annotated[float | None, Option(help="The least share of a tile that is tissue; at first 0.25.")] = None,
    stain: Annotated[Literal["none", "macenko", "reinhard"] | None, Option(help="Stain normalisation.")] = None,
    icc: Annotated[bool | None, Option(help="Apply the slide's colour profile.")] = None,
    int8: Annotated[bool | None, Option(help="Encode in 8 bits, which is quicker on processors with VNNI.")] = None,
    background: BackgroundOption = False,
    slurm: SlurmOption = False,
    shard: ShardOption = None,
) -> None:
    """Find tissue, tile it and store each tile's features."""
    with open_progress_bar() as progress:
        status = api.embed(
            project,
            encoder=encoder,
            tile_um=tile_um,
            min_tissue=min_tissue,
            stain=stain,
            icc=icc,
            int8=int8,
            background=background,
            slurm=slurm,
            shard=shard,
            progress=progress,
        )
    print_job_status(status)


def train_models(
    project: ProjectPath,
    model: Annotated[BackboneName | None, Option(help="The backbone; by default dsmil.")] = None,
    mix: Annotated[MixName | None, Option(help="The second stage; by default rankmix.")] = None,
    target: TargetOption = None,
    poor_from: PoorFromOption = None,
    seed: int | None = None,
    recipe: RecipeOption = None,
    epochs: EpochsOption = None,
    max_tiles: Annotated[int | None, Option(help="Tiles of a bag that the backbone pools; 0 for all.")] = None,
    max_steps: Annotated[int | None, Option(help="Steps of each stage; 0 for no limit.")] = None,
    memory_mb: Annotated[int | None, Option(help="For training rows held in memory; by default 2048.")] = None,
    background: BackgroundOption = False,
    slurm: SlurmOption = False,
    shard: ShardOption = None,
) -> None:
    """Train slide models, cross-validated by patient."""
    with open_progress_bar() as progress:
        status = api.train(
            project,
            model=model,
            mix=mix,
            target=target,
            poor_from=poor_from,
            seed=seed,
            recipe=recipe,
            epochs=epochs,
            max_tiles=max_tiles,
            max_steps=max_steps,
            memory_mb=memory_mb,
            background=background,
            slurm=slurm,
            shard=shard,
            progress=progress,
        )
    print_job_status(status)


def train_ensemble(
    project: ProjectPath,
    target: TargetOption = None,
    members: MembersOption = None,
    noise: Annotated[float | None, Option(help="The share of labels to flip; by default 0.15.")] = None,
    train_site: TrainSiteOption = None,
    target_accuracy: Annotated[float | None, Option(help="Abstain until this is reached; by default 0.95.")] = None,
    size: Annotated[int | None, Option(help="Members; by default 15.")] = None,
    seed: int | None = None,
    recipe: RecipeOption = None,
    epochs: EpochsOption = None,
    background: BackgroundOption = False,
    slurm: SlurmOption = False,
    shard: ShardOption = None,
) -> None:
    """Train the NoisyEnsemble whose votes make the agreement map."""
    with open_progress_bar() as progress:
        status = api.ensemble(
            project,
            target=target,
            members=members,
            noise=noise,
            train_site=train_site,
            target_accuracy=target_accuracy,
            size=size,
            seed=seed,
            recipe=recipe,
            epochs=epochs,
            background=background,
            slurm=slurm,
            shard=shard,
            progress=progress,
        )
    print_job_status(status)


def compare_methods(
    project: ProjectPath,
    models: Annotated[
        list[str] | None, Option("--model", help="Repeat for several; by default dsmil and frmil.")
    ] = None,
    mixes: Annotated[list[str] | None, Option("--mix", help="Repeat for several; by default the paper's.")] = None,
    seeds: int = 3,
    target: TargetOption = None,
    poor_from: PoorFromOption = None,
    recipe: RecipeOption = None,
    epochs: EpochsOption = None,
    background: BackgroundOption = False,
    slurm: SlurmOption = False,
    shard: ShardOption = None,
) -> None:
    """Compare backbones and mixing methods on this cohort."""
    with open_progress_bar() as progress:
        status = api.compare(
            project,
            models=models,
            mixes=mixes,
            seeds=seeds,
            target=target,
            poor_from=poor_from,
            recipe=recipe,
            epochs=epochs,
            background=background,
            slurm=slurm,
            shard=shard,
            progress=progress,
        )
    print_job_status(status)


def run_study(
    name: StudyName,
    project: ProjectPath,
    target: TargetOption = None,
    members: MembersOption = None,
    train_site: TrainSiteOption = None,
    seed: int | None = None,
    background: BackgroundOption = False,
    slurm: SlurmOption = False,
) -> None:
    """Run one of the NoisyEnsembles paper's studies on this cohort."""
    with open_progress_bar() as progress:
        status = api.study(
            project,
            name,
            target=target,
            members=members,
            train_site=train_site,
            seed=seed,
            background=background,
            slurm=slurm,
            progress=progress,
        )
    print_job_status(status)


def pretrain_encoder(
    project: ProjectPath,
    epochs: EpochsOption = None,
    batch: int | None = None,
    tiles_per_slide: int | None = None,
    seed: int | None = None,
    background: BackgroundOption = False,
    slurm: SlurmOption = False,
) -> None:
    """Train a ResNet18 encoder on this cohort's tiles with SimCLR. It wants a GPU."""
    with open_progress_bar() as progress:
        status = api.pretrain(
            project,
            epochs=epochs,
            batch=batch,
            tiles_per_slide=tiles_per_slide,
            seed=seed,
            background=background,
            slurm=slurm,
            progress=progress,
        )
    print_job_status(status)


def assess_quality(project: ProjectPath, background: BackgroundOption = False) -> None:
    """Measure blur, stain, folds, bubbles and pen, and suggest grades."""
    with open_progress_bar() as progress:
        status = api.qc(project, background=background, progress=progress)
    print_job_status(status)


def predict_slides(
    project: ProjectPath,
    slides: Annotated[list[str], Argument(metavar="SLIDE...", help="Slide files, feature files or ids.")],
    target: TargetOption = None,
    run: RunOption = None,
    mpp: Annotated[float | None, Option(help="Microns per pixel, for slides that state none.")] = None,
    out: Annotated[Path | None, Option(help="Also write the answers as CSV.")] = None,
) -> None:
    """Score slides with the trained models."""
    with open_progress_bar() as progress:
        results = api.predict(project, slides, target=target, run=run, mpp=mpp, out=out, progress=progress)
    print_lines(format_predictions(results))
    if any(result.call for result in results):
        from napari_rankmix.learning.device import get_device_advice  # Imports torch, which `predict` has loaded.

        print_lines(filter(None, [get_device_advice()]), err=True)
    error_messages = [result.problem for result in results if result.problem]
    print_lines(error_messages, err=True)
    raise typer.Exit(1 if error_messages else 0)


def list_encoders() -> None:
    """List the encoder presets."""
    for name, preset in load_presets().items():
        flags = {preset.licence: True, "gated": preset.gated, "never run with its real weights": not preset.tried}
        notes = [note for note, applies in flags.items() if applies]
        print_lines([f"{name:<14} {preset.hub}  ({'; '.join(notes)})"])
