"""Every reply gets a score or is unparsable, and every label is usable or rejected, in bounded time."""

import contextlib
import json

import jieba
import pytest
from hypothesis import example, given
from input_files import limit_resources
from text_strategies import JSON_VALUES, REPLIES

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.registry import get_builtin_scorers
from pytest_modeleval.scorers.base import ScoringContext, UnparsableReplyError
from pytest_modeleval.scorers.judge import Judge

CONTEXT = ScoringContext(compute_similarity=lambda rows, columns: [[0.7] * len(columns)] * len(rows))
LABELS = {"number": 5, "multiple_choice": "B", "json_fields": {"a": 5, "b": ["x"]}, "set_f1": ["a", 5]}
DEFAULT_SCORERS = {name: scorer_class() for name, scorer_class in get_builtin_scorers().items() if name != "judge"}


def assert_score_in_range(scorer, reply, label):
    with contextlib.suppress(UnparsableReplyError):
        assert 0 <= scorer.score(reply, label, CONTEXT).value <= 1


def assert_no_credit(name, reply):
    scorer = DEFAULT_SCORERS[name]
    with contextlib.suppress(UnparsableReplyError):
        assert scorer.score(reply, scorer.read_label("5", CONTEXT), CONTEXT).value == 0


@given(reply=REPLIES)
@example('{"a": 1e999, "b": [1e999]}')
@example("[" * 990 + "]" * 990)
def test_any_reply_is_unparsable_or_scores_from_0_to_1(reply):
    for name, scorer in DEFAULT_SCORERS.items():
        assert_score_in_range(scorer, reply, scorer.read_label(LABELS.get(name, "a b"), CONTEXT))


@given(value=JSON_VALUES.filter(lambda value: value is not None) | JSON_VALUES.map(json.dumps), reply=REPLIES)
def test_any_label_is_rejected_or_usable(value, reply):
    for scorer in DEFAULT_SCORERS.values():
        for raw_label in (value, {"a": value}):
            try:
                label = scorer.read_label(raw_label, CONTEXT)
            except ValueError:
                continue
            assert_score_in_range(scorer, reply, label)
            assert_score_in_range(scorer, json.dumps(raw_label), label)


@given(judge_reply=REPLIES)
def test_any_judge_reply_is_a_verdict_or_an_error(judge_reply):
    context = ScoringContext(call_judge=lambda *_: judge_reply)
    with contextlib.suppress(RunError):
        assert Judge(rubric="r").score("a", None, context).value in (0, 1)


@pytest.mark.parametrize(
    ("name", "reply"),
    [("exact", "a" + "\u0301\u0316" * 400_000), ("number", "#" * 200_000 + " b c")],
    ids=["exact", "number"],
)
def test_a_looping_reply_is_scored_in_linear_time(name, reply):
    with limit_resources():
        assert_no_credit(name, reply)


def test_a_looping_chinese_reply_is_segmented_in_chunks(monkeypatch):
    """jieba takes quadratic time on a run of unknown words."""
    chunk_lengths = []
    cut = jieba.Tokenizer.cut

    def record_chunk(tokenizer, text, *args, **kwargs):
        chunk_lengths.append(len(text))
        return cut(tokenizer, text, *args, **kwargs)

    monkeypatch.setattr(jieba.Tokenizer, "cut", record_chunk)
    assert_no_credit("chinese_f1", "龘" * 10_001)
    assert max(chunk_lengths) == 500
