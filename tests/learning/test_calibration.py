"""Slide probabilities and decisions: invariance to tile count and noise, and sensitivity to lesions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import recall_score, roc_auc_score

from napari_rankmix.domain.cohort import Classes
from napari_rankmix.domain.geometry import Tiles
from napari_rankmix.domain.recipes import TrainRecipe
from napari_rankmix.learning.calibration import TOP_FRACTIONS, compute_top_k_means, fit_null_profile
from napari_rankmix.learning.dataset import SlideBag
from napari_rankmix.learning.fold_model import FoldModel, make_prediction, score_slide
from napari_rankmix.learning.fold_training import TrainingSet
from napari_rankmix.learning.size_matching import draw_subsets, fit_subset_size

BINARY = Classes(("normal", "tumor"), "normal")
THREE_CLASSES = Classes(("normal", "a", "b"), "normal")
SUBTYPES = Classes(("a", "b"))
RECIPE = TrainRecipe(epochs=1, max_steps=4)
SMALL, LARGE = (30, 101), (500, 1501)


@pytest.fixture(autouse=True)
def _use_one_thread():
    """Use one torch thread, as the pipeline's workers do: on small tensors, more threads only add overhead."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def make_slides(rng, labels, size_ranges, *, feature_count=16, shift=0.0, layout=None):
    """Gaussian bags. Class k > 0 shifts three features of its own by `shift` in 2% of the tiles, and at least six."""
    slides = []
    for index, label in enumerate(labels):
        tile_count = int(rng.integers(*size_ranges[label]))
        features = rng.standard_normal((tile_count, feature_count), np.float32)
        features[: max(6, tile_count // 50), 3 * label : 3 * label + 3] += shift * (label > 0)
        cells = np.sort(rng.choice(1600, tile_count, replace=False)) if layout == "scattered" else np.arange(tile_count)
        y, x = np.divmod(cells, 40 if layout == "scattered" else int(tile_count**0.5))
        neighbors = Tiles(np.stack([x, y], axis=1) * 100, 100).find_neighbors() if layout else None
        slides.append(SlideBag(f"p{index}", label, tile_count, features.view, neighbors))
    return slides


def train_model(slides, classes=BINARY):
    return TrainingSet(slides, classes, RECIPE, lambda: None).train(RECIPE, 0, lambda fraction, losses: None)


def compute_scores(model, slides):
    return np.array([score_slide([model], slide).prediction.scores["tumor"] for slide in slides])


@pytest.mark.parametrize("layout", [None, "compact", "scattered"])
@pytest.mark.parametrize("size_ranges", [(SMALL, LARGE), (LARGE, SMALL)], ids=["large positives", "large negatives"])
def test_tile_count_alone_gives_chance_auc(size_ranges, layout):
    rng, labels = np.random.default_rng(0), [0, 1] * 100
    model = train_model(make_slides(rng, labels[:40], size_ranges, layout=layout))
    scores = compute_scores(model, make_slides(rng, labels, size_ranges, layout=layout))
    assert 0.35 <= roc_auc_score(labels, scores) <= 0.65


@pytest.mark.parametrize("seed", range(1, 4))
def test_uninformative_tiles_give_one_score_where_the_classes_differ_in_size(seed):
    rng, labels = np.random.default_rng(seed), [0, 1] * 20
    model = train_model(make_slides(rng, labels, (SMALL, LARGE), layout="compact"))
    scores = compute_scores(model, make_slides(rng, labels[:10], (SMALL, LARGE), layout="compact"))
    assert np.ptp(scores) == 0 and scores[0] == pytest.approx(0.5, abs=0.01)


def test_lesions_are_detected_where_the_classes_also_differ_in_size():
    rng, labels = np.random.default_rng(0), [0, 1] * 20
    model = train_model(make_slides(rng, labels, (SMALL, LARGE), shift=3, layout="compact"))
    scores = compute_scores(model, make_slides(rng, labels, (SMALL, LARGE), shift=3, layout="compact"))
    assert model.subset_size > 0 and roc_auc_score(labels, scores) > 0.95


def test_classes_of_similar_size_are_scored_whole():
    assert fit_subset_size(np.random.default_rng(0).integers(30, 1500, 80), np.arange(80) % 2) == 0


def test_fixed_bag_sizes_give_a_subset_size_near_the_smaller():
    assert 50 <= fit_subset_size(np.array([50, 1000] * 4), np.arange(8) % 2) <= 55


@given(st.integers(1, 40), st.integers(1, 500))
def test_subsets_cover_every_row_and_repeat_none_within_a_subset(subset_size, extra_count):
    subsets = draw_subsets(subset_size + extra_count, subset_size)
    assert subsets.shape[1] == subset_size and (np.diff(subsets) > 0).all()
    assert np.array_equal(np.unique(subsets), np.arange(subset_size + extra_count))


def test_small_slides_do_not_lower_the_null_profile_of_large_ones():
    rng, tile_counts = np.random.default_rng(0), [30] * 200 + [5000] * 50
    profiles = np.array([compute_top_k_means(rng.standard_normal((count, 1)))[:, 0] for count in tile_counts])
    # The mean of a standard normal's top 0.1%, 1% and 10%.
    assert TOP_FRACTIONS[[0, 4, 8]] == pytest.approx([0.001, 0.01, 0.1])
    assert fit_null_profile(profiles, tile_counts)[[0, 4, 8]] == pytest.approx([3.367, 2.665, 1.755], abs=0.1)


@pytest.mark.parametrize(("slide_count", "feature_count"), [(24, 16), (48, 256), (160, 32)])
def test_noise_gives_scores_near_the_prevalence(slide_count, feature_count):
    scores = []
    for seed in range(3):
        labels = [0, 1] * (slide_count // 2 + 20)
        slides = make_slides(np.random.default_rng(seed), labels, (SMALL, SMALL), feature_count=feature_count)
        scores.extend(compute_scores(train_model(slides[:slide_count]), slides[slide_count:]))
    assert np.mean(np.abs(np.array(scores) - 0.5) > 0.3) <= 0.05 and np.mean(scores) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("classes", "counts"), [(THREE_CLASSES, [72, 8, 8]), (SUBTYPES, [72, 8])])
def test_rare_classes_are_recalled_as_well_as_the_common_one(classes, counts):
    rng, size_ranges, indices = np.random.default_rng(0), [(60, 61)] * len(counts), np.arange(len(counts))
    model = train_model(make_slides(rng, indices.repeat(counts), size_ranges, shift=2), classes)
    labels = indices.repeat(60)
    predictions = [score_slide([model], slide).prediction for slide in make_slides(rng, labels, size_ranges, shift=2)]
    recalls = recall_score(labels, [classes.names.index(p.predicted) for p in predictions], average=None)
    assert recalls.min() >= 0.8


@pytest.mark.parametrize("classes", [BINARY, THREE_CLASSES, SUBTYPES])
def test_the_average_of_folds_is_decided_by_its_reported_thresholds(classes):
    rng, size_ranges = np.random.default_rng(0), [SMALL] * 3
    labels = [0, 0, 0, *range(len(classes.names))] * 5
    models = [train_model(make_slides(rng, labels, size_ranges, shift=1.5), classes) for _ in range(2)]
    for slide in make_slides(rng, labels, size_ranges, shift=1.5):
        prediction = score_slide(models, slide).prediction
        assert prediction.predicted == max(
            classes.names, key=lambda name: prediction.scores[name] / prediction.thresholds[name]
        )
        assert prediction.threshold == prediction.thresholds["tumor" if classes == BINARY else prediction.predicted]


def test_a_score_that_rounds_to_the_threshold_is_positive():
    prediction = make_prediction(BINARY, np.array([0.6500002, 0.3499998]), np.array([0.65, 0.35]))
    assert (prediction.predicted, prediction.scores["tumor"], prediction.threshold) == ("tumor", 0.35, 0.35)


@pytest.mark.parametrize("classes", [THREE_CLASSES, SUBTYPES])
def test_format_1_weights_with_several_outputs_predict_the_highest_score(classes):
    labels = [0, 0, 0, *range(len(classes.names))] * 5
    slides = make_slides(np.random.default_rng(0), labels, [SMALL] * 3, shift=1)
    arrays = train_model(slides, classes).to_arrays() | {"threshold": np.float32(0.1)}
    del arrays["class_thresholds"], arrays["subset_size"]
    model = FoldModel.from_arrays(RECIPE, classes, arrays)
    predictions = [score_slide([model], slide).prediction for slide in slides]
    assert all(prediction.predicted == max(prediction.scores, key=prediction.scores.get) for prediction in predictions)
