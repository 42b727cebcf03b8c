"""Retries a request after a transient error, with a backoff after a rate limit."""

import random
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

lazy import tenacity

from pytest_modeleval.backends.http.throttle import get_throttle
from pytest_modeleval.core.errors import RunError, TransientError

#: The delay before each retry of a transient error other than a rate limit.
RETRY_DELAYS_SECONDS = (0.25, 1.0)
# A rate-limited request fails once it has reached both minimums.
_MIN_BACKOFF_COUNT = 6
_MIN_TOTAL_BACKOFF_SECONDS = 60
_MAX_BACKOFF_SECONDS = 30  # before jitter
_MAX_RETRY_AFTER_SECONDS = 120
_jitter = random.SystemRandom()  # independent of a seed that the user's tests set
#: In a worker thread, the event that cancels its request.
cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


def raise_if_cancelled() -> None:
    """Raise RunError if the current thread's `cancel_event` is set."""
    if (event := cancel_event.get()) and event.is_set():
        raise RunError("the request was cancelled")


def call_with_retries[T](function: Callable[[], T]) -> T:
    """Call `function`. Retry a rate limit for a minute or more, and another TransientError after each short delay."""
    # The first attempt bypasses tenacity, so that a successful request pays for neither its import nor its state.
    raise_if_cancelled()
    try:
        return function()
    except TransientError as error:
        unhandled_errors = [error]

    def run_attempt() -> T:
        if unhandled_errors:
            raise unhandled_errors.pop()
        raise_if_cancelled()
        return function()

    policy = _RetryPolicy()
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(policy.is_retryable), wait=policy.compute_delay, sleep=policy.wait_for_retry
    )
    return retrying(run_attempt)


class _RetryPolicy:
    """The retry state of one request. Rate limits and other transient errors have separate budgets."""

    def __init__(self) -> None:
        self._throttle = get_throttle()
        self._remaining_delays = list(RETRY_DELAYS_SECONDS)
        self._backoff_delays: list[float] = []

    def is_retryable(self, error: BaseException) -> bool:
        return isinstance(error, TransientError) and (error.is_rate_limit or bool(self._remaining_delays))

    def compute_delay(self, state: tenacity.RetryCallState) -> float:
        """Return the seconds to wait after the error in `state`. Raise RunError if a rate limit has no retry left."""
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, TransientError)
        if not error.is_rate_limit:
            return self._remaining_delays.pop(0)
        self._throttle.decrease_concurrency()
        if self._throttle.is_circuit_open:
            raise _make_rate_limit_error(error, "an earlier request exhausted its retries") from None
        backoff_count, total_seconds = len(self._backoff_delays), sum(self._backoff_delays)
        if backoff_count >= _MIN_BACKOFF_COUNT and total_seconds >= _MIN_TOTAL_BACKOFF_SECONDS:
            self._throttle.open_circuit()
            raise _make_rate_limit_error(error, f"retries failed for {total_seconds:.0f} s") from None
        delay = _compute_backoff(error, backoff_count)
        self._backoff_delays.append(delay)
        self._throttle.report_backoff(_get_redacted_cause(error), delay)
        return delay

    def wait_for_retry(self, seconds: float) -> None:
        _sleep(float(seconds))  # tenacity passes a subclass of float
        self._throttle.renew_slot()


def _compute_backoff(error: TransientError, retry_count: int) -> float:
    """Return the delay in seconds: Retry-After, unless it is absent or has repeatedly been too short."""
    retry_after = error.retry_after_seconds
    if retry_after is not None:
        if retry_after > _MAX_RETRY_AFTER_SECONDS:
            reason = f"its Retry-After of {retry_after:.0f} s exceeds the limit of {_MAX_RETRY_AFTER_SECONDS} s"
            raise _make_rate_limit_error(error, reason) from None
        if retry_count < _MIN_BACKOFF_COUNT:
            return retry_after
    exponential_delay = min(2.0**retry_count, _MAX_BACKOFF_SECONDS)
    return max(retry_after or 0, exponential_delay * _jitter.uniform(1, 1.5))


def _get_redacted_cause(error: TransientError) -> str:
    return error.redacted_message or "the server is overloaded"


def _make_rate_limit_error(error: TransientError, reason: str) -> RunError:
    suffix = f"; {reason}, so run again later"
    return RunError(f"{error}{suffix}").with_redacted_message(_get_redacted_cause(error) + suffix)


def _sleep(seconds: float) -> None:
    """Sleep for `seconds`. Ctrl-C interrupts the main thread, and `cancel_event` a worker thread."""
    if event := cancel_event.get():
        event.wait(seconds)
    else:
        time.sleep(seconds)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds from `retry-after-ms` or `retry-after` in `headers`, given as a number or a date."""
    for name, unit_seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        value = headers.get(name, "").strip()
        try:
            if value.replace(".", "", 1).isdigit():
                return float(value) * unit_seconds
            date = parsedate_to_datetime(value)
        except ValueError:
            continue
        retry_time = date.replace(tzinfo=date.tzinfo or UTC)
        return max(0.0, (retry_time - datetime.now(UTC)).total_seconds())
    return None
