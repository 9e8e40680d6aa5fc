"""Significance tests between groups of patients."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from scipy import stats


def apply_holm_correction(p_values: Sequence[float]) -> np.ndarray:
    """Return the Holm-adjusted `p_values`, in their original order."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def compare_groups(groups: Mapping[str, Sequence[float]]) -> tuple[float, dict[tuple[str, str], float]] | None:
    """Return the one-way ANOVA p-value, and each pair's Holm-adjusted t-test p-value.

    Groups with under two values are omitted. Return None if under two groups remain, or all values are equal.
    """
    testable_groups = {name: values for name, values in groups.items() if len(values) > 1}
    if len(testable_groups) < 2 or np.ptp(np.concatenate(list(testable_groups.values()))) == 0:
        return None
    pairs = list(combinations(testable_groups, 2))
    with warnings.catch_warnings(action="ignore"):  # SciPy warns about groups with zero variance.
        tests = [stats.ttest_ind(testable_groups[first], testable_groups[second]) for first, second in pairs]
        p_values = np.nan_to_num([test.pvalue for test in tests], nan=1).tolist()
        anova_p_value = float(stats.f_oneway(*testable_groups.values()).pvalue)
    return anova_p_value, dict(zip(pairs, apply_holm_correction(p_values).tolist(), strict=True))
