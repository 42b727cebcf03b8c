"""Timings and error responses, which both hosted protocols handle in the same way."""

import itertools
from types import SimpleNamespace

import pytest
from backend_models import make_request
from fake_server import ScriptedResponse
from retry_delays import record_retry_delays

from pytest_modeleval.backends.hosted.anthropic import AnthropicBackend
from pytest_modeleval.backends.hosted.openai import OpenAiCompatBackend
from pytest_modeleval.backends.http.retry import call_with_retries
from pytest_modeleval.core.errors import RunError

pytestmark = pytest.mark.parametrize("backend_class", [OpenAiCompatBackend, AnthropicBackend])


@pytest.mark.parametrize(
    ("chunks", "interval_ms", "expected_tps"),
    [
        (["y", "e", "s"], 100, 61 * 2 / 3 / 0.3),
        (["y", "e", "s"], 1, None),
        (["a" * 100, "b", "c"], 100, None),
    ],
    ids=["even", "burst", "buffered-first-chunk"],
)
def test_timings_come_from_the_client_clock_and_token_counts_from_the_server(
    server, load_model, monkeypatch, backend_class, chunks, interval_ms, expected_tps
):
    # The clock is read at the start, for each chunk with content, and at the end marker.
    readings = itertools.count(0, interval_ms / 1000)
    monkeypatch.setattr("pytest_modeleval.backends.stream.time", SimpleNamespace(perf_counter=lambda: next(readings)))
    server.script = {"": ScriptedResponse(chunks, tokens=61)}
    reply = load_model(backend_class).generate_reply(make_request())
    assert (reply.prompt_tokens, reply.output_tokens) == (30, 61)
    assert (reply.ttft_ms, reply.e2e_ms, reply.tps) == pytest.approx((interval_ms, 4 * interval_ms, expected_tps))


@pytest.mark.parametrize(
    ("key_env", "path", "response", "expected_message"),
    [
        (None, "", ScriptedResponse(status=401, error="who?"), "no key was sent; name the variable"),
        ("MY_KEY", "", ScriptedResponse(status=401, error="who?"), "the key in MY_KEY was rejected"),
        ("NO_KEY", "", ScriptedResponse(), "set the environment variable NO_KEY"),
        (None, "", ScriptedResponse(status=404, error={"message": "model: tiny:1b"}), "has no model of this name"),
        (None, "/api/v2", ScriptedResponse(), "nothing is served at this path"),
        (None, "", ScriptedResponse(raw=[b'{"error": "Unexpected endpoint."}']), "nothing is served at this path"),
        (None, "", ScriptedResponse(status=307, headers={"Location": "/v1/models"}), "a redirect is not followed"),
    ],
)
def test_a_permanent_error_names_its_cause_and_is_not_retried(
    server, load_model, monkeypatch, backend_class, key_env, path, response, expected_message
):
    monkeypatch.setenv("MY_KEY", "placeholder")
    delays = record_retry_delays(monkeypatch)
    server.script = {"": response}
    with pytest.raises(RunError, match=expected_message):
        call_with_retries(lambda: load_model(backend_class, path, api_key_env=key_env).generate_reply(make_request()))
    assert len(server.chats) <= 1
    assert delays == []
