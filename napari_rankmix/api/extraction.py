"""Work that reads slide pixels. Each function runs as a job and returns its status."""

from typing import Literal

from napari_rankmix.api.job_submission import PathLike, build_request, submit_job
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.domain.recipes import PretrainRecipe
from napari_rankmix.jobs.records import JobStatus, Step


def embed(
    project: PathLike,
    *,
    encoder: str | None = None,
    tile_um: float | None = None,
    tile_px: int | None = None,
    min_tissue: float | None = None,
    stain: Literal["none", "macenko", "reinhard"] | None = None,
    icc: bool | None = None,
    int8: bool | None = None,
    background: bool = False,
    slurm: bool = False,
    shard: str | None = None,
    progress: Progress = ignore_progress,
) -> JobStatus:
    """Find tissue, tile it and store each tile's features. A setting left at None keeps its last value.

    Parameters
    ----------
    project : str or Path
        The project directory.
    encoder : str, optional
        A preset, the name of a timm model, or a model's directory.
    tile_um : float, optional
        A tile's side in microns; initially 112.
    tile_px : int, optional
        The side in pixels to which a tile is resampled; initially the encoder's own.
    min_tissue : float, optional
        The minimum fraction of a tile that is tissue; initially 0.25.
    stain : {"none", "macenko", "reinhard"}, optional
        Stain normalisation; initially "none".
    icc : bool, optional
        Apply the slide's ICC profile before encoding.
    int8 : bool, optional
        Encode in 8 bits, which is faster on processors with VNNI.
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
    options = {
        "encoder": encoder,
        "tile_um": tile_um,
        "tile_px": tile_px,
        "min_tissue": min_tissue,
        "stain": stain,
        "icc": icc,
        "int8": int8,
    }
    step = Step(name="embed", options=options)
    return submit_job(project, build_request("embed", [step], slurm, shard), background, progress)


def pretrain(
    project: PathLike,
    *,
    epochs: int | None = None,
    batch: int | None = None,
    tile_px: int | None = None,
    tiles_per_slide: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    background: bool = False,
    slurm: bool = False,
    progress: Progress = ignore_progress,
) -> JobStatus:
    """Train a ResNet18 encoder on the cohort's tiles with SimCLR. A setting left at None has its default.

    Parameters
    ----------
    project : str or Path
        The project directory.
    epochs : int, optional
        Passes over the sampled tiles.
    batch : int, optional
        Tiles per batch, at least 2.
    tile_px : int, optional
        The side in pixels of the network's input.
    tiles_per_slide : int, optional
        Tiles sampled from each slide.
    learning_rate : float, optional
        The optimiser's learning rate.
    weight_decay : float, optional
        The optimiser's weight decay.
    temperature : float, optional
        The temperature of the contrastive loss.
    seed : int, optional
        The random seed, 0 or more.
    background : bool
        Start a detached job and return immediately.
    slurm : bool
        Run the work as a Slurm job array.
    progress : callable
        Called with the current activity and the fraction finished, 0 to 1.

    Returns
    -------
    JobStatus
        The job's status. Unless `background` is true, `lines` holds its messages.
    """
    pretrain_recipe = PretrainRecipe.from_options(
        epochs=epochs,
        batch=batch,
        tile_px=tile_px,
        tiles_per_slide=tiles_per_slide,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        temperature=temperature,
        seed=seed,
    )
    step = Step(name="pretrain", options=pretrain_recipe.model_dump())
    return submit_job(project, build_request("pretrain", [step], slurm), background, progress)


def qc(project: PathLike, *, background: bool = False, progress: Progress = ignore_progress) -> JobStatus:
    """Measure blur, stain, folds, bubbles and pen, and suggest a grade for each slide.

    Parameters
    ----------
    project : str or Path
        The project directory.
    background : bool
        Start a detached job and return immediately.
    progress : callable
        Called with the current activity and the fraction finished, 0 to 1.

    Returns
    -------
    JobStatus
        The job's status. Unless `background` is true, `lines` holds its messages.
    """
    return submit_job(project, build_request("qc", [Step(name="qc")]), background, progress)
