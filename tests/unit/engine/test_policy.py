"""The execution policy for each combination of options, baseline and model."""

import pytest
from engine_records import make_cell, make_options

from pytest_modeleval.core.results import Result
from pytest_modeleval.engine.policy import Baseline, ModelCapabilities, resolve_policy
from pytest_modeleval.scorers.judge import Judge

MANAGED = ModelCapabilities(has_digest=True, unload_clears_cache=True)
EXTERNAL = ModelCapabilities(has_digest=True)
NO_DIGEST = ModelCapabilities()
CLOUD = ModelCapabilities(is_cloud=True)
ALL_MODES = {"sequential", "isolated", "unordered"}


@pytest.mark.parametrize(
    ("settings", "capabilities", "expected_max_slots"),
    [
        ({}, MANAGED, 8),
        ({"slots": 3}, MANAGED, 3),
        ({}, NO_DIGEST, 1),
        ({"slots": 3}, NO_DIGEST, 3),
        ({}, CLOUD, 8),
        ({"update_baseline": True}, MANAGED, 1),
        ({"update_baseline": True}, CLOUD, 8),
    ],
)
def test_max_slots_depends_on_the_options_and_the_model(settings, capabilities, expected_max_slots):
    assert resolve_policy(make_cell(), make_options(**settings), capabilities).max_slots == expected_max_slots


@pytest.mark.parametrize(
    ("is_isolated", "recorded_extras", "capabilities", "expected"),
    [
        (True, {}, MANAGED, (8, False, ALL_MODES)),
        (True, None, MANAGED, (8, False, ALL_MODES)),
        (True, {}, EXTERNAL, (1, True, ALL_MODES)),
        (False, {}, MANAGED, (1, True, {"sequential"})),
        (False, {"n_out_of_turn": 5}, MANAGED, (1, True, ALL_MODES)),
        (False, {"settings": {"temperature": 0.7}}, EXTERNAL, (8, False, ALL_MODES)),
        (False, None, MANAGED, (1, False, ALL_MODES)),
    ],
)
def test_a_baseline_restricts_concurrency_and_reuse(is_isolated, recorded_extras, capabilities, expected):
    cell = make_cell()
    results = {} if recorded_extras is None else {cell.key: Result(*cell.key).with_extras(**recorded_extras)}
    policy = resolve_policy(cell, make_options(Baseline(results=results, is_isolated=is_isolated)), capabilities)
    assert (policy.max_slots, policy.requires_single_slot, policy.reusable_modes) == expected


def test_recording_isolates_every_request_except_to_a_cloud_model():
    options = make_options(update_baseline=True)
    policy = resolve_policy(make_cell(), options, MANAGED)
    assert (policy.is_isolated, policy.requires_single_slot, policy.groups_by_prefix) == (True, True, False)
    assert not resolve_policy(make_cell(), options, CLOUD).is_isolated
    assert not resolve_policy(make_cell(cloud=True), options).is_isolated


def test_a_conversation_is_sent_sequentially_in_dataset_order():
    policy = resolve_policy(make_cell({"is_conversation": True}), make_options(), MANAGED)
    assert (policy.max_slots, policy.groups_by_prefix, policy.deduplicates_requests) == (1, False, False)


@pytest.mark.parametrize("is_private", [False, True])
def test_only_a_public_task_uses_the_cache(is_private):
    assert resolve_policy(make_cell({"private": is_private}), make_options(), MANAGED).uses_cache != is_private


@pytest.mark.parametrize(
    ("capabilities", "stops_on_failure", "expected"),
    [(MANAGED, False, (True, True)), (MANAGED, True, (True, False)), (CLOUD, False, (False, False))],
)
def test_prefetch_is_disabled_for_a_cloud_model_and_limited_by_exitfirst(capabilities, stops_on_failure, expected):
    cell = make_cell({"scorer": Judge(rubric="R")})
    policy = resolve_policy(cell, make_options(stops_on_failure=stops_on_failure), capabilities)
    assert (policy.allows_prefetch, policy.prefetches_before_judging) == expected


@pytest.mark.parametrize(
    ("sampling", "capabilities", "expected"),
    [
        ({}, MANAGED, True),
        ({}, NO_DIGEST, False),
        ({"temperature": 0.1}, MANAGED, False),
        ({"presence_penalty": 0.1}, MANAGED, False),
    ],
)
def test_loops_are_stopped_only_under_greedy_decoding(sampling, capabilities, expected):
    cell = make_cell({"stops_loops": True}, options=sampling)
    assert resolve_policy(cell, make_options(), capabilities).stops_loops == expected
