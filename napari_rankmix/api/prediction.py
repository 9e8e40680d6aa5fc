"""Score slides with a trained run."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from napari_rankmix.api.job_submission import PathLike
from napari_rankmix.domain.progress import Progress, ignore_progress
from napari_rankmix.pipeline.exports.output import check_output_file, write_output_file
from napari_rankmix.pipeline.run_outputs import RunOutputs

if TYPE_CHECKING:
    from napari_rankmix.pipeline.models.predict import PredictionResult


def predict(
    project: PathLike,
    slides: PathLike | Sequence[PathLike],
    *,
    target: str | None = None,
    run: str | int | None = None,
    mpp: float | None = None,
    out: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> list[PredictionResult]:
    """Score slides with a run's models.

    Parameters
    ----------
    project : str or Path
        The project directory.
    slides : str, Path or a sequence of them
        Slide files, feature files, or ids of the project's slides.
    target : str, optional
        The target to predict: a configured one, any column's name, or "quality"; by default the label.
    run : str or int, optional
        The run's id or number; by default the target's current run.
    mpp : float, optional
        Microns per level-0 pixel, for slides whose pixel size neither the cohort nor the file states.
    out : str or Path, optional
        A CSV file to write the calls to. A file that this product did not write is refused before any scoring.
    progress : callable
        Called with the current activity and the fraction finished, 0 to 1.

    Returns
    -------
    list of PredictionResult
        One for each of `slides`, in order. `prediction.predicted` is a class, or "no call" with the reason in
        `call.warnings`. `tiles.xy` is (m, 2) in level-0 pixels, and `tile_scores` is (m, scored classes). A slide
        that cannot be read has only a `problem`.
    """
    run_outputs = RunOutputs.open(project, target, run, needs_run=True)
    run_outputs.require_run()
    if out is not None:
        check_output_file(run_outputs.project, out)
    from napari_rankmix.pipeline.models.predict import predict_slides, write_predictions

    results = predict_slides(run_outputs, [slides] if isinstance(slides, PathLike) else slides, mpp, progress)
    if out is not None:
        write_table = partial(write_predictions, classes=run_outputs.classes, results=results)
        write_output_file(run_outputs.project, out, write_table)
    return results
