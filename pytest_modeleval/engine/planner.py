"""Pure functions that group cells into batches, order a cell's requests and count them."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_modeleval.core.hashing import compute_hash
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.policy import ExecutionPolicy
from pytest_modeleval.engine.records import Batch, Response, WorkItem
from pytest_modeleval.engine.tool_check import TOOL_CHECK_REQUEST_COUNT

# The fraction of prompt text that grouping by prefix must save. Another order changes some replies.
_MIN_PREFIX_SAVING = 0.1
_PREFIX_BLOCK_CHARACTERS = 32


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class RequestQueue:
    """The items that need a request after the latency phase."""

    #: In the order in which they are sent.
    items: Sequence[WorkItem]
    #: Items whose request equals that of an earlier item. They come last, and find its reply in the cache.
    duplicate_items: Sequence[WorkItem]


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestCounts:
    """How many requests a cell sends to its model and to the judge."""

    model_request_count: int
    judge_request_count: int


def plan_batches(cells: Iterable[Cell]) -> list[Batch]:
    """Group consecutive `cells` with equal model keys. Their order is the order of the tests, and does not change."""
    groups = itertools.groupby(cells, key=lambda cell: cell.candidate.model_key)
    return [Batch(model_key=model_key, cells=tuple(group)) for model_key, group in groups]


def plan_queue(
    items: Sequence[WorkItem],
    request_keys: Sequence[bytes],
    responses: Sequence[Response | None],
    policy: ExecutionPolicy,
) -> RequestQueue:
    """Return the `items` that have no response that `policy` accepts. `request_keys` and `responses` are by item."""
    seen_keys: set[bytes] = set()
    unique_items: list[WorkItem] = []
    duplicate_items: list[WorkItem] = []
    for item, key, response in zip(items, request_keys, responses, strict=True):
        if response is None or (policy.is_isolated and response.request_mode != "isolated"):
            destination = duplicate_items if key in seen_keys else unique_items
            destination.append(item)
        if policy.deduplicates_requests:
            seen_keys.add(key)
    ordered_items = _group_by_prefix(unique_items) if policy.groups_by_prefix else unique_items
    return RequestQueue(items=ordered_items, duplicate_items=duplicate_items)


def count_requests(cell: Cell, policy: ExecutionPolicy, sample_count: int, repeat_count: int) -> RequestCounts:
    """Count the requests of `cell` with an empty cache, excluding retries, rechecks and later conversation turns."""
    task = cell.dataset.task
    attempt_count = sample_count * repeat_count
    model_request_count = 1 + attempt_count  # the warm-up comes first
    if task.has_tools:
        model_request_count += TOOL_CHECK_REQUEST_COUNT
    if policy.is_isolated:  # an isolated request is not timed, so a timed sample is sent twice
        model_request_count += min(sample_count, policy.latency_sample_count)
    judge_request_count = attempt_count + len(task.scorer.control_scores) if task.scorer.needs_judge else 0
    return RequestCounts(model_request_count=model_request_count, judge_request_count=judge_request_count)


def _group_by_prefix(items: list[WorkItem]) -> list[WorkItem]:
    """Sort `items` so that the server evaluates a shared prefix once, such as a passage with several questions."""
    sorted_items = sorted(items, key=_list_prompt_parts)
    max_character_count = (1 - _MIN_PREFIX_SAVING) * _count_uncached_characters(items)
    return sorted_items if _count_uncached_characters(sorted_items) < max_character_count else items


def _list_prompt_parts(item: WorkItem) -> tuple[str, ...]:
    """Return the parts in the order of a chat template: the tools, then the messages."""
    tools_hash = compute_hash(item.tools) if item.tools else ""
    return tools_hash, *(str(message["content"]) for message in item.messages)


def _count_uncached_characters(items: Iterable[WorkItem]) -> int:
    """Count the characters that each prompt does not share with the previous one, to the nearest block."""
    character_count, previous_text = 0, ""
    for item in items:
        text = str(item.tools) + "".join(_list_prompt_parts(item))
        offset = 0
        while offset < len(text) and previous_text.startswith(text[offset : offset + _PREFIX_BLOCK_CHARACTERS], offset):
            offset += _PREFIX_BLOCK_CHARACTERS
        character_count += max(0, len(text) - offset)
        previous_text = text
    return character_count
