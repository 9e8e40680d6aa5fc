"""The beta quantile against SciPy's."""

from itertools import product

import pytest
from scipy.special import betaincinv

from napari_rankmix.analysis.beta_quantile import compute_beta_quantile


@pytest.mark.parametrize("probability", [0.025, 0.975])
def test_quantile_matches_scipy(probability):
    for alpha, beta in product([1e-9, 0.01, 0.5, 1, 1.5, 6, 47.3, 1000, 20_000], repeat=2):
        expected = betaincinv(alpha, beta, probability)
        assert compute_beta_quantile(alpha, beta, probability) == pytest.approx(expected, abs=1e-9)
