"""A user's client function as a backend, registered with `pytest_modeleval_backends`."""

import pytest
from backend_candidates import get_extras, get_row, write_candidate_entries

CLIENTS = """
import asyncio, os, time

def returns_text(messages, tag, temperature, retries=3):
    assert (tag, temperature, messages[0]["role"]) == ("m", 0, "system")
    time.sleep(0.01)
    return "yes"

def yields_chunks(prompt, system):
    yield "y"
    time.sleep(0.01)
    yield "es"

async def returns_text_async(prompt):
    await asyncio.sleep(0.011)
    return "yes"

async def yields_chunks_async(**arguments):
    yield "y"
    await asyncio.sleep(0.011)
    yield "es"

def leaks_key(prompt):
    key = os.environ["MY_KEY"]
    yield "y"
    raise ValueError(f"bad key {key}")

def returns_none(prompt):
    pass

def pytest_modeleval_backends():
    functions = returns_text, yields_chunks, returns_text_async, yields_chunks_async, leaks_key, returns_none
    return {function.__name__: function for function in functions}
"""


@pytest.fixture(autouse=True)
def _register_clients(project):
    project.write("conftest.py", CLIENTS)
    project.write_calibration("s1", "s2")


def test_sync_and_async_functions_and_generators_are_scored_and_timed(project, server):
    names = ("returns_text", "yields_chunks", "returns_text_async", "yields_chunks_async")
    write_candidate_entries(project, [{"tag": "m", "name": name, "backend": name} for name in names])
    run = project.run()
    assert server.requests == []
    for name in names:
        row, extras = get_row(run, name), get_extras(run, name)
        assert (row["accuracy"], row["backend"], row["tps_p50"]) == ("1.0", name, "")
        assert float(row["e2e_p50_ms"]) >= 10
        assert bool(row["ttft_p50_ms"]) == name.startswith("yields")
        assert extras["settings"]["temperature"] == (0 if name in ("returns_text", "yields_chunks_async") else None)
        assert ("did not receive the system prompt" in row["extras_json"]) == (name == "returns_text_async")
    assert "did not receive the system prompt" in run.output


def test_a_function_that_raises_is_an_error_with_its_key_masked(project, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-hunter2/hunter2-hunter2")
    run = project.run("--modeleval-model=m", "--modeleval-backend=leaks_key", "--showlocals")
    assert run.row["accuracy"] == ""
    assert "raised ValueError: bad key [key] (at " in run.row["error"]
    assert "hunter2" not in run.all_output


def test_a_function_that_returns_none_is_an_error(project):
    row = project.run("--modeleval-model=m", "--modeleval-backend=returns_none").row
    assert row["accuracy"] == ""
    assert "NoneType" in row["error"]
