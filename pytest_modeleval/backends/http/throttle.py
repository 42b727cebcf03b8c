"""One model's rate-limit state, shared by its cells: a concurrency limit and a circuit breaker."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from time import monotonic

_SUCCESSES_PER_INCREASE = 50
_CIRCUIT_OPEN_SECONDS = 60
_REPORT_INTERVAL_SECONDS = 10


class Throttle:
    """Additive increase, multiplicative decrease. `write_line` shows a message to the user.

    A request keeps its slot during a backoff, so that no new request is sent instead.
    """

    def __init__(self, write_line: Callable[[str], None] = lambda _: None) -> None:
        self.concurrency_limit = math.inf
        self._write_line = write_line
        self._condition = threading.Condition()
        #: For each thread that holds a slot, `_decrease_count` when its request was sent.
        self._slots: dict[int, int] = {}
        self._decrease_count = 0
        self._success_count = 0
        self._circuit_close_time = self._next_report_time = -math.inf

    @contextlib.contextmanager
    def hold_slot(self) -> Iterator[None]:
        """Hold a slot for one concurrent request and all its retries. Block until one is free."""
        try:
            self._acquire_slot()
            yield
            with self._condition:
                self._success_count += 1
                if self._success_count % _SUCCESSES_PER_INCREASE == 0:
                    self.concurrency_limit += 1
        finally:
            with self._condition:
                self._slots.pop(threading.get_ident(), None)
                self._condition.notify_all()

    def _acquire_slot(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: len(self._slots) < self.concurrency_limit)
            self._slots[threading.get_ident()] = self._decrease_count

    def renew_slot(self) -> None:
        """Before a retry, block while this thread's slot, if it has one, exceeds `concurrency_limit`."""
        with self._condition:
            if self._slots.pop(threading.get_ident(), None) is not None:
                self._acquire_slot()

    def decrease_concurrency(self) -> None:
        """Halve the limit, unless it has decreased since this thread's rejected request was sent."""
        with self._condition:
            self._success_count = 0
            if self._slots.get(threading.get_ident()) == self._decrease_count:
                self.concurrency_limit = max(1, min(self.concurrency_limit, len(self._slots)) // 2)
                self._decrease_count += 1

    @property
    def is_circuit_open(self) -> bool:
        """Whether a request has just exhausted its backoff, so that later rejections are not retried."""
        return monotonic() < self._circuit_close_time

    def open_circuit(self) -> None:
        """Make rate-limited requests fail without a retry for the next minute."""
        self._circuit_close_time = monotonic() + _CIRCUIT_OPEN_SECONDS

    def report_backoff(self, cause: str, delay_seconds: float) -> None:
        """Show `cause` and `delay_seconds` to the user, unless another backoff was shown recently."""
        with self._condition:
            if monotonic() >= self._next_report_time:
                self._next_report_time = monotonic() + _REPORT_INTERVAL_SECONDS
                limit = self.concurrency_limit
                suffix = f", with a concurrency limit of {limit}" if limit < math.inf else ""
                self._write_line(f"{cause}; retrying in {delay_seconds:.0f} s{suffix}")


active_throttle: ContextVar[Throttle] = ContextVar("active_throttle")


def get_throttle() -> Throttle:
    """Return the throttle of the running test's model, or a new one outside such a test."""
    return active_throttle.get(None) or Throttle()
