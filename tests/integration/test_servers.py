"""Connecting to an external server or starting a managed one, and sharing an external Ollama with other clients."""

import os
from datetime import UTC, datetime, timedelta

import pytest
from fake_server import ScriptedResponse
from server_patches import remove_retry_delays


@pytest.fixture(autouse=True)
def _write_samples(project, monkeypatch):
    remove_retry_delays(monkeypatch)
    project.write_calibration("s1", "s2")


def test_only_a_model_that_the_run_loaded_is_unloaded(project, server):
    project.write_candidates("- tag: tiny:1b\n- tag: small:3b")
    server.loaded.add("tiny:1b")
    project.run().outcome.assert_outcomes(passed=2)
    assert server.events == [("load", "small:3b"), ("unload", "small:3b")]
    assert {body["model"] for body in server.get_request_bodies("/api/chat") if "keep_alive" in body} == {"small:3b"}


@pytest.mark.parametrize(("minutes_until_expiry", "is_evicted"), [(60, True), (-1, False)])
def test_another_model_that_is_unloaded_before_its_expiry_is_reported_as_evicted(
    project, server, minutes_until_expiry, is_evicted
):
    def unload_other_model(_):
        server.loaded.discard("small:3b")
        return "yes"

    server.loaded.add("small:3b")
    server.ps["expires_at"] = (datetime.now(UTC) + timedelta(minutes=minutes_until_expiry)).isoformat()
    server.script = {"s2": unload_other_model}
    run = project.run("--modeleval-latency-samples=1")
    assert ("Ollama evicted small:3b" in run.page) == is_evicted
    assert "the device was shared with small:3b" in run.page
    assert project.run("--modeleval-latency-samples=0").extras["notes"] == []  # this run loads no model


def test_a_request_that_waits_for_a_reload_is_not_timed(project, server):
    # The second entry matches s1 and the warm-up.
    server.script = {"s2": ScriptedResponse("yes", load_seconds=0.2), "": ScriptedResponse("yes", load_seconds=60)}
    run = project.run()
    assert [ttft_ms is not None for ttft_ms in run.get_sample_values("ttft_ms")] == [False, True]
    assert run.row["accuracy"] == "1.0"
    assert "2 requests waited for Ollama to load the model again" in run.output


def test_an_ollama_that_would_truncate_prompts_is_rejected(project, server):
    server.version = "0.12.5"
    assert "upgrade it to 0.12.6" in project.run().row["error"]
    assert server.chats == []


def test_a_tag_with_no_chat_template_gets_a_warning(project, server):
    server.template = "{{ .Prompt }}"
    assert "no chat template" in project.run().output


def test_an_unsupported_think_level_fails_only_its_own_candidate(project, server):
    server.emulate_ollama_0_40()
    project.write_candidates("- {tag: 'tiny:1b', think: [medium, low]}")
    run = project.run()
    assert [row["status"] for row in run.rows] == ["error", "ok"]
    assert "does not support `think: medium`" in run.rows[0]["error"]
    assert {body["think"] for body in server.chats} == {"low"}


@pytest.mark.parametrize(("backend_name", "hint"), [("ollama", "ollama serve"), ("llama.cpp", "Start llama-server")])
def test_a_refused_connection_gets_a_hint(project, closed_port, backend_name, hint):
    run = project.run(f"--modeleval-backend={backend_name}", f"--modeleval-endpoint=127.0.0.1:{closed_port}")
    run.outcome.assert_outcomes(errors=1)
    assert f"127.0.0.1:{closed_port}: connection refused" in run.row["error"]
    assert hint in run.output
    assert "urllib3" not in run.output


def test_an_external_llama_server_is_not_measured_under_another_models_tag(project, server):
    run = project.run("--modeleval-model=other", "--modeleval-backend=llama.cpp", f"--modeleval-endpoint={server.url}")
    assert "serves tiny:1b, not other" in run.row["error"]
    assert server.chats == []


def test_an_api_key_is_sent_to_its_server_and_appears_in_no_output(project, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-hunter2")
    project.write_candidates(f"- {{tag: 'tiny:1b', endpoint: '{server.url}', api_key_env: MY_KEY}}")
    server.script = {"s2": ScriptedResponse(status=401, error="sk-hunter2 has expired")}
    run = project.run("--showlocals")
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer sk-hunter2"}
    assert "[key] has expired" in run.row["error"]
    assert "hunter2" not in run.all_output


def test_an_endpoint_on_the_command_line_overrides_managed_in_the_ini_file(project, server):
    project.write("pytest.ini", "[pytest]\nmodeleval_managed = true")
    assert project.run(f"--modeleval-endpoint={server.url}").row["server_version"] == "0.99.0"


def test_a_proxy_variable_does_not_apply_to_loopback(project, server, monkeypatch, closed_port):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{closed_port}")
    assert project.run(f"--modeleval-endpoint={server.url}").row["status"] == "ok"


def test_an_unreachable_proxy_is_reported_without_its_password(project, monkeypatch, closed_port):
    monkeypatch.setenv("http_proxy", f"http://me:hunter2@127.0.0.1:{closed_port}")
    run = project.run("--modeleval-endpoint=gpu.invalid:11434")
    assert "the proxy that the environment names failed (connection refused)" in run.row["error"]
    assert "hunter2" not in run.all_output


def test_a_managed_server_that_exits_while_starting_shows_its_log(project, monkeypatch):
    program = project.write("bin/ollama", "#!/bin/sh\necho failed at $OLLAMA_HOST, noprune $OLLAMA_NOPRUNE\nexit 1")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    error = project.run("--modeleval-managed").row["error"]
    assert "exited while starting" in error
    assert "failed at 127.0.0.1:" in error
    assert "noprune 1" in error
