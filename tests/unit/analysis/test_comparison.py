"""The stored form of a comparison."""

import copy

import pytest

from pytest_modeleval.analysis.comparison import Comparison
from pytest_modeleval.core.results import Result


def test_renamed_fields_keep_their_stored_names():
    fields = {"recheck_count": 2, "required_extent": (10, 1), "rerun_command": "a", "fix_command": "b"}
    comparison = copy.replace(Comparison(verdict="drift"), **fields)
    row = comparison.attach_to_result(Result("model", "task", "default", "en"))
    assert row.extras["gate"] == {"verdict": "drift", "asked_again": 2, "whole": [10, 1], "rerun": "a", "mend": "b"}
    assert Comparison.from_result(row) == comparison


def test_replace_rejects_a_name_that_is_not_a_field():
    with pytest.raises(TypeError, match="no field asked_again"):
        copy.replace(Comparison(verdict="drift"), asked_again=2)
