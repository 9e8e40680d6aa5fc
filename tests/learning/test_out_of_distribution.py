"""Out-of-distribution checks on simulated features with tissue types and a stain offset for each slide."""

import numpy as np
import pytest

from napari_rankmix.learning.out_of_distribution import DistributionReference, compute_distance_ratio, fit_reference


class OrganSimulator:
    """Draws slides from four tissue types, of which the last, tumour, is rare."""

    def __init__(self, seed, feature_count, stain_deviation=0.2):
        self.rng = np.random.default_rng(seed)
        self.centers = 1.5 * self.rng.standard_normal((4, feature_count))
        self.stain_axes = stain_deviation * self.rng.standard_normal((6, feature_count))

    def draw_slide(self, tile_count=40, fractions=(0.45, 0.3, 0.22, 0.03)):
        centers = self.centers[self.rng.choice(4, tile_count, p=fractions)]
        features = centers + self.rng.standard_normal(6) @ self.stain_axes + self.rng.standard_normal(centers.shape)
        return features.astype(np.float32)

    def fit_reference(self, patient_count=40, transform=lambda features: features):
        samples = [transform(self.draw_slide()) for _ in range(patient_count)]
        return fit_reference(samples, [str(index) for index in range(patient_count)])


def compute_outlier_fraction(reference, slides):
    return np.mean([compute_distance_ratio([reference], features) > 1 for features in slides])


@pytest.mark.parametrize(("feature_count", "patient_count"), [(32, 40), (96, 4), (96, 8), (400, 40)])
@pytest.mark.parametrize("stain_deviation", [0.0, 0.4])
def test_new_slides_of_the_same_organ_are_in_distribution(feature_count, patient_count, stain_deviation):
    organ = OrganSimulator(0, feature_count, stain_deviation)
    slides = [organ.draw_slide(tile_count) for tile_count in (1, 3, 20, 100) * 25]
    assert compute_outlier_fraction(organ.fit_reference(patient_count), slides) <= 0.02


def test_slides_of_one_rare_tissue_are_in_distribution():
    organ = OrganSimulator(1, 96)
    slides = [organ.draw_slide(fractions=(0, 0, 0, 1)) for _ in range(50)]
    assert compute_outlier_fraction(organ.fit_reference(), slides) == 0


@pytest.mark.parametrize("transform", [lambda x: x, lambda x: 1e-3 * x, lambda x: 50 * x + 900, lambda x: x.clip(0)])
def test_another_organ_is_out_of_distribution_at_any_feature_scale(transform):
    slides = [transform(OrganSimulator(seed, 96).draw_slide()) for seed in range(10, 30)]
    assert compute_outlier_fraction(OrganSimulator(2, 96).fit_reference(transform=transform), slides) == 1


def test_features_with_the_training_mean_and_another_covariance_are_out_of_distribution():
    organ = OrganSimulator(3, 96)
    reference = organ.fit_reference()
    noise = reference.mean + 3 * organ.rng.standard_normal((200, 96))
    assert compute_distance_ratio([reference], noise) > 1


@pytest.mark.parametrize("samples", [[np.ones((1, 4), np.float32)], [np.zeros((2, 4), np.float16)] * 3])
def test_degenerate_training_slides_give_a_valid_reference(samples):
    reference = fit_reference(samples, [str(index) for index in range(len(samples))])
    assert compute_distance_ratio([DistributionReference.from_arrays(reference.to_arrays())], samples[0]) <= 1
