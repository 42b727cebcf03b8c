"""Hypothesis strategies for replies and JSON values that resemble, but often break, the expected syntax."""

import json

from hypothesis import strategies as st

SYNTAX_FRAGMENTS = [*'[]{}",:.-/e 05B\n', "1,234", "9" * 400, "1e999", '"a"', "\ud800", "²", "\u0301"]
_ANSWER_FRAGMENTS = ["answer is ", "```", "\\boxed{", "$", "pass", "fact"]
_KEYS = st.sampled_from(["a", "b", "entities", "memories", "name", "type", "content", "verdict"])

FRAGMENTED_TEXTS = st.lists(st.sampled_from([*SYNTAX_FRAGMENTS, *_ANSWER_FRAGMENTS])).map("".join)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | FRAGMENTED_TEXTS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(_KEYS, children, max_size=3),
    max_leaves=6,
)
REPLIES = st.text() | FRAGMENTED_TEXTS | JSON_VALUES.map(json.dumps)
