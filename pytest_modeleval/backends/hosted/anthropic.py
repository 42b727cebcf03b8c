"""The `anthropic` backend: the Messages API, which Ollama and llama-server implement too."""

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, override

from pytest_modeleval.backends.hosted.base import HostedBackend, HostedModel, get_json_parameter_name
from pytest_modeleval.backends.hosted.parameter_fallback import Encoding, ParameterEncodings, ValueFallback
from pytest_modeleval.backends.hosted.structured_outputs import convert_to_anthropic_schema
from pytest_modeleval.backends.http.errors import ServerError, translate_protocol_errors
from pytest_modeleval.backends.stream import StreamAccumulator
from pytest_modeleval.core.chat import MAX_REFUSAL_LENGTH, THINKING_TOKENS, Message, Reply, Request

_VENDOR_ORIGIN = "https://api.anthropic.com"
_THINKING_DISABLED = {"type": "disabled"}
_THINKING_BETWEEN_TOOLS = {"type": "between_tools"}
_TRUNCATED_REASONS = ("max_tokens", "model_context_window_exceeded")
_PROMPT_TOKEN_FIELDS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class _AnthropicModel(HostedModel):
    chat_path = "/messages"
    vendor_origin = _VENDOR_ORIGIN
    vendor_key_env = "ANTHROPIC_API_KEY"
    key_header = "x-api-key"
    headers = frozendict({"anthropic-version": "2023-06-01"})
    think_off_fallback = ValueFallback(
        r"thinking.*\bdisabled\b", [{"thinking": _THINKING_BETWEEN_TOOLS}, {"output_config.effort": "low"}]
    )

    @override
    def build_encodings(self, request: Request) -> ParameterEncodings:
        """The protocol has no seed, no penalties, and no JSON mode without a schema."""
        # These are sent only if the user set them, because several models accept only one of temperature and top_p.
        explicit_names = [name for name in ("top_k", "top_p") if name in request.explicit_parameters]
        # The original comes first, because local servers of this protocol can enforce all of it.
        schemas = [request.schema, request.schema and convert_to_anthropic_schema(request.schema)]
        return {
            **{name: [{name: request.sampling[name]}] for name in (*explicit_names, "temperature")},
            "think": _build_think_encodings(request),
            get_json_parameter_name(request): [
                {"output_config.format": {"type": "json_schema", "schema": schema}} for schema in schemas if schema
            ],
        }

    @override
    def get_schema(self, json_encoding: Encoding) -> object:
        return json_encoding["output_config.format"]["schema"]

    @override
    def send_request(self, request: Request, parameters: dict[str, Any]) -> Reply:
        body = {"model": self._tag, "max_tokens": request.max_tokens, "stream": True}
        return self._stream_reply(body | _encode_messages(request) | _encode_tools(request) | parameters, request)

    @translate_protocol_errors()
    def _stream_reply(self, body: dict[str, Any], request: Request) -> Reply:
        message_fields: dict[str, Any] = {}  # the latest token counts, the model name and the stop reason
        thinking_blocks: dict[int, dict[str, Any]] = {}
        accumulator = StreamAccumulator(self._http)
        events = self._http.stream_json(self._request_path, body, request.max_tokens, keep_alive=self._uses_keep_alive)
        try:
            with closing(events):
                for event in events:
                    _add_event(accumulator, event, message_fields)
                    _update_thinking_blocks(thinking_blocks, event)
        except ServerError as error:
            return accumulator.build_failure_reply(error, request)
        # Thinking is counted in full, but streamed as a summary or not at all, so its rate is unknown.
        may_think = body.get("thinking") not in (_THINKING_DISABLED, _THINKING_BETWEEN_TOOLS)
        reply = accumulator.build_reply(
            is_truncated=message_fields.get("stop_reason") in _TRUNCATED_REASONS,
            model=message_fields.get("model"),
            prompt_tokens=sum(message_fields.get(name, 0) for name in _PROMPT_TOKEN_FIELDS) or None,
            cached_tokens=message_fields.get("cache_read_input_tokens", 0),
            output_tokens=message_fields.get("output_tokens"),
            decode_seconds=0 if may_think else None,
        )
        signed_blocks = [
            (index, block) for index, block in thinking_blocks.items() if block.get("signature") or block.get("data")
        ]
        thinking_token_count = (message_fields.get("output_tokens_details") or {}).get("thinking_tokens")
        if signed_blocks or thinking_token_count:
            reply = reply.mark_hidden_reasoning(thinking_token_count)
        if reply.tool_calls:
            reply = replace(reply, thinking_blocks=signed_blocks)
        return _apply_stop_reason(reply, message_fields)


class AnthropicBackend(HostedBackend):
    """Sends requests to any server that implements Anthropic's Messages API."""

    model_class = _AnthropicModel
    default_endpoint = _VENDOR_ORIGIN


def _build_think_encodings(request: Request) -> list[Encoding]:
    if not request.think:
        return [{"thinking": _THINKING_DISABLED}]
    if request.max_tokens <= THINKING_TOKENS:  # as in a warm-up; `budget_tokens` must be below `max_tokens`
        return []
    manual: dict[str, Any] = {"thinking": {"type": "enabled", "budget_tokens": THINKING_TOKENS}}
    adaptive: dict[str, Any] = {"thinking": {"type": "adaptive"}}
    if request.think is True:
        return [manual, adaptive]
    effort = {"output_config.effort": request.think}
    return [adaptive | effort, manual | effort]


def _encode_messages(request: Request) -> dict[str, Any]:
    messages = [_encode_message(message) for message in request.messages if message["role"] != "system"]
    if system := request.system:
        return {"messages": messages, "system": system}
    return {"messages": messages}


def _encode_message(message: Message) -> dict[str, Any]:
    content = message.get("content")
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
        return {"role": "user", "content": [result]}
    tool_blocks = [_encode_tool_call(call) for call in message.get("tool_calls", ())]
    if not tool_blocks:
        return {"role": message["role"], "content": content}
    blocks = [{"type": "text", "text": content}, *tool_blocks] if content else tool_blocks
    for index, block in message.get("thinking_blocks", ()):
        blocks.insert(index, block)
    return {"role": message["role"], "content": blocks}


def _encode_tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": json.loads(function["arguments"])}


def _encode_tools(request: Request) -> dict[str, Any]:
    if not request.tools:
        return {}
    functions = [tool["function"] for tool in request.tools]
    tools = [
        {
            "name": function["name"],
            "description": function.get("description", ""),
            "input_schema": function.get("parameters", {"type": "object"}),
        }
        for function in functions
    ]
    return {"tools": tools, "tool_choice": {"type": "any" if request.tool_choice == "required" else "auto"}}


def _get_payload(event: Mapping[str, Any]) -> Mapping[str, Any]:
    return event.get("delta") or event.get("content_block") or {}


def _add_event(accumulator: StreamAccumulator, event: Mapping[str, Any], message_fields: dict[str, Any]) -> None:
    """Add the content of `event` to `accumulator`, and its metadata to `message_fields`."""
    payload = _get_payload(event)
    match event.get("type"):
        case "message_start":
            message = event.get("message") or {}
            usage = message.get("usage") or {}
            message_fields |= {name: count for name, count in usage.items() if name in _PROMPT_TOKEN_FIELDS and count}
            message_fields["model"] = message.get("model")
        case "message_delta":
            fields = {**payload, **(event.get("usage") or {})}
            message_fields |= {name: value for name, value in fields.items() if value}
        case "message_stop":
            accumulator.mark_end()
        case _ if payload.get("type") == "tool_use":
            accumulator.add_tool_call(event.get("index"), payload.get("id"), payload.get("name"), None)
        case _ if payload.get("type") == "input_json_delta":
            accumulator.add_tool_call(event.get("index"), None, None, payload.get("partial_json"))
        case _:
            accumulator.add_chunk(payload.get("text"), payload.get("thinking"))


def _update_thinking_blocks(blocks: dict[int, dict[str, Any]], event: Mapping[str, Any]) -> None:
    """Accumulate the `thinking` and `redacted_thinking` blocks of `event` in `blocks`, by content index."""
    payload = _get_payload(event)
    index = int(event.get("index") or 0)
    match payload.get("type"):
        case "thinking" | "redacted_thinking":
            blocks[index] = dict(payload)
        case "thinking_delta" if index in blocks:
            blocks[index]["thinking"] = blocks[index].get("thinking", "") + payload["thinking"]
        case "signature_delta" if index in blocks:
            blocks[index]["signature"] = payload["signature"]


def _apply_stop_reason(reply: Reply, message_fields: Mapping[str, Any]) -> Reply:
    match message_fields.get("stop_reason"):
        case "refusal":
            details = message_fields.get("stop_details") or {}
            reason = ": ".join(filter(None, (details.get("category"), details.get("explanation"))))
            return reply.mark_refused(reason[:MAX_REFUSAL_LENGTH] or "refusal")
        case "schema_enforcement_failed":
            return replace(reply, outcome="unparsable", tool_calls=())
    return reply
