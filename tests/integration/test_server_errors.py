"""How a failed load or request on a local backend is retried and recorded."""

import itertools

import pytest
from fake_server import ScriptedResponse
from server_patches import remove_retry_delays

#: By model tag: the response to sample s2, the expected error, and the expected number of attempts.
SERVER_ERRORS = {
    "no-end-marker": (ScriptedResponse("yes", reason=None), "without its end marker", 3),
    "closed-connection": (ScriptedResponse("yes", closes_connection=True), "the connection was closed", 3),
    "stream-error": (ScriptedResponse("yes", error="out of memory"), "out of memory", 3),
    "bad-request": (ScriptedResponse(status=400, error="bad request"), "answered 400: bad request", 1),
    "read-timeout": (ScriptedResponse(first_token_delay_seconds=60), "sent nothing for 0.5 s", 1),
    "deadline": (
        ScriptedResponse(list("abcdefghijklmnopqrstuvwxyz"), piece_delay_seconds=0.1),
        "did not finish its response within 0.82 s",
        1,
    ),
}
#: By sample: the response, and the expected outcome.
MODEL_FAILURES = {
    "s1": (ScriptedResponse(["yes", *[" a", "a"] * 16], reason=None), "looped"),
    "s2": (ScriptedResponse("yes", error="prediction aborted, token repeat limit reached"), "looped"),
    "s3": (ScriptedResponse(status=500, error="Failed to parse input at pos 3"), "unparsable"),
}


@pytest.fixture(autouse=True)
def _write_samples(project, monkeypatch):
    remove_retry_delays(monkeypatch)
    project.write_calibration("s1", "s2")


def test_a_model_that_fails_to_load_is_not_retried_for_later_cells_and_other_models_run(project, server):
    project.write_candidates("- tag: small:3b\n- tag: tiny:1b")
    project.write_calibration("s1", language="de")
    server.unloadable.add("small:3b")
    run = project.run()
    run.outcome.assert_outcomes(errors=2, passed=2)
    assert "requires more system memory" in run.rows[1]["error"]
    assert sum(body["model"] == "small:3b" for body in server.get_request_bodies("/api/chat")) == 3  # two retries
    project.run("-x").outcome.assert_outcomes(errors=1)


def test_a_server_error_gives_no_accuracy_and_keeps_the_finished_samples(project, server, backend):
    entries = [f"- {{tag: {tag}, backend: {backend}, endpoint: '{server.url}'}}\n" for tag in SERVER_ERRORS]
    project.write_candidates("".join(entries))
    server.installed = {tag: {} for tag in SERVER_ERRORS}
    server.listed = [{"id": tag} for tag in SERVER_ERRORS]
    server.script = {"s1": "yes", "s2": lambda body: SERVER_ERRORS[body["model"]][0]}
    run = project.run("--modeleval-timeout=0.5")
    run.outcome.assert_outcomes(errors=len(SERVER_ERRORS))
    rows = {row["model_tag"]: row for row in run.rows}
    for tag, (_, expected_error, expected_attempt_count) in SERVER_ERRORS.items():
        assert expected_error in rows[tag]["error"]
        assert [rows[tag][name] for name in ("status", "accuracy", "n_samples", "e2e_p50_ms")] == ["error", "", "", ""]
        assert [(sample["id"], sample["score"]) for sample in run.samples if sample["model_tag"] == tag] == [("s1", 1)]
        prompts = [body["messages"][-1]["content"] for body in server.chats if body["model"] == tag]
        assert sum("s2" in prompt for prompt in prompts) == expected_attempt_count, tag


def test_a_retried_request_is_scored_but_not_timed(project, server, backend):
    responses = itertools.chain([ScriptedResponse(status=503, error="busy")], itertools.repeat("yes"))
    server.script = {"s1": lambda _: next(responses), "s2": "yes"}
    run = project.run()
    assert run.row["accuracy"] == "1.0"
    assert [e2e_ms is not None for e2e_ms in run.get_sample_values("e2e_ms")] == [False, True]


def test_an_abort_that_the_model_caused_scores_0_and_is_not_retried(project, server):
    project.write_calibration(*MODEL_FAILURES, "s4")
    server.script = {sample: response for sample, (response, _) in MODEL_FAILURES.items()} | {"s4": "yes"}
    run = project.run()
    assert run.get_sample_values("outcome") == [*(outcome for _, outcome in MODEL_FAILURES.values()), "ok"]
    assert (run.row["accuracy"], len(server.chats)) == ("0.25", 5)  # one request per sample, and the warm-up
