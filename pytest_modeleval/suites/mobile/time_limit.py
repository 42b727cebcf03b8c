"""The time-limited score: the same attempts, where those that exceed the time limit at a given speed score 0."""

from dataclasses import replace

from pytest_modeleval.analysis.metrics import estimate_accuracy
from pytest_modeleval.core.results import Result, compute_sample_scores
from pytest_modeleval.suites.mobile.protocol import TIME_LIMIT_SECONDS


def compute_time_limited_accuracy(row: Result, tps: float | None) -> Result | None:
    """Return `row` without samples, and with its accuracy under the time limit at `tps` tokens per second.

    Only output tokens count, including reasoning. Return None if `tps` is None, if `row` has no samples, or if an
    attempt with a score above 0 has no token count.
    """
    if not (tps and row.samples) or any(attempt.score and attempt.output_tokens is None for attempt in row.samples):
        return None
    max_tokens = tps * TIME_LIMIT_SECONDS
    attempts = [
        replace(attempt, score=0.0) if (attempt.output_tokens or 0) > max_tokens else attempt for attempt in row.samples
    ]
    accuracy, low, high = estimate_accuracy(list(compute_sample_scores(attempts).values()), row.metric)
    return replace(row, accuracy=round(accuracy, 6), accuracy_low=low, accuracy_high=high, samples=())
