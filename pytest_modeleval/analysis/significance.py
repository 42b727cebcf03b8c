"""Estimate the difference between two sets of scores, and test whether it is statistically significant."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import comb, gcd, hypot
from statistics import NormalDist, fmean

lazy import numpy as np

from pytest_modeleval.analysis.intervals import Z_95, Estimate, compute_wilson_interval
from pytest_modeleval.analysis.metrics import compute_contributions
from pytest_modeleval.core.results import Result, compute_score_change

# Changes are rounded to multiples of 1/120 of the largest, which is exact for halves, thirds, quarters and fifths.
_QUANTIZATION_STEP_COUNT = 120
# With more non-zero changes, the normal approximation replaces the exact test.
_MAX_EXACT_TEST_SIZE = 500
_ZERO_TOLERANCE = 1e-9

#: One sample's cluster, weight, old score and new score. Pairs of one cluster are not independent.
type Pair = tuple[Hashable, float, float, float]


def build_cell_pairs(
    row: Result, scores: Sequence[tuple[tuple[str, str], float, float]], weight: float = 1
) -> list[Pair]:
    """Return the pairs of the cell `row`, with a total weight of `weight`.

    Each item of `scores` is ((id, hash), old score, new score). A cluster holds one sample in every language and mode.
    A sample without an id has its hash as its id, and is identified across languages by its index.
    """
    if not scores:
        return []
    samples, old_scores, new_scores = zip(*scores, strict=True)
    old_values = compute_contributions(old_scores, row.metric)
    new_values = compute_contributions(new_scores, row.metric)
    pairs: list[Pair] = []
    for index, (sample_id, sample_hash) in enumerate(samples):
        cluster = row.task, index if sample_id == sample_hash else sample_id
        pairs.append((cluster, weight / len(scores), old_values[index], new_values[index]))
    return pairs


class PairedSamples:
    """The old and new scores of the same samples. `old` and `new` are their means, and `n` counts the clusters."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        old_sums: dict[Hashable, float] = defaultdict(float)
        change_sums: dict[Hashable, float] = defaultdict(float)
        weights: dict[Hashable, float] = defaultdict(float)
        for cluster, weight, old, new in pairs:
            old_sums[cluster] += weight * old
            change_sums[cluster] += weight * compute_score_change(old, new)
            weights[cluster] += weight
        self.n = len(weights)
        total_weight = sum(weights.values())
        # One value for each cluster, scaled so that the unweighted mean equals the weighted mean.
        self._old_values = [round(value * self.n / total_weight, 12) for value in old_sums.values()]
        self._changes = [round(value * self.n / total_weight, 12) for value in change_sums.values()]
        self._max_weight = max(weights.values()) * self.n / total_weight
        self.old = fmean(self._old_values)
        self.new = self.old + fmean(self._changes)

    def compute_interval(self) -> tuple[float, float]:
        """Return a 95% confidence interval for `new` minus `old`.

        This is Wald's interval with two pseudo-observations at each end; without them, a few equal scores would prove
        two models equal. They have the largest cluster weight, because otherwise a large task would hide the
        uncertainty of a small task that has the same total weight.
        """
        padded = [*self._changes, *[-self._max_weight, self._max_weight] * 2]
        center = fmean(padded)
        half_width = Z_95 * hypot(*(value - center for value in padded)) / len(padded)
        change = self.new - self.old
        return max(-1.0, min(change, center - half_width)), min(1.0, max(change, center + half_width))

    def is_significant(self, alpha: float) -> bool:
        """Return whether a one-sided test in the direction of the change is significant at the level `alpha`."""
        sign = 1 if self.new < self.old else -1
        return compute_sign_flip_p_value([sign * change for change in self._changes]) <= alpha

    def compute_minimum_detectable_drop(self, alpha: float) -> float | None:
        """Return the smallest drop that is significant at the level `alpha`, or None if no drop would be.

        The drop is simulated by setting samples to 0 one by one, starting with those that changed least.
        """
        samples = sorted(zip(self._old_values, self._changes, strict=True), key=lambda pair: (abs(pair[1]), -pair[0]))
        changes_at_zero = [change for old, change in samples if old + change < _ZERO_TOLERANCE]
        remaining = [(old, change) for old, change in samples if old + change >= _ZERO_TOLERANCE]

        def simulate_changes(failure_count: int) -> list[float]:
            failed = [-old for old, _ in remaining[:failure_count]]
            return changes_at_zero + failed + [change for _, change in remaining[failure_count:]]

        def is_detected(failure_count: int) -> bool:
            return compute_sign_flip_p_value(simulate_changes(failure_count)) <= alpha

        failure_count = bisect_left(range(len(remaining) + 1), True, key=is_detected)
        return -fmean(simulate_changes(failure_count)) if failure_count <= len(remaining) else None


@dataclass(frozen=True)
class UnpairedMeans:
    """The means `old` of `old_n` samples and `new` of `n` samples, without their scores, as in a CSV.

    Scores are assumed to be independent and binary, which is conservative.
    """

    old: float
    new: float
    old_n: int
    n: int

    def compute_interval(self, z: float = Z_95) -> tuple[float, float]:
        """Return a confidence interval for `new` minus `old`, at the normal quantile `z`."""
        old_estimate = self.old, *compute_wilson_interval(self.old, self.old_n, z)
        new_estimate = self.new, *compute_wilson_interval(self.new, self.n, z)
        return compute_difference_interval(old_estimate, new_estimate)

    def is_significant(self, alpha: float) -> bool:
        """Return whether a one-sided test in the direction of the change is significant at the level `alpha`."""
        low, high = self.compute_interval(NormalDist().inv_cdf(1 - alpha))
        return not low <= 0 <= high

    def compute_minimum_detectable_drop(self, alpha: float) -> float | None:
        """Return the smallest drop that is significant at the level `alpha`, or None if no drop would be."""
        correct_count = int(self.old * self.n + 1e-3)
        for failure_count in range(1, correct_count + 1):
            drop = failure_count / self.n
            if replace(self, new=max(0, self.old - drop)).is_significant(alpha):
                return drop
        return None


def compute_difference_interval(old: Estimate, new: Estimate) -> tuple[float, float]:
    """Return Newcombe's interval for the mean of `new` minus the mean of `old`, which are independent."""
    old_mean, old_low, old_high = old
    new_mean, new_low, new_high = new
    change = new_mean - old_mean
    lower_margin = hypot(new_mean - new_low, old_high - old_mean)
    upper_margin = hypot(new_high - new_mean, old_mean - old_low)
    return change - lower_margin, change + upper_margin


def compute_sign_flip_p_value(changes: Iterable[float]) -> float:
    """Return the probability of a sum at most that of `changes`, if each change had a random sign.

    This is the sign-flip permutation test. On binary scores it is McNemar's exact test.
    """
    changes = list(filter(None, changes))
    if not changes:
        return 1.0
    if len(changes) > _MAX_EXACT_TEST_SIZE:
        return NormalDist().cdf(sum(changes) / hypot(*changes))
    largest_change = max(map(abs, changes))
    steps = [step for change in changes if (step := round(change / largest_change * _QUANTIZATION_STEP_COUNT))]
    unit = gcd(*steps)
    gained_units = sum(step for step in steps if step > 0) // unit
    if all(abs(step) == unit for step in steps):  # the binomial case, so most runs never import NumPy
        return sum(comb(len(steps), count) for count in range(gained_units + 1)) / (1 << len(steps))

    # probabilities[k] is the probability that the positive changes sum to k units. Larger sums are not needed.
    probabilities = np.zeros(gained_units + 1)
    probabilities[0] = 1
    for size in (abs(step) // unit for step in steps):
        probabilities[size:] += probabilities[:-size]
        probabilities /= 2
    return float(probabilities.sum())
