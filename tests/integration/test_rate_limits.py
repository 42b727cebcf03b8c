"""Backoff after a 429 response. No test sleeps through a backoff."""

import pytest
from backend_candidates import HOSTED_BACKENDS, get_extras, get_row, write_backend_candidates
from fake_server import ScriptedResponse
from retry_delays import record_progress_lines, record_retry_delays

RATE_LIMIT = ScriptedResponse(status=429, error={"message": "Rate limit reached", "code": "rate_limit_exceeded"})


@pytest.fixture
def delays(monkeypatch):
    return record_retry_delays(monkeypatch)


def make_rate_limit(headers):
    return ScriptedResponse(status=429, error="slow down", headers=headers)


def test_a_backoff_is_reported_and_the_retry_is_timed(project, server, delays, monkeypatch):
    lines = record_progress_lines(monkeypatch)
    project.write_calibration("s1", "s2")
    responses = iter([RATE_LIMIT] * 5)
    server.script = {"s1": lambda _: next(responses, "yes"), "s2": "yes"}
    run = project.run()
    assert (run.row["accuracy"], run.extras["n_timed"], len(delays)) == ("1.0", 2, 5)
    assert any("answered 429; retrying in" in line for line in lines)


def test_retry_after_sets_the_delay_which_is_in_no_timing(project, server, delays):
    write_backend_candidates(project, server, HOSTED_BACKENDS)
    project.write_calibration("s1", "s2")
    rejections = [make_rate_limit({"Retry-After": "70"}), make_rate_limit({"retry-after-ms": "80000"})]
    responses = iter([*rejections, "yes"] * 2)
    server.script = {"s1": lambda _: next(responses), "s2": "yes"}
    run = project.run()
    assert delays == [70, 80] * 2
    for name in HOSTED_BACKENDS:
        assert (get_row(run, name)["accuracy"], get_extras(run, name)["n_timed"]) == ("1.0", 2)
        assert float(get_row(run, name)["e2e_p95_ms"]) < 70_000


def test_an_excessive_retry_after_is_an_error(project, server, delays):
    write_backend_candidates(project, server, HOSTED_BACKENDS)
    project.write_calibration("s1")
    server.script = {"s1": make_rate_limit({"Retry-After": "3600"})}
    assert ["Retry-After of 3600 s exceeds the limit" in row["error"] for row in project.run().rows] == [True] * 2
    assert delays == []


def test_an_endless_429_costs_one_backoff_per_model(project, server, delays):
    for language in (None, "de", "fr"):
        project.write_calibration("s1", language=language)
    project.write_candidates("- tag: tiny:1b\n- tag: small:3b")
    server.script = {"": RATE_LIMIT}
    assert ["Rate limit reached" in row["error"] for row in project.run().rows] == [True] * 6
    assert len(delays) == 2 * 6
    assert sum(delays) >= 2 * 60
