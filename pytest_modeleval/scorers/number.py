"""The `number` scorer, and the parsing of numbers in the notations that people and models use."""

import re
import unicodedata
from fractions import Fraction
from typing import Any, Literal, override

import regex
from pydantic import Field

from pytest_modeleval.core.formatting import convert_to_text
from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext, UnparsableReplyError
from pytest_modeleval.scorers.normalization import WORD_CHARACTER

type DecimalMark = Literal[".", ","]

_DECIMAL_COMMA_LANGUAGE = regex.compile(
    r"(?i)(af|az|be|bg|bs|ca|cs|da|de|el|es|et|eu|fi|fr|gl|hr|hu|hy|id|is|it|ka|kk|lt|lv|mk|nb|nl|nn|no|pl|pt|ro|ru|sk"
    r"|sl|sq|sr|sv|tr|uk|uz|vi)([-_].*)?"
)
_SCALE_EXPONENTS = {"thousand": 3, "million": 6, "billion": 9, "万": 4, "亿": 8}
# The group `expression` matches if the number is only the start of an expression, such as 2^3 or 2\pi.
_NUMBER = regex.compile(
    rf"(?:(?<!{WORD_CHARACTER}|\))(?P<sign>-)\p{{Sc}}?)?(?<!{WORD_CHARACTER}|\^\{{?)"
    r"(?P<digits>\d{1,100}+(?:[.,]\d{1,100}+){0,30}+|(?<![\w.])\.\d{1,100}+)(?!\d)"
    r"(?:[eE](?P<exponent>[+-]?\d{1,3})(?!\d)"
    r"|(?: (?P<numerator>\d{1,9}))?/(?P<divisor>[1-9]\d{0,30}+)(?![.,/]\d))?"
    rf"(?= ?(?P<scale>{'|'.join(_SCALE_EXPONENTS)})|(?P<expression> ?(?:\^(?!\{{?\\circ)|\\sqrt|\\pi))|)"
)
# Digits in groups of three, or in the Indian grouping. `{0}` is the group separator.
_GROUPED_DIGITS = r"[1-9]\d{{0,2}}(?:(?:[{0}]\d{{3}})+|(?:[{0}]\d\d)+[{0}]\d{{3}})"
_NOTATIONS = [
    (
        decimal_mark,
        group_separator,
        regex.compile(rf"(?:\d*|{_GROUPED_DIGITS.format(group_separator)})(?:[{decimal_mark}]\d+)?"),
    )
    for decimal_mark, group_separator in ((".", ","), (",", "."))
]
_NORMALIZATION_RULES: list[tuple[str, Any]] = [
    (r"(?![0-9])\d", lambda match: str(unicodedata.digit(match[0], 0))),
    ("[\u2212\u2013]", "-"),
    ("\uff0e", "."),
    (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2"),
    (r"(?<=\d) ?(?:\\times|\\cdot|[x*\xd7]) ?10\^\{?([+-]?\d+)\}?", r"e\1"),
    (r"\\[,!]|\\(?=[$%])|\{(?=,\})|(?<=\{,)\}", ""),
    (r"- (?=\d+/\d)", "-"),
    (
        r"(?<![\d.,])[1-9]\d{0,2}(?:[ '\u2019\xa0\u2009\u202f]\d{3})+(?![\d/])",
        lambda match: "".join(filter(str.isdigit, match[0])),
    ),
    ("\xa0", " "),
]
_COMPILED_RULES = [(re.compile(pattern), replacement) for pattern, replacement in _NORMALIZATION_RULES]
_CODE_OR_DATE = regex.compile(r"^\W*(?<![.,])0\d|[/\p{L}]")
_SPREADSHEET_EXPONENT = re.compile(r"-?\d[.,]\d+E[+-]\d\d")
_ACCOUNTING_NEGATIVE = re.compile(r"^(?:\((.*[.,]\d\d)\)|(.*[.,]\d\d)-)$")
# Captures the clause that follows an answer marker.
_MARKED_ANSWER = regex.compile(
    r"(?im)(?:\\boxed\{|####(?= *+\S{1,200}+ *+$)|answer(?: is|[*_\" ]*:)|答案[是为\uff1a:])"
    r"(?=((?:(?!, |because|since)[^\n.\uff0c\u3002]|\.(?=\d)){0,200}))"
)
_PARENTHESIZED = regex.compile(r"\([^()]*\)")
# A number with an optional currency symbol, currency code or percent sign.
_AMOUNT = regex.compile(rf"(?:\p{{Sc}}|[A-Z]{{3}} )? ?{_NUMBER.pattern} ?(?:[\p{{Sc}}%]|(?<= )[A-Z]{{3}})?")


class Number(Scorer):
    """Scores 1 if the reply's number is within the larger of `tolerance` and `relative_tolerance` of the label."""

    name = "number"
    tolerance: float = Field(0, ge=0)
    relative_tolerance: float = Field(0, ge=0)
    decimal_mark: DecimalMark | None = None

    @override
    def read_label(self, label: Any, context: ScoringContext) -> str:
        return format_fraction(parse_label_number(label, context, self.decimal_mark))

    @override
    def score(self, reply: str, label: str, context: ScoringContext) -> Score:
        answer, values = extract_answer(reply, context.language, self.decimal_mark)
        expected = Fraction(label)
        max_difference = max(Fraction(str(self.tolerance)), Fraction(str(self.relative_tolerance)) * abs(expected))
        is_correct = any(abs(value - expected) <= max_difference for value in values)
        return Score(float(is_correct), {"answer": answer})


def parse_label_number(label: Any, context: ScoringContext, decimal_mark: DecimalMark | None = None) -> Fraction:
    """Return the value of `label`, or raise `ValueError` if it has no single value. `decimal_mark` overrides `context`.

    Only a currency or a percent sign may accompany the number, because any other text could change its value.
    """
    if isinstance(label, int | float) and not isinstance(label, bool):
        return Fraction(str(label))
    if not decimal_mark and not context.is_semicolon_separated:
        decimal_mark = _get_default_decimal_mark(context.language)
    match = _AMOUNT.fullmatch(_normalize_notation(convert_to_text(label)))
    values = _parse_values(match, decimal_mark) if match else set()
    if not values:
        raise ValueError(f"{label!r} is not one plain number; write it in a form such as -1200.5")
    if len(values) > 1:
        readings = " or ".join(map(format_fraction, sorted(values)))
        raise ValueError(f"{label!r} can mean {readings}; set the scorer's `decimal_mark` to ',' or '.'")
    return values.pop()


def is_amount(text: str) -> bool:
    """Return whether `text` is an amount. A leading zero, a slash or a letter indicates a code or a date instead."""
    match = _AMOUNT.fullmatch(text.replace("\xa0", " "))
    return bool(match and _parse_values(match, None) and not _CODE_OR_DATE.search(text))


def parse_spreadsheet_amount(text: str) -> set[Fraction]:
    """Return the possible values of `text` in a spreadsheet's number format, such as 1 200, (29.50) or 1.2E+03."""
    text = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", _normalize_notation(text))
    match = _AMOUNT.fullmatch(text)
    if match and (is_amount(text) or _SPREADSHEET_EXPONENT.fullmatch(text)):
        return _parse_values(match, None)
    return set()


def extract_answer(reply: str, language: str, decimal_mark: DecimalMark | None = None) -> tuple[str, set[Fraction]]:
    """Return the text of the number that `reply` gives as its answer, and the values that this text can have.

    Both `decimal_mark` and the convention of `language` are accepted.
    """
    match = _find_answer(_normalize_notation(reply))
    if match["expression"]:
        return match[0], set()
    default_mark = _get_default_decimal_mark(language)
    values = _parse_values(match, default_mark) | _parse_values(match, decimal_mark or default_mark)
    if match["scale"]:  # keep the unscaled value too, because the question may ask for a number of millions
        factor = 10 ** _SCALE_EXPONENTS[match["scale"]]
        values |= {value * factor for value in values}
    return match[0], values


def format_fraction(value: Fraction) -> str:
    """Return `value` as text that `Fraction` parses without loss: a decimal if possible, otherwise a ratio."""
    decimal = str(value) if value.denominator == 1 or abs(value) > 1e15 else repr(float(value))
    return decimal if Fraction(decimal) == value else str(value)


def _normalize_notation(text: str) -> str:
    """Return `text` with ASCII digits and minus signs, without spaces between digit groups and without LaTeX."""
    for pattern, replacement in _COMPILED_RULES:
        text = pattern.sub(replacement, text)
    return text.strip()


def _parse_values(match: regex.Match[str], preferred_mark: DecimalMark | None) -> set[Fraction]:
    """Return the possible values of `match`: one for 1,5, and two for 1,234 unless `preferred_mark` is given."""
    values: dict[str | None, Fraction] = {}
    for decimal_mark, group_separator, notation in _NOTATIONS:
        if not notation.fullmatch(match["digits"]):
            continue
        digits = match["digits"].replace(group_separator, "").replace(decimal_mark, ".")
        value = Fraction(f"{digits}e{match['exponent'] or 0}")
        divisor = int(match["divisor"] or 1)
        if match["numerator"]:  # a mixed number, such as 2 1/2
            value += Fraction(int(match["numerator"]), divisor)
        else:
            value /= divisor
        values[decimal_mark] = -value if match["sign"] else value
    return {values[preferred_mark]} if preferred_mark in values else set(values.values())


def _get_default_decimal_mark(language: str) -> DecimalMark | None:
    """Return None if `language` uses a decimal comma, because models then write either mark."""
    return None if _DECIMAL_COMMA_LANGUAGE.fullmatch(language) else "."


def _find_answer(reply: str) -> regex.Match[str]:
    """Find the number after the last answer marker; otherwise the last number, preferably outside parentheses."""
    for clause in reversed(_MARKED_ANSWER.findall(reply)):
        right_hand_side = _PARENTHESIZED.sub(" ", clause).rpartition("=")[2]
        if match := _NUMBER.search(right_hand_side):
            return match
    for text in (_PARENTHESIZED.sub(" ", reply), reply):
        if matches := list(_NUMBER.finditer(text)):
            return matches[-1]
    raise UnparsableReplyError
