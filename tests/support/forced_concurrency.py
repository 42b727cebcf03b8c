"""Makes the engine use several slots on a fake server that replies at once, and observes the requests in flight."""

import threading


def force_concurrency(monkeypatch):
    """Make every sequential request appear slow, so that concurrency is used wherever the policy allows it."""
    monkeypatch.setattr("pytest_modeleval.engine.dispatcher.LatencyEstimator.estimate_seconds", lambda *_: 1000)


class RequestBarrier:
    """A script entry for the fake server that blocks its first `request_count` requests until all have arrived.

    `build_response` returns the response to a request's body.
    """

    def __init__(self, request_count, build_response):
        self._request_count = request_count
        self._build_response = build_response
        self._condition = threading.Condition()
        self._in_flight_count = 0
        self._has_timed_out = False
        self.max_in_flight_count = 0

    @property
    def was_passed(self):
        """Whether `request_count` requests were in flight at the same time."""
        return self.max_in_flight_count >= self._request_count

    def __call__(self, body):
        with self._condition:
            self._in_flight_count += 1
            self.max_in_flight_count = max(self.max_in_flight_count, self._in_flight_count)
            self._condition.notify_all()
            if not self._condition.wait_for(lambda: self.was_passed or self._has_timed_out, timeout=30):
                self._has_timed_out = True
            self._in_flight_count -= 1
        return self._build_response(body)
