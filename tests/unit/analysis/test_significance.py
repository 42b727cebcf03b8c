"""The gate's statistics, against SciPy and by simulation."""

import random
import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from project import ROOT
from scipy import stats

from pytest_modeleval.analysis.significance import PairedSamples, UnpairedMeans, compute_sign_flip_p_value

SCORES = st.sampled_from([0, 0.2, 0.25, 0.5, 0.75, 1]) | st.floats(0, 1)


def pair_scores(old, new):
    return PairedSamples((index, 1, *pair) for index, pair in enumerate(zip(old, new, strict=True)))


def compute_permutation_p_value(changes):
    options = {"permutation_type": "samples", "alternative": "less", "n_resamples": np.inf}
    return stats.permutation_test([changes], np.sum, **options).pvalue


@given(st.integers(1, 250), st.integers(0, 250), st.integers(0, 20))
def test_p_value_of_binary_scores_is_mcnemars_exact_test(loss_count, gain_count, unchanged_count):
    expected = stats.binomtest(gain_count, loss_count + gain_count, alternative="less").pvalue
    assert compute_sign_flip_p_value([-1] * loss_count + [1] * gain_count + [0] * unchanged_count) == pytest.approx(
        expected
    )


@given(st.lists(st.sampled_from([-1, -2 / 3, -0.5, -0.2, 0, 0.25, 1 / 3, 0.6, 1]), min_size=1, max_size=9))
def test_p_value_of_partial_scores_is_the_permutation_test(changes):
    changes = [*changes, -1]
    assert compute_sign_flip_p_value(changes) == pytest.approx(
        compute_permutation_p_value([round(change * 60) for change in changes])
    )


@pytest.mark.parametrize("seed", range(5))
def test_p_value_of_continuous_scores_approximates_the_reference_tests(seed):
    rng = random.Random(seed)
    few_changes, many_changes = ([rng.gauss(-0.5 / n**0.5, 0.3) for _ in range(n)] for n in (14, 800))
    assert compute_sign_flip_p_value(few_changes) == pytest.approx(compute_permutation_p_value(few_changes), abs=0.005)
    assert compute_sign_flip_p_value(many_changes) == pytest.approx(
        stats.ttest_1samp(many_changes, 0, alternative="less").pvalue, abs=0.002
    )


def test_interval_of_many_samples_is_the_paired_t_interval():
    rng = random.Random(1)
    old, new = ([rng.random() for _ in range(5000)] for _ in range(2))
    expected = stats.ttest_rel(new, old).confidence_interval()
    assert pair_scores(old, new).compute_interval() == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.parametrize("sample_count", [5, 20, 100])
@pytest.mark.parametrize(("loss_rate", "gain_rate"), [(0.05, 0), (0.1, 0.1), (0.4, 0.1), (0.9, 0)])
def test_interval_covers_the_true_change(sample_count, loss_rate, gain_rate):
    rng = random.Random(1)
    covered_count = 0
    for _ in range(500):
        pairs = rng.choices([(1, 0), (0, 1), (1, 1)], [loss_rate, gain_rate, 1 - loss_rate - gain_rate], k=sample_count)
        low, high = pair_scores(*zip(*pairs, strict=True)).compute_interval()
        covered_count += low <= gain_rate - loss_rate <= high
    assert covered_count >= (0.93 if sample_count > 5 else 0.9) * 500


@pytest.mark.parametrize("heavy_count", [5, 20])
def test_interval_covers_the_true_change_if_few_samples_have_half_the_weight(heavy_count):
    rng = random.Random(1)
    covered_count = 0
    for _ in range(200):
        light = [(index, 1 / 400, 1, 1) for index in range(400)]
        heavy = [(-1 - index, 1 / heavy_count, 1, rng.random() > 0.1) for index in range(heavy_count)]
        low, high = PairedSamples(light + heavy).compute_interval()
        covered_count += low <= -0.05 <= high
    assert covered_count >= 0.93 * 200


@given(st.lists(st.tuples(SCORES, SCORES), min_size=1, max_size=30))
def test_identical_translations_add_no_evidence(pairs):
    once = PairedSamples((index, 1, *pair) for index, pair in enumerate(pairs))
    thrice = PairedSamples((index, 1, *pair) for index, pair in enumerate(pairs) for _ in range(3))
    assert thrice.compute_interval() == pytest.approx(once.compute_interval())
    assert once.compute_interval()[0] - 1e-9 <= once.new - once.old <= once.compute_interval()[1] + 1e-9


@given(st.integers(0, 5), st.integers(0, 5), st.sampled_from([0.025, 0.0005]))
def test_minimum_detectable_drop_is_the_first_significant_one(loss_count, gain_count, alpha):
    def simulate_drop(extra_loss_count):
        incorrect_count = loss_count + extra_loss_count
        return pair_scores(
            [0] * gain_count + [1] * (100 - gain_count),
            [1] * gain_count + [0] * incorrect_count + [1] * (100 - gain_count - incorrect_count),
        )

    extra_loss_count = round(simulate_drop(0).compute_minimum_detectable_drop(alpha) * 100) + gain_count - loss_count
    assert simulate_drop(extra_loss_count).is_significant(alpha)
    assert not simulate_drop(extra_loss_count - 1).is_significant(alpha)


def test_unpaired_interval_is_newcombes():
    """Newcombe's own example: 56 of 70 against 48 of 80."""
    assert UnpairedMeans(48 / 80, 56 / 70, 80, 70).compute_interval() == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_false_alarm_rate_over_fifty_sampled_cells_is_low_and_a_worse_model_fails():
    estimate_failure_rate = runpy.run_path(str(ROOT / "benchmarks" / "power.py"))["estimate_failure_rate"]
    assert estimate_failure_rate(100, is_correlated=True) <= 0.05
    assert estimate_failure_rate(10, lambda _: 0.1) == 1
