"""Detection of JSON that repeats itself."""

import json

from hypothesis import given
from hypothesis import strategies as st

from pytest_modeleval.backends.loop_detection import LoopDetector


def has_loop(text, chunk_size):
    detector = LoopDetector()
    return any(detector.detect_loop(text[start : start + chunk_size]) for start in range(0, len(text), chunk_size))


@given(st.lists(st.text("ab ", min_size=1, max_size=30), unique=True, min_size=1, max_size=60), st.integers(1, 9))
def test_only_repeated_items_outside_reasoning_are_a_loop(names, chunk_size):
    entities = [{"name": name, "type": "person"} for name in names]
    assert not has_loop(json.dumps({"entities": entities}), chunk_size)
    looping_text = json.dumps({"entities": entities + entities[:3] * 20})
    assert has_loop(looping_text, chunk_size)
    assert not has_loop("<think>" + looping_text, chunk_size)
