"""The reply cache: what is reused, what is never reused, and how its file is handled."""

import os
from pathlib import Path

import pytest
from command_line import run_cli
from fake_server import ScriptedResponse

UNTIMED = "--modeleval-latency-samples=0"
TASK = "prompt: 'Q: {q}'\nscorer: exact"
JUDGED_TASK = "prompt: 'Q: {q}'\nlabel: none\nscorer: {name: judge, rubric: Kind.}"
REJECTION = ScriptedResponse(status=400, error="no")


@pytest.fixture
def first_run(project, server):
    """A run of three samples that has filled the cache. The server's logs are empty afterwards."""
    project.write_task(TASK, [{"id": name, "q": name, "label": "yes"} for name in ("s1", "s2", "s3")])
    server.script = {"s1": "yes", "s2": "yes, yes", "": "no"}
    run = project.run()
    server.requests.clear()
    server.events.clear()
    return run


def get_cache_path():
    return Path(os.environ["MODELEVAL_CACHE_DIR"], "replies", "replies-2.sqlite")


def resume_run(project, run):
    return project.run(*run.find_command("--modeleval-resume")[1:])


def test_an_unchanged_rerun_loads_no_model_and_reports_the_reuse(project, server, first_run):
    run = project.run(UNTIMED)
    assert (server.events, server.chats) == ([], [])
    assert "3 of 3 replies were reused" in run.output
    for column in ("reply", "score", "outcome", "output_tokens"):
        assert run.get_sample_values(column) == first_run.get_sample_values(column)
    for name in ("settings", "accelerator", "template_hash", "prompt_hash"):
        assert run.extras[name] == first_run.extras[name]
    assert [run.row[name] for name in ("digest", "server_version")] == ["d-tiny:1b", "0.99.0"]
    assert {run.row[name] for name in ("ttft_p50_ms", "tps_p50", "e2e_p50_ms", "vram_resident_mb")} == {""}


def test_timed_samples_are_requested_again_and_a_cached_reply_has_no_timing(project, server, first_run):
    run = project.run("--modeleval-latency-samples=2")
    assert server.prompts[1:] == ["Q: s1", "Q: s2"]
    assert run.get_sample_values("reused") == [False, False, True]
    assert [sample["e2e_ms"] is None for sample in run.samples] == [False, False, True]


def test_a_new_scorer_or_label_needs_no_request_and_a_new_sample_needs_one(project, server, first_run):
    rows = [{"id": name, "q": name, "label": label} for name, label in {"s1": "yes", "s2": "yes", "s3": "no"}.items()]
    project.write_task(TASK.replace("exact", "contains"), rows)
    assert (project.run(UNTIMED).get_sample_values("score"), server.events) == ([1, 1, 1], [])
    project.write_task(TASK, [{"id": "s0", "q": "s0", "label": "no"}, *rows])
    assert (project.run(UNTIMED).get_sample_values("score"), server.prompts) == ([1, 1, 0, 1], ["Q: s0"])


def test_every_change_that_can_affect_a_reply_is_a_cache_miss(project, server, first_run, monkeypatch):
    def assert_cache_miss(*arguments):
        server.requests.clear()
        assert project.run(UNTIMED, *arguments).get_sample_values("reused") == [False] * 3
        assert len(server.chats) == 4

    # Each run caches its replies, so every change is the only difference from an earlier run.
    server.installed["tiny:1b"] = {"digest": "other weights"}
    assert_cache_miss()
    server.template = "{{ .Other }}"
    assert_cache_miss()
    server.version = "1"
    assert_cache_miss()
    monkeypatch.setattr("os.cpu_count", lambda: 99)
    assert_cache_miss()
    for keys in ("num_ctx: 2048", "think: true", "options: {top_k: 3}", "options: {max_tokens: 9}"):
        project.write_candidates(f"- {{tag: 'tiny:1b', {keys}}}")
        assert_cache_miss()
    project.write("datasets/own/task.yaml", TASK + "\nsystem: Be brief.")
    assert_cache_miss()
    assert_cache_miss("-o", "modeleval_fresh=true")
    run_cli(["clear-cache"])
    assert_cache_miss()


def test_replies_from_the_cpu_are_not_reused_once_the_model_loads_on_a_gpu(project, server, first_run):
    server.ps["size_vram"] = server.ps["size"]
    run = project.run("--modeleval-latency-samples=1")
    assert (run.get_sample_values("reused"), len(server.chats)) == ([False] * 3, 4)


def test_timed_replies_that_differ_from_the_cached_ones_disable_reuse(project, server, first_run):
    server.script = {"": "something else"}
    assert project.run("--modeleval-latency-samples=2").get_sample_values("reply") == ["something else"] * 3


def test_each_repeat_is_a_separate_request_and_equal_samples_share_one(project, server):
    project.write_task(TASK, [{"id": name, "q": "same", "label": "ok"} for name in ("a", "b")])
    run = project.run("--modeleval-repeats=2", "--modeleval-fresh")
    assert [body["options"]["seed"] for body in server.chats[1:]] == [42, 43]
    assert run.get_sample_values("reused") == [False, True] * 2


def test_replies_of_a_backend_with_no_digest_are_not_reused(project, server):
    project.write_calibration("s1")
    entries = [
        f"- {{tag: 'tiny:1b', name: {name}, backend: {name}, endpoint: '{server.url}'}}"
        for name in ("llama.cpp", "openai-compat", "anthropic")
    ]
    project.write_candidates("\n".join(entries))
    for correct_samples in ((), ["s1"]):
        server.set_correct_samples(*correct_samples)
        assert project.run(UNTIMED).get_sample_values("score") == [len(correct_samples)] * 3


def test_a_failed_request_is_not_cached_and_the_replies_before_it_are(project, server):
    project.write_calibration("s1", "s2", "s3")
    server.script = {"s1": ScriptedResponse("truncated", reason="length"), "s2": REJECTION}
    assert project.run(UNTIMED).row["status"] == "error"
    server.set_correct_samples("s1", "s2", "s3")
    run = project.run(UNTIMED)
    assert run.get_sample_values("reused") == [True, False, False]
    assert run.get_sample_values("outcome") == ["out_of_tokens", "ok", "ok"]


def test_recording_reads_no_cache_and_the_gate_then_needs_no_model(project, server, first_run):
    project.record_baseline(UNTIMED)
    project.record_baseline(UNTIMED)
    assert server.prompts.count("Q: s3") == 2
    server.events.clear()
    assert "Gate passed" in project.run_gate(UNTIMED).summary
    assert server.events == []


def test_the_recheck_reads_no_cache_and_updates_it(project, server):
    project.write_calibration("s1", "s2")
    server.script = {"": lambda _: "no" if server.cached else "yes"}
    project.record_baseline()
    assert project.run_gate().extras["gate"]["asked_again"] == 2
    server.events.clear()
    assert (project.run_gate(UNTIMED).status, server.events) == (0, [])


def test_isolated_replies_are_not_compared_with_a_run_that_had_none(project, server):
    project.write_calibration("s1", "s2")
    server.script = {"": lambda _: "yes" if server.cached else "no"}
    run_directory = project.run().directory
    project.record_baseline()
    assert project.run(UNTIMED, f"--modeleval-baseline={run_directory}").status == 0


def test_with_a_run_as_baseline_a_cell_reuses_all_replies_or_none(project, server):
    project.write_calibration("s1", "s2", "s3")
    server.script = {"s3": lambda _: "yes" if "s2" in server.cached else "no", "": "yes"}
    arguments = UNTIMED, f"--modeleval-baseline={project.run().directory}"
    run_cli(["clear-cache"])
    assert project.run(*arguments, "--modeleval-samples=2").status == 0
    assert project.run(*arguments).status == 0
    assert project.run(*arguments).get_sample_values("reused") == [True] * 3


def test_a_resumed_cell_continues_at_the_failed_sample_and_keeps_its_timings(project, server, backend):
    project.write_calibration("s1", "s2", "s3", "s4", "s5")
    server.script = {"s2": REJECTION, "": "yes"}
    run = project.run("--modeleval-latency-samples=3", "--modeleval-fresh")
    first_timing = run.get_sample_values("e2e_ms")[0]
    server.script = {"s5": REJECTION, "": "yes"}
    run = resume_run(project, run)
    server.script = {"": "yes"}
    run = resume_run(project, run)
    assert [prompt[6:8] for prompt in server.prompts if "Text" in prompt] == ["s1", "s2", "s2", "s3", "s4", "s5", "s5"]
    assert (run.row["accuracy"], run.extras["n_timed"], run.get_sample_values("e2e_ms")[0]) == ("1.0", 3, first_timing)
    assert run.get_sample_values("reused") == [False, False, False, True, False]


def test_resuming_repeats_the_requests_that_a_larger_context_or_a_fixed_judge_may_change(project, server):
    project.write_candidates(f"- {{tag: 'tiny:1b', backend: openai-compat, endpoint: '{server.url}'}}")
    project.write_task(JUDGED_TASK, [{"q": "s1"}, {"q": "s2"}])
    server.script = {'"reply"': "Hard to say.", "s1": ScriptedResponse(status=400, error="maximum context length")}
    run = project.run(UNTIMED, "--modeleval-judge=tiny:1b")
    assert run.get_sample_values("score") == [0, None]
    server.script = {'"reply"': "pass"}
    assert resume_run(project, run).get_sample_values("score") == [1, 1]


def test_verdicts_and_embeddings_are_cached(project, server):
    project.write_task(JUDGED_TASK, [{"q": "s1"}])
    rows = [{"q": name, "label": "goal"} for name in ("s1", "s2")]
    project.write_task("prompt: 'Q: {q}'\nscorer: similarity", rows, "embedded")
    server.script = {'"reply"': "pass", "s1": "near", "s2": "far"}
    server.vectors = {"goal": [2, 0], "near": [4, 3], "far": [3, 4]}
    arguments = UNTIMED, "--modeleval-judge=small:3b", "--modeleval-embed-model=ollama:small:3b"
    assert project.run(*arguments).get_sample_values("score") == [0.8, 0.6, 1]
    assert [body["input"] for body in server.get_request_bodies("/api/embed")] == [["near", "goal", "far"]]

    server.requests.clear()
    assert project.run(*arguments).get_sample_values("score") == [0.8, 0.6, 1]
    assert server.chats + server.get_request_bodies("/api/embed") == []

    server.installed["small:3b"] = {"digest": "new"}
    server.vectors["near"] = [1, 0]
    server.script['"reply"'] = "fail"
    assert project.run(*arguments).get_sample_values("score") == [1, 0.6, 0]

    server.vectors["far"] = [1, 0]
    assert project.record_baseline(*arguments).get_sample_values("score") == [1, 1, 0]


def test_the_cache_stores_no_prompt_and_nothing_of_a_private_task(project, server):
    project.write_task("prompt: 'Q: {q}'\nscorer: similarity\nprivate: true", [{"q": "SECRET", "label": "goal"}])
    project.write_calibration("public question")
    server.script = {"SECRET": "SECRET answer", "": "public answer"}
    for _ in range(2):
        assert project.run(UNTIMED, "--modeleval-embed-model=ollama:small:3b").status == 0
    content = b"".join(path.read_bytes() for path in get_cache_path().parent.iterdir())
    assert [text in content for text in (b"public answer", b"public question", b"SECRET")] == [True, False, False]
    assert len(server.get_request_bodies("/api/embed")) == 2
    assert get_cache_path().stat().st_mode & 0o077 == 0


def test_a_corrupt_cache_is_deleted(project, first_run, capfd):
    get_cache_path().write_bytes(b"not a database" * 100)
    run = project.run(UNTIMED)
    assert (run.status, run.get_sample_values("reused")) == (0, [False] * 3)
    assert "the reply cache was corrupt and has been deleted" in capfd.readouterr().err
    project.run(UNTIMED)
    assert project.run(UNTIMED).get_sample_values("reused") == [True] * 3
