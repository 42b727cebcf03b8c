"""Untimed requests are sent concurrently where the policy allows it, and timed ones never are."""

import pytest
from fake_server import ScriptedResponse
from forced_concurrency import RequestBarrier, force_concurrency

TEXTS = [f"s{number:02}" for number in range(14)]
THREE_TIMED = "--modeleval-latency-samples=3"
REJECTION = ScriptedResponse(status=400, error="rejected")


@pytest.fixture(autouse=True)
def _use_slow_gpu_model(project, server, monkeypatch):
    force_concurrency(monkeypatch)
    server.ps["size_vram"] = server.ps["size"]
    project.write_calibration(*TEXTS)
    server.script = {"warm-up": "ok", "s05": "no", "": "yes"}


def add_barrier(server, request_count):
    """Block the first `request_count` untimed requests until all of them are in flight."""
    barrier = RequestBarrier(request_count, lambda body: "no" if "s05" in body["messages"][-1]["content"] else "yes")
    server.script = {f"Text: {text}\n": barrier for text in TEXTS[3:]} | server.script
    return barrier


def assert_sequential(run, server):
    assert not any(run.get_sample_values("out_of_turn"))
    assert max(open_count for _, open_count in server.concurrency_log) == 1


def test_every_cell_is_timed_before_any_concurrent_request_and_replies_match_their_samples(project, server, capfd):
    project.write_calibration(*(f"{text}de" for text in TEXTS), language="de")
    barrier = add_barrier(server, 8)
    run = project.run(THREE_TIMED)
    assert run.get_sample_values("score") == [float(text != "s05") for text in TEXTS] * 2
    timed_prompts = [sample["input"] for sample in run.samples if sample["e2e_ms"]]
    first_requests = [entry for entry in server.concurrency_log[:8] if "warm-up" not in entry[0]]
    assert first_requests == [(prompt, 1) for prompt in timed_prompts]
    assert run.get_sample_values("out_of_turn") == ([False] * 3 + [True] * 11) * 2
    assert (len(server.chats), server.events) == (30, [("load", "tiny:1b"), ("unload", "tiny:1b")])
    assert barrier.was_passed
    assert "up to 8 concurrent requests" in capfd.readouterr().err


def test_the_slots_option_limits_the_concurrency(project, server, capfd):
    assert_sequential(project.run(THREE_TIMED, "--modeleval-slots=1"), server)
    barrier = add_barrier(server, 2)
    project.run(THREE_TIMED, "--modeleval-slots=2", "--modeleval-fresh")
    assert (barrier.was_passed, barrier.max_in_flight_count) == (True, 2)
    assert "up to 2 concurrent requests" in capfd.readouterr().err


def test_a_server_with_no_digest_needs_the_slots_option_and_keeps_its_own_limit(project, server, capfd):
    project.write_candidates(f"- {{tag: 'tiny:1b', backend: llama.cpp, endpoint: '{server.url}'}}")
    server.slots = 3
    assert_sequential(project.run(THREE_TIMED), server)
    barrier = add_barrier(server, 3)
    project.run(THREE_TIMED, "--modeleval-slots=6")
    assert (barrier.was_passed, barrier.max_in_flight_count) == (True, 3)
    assert "up to 3 concurrent requests" in capfd.readouterr().err


def test_a_model_that_the_user_had_loaded_gets_sequential_requests(project, server):
    server.loaded.add("tiny:1b")
    assert_sequential(project.run(THREE_TIMED), server)


def test_a_failed_concurrent_request_is_retried_sequentially(project, server):
    server.script = {"s09": lambda _: REJECTION if len(server.events) == 1 else "yes", **server.script}
    run = project.run(THREE_TIMED)
    assert (run.row["n_samples"], run.extras["correct"]) == ("14", 13)
    assert not run.samples[9]["out_of_turn"]


def test_a_sample_that_also_fails_sequentially_fails_the_cell_and_keeps_the_finished_attempts(project, server):
    server.script = {"s09": REJECTION, **server.script}
    run = project.run(THREE_TIMED)
    assert run.row["status"] == "error"
    assert run.row["error"].startswith("sample s09")
    assert set(TEXTS[:9]) <= set(run.get_sample_values("id"))


def test_a_failure_while_a_later_cell_is_timed_fails_only_that_cell(project, server):
    project.write_calibration("invalid", language="de")
    server.script = {"invalid": REJECTION, **server.script}
    run = project.run(THREE_TIMED)
    assert [(row["language"], row["status"]) for row in run.rows] == [("en", "ok"), ("de", "error")]


@pytest.mark.parametrize(
    ("candidate_keys", "skip_hook"),
    [
        ("", "def pytest_itemcollected(item): item.add_marker(pytest.mark.skipif('[de]' in item.name, reason=''))"),
        (", cloud: true", "def pytest_runtest_setup(item): '[de]' in item.name and pytest.skip()"),
    ],
    ids=["marker", "cloud"],
)
def test_a_skipped_cell_is_not_timed_in_advance(project, server, candidate_keys, skip_hook):
    project.write_candidates(f"- {{tag: 'tiny:1b'{candidate_keys}}}")
    project.write_calibration("skipped", language="de")
    project.write("conftest.py", f"import pytest\n{skip_hook}")
    barrier = add_barrier(server, 2)
    project.run(THREE_TIMED, "--modeleval-model=tiny:1b").outcome.assert_outcomes(passed=1, skipped=1)
    assert barrier.was_passed
    assert "skipped" not in str(server.prompts)


def test_without_timings_every_cell_has_the_resident_memory_of_one_slot(project):
    project.write_calibration("later", language="de")
    run = project.run("--modeleval-latency-samples=0")
    assert all(run.get_sample_values("out_of_turn")[2:])
    assert [row["vram_resident_mb"] for row in run.rows] == ["500", "500"]


def test_a_reply_that_concurrency_changed_is_not_drift(project, server):
    assert_sequential(project.record_baseline(THREE_TIMED), server)
    server.events.clear()
    server.script = {"s12": lambda _: "no" if len(server.events) == 1 else "yes", **server.script}
    run = project.run_gate(THREE_TIMED, "--modeleval-fresh")
    assert (run.status, run.extras["gate"]["asked_again"], run.extras["n_out_of_turn"]) == (0, 1, 10)
    assert [event for event, _ in server.events] == ["load", "unload"] * 2  # the reload clears every slot


def test_a_gated_run_is_sequential_if_the_recheck_cannot_reproduce_the_baseline(project, server):
    baseline_directory = project.run(THREE_TIMED, "--modeleval-slots=1").directory
    run = project.run(THREE_TIMED, "--modeleval-fresh", f"--modeleval-baseline={baseline_directory}")
    assert run.status == 0
    assert_sequential(run, server)

    project.write_candidates(f"- {{tag: 'tiny:1b', backend: openai-compat, endpoint: '{server.url}'}}")
    server.installed.clear()
    project.record_baseline(THREE_TIMED)
    run = project.run_gate(THREE_TIMED, "--modeleval-slots=4")
    assert run.status == 0
    assert_sequential(run, server)


def test_a_concurrent_run_as_baseline_allows_for_chance_unless_the_model_changed(project, server):
    arguments = THREE_TIMED, "--modeleval-fresh", f"--modeleval-baseline={project.run(THREE_TIMED).directory}"
    server.script = {"s12": "no", **server.script}
    assert project.run(*arguments).extras["gate"]["verdict"] == "cannot tell"
    server.installed["tiny:1b"] = {"digest": "new"}
    assert project.run(*arguments).extras["gate"]["verdict"] == "drift"


def test_samples_with_a_shared_prefix_are_sent_together_and_stored_in_dataset_order(project, server):
    rows = [{"id": f"{number}", "text": "ab"[number % 2] * 200, "q": number, "label": "ok"} for number in range(6)]
    project.write_task("prompt: '{text} {q}'\nscorer: exact", rows)
    run = project.run("--modeleval-tasks=own", "--modeleval-latency-samples=0", "--modeleval-slots=1")
    assert [prompt[-1] for prompt in server.prompts[1:]] == list("024135")
    assert run.get_sample_values("id") == list("012345")
    assert run.extras["n_out_of_turn"] == 0
