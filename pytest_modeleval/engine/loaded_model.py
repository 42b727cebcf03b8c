"""One load of a model, shared by all candidates with its `ModelKey`."""

import copy
import re
import time

from pytest_modeleval.backends.base import Model
from pytest_modeleval.backends.http.retry import call_with_retries
from pytest_modeleval.core.chat import Reply, Request
from pytest_modeleval.core.errors import IsolationError, RunError, TransientError
from pytest_modeleval.core.hashing import compute_cache_key
from pytest_modeleval.system import gpu
from pytest_modeleval.system.memory_monitor import MemoryUsage

# Reasoning that a server did not parse out of the text. Some templates open the block in the prompt, so the opening
# tag may be missing. A reply that starts as JSON has no such block.
_THINK_BLOCK_PATTERN = re.compile(
    r"\s*+(?!\{)(?:(?:<think>)?(?P<closed>.*?)</think>|<think>(?P<open>.*))",
    re.DOTALL,
)
#: A repeated prompt counts as a cache hit if its latency falls by more than this fraction and these milliseconds.
MIN_CACHE_HIT_SAVING, MIN_CACHE_HIT_SAVING_MS = 0.2, 5


class LoadedModel:
    """Loads `model`, and tracks the state that requests leave in its server.

    `gpu_uuid` is the only GPU that the model may use, if it is restricted to one.
    """

    def __init__(self, model: Model, gpu_uuid: str | None) -> None:
        self._model = model
        #: The prompts that the server may have cached.
        self._seen_prompts: set[bytes] = set()
        self._last_warm_up_candidate: str | None = None
        #: By prompt, the first latency on a server whose cache hits can be detected only by comparing with it.
        self._uncached_latencies_ms: dict[bytes, float] = {}
        #: The values of `think` with which the model has reasoned.
        self._reasoning_think_values: set[bool | str] = set()
        self._max_slots_by_limit: dict[int, int] = {}
        idle_vram_bytes = gpu.wait_for_stable_vram_bytes(gpu_uuid)
        start_time = time.perf_counter()
        is_sole_vram_user = model.load()
        self._load_seconds = time.perf_counter() - start_time
        #: The VRAM in use before the load, if any increase belongs to this model.
        self.idle_vram_bytes = idle_vram_bytes if is_sole_vram_user else None
        self.identity = model.get_identity()
        #: The number of concurrent requests that it has been set up for.
        self.slot_count = 1
        #: The resident memory with one slot, once a cell has measured it.
        self.resident_memory = MemoryUsage()
        self.get_runtime_state = model.get_runtime_state
        self.get_deviations = model.get_deviations
        self.get_contention_warnings = model.get_contention_warnings

    @property
    def unload_clears_cache(self) -> bool:
        """Whether unloading the model clears all of the server's prompt caches."""
        return self._model.unload_clears_cache

    @property
    def has_crashed(self) -> bool:
        """Whether its managed server has exited or timed out."""
        return self._model.has_crashed

    @property
    def restart_seconds(self) -> float:
        """The estimated duration of `set_slot_count`."""
        return self._load_seconds if self._model.is_managed and self.slot_count == 1 else 0

    def get_max_slots(self, slot_limit: int) -> int:
        """Return the current slot count if it has been raised, else the highest usable one up to `slot_limit`."""
        if self.slot_count > 1:
            return self.slot_count
        if slot_limit not in self._max_slots_by_limit:
            self._max_slots_by_limit[slot_limit] = self._model.get_max_slots(slot_limit)
        return self._max_slots_by_limit[slot_limit]

    def set_slot_count(self, slot_count: int) -> None:
        """Prepare for `slot_count` concurrent requests. This load can then no longer be measured."""
        self.slot_count = slot_count
        if not self._model.is_managed:
            return
        before = self.get_runtime_state()
        self._model.restart_server(slot_count)
        after = self.get_runtime_state()
        if (after.num_ctx, after.on_gpu, after.gpu_fraction) != (before.num_ctx, before.on_gpu, before.gpu_fraction):
            raise RunError(
                f"{slot_count} slots with num_ctx={before.num_ctx} exceed the available memory; lower --modeleval-slots"
            ).with_redacted_message()

    def warm_up(self, request: Request, candidate_name: str) -> None:
        """Send `request` with the prompt cache disabled, so that earlier cells cannot affect the next cell's replies.

        If that clears the cache, prompts from earlier cells can be timed again. A cloud service has no such control, so
        there each prompt is timed once per `candidate_name`, unless the service reports a cache hit. On any other
        server, a prompt is timed again only if its first latency is known, because that reveals a cache hit.
        """
        is_cloud = self.identity.cloud
        try:
            self.generate_reply(copy.replace(request, isolated=not is_cloud))
        except IsolationError:
            return  # the reply is discarded; a recorded or rechecked sample raises this error again
        allows_retiming = candidate_name != self._last_warm_up_candidate if is_cloud else self._model.allows_retiming
        if allows_retiming:
            self._seen_prompts.clear()
        self._seen_prompts.difference_update(self._uncached_latencies_ms)
        self._last_warm_up_candidate = candidate_name

    def has_seen_prompt(self, request: Request) -> bool:
        """Return whether the server may have the prompt of `request` in its cache."""
        return _hash_prompt(request) in self._seen_prompts

    def generate_reply(self, request: Request) -> Reply:
        """Send `request` with retries, and return the reply with its reasoning separated from its text.

        The reply has no timings if the prompt may have been cached, or if the request is isolated: unlike a normal
        request, that one evaluates the system prompt again.

        `request.reasoning_budget` is sent once the model has reasoned, and a reply truncated without it is requested
        again. It applies only to replies with reasoning, so no outcome depends on the order of the requests.
        """
        token_limit = request.get_token_limit(has_reasoning=request.think in self._reasoning_think_values)
        reply = self._send_request(request, token_limit)
        if reply.thinking:
            self._reasoning_think_values.add(request.think)
            extended_limit = request.get_token_limit(has_reasoning=True)
            if token_limit < extended_limit and _may_be_truncated(reply):
                return self._send_request(request, extended_limit)
        elif request.max_tokens < min(token_limit, reply.output_tokens or 0) and not reply.refusal:
            return copy.replace(reply, outcome="out_of_tokens")
        return reply

    def _send_request(self, request: Request, max_tokens: int) -> Reply:
        if max_tokens != request.max_tokens:
            request = copy.replace(request, max_tokens=max_tokens)
        prompt_hash = _hash_prompt(request)

        def send_once() -> Reply:
            is_new_prompt = prompt_hash not in self._seen_prompts
            self._seen_prompts.add(prompt_hash)
            try:
                reply = _split_thinking(self._model.generate_reply(request))
            except TransientError as error:
                if is_new_prompt and error.was_rejected:
                    self._seen_prompts.discard(prompt_hash)
                raise
            is_timed = is_new_prompt and not request.isolated and not self._detect_cache_hit(prompt_hash, reply)
            return reply if is_timed else reply.clear_timings()

        return call_with_retries(send_once)

    def _detect_cache_hit(self, prompt_hash: bytes, reply: Reply) -> bool:
        """Return whether `reply` started much sooner than the first reply to the same prompt, which is recorded."""
        latency_ms = reply.ttft_ms or reply.e2e_ms
        if not latency_ms or self.slot_count > 1 or self.identity.cloud or self._model.allows_retiming:
            return False
        first_latency_ms = self._uncached_latencies_ms.setdefault(prompt_hash, latency_ms)
        return first_latency_ms - latency_ms > max(MIN_CACHE_HIT_SAVING_MS, MIN_CACHE_HIT_SAVING * first_latency_ms)


def _may_be_truncated(reply: Reply) -> bool:
    """A function backend reports neither truncation nor token counts; its truncated reasoning leaves no text."""
    is_uncounted_and_empty = reply.outcome == "empty" and reply.output_tokens is None and not reply.refusal
    return reply.outcome == "out_of_tokens" or is_uncounted_and_empty


def _hash_prompt(request: Request) -> bytes:
    return compute_cache_key(request.messages, request.tools)


def _split_thinking(reply: Reply) -> Reply:
    """Move the leading `<think>` blocks from the text of `reply` to its `thinking`."""
    thinking_parts, offset = [reply.thinking], 0
    while block := _THINK_BLOCK_PATTERN.match(reply.text, offset):
        thinking_parts.append(block["closed"] or block["open"] or "")
        offset = block.end()
    text = reply.text[offset:].lstrip() if offset else reply.text
    is_empty = reply.outcome == "ok" and not (text.strip() or reply.tool_calls)
    if not (offset or reply.thinking or is_empty):
        return reply
    thinking = "".join(thinking_parts).strip()
    return copy.replace(reply, text=text, thinking=thinking, outcome="empty" if is_empty else reply.outcome)
