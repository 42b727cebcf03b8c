"""OpenAI's chat completions protocol, which llama-server implements too."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytest_modeleval.backends.http.client import HttpClient
from pytest_modeleval.backends.http.errors import ServerError, translate_protocol_errors
from pytest_modeleval.backends.stream import StreamAccumulator
from pytest_modeleval.core.chat import MAX_REFUSAL_LENGTH, Reply, Request
from pytest_modeleval.core.errors import RunError

_TRUNCATED_REASONS = ("length", "model_length")  # Mistral sends the second when the context is full
_CONTENT_FILTER = "content_filter"
_METADATA_FIELDS = ("timings", "usage", "model", "provider")  # each can be in any chunk, or in none
# OpenAI's 400 for a request whose hidden reasoning used all of `max_completion_tokens`.
_REASONING_TRUNCATED_MESSAGE = "max_tokens or model output limit was reached"
_TOOLS_WITH_JSON_MESSAGE = "Cannot use response_format or json_schema with tools"


def build_chat_body(tag: str, request: Request) -> dict[str, Any]:
    """Return the body of `request` for model `tag`, without the parameters, whose encoding depends on the server."""
    tools = {"tools": request.tools, "tool_choice": request.tool_choice} if request.tools else {}
    return {"model": tag, "messages": request.messages, "stream": True, **tools}


def build_response_format(request: Request, *, strict: bool = False) -> dict[str, Any]:
    """Return the `response_format` field of `request`, in OpenAI's strict mode if `strict`.

    It always has a schema: llama-server b9222 accepts `json_object` but does not enforce it, and LM Studio rejects it.
    """
    json_schema: dict[str, Any] = {"name": "reply", "schema": request.schema or {"type": "object"}}
    if strict:
        json_schema["strict"] = True
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}


def build_template_kwargs(think: bool | str) -> dict[str, Any]:
    """Return the `chat_template_kwargs` field that passes `think` to the chat template."""
    effort = {"reasoning_effort": think} if isinstance(think, str) else {}
    return {"chat_template_kwargs": {"enable_thinking": bool(think), **effort}}


def reject_tools_with_json(request: Request) -> None:
    """Raise RunError if `request` has both tools and JSON mode.

    llama-server b9222 accepts the combination but can then never call a tool, and later builds reject it.
    """
    if request.tools and request.json_mode:
        message = "llama-server cannot combine `tools` with `schema` or `json_mode`; send only one of them"
        raise RunError(message).with_redacted_message()


@translate_protocol_errors()
def stream_chat(http: HttpClient, path: str, body: Mapping[str, Any], request: Request, *, keep_alive: bool) -> Reply:
    """POST `body`, the encoded `request`, to `path`, and return the streamed reply."""
    finish_reason = None
    refusal = ""
    metadata: dict[str, Any] = {}
    accumulator = StreamAccumulator(http, stops_loops=request.stops_loops)
    try:
        with contextlib.closing(http.stream_json(path, body, request.max_tokens, keep_alive=keep_alive)) as chunks:
            for chunk in chunks:
                metadata |= {key: chunk[key] for key in _METADATA_FIELDS if chunk.get(key)}
                for choice in chunk.get("choices") or ():
                    _add_choice(accumulator, choice)
                    refusal = (refusal + (_get_delta(choice).get("refusal") or ""))[:MAX_REFUSAL_LENGTH]
                    if choice.get("finish_reason") and not finish_reason:
                        accumulator.mark_end()
                        finish_reason = choice["finish_reason"]
                if accumulator.is_looping and not finish_reason:
                    return accumulator.build_looped_reply()
    except ServerError as error:
        reply = _build_failure_reply(accumulator, error, request)
        mentions_max_tokens = re.search(rf"\b{request.max_tokens}\b", error.server_message)
        if reply.outcome == "too_long" and "max_tokens" in body and mentions_max_tokens:
            # vLLM and TGI reject a prompt that fits in the context if the prompt plus `max_tokens` does not.
            # Without `max_tokens`, the context length limits the reply.
            unlimited_body = {key: value for key, value in body.items() if key != "max_tokens"}
            return stream_chat(http, path, unlimited_body, request, keep_alive=keep_alive)
        return reply
    if finish_reason in ("error", "abort"):
        raise http.make_stream_error(f"ended a reply with the reason {finish_reason!r}")
    reply = accumulator.build_reply(
        is_truncated=finish_reason in _TRUNCATED_REASONS, model=metadata.get("model"), **_extract_usage(metadata)
    )
    if provider := metadata.get("provider"):
        reply = replace(reply, provider=str(provider))
    if reasoning_token_count := _count_reasoning_tokens(metadata.get("usage", {})):
        reply = reply.mark_hidden_reasoning(reasoning_token_count)
    if refusal or finish_reason == _CONTENT_FILTER:
        return reply.mark_refused(http.mask_api_key(refusal) or _CONTENT_FILTER)
    return reply


def _build_failure_reply(accumulator: StreamAccumulator, error: ServerError, request: Request) -> Reply:
    """Return the reply to `request` if `error` is a failure of the model. Otherwise raise RunError."""
    message = error.server_message
    if _TOOLS_WITH_JSON_MESSAGE in message:  # as a ServerError, it would make the fallback drop the schema
        reject_tools_with_json(request)
    if _REASONING_TRUNCATED_MESSAGE in message:
        return accumulator.build_partial_reply("out_of_tokens").mark_hidden_reasoning()
    if error.status == 400 and re.search(rf"\b{_CONTENT_FILTER}\b", message):  # Azure filters prompts too
        return accumulator.build_partial_reply("empty").mark_refused(_CONTENT_FILTER)
    return accumulator.build_failure_reply(error, request)


def _count_reasoning_tokens(usage: Mapping[str, Any]) -> int:
    """Return the reasoning tokens in `usage`. Gemini has no `reasoning_tokens`, and counts them only in the total."""
    if token_count := (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"):
        return int(token_count)
    total, prompt, completion = (usage.get(f"{name}_tokens") for name in ("total", "prompt", "completion"))
    return max(0, int(total - prompt - (completion or 0))) if total and prompt else 0


def _get_delta(choice: Mapping[str, Any]) -> Mapping[str, Any]:
    return choice.get("delta") or choice.get("message") or {}


def _add_choice(accumulator: StreamAccumulator, choice: Mapping[str, Any]) -> None:
    delta = _get_delta(choice)
    if "message" in choice and "delta" not in choice:
        accumulator.is_streamed = False
    accumulator.add_chunk(delta.get("content"), delta.get("reasoning_content") or delta.get("reasoning"))
    accumulator.add_tool_calls(delta)


def _extract_usage(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the token counts and the decode time in `metadata`, as arguments of `StreamAccumulator.build_reply`."""
    if timings := metadata.get("timings"):  # llama-server
        cached_tokens = timings.get("cache_n", 0)
        return {
            "prompt_tokens": cached_tokens + timings.get("prompt_n", 0) or None,
            "cached_tokens": cached_tokens,
            "output_tokens": timings.get("predicted_n"),
            "decode_seconds": timings.get("predicted_ms", 0) / 1000,
        }
    usage = metadata.get("usage", {})
    return {
        "prompt_tokens": usage.get("prompt_tokens") or None,
        "cached_tokens": (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        "output_tokens": usage.get("completion_tokens"),
        "decode_seconds": None,
    }
