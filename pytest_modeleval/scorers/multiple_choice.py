"""The `multiple_choice` scorer. A letter counts only if the reply states it as the answer, not inside prose."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, override

from pytest_modeleval.core.formatting import convert_to_text
from pytest_modeleval.core.validation import coerce_to_list
from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext, UnparsableReplyError
from pytest_modeleval.scorers.normalization import normalize_label

_CHOICES_FIELD = "choices"
_BARE_LETTER = re.compile(r"(?i)[\W_]*+(?:(?:option|choice) |\w+ ?: ?)?\(?([A-Z])[\W_]*+")
_ANSWER_MARKER = (
    r"(?i:(?:answer|option|choice)(?: is|[*_\" ]{0,4}:)[\s:*_$]{0,9}(?:(?:option|choice) )?)|答案[是为\uff1a: ]+"
)
# A lower-case letter, an A or an I that is followed by a word is treated as a word, not as a choice.
_MARKED_LETTER = re.compile(
    rf"(?:{_ANSWER_MARKER}|\\boxed\{{(?:\\text\{{)?)[(\['\"]?"
    r"([B-HJ-Z]|[AIa-z](?! (?!because|since)[a-z\d]))(?![A-Za-z\d+#]|'[a-z])"
    r"(?P<alternative>[)*]*(?:,| or| and|/) ?\(?[A-H]\b)?"
)
_LINE_START_LETTER = re.compile(
    r"^[ \t*_]*+(?:Option )?\(?([A-Z])(?:[).:\u3001]|[*_]* ?$| - | \(| is (?:the )?(?:correct|right))",
    re.MULTILINE,
)
_ALTERNATIVE_LETTER = re.compile(r" (?:or|and) \(?([A-Z])\)")


class MultipleChoice(Scorer):
    """Scores 1 if the reply selects exactly one choice, by letter or by text, and the label includes that choice."""

    name = "multiple_choice"

    @override
    def render_placeholders(self, fields: Mapping[str, Any]) -> dict[str, str]:
        if _CHOICES_FIELD not in fields:
            return {}
        return {_CHOICES_FIELD: "\n".join(_format_choices(_read_choices(fields)))}

    @override
    def read_label(self, label: Any, context: ScoringContext) -> list[str]:
        """Return the correct letters. Reject an index, because some datasets count from 0 and others from 1."""
        choices = _read_choices(context.fields)
        valid_letters = ascii_uppercase[: len(choices) or None]
        letters: list[str] = []
        for answer in super().read_label(label, context):
            matching_letters = _find_letters_by_text(answer, choices)
            letter = normalize_label(answer).strip("()").upper()
            if letter in set(valid_letters):
                matching_letters.add(letter)
            if len(matching_letters) != 1:
                cause = f"{answer!r} must be the letter of one choice (A to {valid_letters[-1]})"
                raise ValueError(f"{cause}, or the text of exactly one" if choices else cause)
            letters += matching_letters
        return letters

    @override
    def score(self, reply: str, label: list[str], context: ScoringContext) -> Score:
        letters = _extract_letters(reply.strip(), _read_choices(context.fields))
        if len(letters) != 1:
            raise UnparsableReplyError
        (letter,) = letters
        return Score(float(letter in label), {"answer": letter})


def _read_choices(fields: Mapping[str, Any]) -> list[str]:
    if _CHOICES_FIELD not in fields:
        return []
    choices = coerce_to_list(fields[_CHOICES_FIELD])
    if not (isinstance(choices, list) and 2 <= len(choices) <= len(ascii_uppercase)):
        expected = 'a list of 2 to 26 answers, such as ["red", "blue"]'
        raise ValueError(f"{_CHOICES_FIELD} must be {expected}, but is {choices!r:.60}")
    return list(map(convert_to_text, choices))


def _format_choices(choices: Sequence[str]) -> list[str]:
    return [f"{letter}) {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False)]


def _find_letters_by_text(answer: str, choices: Sequence[str]) -> set[str]:
    """Return the letters of the `choices` that equal `answer` after normalization."""
    answer = normalize_label(answer)
    lettered_choices = zip(ascii_uppercase, choices, strict=False)
    return {letter for letter, choice in lettered_choices if answer and normalize_label(choice) == answer}


def _extract_letters(reply: str, choices: Sequence[str]) -> set[str]:
    """Return the letters that `reply` gives as its answer. Several letters, or none, mean that it is ambiguous."""
    answer = re.split(_ANSWER_MARKER, reply)[-1].replace("**", "")
    letters = _find_letters_by_text(answer, choices)
    if letters and not re.fullmatch("[a-z]", normalize_label(answer)):  # the choice C++ is not the letter C
        return letters
    if match := _BARE_LETTER.fullmatch(reply):
        return {match[1].upper()}
    if matches := list(_MARKED_LETTER.finditer(reply)):
        return set() if matches[-1]["alternative"] else {matches[-1][1].upper()}
    # A reply that only lists the choices yields several letters here.
    letters = {line[0] for line in _format_choices(choices) if line.lower() in reply.lower()}
    letters.update(_LINE_START_LETTER.findall(reply))
    if letters:
        letters.update(_ALTERNATIVE_LETTER.findall(reply))
    return letters
