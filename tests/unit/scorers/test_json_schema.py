"""The keywords that replace the jsonschema library's own agree with it, and take bounded time."""

import itertools
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from input_files import limit_resources
from jsonschema._utils import equal

from pytest_modeleval.scorers import json_schema
from pytest_modeleval.scorers.json_schema import compile_schema

has_unique_items = compile_schema({"type": "array", "uniqueItems": True})


@given(st.lists(st.recursive(st.sampled_from([0, 1, 1.0, True, "1", None]), st.lists, max_leaves=2), max_size=3))
@example([{"a": 1, "b": 2}, {"b": 2, "a": 1.0}])
def test_unique_items_uses_the_equality_of_json_schema(items):
    has_duplicates = any(equal(*pair) for pair in itertools.combinations(items, 2))
    assert has_unique_items(items) != has_duplicates


def test_unique_items_takes_linear_time():
    with limit_resources():
        assert has_unique_items([{"a": index} for index in range(50_000)])


def test_a_number_outside_the_float_range_is_not_a_multiple():
    assert not compile_schema({"type": "number", "multipleOf": 0.5})(json.loads("1e999"))


def test_a_pattern_has_a_timeout(monkeypatch):
    matches_schema = compile_schema({"type": "string", "pattern": "^(a|aa)+$"})
    assert (matches_schema("aaa"), matches_schema("b")) == (True, False)
    monkeypatch.setattr(json_schema, "REGEX_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(TimeoutError):
        matches_schema("a" * 36 + "b")
