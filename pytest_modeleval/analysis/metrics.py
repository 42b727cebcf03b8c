"""Compute a cell's accuracy from its sample scores: their mean, or the Omniscience metric, which is not a mean."""

from collections.abc import Sequence
from statistics import fmean

from pytest_modeleval.analysis.intervals import (
    Estimate,
    compute_confidence_interval,
    compute_weighted_mean_interval,
    compute_wilson_interval,
)

#: The mean of the correct rate and the non-hallucination rate. Each score is one of the three below.
OMNISCIENCE_METRIC = "accuracy and non-hallucination"
CORRECT_SCORE, DECLINED_SCORE, INCORRECT_SCORE = 1.0, 0.5, 0.0


def estimate_accuracy(scores: Sequence[float], metric: str | None) -> Estimate:
    """Return the accuracy of `scores` under `metric`, and the bounds of its 95% confidence interval."""
    if metric != OMNISCIENCE_METRIC:
        return fmean(scores), *compute_confidence_interval(scores)
    correct_rate, non_hallucination_rate = compute_omniscience_rates(scores)
    missed_count = len(scores) - scores.count(CORRECT_SCORE)
    correct_interval = compute_wilson_interval(correct_rate, len(scores))
    non_hallucination_interval = (
        compute_wilson_interval(non_hallucination_rate, missed_count) if missed_count else (0.0, 1.0)
    )
    # The correct rate does not affect how the other samples divide, so the two errors are independent.
    return compute_weighted_mean_interval(
        [
            ("correct", 0.5, correct_rate, *correct_interval),
            ("non-hallucination", 0.5, non_hallucination_rate, *non_hallucination_interval),
        ]
    )


def compute_omniscience_rates(scores: Sequence[float]) -> tuple[float, float]:
    """Return the fraction of `scores` that is correct, and the fraction of the others that is declined."""
    correct_count = scores.count(CORRECT_SCORE)
    missed_count = len(scores) - correct_count
    non_hallucination_rate = scores.count(DECLINED_SCORE) / missed_count if missed_count else 1.0
    return correct_count / len(scores), non_hallucination_rate


def compute_contributions(scores: Sequence[float], metric: str | None) -> Sequence[float]:
    """Linearize `metric` by the delta method.

    Return one value for each of `scores`. The mean of the values has the value and the variance of the accuracy.
    """
    if metric != OMNISCIENCE_METRIC:
        return scores
    correct_rate, non_hallucination_rate = compute_omniscience_rates(scores)

    def compute_influence(score: float) -> float:
        if score == CORRECT_SCORE:
            return 1
        return ((score == DECLINED_SCORE) - non_hallucination_rate) / (1 - correct_rate)

    return [(non_hallucination_rate + compute_influence(score)) / 2 for score in scores]
