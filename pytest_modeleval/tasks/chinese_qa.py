"""The `chinese_qa` task: reading comprehension with short answers. The prompt is from LongBench (THUDM, MIT)."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, override

from pytest_modeleval.core.results import Attempt
from pytest_modeleval.scorers.chinese import ChineseF1
from pytest_modeleval.tasks.base import Choices, Row, Task, Text, compute_mean_detail, compute_mean_score
from pytest_modeleval.tasks.prompt_template import PromptTemplate

_LOW_F1_PERCENT = 10
# A reply is long if it exceeds this multiple of the length of the longest accepted answer.
_LONG_REPLY_RATIO = 3
# The fractions of the full score that a cause must account for to explain a low F1 partly, or mostly.
_MIN_PARTIAL_LOSS = 0.15
_MIN_MAJOR_LOSS = 0.5


class QuestionRow(Row):
    """A question (`input`), its passage (`context`) and the accepted answers."""

    input: Text
    context: Text
    answers: Choices


class ChineseQa(Task[QuestionRow]):
    """Answer a question about a Chinese passage of at most `max_context_length` characters."""

    name = "chinese_qa"
    language = "zh"
    row = QuestionRow
    label_field = "answers"
    joins = {"answers": "labels"}
    fallback_max_tokens = 256
    scorer: ChineseF1 = ChineseF1()
    scorer_varies = True
    scores_truncated_replies = True
    max_context_length = 2000
    prompt = PromptTemplate(
        "阅读以下文字并用中文简短回答：\n\n{context}\n\n"  # noqa: RUF001
        "现在请基于上面的文章回答下面的问题，只告诉我答案，不要输出任何其他字词。\n\n问题：{input}\n回答："  # noqa: RUF001
    )

    @override
    def get_placeholder_values(self, row: QuestionRow) -> Mapping[str, str]:
        return {"input": row.input, "context": self._truncate_context(row)}

    def _truncate_context(self, row: QuestionRow) -> str:
        """Return the passage of `row`, with the middle removed if it exceeds `max_context_length`."""
        excess_length = len(row.context) - self.max_context_length
        if excess_length <= 0:
            return row.context
        head_length = self.max_context_length // 2
        return row.context[:head_length] + row.context[head_length + excess_length :]

    @override
    def get_label(self, row: QuestionRow) -> list[str]:
        return row.answers

    @override
    def format_expected(self, row: QuestionRow) -> str:
        return json.dumps(row.answers, ensure_ascii=False)

    @override
    def summarize(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        return {"f1": _compute_f1_percent(attempts)}

    @override
    def list_warnings(self, attempts: Sequence[tuple[QuestionRow, Attempt]]) -> Iterator[str]:
        if not any("context" in template.placeholder_names for template in (self.system, self.prompt) if template):
            yield "the prompt has no {context} placeholder, so the model did not receive the passages"
        if _compute_f1_percent([attempt for _, attempt in attempts]) < _LOW_F1_PERCENT:
            truncation = self._diagnose_truncation([row for row, _ in attempts])
            yield f"F1 is under {_LOW_F1_PERCENT}. {_diagnose_reply_length(attempts)}. {truncation}"

    def _diagnose_truncation(self, rows: Sequence[QuestionRow]) -> str:
        """Return a sentence that says whether truncation removed the answers from the passages of `rows`."""
        passages = [
            (self._truncate_context(row), row.answers) for row in rows if len(row.context) > self.max_context_length
        ]
        lost_count = sum(not any(answer in passage for answer in answers) for passage, answers in passages)
        evidence = f"{len(passages)} of {len(rows)} were truncated"
        if passages:
            evidence += f", and {lost_count} then contained no accepted answer"
        hint = f"raise max_context_length above {self.max_context_length}"
        return _format_diagnosis("Truncated contexts", lost_count / len(rows), evidence, hint)


def _compute_f1_percent(attempts: Sequence[Attempt]) -> float:
    return round(100 * compute_mean_score(attempts), 2)


def _diagnose_reply_length(attempts: Sequence[tuple[QuestionRow, Attempt]]) -> str:
    """Return a sentence that says whether long replies explain a low F1. They do only if they contain the answers."""
    long_attempts = [
        attempt for row, attempt in attempts if len(attempt.reply) > _LONG_REPLY_RATIO * max(map(len, row.answers))
    ]
    evidence = f"{len(long_attempts)} of {len(attempts)} are over {_LONG_REPLY_RATIO} times as long as the answer"
    score_loss = 0.0
    if long_attempts:
        recall = compute_mean_detail(long_attempts, "recall")
        evidence += f", and those contain {recall:.0%} of its words"
        score_loss = recall * len(long_attempts) / len(attempts)
    return _format_diagnosis("Long replies", score_loss, evidence, "change the prompt to request only the answer")


def _format_diagnosis(cause: str, score_loss: float, evidence: str, hint: str) -> str:
    """Say whether `cause` explains a low F1. `score_loss` is the fraction of the full score that it can have cost."""
    if score_loss < _MIN_PARTIAL_LOSS:
        return f"{cause} do not explain it: {evidence}"
    conclusion = "explain it" if score_loss >= _MIN_MAJOR_LOSS else "explain part of it"
    return f"{cause} {conclusion}: {evidence}; {hint}"
