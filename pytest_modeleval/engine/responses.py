"""Collects one cell's responses, from the cache or from the model."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence

from pytest_modeleval.core.chat import Message, Reply, Request
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.loaded_model import LoadedModel
from pytest_modeleval.engine.policy import ExecutionPolicy
from pytest_modeleval.engine.records import CellRequests, Response, WorkItem
from pytest_modeleval.scorers.base import Score
from pytest_modeleval.storage.response_cache import CacheEntry, RequestMode, ResponseCache


class _CacheMissError(Exception):
    """Ends an attempt when one of its requests has no reusable reply."""


class ResponseTable:
    """The responses to the `requests` of `cell` so far. All come from the model that `cache` belongs to."""

    def __init__(self, cell: Cell, requests: CellRequests, cache: ResponseCache) -> None:
        self._cell = cell
        self._task = cell.dataset.task
        self._cache = cache
        self.requests = requests
        self.model_info = cache.model_info
        #: Its `num_ctx` limits the replies. The warm-up can update it.
        self.hardware = cache.model_info.hardware
        # Both by item index.
        self._request_keys = [b""] * len(requests.items)  # computed on demand, since a recheck needs only a few
        self.responses: list[Response | None] = [None] * len(requests.items)

    @property
    def has_cached_responses(self) -> bool:
        """Whether any response came from the cache."""
        return any(response and response.is_cached for response in self.responses)

    def list_request_keys(self) -> list[bytes]:
        """Return the cache key of each item's first request."""
        return [self._get_request_key(item) for item in self.requests.items]

    def restore_all_responses(self, policy: ExecutionPolicy) -> None:
        """Take all reusable replies from the cache. If `policy` requires sequential replies, take all or none."""
        missing_items = self.restore_responses(self.requests.items, policy)
        if missing_items and policy.requires_sequential_replies:
            self.discard_cached_responses()

    def restore_responses(self, items: Iterable[WorkItem], policy: ExecutionPolicy) -> list[WorkItem]:
        """Take the replies to `items` from the cache as far as `policy` allows, and return the other items."""
        missing_items = []
        for item in items:
            try:
                self.responses[item.index] = self._replay_attempt(item, policy)
            except _CacheMissError:
                missing_items.append(item)
        return missing_items

    def discard_cached_responses(self) -> None:
        """Remove the responses that came from the cache."""
        self.responses = [None if response and response.is_cached else response for response in self.responses]

    def complete_attempt(self, model: LoadedModel, item: WorkItem, first_reply: Reply, mode: RequestMode) -> Reply:
        """Cache `first_reply`, send the later turns of `item` to `model`, and store and return the final reply.

        `mode` is that of the first request. Later turns may use the prompt cache that the first one filled.
        """

        def send_turn(request: Request) -> Reply:
            reply = model.generate_reply(request)
            self._cache.put_entry(self._compute_key(item, request), reply, mode)
            return reply

        self._cache.put_entry(self._get_request_key(item), first_reply, mode)
        reply, score = self._run_attempt(item, first_reply, send_turn)
        self.responses[item.index] = Response(reply=reply, request_mode=mode, is_cached=False, score=score)
        return reply

    def _replay_attempt(self, item: WorkItem, policy: ExecutionPolicy) -> Response:
        entry = self._get_reusable_entry(item, self._get_request_key(item), policy)

        def replay_turn(request: Request) -> Reply:
            nonlocal entry
            entry = self._get_reusable_entry(item, self._compute_key(item, request), policy)
            return entry.reply

        reply, score = self._run_attempt(item, entry.reply, replay_turn)
        return Response(reply=reply, request_mode=entry.request_mode, is_cached=True, score=score)

    def _get_reusable_entry(self, item: WorkItem, key: bytes, policy: ExecutionPolicy) -> CacheEntry:
        entry = self._cache.get_entry(key, policy.reusable_modes)
        if not entry or (policy.is_isolated and entry.request_mode != "isolated"):
            raise _CacheMissError
        if entry.reply.was_stopped and not self._task.stops_loops:
            raise _CacheMissError
        # Without a digest the key omits the server's context length, which the user may have raised before resuming.
        if not self.model_info.cache_scope and _has_filled_context(entry.reply, item.template):
            raise _CacheMissError
        return entry

    def _run_attempt(
        self, item: WorkItem, first_reply: Reply, get_turn_reply: Callable[[Request], Reply]
    ) -> tuple[Reply, Score | None]:
        last_reply = first_reply

        def generate_reply(later_messages: Sequence[Message]) -> Reply:
            nonlocal last_reply
            if later_messages:
                messages = [*item.messages, *later_messages]
                last_reply = get_turn_reply(copy.replace(item.build_request(), messages=messages))
            return self._enforce_context_length(last_reply)

        reply, score = self._task.run_attempt(item.sample.row, generate_reply)
        if last_reply.refusal:
            score = Score(0.0, {"refusal": last_reply.refusal})
        return reply, score

    def _enforce_context_length(self, reply: Reply) -> Reply:
        """Give `reply` the outcome that it would have on a server that enforces the context length.

        A server's context can exceed the task's, and on OpenAI's and Anthropic's protocols Ollama truncates a prompt.
        """
        task_limit = self._cell.candidate.num_ctx if self._task.context_tokens else math.inf
        limit = min(task_limit, self.hardware.num_ctx or math.inf)
        prompt_tokens = reply.prompt_tokens or 0
        if prompt_tokens >= limit:
            return copy.replace(reply.clear_timings(), outcome="too_long")
        if self._task.context_tokens and prompt_tokens + (reply.output_tokens or 0) > limit:
            return copy.replace(reply, outcome="out_of_tokens")
        return reply

    def _get_request_key(self, item: WorkItem) -> bytes:
        if not self._request_keys[item.index]:
            self._request_keys[item.index] = self._compute_key(item, item.build_request())
        return self._request_keys[item.index]

    def _compute_key(self, item: WorkItem, request: Request) -> bytes:
        return self._cache.compute_key(request, item.repeat, owner=(self._cell.key, item.sample.id))


def _has_filled_context(reply: Reply, request: Request) -> bool:
    token_limit = request.get_token_limit(has_reasoning=bool(reply.thinking))
    is_truncated_early = reply.outcome == "out_of_tokens" and (reply.output_tokens or 0) < token_limit
    return is_truncated_early or reply.outcome == "too_long"
