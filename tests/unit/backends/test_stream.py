"""Any stream, in any protocol, results in a valid reply or in an error that names the cause."""

import contextlib
import json

import pytest
from backend_models import make_request, open_backend_model
from fake_server import FakeServer, ScriptedResponse
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_modeleval.backends.hosted.anthropic import AnthropicBackend
from pytest_modeleval.backends.hosted.openai import OpenAiCompatBackend
from pytest_modeleval.backends.llama_cpp.backend import LlamaCpp
from pytest_modeleval.backends.ollama.backend import Ollama
from pytest_modeleval.backends.stream import StreamAccumulator
from pytest_modeleval.core.errors import RunError

TOOL_CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{}"}}
OPENAI_FRAMES = [
    {"model": "tiny:1b", "choices": [{"delta": {"content": "yes", "reasoning": "hm", "tool_calls": [TOOL_CALL]}}]},
    {
        "choices": [{"finish_reason": "stop"}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 3, "completion_tokens_details": {"reasoning_tokens": 1}},
    },
]
LLAMA_TIMINGS = {"cache_n": 1, "prompt_n": 8, "predicted_n": 3, "predicted_ms": 9}
#: A complete reply in each protocol.
FRAMES = {
    Ollama: [
        {"message": {"content": "yes", "thinking": "hm", "tool_calls": [TOOL_CALL]}},
        {"done": True, "prompt_eval_count": 9, "eval_count": 3, "eval_duration": 10**8, "load_duration": 5},
    ],
    OpenAiCompatBackend: OPENAI_FRAMES,
    LlamaCpp: [OPENAI_FRAMES[0], OPENAI_FRAMES[1] | {"timings": LLAMA_TIMINGS}],
    AnthropicBackend: [
        {"type": "message_start", "message": {"model": "tiny:1b", "usage": {"input_tokens": 9}}},
        {"type": "content_block_delta", "delta": {"text": "yes"}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "id": "a", "name": "f"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 3}},
        {"type": "message_stop"},
    ],
}
ANY_JSON = st.sampled_from([None, True, -3, 0.5, float("nan"), float("inf"), 10**400, "", "7", "x", [], [1], {"a": 1}])


@pytest.fixture(scope="module", params=FRAMES)
def backend_class(request):
    return request.param


@pytest.fixture(scope="module")
def get_reply(backend_class):
    """A function that returns the reply that `backend_class` builds from a scripted response."""
    server, request = FakeServer(), make_request()
    with open_backend_model(backend_class, server.url) as model:

        def get_reply(response):
            server.script = {"": response}
            return model.generate_reply(request)

        yield get_reply
    server.stop()


def make_raw_response(*chunks):
    return ScriptedResponse(raw=[chunk for chunk in chunks if chunk] or [b"\n"])


def encode_frames(frames):
    return b"".join(b"data: %s\r\n\r\n" % json.dumps(frame).encode() for frame in frames)


def mutate_value(draw, value):
    """Return `value` with one element, at any depth, replaced by any JSON value."""
    if not isinstance(value, dict | list) or not draw(st.integers(0, 4)):
        return draw(ANY_JSON)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value = value.copy()
    value[key] = mutate_value(draw, value[key])
    return value


@given(data=st.data())
def test_a_frame_of_any_shape_gives_a_valid_reply_or_a_run_error(backend_class, get_reply, data):
    frames = FRAMES[backend_class].copy()
    index = data.draw(st.integers(0, len(frames) - 1))
    frames[index] = mutate_value(data.draw, frames[index])
    with contextlib.suppress(RunError):
        reply = get_reply(make_raw_response(encode_frames(frames)))
        token_counts = reply.prompt_tokens, reply.output_tokens
        assert all(count is None or type(count) is int for count in token_counts)
        assert all(0 <= value < float("inf") for value in (reply.tps, *token_counts) if value)
        assert all(isinstance(call.name, str) and isinstance(call.id, str) for call in reply.tool_calls)


@settings(max_examples=25)
@given(data=st.data())
def test_a_split_stream_gives_the_same_reply_and_a_truncated_one_an_error(backend_class, get_reply, data):
    content = encode_frames(FRAMES[backend_class])
    offset = data.draw(st.integers(0, len(content.rstrip()) - 1))
    reply = get_reply(make_raw_response(content)).clear_timings()
    assert (reply.text, reply.outcome, reply.output_tokens) == ("yes", "ok", 3)
    assert get_reply(make_raw_response(content[:offset], content[offset:])).clear_timings() == reply
    with pytest.raises(RunError):
        get_reply(make_raw_response(content[:offset]))


def test_text_split_inside_a_character_is_decoded_correctly(backend_class, get_reply):
    streams = {
        Ollama: '{"message": {"content": "Привет ✅"}}\n{"done": true}\n',
        AnthropicBackend: 'data: {"delta": {"text": "Привет ✅"}}\r\n\r\n: ping\n\ndata:{"type": "message_stop"}\n\n',
    }
    openai_stream = 'data: {"choices": [{"delta": {"content": "Привет ✅"}, "finish_reason": "stop"}]}\n\n'
    content = streams.get(backend_class, openai_stream).encode()
    assert get_reply(make_raw_response(*(bytes([byte]) for byte in content))).text == "Привет ✅"


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (ScriptedResponse("ye", error={"message": "out of credit"}), "out of credit"),
        (make_raw_response(json.dumps({"error": "out of credit"}, indent=2).encode()), "out of credit"),
        (make_raw_response(b'{"object": "error", "message": "out of credit"}'), "out of credit"),
        (make_raw_response(b"<html>Sign in</html>"), "did not respond with JSON"),
        (ScriptedResponse("yes", reason=None), "without its end marker"),
    ],
    ids=["in-stream", "indented", "vllm", "html", "truncated"],
)
def test_an_error_under_status_200_is_a_run_error(get_reply, response, expected_message):
    with pytest.raises(RunError, match=expected_message):
        get_reply(response)


@pytest.mark.parametrize(("cached_tokens", "is_timed"), [(0, True), (25, True), (26, False), (29, False)])
def test_a_prompt_restored_from_a_checkpoint_is_not_timed(cached_tokens, is_timed):
    accumulator = StreamAccumulator()
    accumulator.add_chunk("yes", None)
    accumulator.mark_end()
    reply = accumulator.build_reply(
        is_truncated=False, prompt_tokens=30, cached_tokens=cached_tokens, output_tokens=1, decode_seconds=0
    )
    assert (reply.ttft_ms is not None) == is_timed
