"""Scripted responses in the wire formats of OpenAI and Anthropic, for cases that FakeServer does not generate."""

import json

from fake_server import ScriptedResponse


def make_event_stream(*events):
    """Return a response that sends each of `events` as a server-sent event."""
    return ScriptedResponse(raw=[b"data: %s\n\n" % json.dumps(event).encode() for event in events])


def make_openai_chunk(finish_reason="stop", fields=None, **delta):
    """Return a response of one chunk with `delta`, `finish_reason` and the top-level `fields`."""
    return make_event_stream({"choices": [{"delta": delta, "finish_reason": finish_reason}], **(fields or {})})


def make_anthropic_message(blocks, stop_reason="end_turn", usage=None, **message_delta):
    """Return a complete message. `blocks` holds, for each content block, its start followed by its deltas."""
    events = []
    for index, (start, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
    final_event = {"type": "message_delta", "delta": {"stop_reason": stop_reason, **message_delta}, "usage": usage}
    return make_event_stream(*events, final_event, {"type": "message_stop"})
