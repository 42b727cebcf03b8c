"""Crashes, hangs, memory limits and other clients on real Ollama and llama-server."""

import contextlib
import json
import os
import re
import signal
import socket
import sys
from urllib.parse import urlsplit

import psutil
import pytest
from real_servers import BACKENDS, SETTINGS, SILENT_PROGRESS, list_started_processes, write_smoke_candidates

from pytest_modeleval.backends.ollama.server import start_managed_ollama
from pytest_modeleval.backends.servers import managed
from pytest_modeleval.backends.servers.install import find_program
from pytest_modeleval.backends.servers.llama_server import start_llama_server
from pytest_modeleval.backends.stream import StreamAccumulator
from pytest_modeleval.engine.loaded_model import LoadedModel
from pytest_modeleval.system.progress import Progress

PROGRAMS = {"ollama": "ollama", "llama.cpp": "llama-server"}
SMOKE_ARGUMENTS = "-m", "smoke", "--modeleval-samples=3"


def list_server_processes(project):
    return [process for process in list_started_processes(project) if process.info["name"] in PROGRAMS.values()]


def write_counting_task(project, **starts):
    """Write a cell for each language in `starts`, with a sample for each of its numbers."""
    project.write("datasets/own/task.yaml", "prompt: 'Count from {id} upwards.'\nscorer: contains\nmax_tokens: 8")
    for language, numbers in starts.items():
        project.write_dataset(f"own/dataset.{language}.jsonl", [{"id": n, "label": "9"} for n in numbers])
    candidates = (project.path / "candidates.yaml").read_text()
    project.write("candidates.yaml", re.sub(r"max_tokens: \d+", "max_tokens: 8", candidates))


@pytest.fixture
def sent_prompts(monkeypatch):
    """The list of the prompts that have been sent."""
    prompts, generate_reply = [], LoadedModel.generate_reply

    def record_prompt(self, request):
        prompts.append(request.messages[-1]["content"])
        return generate_reply(self, request)

    monkeypatch.setattr(LoadedModel, "generate_reply", record_prompt)
    return prompts


def call_in_mid_stream(monkeypatch, sent_prompts, callback):
    """Call `callback` with the prompt once a reply's first text has come."""
    add_chunk = StreamAccumulator.add_chunk

    def call_on_first_text(self, text, thinking):
        if text and not self.chunks:
            callback(sent_prompts[-1])
        add_chunk(self, text, thinking)

    monkeypatch.setattr(StreamAccumulator, "add_chunk", call_on_first_text)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_killed_server_is_restarted_and_one_that_keeps_dying_costs_one_cell(
    project, monkeypatch, sent_prompts, backend
):
    write_smoke_candidates(project, backend)
    write_counting_task(project, en=[1, 2, 3], de=[4, 5], fr=[6])

    def kill_server(prompt):
        if "from 5" in prompt or ("from 2" in prompt and sent_prompts.count(prompt) == 1):
            min(list_server_processes(project), key=psutil.Process.create_time).kill()  # Ollama's runner is left behind

    call_in_mid_stream(monkeypatch, sent_prompts, kill_server)
    run = project.run(*SMOKE_ARGUMENTS)
    once, always, after = run.rows
    assert [row["status"] for row in run.rows] == ["ok", "error", "ok"]
    assert "was restarted" in once["extras_json"]
    assert (json.loads(once["extras_json"])["n_timed"], int(once["ram_peak_mb"]) > 0) == (3, True)
    assert "The server was killed" in always["error"]
    assert len(always["error"].partition("The server's log ends:\n")[2].splitlines()) == 8
    assert (always["accuracy"], "restarted" in after["extras_json"]) == ("", False)
    assert run.get_sample_values("id") == ["1", "2", "3", "4", "6"]
    assert sum("from 1" in prompt or "from 4" in prompt for prompt in sent_prompts) == 2
    assert list_started_processes(project) == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_server_that_hangs_is_replaced(project, monkeypatch, sent_prompts, backend):
    write_smoke_candidates(project, backend)
    write_counting_task(project, en=[1, 2])

    def suspend_server(prompt):
        if "from 2" in prompt and sent_prompts.count(prompt) == 1:
            for process in list_server_processes(project):
                process.send_signal(signal.SIGSTOP)

    call_in_mid_stream(monkeypatch, sent_prompts, suspend_server)
    progress_lines = []
    monkeypatch.setattr(Progress, "write_line", lambda _, text: progress_lines.append(text))
    run = project.run(*SMOKE_ARGUMENTS, "--modeleval-timeout=5")
    assert (run.row["status"], run.get_sample_values("id")) == ("ok", ["1", "2"])
    assert re.search(
        "continues on a new server: .* sent nothing for 5 s.* The server's log ends: .", "\n".join(progress_lines)
    )
    assert list_started_processes(project) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_that_does_not_fit_in_memory_is_an_error_with_the_servers_log(project, weights, monkeypatch, backend):
    program = PROGRAMS[backend]
    limited = f'#!/bin/sh\nulimit -d 260000\nexec {find_program(program, SETTINGS, SILENT_PROGRESS)} "$@"'
    project.write(f"bin/{program}", limited).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.path / 'bin'}:{os.environ['PATH']}")
    write_smoke_candidates(project, backend)
    write_counting_task(project, en=[1], de=[2])
    run = project.run(*SMOKE_ARGUMENTS, "--modeleval-num-ctx=8192")
    run.outcome.assert_outcomes(errors=2)
    assert "alloc" in run.rows[0]["error"].partition("The server's log ends:")[2]
    assert list_started_processes(project) == []


def test_a_server_whose_port_is_taken_gets_another_and_listens_on_loopback_alone(project, weights, monkeypatch):
    program = find_program("llama-server", SETTINGS, SILENT_PROGRESS)
    start_functions = (
        (lambda: start_managed_ollama(SETTINGS, SILENT_PROGRESS).managed_server),
        lambda: start_llama_server(program, weights, (), 120),
    )
    monkeypatch.setenv("LLAMA_ARG_HOST", "0.0.0.0")
    monkeypatch.setenv("OLLAMA_HOST", "0.0.0.0")
    free_port = managed._find_free_port
    for start in start_functions:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback((other := start()).stop)  # it answers as ours would
            taken = [urlsplit(other.http.url).port]
            monkeypatch.setattr(managed, "_find_free_port", lambda taken=taken: taken.pop() if taken else free_port())
            cleanup.callback((second := start()).stop)
            assert (taken, second.is_running, second.http.url != other.http.url) == ([], True, True)
            sockets = [
                connection for process in list_server_processes(project) for connection in process.net_connections()
            ]
            assert {connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN} == {
                "127.0.0.1"
            }


def test_a_loop_and_a_lowered_context_show_on_both_servers_behind_a_dead_proxy(project, weights, monkeypatch):
    write_smoke_candidates(project, *BACKENDS, max_tokens=48)
    only_zeros = {"type": "object", "properties": {"a": {"enum": ["0" * 99]}}, "required": ["a"]}  # a token each
    project.write_task(f"prompt: '{{text}}'\nscorer: contains\nschema: {json.dumps(only_zeros)}", "text,label\nHello,0")
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "HTTP_PROXY", "https_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{dead.getsockname()[1]}")
        run = project.run(*SMOKE_ARGUMENTS, "--modeleval-num-ctx=9000")
    assert run.get_sample_values("outcome") == ["looped", "out_of_tokens"]
    assert [row["accuracy"] for row in run.rows] == ["0.0", "0.0"]
    assert all("context is 8192 tokens, not the requested 9000" in row["extras_json"] for row in run.rows)


@pytest.mark.parametrize(
    ("max_loaded_count", "note", "remaining_models"),
    [(2, "the device was shared with mine:latest", {"mine:latest"}), (1, "Ollama evicted mine:latest", set())],
)
def test_the_users_other_models_stay_and_the_report_names_them(
    project, weights, monkeypatch, sent_prompts, max_loaded_count, note, remaining_models
):
    inherited = managed.get_inherited_environment
    monkeypatch.setattr(
        managed,
        "get_inherited_environment",
        lambda gpu_uuid: inherited(gpu_uuid) | {"OLLAMA_MAX_LOADED_MODELS": str(max_loaded_count)},
    )
    other = project.path / "other.gguf"
    other.write_bytes(weights.read_bytes()[:-1] + b"\0")  # two tags of one file would share a runner
    with contextlib.closing(start_managed_ollama(SETTINGS, SILENT_PROGRESS)) as ollama:
        for tag, file in {"mine": other, "stored": other, "measured": weights}.items():
            ollama.api.create_model(tag, {"model.gguf": file})
        stored = ollama.api.list_installed_models()
        load_mine = "/api/chat", {"model": "mine", "messages": []}
        ollama.api.http.request_json(*load_mine)
        monkeypatch.setenv("OLLAMA_HOST", ollama.api.http.url)
        project.write_candidates("- {tag: measured, tier: smoke, options: {max_tokens: 48}}")
        write_counting_task(project, en=[1, 2, 3])
        assert note in project.run(*SMOKE_ARGUMENTS).page
        assert (ollama.api.list_installed_models(), set(ollama.api.list_loaded_models())) == (stored, remaining_models)

        generate_reply = LoadedModel.generate_reply

        def load_other_model_first(self, request):
            if "from 2" in request.messages[-1]["content"]:
                ollama.api.http.request_json(*load_mine)
            return generate_reply(self, request)

        monkeypatch.setattr(LoadedModel, "generate_reply", load_other_model_first)
        assert [ttft_ms is not None for ttft_ms in project.run(*SMOKE_ARGUMENTS).get_sample_values("ttft_ms")] == [
            True,
            max_loaded_count == 2,
            True,
        ]
