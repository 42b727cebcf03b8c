"""The `json_fields` and `set_f1` scorers, for replies that consist of several fields or items."""

import json
import re
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from statistics import fmean
from typing import Any, override

import regex

from pytest_modeleval.core.formatting import convert_to_text
from pytest_modeleval.core.validation import FieldNames, coerce_to_list, normalize_field_name, parse_collection
from pytest_modeleval.scorers.base import Score, Scorer, ScoringContext, UnparsableReplyError
from pytest_modeleval.scorers.json_reply import parse_json
from pytest_modeleval.scorers.normalization import compute_multiset_f1, fold_text, normalize_label, normalize_nonempty
from pytest_modeleval.scorers.number import (
    DecimalMark,
    extract_answer,
    format_fraction,
    is_amount,
    parse_label_number,
    parse_spreadsheet_amount,
)

_ABSENT = sentinel("_ABSENT")
_ITEM_SEPARATOR = re.compile(r"[\n;\uff1b\uff0c\u3001]|(?<!\d),|,(?!\d{3}\b)")
_LIST_MARKUP_PATTERN = re.compile(r"^[ \t]*(?:[-*\u2022]|\d+[.)])[ \t]+|\*\*|(?<=, )and ", re.MULTILINE)
_CURRENCY_SYMBOL = regex.compile(r"\p{Sc}")


class JsonFields(Scorer):
    """Scores the fraction of the label's fields that are correct in the reply. Extra fields are ignored."""

    name = "json_fields"
    fields: FieldNames = ()
    decimal_mark: DecimalMark | None = None

    @property
    @override
    def label_columns(self) -> Sequence[str]:
        return self.fields

    @override
    def read_label(self, label: Any, context: ScoringContext) -> dict[str, Any]:
        label = parse_collection(label)
        if not (label and isinstance(label, dict)):
            hint = "write one, or list the columns to compare in the scorer's `fields`"
            raise ValueError(f"expected a JSON object with at least one field, not {label!r:.60}; {hint}")
        return dict(self._normalize_value(label, context))

    def _normalize_value(self, value: Any, context: ScoringContext) -> Any:
        """Normalize the keys in `value`, and convert each leaf to text, with amounts in one notation."""
        value = parse_collection(value)
        if isinstance(value, dict):
            return {normalize_field_name(str(key)): self._normalize_value(item, context) for key, item in value.items()}
        if isinstance(value, list):
            return [self._normalize_value(item, context) for item in value]
        text = convert_to_text(value)
        if not is_amount(text):
            return text
        currency = "".join(_CURRENCY_SYMBOL.findall(text))
        return currency + format_fraction(parse_label_number(value, context, self.decimal_mark))

    @override
    def score(self, reply: str, label: dict[str, Any], context: ScoringContext) -> Score:
        reply_object = parse_json(reply)
        if not isinstance(reply_object, dict):
            raise UnparsableReplyError
        is_correct_by_path = dict(_compare_fields(reply_object, label, context.language))
        wrong_fields = [path for path, is_correct in is_correct_by_path.items() if not is_correct]
        return Score(fmean(is_correct_by_path.values()), {"wrong_fields": wrong_fields})


def _compare_fields(actual: Any, label: dict[str, Any], language: str) -> Iterator[tuple[str, bool]]:
    """Yield the dotted path of each leaf field of `label`, and whether `actual` has a matching value there."""
    values = {normalize_field_name(key): value for key, value in actual.items()} if isinstance(actual, dict) else {}
    for key, expected in label.items():
        value = values.get(key, _ABSENT)
        if expected and isinstance(expected, dict):
            for path, is_correct in _compare_fields(value, expected, language):
                yield f"{key}.{path}", is_correct
        else:
            yield key, _matches_label(value, expected, language)


def _matches_label(value: Any, expected: Any, language: str) -> bool:
    if value is _ABSENT:  # otherwise the reply {} would match every field that is empty in the label
        return False
    if isinstance(expected, dict):
        comparisons = _compare_fields(value, expected, language)
        return isinstance(value, dict) and all(is_correct for _, is_correct in comparisons)
    if isinstance(expected, list):
        if not isinstance(value, list) or len(value) != len(expected):
            return False
        return all(_matches_label(*pair, language) for pair in zip(value, expected, strict=True))
    if isinstance(value, dict | list):
        return False
    text = convert_to_text(value)
    if not is_amount(expected):
        is_same_text = normalize_nonempty(text) == normalize_nonempty(expected)
        return is_same_text or any(_equals_amount(value, amount) for amount in parse_spreadsheet_amount(expected))
    amount = Fraction(_CURRENCY_SYMBOL.sub("", expected))
    if not isinstance(value, str):
        return _equals_amount(value, amount)
    currencies = set(_CURRENCY_SYMBOL.findall(text + expected))
    if not is_amount(text) or len(currencies) > 1:
        return False
    _, possible_amounts = extract_answer(text, language)
    return amount in possible_amounts


def _equals_amount(value: Any, amount: Fraction) -> bool:
    """Return whether `value` is a JSON number, not a boolean, and equals `amount`."""
    return type(value) in (int, float) and value == (amount if isinstance(value, int) else float(amount))


def compute_set_f1(predicted: set[Hashable], expected: set[Hashable]) -> Score:
    """Return the F1 of `predicted` against `expected`. It is 1 if both are empty."""
    if not predicted and not expected:
        return Score(1.0, {"precision": 1.0, "recall": 1.0})
    return compute_multiset_f1(predicted, expected)


class SetF1(Scorer):
    """Scores the F1 over distinct items.

    The reply is a JSON list, a JSON object with a list under `key` or with only one list, or text whose items are
    separated by commas, semicolons or line breaks.
    """

    name = "set_f1"
    key: str | None = None

    @override
    def read_label(self, label: Any, context: ScoringContext) -> list[Any]:
        label = parse_collection(label)
        items = _split_items(label) if isinstance(label, str) else coerce_to_list(label)
        return list(map(_normalize_item, items))

    @override
    def score(self, reply: str, label: list[Any], context: ScoringContext) -> Score:
        predicted = set(map(_compute_item_key, self._parse_items(reply)))
        return compute_set_f1(predicted, set(map(_compute_item_key, label)))

    def _parse_items(self, reply: str) -> list[Any]:
        is_json = self.key or reply.lstrip().startswith(("[", "{", "```"))
        if not is_json:
            if items := _split_items(reply):
                return list(dict.fromkeys(items))
            raise UnparsableReplyError
        value = parse_json(reply)
        if isinstance(value, dict):
            lists = [member for key, member in value.items() if isinstance(member, list) and self._accepts_key(key)]
            value = lists[0] if len(lists) == 1 else None
        if not isinstance(value, list):
            raise UnparsableReplyError
        return value

    def _accepts_key(self, key: str) -> bool:
        return not self.key or normalize_field_name(key) == normalize_field_name(self.key)


def _split_items(text: str) -> list[str]:
    items = _ITEM_SEPARATOR.split(_LIST_MARKUP_PATTERN.sub("", text))
    return [item.strip() for item in items if normalize_label(item)]


def _normalize_item(item: Any) -> Any:
    """Convert `item` to text, or an object to a mapping from normalized keys to text."""
    if isinstance(item, dict):
        return {normalize_field_name(str(key)): convert_to_text(value) for key, value in item.items()}
    return convert_to_text(item)


def _compute_item_key(item: Any) -> Hashable:
    """Return a key that is equal for equivalent items: amounts compare by value, and text after normalization."""
    item = _normalize_item(item)
    if isinstance(item, dict):
        return json.dumps({key: _compute_item_key(value) for key, value in item.items()}, sort_keys=True)
    if is_amount(item):
        return format_fraction(parse_label_number(item, ScoringContext()))
    return fold_text(normalize_nonempty(item))
