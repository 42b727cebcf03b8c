"""Candidates that differ only in their requests share one model load, and each of their cells is timed."""

import json

import pytest
from fake_server import ScriptedResponse
from forced_concurrency import force_concurrency

TWO_TEMPERATURES = """
    - {{tag: 'tiny:1b', name: greedy{keys}}}
    - {{tag: 'tiny:1b', name: sampled, options: {{temperature: 0.7}}{keys}}}
"""
ONE_LOAD = [("load", "tiny:1b"), ("unload", "tiny:1b")]
MODES = "prompt: 'Q: {q}'\nscorer: exact\nmodes:\n  first: {}\n  second: {scorer: contains}"


@pytest.fixture(autouse=True)
def _write_samples(project, server):
    project.write_calibration("s1", "s2", "s3")
    server.script = {"": "yes"}


def write_two_temperatures(project, keys=""):
    project.write_candidates("\n".join(map(str.strip, TWO_TEMPERATURES.format(keys=keys).splitlines())))


def get_extras(run, name):
    return [json.loads(row["extras_json"])[name] for row in run.rows]


def test_temperatures_and_think_values_share_one_load_and_keep_their_settings(project, server):
    project.write_candidates("""
        - {tag: 'tiny:1b', think: [true, false]}
        - {tag: 'small:3b'}
        - {tag: 'tiny:1b', name: sampled, options: {temperature: 0.7}}
    """)
    server.script = {"": lambda body: ScriptedResponse("yes", thinking="hm" if body["think"] else "")}
    project.write("bench/test_own.py", "def test_chat(model): model.chat('own request')")
    run = project.run()
    assert (run.status, server.events) == (0, [*ONE_LOAD, ("load", "small:3b"), ("unload", "small:3b")])
    assert get_extras(run, "n_timed") == [3] * 4

    def list_settings(text):
        bodies = [body for body in server.chats if text in body["messages"][-1]["content"]]
        return [(body["think"], body["options"]["temperature"], body["options"]["num_predict"]) for body in bodies]

    assert list_settings("s1") == [(True, 0, 2112), (False, 0, 64), (False, 0.7, 64), (False, 0, 64)]
    assert list_settings("own request") == [(True, 0, 3072), (False, 0, 1024), (False, 0.7, 1024), (False, 0, 1024)]


def test_a_second_mode_and_temperature_are_timed_without_prompt_cache_hits(project, server):
    server.emulate_ollama_0_40()
    write_two_temperatures(project)
    project.write_task(MODES, [{"q": "the only question", "label": "yes"}])
    cached_counts = []
    server.script = {"question": lambda _: cached_counts.append(server.cached_count) or "yes"}
    run = project.run("--modeleval-tasks=own")
    assert get_extras(run, "n_timed") == [1] * 4
    assert cached_counts == [cached_counts[0]] * 4


def test_repeated_prompts_are_not_timed_if_the_warm_up_cannot_clear_the_prompt_cache(project, server):
    server.emulate_ollama_0_40("mlx")
    write_two_temperatures(project, f", endpoint: '{server.url}'")
    run = project.run()
    assert get_extras(run, "n_timed") == [3, 0]
    assert "the server may have cached its prompt" in run.output


def test_each_candidate_of_a_cloud_model_is_timed(project, server):
    write_two_temperatures(project, f", backend: openai-compat, endpoint: '{server.url}', cloud: true")
    assert get_extras(project.run("-m", "cloud"), "n_timed") == [3, 3]


def test_a_resumed_cell_with_the_prompts_of_an_earlier_cell_gets_all_its_timings(project, server):
    write_two_temperatures(project)
    rejection = ScriptedResponse(status=400, error="rejected")
    server.script = {"s2": lambda body: rejection if body["options"]["temperature"] else "yes", "": "yes"}
    first_run = project.run()
    first_timing = first_run.samples[-1]["e2e_ms"]
    server.script = {"": "yes"}
    run = project.run(f"--modeleval-resume={first_run.directory}")
    assert get_extras(run, "n_timed") == [3, 3]
    assert run.samples[3]["e2e_ms"] == first_timing


def test_a_shared_load_does_not_share_the_cloud_permission(project, server):
    server.installed["tiny:1b"] = {"remote_host": "https://ollama.example"}
    write_two_temperatures(project)
    run = project.run("-k", "greedy or test_cell")
    assert [row["status"] for row in run.rows] == ["ok", "skipped"]
    assert {body["options"]["temperature"] for body in server.chats} == {0}


def test_all_candidates_are_timed_before_the_first_concurrent_request(project, server, monkeypatch):
    force_concurrency(monkeypatch)
    project.write_calibration("s1", "s2", "s3", "s4")
    write_two_temperatures(project)
    run = project.run("--modeleval-latency-samples=2")
    assert (get_extras(run, "n_timed"), get_extras(run, "n_out_of_turn")) == ([2, 2], [2, 2])
    assert server.events == ONE_LOAD


def test_concurrency_of_one_candidate_does_not_reach_another_that_needs_sequential_replies(
    project, server, monkeypatch
):
    force_concurrency(monkeypatch)
    project.write_calibration("s1", "s2", "s3", "s4")
    project.write_candidates("""
        - {tag: 'tiny:1b', name: sampled, options: {temperature: 0.7}}
        - {tag: 'tiny:1b', name: greedy}
    """)
    baseline_directory = project.run("--modeleval-slots=1").directory
    for latency_samples in (0, 2):
        arguments = f"--modeleval-baseline={baseline_directory}", f"--modeleval-latency-samples={latency_samples}"
        assert get_extras(project.run(*arguments, "--modeleval-fresh"), "n_out_of_turn") == [2, 0]
