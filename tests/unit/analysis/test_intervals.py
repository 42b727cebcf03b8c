"""Percentiles and confidence intervals, against NumPy and SciPy and by simulation."""

import random

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from pytest_modeleval.analysis.intervals import compute_confidence_interval, compute_percentile


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=60), st.sampled_from([50, 95]))
def test_percentiles_are_nearest_rank(values, percent):
    assert compute_percentile(values, percent) == numpy.percentile(values, percent, method="inverted_cdf")


@given(st.lists(st.sampled_from([0, 1]), min_size=1, max_size=120))
def test_binary_scores_get_wilsons_interval(scores):
    assert compute_confidence_interval(scores) == pytest.approx(
        binomtest(sum(scores), len(scores)).proportion_ci(method="wilson")
    )


@pytest.mark.parametrize("sample_count", [3, 20, 100])
@pytest.mark.parametrize(("alpha", "beta"), [(0.3, 0.3), (5, 5), (8, 1), (0.2, 2)])
def test_interval_of_partial_scores_covers_the_true_mean(sample_count, alpha, beta):
    draw_score = random.Random(1).betavariate
    intervals = [
        compute_confidence_interval([draw_score(alpha, beta) for _ in range(sample_count)]) for _ in range(500)
    ]
    assert sum(low <= alpha / (alpha + beta) <= high for low, high in intervals) >= 0.93 * 500


def test_constant_partial_scores_get_a_narrower_interval_than_binary_scores():
    (constant_low, constant_high), (low, high) = (
        compute_confidence_interval([0.5] * 100),
        compute_confidence_interval([0, 1] * 50),
    )
    assert 0 < constant_high - constant_low < (high - low) / 3
