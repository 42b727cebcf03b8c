"""Percentiles and confidence intervals."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from math import hypot, sqrt
from statistics import NormalDist, fmean

Z_95 = NormalDist().inv_cdf(0.975)

#: A mean, followed by the lower and upper bound of its confidence interval.
type Estimate = tuple[float, float, float]


def compute_percentile(values: Sequence[float], percent: int) -> float | None:
    """Return the nearest-rank percentile `percent`, which is always one of `values`, or None if there are none."""
    if not values:
        return None
    rank = -(-percent * len(values) // 100)
    return sorted(values)[rank - 1]


def compute_confidence_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return a 95% confidence interval for the mean of `scores`, which are between 0 and 1.

    For binary scores this is Wilson's interval. Partial scores have a lower variance, which counts as a larger
    sample. The variance is estimated with two pseudo-observations at each end of the range, so that a few equal
    scores do not give an interval of zero width.
    """
    padded = [*scores, 0, 0, 1, 1]
    center = fmean(padded)
    dispersion = 1 - fmean(score * (1 - score) for score in padded) / (center * (1 - center))
    return compute_wilson_interval(fmean(scores), len(scores) / dispersion)


def compute_weighted_mean_interval(terms: Iterable[tuple[Hashable, float, float, float, float]]) -> Estimate:
    """Return the weighted mean of `terms` and its interval. A term is (cluster, weight, mean, low, high).

    Errors are assumed to be fully correlated within a cluster, which is the worst case, and independent between
    clusters.
    """
    weighted_mean = 0.0
    lower_margins: dict[Hashable, float] = defaultdict(float)
    upper_margins: dict[Hashable, float] = defaultdict(float)
    for cluster, weight, mean, low, high in terms:
        weighted_mean += weight * mean
        lower_margins[cluster] += weight * (mean - low)
        upper_margins[cluster] += weight * (high - mean)
    lower_bound = weighted_mean - hypot(*lower_margins.values())
    upper_bound = weighted_mean + hypot(*upper_margins.values())
    return round(weighted_mean, 9), lower_bound, upper_bound


def compute_wilson_interval(mean: float, count: float, z: float = Z_95) -> tuple[float, float]:
    """Return Wilson's score interval for the proportion `mean` of `count` samples, at the normal quantile `z`."""
    spread = z**2 / count
    center = (mean + spread / 2) / (1 + spread)
    half_width = sqrt(spread * mean * (1 - mean) + spread**2 / 4) / (1 + spread)
    return max(0.0, center - half_width), min(1.0, center + half_width)
