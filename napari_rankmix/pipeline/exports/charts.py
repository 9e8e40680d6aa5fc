"""The report's charts, as data URIs."""

import base64
import io
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from napari_rankmix.analysis.abstention import CoveragePoint
from napari_rankmix.analysis.metrics import ClassificationResults, draw_bootstrap_weights
from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.colormaps import get_label_color
from napari_rankmix.domain.geometry import Pixels
from napari_rankmix.pipeline.exports.fonts import select_font_families
from napari_rankmix.pipeline.extraction.qc import QualityRow, project_quality_measures

CURVE_X = np.linspace(0, 1, 201)
"""The false positive rates, or recalls, at which curves are sampled."""
RESAMPLE_COUNT = 200


def encode_figure_uri(figure: Figure, image_format: str = "png") -> str:
    """Render `figure` and return it as a base64 data URI."""
    figure.savefig(buffer := io.BytesIO(), format=image_format)
    return _encode_data_uri(buffer, image_format)


def encode_pixels_uri(pixels: Pixels) -> str:
    """Return (height, width, RGB) `pixels` as a JPEG data URI."""
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "jpeg", quality=88)
    return _encode_data_uri(buffer, "jpeg")


def render_performance_chart(results: ClassificationResults, classes: Classes) -> str:
    """Plot ROC and precision-recall curves, with bands from a patient-level bootstrap, and a calibration curve."""
    figure, (roc_axes, precision_axes, calibration_axes) = _create_subplots(3)
    weights = draw_bootstrap_weights(results.patient_ids, RESAMPLE_COUNT)
    for index in (index for index in results.scored_classes if index in results.true_labels):
        name, scores, is_positive = classes.names[index], results.scores[:, index], results.true_labels == index
        color = get_label_color(name, classes.names)
        for axes, curves in zip((roc_axes, precision_axes), _compute_curves(scores, is_positive, weights), strict=True):
            axes.plot(CURVE_X, curves[0], color=color, label=_escape_mathtext(name))
            lower, upper = np.percentile(curves, [2.5, 97.5], axis=0)
            axes.fill_between(CURVE_X, lower, upper, color=color, alpha=0.15, linewidth=0)
        bin_count = min(len(scores), max(3, min(10, len(scores) // 12)))
        bins = np.array_split(np.argsort(-scores), bin_count)
        mean_scores, frequencies = ([values[rows].mean() for rows in bins] for values in (scores, is_positive))
        calibration_axes.plot(mean_scores, frequencies, "o-", color=color)
    for axes in (roc_axes, calibration_axes):
        axes.plot([0, 1], [0, 1], ":", color="grey")
    roc_axes.set(title="ROC", xlabel="1 - specificity", ylabel="Sensitivity")
    precision_axes.set(title="Precision and recall", xlabel="Recall", ylabel="Precision", ylim=(-0.05, 1.05))
    calibration_axes.set(title="Calibration", xlabel="Score", ylabel="Share that has the class")
    _add_legend(roc_axes, "lower right")
    return encode_figure_uri(figure)


def render_coverage_chart(curve: list[CoveragePoint], classes: Classes) -> str:
    """Plot balanced tile accuracy against coverage, and each class's coverage against the agreement threshold."""
    figure, (accuracy_axes, coverage_axes) = _create_subplots(2)
    points = [point for point in curve if point.accuracy is not None]
    accuracy_axes.plot(
        [point.coverage for point in points], [point.accuracy for point in points], "o-", color="#0072b2"
    )
    # One annotation for each 4% of coverage, so that they do not overlap.
    for threshold, coverage, accuracy, _ in {round(25 * point.coverage): point for point in points}.values():
        accuracy_axes.annotate(
            str(threshold), (coverage, accuracy), (0, 6), textcoords="offset points", ha="center", fontsize=8
        )
    y_limits = min(accuracy_axes.get_ylim()[0], 0.85), 1.02
    accuracy_axes.set(xlabel="Share of tiles kept", ylabel="Balanced accuracy", ylim=y_limits)
    for name in curve[0].class_coverage:
        coverage_axes.plot(
            [point.threshold for point in curve],
            [point.class_coverage[name] for point in curve],
            "o-",
            color=get_label_color(name, classes.names),
            label=_escape_mathtext(name),
        )
    coverage_axes.set(xlabel="Votes asked for", ylabel="Share of the class kept", ylim=(0, 1.05))
    _add_legend(coverage_axes)
    return encode_figure_uri(figure)


def create_quality_figure(rows: list[QualityRow]) -> Figure:
    """Return a scatter plot of the slides' projected quality measures, coloured by site."""
    figure, (axes,) = _create_subplots(1, width_inches=5.5)
    points, sites = project_quality_measures(rows), sorted({row.slide.site for row in rows})
    for site in sites:
        site_points = points[[row.slide.site == site for row in rows]]
        label = _escape_mathtext(f"Site {site}" if site else "No site")
        axes.scatter(*site_points.T, color=get_label_color(site, sites), label=label, alpha=0.8)
    axes.set(xlabel="Main axis of the quality measures", ylabel="Second axis", xticks=[], yticks=[])
    _add_legend(axes)
    return figure


def _compute_curves(
    scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return sensitivity and precision at `CURVE_X`, for each row of (resamples, slides) `weights` with two classes."""
    order = np.argsort(-scores)
    tie_ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    counts = ((weights * mask)[:, order].cumsum(axis=1)[:, tie_ends] for mask in (is_positive, ~is_positive))
    roc_curves, precision_curves = [], []
    for true_positives, false_positives in zip(*counts, strict=True):
        if true_positives[-1] and false_positives[-1]:
            recall, false_positive_rate = true_positives / true_positives[-1], false_positives / false_positives[-1]
            precision = true_positives / np.maximum(true_positives + false_positives, 1)
            roc_curves.append(np.r_[0, recall][np.searchsorted(false_positive_rate, CURVE_X, "right")])
            precision_curves.append(precision[np.searchsorted(recall, CURVE_X.clip(1e-9))])
    return roc_curves, precision_curves


def _create_subplots(column_count: int, width_inches: float = 3.6) -> tuple[Figure, Any]:
    figure = Figure((width_inches * column_count, 3.4), dpi=130, layout="constrained")
    subplots = figure.subplots(1, column_count, squeeze=False)[0]
    for axes in subplots:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, subplots


def _add_legend(axes: Axes, location: Literal["best", "lower right"] = "best") -> None:
    text = "".join(axes.get_legend_handles_labels()[1])
    axes.legend(loc=location, frameon=False, prop={"family": select_font_families(text)})


def _escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")


def _encode_data_uri(buffer: io.BytesIO, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
