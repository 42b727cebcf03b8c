"""Chat requests and replies, in the same form for every backend."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from pytest_modeleval.core.results import Outcome

#: Added to `max_tokens` when `think` is on, and for a reply that has reasoning although it is off.
THINKING_TOKENS = 2048
#: The number of characters of a refusal's reason that are stored.
MAX_REFUSAL_LENGTH = 1000

#: Messages and tools are in OpenAI's format for every backend.
type Message = Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    """One chat request, with every parameter that can change without a model load."""

    messages: Sequence[Message]
    sampling: frozendict[str, float]
    max_tokens: int
    json_mode: bool = False
    schema: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: Literal["auto", "required"] = "auto"
    #: Bypass the server's prompt cache, so that the reply does not depend on earlier requests.
    isolated: bool = False
    #: The backend may close the connection when it detects a loop in a JSON reply.
    stops_loops: bool = False
    #: Tokens allowed beyond `max_tokens` if the reply has reasoning. 0 if `max_tokens` includes them or is fixed.
    reasoning_budget: int = 0
    #: Whether the model reasons, or at which level.
    think: bool | str = False
    #: The sampling parameters that the user set. A backend may not drop these when a server rejects them.
    explicit_parameters: frozenset[str] = frozenset()

    def get_token_limit(self, *, has_reasoning: bool) -> int:
        """Return `max_tokens`, plus `reasoning_budget` if `has_reasoning`."""
        return self.max_tokens + (self.reasoning_budget if has_reasoning else 0)

    @property
    def system(self) -> str:
        """The text of all system messages."""
        return "\n\n".join(message["content"] for message in self.messages if message["role"] == "system")


@dataclass(frozen=True)
class ToolCall:
    """A function call in a reply, with parsed arguments."""

    name: str
    arguments: dict[str, Any]
    id: str


@dataclass(frozen=True)
class Reply:
    """The model's output, or its failure in `outcome`. A failure of the run is raised as RunError."""

    text: str = ""
    thinking: str = ""
    outcome: Outcome = "ok"
    tool_calls: Sequence[ToolCall] = ()
    #: Whether the backend closed the connection because of a loop, as `Request.stops_loops` allows.
    was_stopped: bool = False
    #: The model name that the server reported.
    model: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    ttft_ms: float | None = None
    tps: float | None = None
    #: None if the request has no valid timing: it was rejected, aborted or served from the prompt cache.
    e2e_ms: float | None = None
    #: The reason, if the model refused or a content filter blocked the reply.
    refusal: str | None = None
    #: The upstream provider that a router such as OpenRouter reports.
    provider: str | None = None
    #: Anthropic's signed thinking blocks with their content indexes, which a tool turn must return unmodified.
    thinking_blocks: Sequence[tuple[int, Mapping[str, Any]]] = ()

    def clear_timings(self) -> Reply:
        """Return a copy without `ttft_ms`, `tps` and `e2e_ms`."""
        return replace(self, ttft_ms=None, tps=None, e2e_ms=None)

    def mark_refused(self, reason: str) -> Reply:
        """Return an unusable copy with the refusal `reason`, so that text from before the refusal is not scored."""
        outcome: Outcome = "unparsable" if self.text.strip() else "empty"
        return replace(self, refusal=reason, outcome=outcome, tool_calls=())

    def mark_hidden_reasoning(self, token_count: object = None) -> Reply:
        """Record `token_count` reasoning tokens that were not streamed. They preceded the text, so `tps` is unknown."""
        if self.thinking:
            return self
        return replace(self, thinking=f"[{token_count or 'reasoning'} tokens that the server did not show]", tps=None)

    @property
    def message(self) -> Message:
        """The reply as an assistant message, to append to the conversation."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in self.tool_calls
        ]
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if calls:
            message["tool_calls"] = calls
            if self.thinking_blocks:
                message["thinking_blocks"] = self.thinking_blocks
        return message
