"""Request a grade from a judge model, and parse its reply. An unparsable verdict is an error, never a score."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.scorers.base import JudgeFunction, Score


def request_grade(
    judge: JudgeFunction,
    question: str,
    parse_grade: Callable[[str], Score | None],
    reminder: str,
    preceding_messages: Sequence[dict[str, str]] = (),
    schema: Mapping[str, Any] | None = None,
) -> Score:
    """Send `preceding_messages`, `question` and `schema` to `judge`, and return `parse_grade` of its reply.

    If that is None, retry once with `reminder` appended, because an identical request would get the same reply.
    Raise `RunError` if the retry has no grade either.
    """
    for prompt in (question, f"{question}\n\n{reminder}"):
        judge_reply = judge([*preceding_messages, {"role": "user", "content": prompt}], schema)
        if grade := parse_grade(judge_reply):
            return grade
    cause = "the judge gave no verdict, twice"
    message = f"{cause}; its last reply was {judge_reply[:200]!r}. Set --modeleval-judge to a stronger model"
    raise RunError(message).with_redacted_message(cause)


def parse_bare_verdict(judge_reply: str, verdicts: Mapping[str, str]) -> str | None:
    """Return the value in `verdicts` whose lower-case key is the whole first or last line of `judge_reply`.

    Return None if there is no such line, or if another line gives a different verdict.
    """
    lines = [" ".join(re.findall(r"[^\W_]+", line.lower())) for line in judge_reply.splitlines()]
    lines = [re.sub(r"^(final )?(grade|verdict|answer) ", "", line) for line in lines if line]
    distinct_verdicts = {verdicts[line] for line in lines if line in verdicts}
    if len(distinct_verdicts) == 1 and (lines[0] in verdicts or lines[-1] in verdicts):
        return distinct_verdicts.pop()
    return None
