"""Builds requests from a candidate's settings, and a cell's work items from its samples."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_modeleval.config.candidates import Candidate
from pytest_modeleval.core.chat import THINKING_TOKENS, Message, Request
from pytest_modeleval.engine.cells import Cell
from pytest_modeleval.engine.records import CellRequests, WorkItem
from pytest_modeleval.tasks.base import Sample

_WARM_UP_PROMPT = "This is a warm-up."
_WARM_UP_MAX_TOKENS = 4
_CLOUD_WARM_UP_MAX_TOKENS = 16  # some services reject a lower limit


def resolve_max_tokens(candidate: Candidate, task_max_tokens: int | None, fallback: int) -> int:
    """Return the first that is set: the `candidate`'s own limit, `task_max_tokens`, that of `defaults`, `fallback`."""
    return candidate.options.max_tokens or task_max_tokens or candidate.default_max_tokens or fallback


def make_request(
    candidate: Candidate,
    messages: Sequence[Message],
    max_tokens: int,
    json_mode: bool,
    schema: Mapping[str, Any] | None,
    repeat: int = 0,
) -> Request:
    """Return a request with the settings of `candidate`. `repeat` is added to the seed.

    `max_tokens` limits the answer; reasoning gets `THINKING_TOKENS` more. A `schema` implies `json_mode`.
    """
    sampling = candidate.options.model_dump(exclude={"max_tokens"})
    sampling["seed"] += repeat
    return Request(
        messages,
        frozendict(sampling),
        max_tokens + THINKING_TOKENS if candidate.think else max_tokens,
        json_mode or bool(schema),
        schema,
        reasoning_budget=0 if candidate.think else THINKING_TOKENS,
        think=candidate.think,
        explicit_parameters=frozenset(candidate.options.model_fields_set),
    )


def build_work_items(cell: Cell, samples: Sequence[Sample], repeat_count: int) -> CellRequests:
    """Return one work item for each of `samples` in each of `repeat_count` repeats of `cell`."""
    task = cell.dataset.task
    templates = [_build_template(cell, repeat) for repeat in range(repeat_count)]
    prompts = [(sample, task.build_messages(sample.row), task.get_tools(sample.row)) for sample in samples]
    items = [
        WorkItem(index=index, sample=sample, repeat=repeat, template=template, messages=messages, tools=tools)
        for repeat, template in enumerate(templates)
        for index, (sample, messages, tools) in enumerate(prompts, start=repeat * len(samples))
    ]
    return CellRequests(samples=samples, template=templates[0], items=items)


def build_warm_up_request(template: Request, *, is_cloud: bool) -> Request:
    """Return `template` with the lowest token limit that the server accepts, which depends on `is_cloud`."""
    max_tokens = _CLOUD_WARM_UP_MAX_TOKENS if is_cloud else _WARM_UP_MAX_TOKENS
    return copy.replace(template, max_tokens=max_tokens, reasoning_budget=0)


def _build_template(cell: Cell, repeat: int) -> Request:
    task, candidate = cell.dataset.task, cell.candidate
    # With the task's system prompt, which a server in normal use also has in its prompt cache.
    messages = task.build_warm_up_messages(_WARM_UP_PROMPT)
    max_tokens = resolve_max_tokens(candidate, task.max_tokens, task.fallback_max_tokens)
    request = make_request(candidate, messages, max_tokens, task.json_mode, task.schema, repeat)
    if task.context_tokens and not candidate.options.max_tokens:  # only the context limits the output
        return copy.replace(request, max_tokens=candidate.num_ctx, reasoning_budget=0)
    return request
