"""Check with math-verify whether two answers are equal."""

import functools
import logging
from logging.handlers import BufferingHandler
from typing import Any

from math_verify import parse, verify

_warnings = BufferingHandler(capacity=1000)


def initialize() -> None:
    """Capture math-verify's warnings, and verify that it can parse LaTeX."""
    logging.getLogger("math_verify").addHandler(_warnings)
    if not are_equal(r"\frac{\sqrt{4}}{4}", "0.5"):  # it suppresses its own errors, such as a wrong ANTLR runtime
        raise RuntimeError("math-verify cannot read LaTeX")


def _parse_answer(answer: str) -> Any:
    """Parse all of `answer`. Without the box, math-verify would search the text for an answer."""
    return parse(rf"\boxed{{{answer}}}")


_parse_expected_answer = functools.cache(_parse_answer)


def are_equal(expected: str, answer: str) -> bool:
    """Return whether `answer` is mathematically equal to `expected`. Raise RuntimeError on a timeout."""
    _warnings.flush()
    if verify(_parse_expected_answer(expected), _parse_answer(answer)):
        return True
    if any("Timeout during" in record.getMessage() for record in _warnings.buffer):  # verify() then returns False
        raise RuntimeError("math-verify ran out of time")
    return False
