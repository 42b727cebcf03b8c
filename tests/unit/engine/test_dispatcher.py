"""Concurrent dispatch, and the latency estimate that decides whether to use it."""

import itertools
import random
import threading
from collections import deque

import pytest

from pytest_modeleval.backends.http.retry import raise_if_cancelled
from pytest_modeleval.core.chat import Reply
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.engine.dispatcher import LatencyEstimator, dispatch_requests


def make_estimator(sequential_seconds, concurrent_seconds=1):
    """Return an estimator whose clock shows `concurrent_seconds` for each dispatched request."""
    thread_state = threading.local()

    def read_clock():
        return next(vars(thread_state).setdefault("ticks", itertools.count(step=concurrent_seconds)))

    estimator = LatencyEstimator(read_clock)
    estimator.add_reply(Reply(), sequential_seconds)
    return estimator


@pytest.mark.parametrize(("concurrent_seconds", "expected_count"), [(1, 50), (4.4, 50), (4.5, 15)])
def test_dispatch_stops_once_concurrency_is_a_tenth_slower(concurrent_seconds, expected_count):
    pending_items = deque(range(50))
    replies = dispatch_requests(lambda _: Reply(), pending_items, 4, make_estimator(1, concurrent_seconds))
    finished_items = [item for item, _ in replies]
    assert sorted([*finished_items, *pending_items]) == list(range(50))
    assert len(finished_items) == expected_count


@pytest.mark.parametrize("seed", range(5))
def test_an_error_neither_loses_nor_repeats_an_item(seed):
    failing_items = set(random.Random(seed).sample(range(30), 3))

    def send_item(item):
        if item in failing_items:
            raise RunError("rejected")
        return Reply(str(item))

    pending_items, finished = deque(range(30)), []
    with pytest.raises(RunError):
        finished.extend(dispatch_requests(send_item, pending_items, 5, make_estimator(100)))
    assert all(reply.text == str(item) for item, reply in finished)
    assert sorted([*(item for item, _ in finished), *pending_items]) == list(range(30))


def test_closing_the_generator_cancels_the_requests_in_flight():
    is_closed, is_cancelled = threading.Event(), threading.Event()

    def send_item(item):
        if item:
            is_closed.wait()
            with pytest.raises(RunError):
                raise_if_cancelled()
            is_cancelled.set()
        return Reply()

    replies = dispatch_requests(send_item, deque([1, 0]), 2, make_estimator(100))
    next(replies)
    replies.close()
    is_closed.set()
    assert is_cancelled.wait(30)


def test_the_estimate_is_the_median_first_token_time_plus_a_time_per_character():
    estimator = LatencyEstimator()
    for ttft_ms in (100, 200, 900):
        estimator.add_reply(Reply("x" * 10, ttft_ms=ttft_ms, e2e_ms=ttft_ms + 1000), seconds=60)
    assert estimator.estimate_seconds() == pytest.approx(1.2)
    assert estimator.estimate_seconds(Reply("x" * 20, thinking="y" * 10)) == pytest.approx(3.2)
    assert estimator.is_decode_bound
    assert not make_estimator(1).is_decode_bound


@pytest.mark.parametrize(
    ("request_seconds", "request_count", "reload_seconds", "expected"),
    [
        (1, 2, 0, True),
        (0.5, 3, 0, False),
        (1, 40, 10, True),
        (1, 39, 10, False),
        (60, 1, 0, False),
        (0.01, 10_000, 0, False),
    ],
)
def test_a_restart_needs_enough_remaining_work(request_seconds, request_count, reload_seconds, expected):
    assert make_estimator(request_seconds).is_restart_worthwhile(request_count, reload_seconds) == expected
