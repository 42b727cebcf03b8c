"""Assembles and times a streamed reply, in the same way for every protocol."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pydantic import NonNegativeFloat, NonNegativeInt, TypeAdapter

from pytest_modeleval.backends.http.errors import ServerError
from pytest_modeleval.backends.loop_detection import LoopDetector
from pytest_modeleval.backends.model_failures import classify_model_failure
from pytest_modeleval.core.chat import Reply, Request, ToolCall
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.results import Outcome

if TYPE_CHECKING:
    from pytest_modeleval.backends.http.client import HttpClient

# Of a fully cached prompt, a server recomputes 1 token, or 4 if it restores a checkpoint, as llama-server does for
# hybrid and sliding-window models and Ollama's MLX runner does too.
_MAX_RECOMPUTED_TOKENS = 4
# Chunks that arrive within a shorter interval were buffered by the server, so they do not show its token rate.
_MIN_STREAM_MS = 10
_MAX_REPLY_CHARACTERS = 2_000_000
_SERVER_METRICS: TypeAdapter[tuple[int | None, int | None, float | None]] = TypeAdapter(
    tuple[NonNegativeInt | None, NonNegativeInt | None, NonNegativeFloat | None], config={"allow_inf_nan": False}
)


@dataclass
class _PartialToolCall:
    id: str
    name: str = ""
    arguments: str = ""


class StreamAccumulator:
    """Collects the chunks of one reply. Its clock starts on creation, so create it just before sending the request.

    `http` is the client that receives the stream, if there is one. `stops_loops` enables loop detection.
    """

    def __init__(self, http: HttpClient | None = None, *, stops_loops: bool = False) -> None:
        self.chunks: list[tuple[str, str]] = []  # (text, thinking)
        #: False if the reply arrived as one message, and so has no time to first token.
        self.is_streamed = True
        #: Once this is true, the caller closes the connection and returns `build_looped_reply()`.
        self.is_looping = False
        self._loop_detector = LoopDetector() if stops_loops else None
        self._http = http
        self._tool_calls: list[_PartialToolCall] = []
        self._latest_call_by_index: dict[object, _PartialToolCall] = {}
        self._chunk_lengths: list[int] = []
        self._total_length = 0
        self._first_chunk_ms: float | None = None
        self._last_chunk_ms: float | None = None
        self._e2e_ms: float | None = None
        self._start_time = time.perf_counter()

    def add_chunk(self, text: object, thinking: object) -> None:
        """Append `text` and `thinking`. A chunk with neither, such as one with only a role, does not set the TTFT."""
        if text or thinking:
            text, thinking = text or "", thinking or ""
            if not (isinstance(text, str) and isinstance(thinking, str)):
                raise RunError("a chunk of the reply is not a string; check the backend")
            self._record_arrival(len(text) + len(thinking))
            self.chunks.append((text, thinking))
            self.is_looping = bool(self._loop_detector and self._loop_detector.detect_loop(text))

    def add_tool_calls(self, message: Mapping[str, Any]) -> None:
        """Add the tool calls of `message`, a complete message or a delta, in OpenAI's or Ollama's format."""
        for call in message.get("tool_calls") or ():
            function = call.get("function") or {}
            self.add_tool_call(call.get("index"), call.get("id"), function.get("name"), function.get("arguments"))

    def add_tool_call(self, index: object, call_id: str | None, name: str | None, arguments: object) -> None:
        """Add a tool call, or append `arguments` to the latest call with `index`."""
        self._record_arrival(len(f"{name or ''}{arguments or ''}") or 1)
        call = self._latest_call_by_index.get(index)
        # Some servers give every call the same index, so a second name starts a new call unless the id is the same.
        if call is None or (name and call.name and (not call_id or call_id != call.id)):
            call = _PartialToolCall(str(call_id or f"call_{len(self._tool_calls)}"))
            self._latest_call_by_index[index] = call
            self._tool_calls.append(call)
        call.name = name or call.name
        if arguments:
            call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)

    def mark_end(self) -> None:
        """Record the arrival of the protocol's end marker."""
        self._e2e_ms = self._get_elapsed_ms()

    @property
    def has_ended(self) -> bool:
        """Whether the protocol's end marker has arrived."""
        return self._e2e_ms is not None

    def build_reply(
        self,
        *,
        is_truncated: bool,
        prompt_tokens: int | None,
        output_tokens: int | None,
        decode_seconds: float | None,
        cached_tokens: int = 0,
        model: str | None = None,
    ) -> Reply:
        """Return the complete reply with its timings. The arguments are the values that the server reported.

        If `decode_seconds` is None, `tps` comes from the arrival times of the chunks. If it is 0, `tps` is unknown.
        """
        if self._http and not self.has_ended:
            raise self._http.make_stream_error("ended a reply without its end marker")
        prompt_tokens, output_tokens, decode_seconds = _SERVER_METRICS.validate_python(
            (prompt_tokens, output_tokens, decode_seconds)
        )
        tool_calls = list(map(_parse_tool_call, self._tool_calls))
        outcome: Outcome = "ok" if all(tool_calls) else "unparsable"
        reply = replace(
            self.build_partial_reply("out_of_tokens" if is_truncated else outcome),
            tool_calls=tuple(filter(None, tool_calls)),
            model=str(model) if model else None,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            ttft_ms=self._first_chunk_ms if self.is_streamed else None,
            tps=self._compute_tps(output_tokens or 0, decode_seconds),
            e2e_ms=self._e2e_ms,
        )
        # An external server can have the whole prompt cached from before this run.
        is_cache_hit = cached_tokens and (prompt_tokens or 0) - cached_tokens <= _MAX_RECOMPUTED_TOKENS
        return reply.clear_timings() if is_cache_hit else reply

    def build_partial_reply(self, outcome: Outcome) -> Reply:
        """Return the text and thinking received so far, with `outcome` and without timings."""
        text = "".join(text for text, _ in self.chunks)
        thinking = "".join(thinking for _, thinking in self.chunks)
        if self._http:
            text, thinking = self._http.mask_api_key(text), self._http.mask_api_key(thinking)
        return Reply(text, thinking, outcome)

    def build_looped_reply(self) -> Reply:
        """Return the reply for a stream that was closed because `is_looping` became true."""
        return replace(self.build_partial_reply("looped"), was_stopped=True)

    def build_failure_reply(self, error: ServerError, request: Request) -> Reply:
        """Return the reply to `request` if `error` is a failure of the model. Otherwise raise `error`."""
        if outcome := classify_model_failure(error, request):
            return self.build_partial_reply(outcome)
        raise error

    def _record_arrival(self, length: int) -> None:
        self._chunk_lengths.append(length)
        self._total_length += length
        if self._total_length > _MAX_REPLY_CHARACTERS:
            message = f"a reply exceeded {_MAX_REPLY_CHARACTERS:,} characters, so the backend ignores max_tokens"
            raise RunError(message).with_redacted_message()
        self._last_chunk_ms = self._get_elapsed_ms()
        self._first_chunk_ms = self._first_chunk_ms or self._last_chunk_ms

    def _compute_tps(self, token_count: int, decode_seconds: float | None) -> float | None:
        """Return tokens per second, excluding the first token or chunk, whose time is that of the prompt."""
        if decode_seconds is not None:
            return (token_count - 1) / decode_seconds if token_count > 1 and decode_seconds > 0 else None
        first_ms, last_ms, e2e_ms = self._first_chunk_ms, self._last_chunk_ms, self._e2e_ms
        if not (first_ms and last_ms and e2e_ms) or last_ms - first_ms < _MIN_STREAM_MS:
            return None
        first_chunk_tokens = 1.0
        if len(self._chunk_lengths) < token_count - 1:
            # Servers report no token count per chunk, so it is estimated in proportion to the chunk's length.
            first_chunk_tokens = max(1, token_count * self._chunk_lengths[0] / self._total_length)
        if first_chunk_tokens > token_count / 2:
            return None
        return (token_count - first_chunk_tokens) * 1000 / (e2e_ms - first_ms)

    def _get_elapsed_ms(self) -> float:
        return (time.perf_counter() - self._start_time) * 1000


def _parse_tool_call(call: _PartialToolCall) -> ToolCall | None:
    """Return None unless `call` has a name, and arguments that are a JSON object."""
    try:
        arguments = json.loads(call.arguments or "{}")
        # The call is sent back in the next turn, and no server accepts NaN or a lone surrogate.
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except ValueError, RecursionError:
        return None
    is_valid = call.name and isinstance(call.name, str) and isinstance(arguments, dict)
    return ToolCall(call.name, arguments, call.id) if is_valid else None
