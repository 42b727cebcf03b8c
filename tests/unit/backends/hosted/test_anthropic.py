"""The `anthropic` backend: thinking, structured outputs and stop reasons."""

from backend_models import CLOSED_SCHEMA, SCHEMA, TOOLS, make_request
from protocol_frames import make_anthropic_message

from pytest_modeleval.backends.hosted.anthropic import AnthropicBackend

ALWAYS_THINKS_ERROR = (
    '"thinking.type.{}" is not supported for this model. Use "thinking.type.adaptive" and to minimize thinking, '
    'set "output_config.effort" to "low".'
)
BETWEEN_TOOLS_ERROR = (
    'To turn thinking off on this model, send "thinking": {"type": "between_tools"} instead of {"type": "disabled"}.'
)
OPEN_OBJECT_ERROR = (
    "output_config.format.schema: For 'object' type, 'additionalProperties' must be explicitly set to false"
)


def test_disabled_thinking_falls_back_to_between_tools(server, load_model):
    server.get_rejection_message = lambda body: body["thinking"]["type"] == "disabled" and BETWEEN_TOOLS_ERROR
    load_model(AnthropicBackend).generate_reply(make_request())
    assert server.chats[-1]["thinking"] == {"type": "between_tools"}


def test_disabled_thinking_falls_back_to_low_effort(server, load_model):
    server.get_rejection_message = lambda body: (
        "thinking" in body and ALWAYS_THINKS_ERROR.format(body["thinking"]["type"])
    )
    model = load_model(AnthropicBackend)
    model.generate_reply(make_request(schema=SCHEMA))
    assert server.chats[-1]["output_config"] == {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}
    assert model.get_deviations(make_request()).extra_settings == {"reasoning_effort": "low"}


def test_a_think_level_and_a_converted_schema_are_sent_together(server, load_model):
    server.get_rejection_message = lambda body: (
        body["output_config"]["format"]["schema"] == SCHEMA and OPEN_OBJECT_ERROR
    )
    model = load_model(AnthropicBackend)
    request = make_request(schema=SCHEMA, think="xhigh", max_tokens=2112)
    model.generate_reply(request)
    body = server.chats[-1]
    assert (body["thinking"], body["output_config"]["effort"]) == ({"type": "adaptive"}, "xhigh")
    properties = {"n": {"type": "integer", "description": '{"minimum": 1}'}}
    assert body["output_config"]["format"]["schema"] == CLOSED_SCHEMA | {"properties": properties}
    assert model.get_deviations(request).extra_settings == {"json_form": "converted schema"}


def test_think_and_explicit_parameters_come_from_the_request(server, load_model):
    model = load_model(AnthropicBackend, think=True, options={"top_k": 5})
    model.generate_reply(make_request(options={"top_p": 0.5}))
    body = server.chats[-1]
    assert (body["thinking"], body["top_p"], "top_k" in body) == ({"type": "disabled"}, 0.5, False)


def test_thinking_blocks_are_returned_unmodified_in_a_tool_turn(server, load_model):
    thinking = [
        {"type": "thinking", "thinking": "", "signature": ""},
        *({"type": "thinking_delta", "thinking": text} for text in ("h", "m ")),
        {"type": "signature_delta", "signature": "abc"},
    ]
    redacted = {"type": "redacted_thinking", "data": "xyz"}
    first, second = ({"type": "tool_use", "id": call_id, "name": "weather", "input": {}} for call_id in "ab")
    server.script = {"question": make_anthropic_message([thinking, [first], [redacted], [second]], "tool_use")}
    model = load_model(AnthropicBackend)
    messages = [{"role": "user", "content": "question"}]
    reply = model.generate_reply(make_request(messages, tools=TOOLS, think=True, max_tokens=2112))
    messages += [reply.message, {"role": "tool", "tool_call_id": "a", "content": "rain"}]
    model.generate_reply(make_request(messages, tools=TOOLS, think=True, max_tokens=2112))
    expected = [{"type": "thinking", "thinking": "hm ", "signature": "abc"}, first, redacted, second]
    assert server.chats[-1]["messages"][1] == {"role": "assistant", "content": expected}


def test_stop_reasons_make_a_reply_unusable(server, load_model):
    text = [[{"type": "text", "text": "yes"}]]
    server.script = {
        "s1": make_anthropic_message(text, "refusal", stop_details={"category": "cyber", "explanation": "Blocked."}),
        "s2": make_anthropic_message([], "refusal"),
        "s3": make_anthropic_message(text, "schema_enforcement_failed"),
    }
    model = load_model(AnthropicBackend)
    replies = [model.generate_reply(make_request(prompt)) for prompt in server.script]
    expected = [("unparsable", "cyber: Blocked."), ("empty", "refusal"), ("unparsable", None)]
    assert [(reply.outcome, reply.refusal) for reply in replies] == expected
