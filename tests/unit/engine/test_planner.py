"""Batches, request order and request counts."""

import pytest
from engine_records import make_cell, make_options

from pytest_modeleval.core.chat import Reply
from pytest_modeleval.engine.planner import count_requests, plan_batches, plan_queue
from pytest_modeleval.engine.policy import resolve_policy
from pytest_modeleval.engine.records import Response
from pytest_modeleval.engine.requests import build_work_items
from pytest_modeleval.scorers.judge import Judge
from pytest_modeleval.tasks.base import Sample
from pytest_modeleval.tasks.calibration import CalibrationRow

PASSAGES = ["a" * 400, "b" * 400]


def make_samples(texts):
    rows = [CalibrationRow(text=text, classes=["yes", "no"], label="yes") for text in texts]
    return [Sample.from_row(row, index) for index, row in enumerate(rows)]


def plan_indexes(texts, modes_by_index=(), task_attributes=(), **settings):
    """Return the indexes of the queued items and of the duplicates. `modes_by_index` describes existing responses."""
    cell = make_cell(task_attributes)
    items = build_work_items(cell, make_samples(texts), 1).items
    responses = [None] * len(items)
    for index, mode in dict(modes_by_index).items():
        responses[index] = Response(reply=Reply(), request_mode=mode, is_cached=False)
    queue = plan_queue(
        items, [text.encode() for text in texts], responses, resolve_policy(cell, make_options(**settings))
    )
    return [item.index for item in queue.items], [item.index for item in queue.duplicate_items]


def test_a_batch_is_a_run_of_cells_that_need_no_reload():
    cells = [
        make_cell(),
        make_cell(name="thinking", think=True),
        make_cell(name="sampled", options={"temperature": 0.7}),
        make_cell(name="long", num_ctx=16384),
        make_cell(name="other", tag="small:3b"),
        make_cell(name="last"),
    ]
    batches = plan_batches(cells)
    names = [[cell.model for cell in batch.cells] for batch in batches]
    assert names == [["tiny", "thinking", "sampled"], ["long"], ["other"], ["last"]]
    assert batches[0].list_later_cells(cells[1]) == (cells[2],)


def test_work_items_are_ordered_by_repeat_and_each_repeat_has_its_own_seed():
    requests = build_work_items(make_cell(), make_samples(["a", "b"]), 2)
    summary = [(item.index, item.sample.id, item.build_request().sampling["seed"]) for item in requests.items]
    assert summary == [(0, "0", 42), (1, "1", 42), (2, "0", 43), (3, "1", 43)]
    assert requests.first_repeat_items == requests.items[:2]


def test_the_queue_omits_answered_items_and_defers_duplicates():
    assert plan_indexes(["a", "c", "a", "b", "c"], {0: "sequential"}) == ([1, 3], [2, 4])
    assert plan_indexes(["a", "a"], task_attributes={"is_conversation": True}) == ([0, 1], [])


def test_recording_queues_every_item_that_has_no_isolated_reply():
    assert plan_indexes(["a", "b", "c"], {0: "sequential", 1: "isolated"}, update_baseline=True) == ([0, 2], [])


def test_items_are_grouped_by_prefix_only_if_that_saves_prompt_evaluation():
    interleaved_texts = [f"{PASSAGES[index % 2]} {index}" for index in range(4)]
    assert plan_indexes(interleaved_texts) == ([0, 2, 1, 3], [])
    assert plan_indexes(interleaved_texts, update_baseline=True) == ([0, 1, 2, 3], [])
    assert plan_indexes(["d", "c", "b", "a"]) == ([0, 1, 2, 3], [])


@pytest.mark.parametrize(
    ("task_attributes", "settings", "expected"),
    [
        ({}, {}, (61, 0)),
        ({"has_tools": True}, {}, (63, 0)),
        ({}, {"update_baseline": True}, (81, 0)),
        ({}, {"update_baseline": True, "latency_samples": 50}, (91, 0)),
        ({"scorer": Judge(rubric="R")}, {}, (61, 62)),
    ],
)
def test_request_counts_include_warm_ups_checks_and_verdicts(task_attributes, settings, expected):
    cell = make_cell(task_attributes)
    counts = count_requests(cell, resolve_policy(cell, make_options(**settings)), sample_count=30, repeat_count=2)
    assert (counts.model_request_count, counts.judge_request_count) == expected
