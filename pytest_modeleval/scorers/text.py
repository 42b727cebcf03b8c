"""The `exact`, `contains`, `regex` and `token_f1` scorers. A label that is a list has several accepted answers."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, override

import regex
from pydantic import AfterValidator

from pytest_modeleval.core import limits
from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext, UnparsableReplyError
from pytest_modeleval.scorers.normalization import (
    compute_multiset_f1,
    normalize_label,
    normalize_nonempty,
    select_best_score,
    tokenize_text,
)

REGEX_TIMEOUT_SECONDS = 5
# Captures the closing parenthesis of a repeated group, if any, and the minimum count of a {n} or {n,m} quantifier.
_COUNTED_QUANTIFIER = regex.compile(r"(\)?)\{0*([1-9][0-9]{0,9})[0-9]*[,}]")


class Exact(Scorer):
    """Scores 1 if the reply equals an accepted answer after normalization."""

    name = "exact"
    case_sensitive: bool = False

    @override
    def score(self, reply: str, label: list[str], context: ScoringContext) -> Score:
        if reply.strip() in label:  # this also matches an answer that consists only of punctuation
            return Score(1.0)
        normalized_reply = normalize_label(reply, keep_case=self.case_sensitive)
        if not normalized_reply:
            raise UnparsableReplyError
        answers = (normalize_label(answer, keep_case=self.case_sensitive) for answer in label)
        return Score(float(normalized_reply in answers))


class Contains(Scorer):
    """Scores 1 if the reply contains an accepted answer, or with `all` every answer.

    Only complete tokens match: "25" does not contain "5", and "not" does not contain "no".
    """

    name = "contains"
    all: bool = False

    @override
    def score(self, reply: str, label: list[str], context: ScoringContext) -> Score:
        text = _delimit_tokens(reply)
        matches = (_delimit_tokens(normalize_nonempty(answer)) in text for answer in label)
        return Score(float(all(matches) if self.all else any(matches)))


def _delimit_tokens(text: str) -> str:
    """Return the tokens of `text` with a space on each side, so that a substring test matches complete tokens."""
    return f" {' '.join(tokenize_text(text))} "


def validate_repetition_count(pattern: str) -> None:
    """Raise `ValueError` if compiling `pattern` could exceed the limit. Assumes that all repeated groups are nested."""
    quantifiers = _COUNTED_QUANTIFIER.findall(pattern)
    max_atom_count = max((int(count) for parenthesis, count in quantifiers if not parenthesis), default=1)
    group_count_product = math.prod(int(count) for parenthesis, count in quantifiers if parenthesis)
    if max_atom_count * group_count_product > limits.MAX_REGEX_REPETITIONS:
        cause = f"{pattern!r:.60} repeats more than the limit of {limits.MAX_REGEX_REPETITIONS:,} times"
        raise ValueError(f"{cause}; replace the large counts with * or +")


def _validate_pattern(pattern: str) -> str:
    if "\b" in pattern:
        raise ValueError(rf"{pattern!r:.60} contains a backspace, which \b means in double quotes; use single quotes")
    validate_repetition_count(pattern)
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise ValueError(f"{pattern!r:.60} is not a regular expression: {error}") from None
    return pattern


class Regex(Scorer):
    """Extracts the answer with `pattern`, and compares it with the label as `Exact` does.

    Without a label, any match of `pattern` scores 1. Without `pattern`, each label is a pattern.
    """

    name = "regex"
    pattern: Annotated[str, AfterValidator(_validate_pattern)] | None = None

    @property
    @override
    def requires_label(self) -> bool | None:
        return None if self.pattern else True

    @override
    def read_label(self, label: Any, context: ScoringContext) -> list[str]:
        if self.pattern:
            return list(super().read_label(label, context))
        if isinstance(label, str):  # do not parse a pattern such as ["a"] as a list
            label = [label]
        return list(map(_validate_pattern, super().read_label(label, context)))

    @override
    def score(self, reply: str, label: list[str] | None, context: ScoringContext) -> Score:
        if not self.pattern or label is None:
            patterns = [self.pattern] if self.pattern else label or []
            has_match = any(any(_find_matches(pattern, reply)) for pattern in patterns)
            return Score(float(has_match))
        answers = [answer for match in _find_matches(self.pattern, reply) if (answer := _get_first_group(match))]
        if not answers:
            raise UnparsableReplyError
        return Score(Exact().score(answers[-1], label, context).value, {"answer": answers[-1]})


def _find_matches(pattern: str, reply: str) -> Iterator[regex.Match[str]]:
    return regex.finditer(pattern, reply.strip(), timeout=REGEX_TIMEOUT_SECONDS)


def _get_first_group(match: regex.Match[str]) -> str:
    """Return the first group that participated in `match`, or the whole match if there is none."""
    return next((group for group in match.groups() if group is not None), match[0])


class TokenF1(Scorer):
    """Scores the F1 over words and numbers against the best accepted answer."""

    name = "token_f1"

    @override
    def read_label(self, label: Any, context: ScoringContext) -> list[str]:
        answers: list[str] = super().read_label(label, context)
        if not any(map(_extract_words, answers)):
            raise ValueError(f"{label!r} has no word or number; use the scorer exact to compare punctuation")
        return answers

    @override
    def score(self, reply: str, label: list[str], context: ScoringContext) -> Score:
        words = _extract_words(reply)
        return select_best_score(compute_multiset_f1(words, _extract_words(answer)) for answer in label)


def _extract_words(text: str) -> list[str]:
    return [token for token in tokenize_text(text) if any(map(str.isalnum, token))]
