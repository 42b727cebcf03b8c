"""Sends requests concurrently, and estimates whether that is faster than sending one at a time."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from statistics import fmean, median

from pytest_modeleval.backends.http.retry import cancel_event
from pytest_modeleval.backends.http.throttle import active_throttle, get_throttle
from pytest_modeleval.core.chat import Reply
from pytest_modeleval.core.errors import RunError

#: The number of sequential requests that a latency estimate needs.
PROBE_REQUEST_COUNT = 2
MIN_REMAINING_SECONDS = 2
MIN_WORK_TO_RELOAD_RATIO = 4
_MIN_REQUEST_SECONDS = 0.02  # below this, the client dominates the latency
_MIN_SPEEDUP = 0.9  # below 1, because the sequential latency is only an estimate
_MAX_OBSERVED_REPLIES = 20


class LatencyEstimator:
    """Models the latency of a cell's sequential requests as a time to first token plus a time per character.

    `clock` returns the time in seconds. It measures the requests whose replies have no timings.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self._first_token_seconds: list[float] = []
        self._character_counts: list[int] = []
        self._total_decode_seconds = 0.0

    @property
    def reply_count(self) -> int:
        """The number of replies that the estimate is based on."""
        return len(self._first_token_seconds)

    @property
    def is_decode_bound(self) -> bool:
        """Whether an average request spends at least half of its time on decoding."""
        return self.estimate_seconds() >= 2 * median(self._first_token_seconds)

    def add_reply(self, reply: Reply, seconds: float) -> None:
        """Add the `reply` to a sequential request that took `seconds`."""
        if self.reply_count >= _MAX_OBSERVED_REPLIES:
            return
        if reply.e2e_ms:  # unlike `seconds`, it excludes a backoff
            seconds = reply.e2e_ms / 1000
        character_count = _count_characters(reply)
        first_token_seconds = reply.ttft_ms / 1000 if reply.ttft_ms and character_count else seconds
        self._first_token_seconds.append(first_token_seconds)
        self._character_counts.append(character_count)
        self._total_decode_seconds += max(0.0, seconds - first_token_seconds)

    def estimate_seconds(self, reply: Reply | None = None) -> float:
        """Return the sequential latency of `reply`, or of an average reply."""
        character_count = _count_characters(reply) if reply else fmean(self._character_counts)
        seconds_per_character = self._total_decode_seconds / (sum(self._character_counts) or 1)
        return median(self._first_token_seconds) + character_count * seconds_per_character

    def is_restart_worthwhile(self, request_count: int, reload_seconds: float) -> bool:
        """Return whether `request_count` more requests justify a restart that takes `reload_seconds`."""
        request_seconds = self.estimate_seconds()
        if request_count <= 1 or request_seconds < _MIN_REQUEST_SECONDS:
            return False
        return request_count * request_seconds >= max(MIN_REMAINING_SECONDS, MIN_WORK_TO_RELOAD_RATIO * reload_seconds)


def _count_characters(reply: Reply) -> int:
    """Count characters, because a reply that loop detection truncated has no token count."""
    return len(reply.text) + len(reply.thinking)


def dispatch_requests[T](
    send: Callable[[T], Reply], pending_items: deque[T], slot_count: int, estimator: LatencyEstimator
) -> Generator[tuple[T, Reply]]:
    """Call `send` for `pending_items` in up to `slot_count` threads, and yield each item with its reply on arrival.

    It stops early if it is slower than `estimator` predicts for sequential requests. After an error it waits for the
    requests in flight, then raises. In both cases `pending_items` keeps every item that has no reply. A rate limit
    lowers the concurrency, and closing the generator cancels the requests in flight.
    """
    outcomes: queue.SimpleQueue[tuple[T, Reply | BaseException, float]] = queue.SimpleQueue()
    is_closed = threading.Event()
    throttle = get_throttle()

    def get_concurrency() -> float:
        return min(slot_count, throttle.concurrency_limit)

    def run_request(item: T) -> None:
        cancel_event.set(is_closed)
        active_throttle.set(throttle)
        try:
            with throttle.hold_slot():
                start_time = estimator.clock()
                reply = send(item)
            outcomes.put((item, reply, estimator.clock() - start_time))
        except BaseException as error:
            outcomes.put((item, error, 0))

    sequential_seconds = concurrent_seconds = 0.0
    finished_count = in_flight_count = 0
    accepts_items = True
    error_to_raise: BaseException | None = None
    try:
        while in_flight_count or (pending_items and accepts_items):
            while pending_items and accepts_items and in_flight_count < get_concurrency():
                # A daemon thread, because Ctrl-C would have to wait for the threads of a pool.
                threading.Thread(target=run_request, args=[pending_items.popleft()], daemon=True).start()
                in_flight_count += 1
            item, outcome, seconds = outcomes.get()
            in_flight_count -= 1
            if isinstance(outcome, BaseException):
                if error_to_raise is None or isinstance(error_to_raise, RunError):  # a bug takes precedence
                    error_to_raise = outcome
                accepts_items = False
                pending_items.appendleft(item)
                continue
            yield item, outcome
            finished_count += 1
            if finished_count > slot_count:  # each slot's first request also evaluates the system prompt
                sequential_seconds += estimator.estimate_seconds(outcome)
                concurrent_seconds += seconds / get_concurrency()
            if finished_count >= 3 * slot_count and sequential_seconds < _MIN_SPEEDUP * concurrent_seconds:
                accepts_items = False
    finally:
        is_closed.set()
    if error_to_raise:
        raise error_to_raise
