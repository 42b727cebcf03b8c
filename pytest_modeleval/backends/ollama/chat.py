"""Build requests for Ollama's /api/chat, and read its streamed replies."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pytest_modeleval.backends.http.client import HttpClient
from pytest_modeleval.backends.http.errors import ServerError, translate_protocol_errors
from pytest_modeleval.backends.stream import StreamAccumulator
from pytest_modeleval.core.chat import Message, Reply, Request
from pytest_modeleval.core.errors import RunError

# Ollama ends the stream with no error once it has sent this many equal tokens in a row.
_MAX_REPEATED_TOKENS = 30


def build_load_body(tag: str, num_ctx: int) -> dict[str, Any]:
    """Return the body that only loads `tag`. A later request with another `num_ctx` would reload it."""
    options = {"num_ctx": num_ctx}
    return {"model": tag, "messages": [], "stream": False, "truncate": False, "shift": False, "options": options}


def build_chat_body(tag: str, num_ctx: int, request: Request) -> dict[str, Any]:
    """Return the body that sends `request` to `tag`, which was loaded with `num_ctx`."""
    body = build_load_body(tag, num_ctx)
    body |= {"messages": list(_convert_messages(request.messages)), "stream": True, "think": request.think}
    body["options"] |= {**request.sampling, "num_predict": request.max_tokens}
    if request.json_mode:
        body["format"] = request.schema or "json"
    if request.tools:
        if request.tool_choice != "auto":
            raise RunError("Ollama cannot be made to call a tool; leave tool_choice at auto")
        body["tools"] = request.tools
    return body


def _convert_messages(messages: Iterable[Message]) -> Iterator[Message]:
    """Convert from OpenAI's format. Ollama takes arguments as an object, and identifies a result by the tool's name."""
    tool_names: dict[object, str] = {}  # by call id
    for message in messages:
        converted = dict(message)
        if calls := message.get("tool_calls"):
            converted["tool_calls"] = list(map(_convert_tool_call, calls))
            tool_names |= {call["id"]: call["function"]["name"] for call in calls if "id" in call}
        if tool_name := tool_names.get(message.get("tool_call_id")):
            converted["tool_name"] = tool_name
        yield converted


def _convert_tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = json.loads(call["function"]["arguments"])
    return {**call, "function": {**call["function"], "arguments": arguments}}


def evict_cached_prompt(http: HttpClient, chat_body: Mapping[str, Any]) -> None:
    """Replace one slot's cached prompt with one that no chat starts with, loading the model if necessary.

    `chat_body` is the body of the next request. Its options are reused, because others would reload the model.
    """
    body = {key: value for key, value in chat_body.items() if key not in ("messages", "format", "tools")}
    options = chat_body["options"] | {"num_predict": 1}
    http.request_json("/api/generate", body | {"prompt": "§", "raw": True, "stream": False, "options": options})


@translate_protocol_errors()
def stream_chat(
    http: HttpClient,
    body: Mapping[str, Any],
    request: Request,
    detect_reload: Callable[[float], bool],
    check_cached_count: Callable[[int], None] | None = None,
) -> Reply:
    """Send `body`, which was built from `request`. The reply has no timings after a reload or a prompt cache hit.

    `detect_reload` receives the seconds that the request waited for the model, and returns whether it was reloaded.
    `check_cached_count` receives the number of cached prompt tokens, which Ollama reports from 0.33.3.
    """
    final_frame: dict[str, Any] = {}
    accumulator = StreamAccumulator(http, stops_loops=request.stops_loops)
    try:
        with contextlib.closing(http.stream_json("/api/chat", body, request.max_tokens)) as frames:
            for frame in frames:
                message = frame.get("message") or {}
                accumulator.add_chunk(message.get("content"), message.get("thinking"))
                accumulator.add_tool_calls(message)
                if frame.get("done"):
                    accumulator.mark_end()
                    final_frame = frame
                elif accumulator.is_looping:
                    return accumulator.build_looped_reply()
    except ServerError as error:
        return accumulator.build_failure_reply(error, request)
    if not accumulator.has_ended:
        last_tokens = ["".join(chunk).strip() for chunk in accumulator.chunks[-_MAX_REPEATED_TOKENS:]]
        if len(last_tokens) == _MAX_REPEATED_TOKENS and len(set(last_tokens)) == 1:
            return accumulator.build_partial_reply("looped")
    cached_count = final_frame.get("prompt_eval_cached_count") or 0
    reply = accumulator.build_reply(
        is_truncated=final_frame.get("done_reason") == "length",
        prompt_tokens=final_frame.get("prompt_eval_count"),
        output_tokens=final_frame.get("eval_count"),
        decode_seconds=final_frame.get("eval_duration", 0) / 1e9,
        cached_tokens=cached_count,
    )
    if check_cached_count:
        check_cached_count(cached_count)
    was_reloaded = detect_reload(final_frame.get("load_duration", 0) / 1e9)
    return reply.clear_timings() if was_reloaded else reply
