"""Properties of the built-in tasks' scoring."""

import contextlib
import itertools

from hypothesis import example, given
from hypothesis import strategies as st
from text_strategies import REPLIES

from pytest_modeleval.registry import get_builtin_tasks
from pytest_modeleval.scorers.base import ScoringContext, UnparsableReplyError
from pytest_modeleval.tasks.memory_extraction import match_memories

CONTEXT = ScoringContext(compute_similarity=lambda rows, columns: [[0.7] * len(columns)] * len(rows))
LIST_FIELDS = {"entities": [{"name": "x", "type": "place"}], "memories": [{"content": "x", "type": "fact"}]}


@given(reply=REPLIES)
@example('{"a": 1e999, "b": [1e999]}')
@example("[" * 990 + "]" * 990)
def test_any_reply_is_unparsable_or_scores_from_0_to_1(reply):
    for task in (task for modes in get_builtin_tasks().values() for task in modes):
        row = task.row(**dict.fromkeys(task.columns, "x") | LIST_FIELDS)
        with contextlib.suppress(UnparsableReplyError):
            assert 0 <= task.score_reply(row, reply, CONTEXT).value <= 1


@st.composite
def draw_similarities(draw):
    column_count = draw(st.integers(1, 4))
    row = st.lists(st.floats(-1, 1), min_size=column_count, max_size=column_count)
    return draw(st.lists(row, min_size=1, max_size=4))


@given(draw_similarities())
def test_memory_matching_finds_as_many_pairs_as_an_exhaustive_search(similarities):
    row_count, column_count = len(similarities), len(similarities[0])

    def count_pairs(permutation):
        pairs = enumerate(permutation[:row_count])
        return sum(column < column_count and similarities[row][column] >= 0.6 for row, column in pairs)

    permutations = itertools.permutations(range(max(row_count, column_count)))
    assert len(match_memories(similarities)) == max(map(count_pairs, permutations))
