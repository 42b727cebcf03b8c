"""BFCL's tool calls on each backend."""

import json

import pytest
from fake_server import ScriptedResponse
from mobile_set import (
    IRRELEVANCE_TASK,
    ONCE,
    create_stub_datasets,
    record_worker_processes,
    select_backend,
)

BACKENDS = ["ollama", "llama.cpp", "openai-compat", "anthropic"]


@pytest.fixture(autouse=True)
def _prepare_stubs(project, server):
    create_stub_datasets(project, server)


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_native_calls_count_and_a_dropped_call_scores_zero(project, server, backend):
    select_backend(project, server, backend)
    replies = [
        ScriptedResponse('<tool_call>{"name": "sea_depth", "arguments": {}}</tool_call>'),
        ScriptedResponse("No.", calls=[("sea_depth", "{}")]),
        ScriptedResponse("", tokens=30),
        ScriptedResponse("No.", error="error parsing tool call"),
        ScriptedResponse("No.", calls=[("sea_depth", '{"m": 1e999}')]),
    ]
    server.script = {"Spell": lambda _: replies.pop(0)}
    run = project.run(IRRELEVANCE_TASK)
    assert run.get_sample_values("score") == [1, 0, 0, 0, 0]
    assert run.get_sample_values("outcome") == ["ok", "ok", "empty", "unparsable", "unparsable"]
    assert run.get_sample_values("reply")[1] == "No.\n[call] sea_depth {}"


@pytest.mark.parametrize("backend", BACKENDS)
def test_tools_that_never_reach_the_prompt_fail_bfcl(project, server, backend):
    select_backend(project, server, backend)
    server.shows_tools = False
    row = project.run(IRRELEVANCE_TASK).row
    assert (row["accuracy"], "tools do not reach the model's prompt" in row["error"]) == ("", True)


def test_a_tool_call_passes_the_tool_check_after_a_parse_error(project, server):
    parse_error = ScriptedResponse(status=500, error="Failed to parse input at pos 3")
    server.script = {
        "hello": lambda body: parse_error if "tools" in body else "Hi",
        "tide": ScriptedResponse("", calls=[("read", "{}")]),
    }
    assert project.run(IRRELEVANCE_TASK).row["accuracy"] == "1.0"


@pytest.mark.parametrize("backend", ["ollama", "anthropic"])
def test_tool_results_are_sent_in_the_backends_format(project, server, published, backend, monkeypatch):
    select_backend(project, server, backend)
    worker_processes = record_worker_processes(monkeypatch)
    steps = [ScriptedResponse("", calls=[("pwd", "{}"), ("ls", "{}")], tokens=20), ScriptedResponse("Done.", tokens=3)]
    server.script = {"": lambda body: steps.pop(0) if len(body.get("tools", ())) > 1 else "ok"}
    run = project.run(
        f"--modeleval-datasets={published}", "--modeleval-tasks=bfcl:multi_turn", "--modeleval-samples=1", ONCE
    )
    first, second = map(json.dumps, server.chats[-1]["messages"][-2:])
    assert ("current_working_directory" in first, "call00000" in first, "call00001" in second) == (True,) * 3
    assert (backend == "ollama") == ('"tool_name": "ls"' in second)
    assert (run.get_sample_values("output_tokens"), run.extras["n_timed"]) == ([23], 1)
    assert {process.poll() is None for process in worker_processes} == {False}  # no worker outlives the run


def test_a_client_function_receives_tools_and_must_pass_the_tool_check(project):
    project.write(
        "conftest.py",
        """
        def forwarding(messages, tools):
            needs_call = tools and "tide" in messages[0]["content"]
            call = {"function": {"name": tools[0]["function"]["name"], "arguments": "{}"}} if needs_call else None
            return {"content": None, "tool_calls": [call]} if call else "No."

        def pytest_modeleval_backends():
            return {"forwarding": forwarding, "ignoring": lambda messages, tools: "No.", "plain": lambda prompt: "No."}
        """,
    )
    names = "forwarding", "ignoring", "plain"
    project.write_candidates("".join(f"- {{tag: {name}, backend: {name}}}\n" for name in names))
    forwarding, ignoring, plain = project.run(IRRELEVANCE_TASK).rows
    assert (forwarding["accuracy"], ignoring["accuracy"]) == ("1.0", "")
    assert "needs the parameters `messages` and `tools`" in plain["error"]
