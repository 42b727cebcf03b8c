"""A model that reasons although `think` is off gets a token budget for that reasoning."""

from functools import partial

from backend_candidates import HTTP_BACKENDS, get_extras, write_backend_candidates, write_candidate_entries
from fake_server import ScriptedResponse
from protocol_frames import make_anthropic_message, make_openai_chunk

OPENAI_TRUNCATION_ERROR = "Could not finish the message because max_tokens or model output limit was reached."
#: By tag, the backend and its response when hidden reasoning has used all of `max_tokens`.
HIDDEN_REASONING_CASES = {
    "counted": (
        "openai-compat",
        make_openai_chunk("length", {"usage": {"completion_tokens_details": {"reasoning_tokens": 64}}}),
    ),
    "in-total": ("openai-compat", make_openai_chunk("length", {"usage": {"prompt_tokens": 9, "total_tokens": 73}})),
    "error": ("openai-compat", ScriptedResponse(status=400, error=OPENAI_TRUNCATION_ERROR)),
    "thinking-tokens": (
        "anthropic",
        make_anthropic_message([], "max_tokens", {"output_tokens_details": {"thinking_tokens": 64}}),
    ),
    "redacted": ("anthropic", make_anthropic_message([[{"type": "redacted_thinking", "data": "abc"}]], "max_tokens")),
}
CHAT_TEST = """
def test_chat(model):
    reply = model.chat("a", max_tokens=64)
    assert (reply.text, reply.outcome) == ("yes", "ok")
"""
REASONING_FUNCTION = """
def generate_text(prompt, max_tokens):
    return "<think>hm</think>yes" if max_tokens > 64 else "<think>hm"

def pytest_modeleval_backends():
    return {"own": generate_text}
"""
TRUNCATION_TEST = """
def test_chat(model):
    assert [model.chat(text, max_tokens=64).outcome for text in "ab"] == ["out_of_tokens"] * 2
"""


def get_max_tokens(body):
    return body.get("max_tokens") or body["options"]["num_predict"]


def generate_reasoning_response(body, text="yes", token_count=600):
    """Respond as a model that generates `token_count` tokens, nearly all of them reasoning."""
    if get_max_tokens(body) < token_count:
        return ScriptedResponse("", thinking="hm", reason="length", tokens=get_max_tokens(body))
    return ScriptedResponse(text, thinking="hm", tokens=token_count)


def test_a_model_that_always_reasons_is_scored_and_timed_on_every_backend(project, server):
    write_backend_candidates(project, server, HTTP_BACKENDS)
    project.write_calibration("s1", "s2")
    server.script = {"": generate_reasoning_response}
    run = project.run()
    assert [row["accuracy"] for row in run.rows] == ["1.0"] * 4
    for name in HTTP_BACKENDS:
        extras = get_extras(run, name)
        assert (extras["n_timed"], extras["reasoning_max_tokens"]) == (2, 2112)
    assert list(map(get_max_tokens, server.chats)) == [4, 2112, 2112] * 4


def test_reasoning_first_seen_in_a_sample_is_resent_untimed_and_cached(project, server):
    project.write_calibration("s1", "s2", "s3", "s4")
    server.script = {
        "s1": "yes",
        "s2": generate_reasoning_response,
        "s3": generate_reasoning_response,
        "s4": lambda body: ScriptedResponse(
            "yes", tokens=100, reason="stop" if get_max_tokens(body) > 64 else "length"
        ),
    }
    run = project.run()
    assert list(map(get_max_tokens, server.chats)) == [4, 64, 64, 2112, 2112, 2112]
    # s4 has no reasoning, so its limit is 64.
    assert run.get_sample_values("outcome") == ["ok", "ok", "ok", "out_of_tokens"]
    assert [e2e_ms is not None for e2e_ms in run.get_sample_values("e2e_ms")] == [True, False, True, True]
    server.requests.clear()
    cached_run = project.run("--modeleval-latency-samples=0")
    assert (server.chats, cached_run.row["accuracy"], cached_run.extras["reasoning_max_tokens"]) == ([], "0.75", 2112)
    assert cached_run.extras["settings"]["max_tokens"] == 64


def test_a_judge_that_always_reasons_returns_its_verdict(project, server):
    project.write_task("prompt: '{q}'\nscorer: {name: judge, rubric: It is polite.}", [{"q": "s1", "label": "a"}])
    verdicts = server.judge_controls | {"Hello.": "pass"}
    server.judge_controls = {
        reply: partial(generate_reasoning_response, text=verdict) for reply, verdict in verdicts.items()
    }
    server.script = {"": "Hello."}
    run = project.run("--modeleval-judge=small:3b")
    assert (run.row["error"], run.row["accuracy"]) == ("", "1.0")


def test_hidden_reasoning_and_reasoning_in_a_function_backend_get_the_budget(project, server):
    entries = [
        {"tag": tag, "backend": backend, "endpoint": server.url} for tag, (backend, _) in HIDDEN_REASONING_CASES.items()
    ]
    write_candidate_entries(project, [*entries, {"tag": "function", "backend": "own"}])
    project.write("conftest.py", REASONING_FUNCTION)
    project.write("bench/test_models.py", CHAT_TEST)
    server.listed = []
    server.script = {"": lambda body: HIDDEN_REASONING_CASES[body["model"]][1] if body["max_tokens"] == 64 else "yes"}
    project.run().outcome.assert_outcomes(passed=6)
    for tag in HIDDEN_REASONING_CASES:
        assert [body["max_tokens"] for body in server.chats if body["model"] == tag] == [64, 2112]


def test_a_truncated_reply_without_reasoning_is_not_resent(project, server):
    write_backend_candidates(project, server, ["openai-compat"])
    project.write("bench/test_models.py", TRUNCATION_TEST)
    server.script = {"": ScriptedResponse("yes", reason="length", tokens=64)}
    project.run().outcome.assert_outcomes(passed=1)
    assert list(map(get_max_tokens, server.chats)) == [64, 64]


def test_reasoning_that_is_only_counted_causes_a_warning_and_has_no_token_rate(project, server):
    write_backend_candidates(project, server, ["openai-compat"])
    project.write_calibration("s1", "s2")
    usage = {"completion_tokens": 50, "completion_tokens_details": {"reasoning_tokens": 48}}
    server.script = {"s1": make_openai_chunk(fields={"usage": usage}, content="yes"), "": "yes"}
    run = project.run()
    assert (run.row["accuracy"], run.samples[0]["tps"]) == ("1.0", None)
    assert "reasoned although" in run.output
