"""Replaces the sleep before a retry by a step of the clock that times replies."""

import time
from types import SimpleNamespace


def record_retry_delays(monkeypatch):
    """Return a list that receives each retry delay in seconds. A delay takes no real time."""
    delays = []
    clock = SimpleNamespace(perf_counter=lambda: time.perf_counter() + sum(delays))
    monkeypatch.setattr("pytest_modeleval.backends.http.retry._sleep", delays.append)
    monkeypatch.setattr("pytest_modeleval.backends.stream.time", clock)
    return delays


def record_progress_lines(monkeypatch):
    """Return a list that receives each progress message, such as the notice of a backoff."""
    lines = []
    monkeypatch.setattr("pytest_modeleval.system.progress.Progress.write_line", lambda _, line: lines.append(line))
    return lines
