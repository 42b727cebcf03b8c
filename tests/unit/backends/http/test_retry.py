"""Backoff and concurrency after a 429, a 529 or an overload. No test sleeps through a backoff."""

import contextlib
import threading
from collections import deque
from datetime import datetime

import pytest
from fake_server import ScriptedResponse
from retry_delays import record_retry_delays

from pytest_modeleval.backends.http import retry
from pytest_modeleval.backends.http.client import HttpClient
from pytest_modeleval.backends.http.errors import make_http_error
from pytest_modeleval.backends.http.throttle import Throttle, active_throttle
from pytest_modeleval.core.chat import Reply
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.engine.dispatcher import LatencyEstimator, dispatch_requests

RATE_LIMIT = ScriptedResponse(status=429, error={"message": "Rate limit reached", "code": "rate_limit_exceeded"})


@pytest.fixture
def delays(monkeypatch):
    return record_retry_delays(monkeypatch)


@pytest.fixture
def throttle():
    with active_throttle.set(Throttle()):
        yield active_throttle.get()


def send_chat(url):
    with contextlib.closing(HttpClient(url, 10)) as http:
        body = {"messages": [{"role": "user", "content": "Hello"}]}
        retry.call_with_retries(lambda: list(http.stream_json("/v1/chat/completions", body)))
    return Reply()


def raise_rate_limit():
    raise make_http_error("http://127.0.0.1", 429, "Rate limit reached")


def make_slow_estimator():
    estimator = LatencyEstimator()
    estimator.add_reply(Reply(), 1000)
    return estimator


@pytest.mark.parametrize(
    "response",
    [
        RATE_LIMIT,
        ScriptedResponse(status=529, error={"type": "overloaded_error", "message": "Overloaded"}),
        ScriptedResponse(error={"type": "overloaded_error", "message": "Overloaded"}),
        ScriptedResponse(error={"code": 429, "message": "Provider returned error"}),
        ScriptedResponse(status=503, error="server busy, please try again.  maximum pending requests exceeded"),
    ],
)
def test_backoff_is_exponential_with_jitter_for_at_least_a_minute(server, delays, response):
    server.script = {"": response}
    with pytest.raises(RunError, match=r"retries failed for \d+ s"):
        send_chat(server.url)
    jitter_factors = [delay / base for delay, base in zip(delays, [1, 2, 4, 8, 16, 30], strict=True)]
    assert (sum(delays) >= 60, len(set(jitter_factors))) == (True, 6)
    assert all(1 <= factor <= 1.5 for factor in jitter_factors)


def test_a_short_retry_after_is_also_retried_for_a_minute(server, delays):
    server.script = {"": ScriptedResponse(status=429, error="slow down", headers={"Retry-After": "1"})}
    with pytest.raises(RunError):
        send_chat(server.url)
    assert (delays[:6], sum(delays) >= 60) == ([1] * 6, True)


@pytest.mark.parametrize(
    ("response", "expected_delays"),
    [
        (
            ScriptedResponse(
                status=429, error={"message": "You exceeded your current quota", "code": "insufficient_quota"}
            ),
            [],
        ),
        (ScriptedResponse(status=429, error={"message": "Request too large for gpt-4o on tokens per min (TPM)"}), []),
        (ScriptedResponse(status=503, error="no healthy upstream"), [0.25, 1]),
        (None, [0.25, 1]),
    ],
)
def test_a_permanent_429_or_an_unreachable_server_gets_no_backoff(
    server, closed_port, delays, response, expected_delays
):
    server.script = {"": response}
    with pytest.raises(RunError):
        send_chat(server.url if response else f"http://127.0.0.1:{closed_port}")
    assert delays == expected_delays


def test_rate_limits_and_other_transient_errors_have_separate_retry_budgets(delays):
    responses = [(500, None), (429, 7), (502, None), (429, 8), (504, None)]
    errors = [make_http_error("http://127.0.0.1", status, "failed", None, delay) for status, delay in responses]

    def raise_next_error():
        raise errors.pop(0)

    with pytest.raises(RunError, match="answered 504"):
        retry.call_with_retries(raise_next_error)
    assert delays == [0.25, 7, 1, 8]


def test_an_interrupt_during_a_retry_propagates(delays):
    errors = [make_http_error("http://127.0.0.1", 500, "failed"), KeyboardInterrupt()]

    def raise_next_error():
        raise errors.pop(0)

    with pytest.raises(KeyboardInterrupt):
        retry.call_with_retries(raise_next_error)
    assert delays == [0.25]


def test_retry_after_may_be_a_date_or_invalid(monkeypatch):
    class FixedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2026, 1, 1, tzinfo=tz)

    monkeypatch.setattr(retry, "datetime", FixedDatetime)
    assert retry.parse_retry_after({"retry-after": "Thu, 01 Jan 2026 00:01:00 GMT"}) == 60
    assert [retry.parse_retry_after({"retry-after": value}) for value in ("soon", "-1", "nan", "²")] == [None] * 4


def test_backoff_resumes_once_the_circuit_has_closed(throttle, delays, monkeypatch):
    delay_counts = []
    for now in (0, 59, 61):
        monkeypatch.setattr("pytest_modeleval.backends.http.throttle.monotonic", lambda now=now: now)
        with pytest.raises(RunError):
            retry.call_with_retries(raise_rate_limit)
        delay_counts.append(len(delays))
    assert delay_counts == [6, 6, 12]


def test_concurrency_decreases_to_the_server_capacity_and_stays_there(server, throttle, delays, monkeypatch):
    capacity, first_requests, limit_reached = threading.Semaphore(2), threading.Barrier(8), threading.Event()
    arrivals = iter(range(1000))

    def build_response(_):
        if next(arrivals) < 8:
            first_requests.wait(30)
        if not capacity.acquire(blocking=False):
            return RATE_LIMIT
        # Two requests occupy the server until the retries of the others have lowered the limit.
        limit_reached.wait(30)
        capacity.release()
        return "yes"

    def record_delay(seconds):
        delays.append(seconds)
        if throttle.concurrency_limit <= 2:
            limit_reached.set()

    server.script = {"": build_response}
    monkeypatch.setattr(retry, "_sleep", record_delay)

    def run_batch():
        replies = dispatch_requests(lambda _: send_chat(server.url), deque(range(12)), 8, make_slow_estimator())
        return sorted(item for item, _ in replies)

    assert (run_batch(), throttle.concurrency_limit <= 2) == (list(range(12)), True)
    delays.clear()
    assert (run_batch(), delays) == (list(range(12)), [])


def test_an_endless_429_ends_a_batch_and_loses_no_request(throttle, delays):
    pending = deque(range(20))
    with pytest.raises(RunError):
        list(dispatch_requests(lambda _: retry.call_with_retries(raise_rate_limit), pending, 8, make_slow_estimator()))
    assert (sorted(pending), throttle.concurrency_limit, throttle.is_circuit_open) == (list(range(20)), 1, True)


def test_concurrency_increases_after_consecutive_successes(throttle):
    throttle.concurrency_limit = 1
    list(dispatch_requests(lambda _: Reply(), deque(range(100)), 8, make_slow_estimator()))
    assert throttle.concurrency_limit == 3


def test_closing_the_batch_interrupts_a_backoff(throttle, monkeypatch):
    monkeypatch.setattr(retry, "_compute_backoff", lambda *_: 3600)
    both_started, rejected, cancelled = threading.Barrier(2), threading.Event(), threading.Event()

    def send_request(item):
        both_started.wait(30)
        if item:
            with pytest.raises(RunError, match="cancelled"):
                retry.call_with_retries(lambda: rejected.set() or raise_rate_limit())
            cancelled.set()
        rejected.wait(30)
        return Reply()

    replies = dispatch_requests(send_request, deque([1, 0]), 2, make_slow_estimator())
    next(replies)
    replies.close()
    assert cancelled.wait(30)


def test_the_latency_estimate_excludes_a_backoff():
    estimator = LatencyEstimator()
    estimator.add_reply(Reply("yes", ttft_ms=100, e2e_ms=500), 60.5)
    assert estimator.estimate_seconds() == pytest.approx(0.5)
