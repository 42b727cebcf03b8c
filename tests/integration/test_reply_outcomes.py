"""A failure of the model scores 0 and is not retried. A failure of the server makes the cell an error."""

from backend_candidates import HOSTED_BACKENDS, HTTP_BACKENDS, get_sample_values, write_backend_candidates
from fake_server import ScriptedResponse
from protocol_frames import make_openai_chunk
from retry_delays import record_retry_delays


def test_truncation_a_long_prompt_and_invalid_tool_calls_are_model_failures(project, server):
    def reject_long_prompt(body):
        is_anthropic = "system" in body
        message = "prompt is too long: 9 > 8" if is_anthropic else "This model's maximum context length is 8 tokens"
        return ScriptedResponse(status=400, error={"message": message})

    write_backend_candidates(project, server, HOSTED_BACKENDS)
    server.script = {
        "s1": ScriptedResponse("yes", reason="length"),
        "s2": reject_long_prompt,
        "s3": ScriptedResponse("", calls=[("f", '{"a": ')]),
        "s4": ScriptedResponse("", calls=[("f", "{}")]),  # the request has no tools
    }
    project.write_calibration(*server.script)
    run = project.run()
    for name in HOSTED_BACKENDS:
        assert get_sample_values(run, name, "outcome") == ["out_of_tokens", "too_long", "unparsable", "empty"]


def test_a_too_long_prompt_scores_0_and_is_not_retried(project, server):
    project.write_calibration("s1", "s2")
    message = "the prompt is longer than the context length currently available to the model; shorten the prompt"
    server.script = {"s1": ScriptedResponse(status=400, error=message), "s2": "yes"}
    run = project.run()
    assert (run.get_sample_values("outcome"), run.row["accuracy"], len(server.chats)) == (["too_long", "ok"], "0.5", 3)


def test_refusals_and_truncation_score_0_and_show_the_reason(project, server):
    write_backend_candidates(project, server, ["openai-compat"])
    server.script = {
        "s1": make_openai_chunk(refusal="I cannot help with that."),
        "s2": make_openai_chunk("content_filter", content="yes"),
        "s3": ScriptedResponse(status=400, error={"message": "The response was filtered", "code": "content_filter"}),
        "s4": make_openai_chunk("model_length", content="yes"),
    }
    project.write_calibration(*server.script)
    run = project.run()
    assert run.row["accuracy"] == "0.0"
    assert run.get_sample_values("outcome") == ["empty", "unparsable", "empty", "out_of_tokens"]
    reasons = [details.get("refusal") for details in run.get_sample_values("details")]
    assert reasons == ["I cannot help with that.", "content_filter", "content_filter", None]
    assert "3 of 4 replies were refusals" in run.output


def test_an_error_inside_a_stream_leaves_the_cell_without_an_accuracy(project, server, monkeypatch):
    record_retry_delays(monkeypatch)
    write_backend_candidates(project, server, HTTP_BACKENDS)
    project.write_calibration("s1", "s2")
    server.script = {"s1": "Привет ✅", "s2": ScriptedResponse("ye", error={"message": "out of credit"})}
    run = project.run()
    assert [(row["status"], row["accuracy"]) for row in run.rows] == [("error", "")] * 4
    assert all("out of credit" in row["error"] for row in run.rows)
    assert run.get_sample_values("reply") == ["Привет ✅"] * 4
