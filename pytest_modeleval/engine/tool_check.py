"""Checks that a request's tools reach the model. A model that never sees them passes the tests that expect no call."""

import copy
from collections.abc import Callable

from pytest_modeleval.core.chat import Reply, Request
from pytest_modeleval.core.errors import RunError

#: For a server that reports token counts. Any other gets one more.
TOOL_CHECK_REQUEST_COUNT = 2
_TOOL = {
    "name": "read_tide_gauge",
    "description": "Reads the gauge at the harbour's entrance, and gives the present height of the water in metres.",
    "parameters": {"type": "object", "properties": {"gauge": {"type": "integer", "description": "Its number."}}},
}
_CALL_PROMPT = "Use your tool to read tide gauge 1."
_MIN_TOOL_TOKENS = 10  # the description alone has twice as many
_CALL_MAX_TOKENS = 4096


def require_tool_support(generate_reply: Callable[[Request], Reply], template: Request) -> None:
    """Raise a `RunError` unless a tool lengthens the prompt or, if the server counts no tokens, the model calls it.

    `generate_reply` sends a request to the model. `template` is a request with a low `max_tokens`.
    """
    # Not `_CALL_PROMPT`: a server treats a truncated tool call as an error, and then reports no token counts.
    plain_request = copy.replace(template, messages=[{"role": "user", "content": "Say hello."}])
    tool_request = copy.replace(plain_request, tools=[{"type": "function", "function": _TOOL}])
    tokens_without_tool = generate_reply(plain_request).prompt_tokens
    tokens_with_tool = generate_reply(tool_request).prompt_tokens
    if tokens_without_tool and tokens_with_tool:
        if tokens_with_tool - tokens_without_tool < _MIN_TOOL_TOKENS:
            raise RunError("tools do not reach the model's prompt; use a model whose chat template includes them")
        return
    messages = [{"role": "user", "content": _CALL_PROMPT}]
    if not generate_reply(copy.replace(tool_request, messages=messages, max_tokens=_CALL_MAX_TOKENS)).tool_calls:
        raise RunError(
            "cannot verify that tools reach the model: the server reports no token counts, and the model made no call"
        )
